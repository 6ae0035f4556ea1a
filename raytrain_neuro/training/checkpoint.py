"""Nested training state as a safetensors file, which holds no pickled code."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch

from raytrain_neuro import atomic


class DamagedCheckpointError(OSError):
    """A checkpoint that is missing, cut short or not ours."""


def save(path: Path, state: Any) -> None:
    tensors: dict[str, torch.Tensor] = {}
    structure = json.dumps(_flatten(state, "", tensors))
    atomic.write_bytes(path, safetensors.torch.save(tensors, {"structure": structure}))


def load(path: Path) -> Any:
    try:
        with safetensors.safe_open(path, "pt") as file:
            return _rebuild(json.loads(file.metadata()["structure"]), file)
    except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise DamagedCheckpointError(f"{path} can't be read: {error}") from error


def _flatten(value: Any, name: str, tensors: dict[str, torch.Tensor]) -> Any:
    """JSON in which each container says what it is, and each tensor is a name in `tensors`."""
    if isinstance(value, torch.Tensor | np.ndarray):
        name = name if name not in tensors else f"{name}#{len(tensors)}"
        # A copy, because safetensors refuses tensors that share memory, as tied weights do.
        tensors[name] = torch.as_tensor(value).detach().to("cpu", copy=True).contiguous()
        return {"tensor" if isinstance(value, torch.Tensor) else "array": name}
    prefix = f"{name}/" if name else ""
    if isinstance(value, Mapping):
        return {"dict": [[key, _flatten(item, f"{prefix}{key}", tensors)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        items = [_flatten(item, f"{prefix}{index}", tensors) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    return value.item() if isinstance(value, np.generic) else value


def _rebuild(value: Any, file: Any) -> Any:
    match value:
        case {"tensor": name}:
            return file.get_tensor(name).clone()
        case {"array": name}:
            return file.get_tensor(name).numpy().copy()
        case {"dict": pairs}:
            return {key: _rebuild(item, file) for key, item in pairs}
        case {"tuple": items}:
            return tuple(_rebuild(item, file) for item in items)
        case list():
            return [_rebuild(item, file) for item in value]
    return value
