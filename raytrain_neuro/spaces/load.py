"""Builds a Space from a name or a file, and the user's overrides."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from raytrain_neuro.errors import InputError, suggest
from raytrain_neuro.spaces import keys
from raytrain_neuro.spaces.built_in import BUILT_IN_FOLDER, built_in_spaces
from raytrain_neuro.spaces.checks import check_space
from raytrain_neuro.spaces.dimension import Dimension
from raytrain_neuro.spaces.own_code import anchored
from raytrain_neuro.spaces.space import SearchConfig, Space
from raytrain_neuro.spaces.yaml_text import read_yaml
from raytrain_neuro.tasks.registry import task_class
from raytrain_neuro.training.plugins import look_in

MAX_EXTENDS = 10
Layer = tuple[str, Mapping[Any, Any]]


def load_space(
    space: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None, *, format_1: bool = False
) -> Space:
    """With `format_1`, a built-in name means the space as runs of that format had it."""
    path = _find(str(space), Path(), format_1)
    look_in(Path.cwd())
    layers = _layers(path, MAX_EXTENDS, format_1)
    tasks = [document["task"] for _, document in layers if "task" in document]
    if not tasks:
        raise InputError(f"{path}: needs `task:` (such as mtm) or `extends:` (a space to start from).")
    return _build(path.stem, str(tasks[-1]), layers, overrides or {})


def with_overrides(space: Space, overrides: Mapping[str, Any]) -> Space:
    searched = {
        key: {"default": space.values[key]} | d.model_dump(exclude={"default"}) for key, d in space.searched.items()
    }
    document = {**space.values, **searched, "search": space.search.model_dump()}
    return _build(space.name, space.task, [(f"the space {space.name}", document)], overrides)


def _find(name: str, folder: Path, format_1: bool) -> Path:
    if name in built_in_spaces():
        older = BUILT_IN_FOLDER / "format-1" / f"{name}.yaml"
        return older if format_1 and older.is_file() else BUILT_IN_FOLDER / older.name
    path = folder / Path(name).expanduser()
    if path.is_file():
        return path
    if path.suffix or os.sep in name:
        raise InputError(f"{path}: no such space file.")
    raise InputError(f"There is no space {name!r}. {suggest(name, built_in_spaces())}")


def _layers(path: Path, allowance: int, format_1: bool) -> list[Layer]:
    """The documents that make up a space, the most basic first."""
    document = read_yaml(path)
    if not isinstance(document, dict):
        raise InputError(f"{path}: a space file holds `key: value` lines, starting with `task:` or `extends:`.")
    if not allowance:
        raise InputError(f"{path}: `extends` goes round in a circle, or through more than {MAX_EXTENDS} files.")
    look_in(path.resolve().parent)
    document = {
        key.lower() if str(key).lower() in ("task", "extends") else key: value for key, value in document.items()
    }
    document = anchored(document, path.parent)
    with _blaming(str(path)):
        base = _find(str(document.pop("extends")), path.parent, format_1) if "extends" in document else None
    return [*(_layers(base, allowance - 1, format_1) if base else []), (str(path), document)]


@contextmanager
def _blaming(origin: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{origin}: {error}") from None


def _build(name: str, task: str, layers: list[Layer], overrides: Mapping[str, Any]) -> Space:
    with _blaming(layers[-1][0]):
        model = task_class(task).Config
    known = keys.annotations(model) | keys.annotations(SearchConfig, "search.")
    given: dict[str, Any] = {}
    for origin, document in [*layers, ("--set", anchored(overrides, Path()))]:
        with _blaming(origin):
            settings = {key: value for key, value in document.items() if key != "task" or origin == "--set"}
            given |= keys.flatten(settings, known)

    with _blaming(layers[-1][0] + (" with --set" if overrides else "")):
        entries = {key: _entry(key, value, keys.base_types(known[key])) for key, value in given.items()}
        searched = {key: entry for key, entry in entries.items() if isinstance(entry, Dimension)}
        if fixed_only := [key for key in searched if key.startswith("search.")]:
            raise InputError(f"{fixed_only[0]} can't be searched.")
        fixed = {key: entry for key, entry in entries.items() if key not in searched}
        search = {key.removeprefix("search."): fixed.pop(key) for key in list(fixed) if key.startswith("search.")}
        task_defaults = keys.dotted(model.model_construct())
        starts = {key: _start(key, dimension, task_defaults.get(key)) for key, dimension in searched.items()}
        values = keys.dotted(keys.validated(model, fixed | starts))
        space = Space(name, task, values, searched, keys.validated(SearchConfig, search, "search"))
        check_space(space)
    return space


def _entry(key: str, value: Any, types: set[Any]) -> Any:
    """A Dimension, or a fixed value."""
    if isinstance(value, Mapping) and dict not in types and "use" not in value:
        fields = {str(name).lower(): item for name, item in value.items()}
        if "choices" not in fields and int in types and float not in types:
            fields["integer"] = True
        return keys.validated(Dimension, fields, key)
    return keys.fixed_value(key, value, types)


def _start(key: str, dimension: Dimension, task_default: Any) -> Any:
    if "default" not in dimension.model_fields_set:
        return task_default if dimension.holds(task_default) else dimension.middle()
    if not dimension.holds(dimension.default):
        raise InputError(f"{key}: its default, {dimension.default!r}, is not among the searched values.")
    return dimension.default
