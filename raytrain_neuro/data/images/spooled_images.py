"""Images in a temporary file, which can be read in any order."""

import math
from pathlib import Path

import numpy as np

from raytrain_neuro.data.spikes.spool import Spool


class SpooledImages:
    """Stands in for the concatenation of the slabs that were appended, which may differ in type."""

    def __init__(self, folder: Path) -> None:
        self.shape: tuple[int, ...] = (0,)
        self.dtype: np.dtype = np.dtype(bool)  # Any other type takes its place.
        self._folder = folder
        self._spool = Spool(self.dtype, folder, on_disk=True)

    def append(self, slab: np.ndarray) -> None:
        if (wider := np.result_type(self.dtype, slab.dtype)) != self.dtype:
            earlier, self._spool, self.dtype = self._spool, Spool(wider, self._folder, on_disk=True), wider
            for values in earlier:
                self._spool.append(values)
        self._spool.append(slab.reshape(-1))
        self.shape = (self.shape[0] + len(slab), *slab.shape[1:])

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        width = math.prod(self.shape[1:])
        return self._spool.take(rows * width, (rows + 1) * width).reshape(len(rows), *self.shape[1:])
