"""AnnData, in an .h5ad file or in memory. Only the matrix that is modelled is read."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from scipy import sparse

from raytrain_neuro.data.cells.config import CellDataConfig
from raytrain_neuro.data.cells.sparse_hdf5 import StoredMatrix, open_file
from raytrain_neuro.data.cells.spooled import Matrix
from raytrain_neuro.data.cells.table import (
    UNTYPED,
    Outline,
    are_counts,
    checked_matrix,
    checked_slabs,
    modality_names,
    texts,
)
from raytrain_neuro.data.spool import chunk_rows
from raytrain_neuro.messages import InputError, suggest

# Where raw counts are looked for, in order. X is often normalised, or made binary.
COUNT_PLACES = ("counts", "count", "raw_counts", "counts_raw", "umi", "umis", "X", "raw")
NODES = {"X": "X", "raw": "raw/X"}
FEATURE_TYPE_COLUMNS = ("feature_types", "feature_type", "modality")
# CELLxGENE keeps biotypes such as "protein_coding" under `feature_type`. Those aren't modalities.
BIOTYPE = "protein_coding"
SAMPLED_VALUES = 200_000
MAX_SLABS_A_READ = 16


@dataclass(frozen=True)
class Annotated:
    """An AnnData's parts. A matrix is an array or an HDF5 node, and `var` gives the feature table for one."""

    matrices: dict[str, Any]
    obs: Any
    var: Callable[[str], Any]

    @classmethod
    def of(cls, data: Any) -> "Annotated":
        matrices = [*data.layers.items(), ("X", data.X), ("raw", getattr(data.raw, "X", None))]
        found = {name: matrix for name, matrix in matrices if name and matrix is not None}
        return cls(found, data.obs, lambda name: getattr(data.raw if name == "raw" else None, "var", data.var))

    def outline(self, config: CellDataConfig) -> Outline:
        origin = self._choose(config.layer)
        var = self.var(origin)
        types = [var[name] for name in FEATURE_TYPE_COLUMNS if name in var and BIOTYPE not in set(var[name])]
        modalities = modality_names(types[0]) if types else np.full(len(var), UNTYPED)
        annotations = {
            name: texts(self.obs[column].astype(object).where(self.obs[column].notna(), "unlabelled"))
            for name, column in (("batch", config.batch_key or "batch"), ("cell_type", "cell_type"))
            if column in self.obs
        }
        columns, ids = tuple(map(str, self.obs)), texts(var.get("gene_ids", ()))
        return Outline(texts(self.obs.index), texts(var.index), modalities, annotations, origin, columns, ids)

    def load(self, origin: str) -> sparse.csr_matrix:
        from anndata.io import read_elem

        matrix = self.matrices[origin]
        if isinstance(matrix, h5py.Dataset):
            return checked_matrix(sparse.vstack(list(_dense_slabs(matrix))))
        if isinstance(matrix, h5py.Group):
            return checked_matrix(read_elem(matrix))
        return checked_matrix(matrix.to_memory() if hasattr(matrix, "to_memory") else matrix)

    def _choose(self, layer: str | None) -> str:
        if not self.matrices:
            raise InputError("has no matrix: X, raw and layers are all empty. Save it with its counts.")
        if layer is not None:
            if layer not in self.matrices:
                raise InputError(f"has no matrix {layer!r} (data.layer). {suggest(layer, self.matrices)}")
            return layer
        for place in COUNT_PLACES:
            for name, matrix in self.matrices.items():
                if name.lower() == place.lower() and are_counts(_first_values(matrix)):
                    return name
        whole = [name for name, matrix in self.matrices.items() if are_counts(_first_values(matrix))]
        if whole:
            raise InputError(
                f"has no raw counts in X, raw or layers['counts'], but whole numbers in {', '.join(whole)}. "
                f"To model those, use --set data.layer={whole[0]}."
            )
        raise InputError(
            f"has no raw counts: there are fractions, negative values or NaN in {', '.join(self.matrices)}. Save the "
            "counts in layers['counts'], or model the values as they are with "
            f"--set data.layer={'X' if 'X' in self.matrices else min(self.matrices)} --set model.likelihood=zin."
        )


def _dense_slabs(matrix: h5py.Dataset) -> Iterator[sparse.csr_matrix]:
    step, kind = chunk_rows(matrix.shape[1]), np.promote_types(matrix.dtype, np.float32)
    # A compressed chunk is unpacked again by every read that touches it.
    stored_rows = (matrix.chunks or (1,))[0]
    read = min(max(step, stored_rows), MAX_SLABS_A_READ * step)
    for first in range(0, max(1, matrix.shape[0]), read):
        rows = matrix[first : first + read]
        for start in range(0, max(1, len(rows)), step):
            yield sparse.csr_matrix(rows[start : start + step].astype(kind))


def _first_values(matrix: Any) -> np.ndarray:
    if sparse.issparse(matrix):
        return (matrix if matrix.format == "csc" else matrix.tocsr()).data[:SAMPLED_VALUES]
    if isinstance(matrix, h5py.Group):
        return matrix["data"][:SAMPLED_VALUES]
    rows = matrix[: max(1, SAMPLED_VALUES // max(1, matrix.shape[1]))]
    return rows.data if sparse.issparse(rows) else np.asarray(rows)


@contextmanager
def opened(path: Path) -> Iterator[Annotated]:
    import anndata
    from anndata.io import read_elem

    with warnings.catch_warnings(), open_file(path) as file:
        # anndata warns of old encodings, which it reads correctly.
        warnings.simplefilter("ignore")
        if isinstance(file["obs"], h5py.Dataset):
            # Before anndata 0.7 the categories lay in `uns`, and only its whole-file reader puts them back.
            yield Annotated.of(anndata.read_h5ad(path))
            return
        nodes = dict(file.get("layers", {})) | {name: file[at] for name, at in NODES.items() if at in file}
        nodes = {name: node for name, node in nodes.items() if node.attrs.get("encoding-type") != "null"}
        raw_var = file["raw/var" if "raw/X" in file else "var"]
        yield Annotated(
            nodes, read_elem(file["obs"]), lambda name: read_elem(raw_var if name == "raw" else file["var"])
        )


def outline(path: Path, config: CellDataConfig) -> Outline:
    with opened(path) as data:
        return data.outline(config)


def values(path: Path, outline: Outline, folder: Path) -> Matrix:
    with opened(path) as data:
        matrix = data.matrices[outline.origin]
        if isinstance(matrix, h5py.Dataset):
            return checked_slabs(_dense_slabs(matrix), folder)
        encoding = getattr(matrix, "attrs", {}).get("encoding-type")
        if encoding == "csr_matrix":
            return checked_slabs(StoredMatrix(matrix, matrix.attrs["shape"]).slabs(), folder)
        if encoding == "csc_matrix":
            return checked_slabs(StoredMatrix(matrix, matrix.attrs["shape"][::-1]).transposed_slabs(folder), folder)
        return data.load(outline.origin)
