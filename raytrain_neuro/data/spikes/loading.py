"""Makes a `Recording` of any reader's contents, with the settings that say how to read it and which part."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from raytrain_neuro.data.files.spelling import labels
from raytrain_neuro.data.source import Source, reading
from raytrain_neuro.data.spikes import array_roles, choices, intervals, limits, observation, selection, subjects, trials
from raytrain_neuro.data.spikes.clocks import Clock, as_numbers
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.contents import Contents, interval_frame, spans
from raytrain_neuro.data.spikes.counts import BinnedCounts, Counts, scan_counts
from raytrain_neuro.data.spikes.declaration import Declaration, DoubtError
from raytrain_neuro.data.spikes.formats import reader
from raytrain_neuro.data.spikes.names import TICKS
from raytrain_neuro.data.spikes.readers import side_tables
from raytrain_neuro.data.spikes.recording import Activity, Recording
from raytrain_neuro.data.spikes.times import SpikeTimes, scan, ticks_a_second
from raytrain_neuro.data.spikes.variables import Variables, in_doubt
from raytrain_neuro.messages import InputError


def contents_of(source: Source, config: SpikeDataConfig) -> Contents:
    contents = reader(source.options["format"]).read(source, config)
    declaration = Declaration(config.variables, source.id)
    name, spikes = declaration.spikes
    spikes.check_fits(name or "spikes", "spikes")
    if spikes.time_unit:
        contents.ticks = (spikes.time_unit == "samples" and contents.sample_rate) or ticks_a_second(
            spikes.time_unit, config
        )
    if contents.arrays is not None:
        array_roles.sort(contents, declaration, config.region_column)
    side_tables.add(contents, source, config)
    return contents


def variables_of(source: Source, config: SpikeDataConfig, contents: Contents, clock: Clock | None = None) -> Variables:
    """Without the spikes' clock, no time is checked."""
    clock = clock or Clock(sample_rate=contents.sample_rate or config.sample_rate)
    return Variables(contents, Declaration(config.variables, source.id), clock, partial(reading, source))


def named_content(source: Source, config: SpikeDataConfig) -> Iterator[bytes]:
    """The values of the signals and tables that the settings depend on."""
    named = [*(config.signals or ()), *(name.removeprefix("signals/") for name in config.targets or ())]
    if named or config.epochs or config.trial_filter or config.align_to or config.trial_columns:
        with reading(source):
            variables = variables_of(source, config, contents_of(source, config))
            for name in named:
                yield from variables.signals[name].stored() if name in variables.signals else ()
            if table := choices.first_of(variables.tables, [config.intervals or variables.usual or ""]):
                yield variables.tables[table]().to_json(double_precision=15).encode()
            if config.epochs:
                yield trials.epochs(variables.tables, config.epochs).tobytes()


def load(source: Source, config: SpikeDataConfig, *, inspecting: bool = False) -> Recording:
    """This checks every spike, and leaves the signals in their file. `inspecting` leaves out trials in doubt."""
    with reading(source):
        contents = contents_of(source, config)
        if "trials" in contents.columns and config.intervals in (None, "trials"):
            limits.check_intervals("trials", contents.columns["trials"].rows())
        notes, activity = contents.notes, _activity(contents, config)
        variables = variables_of(source, config, contents, clock := _clock(contents, activity, config))
        seconds = activity.in_seconds if isinstance(activity, SpikeTimes) else lambda times: times - clock.origin
        if config.variables:
            variables.declarable()
        name = trial_table(variables, config, notes)
        try:
            table = variables.tables[name]() if name else None
            if contents.trials is not None and variables.replaces_trials:
                contents.observed = None
        except DoubtError as doubt:
            if config.needs_trials or not inspecting:
                raise
            table = None
            notes.append(in_doubt(doubt))
        if config.time_range and variables.own_clocks:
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
            observed=_snapped(_chosen_time(observed, variables.tables, config, notes), activity),
            trials=interval_frame(intervals.NONE) if table is None else table,
            notes=notes,
            bin_size=_bin_size(contents, config),
            activity=activity,
            variables=variables,
            plain_trials=choices.TRIAL_TABLES[0] not in variables.tables,
            file_trials=0 if table is None else len(table),
            file_seconds=intervals.duration(observed),
            subject=subjects.subject_of(source.id, contents.subject, config.subjects),
        )
        recording.unit_observed = {u: intervals.intersect(recording.observed, own) for u, own in unit_observed.items()}
        if config.trial_filter:
            recording.trials = trials.filtered(recording.trials, config.trial_filter, notes)
        if config.align_to:
            events = variables.events(name or "", recording.trials, config.align_to)
            recording.windows = _snapped(trials.aligned(recording.trials, events, config, notes), activity)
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


def _clock(contents: Contents, activity: SpikeTimes | BinnedCounts, config: SpikeDataConfig) -> Clock:
    rate = contents.sample_rate or config.sample_rate
    doubt = "each trial of the spikes has a clock of its own" if contents.own_clocks else ""
    if isinstance(activity, SpikeTimes):
        unit = next((unit for unit, ticks in TICKS.items() if ticks == activity.ticks), "samples")
        return Clock(activity.span, rate, unit, doubt=doubt)
    assert isinstance(contents.spikes, Counts)
    size, origin = activity.file_bin_size, 0.0
    if contents.bin_times is not None and len(times := as_numbers(contents.bin_times)) > 1:
        even = np.arange(len(times)) * size
        fitting = [ticks for ticks in TICKS.values() if np.abs((times - times[0]) / ticks - even).max() < size / 2]
        if fitting:
            # Times that lie half a bin off the whole ones are the bins' centres.
            origin = (first := times[0] / fitting[0]) - size / 2 * (abs(first / size % 1 - 0.5) < 0.01)
        elif not (np.diff(times) == 1).all():
            doubt = f"the times of the counts' bins aren't {size:g} s apart"
    if abs(origin) > size / 100:
        contents.notes.append(f"Its bins start at {origin:.10g} s on the file's clock, which is 0 s here.")
    return Clock((0, np.prod(contents.spikes.shape[:-1]) * size), rate or 1 / size, origin=origin, doubt=doubt)


def trial_table(variables: Variables, config: SpikeDataConfig, notes: list[str]) -> str | None:
    """The name of the table whose intervals are trained on."""
    name = choices.interval_table(variables.tables, variables.usual, config.intervals, notes)
    if not variables.own_clocks:
        return name
    # Between such trials, the clock that they were laid on means nothing.
    if name not in ("trials", None):
        raise InputError(f"each of its trials has a clock of its own, so data.intervals can't pick {name}.")
    if name is None:
        notes.append("Each trial has a clock of its own, so its trials are all that there is.")
    return "trials"


def _chosen_time(observed: np.ndarray, tables: trials.Tables, config: SpikeDataConfig, notes: list[str]) -> np.ndarray:
    chosen = observed
    if config.epochs:
        chosen = intervals.intersect(chosen, trials.epochs(tables, config.epochs))
    else:
        with suppress(InputError):  # They aren't used, so a doubt about them stops nothing.
            if len(tags := list(trials.epoch_tags(tables))) > 1:
                notes.append(f"All its epochs are used together. data.epochs can pick: {', '.join(tags[:20])}.")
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
