"""The decoder: an input layer for each session before the shared layers, and the statistics that it starts from."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from raytrain_neuro.data.batch import to_device
from raytrain_neuro.data.session import Session
from raytrain_neuro.data.spikes import Label
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.decoding.estimates import Estimates, targets_of
from raytrain_neuro.decoding.linear import f_ratios, spike_examples
from raytrain_neuro.messages import InputError
from raytrain_neuro.models.masked_batch import Mask, MaskedBatch, square_roots
from raytrain_neuro.models.mtm import MtmModel, MtmModelConfig, dropped
from raytrain_neuro.models.statistics import gaussian, input_statistics
from raytrain_neuro.tasks.decode.config import DecodeConfig, EncoderConfig
from raytrain_neuro.tasks.decode.layers import TargetHead, TargetScale, build_body

# Gradual unfreezing frees the last layer at the first of these shares of the steps, and everything at the second.
UNFREEZING = (0.2, 0.6)
MOST_EXAMPLES, TRIAL_PARTS = 2000, 4


def smoothing_of(stride: int, sigma: float, *, causal: bool) -> tuple[float, float]:
    """The width, so that no bin falls between two steps, and the gain that restores white noise's variance."""
    sigma = math.sqrt(sigma**2 + (stride > 1) * stride**2 / (3 if causal else 12))
    return sigma, math.sqrt(max(1, sigma * math.sqrt(math.pi) * (1 if causal else 2)))


