"""Images in temporary files, which can be read in any order."""

import math
from pathlib import Path

import numpy as np

from raytrain_neuro.data.spikes.spool import Spool


class SpooledImages:
    """Stands in for the concatenation of the slabs that were appended, which may differ in type."""

    def __init__(self, folder: Path) -> None:
        self.shape: tuple[int, ...] = (0,)
        self._folder = folder
        self._spools: dict[np.dtype, Spool] = {}
        self._firsts: list[int] = []
        self._places: list[tuple[Spool, int]] = []

    @property
    def dtype(self) -> np.dtype:
        return np.result_type(*self._spools)

    def append(self, slab: np.ndarray) -> None:
        if slab.dtype not in self._spools:
            self._spools[slab.dtype] = Spool(slab.dtype, self._folder, on_disk=True)
        spool = self._spools[slab.dtype]
        self._firsts.append(self.shape[0])
        self._places.append((spool, spool.append(slab.reshape(-1))))
        self.shape = (self.shape[0] + len(slab), *slab.shape[1:])

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        width = math.prod(self.shape[1:])
        images = np.empty((len(rows), width), self.dtype)
        slabs = np.searchsorted(self._firsts, rows, side="right") - 1
        for image, row, slab in zip(images, rows.tolist(), slabs.tolist(), strict=True):
            spool, start = self._places[slab]
            start += (row - self._firsts[slab]) * width
            image[:] = spool.read(start, start + width)
        return images.reshape(len(rows), *self.shape[1:])
