"""Files that hold the same cells. They pair into a session if they measure different things, and else one is a copy.

A copy would be trained on in one session and tested on in another.
"""

import re
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, reduce
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

from raytrain_neuro.data.cells.cell_table import (
    UNTYPED,
    CellTable,
    Outline,
    SpooledMatrix,
    are_numbered,
    reading_cells,
    unique_names,
)
from raytrain_neuro.data.cells.config import CellDataConfig
from raytrain_neuro.messages import InputError

# Unrelated 10x samples share a few barcodes by chance.
SHARED_CELLS = 0.5
# Many antibodies are named after their genes, so only a nearly complete overlap means the same measurement.
SHARED_FEATURES = 0.9
BARCODE = re.compile(r"[ACGT]{8,}")
SAMPLED_NAMES, COMPARED_CELLS = 1000, 64
# Files that share a smaller part of their cell names aren't worth reading to compare.
LEAST_SHARED = 0.1
# Among fewer cells than this, a cell's nearest has its name too often by chance.
LEAST_COMPARED = 8
MATCHING_CELLS = 0.8


def paired_files(outlines: Mapping[Path, Outline]) -> list[list[Path]]:
    """The files of each session: those that share most of their cell names, and measure different things."""
    names = {path: set() if are_numbered(one.cells) else set(one.cells.tolist()) for path, one in outlines.items()}
    groups: list[list[Path]] = []
    for path in sorted(outlines):
        partners = [
            group
            for group in groups
            if _overlap(names[path], names[group[0]]) > SHARED_CELLS
            and not any(_same_measurement(outlines[path], outlines[other]) for other in group)
        ]
        if len(partners) > 1:
            raise InputError(
                f"{path}: has the same cell names as both {partners[0][0]} and {partners[1][0]}, so it could pair "
                "with either. Add the sample's name to the cell names, or leave a file out of --data."
            )
        if partners:
            partners[0].append(path)
        else:
            groups.append([path])
    return groups


def join_paired(tables: Mapping[Path, CellTable], notes: list[str]) -> CellTable:
    """The cells that are in every table, in the order of the first."""
    first = next(iter(tables.values()))
    if len(tables) == 1:
        return first
    places = {path: {name: row for row, name in enumerate(table.cells.tolist())} for path, table in tables.items()}
    for path, table in tables.items():
        if len(places[path]) < len(table.cells):
            raise InputError(f"{path}: repeats cell names, so it can't be paired by them. Make the names unique.")
    shared = first.cells[np.isin(first.cells, reduce(np.intersect1d, [table.cells for table in tables.values()]))]
    modalities, annotations = {}, {}
    for path, table in reversed(list(tables.items())):
        if lost := len(table.cells) - len(shared):
            notes.append(f"{lost:,} cells of {path.name} are left out, because a file that it pairs with lacks them.")
        ordered = table.take(np.array([places[path][name] for name in shared.tolist()], int))
        modalities.update(ordered.modalities)
        annotations.update(ordered.annotations)
    return CellTable(shared, modalities, annotations)


def _overlap(first: set[str], second: set[str]) -> float:
    return len(first & second) / max(1, min(len(first), len(second)))


def _same_measurement(first: Outline, second: Outline) -> bool:
    kinds = [set(outline.modalities.tolist()) for outline in (first, second)]
    if UNTYPED not in kinds[0] | kinds[1]:
        return bool(kinds[0] & kinds[1])
    named = all(not np.char.isdigit(outline.features).all() for outline in (first, second))
    if not named:
        return len(first.features) == len(second.features)
    return _overlap(set(first.features.tolist()), set(second.features.tolist())) >= SHARED_FEATURES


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


def _barcodes(cells: np.ndarray) -> list[str]:
    """Exports add or drop a sample's name and the "-1". Other kinds of name stay as they are."""
    return ["".join(BARCODE.findall(name)) or name for name in cells.tolist()]


class _File:
    def __init__(self, path: Path, outline: Outline) -> None:
        self.path, self.outline = path, outline
        self.names = _barcodes(outline.cells[:: max(1, len(outline.cells) // SAMPLED_NAMES)])

    @cached_property
    def values(self) -> SpooledMatrix:
        with reading_cells(self.path):
            return self.outline.spooled(Path(tempfile.gettempdir()))

    @cached_property
    def fullest(self) -> tuple[np.ndarray, sparse.csr_matrix]:
        """The rows and values of the cells with most features, since empty droplets are alike in any sample."""
        rows = np.argsort(self.values.sizes, kind="stable")[-COMPARED_CELLS:]
        chosen = self.values[rows].tocsr()
        del self.values
        return rows, chosen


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
    if not _same_measurement(first, second):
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
