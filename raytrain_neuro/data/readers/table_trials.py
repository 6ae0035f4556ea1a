"""The trials of a spike table with a `trial` column, whose ends are known only from their spikes."""

import numpy as np

from raytrain_neuro.data.spikes import limits
from raytrain_neuro.data.spikes.observation import EDGE_SPIKES, on_grid
from raytrain_neuro.errors import InputError


class TableTrials:
    """Collects each trial's first and last spike, in the table's own time unit."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self._firsts, self._lasts = np.zeros(0), np.zeros(0)
        self._spikes = 0

    def number(self, label: str) -> int:
        if len(self._numbers) > limits.MAX_INTERVALS:
            raise InputError(f"has more trials than the limit of {limits.MAX_INTERVALS:,}. Check its trial column.")
        return self._numbers.setdefault(label, len(self._numbers))

    def add(self, trials: np.ndarray, times: np.ndarray) -> None:
        if len(self._numbers) > 1 or "" not in self._numbers:
            new = np.full(len(self._numbers) - len(self._firsts), np.nan)
            self._firsts, self._lasts = np.r_[self._firsts, new], np.r_[self._lasts, new]
            finite = np.isfinite(times)
            np.fmin.at(self._firsts, trials[finite], times[finite])
            np.fmax.at(self._lasts, trials[finite], times[finite])
            self._spikes += len(times)

    def on_one_clock(self, ticks: float, bin_size: float, notes: list[str]) -> tuple[np.ndarray, np.ndarray | None]:
        """What to add to each trial's times, and the trials in seconds, if the table has any.

        Trials that all cover the same times have a clock each, and are laid end to end.
        """
        shifts = np.zeros(len(self._numbers))
        real = [number for label, number in self._numbers.items() if label and np.isfinite(self._firsts[number])]
        if len(real) < 2:
            return shifts, None
        spans = np.column_stack([self._firsts[real], self._lasts[real]]) / ticks
        seconds = np.sum(spans[:, 1] - spans[:, 0])
        spans, (start, end) = on_grid(spans, bin_size), on_grid(np.array([[spans.min(), spans.max()]]), bin_size)[0]
        if seconds <= end - start:
            notes.append("Each trial is taken to run from its first spike to its last.")
            ordered = spans[np.argsort(spans[:, 0])]
            ordered[:-1, 1] = np.minimum(ordered[:-1, 1], ordered[1:, 0])
            return shifts, ordered
        if "" in self._numbers:
            raise InputError("its times start again in each trial, but some rows have no trial. Fill those in.")
        # A trial runs to the ends that all share, unless its spikes stop too early for that to be chance.
        margin = EDGE_SPIKES * seconds / self._spikes + bin_size
        spans = np.where(np.abs(spans - [start, end]) <= margin, [start, end], spans)
        labels = list(self._numbers)
        places = np.argsort(sorted(range(len(real)), key=lambda trial: labels[real[trial]].zfill(20)))
        offsets = places * (end - start) - start
        shifts[real] = offsets * ticks
        notes.append(f"Times start again in each trial. Trials are taken to run from {start:g} s to at most {end:g} s.")
        return shifts, spans + offsets[:, None]
