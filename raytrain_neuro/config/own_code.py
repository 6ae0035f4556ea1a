"""A lab's own code: the references to it among a space's values, and the run folder's copy of its files."""

import dis
import hashlib
import importlib.util
import os
import re
import sys
import sysconfig
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from raytrain_neuro.config.keys import dotted
from raytrain_neuro.config.space import Space, rewritten
from raytrain_neuro.data.storage import Storage, downloads
from raytrain_neuro.messages import InputError
from raytrain_neuro.training.plugins import FILES, import_home, look_in

# The classes and values that were given as Python objects, and that a trained model needs.
MODEL_FILE = "model.pkl"


def with_references(space: Space, change: Callable[[str], str]) -> Space:
    task, own = change(space.task) if ":" in space.task else space.task, space.own and space.own.rewritten(change)
    return replace(space, task=task, values=rewritten(space.values, change), own=own)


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
    if type(value) is dict:
        return {key: anchored(item, folder) for key, item in value.items()}
    if type(value) is list:
        return [anchored(item, folder) for item in value]
    if isinstance(value, str) and (match := re.fullmatch(r"(.+\.py):(\w+)", value)):
        file = Path(match[1]).expanduser()
        return f"{(file if file.is_file() and not (folder / file).is_file() else folder / file).resolve()}:{match[2]}"
    return value


_LIBRARIES = [Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "platstdlib")]


def own_files(space: Space) -> dict[str, bytes]:
    """By relative path: each named file or module that isn't installed, and the modules it imports from beside it."""
    files: dict[str, bytes] = {}
    for reference in references(space):
        if (where := Path(reference.rpartition(":")[0])).suffix == ".pkl":  # Its modules were put beside it.
            beside = [*where.parent.rglob("*.py"), where]
            files |= {one.relative_to(where.parent).as_posix(): one.read_bytes() for one in beside}
            continue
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
        files = imported_files(_imports(_compiled(path), module.__package__ or "")) | files
    return files


def imported_files(modules: Iterable[str], code: Iterable[types.CodeType] = ()) -> dict[str, bytes]:
    """By relative path, those of these modules that aren't installed, and all such that they or `code` import.

    An import inside a function counts, though it hasn't run yet.
    """
    files, seen = {}, set()
    waiting = [*modules, *(name for one in code for name in _imports(one, ""))]
    while waiting:
        if (name := waiting.pop()) and name not in seen:
            seen.add(name)
            waiting.append(name.rpartition(".")[0])
            if (path := _source_of(name)) and _is_own(name, path):
                package = name if path.stem == "__init__" else name.rpartition(".")[0]
                files[name.replace(".", "/") + ("/__init__.py" if package == name else ".py")] = path.read_bytes()
                waiting += _imports(_compiled(path), package)
    return files


def _source_of(name: str) -> Path | None:
    """This imports nothing."""
    if isinstance(file := getattr(sys.modules.get(name), "__dict__", {}).get("__file__"), str):
        return Path(file).resolve() if Path(file).is_file() else None
    top, *inner = name.split(".")
    with suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(top):
            bases = [Path(folder, *inner) for folder in spec.submodule_search_locations or ()]
            paths = [one for base in bases for one in (base / "__init__.py", Path(f"{base}.py"))]
            return next(
                (one.resolve() for one in (paths if inner else [Path(spec.origin or "")]) if one.is_file()), None
            )
    return None


def _compiled(path: Path) -> types.CodeType:
    with suppress(SyntaxError):  # Importing it will say so.
        return compile(path.read_bytes(), path, "exec")
    return compile("", path, "exec")


def _imports(code: types.CodeType, package: str) -> Iterator[str]:
    """From bytecode, since a notebook's functions have no file. The names that follow `import` may be modules too."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            with suppress(ImportError):
                module = importlib.util.resolve_name("." * level.argval + step.argval, package)
                yield from [module, *(f"{module}.{name}" for name in names.argval or ())]
    for constant in code.co_consts:
        yield from _imports(constant, package) if isinstance(constant, types.CodeType) else ()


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
    checksums = sorted((name, hashlib.sha256(content).hexdigest()) for name, content in files.items())
    folder = downloads() / hashlib.sha256(repr(checksums).encode()).hexdigest()[:16]
    if not folder.exists():
        for name, content in files.items():
            Storage.of(folder / name).write_bytes(content)
    return folder


def relocated(space: Space, folder: Path = Path()) -> Space:
    """The space with each `file.py:Class` in `folder`: by default a bare file name, as it is stored."""

    def move(reference: str) -> str:
        where, _, name = reference.rpartition(":")
        return f"{folder / Path(where).name}:{name}" if where.endswith(FILES) else reference

    return with_references(space, move)


def importable(space: Space, folder: Path) -> Space:
    """A stored space whose own code can be imported from the run's copy, or from the lab's while that is the same."""
    if space.own and space.own.home:
        pairs = [(one, Path(space.own.home) / one.relative_to(folder)) for one in folder.rglob("*.py")]
        if pairs and all(theirs.is_file() and theirs.read_bytes() == ours.read_bytes() for ours, theirs in pairs):
            folder = Path(space.own.home)
    if folder.is_dir():
        look_in(folder)
    return relocated(space, folder)
