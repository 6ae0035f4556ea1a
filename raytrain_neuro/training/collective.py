"""What the ranks of one trial tell each other. Every rank makes the same calls in the same order."""

from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

T = TypeVar("T")


class Collective:
    """A single worker, for which every exchange is free."""

    rank = 0
    ranks = 1

    def add(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sum over the ranks, in place."""
        return tensor

    def gather(self, value: T) -> list[T]:
        return [value]

    def any(self, *flags: bool) -> tuple[bool, ...]:
        return flags


class ProcessGroup(Collective):
    """The ranks of torch's default process group."""

    def __init__(self, timeout: timedelta | None = None) -> None:
        """`timeout` is for the ranks to meet."""
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        # Counts and flags travel between hosts, so that exchanging them never waits for a GPU.
        self._hosts = None if dist.get_backend() == "gloo" else dist.new_group(backend="gloo", timeout=timeout)
        self.any(False)
        # From here on a rank may wait as long as another works. Heartbeats tell that from a frozen one.
        for group in filter(None, (dist.group.WORLD, self._hosts)):
            group.set_timeout(timedelta(days=7))

    def add(self, tensor: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(tensor, group=self._hosts if tensor.device.type == "cpu" else None)
        return tensor

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.ranks
        dist.all_gather_object(values, value, group=self._hosts)
        return values

    def any(self, *flags: bool) -> tuple[bool, ...]:
        return tuple(self.add(torch.tensor(flags, dtype=torch.int32)).bool().tolist())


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
