"""Cells that are given as Python objects instead of files."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import sparse

from raytrain_neuro.data.cells.config import CellDataConfig
from raytrain_neuro.data.cells.h5ad import Annotated
from raytrain_neuro.data.cells.table import (
    CellTable,
    Modality,
    checked_matrix,
    modality_name,
    numbered,
    tabulate,
    texts,
    unique_names,
)
from raytrain_neuro.messages import InputError

DEFAULT_MODALITY = "counts"
ANNOTATIONS = ("batch", "cell_type")


def as_table(data: Any, config: CellDataConfig) -> CellTable:
    """From an AnnData, a (cells, features) matrix, or a mapping of modality to either, perhaps with "batch" labels."""
    parts = dict(data) if isinstance(data, Mapping) else {DEFAULT_MODALITY: data}
    labels = {name: texts(parts.pop(name)) for name in ANNOTATIONS if name in parts}
    tables = [_one_table(modality_name(str(name)), part, config, len(parts) > 1) for name, part in parts.items()]
    if not tables:
        raise InputError("has no matrix. Give one for each modality, as in {'rna': counts}.")
    sizes = {len(table.cells) for table in tables} | {len(column) for column in labels.values()}
    if len(sizes) > 1:
        raise InputError(f"needs a row a cell in every matrix and list of labels, but they have {sorted(sizes)} rows.")
    named = [table.cells for table in tables if not np.array_equal(table.cells, numbered(len(table.cells)))]
    if any(not np.array_equal(cells, named[0]) for cells in named[1:]):
        raise InputError("has modalities whose cell names differ. Give the same cells in the same order.")
    return CellTable(
        named[0] if named else tables[0].cells,
        {name: one for table in tables for name, one in table.modalities.items()},
        {name: column for table in tables for name, column in table.annotations.items()} | labels,
    )


def _one_table(name: str, part: Any, config: CellDataConfig, paired: bool) -> CellTable:
    if hasattr(part, "obs"):
        annotated = Annotated.of(part)
        outline = annotated.outline(config)
        table = tabulate(outline, annotated.load(outline.origin), name)
        if paired and len(table.modalities) == 1:
            return CellTable(table.cells, {name: next(iter(table.modalities.values()))}, table.annotations)
        return table
    matrix = checked_matrix(part)
    framed = hasattr(part, "columns")
    features = unique_names(texts(part.columns)) if framed else numbered(matrix.shape[1])
    return CellTable(texts(part.index) if framed else numbered(matrix.shape[0]), {name: Modality(features, matrix)})


def to_arrays(table: CellTable) -> dict[str, np.ndarray]:
    """Plain arrays, as a Source holds them."""
    arrays = {"cells": table.cells, **table.annotations}
    for name, modality in table.modalities.items():
        arrays[f"{name}/features"] = modality.features
        arrays |= {f"{name}/{part}": getattr(modality.values, part) for part in ("data", "indices", "indptr")}
    return arrays


def from_arrays(arrays: Mapping[str, np.ndarray]) -> CellTable:
    modalities = {}
    for name in (key.removesuffix("/features") for key in arrays if key.endswith("/features")):
        features, *parts = (arrays[f"{name}/{part}"] for part in ("features", "data", "indices", "indptr"))
        shape = (len(arrays["cells"]), len(features))
        modalities[name] = Modality(features, sparse.csr_matrix(tuple(parts), shape, copy=True))
    return CellTable(arrays["cells"], modalities, {name: arrays[name] for name in ANNOTATIONS if name in arrays})
