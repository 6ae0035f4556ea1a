"""The snn task: one spiking classifier for the images of all sessions."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch

from raytrain_neuro.data.batch import Batch, to_device
from raytrain_neuro.data.session import Session
from raytrain_neuro.data.source import Source
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.data.writer import SessionWriter
from raytrain_neuro.messages import InputError
from raytrain_neuro.metrics.sums import Mean
from raytrain_neuro.tasks.snn.baseline import Classifier, fit_baselines
from raytrain_neuro.tasks.snn.classifier import SpikingClassifier, count_loss, log_probabilities
from raytrain_neuro.tasks.snn.config import SnnConfig
from raytrain_neuro.tasks.snn.data import find_sources, in_class_order, write_session
from raytrain_neuro.tasks.snn.fitted import FittedSnn, check_shape, keyed_uniform
from raytrain_neuro.tasks.snn.methods import snn_methods
from raytrain_neuro.tasks.snn.stimulus import build_stimulus, shifted
from raytrain_neuro.training.config import Direction
from raytrain_neuro.training.outputs import Methods
from raytrain_neuro.training.task import Data, Loss, Metrics, Phase, Task

STARTING_IMAGES = 256


class SnnTask(Task[SnnConfig]):
    Config = SnnConfig
    averaging = None
    objectives: ClassVar[Mapping[str, Direction]] = {"accuracy": "max", "nll": "min"}

    def __init__(self, config: SnnConfig, sessions: Sequence[Session]) -> None:
        super().__init__(config, sessions)
        self.compiled = ["network.forward" if config.model.network else "network.step"]
        self.shape = sessions[0].info["shape"]
        for session in sessions:
            if session.info["shape"] != self.shape:
                raise InputError(
                    f"Session {sessions[0].id} has images of shape {tuple(self.shape)}, and {session.id} of "
                    f"{tuple(session.info['shape'])}. They share one network, so give them one size."
                )
        self.classes = in_class_order(label for session in sessions for label in session.info["classes"])
        if len(self.classes) < 2:
            raise InputError(f"Every image has the label {self.classes[0]!r}. A classifier needs at least two classes.")
        self._places = {label: place for place, label in enumerate(self.classes)}

    @classmethod
    def sources(cls, data: Data, config: SnnConfig) -> list[Source]:
        return find_sources(data, config.data)

    @classmethod
    def read(cls, source: Source, config: SnnConfig, writer: SessionWriter) -> None:
        write_session(source, config.data, writer)

    @classmethod
    def statistics(cls, data: SessionData, config: SnnConfig) -> dict[str, np.ndarray]:
        return {"largest": np.array([max(np.abs(rows["image"].astype(float)).max() for rows in data.chunks("train"))])}

    @classmethod
    def check_search(cls, searched: Mapping[str, Sequence[Any]], config: SnnConfig) -> None:
        if custom := config.stimulus.custom:
            try:
                usable = callable(build_stimulus(config.stimulus))
            except TypeError as error:
                raise InputError(f"stimulus.custom: {custom.use} can't be built from its options ({error}).") from error
            if not usable:
                raise InputError(f"stimulus.custom: {custom.use} needs a method __call__(self, showing).")

    def build_model(self) -> SpikingClassifier:
        return SpikingClassifier(self.config, self.shape, len(self.classes))

    def initialise(self, model: SpikingClassifier, data: Sequence[SessionData]) -> None:
        trained = [one for one in data if one.session.rows["train"]]
        limit = max(1, STARTING_IMAGES // len(trained))
        images = np.concatenate([one.read("train", limit=limit)["image"].astype(np.float64) for one in trained])
        largest = max(float(one.statistics()["largest"][0]) for one in trained)
        model.start(torch.from_numpy(images), largest, keyed_uniform(len(images), "start"))

    def phases(self, model: SpikingClassifier) -> list[Phase]:
        train = self.config.train
        optimiser = torch.optim.AdamW(model.parameters(), lr=train.base_lr, weight_decay=train.weight_decay, fused=True)
        return [Phase(optimiser, partial(self._loss, model))]

    def _class_places(self, labels: np.ndarray) -> np.ndarray:
        if unknown := sorted(set(labels.tolist()) - self._places.keys()):
            raise InputError(f"The model has no class {unknown[0]!r}. It knows: {', '.join(self.classes[:40])}.")
        return np.array([self._places[label] for label in labels.tolist()], np.int64)

    def _loss(self, model: SpikingClassifier, batch: Batch) -> Loss:
        images, classes = (
            batch["image"].to(batch.dtype),
            to_device(self._class_places(batch.texts["label"]), batch.device),
        )
        if self.config.stimulus.shift and len(self.shape) > 1:
            images = shifted(images, batch.uniform("shift", 2), self.config.stimulus.shift)
        counts = model(images, batch.uniform)
        parts = {"accuracy": (counts.argmax(1) == classes).sum(), "output_spikes": counts.sum()}
        return Loss(
            count_loss(counts, classes).sum(), len(batch), {name: (sum_, len(batch)) for name, sum_ in parts.items()}
        )

    def metrics(self, session: Session) -> Metrics:
        return {"accuracy": Mean(), "nll": Mean()}

    def examine(self, model: SpikingClassifier | Classifier, batch: Batch, metrics: Any) -> None:
        classes = to_device(self._class_places(batch.texts["label"]), batch.device)
        if isinstance(model, Classifier):
            logs = model.log_probabilities(batch["image"])
        else:
            logs = log_probabilities(self._counts(model, batch).double())
        nll = -logs.gather(1, classes[:, None])[:, 0]
        # A diverged network mustn't get the accuracy of a guess.
        metrics["accuracy"].update((logs.argmax(1) == classes) + 0 * nll)
        metrics["nll"].update(nll)

    def summarise(self, metrics: Mapping[str, Any]) -> dict[str, float]:
        """Means over the images of all the sessions."""
        return {
            name: float(
                sum(one[name].total for one in metrics.values()) / sum(one[name].count for one in metrics.values())
            )
            for name in self.objectives
        }

    def notes(self) -> list[str]:
        if self.config.stimulus.shift and len(self.shape) == 1:
            return [f"Rows of {self.shape[0]} values aren't square images, so stimulus.shift isn't applied."]
        return []

    def baselines(self, data: SessionData) -> dict[str, Any]:
        return fit_baselines(data, len(self.classes), self._class_places)

    def _counts(self, model: SpikingClassifier, batch: Batch) -> torch.Tensor:
        check_shape(batch["image"].shape[1:], self.shape, f"Session {batch.session.id}")
        return model(batch["image"], batch.uniform)

    def predict(self, model: SpikingClassifier, batch: Batch) -> dict[str, torch.Tensor]:
        counts = self._counts(model, batch)
        return {"class": counts.argmax(1), "probabilities": log_probabilities(counts).exp(), "spike_counts": counts}

    def session_modules(self, model: SpikingClassifier, session: Session) -> list[torch.nn.Module]:
        return []

    def methods(self) -> Methods:
        return snn_methods(self.config, self.shape, len(self.classes))

    def fitted(self, model: SpikingClassifier) -> FittedSnn:
        return FittedSnn(model, self.classes, self.shape)
