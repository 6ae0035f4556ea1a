"""A sparse matrix in a temporary file, whose rows can be read in any order."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias

import numpy as np
from scipy import sparse

from raytrain_neuro.data.spool import Spool, spans


@dataclass(frozen=True)
class SpooledMatrix:
    """Stands in for a CSR matrix. Each row is `sizes` entries of the spool from `starts`, read as `dtype`."""

    spool: Spool
    folder: Path
    starts: np.ndarray
    sizes: np.ndarray
    width: int
    dtype: np.dtype

    @classmethod
    def of(cls, slabs: Iterable[sparse.csr_matrix], folder: Path) -> "SpooledMatrix":
        """From one or more slabs of rows, all of one type."""
        spool, lengths = None, []
        for slab in slabs:
            entries = np.empty(slab.nnz, [("column", np.int32), ("value", slab.dtype)])
            entries["column"], entries["value"] = slab.indices, slab.data
            spool = spool or Spool(entries.dtype, folder, on_disk=True)
            spool.append(entries)
            lengths.append(np.diff(slab.indptr))
        assert spool
        sizes = np.concatenate(lengths, dtype=np.int64)
        return cls(spool, folder, np.cumsum(sizes) - sizes, sizes, slab.shape[1], slab.dtype)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.sizes), self.width

    def getnnz(self, axis: int) -> np.ndarray:
        assert axis == 1
        return self.sizes

    def __getitem__(self, key: np.ndarray | slice | tuple[slice, np.ndarray]) -> "SpooledMatrix":
        """`[rows]` reads nothing, and `[rows, columns]` is copied to a new file."""
        if isinstance(key, tuple):
            return self.of((slab[:, key[1]] for slab in row_slabs(self[key[0]])), self.folder)
        return replace(self, starts=self.starts[key], sizes=self.sizes[key])

    def tocsr(self) -> sparse.csr_matrix:
        entries = self.spool.take(self.starts, self.starts + self.sizes)
        parts = entries["value"].astype(self.dtype), entries["column"].copy(), np.r_[0, np.cumsum(self.sizes)]
        return sparse.csr_matrix(parts, self.shape)


Matrix: TypeAlias = sparse.csr_matrix | SpooledMatrix


def row_slabs(matrix: Matrix) -> Iterator[sparse.csr_matrix]:
    return (matrix[span].tocsr() for span in spans(matrix.getnnz(axis=1)))
