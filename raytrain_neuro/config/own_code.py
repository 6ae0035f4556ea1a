"""A lab's own code: the references to it among a space's values, and the run folder's copy of its files."""

import hashlib
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from raytrain_neuro.config.keys import dotted
from raytrain_neuro.config.space import Space
from raytrain_neuro.data.storage import Storage, downloads
from raytrain_neuro.messages import InputError
from raytrain_neuro.tasks import BUILT_IN
from raytrain_neuro.training.plugins import import_home, look_in


def _rewrite(value: Any, change: Callable[[str], str]) -> Any:
    """Apply `change` to the `use` of every plugin in JSON settings."""
    if isinstance(value, Mapping):
        return {k: change(v) if k == "use" and isinstance(v, str) else _rewrite(v, change) for k, v in value.items()}
    return [_rewrite(item, change) for item in value] if isinstance(value, list) else value


def with_references(space: Space, change: Callable[[str], str]) -> Space:
    task = space.task if space.task in BUILT_IN else change(space.task)
    return replace(space, task=task, values=_rewrite(space.values, change))


def references(space: Space) -> list[str]:
    found: list[str] = []

    def note(reference: str) -> str:
        found.append(reference)
        return reference

    with_references(space, note)
    return found


def possible_references(space: Space, trials: Iterable[Mapping[str, Any]]) -> list[str]:
    """What a stored space, its choices or its trials would import, however a name is spelt. This imports none of it."""
    found = references(space)
    if not found:
        choices = [{key: choice} for key, dimension in space.searched.items() for choice in dimension.choices or []]
        worded = [params for params in trials if not all(isinstance(value, int | float) for value in params.values())]
        for params in [{}, *choices, *worded]:
            found += references(replace(space, values=dotted(space.config(params))))
    return found


def anchored(value: Any, folder: Path) -> Any:
    """Settings with each `file.py:Class` made absolute: beside the space file, or else in the working folder."""
    if isinstance(value, Mapping):
        return {key: anchored(item, folder) for key, item in value.items()}
    if isinstance(value, list):
        return [anchored(item, folder) for item in value]
    if isinstance(value, str) and (match := re.fullmatch(r"(.+\.py):(\w+)", value)):
        file = Path(match[1]).expanduser()
        return f"{(file if file.is_file() and not (folder / file).is_file() else folder / file).resolve()}:{match[2]}"
    return value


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
