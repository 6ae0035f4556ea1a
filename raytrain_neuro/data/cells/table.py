"""Cells by features, in the one form that every reader gives."""

import errno
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from scipy import sparse

from raytrain_neuro.data.cells.spooled import Matrix, SpooledMatrix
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
ONE_BATCH = "all"
NOT_FINITE = "has NaN or infinite values. Remove those cells or features."


@dataclass(frozen=True)
class Outline:
    """A file's row and column names, which are quick to read.

    Attributes:
        cells: (cells,) names.
        features: (features,) names.
        modalities: (features,) the modality of each, or UNTYPED where the file doesn't say.
        annotations: (cells,) text for "batch" and "cell_type", where the file has them.
        origin: Which of the file's matrices is read, if it may have several.
        columns: The names of all its cell annotations.
        feature_ids: (features,) other names, such as Ensembl's, or none.
        transposed: Whether a MatrixMarket file has a row a cell.
        ambiguous: Whether only data.matrix_rows could tell that.
        notes: What was assumed, for the user.
    """

    cells: np.ndarray
    features: np.ndarray
    modalities: np.ndarray
    annotations: dict[str, np.ndarray] = field(default_factory=dict)
    origin: str = ""
    columns: tuple[str, ...] = ()
    feature_ids: np.ndarray = field(default_factory=lambda: np.array([], str))
    transposed: bool = False
    ambiguous: bool = False
    notes: list[str] = field(default_factory=list)

    def check_shape(self, shape: tuple[int, int]) -> None:
        if shape != (len(self.cells), len(self.features)):
            raise InputError(
                f"has a matrix of {shape[0]} cells by {shape[1]} features, but names for "
                f"{len(self.cells)} by {len(self.features)}. Save it again."
            )

    @property
    def has_cell_names(self) -> bool:
        """False for the row numbers that stand in for missing names."""
        return not np.array_equal(self.cells, numbered(len(self.cells)))


@dataclass(frozen=True)
class Modality:
    """One kind of measurement: (features,) names and (cells, features) values."""

    features: np.ndarray
    values: Matrix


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
            {name: texts[rows] for name, texts in self.annotations.items()},
        )


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Put the file's name in front of what goes wrong. HDF5 and anndata raise nearly any type for a damaged file."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    except (PermissionError, FileNotFoundError) as error:
        raise InputError(f"{name}: can't be read ({error.strerror}).") from error
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise InputError(f"{name}: is damaged, or isn't in this format ({error}). Copy or save it again.") from error


def numbered(count: int) -> np.ndarray:
    return np.arange(count).astype(str)


def texts(values: Iterable[object]) -> np.ndarray:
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
    kinds, places = np.unique(texts(feature_types), return_inverse=True)
    return np.array([modality_name(kind) for kind in kinds], str)[places]


def are_counts(values: np.ndarray) -> bool:
    return bool(np.isfinite(values).all() and (values >= 0).all() and (values == np.rint(values)).all())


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
    return matrix


def _fit_int32(values: np.ndarray) -> bool:
    return are_counts(values) and values.max(initial=0) < 2**31


def checked_matrix(values: object) -> sparse.csr_matrix:
    """A finite CSR copy with no stored zeros: int32 if the values are counts, and float32 otherwise."""
    matrix = _canonical(values)
    if not np.isfinite(matrix.data).all():
        raise InputError(NOT_FINITE)
    return matrix.astype(np.int32 if _fit_int32(matrix.data) else np.float32, copy=False)


def checked_slabs(slabs: Iterable[object], folder: Path) -> SpooledMatrix:
    """`checked_matrix` for slabs of rows, which go to a temporary file. The last slab may still change the type."""
    finite = whole = True

    def check(values: object) -> sparse.csr_matrix:
        nonlocal finite, whole
        slab = _canonical(values)
        finite = finite and bool(np.isfinite(slab.data).all())
        whole = whole and _fit_int32(slab.data)
        return slab

    matrix = SpooledMatrix.of(map(check, slabs), folder)
    if not finite:
        raise InputError(NOT_FINITE)
    return replace(matrix, dtype=np.dtype(np.int32 if whole else np.float32))


def tabulate(outline: Outline, matrix: Matrix, untyped: str) -> CellTable:
    """Divide a file's checked matrix into its modalities. `untyped` names the features of no stated type."""
    if not min(matrix.shape):
        raise InputError(f"is empty, with {matrix.shape[0]} cells and {matrix.shape[1]} features. Leave it out.")
    kinds = np.unique(outline.modalities).tolist()
    modalities = {}
    for kind in kinds:
        columns = np.flatnonzero(outline.modalities == kind)
        part = matrix if len(kinds) == 1 else matrix[:, columns]
        modalities[kind or untyped] = Modality(unique_names(outline.features[columns]), part)
    return CellTable(outline.cells, modalities, outline.annotations)
