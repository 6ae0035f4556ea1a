"""Makes a `Recording` of any reader's contents, with the settings that say how to read it and which part."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from raytrain_neuro.data.readers import side_tables
from raytrain_neuro.data.source import Source
from raytrain_neuro.data.spikes import choices, intervals, observation, selection, subjects, trials
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.contents import Contents, interval_frame, spans
from raytrain_neuro.data.spikes.counts import BinnedCounts, Counts, scan_counts
from raytrain_neuro.data.spikes.formats import reader
from raytrain_neuro.data.spikes.recording import Activity, Recording
from raytrain_neuro.data.spikes.signals import Signal
from raytrain_neuro.data.spikes.sources import reading
from raytrain_neuro.data.spikes.spelling import labels
from raytrain_neuro.data.spikes.times import SpikeTimes, scan
from raytrain_neuro.errors import InputError

InSeconds = Callable[[np.ndarray], np.ndarray]


def contents_of(source: Source, config: SpikeDataConfig) -> Contents:
    contents = reader(source.options["format"]).read(source, config)
    side_tables.add(contents, source, config)
    return contents


def named_content(source: Source, config: SpikeDataConfig) -> Iterator[bytes]:
    """The values of the signals and tables that the settings depend on."""
    named = [*(config.signals or ()), *(name.removeprefix("signals/") for name in config.targets or ())]
    if named or config.epochs or config.trial_filter or config.align_to or config.trial_columns:
        with reading(source):
            contents = contents_of(source, config)
            for signal in contents.signals() if named else ():
                if signal.name in named:
                    yield signal.timestamps.tobytes() + signal.values.tobytes() + repr(signal.measured).encode()
            name = choices.first_of(contents.tables, [config.intervals] if config.intervals else choices.TRIAL_TABLES)
            if name:
                yield contents.tables[name]().to_json(double_precision=15).encode()
            if config.epochs:
                yield trials.epochs(contents.tables, config.epochs).tobytes()


def load(source: Source, config: SpikeDataConfig) -> Recording:
    """This checks every spike, and leaves the signals in their file."""
    with reading(source):
        contents = contents_of(source, config)
        notes, activity = contents.notes, _activity(contents, config)
        seconds: InSeconds = activity.in_seconds if isinstance(activity, SpikeTimes) else np.asarray
        table = trial_table(contents, config, seconds)
        if config.time_range and table is not None and "clock_zero" in table:
            raise InputError(
                "each of its trials has a clock of its own, so data.time_range has none to go by. For a part of every "
                "trial, set data.align_to=start and data.align_window. For some of the trials, set data.trial_filter."
            )
        if isinstance(activity, SpikeTimes):
            every = None if table is None else spans(table)
            observed, unit_observed = observation.observed_time(activity, contents, every, config.bin_size)
        else:
            observed, unit_observed = activity.observed, activity.unit_observed
        if contents.within is not None:
            observed = intervals.intersect(observed, intervals.merge(seconds(contents.within)))
        if contents.invalid is not None:
            observed = intervals.subtract(observed, seconds(contents.invalid))
        recording = Recording(
            id=source.id,
            units=selection.unit_table(contents, activity.unit_spikes, config),
            observed=_snapped(_chosen_time(observed, contents, config, seconds), activity),
            trials=interval_frame(intervals.NONE) if table is None else table,
            notes=notes,
            bin_size=_bin_size(contents, config),
            activity=activity,
            list_signals=partial(_signals, source, contents, seconds),
            plain_trials=choices.TRIAL_TABLES[0] not in contents.tables,
            file_trials=0 if table is None else len(table),
            file_seconds=intervals.duration(observed),
            subject=subjects.subject_of(source.id, contents.subject, config.subjects),
        )
        recording.unit_observed = {u: intervals.intersect(recording.observed, own) for u, own in unit_observed.items()}
        if config.trial_filter:
            recording.trials = trials.filtered(recording.trials, config.trial_filter, notes)
        if config.align_to:
            events = trials.numbers(trials.column(recording.trials, config.align_to, "data.align_to"), "data.align_to")
            recording.windows = _snapped(trials.aligned(recording.trials, seconds(events), config, notes), activity)
        elif table is not None and np.isfinite(spans(table)).any():
            recording.windows = _snapped(spans(recording.trials), activity)
        elif table is not None and (config.trial_filter or config.intervals):
            key = "data.trial_filter" if config.trial_filter else "data.intervals"
            raise InputError(f"its trials have no start and end, so {key} can't choose any time. Set data.align_to.")
        elif table is not None:
            notes.append("Its trials have no start and end, so all of it is used. data.align_to can place them.")
        if config.use_file_splits:
            recording.splits = {name: _snapped(seconds(part), activity) for name, part in contents.splits.items()}
            if "split" in recording.trials and recording.windows is not None and not recording.splits:
                names = np.array([choices.SPLIT_NAMES.get(n.lower(), "") for n in labels(recording.trials["split"])])
                recording.splits = {name: recording.windows[names == name] for name in set(names) - {""}}
        if isinstance(activity, BinnedCounts) and (rates := contents.true_rates) is not None:
            recording.true_rates = replace(activity, slabs=lambda: [rates])
        return recording


def _bin_size(contents: Contents, config: SpikeDataConfig) -> float:
    if not (isinstance(contents.spikes, Counts) and config.keeps_bins(size := contents.spikes.bin_size)):
        return config.bin_size
    if not config.use_file_bins:
        contents.notes.append(f"Its bins of {size:g} s are wider than data.bin_size, so it keeps them.")
    return size


def _activity(contents: Contents, config: SpikeDataConfig) -> SpikeTimes | BinnedCounts:
    if isinstance(contents.spikes, Counts):
        return scan_counts(contents.spikes)
    one_clock = contents.one_clock or config.one_clock
    return scan(contents.spikes, len(contents.units), config, contents.notes, ticks=contents.ticks, one_clock=one_clock)


def trial_table(contents: Contents, config: SpikeDataConfig, seconds: InSeconds) -> pd.DataFrame | None:
    usual = choices.interval_table(contents.tables, None, [])
    table = contents.tables[usual]() if usual else None
    if table is not None and "clock_zero" in table:
        # Between such trials, the clock that they were laid on means nothing.
        if (name := choices.interval_table(contents.tables, config.intervals, [])) not in (usual, None):
            raise InputError(f"each of its trials has a clock of its own, so data.intervals can't pick {name}.")
        if name is None:
            contents.notes.append("Each trial has a clock of its own, so its trials are all that there is.")
    else:
        name = choices.interval_table(contents.tables, config.intervals, contents.notes)
        table = table if name == usual else contents.tables[name]() if name else None
    if table is None:
        return None
    edges = seconds(spans(table))
    return table.assign(start=edges[:, 0], end=edges[:, 1]).reset_index(drop=True)


def _chosen_time(observed: np.ndarray, contents: Contents, config: SpikeDataConfig, seconds: InSeconds) -> np.ndarray:
    chosen = observed
    if config.epochs:
        chosen = intervals.intersect(chosen, seconds(trials.epochs(contents.tables, config.epochs)))
    elif len(tags := trials.epoch_tags(contents.tables)) > 1:
        contents.notes.append(f"All its epochs are used together. data.epochs can pick: {', '.join(list(tags)[:20])}.")
    if config.time_range:
        chosen = intervals.intersect(chosen, np.array([config.time_range]))
    if len(observed) and not len(chosen):
        raise InputError(
            f"was recorded from {observed[0, 0]:g} to {observed[-1, 1]:g} s, and data.time_range and data.epochs "
            "leave none of that. Widen them."
        )
    return chosen


def _snapped(times: np.ndarray, activity: Activity) -> np.ndarray:
    """Counts can be cut only at the edges of the file's own bins."""
    if not isinstance(activity, BinnedCounts):
        return times
    return np.rint(times / activity.file_bin_size) * activity.file_bin_size


def _signals(source: Source, contents: Contents, seconds: InSeconds) -> dict[str, Signal]:
    def loaded(signal: Signal) -> tuple[np.ndarray, np.ndarray]:
        with reading(source):
            return seconds(signal.timestamps), signal.values

    with reading(source):
        return {signal.name: replace(signal, load=partial(loaded, signal)) for signal in contents.signals()}
