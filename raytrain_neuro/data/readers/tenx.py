"""Cell Ranger's count matrices: an .h5 file, or a MatrixMarket file beside its two tables. Both have genes as rows."""

import gzip
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from raytrain_neuro.data.cells.spooled import SpooledMatrix
from raytrain_neuro.data.cells.table import UNTYPED, Outline, checked_matrix, checked_slabs, modality_names, texts
from raytrain_neuro.data.readers.sparse_hdf5 import StoredMatrix
from raytrain_neuro.data.readers.text_table import open_text
from raytrain_neuro.data.spans import spans
from raytrain_neuro.errors import InputError

MATRIX_MARKET = re.compile(r"(?P<prefix>.*)matrix\.mtx(\.gz)?")
# Cell Ranger before version 3 measured nothing else.
OLD_MODALITY = "rna"


def companions(matrix: Path) -> tuple[Path, Path]:
    """The barcodes and features beside a MatrixMarket file. GEO puts a sample's name in front of all three."""
    named = MATRIX_MARKET.fullmatch(matrix.name)
    prefix = named["prefix"] if named else ""
    found = []
    for names in (("barcodes",), ("features", "genes")):
        paths = [matrix.with_name(f"{prefix}{name}.tsv{packed}") for name in names for packed in (".gz", "")]
        if not (present := [path for path in paths if path.is_file()]):
            raise InputError(f"has no {paths[0].name} beside it. Copy Cell Ranger's whole folder.")
        found.append(present[0])
    return found[0], found[1]


def is_h5_matrix(path: Path) -> bool:
    """False for other sound HDF5 files, such as molecule_info.h5. A damaged one is left for the reader to report."""
    import h5py

    try:
        with h5py.File(path, "r") as file:
            return bool(_matrix_groups(file))
    except OSError:
        return True


def outline(path: Path) -> Outline:
    if path.suffix != ".h5":
        return _text_outline(path)
    with _genomes(path) as groups:
        cells = texts(groups[0]["barcodes"][:])
        if "features" in groups[0]:
            features = groups[0]["features"]
            return Outline(cells, texts(features["name"][:]), modality_names(features["feature_type"][:]))
        if any(not np.array_equal(texts(group["barcodes"][:]), cells) for group in groups[1:]):
            raise InputError("has several genomes, each with its own cells. Save the one you want as .h5ad.")
        names = np.concatenate([texts(group["gene_names"][:]) for group in groups])
        return Outline(cells, names, np.full(len(names), OLD_MODALITY))


def values(path: Path, folder: Path) -> sparse.csr_matrix | SpooledMatrix:
    """The (cells, features) counts."""
    if path.suffix != ".h5":
        from scipy.io import mmread

        with _open(path) as file:
            return checked_matrix(mmread(file).T)
    with _genomes(path) as groups:
        parts = []
        for group in groups:
            features, cells = group["shape"][:]
            parts.append(StoredMatrix(group, (cells, features)))
        # Refuses genomes with different numbers of cells.
        sparse.hstack([sparse.csr_matrix(part.shape) for part in parts])
        rows = spans(np.sum([part.sizes for part in parts], axis=0))
        return checked_slabs((sparse.hstack([part.rows(span) for part in parts]) for span in rows), folder)


def _matrix_groups(file: Any) -> list[Any]:
    return [group for group in file.values() if hasattr(group, "keys") and {"indptr", "barcodes"} <= group.keys()]


@contextmanager
def _genomes(path: Path) -> Iterator[list[Any]]:
    import h5py

    with h5py.File(path, "r") as file:
        if not (groups := _matrix_groups(file)):
            raise InputError("isn't a 10x count matrix. Use Cell Ranger's filtered_feature_bc_matrix.h5, or an .h5ad.")
        yield groups


def _open(path: Path) -> Any:
    # Browsers unpack downloads and leave the name as it was, so the name isn't trusted.
    with path.open("rb") as file:
        packed = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if packed else path.open("rb")


def _rows(path: Path) -> list[list[str]]:
    with open_text(path) as file:
        lines = list(file)
    return [[field.strip().strip('"') for field in line.split("\t")] for line in lines if line.strip()]


def _text_outline(matrix: Path) -> Outline:
    barcodes, features = (_rows(path) for path in companions(matrix))
    names = texts(row[1] if len(row) > 1 else row[0] for row in features)
    types = modality_names(row[2] if len(row) > 2 else OLD_MODALITY if len(row) == 2 else UNTYPED for row in features)
    return Outline(texts(row[0] for row in barcodes), names, types)
