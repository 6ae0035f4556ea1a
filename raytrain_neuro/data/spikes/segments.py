"""Stretches of whole bins, and the ways to cut them up."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from raytrain_neuro.data.session import SPLITS, Split
from raytrain_neuro.data.spikes import intervals

MAX_BLOCKS = 100_000
BLOCK_WINDOWS = 30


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

    def spans(self, bin_size: float) -> np.ndarray:
        return np.column_stack([self.starts, self.starts + self.bins * bin_size])

    def split_intervals(self, bin_size: float) -> dict[Split, list[tuple[float, float]]]:
        merged = (intervals.merge(self[self.splits == number].spans(bin_size)) for number in range(len(SPLITS)))
        return {split: [(start, end) for start, end in one.tolist()] for split, one in zip(SPLITS, merged, strict=True)}

    def cut(self, length: int, shortest: int, bin_size: float, gap: int = 0) -> "Segments":
        """Pieces of `length` bins, `gap` bins apart. An end of under `shortest` bins stays with the piece before."""
        counts = np.maximum(0, self.bins - shortest) // (length + gap) + 1
        parents, places = intervals.repeat(counts)
        pieces, offsets = self[parents], places * (length + gap)
        bins = np.where(places == counts[parents] - 1, pieces.bins - offsets, length)
        return replace(pieces, starts=pieces.starts + offsets * bin_size, bins=bins)

    def blocks(self, window: int, bin_size: float, gap: int, wanted: int) -> "Segments":
        """Blocks to assign to the splits, `gap` bins apart. Each one's origin is the segment that it was cut from."""
        windows = int(self.bins.sum()) // window
        length = max(1, min(round(windows / wanted), BLOCK_WINDOWS), windows // MAX_BLOCKS) * window
        return replace(self, origins=np.arange(len(self))).cut(length, window, bin_size, gap=gap)

    def close_gaps(self, bin_size: float) -> "Segments":
        """Join neighbours with the same origin and split, taking back the time between them."""
        apart = (np.diff(self.origins) != 0) | (np.diff(self.splits) != 0)
        first, last = self[np.r_[True, apart]], self[np.r_[apart, True]]
        return replace(first, bins=np.rint((last.starts - first.starts) / bin_size).astype(np.int64) + last.bins)
