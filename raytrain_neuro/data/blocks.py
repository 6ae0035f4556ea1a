"""Columns of rows as Arrow tables, and back as zero-copy views."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from raytrain_neuro.data.session import Column


def column_of(values: Any) -> Column:
    """The layout of an array, a sparse matrix or a list of (bins, ...) arrays."""
    if isinstance(values, list):
        return Column(kind="timed", shape=values[0].shape[1:])
    if hasattr(values, "tocsr"):
        return Column(kind="sparse", shape=values.shape[1:])
    return Column(kind="text" if values.dtype.kind in "UO" else "fixed", shape=values.shape[1:])


def to_table(values: Mapping[str, Any], columns: Mapping[str, Column]) -> pa.Table:
    """A copy, so the caller may reuse its arrays."""
    arrays = {}
    for name, column in columns.items():
        rows = values[name]
        if column.kind == "text":
            arrays[name] = pa.array([str(text) for text in rows], pa.large_string())
        elif column.kind == "sparse":
            matrix = rows.tocsr(copy=True)
            matrix.sum_duplicates()
            arrays[name] = _lists(matrix.indptr, matrix.data)
            arrays[f"{name}.indices"] = _lists(matrix.indptr, matrix.indices.astype(np.int32))
        elif column.kind == "timed":
            ends = np.cumsum([0] + [row.size for row in rows])
            arrays[name] = _lists(ends, np.concatenate([row.reshape(-1) for row in rows]))
        else:
            arrays[name] = _lists(np.arange(len(rows) + 1) * math.prod(column.shape), rows.flatten())
    return pa.table(arrays)


def _lists(ends: np.ndarray, flat: np.ndarray) -> pa.Array:
    # Arrow packs booleans into bits, which numpy can't view.
    flat = flat.view(np.uint8) if flat.dtype == bool else flat.astype(flat.dtype.newbyteorder("="), copy=False)
    return pa.LargeListArray.from_arrays(pa.array(ends, pa.int64()), pa.array(flat))


def write_block(path: Path, table: pa.Table) -> None:
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_file(file, table.schema) as writer:
        writer.write_table(table.combine_chunks())


def read_block(path: Path | str) -> pa.Table:
    """Map a block into memory without copying it."""
    with pa.memory_map(str(path)) as file:
        return pa.ipc.open_file(file).read_all()


@dataclass(frozen=True)
class _ArrayInFile:
    path: str
    offset: int
    dtype: np.dtype

    def __getitem__(self, span: slice) -> np.ndarray:
        size, file = self.dtype.itemsize, os.open(self.path, os.O_RDONLY)
        try:  # Several times as fast as np.fromfile, for a short row.
            content = os.pread(file, (span.stop - span.start) * size, self.offset + span.start * size)
        finally:
            os.close(file)
        return np.frombuffer(content, self.dtype)


class BlockView:
    """Numpy views of one block's buffers: for each column, where its rows start and end, and their values."""

    def __init__(self, table: pa.Table) -> None:
        self.bytes: int = table.nbytes
        self._lists: dict[str, tuple[np.ndarray, Any]] = {}
        for name, chunks in zip(table.column_names, table.columns, strict=True):
            array = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
            if pa.types.is_large_string(array.type):
                _, ends, text = array.buffers()
                self._lists[name] = (np.frombuffer(ends, np.int64)[array.offset :], np.frombuffer(text, np.uint8))
            else:
                self._lists[name] = (array.offsets.to_numpy(), array.values.to_numpy())

    @classmethod
    def unmapped(cls, path: str) -> "BlockView":
        """A view that reads each row from the file, and so takes next to no memory."""
        with pa.memory_map(path) as file:
            whole = file.read_buffer()
        view = cls(pa.ipc.open_file(whole).read_all())
        for name, (ends, flat) in view._lists.items():
            values = _ArrayInFile(path, flat.ctypes.data - whole.address, flat.dtype) if flat.size else flat.copy()
            view._lists[name] = (ends.copy(), values)
        return view

    def row(self, name: str, column: Column, row: int, bins: slice) -> np.ndarray:
        """One row of a column. `bins` cuts a timed one, and a sparse one is made dense."""
        ends, flat = self._lists[name]
        start, stop = ends[row : row + 2].tolist()
        if column.kind == "text":
            return np.asarray(flat[start:stop].tobytes().decode())
        if column.kind == "sparse":
            dense = np.zeros(column.shape, flat.dtype)
            dense[self._lists[f"{name}.indices"][1][start:stop]] = flat[start:stop]
            return dense
        if column.kind == "timed":
            starts = range(start, stop, math.prod(column.shape))[bins]
            return flat[starts.start : starts.stop].reshape(-1, *column.shape)
        return flat[start:stop].reshape(column.shape)


def row_bytes(values: Any, column: Column) -> np.ndarray:
    """About how much each row takes in a block."""
    if column.kind == "timed":
        return np.array([row.nbytes for row in values])
    if column.kind == "sparse":
        return np.diff(values.indptr) * (values.dtype.itemsize + 4)
    return np.full(len(values), values.dtype.itemsize * math.prod(column.shape))
