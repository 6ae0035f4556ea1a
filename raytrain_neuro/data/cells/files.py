"""Finds single-cell files, and hands each to its format's reader."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from raytrain_neuro.data.cells import h5ad, matrix_market, tenx
from raytrain_neuro.data.cells.config import CellDataConfig
from raytrain_neuro.data.cells.sparse_hdf5 import open_file
from raytrain_neuro.data.cells.spooled import Matrix
from raytrain_neuro.data.cells.table import Outline, reading
from raytrain_neuro.data.folders import MAX_DEPTH, search
from raytrain_neuro.messages import InputError

SUFFIX = re.compile(r"\.(h5ad|h5|hdf5|mtx|mtx\.gz)$")
# Names that Cell Ranger gives to every sample, and that so tell none apart.
STOCK_NAME = re.compile(r"[._-]?((filtered|raw)_(feature|gene|peak)_bc_matri(x|ces)(_h5)?|matrix|^outs)$")
# The same for `cellranger multi`, STARsolo and CellBender.
PIPELINE_NAME = re.compile(
    r"^(sample_(\w+_)?feature_bc_matrix|count|multi|raw|filtered|Gene(Full\w*)?|(cellbender_)?output(_filtered)?)$"
    r"|[._-]?Solo\.out$"
)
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


def find_files(paths: Sequence[Path], config: CellDataConfig) -> tuple[list[Path], list[Path]]:
    """The matrices in the given files, folders and patterns, and those whose names show them to be copies."""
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
    return [path for path in found if found[path]], [path for path in found if not found[path]]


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
    if path.is_dir() or not SUFFIX.search(path.name):
        return False
    if path == given or path.suffix not in (".h5", ".hdf5"):
        return True
    try:
        with suppress(OSError):
            _reader(path)
    except InputError:
        return False
    return True


def _reader(path: Path) -> ModuleType:
    """HDF5 files are told apart by their content, since either kind may be named .h5."""
    if path.suffix in (".mtx", ".gz"):
        return matrix_market
    with open_file(path) as file:
        if tenx.matrix_groups(file):
            return tenx
        if "obs" in file and "var" in file:
            return h5ad
    raise InputError(
        "isn't a 10x count matrix or an AnnData file. Use Cell Ranger's filtered_feature_bc_matrix.h5, "
        "or save it with AnnData.write_h5ad."
    )


def sample_name(path: Path) -> str:
    """The file's stem, or else the nearest folder whose name isn't one that a pipeline gives to every sample."""
    stem = SUFFIX.sub("", path.name)
    if path.suffix == ".h5ad" and not STOCK_NAME.fullmatch(stem):
        return stem
    names = [PIPELINE_NAME.sub("", name) for name in (stem, *(folder.name for folder in path.parents))]
    return next((short for name in names if (short := STOCK_NAME.sub("", name))), stem)


def all_parts(path: Path) -> tuple[Path, ...]:
    """Every file that is read for this matrix."""
    with reading(path):
        return (path, *matrix_market.companions(path)) if _reader(path) is matrix_market else (path,)


def outline(path: Path, config: CellDataConfig) -> Outline:
    with reading(path):
        return _reader(path).outline(path, config)


def values(path: Path, outline: Outline, folder: Path) -> Matrix:
    """The checked (cells, features) matrix: in a temporary file in `folder`, if the format can be read in slabs."""
    matrix = _reader(path).values(path, outline, folder)
    outline.check_shape(matrix.shape)
    return matrix
