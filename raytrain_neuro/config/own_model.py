"""Makes a space's `OwnModel` of a lab's function or class, and checks its arguments before any trial has run."""

import inspect
import math
import pickle
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from raytrain_neuro.adapters.lightning import RUNNERS_OWN, package_of
from raytrain_neuro.adapters.lightning_data import is_loadable, several
from raytrain_neuro.config.distributions import as_entry, holds_searched, is_searched
from raytrain_neuro.config.own_code import MODEL_FILE, imported_files, unpacked
from raytrain_neuro.config.space import Kind, OwnModel
from raytrain_neuro.messages import InputError, describe, suggest
from raytrain_neuro.models.estimators import settings_of
from raytrain_neuro.training.config import BOOKKEEPING, Objective
from raytrain_neuro.training.pickles import ModelPickler, Pickler, array_checksum, described, remember
from raytrain_neuro.training.plugins import import_named, is_reference

# What a lab's network is given by the task, and not by the space.
NETWORK_ARGUMENTS = ("units", "outputs", "config")
OUR_NAMES = {"lr": "base_lr", "learning_rate": "base_lr"}


def _named(value: Any) -> Any:
    return import_named(value) if isinstance(value, str) else value


def kind_of(head: Mapping[str, Any]) -> Kind | None:
    """`head` has what was given of `trainer`, `model`, `task`, `data`, `metric` and `mode`."""
    if "trainer" in head:
        if not callable(trainer := _named(head["trainer"])) or isinstance(trainer, type):
            raise InputError(
                f"trainer must be a function that yields its scores, and not a {type(trainer).__name__}. "
                "For Lightning, give model=, and the Trainer's arguments as trainer={'gradient_clip_val': 1.0}."
            )
        if extra := sorted(head.keys() & {"model", "task"}):
            raise InputError(f"A trainer builds its own model and reads its own data, so it takes no {extra[0]}.")
        return "loop"
    if "model" not in head:
        return None
    model, has_task = _named(head["model"]), "task" in head
    if isinstance(model, nn.Module):
        raise InputError(f"Each trial builds its own model, so give the class: model={type(model).__name__}.")
    if isinstance(model, type) and package_of(model):
        if has_task:
            raise InputError("A LightningModule trains under its own Trainer, on its own data, so it takes no task.")
        return "lightning"
    if hasattr(model, "fit") and not (isinstance(model, type) and issubclass(model, nn.Module)):
        kind: Kind = "estimator"
    elif isinstance(model, type) and issubclass(model, nn.Module):
        kind = "network"
    elif callable(model) and not isinstance(model, type):
        kind = "lightning" if not has_task else "network" if "units" in _parameters(model) else "estimator"
    else:
        raise InputError(f"model must be a LightningModule, an nn.Module or a scikit-learn estimator, not {model!r}.")
    if kind != "lightning" and head.get("task") not in ("decode", "mtm"):
        raise InputError(f"{_name(model)} trains on our readers and splits, so it needs a task: decode or mtm.")
    return kind


def _name(thing: Any) -> str:
    return str(getattr(getattr(thing, "func", thing), "__name__", type(thing).__name__))


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def leaves(settings: Mapping[Any, Any], ours: Collection[str], *path: str) -> Iterator[tuple[list[str], Any]]:
    """A dict is entered if it is a section, or holds something to search. One of `ours` may be any dict or list."""
    for name, value in settings.items():
        key = ".".join(map(str, [*path, name]))
        is_section = key in ("model", "data", "trainer") or any(one.startswith(f"{key}.") for one in ours)
        if key.strip().lower() in ours or is_searched(value) or is_reference(value):
            yield [*path, name], as_entry(key, value)
        elif type(value) is dict and value and (is_section or holds_searched(value)):
            yield from leaves(value, ours, *path, name)
        elif holds_searched(value):
            raise InputError(f"{key}: a list can't hold a distribution. Give each of its items a key of its own.")
        else:
            yield [*path, name], value


def _is_json(value: Any) -> bool:
    if type(value) is dict:
        return all(isinstance(name, str) and _is_json(one) for name, one in value.items())
    return all(map(_is_json, value)) if type(value) is list else _is_scalar(value)


def _is_scalar(value: Any) -> bool:
    return value is None or type(value) in (str, int, bool) or (type(value) is float and math.isfinite(value))


def _label(value: Any) -> str:
    if is_reference(value):
        return str(value["use"].rpartition(":")[2])
    if isinstance(value, type) or inspect.isroutine(value):
        return _name(value)
    if hasattr(value, "shape"):
        return f"<{type(value).__name__} {tuple(value.shape)} {array_checksum(value):08x}>"
    return described([value])[1:-1][:80]


