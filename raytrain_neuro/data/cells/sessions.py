"""Turns what the user pointed at into sessions, and writes each one's cells to the splits."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from raytrain_neuro.data.cells import copies, files, memory, pairing
from raytrain_neuro.data.cells.config import CellDataConfig
from raytrain_neuro.data.cells.simulation import simulate
from raytrain_neuro.data.cells.spooled import row_slabs
from raytrain_neuro.data.cells.table import ONE_BATCH, CellTable, Outline, are_counts, modality_name, reading, tabulate
from raytrain_neuro.data.session import SPLITS
from raytrain_neuro.data.source import CheckedSource, Source, idle_keys, idle_split_keys
from raytrain_neuro.data.splits import assign_splits
from raytrain_neuro.data.spool import spans
from raytrain_neuro.data.writer import SessionWriter
from raytrain_neuro.messages import InputError, listed, printable, suggest

MAX_BATCHES = 1000


def column_name(modality: str) -> str:
    return f"values/{modality}"


def find_sources(data: Sequence[Path] | Mapping[str, Any], config: CellDataConfig) -> list[Source]:
    """A source for each group of paired files, or each entry of a mapping. With no paths, the simulated cells."""
    if isinstance(data, Mapping):
        return [_from_memory(str(name), value, config) for name, value in data.items()]
    if not data:
        idle = _idle(config, layers=False, own_batches=True) | {"matrix_rows", "keep_duplicates"}
        return [CheckedSource("simulated", options={"simulated": True}, config=config, idle=idle)]
    outlines, unreadable = {}, []
    paths, repeats = files.find_files(data, config)
    for path in paths:
        try:
            outlines[path] = files.outline(path, config)
        except InputError:
            if not config.skip_bad_files:
                raise
            # Reading it fails again, at the point where bad files are reported and skipped.
            unreadable.append(Source(path.name, (path,), {"matrices": [0]}))
    notes = []
    if repeats:
        names = listed([str(path) for path in repeats], 3)
        notes.append(f"Left out, as raw or second matrices of cells that are read already: {names}.")
    if not config.keep_duplicates:
        outlines = copies.without_copies(outlines, config, notes)
    # These aren't the session's notes, which are cached with it whatever lies beside it.
    for note in notes:
        logging.getLogger("raytrain_neuro").warning(printable(note))
    return [_from_files(group, outlines, config) for group in pairing.group_files(outlines)] + unreadable


def _idle(config: CellDataConfig, *, layers: bool, own_batches: bool = False) -> frozenset[str]:
    """X names any format's only matrix, which is how one that doesn't hold counts is asked for."""
    return idle_split_keys(config) | idle_keys(
        layer=not layers and config.layer != "X", batch_key=own_batches and config.batch_key != "batch"
    )


def _from_memory(name: str, data: Any, config: CellDataConfig) -> Source:
    with reading(f"session {name}"):
        table = memory.as_table(data, config)
        if config.batch_key and "batch" not in table.annotations:
            raise InputError(f"has no column {config.batch_key!r} in obs (data.batch_key).")
    parts = data if isinstance(data, Mapping) else {name: data}
    layers = any(hasattr(part, "obs") for part in parts.values())
    idle = _idle(config, layers=layers, own_batches=parts is data and "batch" in parts)
    idle |= {"matrix_rows", "keep_duplicates"}
    return CheckedSource(name, arrays=memory.to_arrays(table), config=config, idle=idle)


def _from_files(group: list[Path], outlines: Mapping[Path, Outline], config: CellDataConfig) -> Source:
    columns = {column for path in group for column in outlines[path].columns}
    if config.batch_key and config.batch_key not in columns:
        remedy = suggest(config.batch_key, columns) if columns else "Leave the key unset: a file is then one batch."
        raise InputError(f"{group[0]}: has no column {config.batch_key!r} in obs (data.batch_key). {remedy}")
    stems = [files.sample_name(path) for path in group]
    parts = [part for path in group for part in files.all_parts(path)]
    name = pairing.split_names(stems)[0] or "+".join(stems)
    idle = _idle(config, layers=any(outlines[path].origin for path in group))
    idle |= idle_keys(matrix_rows=not any(outlines[path].ambiguous for path in group))
    options = {"matrices": [parts.index(path) for path in group]}
    return CheckedSource(name, tuple(parts), options, config=config, idle=idle)


def read_table(source: Source, config: CellDataConfig, notes: list[str], folder: Path) -> CellTable:
    """The values may be in temporary files in `folder`, which go when the table does."""
    if source.arrays:
        return memory.from_arrays(source.arrays)
    if not source.files:
        notes.append("These cells are simulated. Use --data for your own.")
        return simulate()
    paths = [source.files[place] for place in source.options["matrices"]]
    endings = pairing.split_names([files.sample_name(path) for path in paths])[1]
    tables: dict[Path, CellTable] = {}
    for path, ending in zip(paths, endings, strict=True):
        outline = files.outline(path, config)
        name = modality_name(ending) or memory.DEFAULT_MODALITY
        with reading(path):
            table = tabulate(outline, files.values(path, outline, folder), name)
            if config.layer is None and not all(_has_counts(one.values) for one in table.modalities.values()):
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
    return pairing.join(tables, notes)


def _has_counts(matrix: Any) -> bool:
    return all(are_counts(slab.data) for slab in row_slabs(matrix))


def write_session(source: Source, config: CellDataConfig, writer: SessionWriter) -> None:
    """Write a row a cell: a sparse column for each modality, and the texts `id`, `batch` and perhaps `cell_type`."""
    table = read_table(source, config, writer.notes, writer.folder)
    sizes = np.sum([one.values.getnnz(axis=1) for one in table.modalities.values()], axis=0)
    filled = np.flatnonzero(sizes)
    if not len(filled):
        raise InputError(f"{source}: has no cell with a value other than zero. Leave it out of --data.")
    if not writer.whole and (empty := len(table.cells) - len(filled)):
        writer.notes.append(f"{empty:,} cells are left out, because all their values are zero.")
        table, sizes = table.take(filled), sizes[filled]
    annotations = {"batch": np.full(len(table.cells), ONE_BATCH)} | table.annotations
    batches = np.unique(annotations["batch"]).tolist()
    if not writer.whole and len(batches) > min(MAX_BATCHES, max(1, len(table.cells) // 2)):
        raise InputError(
            f"{source}: has {len(batches):,} batches for {len(table.cells):,} cells, which is too many to learn. "
            "Set data.batch_key to the column of obs that names samples or runs."
        )
    modalities = dict(sorted(table.modalities.items()))
    about = {
        name: {"features": one.features.tolist(), "counts": True, "negative": False} for name, one in modalities.items()
    }
    writer.info.update(batches=batches, modalities=about)
    splits = np.full(len(table.cells), SPLITS.index("test"))
    if not writer.whole:
        # Assigned in order of batch and name, so every batch reaches every split, however the file was sorted.
        order = np.lexsort((table.cells, annotations["batch"]))
        shares = {SPLITS[1]: config.val_fraction, SPLITS[2]: config.test_fraction}
        splits[order] = assign_splits(len(order), shares, ("cells", config.split_seed))
    for number, split in enumerate(SPLITS):
        chosen = np.flatnonzero(splits == number)
        for rows in (chosen[span] for span in spans(sizes[chosen])):
            slabs = {name: one.values[rows].tocsr() for name, one in modalities.items()}
            for name, slab in slabs.items():
                about[name]["counts"] &= are_counts(slab.data)
                about[name]["negative"] |= bool(slab.data.min(initial=0) < 0)
            writer.add(
                split,
                id=table.cells[rows],
                **{name: column[rows] for name, column in annotations.items()},
                **{column_name(name): slab for name, slab in slabs.items()},
            )
