"""The whole network: scales and a readout for each session, around one core."""

from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np
import torch
from torch import nn

from raytrain_neuro.data.batch import Batch
from raytrain_neuro.data.images.estimates import behaviour_inputs
from raytrain_neuro.data.session import Session
from raytrain_neuro.tasks.vision.config import ModelConfig
from raytrain_neuro.tasks.vision.core import Core
from raytrain_neuro.tasks.vision.readout import GaussianReadout
from raytrain_neuro.tasks.vision.scales import Prediction, Scales

SHIFTER_WIDTH = 5


def _shifter() -> nn.Module:
    """From the eye's position to a shift of all of a session's readout positions. It starts at no shift."""
    last = nn.Linear(SHIFTER_WIDTH, 2)
    nn.init.zeros_(last.weight)
    nn.init.zeros_(last.bias)
    hidden = [nn.Linear(2, SHIFTER_WIDTH), nn.Tanh(), nn.Linear(SHIFTER_WIDTH, SHIFTER_WIDTH), nn.Tanh()]
    return nn.Sequential(*hidden, last, nn.Tanh())


class SessionHead(nn.Module):
    """Everything that belongs to one session. `log_shape` is trained only by the gamma loss."""

    def __init__(self, config: ModelConfig, channels: int, session: Session) -> None:
        super().__init__()
        units = len(session.unit_ids)
        self.scales = Scales(session)
        self.readout = GaussianReadout(config, channels, units)
        self.shifter = _shifter() if "eye_position" in session.columns else None
        self.log_shape = nn.Parameter(torch.zeros(units))

    def start(self, estimates: Mapping[str, np.ndarray]) -> None:
        """Begin as the model of each unit's mean response."""
        self.scales.adopt(estimates)
        self.readout.start_at(self.scales.mean_rates())
        self.log_shape.copy_(self.scales.moment_shapes().log())


class VisionModel(nn.Module):
    def __init__(self, config: ModelConfig, sessions: Sequence[Session]) -> None:
        super().__init__()
        info = sessions[0].info
        channels = max(session.info["image_shape"][0] for session in sessions)
        self.core = Core(config, channels, behaviour_inputs(sessions[0]), video=info["video"])
        self.heads = nn.ModuleList(SessionHead(config, self.core.channels, session) for session in sessions)

    def head(self, index: int) -> SessionHead:
        return cast(SessionHead, self.heads[index])

    def forward(
        self,
        images: torch.Tensor,
        session: int,
        behaviour: torch.Tensor | None = None,
        noise: torch.Tensor | None = None,
        behaviour_map: torch.Tensor | None = None,
        eye_position: torch.Tensor | None = None,
    ) -> Prediction:
        """The responses of the session with that index to (samples, [frames,] channels, height, width) raw pixels."""
        head = self.head(session)
        features = self.core(
            head.scales.images(images), None if behaviour is None else head.scales.behaviour(behaviour, behaviour_map)
        )
        shift = None
        if head.shifter and eye_position is not None:
            shift = head.shifter(head.scales.standardised("eye_position", eye_position))
        return Prediction(head.readout(features, noise, shift), head.scales.responses_std, head.log_shape.exp())

    def respond(self, batch: Batch) -> Prediction:
        readout = self.head(batch.session.index).readout
        noise = batch.normal("readout", len(readout.bias), 2) if self.training and readout.samples else None
        more = {name: batch.tensors.get(name) for name in ("behaviour", "behaviour_map", "eye_position")}
        return self(batch["images"], batch.session.index, noise=noise, **more)
