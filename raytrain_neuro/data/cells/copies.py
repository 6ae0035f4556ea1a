"""Finds matrices that hold the same cells, which would be trained on in one session and tested on in another."""

import re
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

from raytrain_neuro.data.cells import files
from raytrain_neuro.data.cells.config import CellDataConfig
from raytrain_neuro.data.cells.pairing import SHARED_CELLS, SHARED_FEATURES, same_measurement
from raytrain_neuro.data.cells.spooled import Matrix
from raytrain_neuro.data.cells.table import Outline, reading, unique_names
from raytrain_neuro.messages import InputError

BARCODE = re.compile(r"[ACGT]{8,}")
SAMPLED_NAMES, COMPARED_CELLS = 1000, 64
# Unrelated 10x samples share a few barcodes by chance, and aren't worth reading to compare.
LEAST_SHARED = 0.1
# Among fewer cells than this, a cell's nearest has its name too often by chance.
LEAST_COMPARED = 8
MATCHING_CELLS = 0.8


def _barcodes(cells: np.ndarray) -> list[str]:
    """Exports add or drop a sample's name and the "-1". Other kinds of name stay as they are."""
    return ["".join(BARCODE.findall(name)) or name for name in cells.tolist()]


class _File:
    def __init__(self, path: Path, outline: Outline) -> None:
        self.path, self.outline = path, outline
        self.names = _barcodes(outline.cells[:: max(1, len(outline.cells) // SAMPLED_NAMES)])

    @cached_property
    def values(self) -> Matrix:
        with reading(self.path):
            return files.values(self.path, self.outline, Path(tempfile.gettempdir()))

    @cached_property
    def fullest(self) -> tuple[np.ndarray, sparse.csr_matrix]:
        """The rows and values of the cells with most features, since empty droplets are alike in any sample."""
        rows = np.argsort(self.values.getnnz(axis=1), kind="stable")[-COMPARED_CELLS:]
        chosen = self.values[rows].tocsr()
        del self.values
        return rows, chosen


def without_copies(outlines: Mapping[Path, Outline], config: CellDataConfig, notes: list[str]) -> dict[Path, Outline]:
    """Of matrices with the same cells, keep the one with fewest, which is the filtered one."""

    def preference(path: Path) -> tuple[object, ...]:
        one = outlines[path]
        lacks_batches = bool(config.batch_key) and config.batch_key not in one.columns
        return lacks_batches, len(one.cells), -len(one.features), -len(one.columns), len(str(path)), path

    kept: list[_File] = []
    for path in sorted(outlines, key=preference):
        file = _File(path, outlines[path])
        names = pd.Index(_barcodes(file.outline.cells) if kept else [], object)
        for other in kept:
            share = _shared_cells(other, file, names)
            if share > SHARED_CELLS:
                notes.append(
                    f"{path} ({len(names):,} cells) is left out, because it repeats cells of {other.path} "
                    f"({len(other.outline.cells):,} cells). To use it instead, leave the other out of --data."
                )
                break
            if share:
                notes.append(
                    f"{path} repeats about {share:.0%} of the cells of {other.path}, so some test cells are trained "
                    "on. Remove those cells from one of them."
                )
        else:
            kept.append(file)
            if "values" in vars(file):
                _ = file.fullest  # Only these rows are held while the other files are read.
    return {file.path: file.outline for file in kept}


def _shared_cells(first: _File, second: _File, names: pd.Index) -> float:
    """The share of the first's cells that the second has too. `names` are the second's barcodes."""
    share = sum(name in names for name in first.names) / max(1, len(first.names))
    same_size = len(first.outline.cells) == len(names) > 0
    if (share < LEAST_SHARED and not same_size) or not (columns := _shared_features(first.outline, second.outline)):
        return 0
    with suppress(InputError):  # A bad file is reported, or skipped, when its session is read.
        rows, values = first.fullest
        own = np.array(_barcodes(first.outline.cells[rows]))
        # A merged file may have a barcode once for each sample.
        places = np.setdiff1d(names.get_indexer_for(np.unique(own)), -1)[: 20 * COMPARED_CELLS]
        by_name = own[:, None] == np.array(names[places], str)
        values = values[:, columns[0]]
        if _match(values, second.values[places].tocsr()[:, columns[1]], by_name):
            return share
        # Renamed cells are still in the same order.
        renamed = same_size and not np.array_equal(own, names[rows])
        if renamed and _match(values, second.values[rows].tocsr()[:, columns[1]], np.eye(len(rows), dtype=bool)):
            return 1
    return 0


def _shared_features(first: Outline, second: Outline) -> list[np.ndarray]:
    """The columns of each that are the same features, by name, by id or else by position. Empty if there are none."""
    if np.array_equal(first.features, second.features):
        return [np.arange(len(first.features))] * 2
    names = ([unique_names(one.features), one.feature_ids] for one in (first, second))
    matches = (np.intersect1d(own, others, return_indices=True) for own, others in product(*names))
    shared, *columns = max(matches, key=lambda match: len(match[0]))
    if len(shared) >= max(1, SHARED_FEATURES * min(len(first.features), len(second.features))):
        return columns
    if not same_measurement(first, second):
        return []
    if len(shared):
        return columns
    return [np.arange(len(first.features))] * 2 if len(first.features) == len(second.features) else []


def _match(first: sparse.csr_matrix, second: sparse.csr_matrix, partners: np.ndarray) -> bool:
    """Whether nearly every row of the first that has `partners` in the second equals one, or is most like one.

    Being most like it also finds counts that were normalised, corrected for ambient RNA, or counted with introns.
    """
    compared = np.flatnonzero(partners.any(axis=1) & (first.getnnz(axis=1) > 0))
    if not len(compared):
        return False
    first, partners = first[compared], partners[compared]
    rows, others = np.nonzero(partners)
    equal = np.unique(rows[(first[rows] != second[others]).getnnz(axis=1) == 0])
    if len(equal) > MATCHING_CELLS * len(compared):
        return True
    if len(compared) < LEAST_COMPARED:
        return False
    similarity = (_unit_rows(first) @ _unit_rows(second).T).toarray()
    # What all cells have in common says nothing about which is which.
    similarity -= similarity.mean(axis=0)
    return bool(partners[np.arange(len(compared)), similarity.argmax(axis=1)].mean() > MATCHING_CELLS)


def _unit_rows(values: sparse.csr_matrix) -> sparse.csr_matrix:
    levels = values.astype(float).arcsinh()
    owners = np.repeat(np.arange(levels.shape[0]), np.diff(levels.indptr))
    levels.data /= np.sqrt(np.bincount(owners, levels.data**2))[owners]
    return levels
