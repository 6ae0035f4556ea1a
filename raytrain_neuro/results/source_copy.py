"""Keeps a lab's own source files in the run folder, for the record and for the workers to import."""

import hashlib
import os
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path

from raytrain_neuro.errors import InputError
from raytrain_neuro.spaces.own_code import references, with_references
from raytrain_neuro.spaces.space import Space
from raytrain_neuro.storage import Storage, downloads
from raytrain_neuro.training.plugins import import_home, look_in

_LIBRARIES = [Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "platstdlib")]


def own_files(space: Space) -> dict[str, bytes]:
    """By relative path: each named file or module that isn't installed, and the modules it imported from beside it."""
    files: dict[str, bytes] = {}
    for reference in references(space):
        module = import_home(reference)
        path = Path(module.__file__ or "").resolve()
        if not _is_own(module.__name__, path):
            continue
        depth = (
            0
            if reference.rpartition(":")[0].endswith(".py")
            else module.__name__.count(".") + (path.stem == "__init__")
        )
        root = path.parents[depth]
        for own in [path, *_imported_from(root)]:
            name, content = own.relative_to(root).as_posix(), own.read_bytes()
            if files.setdefault(name, content) != content:
                raise InputError(f"Two different source files are both named {name}. Rename one.")
    return files


def _is_own(name: str, path: Path) -> bool:
    installed = {"site-packages", "dist-packages"} & set(path.parts) or any(map(path.is_relative_to, _LIBRARIES))
    return path.suffix == ".py" and not installed and name.partition(".")[0] not in ("raytrain_neuro", "__main__")


def _imported_from(root: Path) -> list[Path]:
    found = []
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        base = root.joinpath(*name.split("."))
        if isinstance(file, str) and Path(file).name in (f"{base.name}.py", "__init__.py"):
            path = Path(file).resolve()
            if path in (base.with_suffix(".py"), base / "__init__.py") and _is_own(name, path) and path.is_file():
                found.append(path)
    return found


def unpacked(files: Mapping[str, bytes]) -> Path:
    """A folder of this process with these source files, for a worker that can't see the run's."""
    if not files:
        return Path(os.devnull)
    folder = downloads() / hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()[:16]
    if not folder.exists():
        for name, content in files.items():
            Storage.of(folder / name).write_bytes(content)
    return folder


def relocated(space: Space, folder: Path = Path()) -> Space:
    """The space with each `file.py:Class` in `folder`: by default a bare file name, as it is stored."""

    def move(reference: str) -> str:
        where, _, name = reference.rpartition(":")
        return f"{folder / Path(where).name}:{name}" if where.endswith(".py") else reference

    return with_references(space, move)


def importable(space: Space, folder: Path) -> Space:
    """A stored space whose own code can be imported from the run's copy."""
    if folder.is_dir():
        look_in(folder)
    return relocated(space, folder)
