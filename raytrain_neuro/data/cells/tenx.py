"""Cell Ranger's .h5 count matrices, which have a column a cell."""

from pathlib import Path

import h5py
import numpy as np
from scipy import sparse

from raytrain_neuro.data.cells.config import CellDataConfig
from raytrain_neuro.data.cells.sparse_hdf5 import StoredMatrix, open_file
from raytrain_neuro.data.cells.spooled import Matrix
from raytrain_neuro.data.cells.table import RNA, Outline, checked_slabs, modality_names, texts
from raytrain_neuro.data.spool import spans
from raytrain_neuro.messages import InputError


def matrix_groups(file: h5py.File) -> list[h5py.Group]:
    """Before version 3 there is one for each genome."""
    return [one for one in file.values() if isinstance(one, h5py.Group) and {"indptr", "barcodes"} <= one.keys()]


def outline(path: Path, config: CellDataConfig) -> Outline:
    with open_file(path) as file:
        groups = matrix_groups(file)

        def column(*names: str) -> np.ndarray:
            return texts(value for group in groups for name in names if name in group for value in group[name][:])

        cells = texts(groups[0]["barcodes"][:])
        if any(not np.array_equal(texts(group["barcodes"][:]), cells) for group in groups[1:]):
            raise InputError("has several genomes, each with its own cells. Save the one you want as .h5ad.")
        names = column("features/name" if "features" in groups[0] else "gene_names")
        types = column("features/feature_type")
        modalities = modality_names(types) if len(types) else np.full(len(names), RNA)
        return Outline(cells, names, modalities, feature_ids=column("features/id", "genes"))


def values(path: Path, outline: Outline, folder: Path) -> Matrix:
    with open_file(path) as file:
        parts = [StoredMatrix(group, group["shape"][:][::-1]) for group in matrix_groups(file)]
        rows = spans(np.sum([part.sizes for part in parts], axis=0))
        return checked_slabs((sparse.hstack([part.rows(span) for part in parts]) for span in rows), folder)
