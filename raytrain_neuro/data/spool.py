"""Arrays put aside to be read again: in memory while they are small, and in a temporary file after that."""

import math
import tempfile
import weakref
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

MEMORY_BYTES = 1 << 25


class Spool:
    """A growing one-dimensional array. Its file has no name, so it goes when the process does."""

    def __init__(self, dtype: DTypeLike, folder: Path | None = None, *, on_disk: bool = False) -> None:
        self._dtype = np.dtype(dtype)
        self._file = tempfile.SpooledTemporaryFile(MEMORY_BYTES, dir=str(folder) if folder else None)  # noqa: SIM115
        if on_disk:
            self._file.rollover()
        self._ends = [0]
        self.close = weakref.finalize(self, self._file.close)

    def append(self, values: np.ndarray) -> int:
        """Returns the position of the first of them."""
        start = self._ends[-1]
        self.write(start, values)
        self._ends.append(start + len(values))
        return start

    def write(self, start: int, values: np.ndarray) -> None:
        self._file.seek(start * self._dtype.itemsize)
        self._file.write(np.ascontiguousarray(values, self._dtype).view(np.uint8).data)

    def read(self, start: int, end: int) -> np.ndarray:
        self._file.seek(start * self._dtype.itemsize)
        return np.frombuffer(self._file.read((end - start) * self._dtype.itemsize), self._dtype)

    def take(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Several ranges, end to end. Neighbouring ones are read together."""
        firsts = np.flatnonzero(starts != np.r_[-1, ends[:-1]])
        lasts = np.flatnonzero(ends != np.r_[starts[1:], -1])
        # Joining bytes is many times faster than concatenating structured arrays.
        parts = (part.view(np.uint8).data for part in map(self.read, starts[firsts].tolist(), ends[lasts].tolist()))
        return np.frombuffer(b"".join(parts), self._dtype)

    def mapped(self) -> np.ndarray:
        """All of it, left on disk."""
        self._file.rollover()
        self._file.flush()
        return np.asarray(np.memmap(self._file, self._dtype, "r", shape=self._ends[-1]))

    def __iter__(self) -> Iterator[np.ndarray]:
        """The arrays as they were appended."""
        return map(self.read, self._ends[:-1], self._ends[1:])


class SpooledArray:
    """Stands in for the concatenation of the (rows, ...) chunks that were appended, which may differ in type."""

    def __init__(self, folder: Path) -> None:
        self.shape: tuple[int, ...] = (0,)
        self.dtype: np.dtype = np.dtype(bool)
        self._folder, self._spool = folder, Spool(bool)

    def append(self, chunk: np.ndarray) -> None:
        wider = np.result_type(self.dtype, chunk.dtype) if len(self) else chunk.dtype
        if wider != self.dtype or not len(self):
            earlier, self._spool, self.dtype = self._spool, Spool(wider, self._folder, on_disk=True), wider
            for values in earlier:
                self._spool.append(values)
        self._spool.append(chunk.reshape(-1))
        self.shape = (len(self) + len(chunk), *chunk.shape[1:])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        rows, width = (
            np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows,
            math.prod(self.shape[1:]),
        )
        return self._spool.take(rows * width, (rows + 1) * width).reshape(len(rows), *self.shape[1:])

    def chunks(self) -> Iterator[np.ndarray]:
        """Flat, as they were appended."""
        return iter(self._spool)

    def mapped(self) -> np.ndarray:
        return self._spool.mapped().reshape(self.shape)


CHUNK_VALUES = 1 << 20


def spans(sizes: np.ndarray) -> list[slice]:
    """Runs of rows of these sizes, each with at most CHUNK_VALUES values and one more row. No rows give one run."""
    chunks = (np.cumsum(sizes, dtype=np.int64) - sizes) // CHUNK_VALUES
    edges = [0, *(np.flatnonzero(np.diff(chunks)) + 1).tolist(), len(sizes)]
    return [slice(start, end) for start, end in pairwise(edges)]


def chunk_rows(width: int) -> int:
    """How many rows of one width make a chunk."""
    return max(1, CHUNK_VALUES // max(1, width))
