"""Builds a Space from a name or a file, and the user's overrides."""

import itertools
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from raytrain_neuro.config import BUILT_IN_FOLDER, built_in_spaces, keys
from raytrain_neuro.config.own_code import anchored, references
from raytrain_neuro.config.space import Dimension, SearchConfig, Space
from raytrain_neuro.config.yaml_text import read_yaml
from raytrain_neuro.messages import InputError, suggest
from raytrain_neuro.tasks import task_class
from raytrain_neuro.training.config import Objective
from raytrain_neuro.training.plugins import import_named, look_in
from raytrain_neuro.training.task import can_ensemble

MAX_EXTENDS = 10
Layer = tuple[str, Mapping[Any, Any]]


def load_space(
    space: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None, *, stored: Space | None = None
) -> Space:
    """Built-in spaces and defaults change between releases. A run's `stored` space takes their place."""
    path = _find(str(space), Path())
    look_in(Path.cwd())
    layers = _layers(path, MAX_EXTENDS)
    tasks = [document["task"] for _, document in layers if "task" in document]
    if not tasks:
        raise InputError(f"{path}: needs `task:` (such as mtm) or `extends:` (a space to start from).")
    if stored:
        own = [layer for layer in layers if Path(layer[0]).parent != BUILT_IN_FOLDER]
        layers = [(f"the space {stored.name}", _document(stored)), ("resuming", {"search.time_budget": None}), *own]
    return _build(path.stem, str(tasks[-1]), layers, overrides or {})


def with_overrides(space: Space, overrides: Mapping[str, Any]) -> Space:
    return _build(space.name, space.task, [(f"the space {space.name}", _document(space))], overrides)


def _document(space: Space) -> dict[str, Any]:
    searched = {
        key: {"default": space.values[key]} | d.model_dump(exclude={"default"}) for key, d in space.searched.items()
    }
    return {**space.values, **searched, "search": space.search.model_dump()}


def _find(name: str, folder: Path) -> Path:
    if name in built_in_spaces():
        return BUILT_IN_FOLDER / f"{name}.yaml"
    path = folder / Path(name).expanduser()
    if path.is_file():
        return path
    if path.suffix or os.sep in name:
        raise InputError(f"{path}: no such space file.")
    raise InputError(f"There is no space {name!r}. {suggest(name, built_in_spaces())}")


def _layers(path: Path, allowance: int) -> list[Layer]:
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
        base = _find(str(document.pop("extends")), path.parent) if "extends" in document else None
    return [*(_layers(base, allowance - 1) if base else []), (str(path), document)]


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
        _check(space)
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


def _check(space: Space) -> None:
    extremes = {key: dimension.extremes() for key, dimension in space.searched.items()}
    for key, dimension in space.searched.items():
        for other in dimension.when:
            if other not in space.values:
                raise InputError(f"{key}: there is no key {other} for its `when`. {suggest(other, space.values)}")
            if other in space.searched and (space.searched[other].when or space.searched[other].choices is None):
                raise InputError(
                    f"{key}: its `when` needs {other} to be fixed, or choices with no `when` of their own."
                )
        for limit in dimension.limits or ():
            space.config({key: int(limit) if dimension.integer else limit})
        if key.startswith(("data.", "exam.")):
            raise InputError(
                f"{key} can't be searched: it changes the validation data or its scoring, so the trials' scores "
                "couldn't be compared. Give it one value, and compare values in separate runs."
            )
        if any(isinstance(keys.dotted(space.config({key: value}))[key], dict) for value in extremes[key]):
            raise InputError(f"{key} can't be searched: it names your own code. Compare classes in separate runs.")
    # Pairs catch settings that constrain each other, such as a width and a number of heads.
    for size in (1, 2):
        for chosen in itertools.combinations(extremes, size):
            for values in itertools.islice(itertools.product(*(extremes[key] for key in chosen)), 200):
                space.config(dict(zip(chosen, values, strict=True)))
    for key in {key for start in space.search.starts for key in start} - space.values.keys():
        raise InputError(f"search.starts: there is no key {key}. Write each in full. {suggest(key, space.values)}")
    task = space.task_class
    if space.search.ensemble is True and not can_ensemble(task):
        raise InputError(f"search.ensemble: the task {space.task} has no predictions that can be averaged.")
    task.check_search(extremes, space.config())
    task.check_objective(space.objective.score_name, space.config())
    for monitor in filter(None, extremes.get("train.monitor", [space.values["train.monitor"]])):
        task.check_objective(Objective.of(task, monitor, key="train.monitor").score_name, space.config())
    for reference in references(space):
        import_named(reference)
