"""Copies of weights, and nested training state as a safetensors file, which holds no pickled code."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import nn

from raytrain_neuro.data.storage import Storage

Weights = dict[str, torch.Tensor]


def copy_weights(model: nn.Module) -> Weights:
    weights = model.state_dict()
    copies = {name: tensor.detach().to("cpu", copy=True, non_blocking=True) for name, tensor in weights.items()}
    for device in {tensor.device for tensor in weights.values() if tensor.is_cuda}:
        torch.cuda.synchronize(device)  # Once, and not for each tensor.
    return copies


def has_nan(weights: Mapping[str, torch.Tensor]) -> bool:
    return any(bool(tensor.isnan().any()) for tensor in weights.values())


class DamagedCheckpointError(OSError):
    """A checkpoint that is missing, cut short or not ours."""


def dumps(state: Any) -> bytes:
    tensors: dict[str, torch.Tensor] = {}
    structure = json.dumps(_flatten(state, "", tensors))
    return safetensors.torch.save(tensors, {"structure": structure})


def loads(content: bytes, name: object = "The checkpoint") -> Any:
    try:
        tensors = safetensors.torch.load(content)
        # safetensors gives the metadata only of a local file. The header is JSON, after its length.
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        return _rebuild(json.loads(header["__metadata__"]["structure"]), tensors)
    except (ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise DamagedCheckpointError(f"{name} can't be read: {error}") from error


def load(file: Path | Storage) -> Any:
    try:
        return loads(file.read_bytes(), file)
    except FileNotFoundError as error:
        raise DamagedCheckpointError(f"{file} is missing") from error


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


def _rebuild(value: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    match value:
        case {"tensor": name}:
            return tensors[name].clone()
        case {"array": name}:
            return tensors[name].numpy().copy()
        case {"dict": pairs}:
            return {key: _rebuild(item, tensors) for key, item in pairs}
        case {"tuple": items}:
            return tuple(_rebuild(item, tensors) for item in items)
        case list():
            return [_rebuild(item, tensors) for item in value]
    return value
