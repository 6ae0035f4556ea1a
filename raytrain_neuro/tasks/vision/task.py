"""The vision task, as the loop sees it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

from raytrain_neuro.data.batch import Batch
from raytrain_neuro.data.images.discovery import find_sources
from raytrain_neuro.data.images.estimates import training_moments
from raytrain_neuro.data.images.rows import write_recording
from raytrain_neuro.data.images.sources import open_recording
from raytrain_neuro.data.session import Session
from raytrain_neuro.data.source import Source
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.data.writer import SessionWriter
from raytrain_neuro.tasks.vision import scores
from raytrain_neuro.tasks.vision.augmentation import shift_images
from raytrain_neuro.tasks.vision.baselines import fit_baselines
from raytrain_neuro.tasks.vision.checks import check_sessions
from raytrain_neuro.tasks.vision.config import VisionConfig
from raytrain_neuro.tasks.vision.fitted import FittedVision
from raytrain_neuro.tasks.vision.losses import entry_losses
from raytrain_neuro.tasks.vision.methods import vision_methods
from raytrain_neuro.tasks.vision.model import VisionModel
from raytrain_neuro.tasks.vision.scales import Prediction
from raytrain_neuro.training.config import Direction
from raytrain_neuro.training.outputs import Methods, OutputLayout
from raytrain_neuro.training.task import Data, Loss, Metrics, Phase, Task


class VisionTask(Task[VisionConfig]):
    """Predicts each unit's response to an image, or to each frame of a video."""

    Config = VisionConfig
    averaging = None
    compiled = ("core.forward",)
    objectives: ClassVar[Mapping[str, Direction]] = {
        "correlation": "max",
        "poisson_loss": "min",
        "gamma_loss": "min",
        "exponential_loss": "min",
    }

    def __init__(self, config: VisionConfig, sessions: Sequence[Session]) -> None:
        super().__init__(config, sessions)
        check_sessions(sessions, config.model)

    @classmethod
    def sources(cls, data: Data, config: VisionConfig) -> list[Source]:
        return find_sources(data, config.data)

    @classmethod
    def read(cls, source: Source, config: VisionConfig, writer: SessionWriter) -> None:
        with open_recording(source, config.data) as recording:
            write_recording(recording, source.id, config.data, writer)

    @classmethod
    def statistics(cls, data: SessionData, config: VisionConfig) -> dict[str, np.ndarray]:
        return training_moments(data)

    def build_model(self) -> VisionModel:
        return VisionModel(self.config.model, self.sessions)

    def initialise(self, model: VisionModel, data: Sequence[SessionData]) -> None:
        for one in data:
            model.head(one.session.index).start(one.statistics())

    def phases(self, model: VisionModel) -> list[Phase]:
        train = self.config.train
        kernels = [parameter for parameter in model.core.parameters() if parameter.ndim > 1]
        weights = [model.head(session.index).readout.weight for session in self.sessions]
        decayed = {*kernels, *weights}
        groups: list[dict[str, Any]] = [
            {"params": kernels},
            {"params": weights, "lr": train.base_lr * train.readout_lr_scale},
            {"params": [parameter for parameter in model.parameters() if parameter not in decayed], "weight_decay": 0},
        ]
        optimiser = torch.optim.AdamW(groups, lr=train.base_lr, weight_decay=train.weight_decay, fused=True)
        return [Phase(optimiser, partial(self._loss, model), partial(self._penalties, model))]

    def _loss(self, model: VisionModel, batch: Batch) -> Loss:
        prediction, responses = self._scored(model, shift_images(batch, self.config.train.shift))
        total = entry_losses(self.config.loss.likelihood, prediction, responses).sum()
        if self.config.loss.scaling == "mean":
            return Loss(total, responses.numel())
        # The step's counts add up to 1, so the loop's division leaves the sum as it is.
        return Loss(total * math.sqrt(batch.session.rows["train"] / batch.whole_rows), len(batch) / batch.step_rows)

    def _penalties(self, model: VisionModel, sessions: Sequence[Session]) -> dict[str, torch.Tensor]:
        loss = self.config.loss
        sizes = torch.cat([model.head(session.index).readout.weight.abs().sum(1) for session in sessions])
        return {
            "smoothness": loss.smoothness
            * (len(sessions) if loss.smoothness_per_session else 1)
            * model.core.roughness(),
            "readout_l1": loss.readout_l1 * (sizes.mean() if loss.scaling == "mean" else sizes.sum()),
        }

    def _scored(self, model: Any, batch: Batch) -> tuple[Prediction, torch.Tensor]:
        """The prediction and the responses, without a window's first frames, which have no past to see."""
        prediction = model.respond(batch)
        skip = self.config.data.skip_frames if batch.session.info["video"] else 0
        return prediction._replace(rates=prediction.rates[:, skip:]), batch["responses"][:, skip:]

    def metrics(self, session: Session) -> Metrics:
        return scores.new_metrics(session)

    def examine(self, model: Any, batch: Batch, metrics: Any) -> None:
        scores.update(metrics, *self._scored(model, batch))

    def summarise(self, metrics: Mapping[str, Any]) -> dict[str, float]:
        return scores.summarise(list(metrics.values()))

    def notes(self) -> list[str]:
        notes = []
        if len({session.info["image_shape"][0] for session in self.sessions}) > 1:
            notes.append("Some sessions have grey images, which the core sees as equal colour channels.")
        if len({tuple(session.info["image_shape"][1:]) for session in self.sessions}) > 1:
            notes.append("The sessions' images differ in size, and the core treats a pixel of each alike.")
        return notes

    def baselines(self, data: SessionData) -> dict[str, Any]:
        return fit_baselines(data, self.config.data.skip_frames)

    def session_modules(self, model: VisionModel, session: Session) -> list[nn.Module]:
        return [model.head(session.index)]

    def predict(self, model: VisionModel, batch: Batch) -> dict[str, torch.Tensor]:
        prediction = model.respond(batch)
        return {"responses": prediction.rates * prediction.std}

    def output_layout(self, session: Session) -> OutputLayout:
        layout = super().output_layout(session)
        return replace(
            layout, inputs={name: name == "responses" for name in layout.inputs}, warm_up=self.config.data.skip_frames
        )

    def methods(self) -> Methods:
        return vision_methods(self.config, self.sessions)

    def fitted(self, model: VisionModel) -> FittedVision:
        return FittedVision(self, model)
