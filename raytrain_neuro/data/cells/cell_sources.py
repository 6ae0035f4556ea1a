"""Finds the single-cell sessions in what the user pointed at."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from raytrain_neuro.data.cells.cell_hdf5 import hdf5_format
from raytrain_neuro.data.cells.cell_rows import MATRIX_SUFFIX, as_cell_table, read_outline, sample_names
from raytrain_neuro.data.cells.cell_table import Outline, reading_cells
from raytrain_neuro.data.cells.config import CellDataConfig
from raytrain_neuro.data.cells.overlap import paired_files, without_copies
from raytrain_neuro.data.folders import MAX_DEPTH, search
from raytrain_neuro.data.source import CheckedSource, Source, idle_keys, idle_split_keys
from raytrain_neuro.messages import InputError, listed, suggest, warn

# The path of a pipeline's second matrix of some cells, and how the path of the one to read then starts.
SECOND_MATRICES = {
    r"/raw/[^/]*\.mtx(\.gz)?$": "/filtered/matrix.mtx",
    r"/(SJ|Velocyto)/(raw|filtered)/.*": "/Gene",
    r"/multi/count/raw_.*": "/per_sample_outs/",
    r"raw_probe_bc_matrix.*": "filtered_feature_bc_matrix",
    r"_tf_bc_matrix.*": "_peak_bc_matrix",
    r"\.h5$": "_filtered.h5",
}
# Cell Ranger's working folder, which holds unfinished matrices.
WORKING_FOLDER = re.compile(r"SC_\w+_CS")
FORMATS = "an .h5ad file, a 10x .h5 file or a 10x folder with matrix.mtx"
# Neither can have an effect on cells that aren't in files.
FILE_KEYS = {"matrix_rows", "keep_duplicates"}


def find_cell_sources(data: Sequence[Path] | Mapping[str, Any], config: CellDataConfig) -> list[Source]:
    """A source for each group of paired files, or each entry of a mapping. With no paths, the simulated cells."""
    if isinstance(data, Mapping):
        return [_from_memory(str(name), value, config) for name, value in data.items()]
    if not data:
        idle = _idle(config, layers=False, own_batches=True) | FILE_KEYS
        return [CheckedSource("simulated", options={"simulated": True}, config=config, idle=idle)]
    outlines, unreadable = {}, []
    notes: list[str] = []
    for path in _find_matrices(data, config, notes):
        try:
            outlines[path] = read_outline(path, config)
        except InputError:
            if not config.skip_bad_files:
                raise
            # Reading it fails again, at the point where bad files are reported and skipped.
            unreadable.append(Source(path.name, (path,), {"matrices": [0]}))
    if not config.keep_duplicates:
        outlines = without_copies(outlines, config, notes)
    # These aren't the session's notes, which are cached with it whatever lies beside it.
    for note in notes:
        warn(note)
    return [_from_files(group, outlines, config) for group in paired_files(outlines)] + unreadable


def _idle(config: CellDataConfig, *, layers: bool, own_batches: bool = False) -> frozenset[str]:
    """X names any format's only matrix, which is how one that doesn't hold counts is asked for."""
    return idle_split_keys(config) | idle_keys(
        layer=not layers and config.layer != "X", batch_key=own_batches and config.batch_key != "batch"
    )


def _from_memory(name: str, data: Any, config: CellDataConfig) -> Source:
    with reading_cells(f"session {name}"):
        table = as_cell_table(data, config)
        if config.batch_key and "batch" not in table.annotations:
            raise InputError(f"has no column {config.batch_key!r} in obs (data.batch_key).")
    parts = data if isinstance(data, Mapping) else {name: data}
    layers = any(hasattr(part, "obs") for part in parts.values())
    idle = _idle(config, layers=layers, own_batches=parts is data and "batch" in parts) | FILE_KEYS
    return CheckedSource(name, arrays=table.to_arrays(), config=config, idle=idle)


def _from_files(group: list[Path], outlines: Mapping[Path, Outline], config: CellDataConfig) -> Source:
    columns = {column for path in group for column in outlines[path].columns}
    if config.batch_key and config.batch_key not in columns:
        remedy = suggest(config.batch_key, columns) if columns else "Leave the key unset: a file is then one batch."
        raise InputError(f"{group[0]}: has no column {config.batch_key!r} in obs (data.batch_key). {remedy}")
    parts = [part for path in group for part in (path, *outlines[path].companions)]
    idle = _idle(config, layers=any(outlines[path].origin for path in group))
    idle |= idle_keys(matrix_rows=not any(outlines[path].ambiguous for path in group))
    options = {"matrices": [parts.index(path) for path in group]}
    return CheckedSource(sample_names(group)[0], tuple(parts), options, config=config, idle=idle)


def _find_matrices(paths: Sequence[Path], config: CellDataConfig, notes: list[str]) -> list[Path]:
    """The matrices in the given files, folders and patterns, without those whose names show them to be copies."""
    found: dict[Path, bool] = {}
    for given in paths:
        inside = search(given, MAX_DEPTH, lambda folder: WORKING_FOLDER.fullmatch(folder.name))
        matrices = [(top, path) for top, path in inside if _is_matrix(path, given)]
        here = [(path, not _has_better_sibling(path, top)) for top, path in matrices]
        if not any(wanted for _, wanted in here):
            problem = "holds no" if given.is_dir() else "is not a" if given.exists() else "matches no"
            raise InputError(f"{given}: {problem} cell matrix. Give {FORMATS}.")
        for path, wanted in here:
            found[path] = wanted or found.get(path, False)
    names = [path.as_posix() for path, wanted in found.items() if wanted]
    for pattern, replacement in {} if config.keep_duplicates else SECOND_MATRICES.items():
        for name in names:
            start, matched = re.subn(pattern, replacement, name)
            if matched and any(other.startswith(start) for other in names):
                found[Path(name)] = False
    if repeats := [str(path) for path in found if not found[path]]:
        notes.append(f"Left out, as raw or second matrices of cells that are read already: {listed(repeats, 3)}.")
    return [path for path in found if found[path]]


def _has_better_sibling(path: Path, top: Path) -> bool:
    """Cell Ranger writes each matrix in two layouts, and again with the empty droplets."""
    for place in [path, *path.parents][: len(path.parts) - len(top.parts)]:
        filtered = place.name.replace("raw_", "filtered_").removesuffix(".h5")
        better = [f"{place.name}.h5", *((filtered, f"{filtered}.h5") if "raw_" in place.name else ())]
        if any(place.with_name(name).exists() for name in better):
            return True
    return False


def _is_matrix(path: Path, given: Path) -> bool:
    """False for other sound HDF5 files, such as molecule_info.h5. A damaged one is left for the reader to report."""
    if path.is_dir() or not MATRIX_SUFFIX.search(path.name):
        return False
    with suppress(OSError):
        return path == given or path.suffix not in (".h5", ".hdf5") or hdf5_format(path) is not None
    return True
