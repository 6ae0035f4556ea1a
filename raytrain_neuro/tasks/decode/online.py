"""A causal decoder that keeps its state from one bin to the next."""

import copy
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from raytrain_neuro.data.session import Session
from raytrain_neuro.decoding.estimates import Estimates, output_name, targets_of
from raytrain_neuro.inference.matching import kept_units
from raytrain_neuro.messages import InputError
from raytrain_neuro.models.statistics import gaussian
from raytrain_neuro.tasks.decode.model import DecoderModel, smoothing_of


class _OnlineNetwork(nn.Module):
    """Its state is in buffers: the `bins` seen, their latest `roots`, the body's `memory`, and the `latest` outputs."""

    kernel: torch.Tensor
    bins: torch.Tensor
    roots: torch.Tensor
    memory: torch.Tensor
    latest: torch.Tensor

    def __init__(self, model: DecoderModel, session: Session) -> None:
        super().__init__()
        self.parts, self.body, self.heads = model.parts(session.index), model.body, model.heads
        self._stride, self._context = model.stride(session), model.context(session)
        sigma, self._gain = smoothing_of(self._stride, model.config.smoothing / session.bin_size, causal=True)
        length, like = min(session.window or 1, math.ceil(8 * sigma) + 1), self.parts.centre
        self.register_buffer("kernel", gaussian(torch.tensor([length - 1.0]), length, sigma, causal=True)[0].to(like))
        self.register_buffer("bins", torch.zeros((), dtype=torch.long, device=like.device))
        self.register_buffer("roots", like.new_zeros(length, len(like)))
        self.register_buffer("memory", like.new_zeros(self.body.memory_shape(self._context)))
        self.register_buffer("latest", like.new_zeros(1, sum(one.width for one in targets_of(session).values())))

    def reset(self) -> None:
        for state in (self.bins, self.roots, self.memory, self.latest):
            state.zero_()

    def forward(self, counts: torch.Tensor) -> torch.Tensor:
        """(bins, units) to (bins, outputs). The network takes a step once in a stride, and its outputs then stand."""
        parts, stride, length, exporting = self.parts, self._stride, len(self.kernel), torch.compiler.is_exporting()
        roots, outputs = torch.cat([self.roots[1:], counts.sqrt()]), self.latest
        # An exported program can't branch on its state, so it takes each step, and keeps only those that are due.
        first = 0 if exporting else -int(self.bins) % stride
        places = torch.arange(len(counts), device=counts.device)
        if first < len(counts):
            seen = self.kernel.flip(0).cumsum(0)[(self.bins + places[first::stride]).clamp(max=length - 1), None]
            smoothed = roots.unfold(0, length, 1)[first::stride] @ self.kernel / seen
            steps = parts.linear((smoothed - parts.centre) * (self._gain * parts.scale))
            features, memory = self.body.continued(steps, self.memory, self._context)
            each: Any = zip(self.heads, parts.targets, strict=True)
            made = torch.cat([head.of_steps(features, scale) for head, scale in each], 1)
            if exporting:
                due = self.bins % stride == 0
                made, memory = made.where(due, self.latest), memory.where(due, self.memory)
            outputs = torch.cat([outputs, made])
            self.memory.copy_(memory)
            self.latest.copy_(made[-1:])
        self.roots.copy_(roots[-length:])
        self.bins.add_(len(counts))
        return outputs[(places - first + stride) // stride]


class OnlineDecoder(nn.Module):
    """Call it with one bin's (units,) counts, in the file's order, for `decoded/TARGET` or `probabilities/TARGET`."""

    kept: torch.Tensor

    def __init__(self, models: Sequence[DecoderModel], weights: Sequence[int], session: Session) -> None:
        super().__init__()
        self.networks = nn.ModuleList(_OnlineNetwork(model, session) for model in models)
        self._shares, self._targets = [weight / sum(weights) for weight in weights], targets_of(session)
        like, self._units = models[0].parts(session.index).centre, len(session.spikes.file_unit_ids)
        self.register_buffer("kept", torch.from_numpy(kept_units(session)).to(like.device))
        self._placement = like.device, like.dtype
        self.eval()

    def reset(self) -> None:
        """Forget the bins so far, as after a pause in the recording."""
        for network in self.networks:
            network.reset()  # type: ignore[operator]

    @torch.no_grad()
    def estimates(self, counts: torch.Tensor) -> Estimates:
        """For the next (bins, units) counts, of the units that the model has."""
        first, *others = (share * network(counts) for share, network in zip(self._shares, self.networks, strict=True))
        widths = [target.width for target in self._targets.values()]
        return dict(zip(self._targets, sum(others, first).split(widths, 1), strict=True))

    def forward(self, counts: torch.Tensor | np.ndarray) -> dict[str, torch.Tensor]:
        counts = torch.as_tensor(counts).to(*self._placement)
        # One NaN would spoil the state for good.
        if not torch.compiler.is_exporting() and (
            counts.shape != (self._units,) or not 0 <= counts.min() <= counts.max() < math.inf
        ):
            raise InputError(f"Give one bin's counts, of shape ({self._units},), with none negative or NaN.")
        outputs = {}
        for name, estimate in self.estimates(counts[self.kept][None]).items():
            target, values = self._targets[name], estimate[0]
            if target.kind == "angle":
                turns = torch.atan2(values[1::2], values[::2]) / (2 * math.pi)
                values = (turns * target.period - target.lowest) % target.period + target.lowest
            outputs[output_name(name, target)] = values if target.classes else values.reshape(target.shape)
        return outputs

    def export(self, path: str | Path) -> None:
        """Save it in its present state. `torch.export.load(path).module()` is called alike, on a tensor of floats."""
        frozen = copy.deepcopy(self).requires_grad_(False)  # Or its state would hold on to every bin's graph.
        torch.export.save(torch.export.export(frozen, (torch.zeros(self._units).to(*self._placement),)), path)
