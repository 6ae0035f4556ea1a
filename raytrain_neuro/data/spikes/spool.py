"""Arrays put aside to be read again: in memory while they are small, and in a temporary file after that."""

import tempfile
import weakref
from collections.abc import Iterator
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

    def __iter__(self) -> Iterator[np.ndarray]:
        """The arrays as they were appended."""
        return map(self.read, self._ends[:-1], self._ends[1:])
