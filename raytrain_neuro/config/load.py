"""Builds a Space from a name or a file, and the user's overrides."""

import itertools
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from raytrain_neuro.config import BUILT_IN_FOLDER, built_in_spaces, keys
from raytrain_neuro.config.distributions import is_searched
from raytrain_neuro.config.own_code import anchored, references
from raytrain_neuro.config.own_model import OwnModelBuilder, kind_of, leaves
from raytrain_neuro.config.space import OWN_LOOPS, Dimension, OwnModel, SearchConfig, Space, config_class
from raytrain_neuro.config.yaml_text import read_yaml
from raytrain_neuro.messages import InputError, suggest
from raytrain_neuro.training.config import Objective, TaskConfig
from raytrain_neuro.training.plugins import import_named, look_in

MAX_EXTENDS = 10
# The keys of a space file that say what is trained, and by which score.
HEAD = ("task", "trainer", "model", "data", "metric", "mode")
FROM_PYTHON = "the space"
BUDGETED = "with_time_budget"
Layer = tuple[str, Mapping[Any, Any]]


def load_space(
    space: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Mapping[str, Any] | None = None,
    *,
    given: Mapping[str, Any] | None = None,
    stored: Space | None = None,
    budgeted: bool | None = None,
) -> Space:
    """From a name, a file, or a dict such as a file has under `param_space`.

    Args:
        given: The call's `trainer`, `model`, `task`, `data`, `metric` and `mode`, which outrank a file's.
        stored: A run's own space. It takes the place of built-in spaces and defaults, which change between releases.
        budgeted: Whether the files' `with_time_budget` settings apply. By default they do if there is a budget.
    """
    look_in(Path.cwd())
    layers: list[Layer]
    if isinstance(space, Mapping):
        name, layers = "", [(FROM_PYTHON, {"param_space": space})]
    else:
        path = _find(str(space), Path())
        name, layers = path.stem, _layers(path, MAX_EXTENDS)
    overrides, origin, given = anchored(dict(overrides or {}), Path()), layers[-1][0], dict(given or {})
    if type(given.get("trainer")) is dict:
        layers.append(("trainer", {"trainer": given.pop("trainer")}))
    head, layers = _head(layers)
    head |= {key: anchored(one, Path()) if isinstance(one, str) else one for key, one in given.items()}
    with _blaming(origin if name else ""):
        kind = kind_of(head)
        if not (task := kind if kind in OWN_LOOPS else head.get("task")):
            needs = "`task:` (such as mtm) or `extends:` (a space to start from)" if name else "a task"
            raise InputError(f"{'' if name else 'A space '}needs {needs}, or your own `trainer` or `model`.")
        stand_in = kind and OwnModel(kind=kind, name="", use="")
        known = _known(config_class(task := str(task), stand_in))
    if task not in OWN_LOOPS and "metric" in head:
        overrides = {"search.objective": head["metric"]} | overrides
    if (kind or not name) and task in built_in_spaces() and not any(map(_is_built_in, layers)):
        layers = [*map(_pinned, _layers(_find(task, Path()), MAX_EXTENDS)), *layers]
    if stored:
        written = [layer for layer in layers if not _is_built_in(layer)]
        layers = [(f"the space {stored.name}", _document(stored)), ("resuming", {"search.time_budget": None}), *written]
    builder = kind and OwnModelBuilder(kind, head)
    *layers, (_, overrides) = _flattened([*layers, ("--set", overrides)], known, builder, budgeted)
    with _blaming(origin if name else ""):
        own, inputs = builder.build() if builder else (None, b"")
    made = _build(name or (own.name if own else Path(task).stem), task, layers, overrides, own)
    if head.get("mode", direction := made.objective.direction) != direction:
        raise InputError(
            f"mode: {made.objective.name} is best at its {direction}, so the mode can't be {head['mode']}."
        )
    return replace(made, inputs=inputs)


def with_overrides(space: Space, overrides: Mapping[str, Any]) -> Space:
    layers: list[Layer] = [(f"the space {space.name}", _document(space))]
    return replace(
        _build(space.name, space.task, layers, anchored(dict(overrides), Path()), space.own), inputs=space.inputs
    )


def _head(layers: list[Layer]) -> tuple[dict[str, Any], list[Layer]]:
    """What the documents say is to be trained, and their settings. A key that names nothing is a section."""
    head: dict[str, Any] = {}
    rest: list[Layer] = []
    for origin, document in layers:
        named = {key for key in HEAD if key in document and (key == "task" or isinstance(document[key], str))}
        head |= {key: document[key] for key in named}
        rest.append((origin, {key: value for key, value in document.items() if key not in named}))
    if "data" in head and not head.keys() & {"trainer", "model"}:
        raise InputError(f"{layers[-1][0]}: data is a section, so it takes keys. Give the recordings with --data.")
    return head, rest


def _flattened(
    layers: list[Layer], known: Mapping[str, Any], builder: OwnModelBuilder | None, budgeted: bool | None
) -> list[Layer]:
    """Each document's `with_time_budget` section comes just after it, so a later document outranks both."""
    plain = [_flat((origin, {k: v for k, v in one.items() if k != BUDGETED}), known, builder) for origin, one in layers]
    if budgeted is None:
        budgeted = bool({key: value for _, one in plain for key, value in one.items()}.get("search.time_budget"))
    found: list[Layer] = []
    for layer, (origin, document) in zip(plain, layers, strict=True):
        if not isinstance(section := document.get(BUDGETED, {}), Mapping):
            raise InputError(f"{origin}: {BUDGETED} must hold `key: value` lines.")
        flat = _flat((origin, section), known, builder) if budgeted or not builder else (origin, {})
        with _blaming(f"{origin}: {BUDGETED}"):  # A misspelt key mustn't wait for a budget to be noticed.
            keys.flatten({} if builder else flat[1], known)
        found += [layer, *[flat] * bool(budgeted and section)]
    return found


