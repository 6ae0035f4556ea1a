"""One session's spikes, trials and signals, made of any reader's contents."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from raytrain_neuro.data.duplicates import Fingerprint
from raytrain_neuro.data.files.text import folded, labels
from raytrain_neuro.data.seeds import keyed_seed
from raytrain_neuro.data.source import Source, reading
from raytrain_neuro.data.spikes import array_roles, intervals, selection
from raytrain_neuro.data.spikes.binning import BinnedCounts, scan_counts
from raytrain_neuro.data.spikes.clocks import Clock, as_numbers
from raytrain_neuro.data.spikes.config import TICKS, Declaration, DoubtError, SpikeDataConfig
from raytrain_neuro.data.spikes.contents import Contents, FileCounts, edges_of, interval_frame
from raytrain_neuro.data.spikes.names import NO_REGION, SPLIT_NAMES
from raytrain_neuro.data.spikes.readers import SpikeSource, reader, side_tables
from raytrain_neuro.data.spikes.signals import Signal
from raytrain_neuro.data.spikes.spike_times import SpikeTimes, observed_time, scan_times
from raytrain_neuro.data.spikes.variables import Variables, in_doubt
from raytrain_neuro.messages import InputError, warn

if TYPE_CHECKING:
    from raytrain_neuro.data.spikes.datasets import WindowDataset
    from raytrain_neuro.data.spikes.layout import Layout

# A session's spikes, left in their file until they are binned.
Activity = SpikeTimes | BinnedCounts
PLACEHOLDERS = {*NO_REGION, "-", "?", "anonymous", "not specified", "not available", "subject", "subject_id", "todo"}
# Units with fewer spikes match by chance.
MARKED_SPIKES = 20


@dataclass(repr=False)
class Recording:
    """One session. Times are in seconds, and intervals are (intervals, 2) arrays of start and end.

    Attributes:
        units: A row a unit, under its id: `region`, `quality`, whether the settings have `kept` it, its number of
            `spikes`, and the file's other columns.
        observed: When spikes were being recorded, within any epochs and time range that were asked for.
        trials: `start`, `end` and the file's other columns, for the trials that were asked for. Empty if none.
        notes: Sentences on what was left out or assumed.
        bin_size: The default of `bin`.
        config: The settings that it was read with, which also decide its windows and splits.
        variables: How its tables and signals are read, and what is unused.
        windows: Where to train, a row for each of `trials`: the trial, or its span round an event. None for anywhere.
        file_trials, file_seconds: The trials and the observed time before any were chosen.
        unit_observed: The intervals of each unit that was recorded for less, by its index.
        file_splits: The file's own, which a run may not keep. `split_intervals` gives a run's.
        subject: The animal or person, where the file or a setting names one.
        earlier_splits: The time that the runs whose weights are inherited had in each split, on this clock.
        true_rates: The simulator's expected counts.
    """

    id: str
    units: pd.DataFrame
    observed: np.ndarray
    trials: pd.DataFrame
    notes: list[str]
    bin_size: float
    activity: Activity
    variables: Variables
    source: Source
    config: SpikeDataConfig
    windows: np.ndarray | None = None
    file_trials: int = 0
    file_seconds: float = 0.0
    unit_observed: dict[int, np.ndarray] = field(default_factory=dict)
    file_splits: Mapping[str, np.ndarray] = field(default_factory=dict)
    subject: str = ""
    earlier_splits: Mapping[str, np.ndarray] = field(default_factory=dict)
    true_rates: Activity | None = None

    def __repr__(self) -> str:
        seconds = intervals.duration(self.observed)
        return f"Recording({self.id!r}, {len(self.units)} units, {seconds:,.1f} s, {len(self.trials)} trials)"

    @property
    def signals(self) -> Mapping[str, Signal]:
        """By name."""
        return self.variables.signals

    @property
    def own_clocks(self) -> bool:
        """Whether each trial had a clock of its own, and they were laid end to end."""
        return "clock_zero" in self.trials

    def trials_at(self, starts: np.ndarray) -> np.ndarray:
        """The place in `trials` of the latest one whose window has begun at each of these bins."""
        assert self.windows is not None
        order = np.lexsort(self.windows.T[::-1])
        order = order[self.windows[order, 1] > self.windows[order, 0]]
        return order[np.searchsorted(self.windows[order, 0], starts + self.bin_size / 100) - 1]

    def spike_times(self) -> dict[str, np.ndarray]:
        """Each unit's sorted times, by its id. This loads every spike of the file."""
        if not isinstance(self.activity, SpikeTimes):
            raise InputError(f"Session {self.id} was saved as counts, and has no spike times. Use `bin`.")
        times, units = map(np.concatenate, zip(*self.activity.valid(), strict=True))
        ends = np.cumsum(np.bincount(units, minlength=len(self.units)))
        return dict(zip(self.units.index, np.split(times[np.lexsort((times, units))], ends[:-1]), strict=True))

    def bin(self, start: float | None = None, end: float | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The (bins,) starts and (bins, units) counts from `start` to `end`, with NaN where a unit wasn't observed.

        Both default to the ends of the observed time. `Signal.resample` takes the same starts.
        """
        start = float(self.activity.snapped(np.asarray(self.observed[0, 0] if start is None else start)))
        span = np.array([[start, self.observed[-1, 1] if end is None else end]])
        starts = start + np.arange(intervals.whole_bins(span, self.bin_size)[0]) * self.bin_size
        counts = np.full((len(starts), len(self.units)), np.nan, np.float32)
        runs = intervals.runs(intervals.covers(self.observed, starts, self.bin_size))
        rows = self.activity.rows(starts[runs[:, 0]], runs[:, 1] - runs[:, 0], self.bin_size) if len(runs) else ()
        for (first, last), row in zip(runs, rows, strict=True):
            counts[first:last] = row
        for unit, observed in self.unit_observed.items():
            counts[~intervals.covers(observed, starts, self.bin_size), unit] = np.nan
        return starts, counts

    def datasets(
        self, *, stride: float | None = None, fill: bool = True
    ) -> tuple["WindowDataset", "WindowDataset", "WindowDataset"]:
        """torch Datasets of the train, validation and test windows, which hold their data and need no file.

        The splits, units, bins and targets are those of the space `decode` if `read` was given `targets`, and
        otherwise those of `mtm`.

        Args:
            stride: The seconds from one training window to the next. By default they lie end to end.
            fill: Gives a missing target the nearest known value, and a unit's gaps Poisson draws at its mean.
                False leaves NaN in both. A missing class is always -100, which `cross_entropy` ignores.
        """
        from raytrain_neuro.data.spikes.datasets import window_datasets

        self._say_whose_splits()
        return window_datasets(self.layout, stride, fill=fill)

    def split_intervals(self) -> dict[str, np.ndarray]:
        """The (intervals, 2) starts and ends of "train", "val" and "test", as `datasets` has them."""
        splits = self.layout.rows.split_intervals(self.layout.recording.bin_size)
        self._say_whose_splits()
        return {name: np.reshape(spans, (-1, 2)) for name, spans in splits.items()}

    def to_torch_brain(self) -> Any:
        """A `torch_brain.data.Data`, laid out as a brainset.

        It has `session`, `spikes`, `units`, any `trials`, `domain` and `{train,valid,test}_domain`. The signal
        `cursor/vel` is `cursor.vel`, and `position` is `position.values`, with NaN where they are missing. A lone
        target that is a signal is also `target.values`, at the centre of each of the splits' bins that has one.
        """
        from raytrain_neuro.data.spikes.conversion import to_torch_brain

        return to_torch_brain(self)

    def to_pynapple(self) -> dict[str, Any]:
        """pynapple's objects by name: `units`, or `counts` for a file of counts, each signal, and the IntervalSets
        `train`, `val`, `test` and any `trials`.
        """
        from raytrain_neuro.data.spikes.conversion import to_pynapple

        return to_pynapple(self)

    def _say_whose_splits(self) -> None:
        """A decoder that was trained on them would have seen its exam's test data."""
        if not self.config.targets and (self.signals or selection.trial_columns(self.trials)):
            warn(
                "Without targets, the splits are those of mtm. To decode, give `read` the targets, for decode's splits."
            )

    @cached_property
    def layout(self) -> "Layout":
        """Its units, rows and splits in a run with the same settings."""
        from raytrain_neuro.data.spikes.layout import lay_out

        # Laying out changes a recording. The id seeds the splits, so a new name mustn't count.
        with reading(self.source):
            layout = lay_out(replace(self, id=self.source.id, notes=[]), self.config)
        self.notes += [note for note in layout.recording.notes if note not in self.notes]
        return layout


def read_contents(source: Source, config: SpikeDataConfig) -> Contents:
    """What the format's reader finds, with its loose arrays sorted and the tables that lie beside it."""
    assert isinstance(source, SpikeSource)
    contents = reader(source.options["format"]).read(source, config)
    declaration = Declaration(config.variables, source.id)
    name, spikes = declaration.spikes
    spikes.check_fits(name or "spikes", "spikes")
    if unit := spikes.time_unit:
        contents.ticks = (unit == "samples" and contents.sample_rate) or config.ticks_a_second(unit)
    if contents.arrays is not None:
        array_roles.sort(contents, declaration, config.region_column)
    side_tables.add(contents, source, config)
    return contents


def named_content(source: Source, config: SpikeDataConfig) -> Iterator[bytes]:
    """The values of the signals and tables that the settings depend on, if any."""
    if config.named_signals or config.epochs or config.trial_filter or config.align_to or config.trial_columns:
        yield from Variables(read_contents(source, config), source, config).named_content()


def load_recording(source: Source, config: SpikeDataConfig, *, inspecting: bool = False) -> Recording:
    """This checks every spike, and leaves the signals in their file. `inspecting` leaves out trials in doubt."""
    contents = read_contents(source, config)
    activity: Activity = (
        scan_counts(contents.spikes) if isinstance(contents.spikes, FileCounts) else scan_times(contents, config)
    )
    variables = Variables(contents, source, config, clock := _clock(contents, activity, config))
    seconds = activity.in_seconds if isinstance(activity, SpikeTimes) else lambda times: times - clock.origin
    name, table = _trials(contents, variables, config, inspecting=inspecting)

    if isinstance(activity, SpikeTimes):
        edges = None if table is None else edges_of(table)
        observed, unit_observed = observed_time(activity, contents, edges, config.bin_size)
    else:
        observed, unit_observed = activity.observed, activity.unit_observed
    if contents.within is not None:
        observed = intervals.intersect(observed, intervals.merge(seconds(contents.within)))
    if contents.invalid is not None:
        observed = intervals.subtract(observed, seconds(contents.invalid))

    recording = Recording(
        id=source.id,
        units=selection.unit_table(contents, activity.unit_spikes, config),
        observed=activity.snapped(selection.chosen_time(observed, variables.tables, config, contents.notes)),
        trials=interval_frame(intervals.NONE) if table is None else table,
        notes=contents.notes,
        bin_size=_bin_size(contents, config),
        activity=activity,
        variables=variables,
        source=source,
        config=config,
        file_trials=0 if table is None else len(table),
        file_seconds=intervals.duration(observed),
        subject=_subject(source.id, contents.subject, config),
    )
    recording.unit_observed = {u: intervals.intersect(recording.observed, own) for u, own in unit_observed.items()}
    _choose_trials(recording, name, table, config)
    if config.use_file_splits:
        recording.file_splits = {split: activity.snapped(seconds(part)) for split, part in contents.splits.items()}
        if "split" in recording.trials and recording.windows is not None and not recording.file_splits:
            splits = np.array([SPLIT_NAMES.get(one.lower(), "") for one in labels(recording.trials["split"])])
            recording.file_splits = {split: recording.windows[splits == split] for split in set(splits) - {""}}
    if isinstance(activity, BinnedCounts) and (rates := contents.true_rates) is not None:
        recording.true_rates = replace(activity, chunks=lambda: [rates])
    return recording


def _clock(contents: Contents, activity: Activity, config: SpikeDataConfig) -> Clock:
    rate = contents.sample_rate or config.sample_rate
    doubt = "each trial of the spikes has a clock of its own" if contents.own_clocks else ""
    if isinstance(activity, SpikeTimes):
        unit = next((unit for unit, ticks in TICKS.items() if ticks == activity.ticks), "samples")
        return Clock(activity.span, rate, unit, doubt=doubt)
    assert isinstance(contents.spikes, FileCounts)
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


def _trials(
    contents: Contents, variables: Variables, config: SpikeDataConfig, *, inspecting: bool
) -> tuple[str, pd.DataFrame | None]:
    """The table whose intervals are trained on, and its name."""
    if config.variables:
        variables.declarable()
    name = variables.chosen_table(contents.notes)
    try:
        table = variables.tables[name]() if name else None
        if contents.trials is not None and variables.replaces_trials:
            contents.observed = None
    except DoubtError as doubt:
        if config.needs_trials or not inspecting:
            raise
        table = None
        contents.notes.append(in_doubt(doubt))
    if config.time_range and contents.own_clocks:
        raise InputError(
            "each of its trials has a clock of its own, so data.time_range has none to go by. For a part of every "
            "trial, set data.align_to=start and data.align_window. For some of the trials, set data.trial_filter."
        )
    return name or "", table


def _choose_trials(recording: Recording, name: str, table: pd.DataFrame | None, config: SpikeDataConfig) -> None:
    """Sets its `trials` and their `windows`."""
    if config.trial_filter:
        kept = selection.meeting(recording.trials, config.trial_filter, "trial", recording.notes)[0]
        recording.trials = recording.trials[kept]
    if config.align_to:
        events = recording.variables.events(name, recording.trials, config.align_to)
        recording.windows = recording.activity.snapped(
            selection.aligned(recording.trials, events, config, recording.notes)
        )
    elif table is not None and np.isfinite(edges_of(table)).any():
        recording.windows = recording.activity.snapped(edges_of(recording.trials))
    elif table is not None and (config.trial_filter or config.intervals):
        key = "data.trial_filter" if config.trial_filter else "data.intervals"
        raise InputError(f"its trials have no start and end, so {key} can't choose any time. Set data.align_to.")
    elif table is not None:
        recording.notes.append("Its trials have no start and end, so all of it is used. data.align_to can place them.")


def _bin_size(contents: Contents, config: SpikeDataConfig) -> float:
    if not (isinstance(contents.spikes, FileCounts) and config.keeps_bins(size := contents.spikes.bin_size)):
        return config.bin_size
    if not config.use_file_bins:
        contents.notes.append(f"Its bins of {size:g} s are wider than data.bin_size, so it keeps them.")
    return size


def _subject(session: str, stated: str, config: SpikeDataConfig) -> str:
    """The setting outranks the file. A session that it misses mustn't pass for an animal of its own."""
    stated, named = "" if folded(stated) in PLACEHOLDERS else stated, config.subjects_of(session)
    if len(named) > 1:
        raise InputError(f"data.subjects gives session {session} to both {named[0]} and {named[1]}. Narrow a pattern.")
    if config.subjects and not (named or stated):
        raise InputError(f"data.subjects names no subject for session {session}, and nor does its file. Add one.")
    return named[0] if named else stated


def fingerprint(recording: Recording, config: SpikeDataConfig) -> Fingerprint:
    """A copy that has trials or labels outranks one that hasn't, and any outranks a sorter's raw output."""
    if config.keep_duplicates:
        return Fingerprint()
    pairs = zip(recording.activity.unit_spikes.tolist(), recording.activity.unit_marks.tolist(), strict=True)
    extras = [recording.file_trials, (recording.units.region != "").any(), not recording.units.kept.all()]
    rank = 2 * sum(map(bool, extras)) - ("sorter_output" in recording.id)
    return Fingerprint(marks=[keyed_seed(*pair) for pair in pairs if pair[0] >= MARKED_SPIKES], rank=rank)
