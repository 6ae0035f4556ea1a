"""Cell Ranger's .h5 matrices, and AnnData in a file or in memory. Only the matrix that is modelled is read."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import h5py
import hdf5plugin  # noqa: F401  (it adds Zstandard, Blosc and LZ4 to h5py)
import numpy as np
import pandas as pd
from scipy import sparse

from raytrain_neuro.data.cells.cell_table import (
    RNA,
    UNTYPED,
    CellTable,
    Outline,
    are_counts,
    checked_matrix,
    modality_names,
    text_array,
)
from raytrain_neuro.data.cells.config import CellDataConfig
from raytrain_neuro.data.spool import Spool, chunk_rows, spans
from raytrain_neuro.messages import InputError, suggest

# Where raw counts are looked for, in order. X is often normalised, or made binary.
COUNT_PLACES = ("counts", "count", "raw_counts", "counts_raw", "umi", "umis", "X", "raw")
FEATURE_TYPE_COLUMNS = ("feature_types", "feature_type", "modality")
# CELLxGENE keeps biotypes such as "protein_coding" under `feature_type`. Those aren't modalities.
BIOTYPE = "protein_coding"
SAMPLED_VALUES = 200_000
MAX_CHUNKS_A_READ = 16


def hdf5_format(path: Path) -> Literal["10x", "anndata"] | None:
    """By its content, since either kind may be named .h5."""
    with h5py.File(path) as file:
        return "10x" if _genomes(file) else "anndata" if "obs" in file and "var" in file else None


def _genomes(file: h5py.File) -> list[h5py.Group]:
    """Before version 3, a 10x file has a matrix for each."""
    return [one for one in file.values() if isinstance(one, h5py.Group) and {"indptr", "barcodes"} <= one.keys()]


def tenx_outline(path: Path) -> Outline:
    with h5py.File(path) as file:
        groups = _genomes(file)

        def column(*names: str) -> np.ndarray:
            return text_array(value for group in groups for name in names if name in group for value in group[name][:])

        cells = text_array(groups[0]["barcodes"][:])
        if any(not np.array_equal(text_array(group["barcodes"][:]), cells) for group in groups[1:]):
            raise InputError("has several genomes, each with its own cells. Save the one you want as .h5ad.")
        names = column("features/name" if "features" in groups[0] else "gene_names")
        types, ids = column("features/feature_type"), column("features/id", "genes")
    modalities = modality_names(types) if len(types) else np.full(len(names), RNA)
    return Outline(cells, names, modalities, lambda folder: _tenx_chunks(path), feature_ids=ids)


def _tenx_chunks(path: Path) -> Iterator[sparse.csr_matrix]:
    """anndata can't read these groups, which lack its attributes. Their columns are the cells."""

    def rows(group: h5py.Group, span: slice) -> sparse.csr_matrix:
        indptr = group["indptr"][span.start : span.stop + 1]
        parts = *(group[name][indptr[0] : indptr[-1]] for name in ("data", "indices")), indptr - indptr[0]
        matrix = sparse.csr_matrix(parts, (len(indptr) - 1, int(group["shape"][0])))
        matrix.check_format(full_check=True)
        return matrix

    with h5py.File(path) as file:
        groups = _genomes(file)
        for span in spans(np.sum([_stored_sizes(group) for group in groups], axis=0)):
            yield sparse.hstack([rows(group, span) for group in groups])


def _stored_sizes(group: h5py.Group) -> np.ndarray:
    """The entries in each compressed row or column. scipy trusts `indptr`, and crashes if it is wrong."""
    indptr = group["indptr"][:].astype(np.int64)
    if indptr[0] or indptr[-1] > min(len(group["data"]), len(group["indices"])) or (np.diff(indptr) < 0).any():
        raise ValueError("indptr doesn't fit the matrix")
    return np.diff(indptr)


@dataclass(frozen=True)
class AnnDataParts:
    """Each matrix by name, in memory or left in its file, with the table of cells and a matrix's table of features."""

    matrices: dict[str, Any]
    obs: Callable[[], pd.DataFrame]
    var: Callable[[str], pd.DataFrame]

    @classmethod
    def of(cls, data: Any) -> "AnnDataParts":
        matrices = [*data.layers.items(), ("X", data.X), ("raw", getattr(data.raw, "X", None))]
        found = {name: matrix for name, matrix in matrices if name and matrix is not None}
        return cls(found, lambda: data.obs, lambda name: getattr(data.raw if name == "raw" else None, "var", data.var))

    def outline(self, config: CellDataConfig) -> Outline:
        origin = self._chosen(config.layer)
        obs, var = self.obs(), self.var(origin)
        types = [var[name] for name in FEATURE_TYPE_COLUMNS if name in var and BIOTYPE not in set(var[name])]
        modalities = modality_names(types[0]) if types else np.full(len(var), UNTYPED)
        annotations = {
            name: text_array(obs[column].astype(object).where(obs[column].notna(), "unlabelled"))
            for name, column in (("batch", config.batch_key or "batch"), ("cell_type", "cell_type"))
            if column in obs
        }
        cells, features, ids = text_array(obs.index), text_array(var.index), text_array(var.get("gene_ids", ()))
        columns = tuple(map(str, obs))
        return Outline(cells, features, modalities, partial(self.chunks, origin), annotations, origin, columns, ids)

    def chunks(self, name: str, folder: Path) -> Iterable[Any]:
        from anndata.io import sparse_dataset

        node = self.matrices[name]
        if not isinstance(node, h5py.Group):
            return _dense_chunks(node) if isinstance(node, h5py.Dataset) else [node]
        matrix, stored = sparse_dataset(node), spans(_stored_sizes(node))
        return (matrix[span] for span in stored) if matrix.format == "csr" else _row_chunks(matrix, stored, folder)

    def _chosen(self, layer: str | None) -> str:
        if not self.matrices:
            raise InputError("has no matrix: X, raw and layers are all empty. Save it with its counts.")
        if layer is not None:
            if layer not in self.matrices:
                raise InputError(f"has no matrix {layer!r} (data.layer). {suggest(layer, self.matrices)}")
            return layer
        usual = [name for place in COUNT_PLACES for name in self.matrices if name.lower() == place.lower()]
        if counts := next((name for name in usual if _starts_with_counts(self.matrices[name])), None):
            return counts
        if whole := [name for name, matrix in self.matrices.items() if _starts_with_counts(matrix)]:
            raise InputError(
                f"has no raw counts in X, raw or layers['counts'], but whole numbers in {', '.join(whole)}. "
                f"To model those, use --set data.layer={whole[0]}."
            )
        raise InputError(
            f"has no raw counts: there are fractions, negative values or NaN in {', '.join(self.matrices)}. Save the "
            "counts in layers['counts'], or model the values as they are with "
            f"--set data.layer={'X' if 'X' in self.matrices else min(self.matrices)} --set model.likelihood=zin."
        )