def _is_built_in(layer: Layer) -> bool:
    return Path(layer[0]).parent == BUILT_IN_FOLDER


def _pinned(layer: Layer) -> Layer:
    """A built-in space's defaults, with nothing to search."""

    def fixed(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return (
            value["default"]
            if is_searched(value)
            else {k: fixed(v) for k, v in value.items() if k not in ("task", "starts")}
        )

    return layer[0], fixed(layer[1])


def _known(model: type[TaskConfig]) -> dict[str, Any]:
    ours = {key: annotation for key, annotation in keys.annotations(model).items() if model.uses(key)}
    return ours | keys.annotations(SearchConfig, "search.")


def _flat(layer: Layer, known: Mapping[str, Any], builder: OwnModelBuilder | None) -> Layer:
    """A document with `param_space` among its keys, distributions as entries, and a lab's own values labelled."""
    origin, document = layer
    flat: dict[str, Any] = {}
    with _blaming(origin):
        if not isinstance(space := document.get("param_space", {}), Mapping):
            raise InputError("param_space must hold `key: value` lines.")
        settings = {key: value for key, value in document.items() if key != "param_space"}
        entries = [(one is space, *leaf) for one in (settings, space) for leaf in leaves(one, known)]
        for in_space, path, entry in entries:
            key = ".".join(map(str, path))
            if key in flat:
                raise InputError(f"{key} is given twice.")
            if builder and origin == FROM_PYTHON and type(entry) is dict and entry.keys() == {"low", "high"}:
                raise InputError(f"{key}: for a range, use tune.uniform. For a fixed dict, use tune.choice([{entry}]).")
            if not builder:
                flat[key] = entry
            elif _is_built_in(layer):
                flat |= {key: entry} if key in known and builder.inherits(key) else {}
            else:
                flat[key] = builder.entry(path, entry, known, in_space=in_space)
    return origin, flat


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
        key.lower() if str(key).lower() in (*HEAD, "extends", "param_space") else key: value
        for key, value in document.items()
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
        raise InputError(f"{origin}: {error}" if origin else str(error)) from None


def _build(name: str, task: str, layers: list[Layer], overrides: Mapping[str, Any], own: OwnModel | None) -> Space:
    model = config_class(task, own)
    ours = _known(model)
    known = dict.fromkeys(own.arguments if own else (), Any) | ours
    given: dict[str, Any] = {}
    for origin, document in [*layers, ("--set", overrides)]:
        with _blaming(origin):
            given |= keys.flatten(document, known)

    with _blaming(layers[-1][0] + (" with --set" if overrides else "")):
        entries = {key: _entry(key, value, keys.base_types(known[key])) for key, value in given.items()}
        searched = {key: entry for key, entry in entries.items() if isinstance(entry, Dimension)}
        if fixed_only := [key for key in searched if key.startswith("search.")]:
            raise InputError(f"{fixed_only[0]} can't be searched.")
        fixed = {key: entry for key, entry in entries.items() if key not in searched}
        search = {key.removeprefix("search."): fixed.pop(key) for key in list(fixed) if key.startswith("search.")}
        task_defaults = keys.dotted(model.model_construct())
        starts = {key: _start(key, dimension, task_defaults.get(key)) for key, dimension in searched.items()}
        values = keys.dotted(keys.validated(model, {k: one for k, one in (fixed | starts).items() if k in ours}))
        values = {key: (fixed | starts)[key] for key in known if key not in ours} | {
            key: one for key, one in values.items() if key in ours
        }
        space = Space(name, task, values, searched, keys.validated(SearchConfig, search, "search"), own)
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
    ours = _known(config_class(space.task, space.own))
    extremes = {key: dimension.extremes() for key, dimension in space.searched.items() if key in ours}
    for key, dimension in space.searched.items():
        for other in dimension.when:
            if other not in space.values:
                raise InputError(f"{key}: there is no key {other} for its `when`. {suggest(other, space.values)}")
            if other in space.searched and (space.searched[other].when or space.searched[other].choices is None):
                raise InputError(
                    f"{key}: its `when` needs {other} to be fixed, or choices with no `when` of their own."
                )
        if key not in ours:
            continue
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
    for key in set(space.search.family) - space.values.keys():
        raise InputError(f"search.family: there is no key {key}. {suggest(key, space.values)}")
    for key in (key for key in space.search.family if key in space.searched and not space.searched[key].choices):
        raise InputError(f"search.family: {key} is a range. Name keys that have `choices`.")
    for reference in references(space):
        import_named(reference)
    if space.search.ensemble is True and not space.can_ensemble:
        raise InputError(f"search.ensemble: the task {space.task} has no predictions that can be averaged.")
    if not space.has_task:
        if space.search.objective:
            raise InputError("search.objective is for our tasks. Your own code's score is named by `metric`.")
        if space.task == "lightning" and not (space.values["train.epochs"] or space.values.get("trainer.max_steps")):
            raise InputError('Say how long a trial trains, with train.epochs: overrides={"train.epochs": 20}.')
        return
    task = space.task_class
    task.check_search(extremes, space.config())
    task.check_objective(space.objective.score_name, space.config())
    for monitor in filter(None, extremes.get("train.monitor", [space.values.get("train.monitor")])):
        task.check_objective(Objective.of(task, monitor, key="train.monitor").score_name, space.config())
