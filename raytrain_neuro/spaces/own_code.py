"""Finds the references to a lab's own code among a space's values."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from raytrain_neuro.spaces.keys import dotted
from raytrain_neuro.spaces.space import Space
from raytrain_neuro.tasks.registry import BUILT_IN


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