def _starts_with_counts(matrix: Any) -> bool:
    if sparse.issparse(matrix):
        return are_counts((matrix if matrix.format == "csc" else matrix.tocsr()).data[:SAMPLED_VALUES])
    if isinstance(matrix, h5py.Group):
        return are_counts(matrix["data"][:SAMPLED_VALUES])
    rows = matrix[: max(1, SAMPLED_VALUES // max(1, matrix.shape[1]))]
    return are_counts(rows.data if sparse.issparse(rows) else np.asarray(rows))


def anndata_table(data: Any, config: CellDataConfig, untyped: str) -> CellTable:
    """Of an AnnData in memory, which may be backed by a file."""
    parts = AnnDataParts.of(data)
    outline = parts.outline(config)
    matrix = parts.matrices[outline.origin]
    if isinstance(matrix, h5py.Dataset):
        matrix = sparse.vstack(list(_dense_chunks(matrix)))
    return outline.table(checked_matrix(matrix.to_memory() if hasattr(matrix, "to_memory") else matrix), untyped)


def h5ad_outline(path: Path, config: CellDataConfig) -> Outline:
    with _open_h5ad(path) as parts:
        outline = parts.outline(config)
    return replace(outline, chunks=partial(_h5ad_chunks, path, outline.origin))


@contextmanager
def _open_h5ad(path: Path) -> Iterator[AnnDataParts]:
    from anndata import read_h5ad
    from anndata.io import read_elem

    # anndata warns of old encodings, which it reads correctly.
    with warnings.catch_warnings(action="ignore"), h5py.File(path) as file:
        if isinstance(file["obs"], h5py.Dataset):
            # Before anndata 0.7 the categories lay in `uns`, and only its whole-file reader puts them back.
            yield AnnDataParts.of(read_h5ad(path))
            return
        nodes = dict(file.get("layers", {}))
        nodes |= {name: file[place] for name, place in (("X", "X"), ("raw", "raw/X")) if place in file}
        yield AnnDataParts(
            {name: node for name, node in nodes.items() if node.attrs.get("encoding-type") != "null"},
            lambda: read_elem(file["obs"]),
            lambda name: read_elem(file["raw/var" if name == "raw" and "raw/X" in file else "var"]),
        )


def _h5ad_chunks(path: Path, name: str, folder: Path) -> Iterator[Any]:
    with _open_h5ad(path) as parts:
        yield from parts.chunks(name, folder)


def _dense_chunks(matrix: h5py.Dataset) -> Iterator[sparse.csr_matrix]:
    step, kind = chunk_rows(matrix.shape[1]), np.promote_types(matrix.dtype, np.float32)
    # A compressed chunk is unpacked again by every read that touches it.
    stored_rows = (matrix.chunks or (1,))[0]
    read = min(max(step, stored_rows), MAX_CHUNKS_A_READ * step)
    for first in range(0, max(1, matrix.shape[0]), read):
        rows = matrix[first : first + read]
        for start in range(0, max(1, len(rows)), step):
            yield sparse.csr_matrix(rows[start : start + step].astype(kind))


def _row_chunks(matrix: Any, column_spans: list[slice], folder: Path) -> Iterator[sparse.coo_matrix]:
    """Of a CSC matrix, which anndata would load whole to give any rows. So its entries are sorted through a file."""
    sizes = np.zeros(matrix.shape[0], np.int64)
    for span in column_spans:
        (columns := matrix[:, span]).check_format(full_check=True)
        sizes += np.bincount(columns.indices, minlength=len(sizes))
    row_spans = spans(sizes)
    edges = [0, *(span.stop for span in row_spans)]
    kind = np.dtype([("row", np.int32), ("column", np.int32), ("value", matrix.dtype)])
    spool, places = Spool(kind, folder, on_disk=True), []
    for span in column_spans:
        part = matrix[:, span].tocsr().tocoo()
        start = spool.append(np.rec.fromarrays([part.row, part.col + span.start, part.data], kind).view(np.ndarray))
        places.append(start + np.searchsorted(part.row, edges))
    for span, (starts, ends) in zip(row_spans, pairwise(np.transpose(places)), strict=True):
        found = spool.take(starts, ends)
        indices = found["row"] - span.start, found["column"].copy()
        yield sparse.coo_matrix((found["value"].copy(), indices), (span.stop - span.start, matrix.shape[1]))
