"""Turns the paths that a user gives into files and session folders."""

import glob
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePath
from typing import Any

from raytrain_neuro.data.storage import Storage
from raytrain_neuro.messages import InputError

# What `--data` or `data=` gave: files and folders, or arrays by session id.
GivenData = list[Storage] | Mapping[str, Any]

MAX_DEPTH = 12
LITTER = (".*", "~$*", "__macosx", "__pycache__")
# With `--data .`, earlier runs and a Python environment may lie among the recordings.
NOT_DATA_MARKERS = ("run.json", "pyvenv.cfg", "conda-meta")


def named_like(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name.lower(), pattern) for pattern in patterns)


def is_litter(name: str) -> bool:
    """Whether an operating system or editor left this relative path, such as macOS's `._0.npy`."""
    return any(named_like(part, LITTER) for part in PurePath(name).parts)


def expand(pattern: Path) -> list[Path]:
    """The path itself if it exists, and otherwise what it matches as a glob."""
    if os.path.lexists(pattern):
        return [pattern]
    # Folders that exist are taken literally, even with brackets in their names.
    root = next(parent for parent in pattern.absolute().parents if os.path.isdir(parent))  # noqa: PTH112
    rest = str(pattern.absolute().relative_to(root))
    matches = [root / name for name in sorted(glob.glob(rest, root_dir=root, recursive=True))]  # noqa: PTH207
    if not matches:
        problem = "no file matches this pattern" if glob.has_magic(rest) else "no such file or folder"
        raise InputError(f"{pattern}: {problem}. Check the path.")
    return matches


def walk(top: Path, sessions_of: Callable[[Path], Sequence[Path]] = lambda folder: ()) -> Iterator[Path]:
    """The files at or under `top`, in order. A folder that `sessions_of` gives anything for is replaced by that."""
    seen = set()

    def visit(path: Path, depth: int) -> Iterator[Path]:
        if not path.is_dir():
            yield path
        elif depth > MAX_DEPTH:
            raise InputError(f"{path}: is more than {MAX_DEPTH} folders deep. Point --data nearer to the recordings.")
        elif path.resolve() not in seen:
            seen.add(path.resolve())
            try:
                found, children = sessions_of(path), sorted(path.iterdir())
            except OSError as error:
                raise InputError(f"{path}: can't be read ({error.strerror}). Check its permissions.") from error
            yield from found
            if not (found or (depth and any(child.name in NOT_DATA_MARKERS for child in children))):
                for child in children:
                    yield from () if is_litter(child.name) else visit(child, depth + 1)

    return visit(top, 0)


def search(
    given: Path, depth: int, is_leaf: Callable[[Path], object] = lambda folder: False
) -> Iterator[tuple[Path, Path]]:
    """Each match of `given`, with each file under it. Leaves, and folders `depth` levels down, aren't entered."""
    for top in expand(given):
        yield from ((top, path) for path in _under(top, len(top.parts) + depth, is_leaf))


def _under(top: Path, deepest: int, is_leaf: Callable[[Path], object]) -> Iterator[Path]:
    return walk(top, lambda folder: [folder] if len(folder.parts) >= deepest or is_leaf(folder) else [])


def as_list(paths: Any) -> list[Any]:
    return [] if paths is None else [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def normalised_data(data: Any) -> GivenData:
    """Files and folders, or arrays by session id. A lone array, or object of spikes, is one session."""
    if hasattr(data, "shape") or type(data).__module__.startswith(("pynapple", "spikeinterface")):
        return {"session": data}
    if isinstance(data, Mapping):
        return data
    if not all(isinstance(path, str | os.PathLike) and str(path) for path in as_list(data)):
        raise InputError("data must be a path, a list of paths, or a dict of arrays by session id.")
    return [Storage.of(path) for path in as_list(data)]


def local_data(data: GivenData) -> list[Path] | Mapping[str, Any]:
    """The data as a task takes it. What is in an object store is downloaded first."""
    if isinstance(data, Mapping):
        return data
    for given in data:
        for match in given.glob() if given.scheme else []:
            match.download()
    return [given.local for given in data]
