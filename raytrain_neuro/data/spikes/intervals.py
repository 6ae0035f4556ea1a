"""Sets of time, as (intervals, 2) arrays of start and end in seconds. An interval holds its start but not its end."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from raytrain_neuro.data.session import SPLITS, Split

NONE = np.zeros((0, 2))
# The user is told of any cause that costs more than this share of the data.
NOTABLE_LOSS = 0.05


def tolerance(times: np.ndarray | float) -> float:
    """Times closer than this are the same time: a nanosecond, or more where float64 can't resolve that."""
    sizes = np.abs(np.asarray(times, np.float64))
    return max(1e-9, 4 * float(np.spacing(np.max(sizes, initial=0.0, where=np.isfinite(sizes)))))


def whole_bins(intervals: np.ndarray, bin_size: float) -> np.ndarray:
    """The bins that fit in each interval. Plain truncation would put 28 bins of 0.02 s in 0.58 s."""
    return np.floor((intervals[:, 1] - intervals[:, 0] + tolerance(intervals)) / bin_size).astype(np.int64)


def duration(intervals: np.ndarray) -> float:
    return float(np.sum(intervals[:, 1] - intervals[:, 0]))


def merge(intervals: np.ndarray) -> np.ndarray:
    """The same time as sorted intervals that don't touch. Empty and NaN intervals are left out."""
    intervals = intervals[intervals[:, 1] > intervals[:, 0]]
    if not len(intervals):
        return NONE
    starts, ends = intervals[np.argsort(intervals[:, 0], kind="stable")].T
    reach = np.maximum.accumulate(ends)
    apart = starts[1:] > reach[:-1] + tolerance(starts)
    return np.column_stack([starts[np.r_[True, apart]], reach[np.r_[apart, True]]])


def clip(intervals: np.ndarray, within: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The pieces of `intervals` that lie in the merged set `within`, and the interval that each piece came from."""
    first = np.searchsorted(within[:, 1], intervals[:, 0], side="right")
    counts = np.maximum(0, np.searchsorted(within[:, 0], intervals[:, 1], side="left") - first)
    origins, places = repeat(counts)
    covers = within[first[origins] + places]
    pieces = np.column_stack(
        [np.maximum(intervals[origins, 0], covers[:, 0]), np.minimum(intervals[origins, 1], covers[:, 1])]
    )
    real = pieces[:, 1] - pieces[:, 0] > tolerance(pieces)
    return pieces[real], origins[real]


def intersect(intervals: np.ndarray, within: np.ndarray) -> np.ndarray:
    return clip(intervals, within)[0]


def subtract(intervals: np.ndarray, removed: np.ndarray) -> np.ndarray:
    return intersect(intervals, np.r_[-np.inf, merge(removed).reshape(-1), np.inf].reshape(-1, 2))


def runs(flags: np.ndarray) -> np.ndarray:
    """The (start, end) indices of each run of True."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)


def repeat(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For items that each have `counts` parts: every part's item, and its place in that item."""
    items = np.repeat(np.arange(len(counts)), counts)
    return items, np.arange(len(items)) - np.repeat(np.cumsum(counts) - counts, counts)


def holds(merged: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Whether each time is in a merged set, or at one of its ends."""
    edges = (merged + np.array([-1, 1]) * tolerance(merged)).reshape(-1)
    return np.searchsorted(edges, times) % 2 == 1


def covers(merged: np.ndarray, starts: np.ndarray, length: float | np.ndarray) -> np.ndarray:
    """Whether each stretch of `length` lies whole in a merged set."""
    slack = tolerance(starts)
    return np.r_[-np.inf, merged[:, 1]][np.searchsorted(merged[:, 0], starts + slack)] >= starts + length - slack


@dataclass(frozen=True)
class Segments:
    """Stretches of a session that don't overlap. Each attribute is (segments,).

    Attributes:
        starts: In seconds.
        origins: The trial, or the observed stretch, that each is a part of.
        splits: Indices into SPLITS.
    """

    starts: np.ndarray
    bins: np.ndarray
    origins: np.ndarray
    splits: np.ndarray

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, chosen: np.ndarray) -> "Segments":
        return Segments(self.starts[chosen], self.bins[chosen], self.origins[chosen], self.splits[chosen])

    @staticmethod
    def join(parts: Sequence["Segments"]) -> "Segments":
        """All the parts' segments, in time order."""
        joined = Segments(*(np.concatenate([vars(part)[name] for part in parts]) for name in vars(parts[0])))
        return joined[np.argsort(joined.starts, kind="stable")]

    def numbered(self) -> "Segments":
        """With each as its own origin, so that pieces that are cut from it can be joined again."""
        return replace(self, origins=np.arange(len(self)))

    def spans(self, bin_size: float) -> np.ndarray:
        return np.column_stack([self.starts, self.starts + self.bins * bin_size])

    def bin_starts(self, bin_size: float) -> Iterator[np.ndarray]:
        return (start + np.arange(bins) * bin_size for start, bins in zip(self.starts, self.bins, strict=True))

    def lengths(self) -> dict[Split, list[int]]:
        return {split: self.bins[self.splits == number].tolist() for number, split in enumerate(SPLITS)}

    def split_intervals(self, bin_size: float) -> dict[Split, list[tuple[float, float]]]:
        merged = (merge(self[self.splits == number].spans(bin_size)) for number in range(len(SPLITS)))
        return {split: [(start, end) for start, end in one.tolist()] for split, one in zip(SPLITS, merged, strict=True)}

    def cut(self, length: int, shortest: int, bin_size: float, gap: int = 0) -> "Segments":
        """Pieces of `length` bins, `gap` bins apart. An end of under `shortest` bins stays with the piece before."""
        counts = np.maximum(0, self.bins - shortest) // (length + gap) + 1
        parents, places = repeat(counts)
        pieces, offsets = self[parents], places * (length + gap)
        bins = np.where(places == counts[parents] - 1, pieces.bins - offsets, length)
        return replace(pieces, starts=pieces.starts + offsets * bin_size, bins=bins)

    def close_gaps(self, bin_size: float) -> "Segments":
        """Join neighbours with the same origin and split, taking back the time between them."""
        apart = (np.diff(self.origins) != 0) | (np.diff(self.splits) != 0)
        first, last = self[np.r_[True, apart]], self[np.r_[apart, True]]
        return replace(first, bins=np.rint((last.starts - first.starts) / bin_size).astype(np.int64) + last.bins)