@lru_cache(maxsize=64)
def _resampling(
    bins: int, stride: int, sigma: float, causal: bool, device: torch.device, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor, float]:
    """(steps, bins) smoothing, (bins, steps) interpolation, and the smoothing's gain."""
    steps, times = torch.arange(-(-bins // stride)), torch.arange(bins)[:, None]
    centres = (steps * stride + (0 if causal else (stride - 1) / 2)).double()
    sigma, gain = smoothing_of(stride, sigma, causal=causal)
    down = gaussian(centres, bins, sigma, causal=causal)
    up = (times // stride == steps).double() if causal else (1 - (times - centres).abs() / stride).clamp_min(0)
    down, up = (to_device(one.to(dtype).numpy(), device) for one in (down, up / up.sum(1, keepdim=True)))
    return down, up, gain


class MtmEncoder(nn.Module):
    """An MtM network as the decoder's first stage."""

    def __init__(self, config: EncoderConfig, sessions: Sequence[Session]) -> None:
        super().__init__()
        self._window = config.window
        sessions = [session.model_copy(update={"window": config.window}) for session in sessions]
        self.network = MtmModel(MtmModelConfig(**config.model or {}), sessions)
        self.features = self.network.config.width

    def forward(self, counts: torch.Tensor, session: int, hidden: np.ndarray) -> torch.Tensor:
        """(windows, bins, features) latents, an MtM window at a time. `hidden` is (windows or 1, 1, units)."""
        windows, bins, units = counts.shape
        length = min(bins, self._window)
        chunks = F.pad(counts, (0, 0, 0, -bins % length)).reshape(-1, length, units)
        mask = Mask("neuron", hidden.repeat(len(chunks) // windows, 0) if len(hidden) > 1 else hidden)
        return self.network.latents(MaskedBatch(session, chunks, mask)).reshape(windows, -1, self.features)[:, :bins]

    def stages(self) -> list[tuple[float, list[nn.Parameter]]]:
        """The parameters that train, from the last layer back, each with the progress at which they are unfrozen."""
        groups = [list(layer.parameters()) for layer in self.network.layers[::-1]]
        groups.append([one for name, one in self.network.named_parameters() if not name.startswith("layers.")])
        shares = np.linspace(*UNFREEZING, len(groups)).tolist()
        return [
            (share, [one for one in group if one.requires_grad]) for share, group in zip(shares, groups, strict=True)
        ]


class SessionLayers(nn.Module):
    """Everything that belongs to one session."""

    centre: torch.Tensor
    scale: torch.Tensor

    def __init__(self, session: Session, inputs: int, width: int, classes: Sequence[Sequence[Label]]) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(len(session.unit_ids)))
        self.register_buffer("scale", torch.ones(len(session.unit_ids)))
        self.linear = nn.Linear(inputs, width)
        self.targets = nn.ModuleList(map(TargetScale, targets_of(session).values(), classes))


class DecoderModel(nn.Module):
    """Takes (windows, bins, units) counts, (windows, bins) of 1 where they were recorded, and their session."""

    def __init__(self, config: DecodeConfig, sessions: Sequence[Session], classes: Sequence[Sequence[Label]]) -> None:
        super().__init__()
        self.config, targets = config.model, targets_of(sessions[0])
        self.names = list(targets)
        self.encoder = None if config.encoder.model is None else MtmEncoder(config.encoder, sessions)
        self.body = build_body(config.model, whole_windows=any(target.per_trial for target in targets.values()))
        steps = max(-(-(session.window or 1) // self.stride(session)) for session in sessions)
        self.heads = nn.ModuleList(
            TargetHead(target, len(labels), self.body.features, steps, config.model)
            for target, labels in zip(targets.values(), classes, strict=True)
        )
        inputs = [self.encoder.features if self.encoder else len(session.unit_ids) for session in sessions]
        self.sessions = nn.ModuleList(
            SessionLayers(session, size, config.model.width, classes)
            for session, size in zip(sessions, inputs, strict=True)
        )

    def stride(self, session: Session) -> int:
        """In bins."""
        return max(1, round(self.config.stride / session.bin_size))

    def context(self, session: Session) -> int:
        """In steps."""
        return max(1, round(self.config.context / (self.stride(session) * session.bin_size)))

    def parts(self, session: int) -> SessionLayers:
        return cast(SessionLayers, self.sessions[session])

    def start_from(self, statistics: Mapping[int, Mapping[str, np.ndarray]]) -> None:
        """From `decoder_statistics`, by the session's index."""
        for index, own in statistics.items():
            parts = self.parts(index)
            for suffix, module in [("", parts), *((f" {place}", one) for place, one in enumerate(parts.targets))]:
                for name in ("centre", "scale"):
                    module.get_buffer(name).copy_(torch.from_numpy(own[name + suffix]))
            if self.encoder:
                inputs = {name.removeprefix("encoder "): one for name, one in own.items() if "encoder " in name}
                self.encoder.network.parts(index).start_from(inputs, self.encoder.network.config)
        for place, head in enumerate(self.heads):
            cast(TargetHead, head).start_from(np.concatenate([own[f"examples {place}"] for own in statistics.values()]))

    def forward(self, counts: torch.Tensor, recorded: torch.Tensor, session: Session) -> Estimates:
        outputs = zip(self.names, self._outputs(counts, recorded, session), strict=True)
        return {name: head.estimate(raw, scale) for name, (head, raw, scale) in outputs}

    def losses(self, counts: torch.Tensor, recorded: torch.Tensor, session: Session, truths: Estimates) -> Estimates:
        """For each target, each bin's or trial's loss."""
        outputs = zip(self.names, self._outputs(counts, recorded, session), strict=True)
        with torch.autocast(counts.device.type, enabled=False):
            return {name: head.losses(raw, truths[name], scale) for name, (head, raw, scale) in outputs}

    def _outputs(
        self, counts: torch.Tensor, recorded: torch.Tensor, session: Session
    ) -> list[tuple[TargetHead, torch.Tensor, TargetScale]]:
        config, parts, stride = self.config, self.parts(session.index), self.stride(session)
        sigma = config.smoothing / session.bin_size
        down, up, gain = _resampling(counts.shape[1], stride, sigma, config.causal, counts.device, counts.dtype)
        recorded = recorded[..., None]
        weights = down @ recorded
        if self.encoder:
            shape = (len(counts) if self.training else 1, 1, counts.shape[2])
            hidden = np.random.random(shape) < config.unit_dropout * self.training
            steps = down @ (self.encoder(counts, session.index, hidden) * recorded)
        else:
            roots = down @ square_roots(counts)
            if config.gain_noise and self.training:  # Rates drift, so the decoder mustn't lean on their level.
                roots = roots * (torch.randn_like(roots[:, :1]) * (config.gain_noise / 2)).exp()
            steps = (roots - weights * parts.centre) * (gain * parts.scale)
            if config.offset_noise and self.training:
                steps = torch.add(steps, torch.randn_like(steps[:, :1]), alpha=config.offset_noise)
            steps = dropped(steps, config.unit_dropout * self.training)
        steps = F.dropout(steps, config.bin_dropout, self.training)
        features = self.body(parts.linear(steps), self.context(session))
        features = dropped(features, config.dropout * self.training)
        pairs = zip(self.heads, parts.targets, strict=True)
        return [(head, head(features, weights, up, scale), scale) for head, scale in pairs]  # type: ignore[misc]


def _relevance(roots: torch.Tensor, truths: torch.Tensor) -> torch.Tensor:
    """Each unit's F-ratio for a trial's value, as a mean over parts of the trial, and relative to all units'."""
    known = truths.isfinite().all(1)
    parts = torch.stack([part.mean(1) for part in roots[known].tensor_split(min(TRIAL_PARTS, roots.shape[1]), 1)], 1)
    ratios = f_ratios(parts, truths := truths[known]).mean(0)
    # Only the share of the units' differences that sampling doesn't explain is believed.
    rank = torch.linalg.matrix_rank(truths - truths.mean(0), rtol=1e-4).clamp_min(1)
    statistics = 1.1 * ratios * (len(truths) - rank) / rank
    sampling = (4 * statistics.mean().clamp_min(1) - 2) / (rank * parts.shape[1])
    believed = (1 - sampling / statistics.var(correction=0)).clamp_min(0)
    return (1 + believed * (ratios / ratios.mean() - 1)).nan_to_num(1, 1)


def decoder_statistics(data: SessionData) -> dict[str, np.ndarray]:
    """From a session's training split: the scales of its counts and of its targets, and what an encoder starts from."""
    for_encoder = {f"encoder {name}": one for name, one in input_statistics(data).items()}
    targets, sample = targets_of(data.session), spike_examples(data, "train")
    spikes = next(iter(sample.values()))
    found = dict(zip(("centre", "scale"), spikes.moments(), strict=True))
    found["scale"].clamp_(max=1e3)
    for place, (name, target) in enumerate(targets.items()):
        values = sample[name].truths.flatten(0, -2).double()
        if not values.isfinite().any():
            raise InputError(
                f"Session {data.session.id} has no {name} in its training split. Leave it out of --data, or change "
                "data.split_seed."
            )
        mean = values.nanmean(0).nan_to_num()
        spread = (values - mean).square().nanmean(0).nan_to_num().sqrt()
        centre, scale = torch.zeros_like(mean), torch.ones_like(mean)
        if target.kind == "continuous":
            centre, scale = mean, torch.where(spread > 0, spread, 1)
        elif target.kind == "class":  # Each class weighs the same, as in balanced accuracy.
            scale = torch.where(mean > 0, 1 / (mean * (mean > 0).sum()), 0)
        complete = (values[values.isfinite().all(1)] - centre) / scale
        examples = complete[:: len(complete) // MOST_EXAMPLES + 1] if target.kind != "class" else complete[:0, :0]
        found |= {f"centre {place}": centre, f"scale {place}": scale, f"examples {place}": examples}
    if all(target.per_trial for target in targets.values()):
        # With more units than trials, a decoder does better if it leans on those that show the value by themselves.
        roots = (spikes.activity - found["centre"]) * found["scale"] * spikes.recorded[..., None]
        found["scale"] *= torch.stack([_relevance(roots, one.truths) for one in sample.values()]).mean(0).sqrt()
    return {name: values.float().numpy() for name, values in found.items()} | for_encoder
