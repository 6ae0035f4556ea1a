"""Notices spike times that start again, in each trial or recording, and so would be binned on top of each other."""

from collections.abc import Iterable

import numpy as np

from raytrain_neuro.messages import InputError

# A sorter's batches overlap by less than this.
STEP_BACK = 0.1
MOST_RUNS = 5000


def _steps_back(times: np.ndarray, previous: float) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.flatnonzero(np.diff(times, prepend=previous) < -STEP_BACK)


class Order:
    """Counts the places where a file's times go back. That is cheap, and clears most files."""

    def __init__(self) -> None:
        self._spikes = self._back = self._back_in_a_unit = self._unit_changes = 0
        self._time, self._unit = -np.inf, -1

    def add(self, times: np.ndarray, units: np.ndarray) -> None:
        if len(times):
            back, changes = _steps_back(times, self._time), np.r_[units[0] != self._unit, units[1:] != units[:-1]]
            self._spikes, self._back = self._spikes + len(times), self._back + len(back)
            self._back_in_a_unit += int(np.count_nonzero(~changes[back]))
            self._unit_changes += int(np.count_nonzero(changes))
            self._time, self._unit = times[-1], units[-1]

    def may_restart(self, units: int) -> bool:
        """False for spikes in order of time, in order of unit and time, or in no order at all."""
        by_unit = self._unit_changes <= units and not self._back_in_a_unit
        return 0 < self._back < 0.4 * self._spikes and not by_unit


def refuse_restarts(chunks: Iterable[tuple[np.ndarray, np.ndarray]], units: int) -> None:
    """Adds up each unit's runs of rising times. They restart if they overlap, and most begin near the start.

    Trials that are on one clock but out of order also make runs that overlap, and those begin anywhere.
    """
    first, last, lengths = np.full(units, np.inf), np.full(units, -np.inf), np.zeros(units)
    runs, previous, starts = 0, -np.inf, list[float]()
    for times, unit in chunks:
        times, unit = times[valid := np.isfinite(times)], unit[valid].astype(np.int64)
        cuts = _steps_back(times, previous)[: MOST_RUNS - runs + 1]
        starts += times[cuts].tolist()
        for start, end in zip([0, *cuts][: MOST_RUNS - runs], [*cuts, len(times)], strict=False):
            low, high = np.full(units, np.inf), np.full(units, -np.inf)
            np.minimum.at(low, unit[start:end], times[start:end])
            np.maximum.at(high, unit[start:end], times[start:end])
            first, last, lengths = np.minimum(first, low), np.maximum(last, high), lengths + np.maximum(high - low, 0)
        runs, previous = runs + len(cuts), times[-1] if len(times) else previous
        if runs >= MOST_RUNS:
            break
    spans = (last - first)[fired := last > first]
    overlap = np.sum(lengths[fired] > spans + STEP_BACK) > len(spans) / 2
    if overlap and np.mean(starts) < first.min() + 0.2 * (last.max() - first.min()):
        raise InputError(
            f"its units' spike times go back and cover the same {np.median(spans):.3g} s again, so they seem to start "
            "again in each trial or recording. Add each one's start to its times, or save them as a table with a "
            "`trial` or `session` column. If they are on one clock and only unsorted, set data.one_clock=true."
        )
