"""Cells by features, in the one form that every reader gives."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from scipy import sparse

from raytrain_neuro.data.source import READ_ERRORS, reading
from raytrain_neuro.data.spool import Spool
from raytrain_neuro.messages import InputError

MODALITY_NAMES = {
    "gene_expression": "rna",
    "gex": "rna",
    "antibody_capture": "protein",
    "adt": "protein",
    "peaks": "atac",
}
# The modalities that show a column to hold feature types, and not chromosomes or biotypes.
FEATURE_TYPES = {
    *MODALITY_NAMES.values(),
    *("crispr_guide_capture", "multiplexing_capture", "antigen_capture", "protein_expression", "motifs", "custom"),
    *("hto", "antibody", "abseq"),
}
UNTYPED, RNA = "", "rna"
ANNOTATIONS = ("batch", "cell_type")
CSR_PARTS = ("data", "indices", "indptr")


@dataclass(frozen=True)
class SpooledMatrix:
    """Stands in for a CSR matrix that is in a temporary file. Indexing it reads nothing, and `tocsr` does.

    Attributes:
        starts, sizes: Each row's entries in the spool.
        counts: Whether all the values are counts.
        columns: Those of the stored `width` that it has, if not all.
    """

    spool: Spool
    starts: np.ndarray
    sizes: np.ndarray
    width: int
    dtype: np.dtype
    counts: bool
    columns: np.ndarray | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.sizes), self.width if self.columns is None else len(self.columns)

    def getnnz(self, axis: Literal[1]) -> np.ndarray:
        """Counted over all the stored columns."""
        return self.sizes

    def __getitem__(self, key: np.ndarray | tuple[slice, np.ndarray]) -> "SpooledMatrix":
        """`[rows]`, or once, `[:, columns]`."""
        if isinstance(key, tuple):
            return replace(self, columns=key[1])
        return replace(self, starts=self.starts[key], sizes=self.sizes[key])

    def tocsr(self) -> sparse.csr_matrix:
        entries = self.spool.take(self.starts, self.starts + self.sizes)
        parts = entries["value"].astype(self.dtype), entries["column"].copy(), np.r_[0, np.cumsum(self.sizes)]
        matrix = sparse.csr_matrix(parts, (len(self.sizes), self.width))
        return matrix if self.columns is None else matrix[:, self.columns]


@dataclass(frozen=True)
class Modality:
    """One kind of measurement: (features,) names and (cells, features) values."""

    features: np.ndarray
    values: sparse.csr_matrix | SpooledMatrix


@dataclass(frozen=True)
class CellTable:
    """One session: the same cells, in the same order, in each modality."""

    cells: np.ndarray
    modalities: dict[str, Modality]
    annotations: dict[str, np.ndarray] = field(default_factory=dict)

    def take(self, rows: np.ndarray) -> "CellTable":
        return CellTable(
            self.cells[rows],
            {name: Modality(one.features, one.values[rows]) for name, one in self.modalities.items()},
            {name: labels[rows] for name, labels in self.annotations.items()},
        )

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Plain arrays, as a Source holds them."""
        arrays = {"cells": self.cells, **self.annotations}
        for name, modality in self.modalities.items():
            arrays[f"{name}/features"] = modality.features
            arrays |= {f"{name}/{part}": getattr(modality.values, part) for part in CSR_PARTS}
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "CellTable":
        modalities = {}
        for name in (key.removesuffix("/features") for key in arrays if key.endswith("/features")):
            features, parts = arrays[f"{name}/features"], tuple(arrays[f"{name}/{part}"] for part in CSR_PARTS)
            modalities[name] = Modality(features, sparse.csr_matrix(parts, (len(arrays["cells"]), len(features))))
        return cls(arrays["cells"], modalities, {name: arrays[name] for name in ANNOTATIONS if name in arrays})


