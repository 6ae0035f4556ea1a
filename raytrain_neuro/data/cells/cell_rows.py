"""Loads a session's cells, from files, from memory or from the simulation, and writes them to the splits."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
from scipy import special

from raytrain_neuro.data.cells.cell_hdf5 import anndata_table, h5ad_outline, hdf5_format, tenx_outline
from raytrain_neuro.data.cells.cell_table import (
    ANNOTATIONS,
    CellTable,
    Modality,
    Outline,
    are_counts,
    are_numbered,
    checked_matrix,
    modality_name,
    numbered,
    reading_cells,
    text_array,
    unique_names,
)
from raytrain_neuro.data.cells.config import CellDataConfig, CellInfo, ModalityInfo, modality_column
from raytrain_neuro.data.cells.matrix_market import matrix_market_outline
from raytrain_neuro.data.cells.overlap import join_paired
from raytrain_neuro.data.seeds import keyed_generator
from raytrain_neuro.data.session import SPLITS, Split
from raytrain_neuro.data.session_writer import SessionWriter
from raytrain_neuro.data.source import Source
from raytrain_neuro.data.splits import TEST, assign_splits
from raytrain_neuro.data.spool import spans
from raytrain_neuro.messages import InputError

MATRIX_SUFFIX = re.compile(r"\.(h5ad|h5|hdf5|mtx|mtx\.gz)$")
# Names that Cell Ranger gives to every sample, and that so tell none apart.
STOCK_NAME = re.compile(r"[._-]?((filtered|raw)_(feature|gene|peak)_bc_matri(x|ces)(_h5)?|matrix|^outs)$")
# The same for `cellranger multi`, STARsolo and CellBender.
PIPELINE_NAME = re.compile(
    r"^(sample_(\w+_)?feature_bc_matrix|count|multi|raw|filtered|Gene(Full\w*)?|(cellbender_)?output(_filtered)?)$"
    r"|[._-]?Solo\.out$"
)
DEFAULT_MODALITY, ONE_BATCH = "counts", "all"
MAX_BATCHES = 1000


def write_cell_session(source: Source, config: CellDataConfig, writer: SessionWriter) -> None:
    """Write a row a cell: a sparse column for each modality, and the texts `id`, `batch` and perhaps `cell_type`."""
    table = read_cell_table(source, config, writer.notes, writer.folder)
    sizes = np.sum([one.values.getnnz(axis=1) for one in table.modalities.values()], axis=0)
    if not sizes.any():
        raise InputError(f"{source}: has no cell with a value other than zero. Leave it out of --data.")
    annotations = {"batch": np.full(len(table.cells), ONE_BATCH)} | table.annotations
    kept = np.arange(len(sizes)) if writer.whole else np.flatnonzero(sizes)
    if empty := len(sizes) - len(kept):
        writer.notes.append(f"{empty:,} cells are left out, because all their values are zero.")
    info, modalities = CellInfo(writer.info), dict(sorted(table.modalities.items()))
    info.batches = np.unique(annotations["batch"][kept]).tolist()
    info.modalities = {
        name: ModalityInfo(features=one.features.tolist(), counts=True, negative=False)
        for name, one in modalities.items()
    }
    splits = np.full(len(kept), TEST)
    if not writer.whole:
        if len(info.batches) > min(MAX_BATCHES, max(1, len(kept) // 2)):
            raise InputError(
                f"{source}: has {len(info.batches):,} batches for {len(kept):,} cells, which is too many to learn. "
                "Set data.batch_key to the column of obs that names samples or runs."
            )
        # Assigned in order of batch and name, so every batch reaches every split, however the file was sorted.
        order = np.lexsort((table.cells[kept], annotations["batch"][kept]))
        shares: dict[Split, float] = {"val": config.val_fraction, "test": config.test_fraction}
        splits[order] = assign_splits(len(order), shares, ("cells", config.split_seed))
    for number, split in enumerate(SPLITS):
        chosen = kept[splits == number]
        for rows in (chosen[span] for span in spans(sizes[chosen])):
            columns = {"id": table.cells[rows]} | {name: labels[rows] for name, labels in annotations.items()}
            for name, about in info.modalities.items():
                columns[modality_column(name)] = chunk = modalities[name].values[rows].tocsr()
                about["counts"] &= are_counts(chunk.data)
                about["negative"] |= bool(chunk.data.min(initial=0) < 0)
            writer.add(split, **columns)


def read_cell_table(source: Source, config: CellDataConfig, notes: list[str], folder: Path) -> CellTable:
    """The values may be in temporary files in `folder`, which go when the table does."""
    if source.arrays:
        return CellTable.from_arrays(source.arrays)
    if not source.files:
        notes.append("These cells are simulated. Use --data for your own.")
        return simulated_cells()
    paths = [source.files[place] for place in source.options["matrices"]]
    tables: dict[Path, CellTable] = {}
    for path, ending in zip(paths, sample_names(paths)[1], strict=True):
        outline = read_outline(path, config)
        with reading_cells(path):
            matrix = outline.spooled(folder)
            table = outline.table(matrix, modality_name(ending) or DEFAULT_MODALITY)
            if config.layer is None and not matrix.counts:
                raise InputError(
                    "has no raw counts: some values are fractions or negative. To model them as they are, "
                    f"use --set data.layer={outline.origin or 'X'} --set model.likelihood=zin."
                )
            if any(table.modalities.keys() & other.modalities.keys() for other in tables.values()):
                raise InputError("names its modality as a file that it pairs with does. Rename one of the files.")
        notes += outline.notes
        if outline.origin:
            where = outline.origin if outline.origin in ("X", "raw") else f"layers[{outline.origin!r}]"
            notes.append(f"{' and '.join(table.modalities)} is read from {where} of {path.name}.")
        tables[path] = table
    return join_paired(tables, notes)


def read_outline(path: Path, config: CellDataConfig) -> Outline:
    with reading_cells(path):
        if path.suffix in (".mtx", ".gz"):
            return matrix_market_outline(path, config)
        if kind := hdf5_format(path):
            return tenx_outline(path) if kind == "10x" else h5ad_outline(path, config)
        raise InputError(
            "isn't a 10x count matrix or an AnnData file. Use Cell Ranger's filtered_feature_bc_matrix.h5, "
            "or save it with AnnData.write_h5ad."
        )


def sample_names(paths: Sequence[Path]) -> tuple[str, list[str]]:
    """The name of the session that some paired files make, and what is left of each one's name.

    >>> sample_names([Path("pbmc_rna.h5ad"), Path("pbmc_ribo.h5ad")])
    ('pbmc', ['rna', 'ribo'])
    """
    stems = [_own_name(path) for path in paths]
    words = zip(*(re.findall(r"[^._\- ]+|.", stem) for stem in stems), strict=False)
    start = "".join(same[0] for same in takewhile(lambda same: len(set(same)) == 1, words))
    return start.rstrip("._- ") or "+".join(stems), [stem[len(start) :].lstrip("._- ") for stem in stems]


def _own_name(path: Path) -> str:
    """The file's stem, or else the nearest folder whose name isn't one that a pipeline gives to every sample."""
    stem = MATRIX_SUFFIX.sub("", path.name)
    if path.suffix == ".h5ad" and not STOCK_NAME.fullmatch(stem):
        return stem
    names = [PIPELINE_NAME.sub("", name) for name in (stem, *(folder.name for folder in path.parents))]
    return next((short for name in names if (short := STOCK_NAME.sub("", name))), stem)


def as_cell_table(data: Any, config: CellDataConfig) -> CellTable:
    """From an AnnData, a (cells, features) matrix, or a mapping of modality to either, perhaps with "batch" labels."""
    parts = dict(data) if isinstance(data, Mapping) else {DEFAULT_MODALITY: data}
    labels = {name: text_array(parts.pop(name)) for name in ANNOTATIONS if name in parts}
    tables = [_one_table(modality_name(str(name)), part, config, len(parts) > 1) for name, part in parts.items()]
    if not tables:
        raise InputError("has no matrix. Give one for each modality, as in {'rna': counts}.")
    sizes = {len(table.cells) for table in tables} | {len(column) for column in labels.values()}
    if len(sizes) > 1:
        raise InputError(f"needs a row a cell in every matrix and list of labels, but they have {sorted(sizes)} rows.")
    named = [table.cells for table in tables if not are_numbered(table.cells)]
    if any(not np.array_equal(cells, named[0]) for cells in named[1:]):
        raise InputError("has modalities whose cell names differ. Give the same cells in the same order.")
    return CellTable(
        named[0] if named else tables[0].cells,
        {name: one for table in tables for name, one in table.modalities.items()},
        {name: column for table in tables for name, column in table.annotations.items()} | labels,
    )


def _one_table(name: str, part: Any, config: CellDataConfig, paired: bool) -> CellTable:
    if hasattr(part, "obs"):
        table = anndata_table(part, config, name)
        if paired and len(table.modalities) == 1:
            return CellTable(table.cells, {name: next(iter(table.modalities.values()))}, table.annotations)
        return table
    matrix = checked_matrix(part)
    framed = hasattr(part, "columns")
    features = unique_names(text_array(part.columns)) if framed else numbered(matrix.shape[1])
    return CellTable(
        text_array(part.index) if framed else numbered(matrix.shape[0]), {name: Modality(features, matrix)}
    )


def simulated_cells() -> CellTable:
    """Paired protein and RNA counts, with known types and a batch effect."""
    cells, type_count, batch_count, factors, dispersion = 600, 6, 2, 5, 8.0
    random = keyed_generator("cells")
    types, batches = random.integers(type_count, size=cells), random.integers(batch_count, size=cells)
    states = random.normal(size=(type_count, factors))[types] + 0.4 * random.normal(size=(cells, factors))
    modalities = {}
    for name, features, depth in (("protein", 12, 300), ("rna", 100, 400)):
        logits = states @ random.normal(0, 0.4, (factors, features)) + random.normal(size=features)
        logits += random.normal(0, 0.4, (batch_count, features))[batches]
        means = special.softmax(logits, axis=1) * depth * random.lognormal(0, 0.4, (cells, 1))
        counts = random.negative_binomial(dispersion, dispersion / (dispersion + means))
        modalities[name] = Modality(_named(name, range(features)), checked_matrix(counts))
    annotations = {"batch": _named("batch", batches), "cell_type": _named("type", types)}
    return CellTable(_named("cell", range(cells)), modalities, annotations)


def _named(word: str, numbers: Iterable[int]) -> np.ndarray:
    return np.array([f"{word}_{number}" for number in numbers])
