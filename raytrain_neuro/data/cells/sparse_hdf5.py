"""Sparse matrices that HDF5 files hold as `data`, `indices` and `indptr`, read a slab of rows at a time."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import h5py
import hdf5plugin  # noqa: F401  (it adds Zstandard, Blosc and LZ4 to h5py)
import numpy as np
from scipy import sparse

from raytrain_neuro.data.spool import Spool, spans


def open_file(path: Path) -> h5py.File:
    """With HDF5's own small chunk cache. Slabs are read once and in order, so a larger one would only take memory."""
    return h5py.File(path, "r")


class StoredMatrix:
    """A CSR matrix in an HDF5 group, of which only `indptr` has been read."""

    def __init__(self, group: h5py.Group, shape: Iterable[int]) -> None:
        self.shape = tuple(map(int, shape))
        self._data, self._indices, self._indptr = group["data"], group["indices"], group["indptr"][:].astype(np.int64)
        self.sizes = np.diff(self._indptr)
        stored = min(len(self._data), len(self._indices))
        if len(self.sizes) != self.shape[0] or self._indptr[0] or self._indptr[-1] > stored or (self.sizes < 0).any():
            raise ValueError("indptr doesn't fit the matrix")

    def rows(self, span: slice) -> sparse.csr_matrix:
        indptr = self._indptr[span.start : span.stop + 1]
        entries = slice(indptr[0], indptr[-1])
        parts = self._data[entries], self._indices[entries], indptr - indptr[0]
        slab = sparse.csr_matrix(parts, (len(indptr) - 1, self.shape[1]))
        # scipy trusts indices, and crashes on one that is out of range.
        slab.check_format(full_check=True)
        return slab

    def slabs(self) -> Iterator[sparse.csr_matrix]:
        return map(self.rows, spans(self.sizes))

    def transposed_slabs(self, folder: Path) -> Iterator[sparse.coo_matrix]:
        """The rows of the transpose. Every slab has some of each, so the entries are first sorted into a file."""
        sizes = np.zeros(self.shape[1], np.int64)
        for slab in self.slabs():
            sizes += slab.getnnz(axis=0)
        targets = spans(sizes)
        edges = [0, *(target.stop for target in targets)]
        starts = np.r_[0, np.cumsum(sizes)][edges]
        ends = starts[:-1].copy()
        kind = np.dtype([("row", np.int32), ("column", np.int32), ("value", self._data.dtype)])
        spool = Spool(kind, folder, on_disk=True)
        for span in spans(self.sizes):
            part = self.rows(span).T.tocsr().tocoo()
            entries = np.rec.fromarrays([part.row, part.col + span.start, part.data], kind).view(np.ndarray)
            for number, piece in enumerate(np.split(entries, np.searchsorted(part.row, edges[1:-1]))):
                spool.write(ends[number], piece)
                ends[number] += len(piece)
        for target, start, end in zip(targets, starts[:-1], ends, strict=True):
            found = spool.read(start, end)
            places = found["row"] - target.start, found["column"].copy()
            yield sparse.coo_matrix((found["value"].copy(), places), (target.stop - target.start, self.shape[0]))
