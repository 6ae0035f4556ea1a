"""Settings as dotted keys, such as `train.base_lr`."""

import types
import typing
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from raytrain_neuro.config.yaml_text import parse_yaml
from raytrain_neuro.messages import InputError, suggest

ModelT = TypeVar("ModelT", bound=BaseModel)


def annotations(model: type[BaseModel], prefix: str = "") -> dict[str, Any]:
    """The type of every setting, by dotted key."""
    found: dict[str, Any] = {}
    for name, field in model.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            found |= annotations(field.annotation, f"{prefix}{name}.")
        else:
            found[prefix + name] = field.annotation
    return found


def base_types(annotation: Any) -> set[Any]:
    """The plain types that an annotation allows, such as {int, NoneType} or {list}."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        return base_types(arguments[0])
    if origin in (typing.Union, types.UnionType):
        return set().union(*map(base_types, arguments))
    return {origin or annotation}


def flatten(document: Mapping[Any, Any], known: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested or dotted settings as dotted keys, each of them known."""
    flat: dict[str, Any] = {}
    for name, value in document.items():
        written = f"{prefix}{name}"
        key = written if written in known else written.strip().lower()
        is_section = any(other.startswith(f"{key}.") for other in known)
        if key in known:
            entries = {key: value}
        elif is_section and (value is None or isinstance(value, Mapping)):
            entries = flatten(value or {}, known, f"{key}.")
        elif is_section:
            raise InputError(f"{key} is a section, so it takes keys, not {value!r}.")
        else:
            sections = {other.rpartition(".")[0] for other in known} - {""}
            raise InputError(f"there is no key {written}. {suggest(key, [*known, *sections])}")
        if twice := flat.keys() & entries.keys():
            raise InputError(f"{min(twice)} is given twice.")
        flat |= entries
    return flat


def fixed_value(key: str, value: Any, types: set[Any]) -> Any:
    """A value as its key's `types` take it: a lone item stands for a list of one."""
    numeric = bool(types & {int, float})
    if isinstance(value, list | tuple) and numeric and not types & {list, tuple}:
        raise InputError(f"{key}: a list is ambiguous. Write {{choices: {list(value)}}} or {{low: ..., high: ...}}.")
    if isinstance(value, bool) and numeric and bool not in types:
        raise InputError(f"{key}: must be a number, but it is {str(value).lower()}.")
    if list in types and not isinstance(value, list | tuple | None) and not types & {str, int, float}:
        return [value]
    return value


def dotted(model: BaseModel) -> dict[str, Any]:
    """Every setting's JSON value, by dotted key."""
    return flatten(model.model_dump(mode="json"), annotations(type(model)))


def validated(model: type[ModelT], values: Mapping[str, Any], prefix: str = "") -> ModelT:
    """Build a model from dotted keys, or say which key is wrong and why."""
    nested: dict[str, Any] = {}
    for key, value in values.items():
        *sections, name = key.split(".")
        target = nested
        for section in sections:
            target = target.setdefault(section, {})
        target[name] = value
    try:
        return model.model_validate(_over_defaults(model, nested))
    except ValidationError as error:
        raise InputError(_explain(error, model, prefix)) from None


def _over_defaults(model: type[BaseModel], values: dict[str, Any]) -> dict[str, Any]:
    """Keep what a task set in a section's default, such as `TrainConfig(epochs=5)`, when one other key is given."""
    for name, field in model.model_fields.items():
        if isinstance(field.default, BaseModel) and isinstance(values.get(name), dict):
            values[name] = field.default.model_dump(exclude_unset=True) | _over_defaults(
                type(field.default), values[name]
            )
    return values


def _explain(error: ValidationError, model: type[BaseModel], prefix: str = "") -> str:
    problem = error.errors()[0]
    place = [str(part) for part in problem["loc"] if str(part).isidentifier()]
    key = ".".join([prefix, *place]).strip(".")
    if problem["type"] == "extra_forbidden":
        return f"there is no key {key}. {suggest(place[-1], model.model_fields)}"
    cause = problem["msg"].removeprefix("Value error, ").replace("Input should", "must")
    given = problem["input"]
    if isinstance(given, Mapping):
        return f"{key or 'settings'}: {cause}."
    hint = " Write decimals with a point." if isinstance(given, str) and "," in given and "number" in cause else ""
    return f"{key}: {cause}, but it is {repr(given)[:80]}.{hint}"


def parse_assignments(assignments: list[str]) -> dict[str, Any]:
    """`--set KEY=VALUE` arguments, whose values are read as in a space file."""
    overrides = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key.strip():
            raise InputError(f"--set takes KEY=VALUE, such as train.epochs=10, not {assignment!r}.")
        try:
            value = parse_yaml(text, f"--set {key}")
        except InputError:
            if text.lstrip().startswith(("[", "{")):
                raise
            value = text  # Such as a pattern that starts with *.
        overrides[key.strip()] = value
    return overrides


def section_from(model: type[ModelT], name: str, overrides: Mapping[str, Any]) -> ModelT:
    """One section of the settings. Keys of other sections are passed over."""
    known = annotations(model, f"{name}.")
    ours = {
        key: value
        for key, value in overrides.items()
        if key.partition(".")[0] not in ("exam", "masking", "model", "train", "search")
    }
    values = {key: fixed_value(key, value, base_types(known[key])) for key, value in flatten(ours, known).items()}
    return validated(model, {key.removeprefix(f"{name}."): value for key, value in values.items()}, name)
