"""One session's spikes, trials and signals."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np
import pandas as pd

from raytrain_neuro.data.spikes import intervals
from raytrain_neuro.data.spikes.signals import Signal
from raytrain_neuro.data.spikes.times import SpikeTimes
from raytrain_neuro.data.spikes.variables import Variables
from raytrain_neuro.messages import InputError


class Activity(Protocol):
    """A session's spikes, left in their file until they are binned."""

    @property
    def unit_spikes(self) -> np.ndarray:
        """(units,) spikes of each unit in the whole file."""

    @property
    def unit_marks(self) -> np.ndarray:
        """(units,) whole numbers that depend on when each unit fired."""

    def rows(
        self, starts: np.ndarray, bins: np.ndarray, bin_size: float, scratch: Path | None = None
    ) -> Iterator[np.ndarray]:
        """The (bins, units) counts of rows that are sorted by start and don't overlap."""


@dataclass(repr=False)
class Recording:
    """One session. Times are in seconds, and intervals are (intervals, 2) arrays of start and end.

    Attributes:
        units: A row a unit, under its id: `region`, `quality`, whether `data.quality` has `kept` it, its number of
            `spikes`, and the file's other columns.
        observed: When spikes were being recorded, within any epochs and time range that were asked for.
        trials: `start`, `end` and the file's other columns, for the trials that were asked for. Empty if none.
        notes: Sentences on what was left out or assumed.
        bin_size: The default of `bin`.
        variables: How its tables and signals are read, and what is unused.
        windows: Where to train, a row for each of `trials`: the trial, or its span round an event. None for anywhere.
        plain_trials: Whether these are the table called `trials`, and not one that was drawn up for training.
        file_trials, file_seconds: The trials and the observed time before any were chosen.
        unit_observed: The intervals of each unit that was recorded for less, by its index.
        splits: The file's own.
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
    windows: np.ndarray | None = None
    plain_trials: bool = True
    file_trials: int = 0
    file_seconds: float = 0.0
    unit_observed: dict[int, np.ndarray] = field(default_factory=dict)
    splits: Mapping[str, np.ndarray] = field(default_factory=dict)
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
        start = self.observed[0, 0] if start is None else start
        if not isinstance(self.activity, SpikeTimes):
            start = round(start / (step := getattr(self.activity, "file_bin_size", self.bin_size))) * step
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