class OwnModelBuilder:
    """Takes the lab's arguments one by one, and then gives the `OwnModel`, and the pickle of what only trials need."""

    def __init__(self, kind: Kind, head: Mapping[str, Any]) -> None:
        self._kind, self._head = kind, head
        self._given = head["trainer" if kind == "loop" else "model"]
        self._code = _named(self._given)
        self._paths: dict[str, list[str]] = {}
        self._objects: dict[str, Any] = {}
        self._stored: dict[str, Any] = {}
        self._fixed: dict[str, Any] = {}

    def inherits(self, key: str) -> bool:
        """Whether a built-in space's value applies. Another seed gives most estimators the same fit."""
        return key not in ("search.starts", "search.trials", "search.family") and (key, self._kind) != (
            "search.retrain_share",
            "estimator",
        )

    def entry(self, path: list[str], entry: Any, ours: Collection[str], *, in_space: bool) -> Any:
        """A loop is given its whole space, and no other key. A class is given whatever isn't one of `ours`."""
        key = ".".join(map(str, path))
        if self._kind == "loop":
            theirs = (in_space and not key.startswith("search.")) or key in self._paths
            if theirs and key in ours:
                self._paths.setdefault(key, path)
        else:
            theirs = key not in {one.rpartition(".")[0] for one in ours} or not (entry is None or type(entry) is dict)
        return self._argument(path, entry, ours) if theirs and key not in ours else entry

    def _defaults(self) -> tuple[dict[str, Any], bool]:
        """The arguments that the model names, each with its default, and whether it takes any other."""
        code = self._code
        if not callable(code):
            return settings_of(code), False
        parameters = _parameters(code).values()
        found = {one.name: one.default for one in parameters if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)}
        takes_any = any(one.kind == one.VAR_KEYWORD for one in parameters)
        return found, takes_any or (self._kind == "network" and "config" in found)

    def _argument(self, path: list[str], entry: Any, ours: Collection[str]) -> Any:
        """The entry, with a label in place of each value that is no number or word."""
        key, default, for_model = ".".join(map(str, path)), None, False
        if self._kind != "loop":
            path = [*str(path[0]).split("."), *path[1:]]
            for_model, default = self._check_name(path, ours)
        self._paths.setdefault(key, path)
        self._fixed.pop(key, None)
        if not is_searched(entry):
            return self._labelled(entry, None if for_model else key)
        entry = {str(name).lower(): value for name, value in entry.items()}
        if "choices" in entry and isinstance(entry["choices"], list | tuple):
            choices = list(entry["choices"])
            entry["choices"] = [self._labelled(one) for one in choices]
            if "default" in entry and not _is_scalar(entry["default"]) and entry["default"] in choices:
                entry["default"] = entry["choices"][choices.index(entry["default"])]
            fits = _is_scalar(default) and default is not None and default in entry["choices"]
        else:
            ends = [entry.get("low"), entry.get("high")]
            if "integer" not in entry and all(type(one) is int for one in ends):
                if type(default) not in (int, float):
                    raise InputError(f"{key}: add `integer: true` for whole numbers, or else write {ends[0]}.0.")
                entry["integer"] = type(default) is int
            numbers = all(type(one) in (int, float) for one in (*ends, default))
            fits = numbers and not entry.get("step") and ends[0] <= default <= ends[1]
        return {"default": default} | entry if fits else entry

    def _check_name(self, path: list[str], ours: Collection[str]) -> tuple[bool, Any]:
        """Whether the model itself takes it, and its default there."""
        (defaults, takes_any), name, key = self._defaults(), path[0], ".".join(map(str, path))
        if self._kind == "lightning" and name not in defaults:
            if name == "trainer" and path[1:2] and path[1] in RUNNERS_OWN:
                raise InputError(f"{key} is set by the runner, from workers, device and train.epochs.")
            if (name in ("data", "trainer") and path[1:]) or name == "batch_size":
                return False, None
        if name in defaults or (takes_any and not any(one.startswith(f"{name}.") for one in ours)):
            return True, None if path[1:] else defaults.get(name)
        names = [*ours, *(one for one in defaults if one not in NETWORK_ARGUMENTS)]
        hint = suggest(OUR_NAMES.get(key, key) if self._kind == "network" else key, names)
        raise InputError(f"{_name(self._code)} takes no `{key}`, and it isn't one of the settings. {hint}")

    def _labelled(self, value: Any, fixed_key: str | None = None) -> Any:
        """`fixed_key` is set where no stored model depends on the value."""
        value = value.item() if isinstance(value, np.generic) else value
        if _is_scalar(value):
            return value
        label = base = _label(value)
        if fixed_key and not _is_json(value):
            self._fixed[fixed_key] = value
            return label
        while label in self._objects:
            label = f"{base} #{len(self._objects) + 1}"
        self._objects[label] = value
        if not _is_json(value):
            self._stored[name := f"value_{len(self._stored)}"] = value
            self._objects[label] = {"use": f"{MODEL_FILE}:{name}"}
        return label

    def _objective(self) -> Objective | None:
        metric, mode = self._head.get("metric"), self._head.get("mode")
        if self._kind not in ("loop", "lightning"):
            return None
        if not isinstance(metric, str) or mode not in ("min", "max"):
            raise InputError('Say which score ranks the trials, and which way: metric="val_loss" and mode="min".')
        if metric in BOOKKEEPING:
            raise InputError(f"metric: the history has a column {metric} of its own. Report yours by another name.")
        return Objective(metric, mode)

    def _check_call(self, data: Any) -> None:
        name = _name(self._code)
        if self._kind == "loop":
            try:
                inspect.signature(self._code).bind({}, **({} if data is None else {"data": data}))
            except TypeError as error:
                call = f"{name}(config{'' if data is None else ', data=data'})"
                raise InputError(f"Each trial calls {call}, which doesn't fit its signature: {error}.") from None
            return
        given = {path[0] for path in self._paths.values()}
        given |= {*NETWORK_ARGUMENTS} if self._kind == "network" else {"batch_size"}
        defaults = self._defaults()[0]
        if self._kind == "network" and "units" not in defaults:
            more = ", outputs" * (self._head["task"] == "decode")
            raise InputError(f"{name} must take the size of the data first: __init__(self, units{more}, ...).")
        if missing := [one for one, value in defaults.items() if value is inspect.Parameter.empty and one not in given]:
            raise InputError(f"{name} needs `{missing[0]}`. Add it to the space, as a distribution or a fixed value.")
        parts = data if isinstance(data, list | tuple) else [data]
        whole = data is None or callable(data) or hasattr(data, "train_dataloader")
        if (
            self._kind == "lightning"
            and not whole
            and not (0 < len(parts) < 4 and all(map(is_loadable, [*parts[:1], *several(parts[1:2])])))
        ):
            raise InputError(
                "A LightningModule's data is a DataModule, or a pair of Datasets or DataLoaders. "
                "For recordings, `raytrain_neuro.read(path)[0].datasets()` gives those."
            )

    def build(self) -> tuple[OwnModel, bytes]:
        data = self._head.get("data") if self._kind in ("loop", "lightning") else None
        named_data = data if isinstance(data, str) and self._kind == "lightning" and ":" in data else None
        self._check_call(_named(data) if named_data else data)
        inputs = {"data": None if named_data else data, "fixed": self._fixed or None}
        use, stored = self._given, self._stored
        if not isinstance(use, str):
            inputs["trainer"] = use if self._kind == "loop" else None
            use, stored = f"{MODEL_FILE}:model", stored | {"model": None if self._kind == "loop" else use}
        inputs = {name: one for name, one in inputs.items() if one is not None}
        every, entries = Pickler(), {}
        for name, thing in stored.items():
            entries[name] = _pickled(pickler := ModelPickler(), {name: thing}, thing)
            every.include(pickler)
        pickled = _pickled(pickler := Pickler(), inputs, inputs) if inputs else b""
        if inputs:
            every.include(pickler)
        remember(every.classes)
        where = Path(use.rpartition(":")[0])
        own = OwnModel(
            kind=self._kind,
            name=_name(self._code),
            use=use,
            data=named_data,
            pickle=f"{MODEL_FILE}:__name__" if stored or inputs else None,
            home=str(where.parent) if where.suffix == ".py" and not (stored or inputs) else None,
            objective=self._objective(),
            arguments=self._paths,
            objects=self._objects,
            has_inputs=bool(inputs),
            code_checksum=sum(every.checksums)
            + zlib.crc32(described([*map(described, stored.values()), self._fixed]).encode()),
            data_checksum=every.data_checksum,
        )
        if not own.pickle:
            return own, pickled
        folder = unpacked({MODEL_FILE: pickle.dumps(entries), **imported_files(every.modules, every.code)})
        return own.rewritten(lambda one: str(folder / one) if one.startswith(MODEL_FILE) else one), pickled


def _pickled(pickler: Pickler, things: Mapping[str, Any], value: Any) -> bytes:
    """`things` are its parts by name."""
    try:
        return pickler.dumps(value)
    except Exception as error:
        raise InputError(
            f"{_culprit(things) or 'Your code'} can't be sent to the workers ({describe(error)}). "
            "Open files, locks and connections inside the function or method that uses them."
        ) from error


def _culprit(things: Mapping[str, Any], depth: int = 3) -> str:
    """The variable or attribute that can't be pickled, such as `trainer's file`."""
    for name, thing in things.items():
        try:
            Pickler().dumps(thing)
        except Exception:
            inner: dict[str, Any] = dict(thing if isinstance(thing, dict) else getattr(thing, "__dict__", {}))
            with suppress(TypeError):
                used = inspect.getclosurevars(thing)
                inner |= {**used.nonlocals, **used.globals}
            return "'s ".join(filter(None, [str(name), depth and _culprit(inner, depth - 1)]))  # type: ignore[list-item]
    return ""
