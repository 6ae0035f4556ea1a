"""Settings given on the command line. Reading them needs no task, and so no torch."""

from collections.abc import Mapping
from typing import Any

from raytrain_neuro.errors import InputError
from raytrain_neuro.spaces import keys
from raytrain_neuro.spaces.yaml_text import parse_yaml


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


def section_from(model: type[keys.ModelT], name: str, overrides: Mapping[str, Any]) -> keys.ModelT:
    """One section of the settings. Keys of other sections are passed over."""
    known = keys.annotations(model, f"{name}.")
    ours = {
        key: value
        for key, value in overrides.items()
        if key.partition(".")[0] not in ("exam", "masking", "model", "train", "search")
    }
    values = {
        key: keys.fixed_value(key, value, keys.base_types(known[key]))
        for key, value in keys.flatten(ours, known).items()
    }
    return keys.validated(model, {key.removeprefix(f"{name}."): value for key, value in values.items()}, name)
