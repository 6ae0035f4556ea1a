"""The decoder: an input layer for each session, then a body and heads that all share."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from raytrain_neuro.data.session import Session
from raytrain_neuro.data.spikes.targets import Label
from raytrain_neuro.decoding.resampling import resampling
from raytrain_neuro.decoding.targets import Estimates, targets_of
from raytrain_neuro.models.dropout import dropped
from raytrain_neuro.models.masked_batch import square_roots
from raytrain_neuro.tasks.decode.bodies import build_body
from raytrain_neuro.tasks.decode.config import DecodeConfig
from raytrain_neuro.tasks.decode.encoder import Encoder
from raytrain_neuro.tasks.decode.heads import Head, TargetScale


class SessionParts(nn.Module):
    """Everything that belongs to one session."""

    centre: torch.Tensor
    scale: torch.Tensor

    def __init__(self, session: Session, inputs: int, width: int, classes: Sequence[Sequence[Label]]) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(len(session.unit_ids)))
        self.register_buffer("scale", torch.ones(len(session.unit_ids)))
        self.linear = nn.Linear(inputs, width)
        self.targets = nn.ModuleList(map(TargetScale, targets_of(session).values(), classes))

    def start_from(self, statistics: Mapping[str, np.ndarray]) -> None:
        for suffix, module in [("", self), *((f" {place}", one) for place, one in enumerate(self.targets))]:
            for name in ("centre", "scale"):
                module.get_buffer(name).copy_(torch.from_numpy(statistics[name + suffix]))


class Decoder(nn.Module):
    """Takes (windows, bins, units) counts, (windows, bins) of 1 where they were recorded, and their session."""

    def __init__(self, config: DecodeConfig, sessions: Sequence[Session], classes: Sequence[Sequence[Label]]) -> None:
        super().__init__()
        self.config, targets = config.model, targets_of(sessions[0])
        self.names = list(targets)
        self.encoder = None if config.encoder.model is None else Encoder(config.encoder, sessions)
        self.body = build_body(config.model, whole_windows=any(target.per_trial for target in targets.values()))
        steps = max(-(-(session.window or 1) // self._stride(session)) for session in sessions)
        self.heads = nn.ModuleList(
            Head(target, len(labels), self.body.features, steps, config.model)
            for target, labels in zip(targets.values(), classes, strict=True)
        )
        inputs = [self.encoder.features if self.encoder else len(session.unit_ids) for session in sessions]
        self.sessions = nn.ModuleList(
            SessionParts(session, size, config.model.width, classes)
            for session, size in zip(sessions, inputs, strict=True)
        )

    def _stride(self, session: Session) -> int:
        return max(1, round(self.config.stride / session.bin_size))

    def parts(self, session: int) -> SessionParts:
        # By name: indexing a ModuleList takes longer the more sessions it has.
        parts = getattr(self.sessions, str(session))
        assert isinstance(parts, SessionParts)
        return parts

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
    ) -> list[tuple[Head, torch.Tensor, TargetScale]]:
        config, parts, size, stride = (
            self.config,
            self.parts(session.index),
            session.bin_size,
            self._stride(session),
        )
        down, up, gain = resampling(
            counts.shape[1], stride, config.smoothing / size, config.causal, counts.device, counts.dtype
        )
        recorded = recorded[..., None]
        weights = down @ recorded
        if self.encoder:
            shape = (len(counts) if self.training else 1, 1, counts.shape[2])
            hidden = np.random.random(shape) < config.unit_dropout * self.training
            steps = down @ (self.encoder(counts, session.index, hidden) * recorded)
        else:
            steps = (down @ square_roots(counts) - weights * parts.centre) * (gain * parts.scale)
            steps = dropped(steps, config.unit_dropout * self.training)
        steps = F.dropout(steps, config.bin_dropout, self.training)
        features = self.body(parts.linear(steps), max(1, round(config.context / (stride * size))))
        features = dropped(features, config.dropout * self.training)
        pairs = zip(self.heads, parts.targets, strict=True)
        return [(head, head(features, weights, up, scale), scale) for head, scale in pairs]  # type: ignore[misc]