@dataclass(frozen=True)
class Outline:
    """A matrix's row and column names, which are quick to read, and the way to its values.

    Attributes:
        cells: (cells,) names.
        features: (features,) names.
        modalities: (features,) the modality of each, or UNTYPED where the file doesn't say.
        chunks: Gives the matrix in one or more chunks of rows, all of one type. It takes a folder for any files.
        annotations: (cells,) text for "batch" and "cell_type", where the file has them.
        origin: Which of the file's matrices is read, if it may have several.
        columns: The names of all its cell annotations.
        feature_ids: (features,) other names, such as Ensembl's, or none.
        companions: The other files that were read.
        ambiguous: Whether only data.matrix_rows could tell the cells from the features.
        notes: What was assumed, for the user.
    """

    cells: np.ndarray
    features: np.ndarray
    modalities: np.ndarray
    chunks: Callable[[Path], Iterable[Any]]
    annotations: dict[str, np.ndarray] = field(default_factory=dict)
    origin: str = ""
    columns: tuple[str, ...] = ()
    feature_ids: np.ndarray = field(default_factory=lambda: np.array([], str))
    companions: tuple[Path, ...] = ()
    ambiguous: bool = False
    notes: list[str] = field(default_factory=list)

    def spooled(self, folder: Path) -> SpooledMatrix:
        """As `checked_matrix`, in a temporary file in `folder`. The last chunk may still decide the type."""
        spool, lengths, counts, largest = None, [], True, 0
        for chunk in map(_canonical, self.chunks(folder)):
            entries = np.empty(chunk.nnz, [("column", np.int32), ("value", chunk.dtype)])
            entries["column"], entries["value"] = chunk.indices, chunk.data
            spool = spool or Spool(entries.dtype, folder, on_disk=True)
            spool.append(entries)
            lengths.append(np.diff(chunk.indptr))
            counts, largest = counts and are_counts(chunk.data), max(largest, chunk.data.max(initial=0))
        assert spool
        sizes, width = np.concatenate(lengths, dtype=np.int64), chunk.shape[1]
        if (len(sizes), width) != (len(self.cells), len(self.features)):
            raise InputError(
                f"has a matrix of {len(sizes)} cells by {width} features, but names for "
                f"{len(self.cells)} by {len(self.features)}. Save it again."
            )
        return SpooledMatrix(spool, np.cumsum(sizes) - sizes, sizes, width, _value_type(counts, largest), counts)

    def table(self, matrix: sparse.csr_matrix | SpooledMatrix, untyped: str) -> CellTable:
        """Divide its checked matrix into the modalities. `untyped` names the features of no stated type."""
        if not min(matrix.shape):
            raise InputError(f"is empty, with {matrix.shape[0]} cells and {matrix.shape[1]} features. Leave it out.")
        kinds = np.unique(self.modalities).tolist()
        modalities = {}
        for kind in kinds:
            columns = np.flatnonzero(self.modalities == kind)
            part = matrix if len(kinds) == 1 else matrix[:, columns]
            modalities[kind or untyped] = Modality(unique_names(self.features[columns]), part)
        return CellTable(self.cells, modalities, self.annotations)


def checked_matrix(values: object) -> sparse.csr_matrix:
    """A finite CSR copy with no stored zeros: int32 if the values are counts, and float32 otherwise."""
    matrix = _canonical(values)
    return matrix.astype(_value_type(are_counts(matrix.data), matrix.data.max(initial=0)), copy=False)


def _canonical(values: object) -> sparse.csr_matrix:
    given = values if sparse.issparse(values) else np.asarray(values)
    if given.ndim != 2 or given.dtype.kind not in "biuf":  # type: ignore[attr-defined]
        raise InputError("needs a matrix of numbers, with a row a cell and a column a feature.")
    if hasattr(given, "check_format"):
        # scipy trusts indices, and crashes on one that is out of range.
        given.check_format(full_check=True)
    if isinstance(given, np.ndarray) and given.dtype == np.float16:
        given = given.astype(np.float32)
    matrix = sparse.csr_matrix(given, copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    if not np.isfinite(matrix.data).all():
        raise InputError("has NaN or infinite values. Remove those cells or features.")
    return matrix


def _value_type(counts: bool, largest: float) -> np.dtype:
    return np.dtype(np.int32 if counts and float(largest) < 2**31 else np.float32)


def are_counts(values: np.ndarray) -> bool:
    return bool(np.isfinite(values).all() and (values >= 0).all() and (values == np.rint(values)).all())


@contextmanager
def reading_cells(name: object) -> Iterator[None]:
    """As `reading`, for any error: HDF5 and anndata raise nearly any type for a damaged file."""
    with reading(name):
        try:
            yield
        except READ_ERRORS:
            raise
        except Exception as error:
            raise ValueError(error) from error


def numbered(count: int) -> np.ndarray:
    """The names of cells or features that have none."""
    return np.arange(count).astype(str)


def are_numbered(names: np.ndarray) -> bool:
    return np.array_equal(names, numbered(len(names)))


def text_array(values: Iterable[object]) -> np.ndarray:
    return np.array(
        [value.decode(errors="replace") if isinstance(value, bytes) else str(value) for value in values], str
    )


def unique_names(names: np.ndarray) -> np.ndarray:
    """Repeats get -1, -2 and so on, as anndata gives them."""
    seen: Counter[str] = Counter()
    unique = []
    for name in names.tolist():
        unique.append(f"{name}-{seen[name]}" if seen[name] else name)
        seen[name] += 1
    return np.array(unique, str)


def modality_name(feature_type: str) -> str:
    """A short name that is safe in a column's or a score's name."""
    name = re.sub(r"\W+", "_", feature_type.lower()).strip("_")
    return MODALITY_NAMES.get(name, name)


def modality_names(feature_types: Iterable[object]) -> np.ndarray:
    kinds, places = np.unique(text_array(feature_types), return_inverse=True)
    return np.array([modality_name(kind) for kind in kinds], str)[places]
