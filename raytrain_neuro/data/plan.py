"""The epoch plan: which rows each step trains on, as a pure function of the seed and the epoch."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from raytrain_neuro.data.seeds import Key, keyed_generator
from raytrain_neuro.data.session import Split

Schedule = Literal["shuffled", "round_robin", "longest", "shortest", "sequential"]
# The busiest rank may own this many times an even share of the data.
MOST_IMBALANCE = 1.8


@dataclass(frozen=True)
class Extent:
    """The bins in each row of a split, and in a window. Both are 1 where rows don't run over time."""

    lengths: np.ndarray
    window: int

    def training_windows(self) -> np.ndarray:
        """Windows an epoch for each row. Half a window is kept spare, so that the offset has room to move."""
        roomy = np.maximum(1, (self.lengths - self.window // 2) // self.window)
        return np.where(self.lengths >= self.window, roomy, 0)


@dataclass(frozen=True)
class SessionBatch:
    """Some rows of one session, each with a window offset in bins.

    It may be a part of a larger batch: then it begins at `start` of the `whole` rows that `key` names.
    """

    session: int
    rows: np.ndarray
    offsets: np.ndarray
    key: Key
    start: int
    whole: int

    def __len__(self) -> int:
        return len(self.rows)

    def cut(self, start: int, stop: int) -> "SessionBatch":
        return replace(self, rows=self.rows[start:stop], offsets=self.offsets[start:stop], start=self.start + start)

    def parts(self, size: int | None) -> list["SessionBatch"]:
        return [self] if size is None else [self.cut(start, start + size) for start in range(0, len(self), size)]


Step = list[SessionBatch]


def _windows(counts: np.ndarray, first: np.ndarray, window: int) -> tuple[np.ndarray, np.ndarray]:
    rows = np.repeat(np.arange(len(counts)), counts)
    place = np.arange(len(rows)) - np.repeat(np.cumsum(counts) - counts, counts)
    return rows, first[rows] + place * window


def tile(extent: Extent, *, cover: bool = False, overlap: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """(rows, offsets) of windows in sequence. With `cover`, a last, overlapping window reaches each row's end."""
    counts, rest = np.divmod((extent.lengths - overlap).clip(0), extent.window - overlap)
    if cover:
        counts = counts + ((counts > 0) & (rest > 0))
    rows, offsets = _windows(counts, np.zeros_like(counts), extent.window - overlap)
    return rows, np.minimum(offsets, extent.lengths[rows] - extent.window)


def window_counts(lengths: Mapping[Split, Sequence[int]], window: int) -> dict[Split, int]:
    """For rows of these lengths, the windows in an epoch of training, and in each other split's exam."""
    extents = {split: Extent(np.asarray(one, np.int64), window) for split, one in lengths.items()}
    return {
        split: int(one.training_windows().sum() if split == "train" else len(tile(one)[0]))
        for split, one in extents.items()
    }


def assign_sessions(sizes: Sequence[int], ranks: int) -> list[int] | None:
    """The rank that owns each session, largest first to the least loaded. None if that would be too uneven."""
    owners, loads = [0] * len(sizes), [0] * ranks
    for session in sorted(range(len(sizes)), key=lambda session: -sizes[session]):
        owners[session] = loads.index(min(loads))
        loads[owners[session]] += sizes[session]
    return owners if min(loads) > 0 and max(loads) * ranks <= MOST_IMBALANCE * sum(loads) else None


def shard(step: Step, rank: int, ranks: int, owners: Sequence[int] | None = None) -> Step:
    """One rank's part of a step, which may be empty: its own sessions' batches, or else an even run of the rows."""
    if owners:
        return [batch for batch in step if owners[batch.session] == rank]
    total = sum(map(len, step))
    low, high = total * rank // ranks, total * (rank + 1) // ranks
    mine = []
    for batch in step:
        part = batch.cut(max(low, 0), max(high, 0))
        if len(part):
            mine.append(part)
        low, high = low - len(batch), high - len(batch)
    return mine


@dataclass(frozen=True)
class Planner:
    """Lists the steps of any epoch. Every epoch has the same number of them.

    A step takes `batches_per_step` batches, or with "round" one from each session in the round.
    """

    extents: Sequence[Extent]
    batch_size: int
    seed: int = 0
    schedule: Schedule = "shuffled"
    batches_per_step: int | Literal["round"] = 1
    drop_last: bool = False
    even_batches: bool = False

    def epoch(self, epoch: int) -> list[Step]:
        rounds = self._rounds(epoch)
        if self.batches_per_step != "round":
            order = list(itertools.chain(*rounds))
            rounds = [order[at : at + self.batches_per_step] for at in range(0, len(order), self.batches_per_step)]
        streams = [self._batches(session, epoch) for session in range(len(self.extents))]
        steps = []
        for number, sessions in enumerate(rounds):
            step = []
            for place, session in enumerate(sessions):
                rows, offsets = next(streams[session])
                step.append(SessionBatch(session, rows, offsets, (self.seed, epoch, number, place), 0, len(rows)))
            steps.append(step)
        return steps

    def mixes_sessions(self, ranks: int) -> bool:
        """Whether a step has a batch for each of so many ranks, from several sessions."""
        batches = len(self.extents) if self.batches_per_step == "round" else self.batches_per_step
        return self.schedule != "sequential" and 1 < ranks <= batches

    def _batch_count(self, session: int) -> int:
        full, rest = divmod(int(self.extents[session].training_windows().sum()), self.batch_size)
        # A session smaller than a batch keeps its one batch, or it would never train.
        return full + (rest > 0 and not (self.drop_last and full))

    def _rounds(self, epoch: int) -> list[list[int]]:
        """The session of every batch, in rounds."""
        random = keyed_generator(self.seed, epoch, "order")
        counts = {session: count for session in range(len(self.extents)) if (count := self._batch_count(session))}
        if not counts:
            return []
        if self.schedule in ("shuffled", "sequential"):
            order = np.repeat(list(counts), list(counts.values()))
            if self.schedule == "shuffled":
                random.shuffle(order)
            return [order[at : at + len(counts)].tolist() for at in range(0, len(order), len(counts))]
        rounds = min(counts.values()) if self.schedule == "shortest" else max(counts.values())
        return [
            random.permutation([s for s in counts if counts[s] > turn or self.schedule == "longest"]).tolist()
            for turn in range(rounds)
        ]

    def _batches(self, session: int, epoch: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """A session's batches, with new offsets and a new order each time they run out."""
        extent, size = self.extents[session], self.batch_size
        random = keyed_generator(self.seed, epoch, "rows", session)
        counts = extent.training_windows()
        batches = self._batch_count(session)
        while True:
            first = random.integers(0, extent.lengths - counts * extent.window, endpoint=True)
            rows, offsets = _windows(counts, first, extent.window)
            order = random.permutation(len(rows))
            used = order[: batches * size]
            for chosen in np.array_split(used, batches if self.even_batches else range(size, len(used), size)):
                yield rows[chosen], offsets[chosen]
