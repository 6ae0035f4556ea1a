"""AnnData, in an .h5ad file or in memory. Only the matrix that is modelled is read."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from raytrain_neuro.data.cells.config import CellDataConfig
from raytrain_neuro.data.cells.spooled import SpooledMatrix
from raytrain_neuro.data.cells.table import (
    UNTYPED,
    Outline,
    are_counts,
    checked_matrix,
    checked_slabs,
    modality_names,
    texts,
)
from raytrain_neuro.data.readers.sparse_hdf5 import StoredMatrix
from raytrain_neuro.data.spans import slab_rows
from raytrain_neuro.errors import InputError, suggest

# Where raw counts are looked for, in order. X is often normalised, or made binary.
COUNT_PLACES = ("counts", "count", "raw_counts", "counts_raw", "umi", "umis", "X", "raw")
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
        matrices = {"X": data.X, "raw": None if data.raw is None else data.raw.X}
        own_raw = data.raw is not None
        found = {name: data.layers[name] for name in data.layers if name}
        found |= {name: matrix for name, matrix in matrices.items() if matrix is not None}
        return cls(found, data.obs, lambda name: data.raw.var if name == "raw" and own_raw else data.var)

    def outline(self, config: CellDataConfig) -> Outline:
        origin = self._choose(config.layer)
        var = self.var(origin)
        modalities = np.full(len(var), UNTYPED)
        for column in FEATURE_TYPE_COLUMNS:
            if column in var and BIOTYPE not in set(var[column]):
                modalities = modality_names(var[column])
                break
        annotations = {
            name: texts(self.obs[column].astype(object).where(self.obs[column].notna(), "unlabelled"))
            for name, column in (("batch", config.batch_key or "batch"), ("cell_type", "cell_type"))
            if column in self.obs
        }
        columns = tuple(map(str, self.obs))
        return Outline(texts(self.obs.index), texts(var.index), modalities, annotations, origin, columns)

    def values(self, origin: str) -> Any:
        matrix = self.matrices[origin]
        if hasattr(matrix, "to_memory"):
            return matrix.to_memory()
        if not hasattr(matrix, "attrs"):
            return matrix
        if not hasattr(matrix, "shape"):
            from anndata.io import read_elem

            return read_elem(matrix)
        return sparse.vstack(list(_dense_slabs(matrix)))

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
            "--set data.layer=X --set model.likelihood=zin."
        )


def _dense_slabs(matrix: Any) -> Iterator[sparse.csr_matrix]:
    step, kind = slab_rows(matrix.shape[1]), np.promote_types(matrix.dtype, np.float32)
    # A compressed chunk is unpacked again by every read that touches it.
    chunk_rows = (getattr(matrix, "chunks", None) or (1,))[0]
    read = min(max(step, chunk_rows), MAX_SLABS_A_READ * step)
    for first in range(0, max(1, matrix.shape[0]), read):
        rows = matrix[first : first + read]
        for start in range(0, max(1, len(rows)), step):
            yield sparse.csr_matrix(rows[start : start + step].astype(kind))


def _first_values(matrix: Any) -> np.ndarray:
    if sparse.issparse(matrix):
        return matrix.tocsr().data[:SAMPLED_VALUES] if matrix.format != "csc" else matrix.data[:SAMPLED_VALUES]
    if not hasattr(matrix, "shape"):
        return matrix["data"][:SAMPLED_VALUES]
    rows = matrix[: max(1, SAMPLED_VALUES // max(1, matrix.shape[1]))]
    return rows.data if sparse.issparse(rows) else np.asarray(rows)


@contextmanager
def opened(path: Path) -> Iterator[Annotated]:
    import anndata
    import h5py
    from anndata.io import read_elem

    with warnings.catch_warnings(), h5py.File(path, "r") as file:
        # anndata warns of old encodings, which it reads correctly.
        warnings.simplefilter("ignore")
        if "obs" not in file or "var" not in file:
            raise InputError("isn't an AnnData file: it has no obs and var. Save it with AnnData.write_h5ad.")
        if isinstance(file["obs"], h5py.Dataset):
            # Before anndata 0.7 the categories lay in `uns`, and only its whole-file reader puts them back.
            yield Annotated.of(anndata.read_h5ad(path))
            return
        matrices = dict(file["layers"]) if "layers" in file else {}
        for name, node in (("X", "X"), ("raw", "raw/X")):
            if node in file and file[node].attrs.get("encoding-type") != "null":
                matrices[name] = file[node]
        own_raw = "raw/X" in file
        yield Annotated(
            matrices,
            read_elem(file["obs"]),
            lambda name: read_elem(file["raw/var" if name == "raw" and own_raw else "var"]),
        )


def outline(path: Path, config: CellDataConfig) -> Outline:
    with opened(path) as data:
        return data.outline(config)


def values(path: Path, origin: str, folder: Path) -> sparse.csr_matrix | SpooledMatrix:
    """The (cells, features) matrix that the outline chose."""
    with opened(path) as data:
        matrix = data.matrices[origin]
        if hasattr(matrix, "attrs") and hasattr(matrix, "shape"):
            return checked_slabs(_dense_slabs(matrix), folder)
        encoding = getattr(matrix, "attrs", {}).get("encoding-type")
        if encoding not in ("csr_matrix", "csc_matrix") or "shape" not in matrix.attrs:
            return checked_matrix(data.values(origin))
        cells, features = map(int, matrix.attrs["shape"])
        # Refuses a type that scipy can't compute with, as anndata does.
        sparse.csr_matrix((1, 1), dtype=matrix["data"].dtype)
        if encoding == "csr_matrix":
            return checked_slabs(StoredMatrix(matrix, (cells, features)).slabs(), folder)
        return checked_slabs(StoredMatrix(matrix, (features, cells)).transposed_slabs(folder), folder)
