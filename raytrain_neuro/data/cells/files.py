"""Finds single-cell files, and hands each to its format's reader."""

import glob
import re
from collections.abc import Sequence
from pathlib import Path

from scipy import sparse

from raytrain_neuro.data.cells.config import CellDataConfig
from raytrain_neuro.data.cells.spooled import SpooledMatrix
from raytrain_neuro.data.cells.table import Outline, reading
from raytrain_neuro.data.readers import h5ad, tenx
from raytrain_neuro.errors import InputError

SUFFIX = re.compile(r"\.(h5ad|h5|mtx|mtx\.gz)$")
# Names that Cell Ranger gives to every sample, and that so tell none apart.
STOCK_NAME = re.compile(r"[._-]?((filtered|raw)_(feature|gene|peak)_bc_matri(x|ces)(_h5)?|matrix|^outs)$")
FORMATS = "an .h5ad file, a 10x .h5 file or a 10x folder with matrix.mtx"


def find_files(paths: Sequence[Path]) -> list[Path]:
    """Each matrix in the given files, folders and patterns, once."""
    files = []
    for given in paths:
        matches = [given] if given.exists() else sorted(map(Path, glob.glob(str(given))))  # noqa: PTH207
        if not matches:
            raise InputError(f"{given}: no such file or folder.")
        for path in matches:
            found = _in_folder(path) if path.is_dir() else [path] if SUFFIX.search(path.name) else []
            if not found and path == given:
                raise InputError(f"{path}: {'holds no' if path.is_dir() else 'is not a'} cell matrix. Give {FORMATS}.")
            files += found
    if not files:
        raise InputError(f"{paths[0]}: matches no cell matrix. Give {FORMATS}.")
    return list(dict.fromkeys(files))


def _in_folder(folder: Path, depth: int = 3) -> list[Path]:
    entries = {path.name: path for path in sorted(folder.iterdir()) if not path.name.startswith(".")}
    files = []
    for name, path in entries.items():
        # Cell Ranger writes each matrix in two layouts, and again with the empty droplets.
        filtered = name.replace("raw_", "filtered_").removesuffix(".h5")
        if f"{name}.h5" in entries or ("raw_" in name and {filtered, f"{filtered}.h5"} & entries.keys()):
            continue
        if path.is_dir():
            files += _in_folder(path, depth - 1) if depth else []
        elif SUFFIX.search(name) and (path.suffix != ".h5" or tenx.is_h5_matrix(path)):
            files.append(path)
    return files


def sample_name(path: Path) -> str:
    """The file's stem, or else the nearest folder whose name isn't one of Cell Ranger's."""
    names = [SUFFIX.sub("", path.name), *(folder.name for folder in path.parents)]
    if path.suffix == ".h5ad" and not STOCK_NAME.fullmatch(names[0]):
        return names[0]
    return next((short for name in names if (short := STOCK_NAME.sub("", name))), names[0])


def all_parts(path: Path) -> tuple[Path, ...]:
    """Every file that is read for this matrix."""
    with reading(path):
        return (path,) if path.suffix in (".h5", ".h5ad") else (path, *tenx.companions(path))


def outline(path: Path, config: CellDataConfig) -> Outline:
    with reading(path):
        return h5ad.outline(path, config) if path.suffix == ".h5ad" else tenx.outline(path)


def values(path: Path, origin: str, folder: Path) -> sparse.csr_matrix | SpooledMatrix:
    """The checked (cells, features) matrix: in a temporary file in `folder`, if the format can be read in slabs."""
    return h5ad.values(path, origin, folder) if path.suffix == ".h5ad" else tenx.values(path, folder)
