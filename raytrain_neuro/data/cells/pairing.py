"""Joins files that measure different things in the same cells."""

import re
from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import takewhile
from pathlib import Path

import numpy as np

from raytrain_neuro.data.cells.table import UNTYPED, CellTable, Outline
from raytrain_neuro.messages import InputError

# Unrelated 10x samples share a few barcodes by chance.
SHARED_CELLS = 0.5
# Many antibodies are named after their genes, so only a nearly complete overlap means the same measurement.
SHARED_FEATURES = 0.9


def _overlap(first: set[str], second: set[str]) -> float:
    return len(first & second) / max(1, min(len(first), len(second)))


def same_measurement(first: Outline, second: Outline) -> bool:
    kinds = [set(outline.modalities.tolist()) for outline in (first, second)]
    if UNTYPED not in kinds[0] | kinds[1]:
        return bool(kinds[0] & kinds[1])
    named = all(not np.char.isdigit(outline.features).all() for outline in (first, second))
    if not named:
        return len(first.features) == len(second.features)
    return _overlap(set(first.features.tolist()), set(second.features.tolist())) >= SHARED_FEATURES


def group_files(outlines: Mapping[Path, Outline]) -> list[list[Path]]:
    """The files of each session: those that share most of their cell names, and measure different things."""
    names = {path: set(one.cells.tolist()) if one.has_cell_names else set() for path, one in outlines.items()}
    groups: list[list[Path]] = []
    for path in sorted(outlines):
        partners = [
            group
            for group in groups
            if _overlap(names[path], names[group[0]]) > SHARED_CELLS
            and not any(same_measurement(outlines[path], outlines[other]) for other in group)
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


def split_names(stems: Sequence[str]) -> tuple[str, list[str]]:
    """The words that all the stems start with, and what is left of each.

    >>> split_names(["pbmc_rna", "pbmc_ribo"])
    ('pbmc', ['rna', 'ribo'])
    """
    words = zip(*(re.findall(r"[^._\- ]+|.", stem) for stem in stems), strict=False)
    start = "".join(same[0] for same in takewhile(lambda same: len(set(same)) == 1, words))
    return start.rstrip("._- "), [stem[len(start) :].lstrip("._- ") for stem in stems]


def join(tables: Mapping[Path, CellTable], notes: list[str]) -> CellTable:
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
