"""What the loop does to a network as a whole: copying, freezing and averaging."""

from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import nn

from raytrain_neuro.training.collective import Collective

Weights = dict[str, torch.Tensor]


def copy_weights(model: nn.Module) -> Weights:
    weights = model.state_dict()
    copies = {name: tensor.detach().to("cpu", copy=True, non_blocking=True) for name, tensor in weights.items()}
    for device in {tensor.device for tensor in weights.values() if tensor.is_cuda}:
        torch.cuda.synchronize(device)  # Once, and not for each tensor.
    return copies


def has_nan(weights: Mapping[str, torch.Tensor]) -> bool:
    return any(bool(tensor.isnan().any()) for tensor in weights.values())


def running_norms(model: nn.Module) -> list[nn.Module]:
    """The normalisation layers that keep running statistics."""
    return [module for module in model.modules() if getattr(module, "track_running_stats", False)]


def average_running_statistics(model: nn.Module, collective: Collective) -> None:
    """Give every rank the same statistics, weighted by passes, since a rank may never have used a layer."""
    if collective.ranks == 1:
        return
    for norm in running_norms(model):
        passes = norm.get_buffer("num_batches_tracked").double().reshape(1) + 1e-9
        mean, variance = norm.get_buffer("running_mean"), norm.get_buffer("running_var")
        summed = collective.add(torch.cat([mean * passes, variance * passes, passes]))
        for buffer, average in zip((mean, variance), (summed[:-1] / summed[-1]).chunk(2), strict=True):
            buffer.copy_(average)


def compile_methods(model: nn.Module, patterns: Sequence[str], backend: bool | str) -> None:
    """torch keeps what it compiles with a method's code, so a worker's later trials reuse it. Exams stay eager."""
    methods = [
        (module, name)
        for where, _, name in (pattern.rpartition(".") for pattern in patterns)
        for path, module in model.named_modules()
        if path.count(".") == where.count(".") and fnmatchcase(path, where)
    ]
    for module, name in methods:
        eager = getattr(module, name)
        compiled = torch.compile(eager, backend=backend if isinstance(backend, str) else "inductor", dynamic=True)
        setattr(module, name, partial(_compiled_in_training, compiled, eager))


def _compiled_in_training(compiled: Callable[..., Any], eager: Callable[..., Any], *inputs: Any, **named: Any) -> Any:
    return (compiled if torch.is_grad_enabled() else eager)(*inputs, **named)
