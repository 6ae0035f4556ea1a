"""The snn task, one spiking classifier for the images of all sessions, and its trained model for use on arrays."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch

from raytrain_neuro.data.batch import Batch, class_places
from raytrain_neuro.data.images import (
    LabelledInfo,
    as_pictures,
    find_labelled_sources,
    in_class_order,
    write_labelled_session,
)
from raytrain_neuro.data.session import Session
from raytrain_neuro.data.session_writer import SessionWriter
from raytrain_neuro.data.source import Source
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.inference.predictor import Predictor
from raytrain_neuro.messages import InputError, count
from raytrain_neuro.metrics.sums import Mean
from raytrain_neuro.tasks.snn.baselines import SHIFTS, WIDTH, PixelClassifier, snn_baselines
from raytrain_neuro.tasks.snn.config import SnnConfig
from raytrain_neuro.tasks.snn.network import SpikingClassifier, count_loss, log_probabilities
from raytrain_neuro.tasks.snn.stimulus import build_stimulus, keyed_uniform, shifted
from raytrain_neuro.training.config import Direction
from raytrain_neuro.training.outputs import Methods, Rows
from raytrain_neuro.training.task import Data, Loss, Metrics, Phase, Task

STARTING_IMAGES = 256
CODINGS = {"constant": "as steady currents", "poisson": "as each pixel's chance of a spike"}


class SnnTask(Task[SnnConfig]):
    Config = SnnConfig
    averaging = None
    objectives: ClassVar[Mapping[str, Direction]] = {"accuracy": "max", "nll": "min"}

    def __init__(self, config: SnnConfig, sessions: Sequence[Session]) -> None:
        super().__init__(config, sessions)
        self.compiled = ["network.forward" if config.model.network else "network.step"]
        self.shape = LabelledInfo(sessions[0].info).shape
        for session in sessions:
            if (shape := LabelledInfo(session.info).shape) != self.shape:
                raise InputError(
                    f"Session {sessions[0].id} has images of shape {tuple(self.shape)}, and {session.id} of "
                    f"{tuple(shape)}. They share one network, so give them one size."
                )
        self.classes = in_class_order(label for session in sessions for label in LabelledInfo(session.info).classes)
        if len(self.classes) < 2:
            raise InputError(f"Every image has the label {self.classes[0]!r}. A classifier needs at least two classes.")

    @classmethod
    def sources(cls, data: Data, config: SnnConfig) -> list[Source]:
        return find_labelled_sources(data, config.data)

    @classmethod
    def read(cls, source: Source, config: SnnConfig, writer: SessionWriter) -> None:
        write_labelled_session(source, config.data, writer)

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

    def _loss(self, model: SpikingClassifier, batch: Batch) -> Loss:
        images = batch["image"].to(batch.dtype)
        classes = batch.labels("label", self.classes)
        if self.config.stimulus.shift and len(self.shape) > 1:
            images = shifted(images, batch.uniform("shift", 2), self.config.stimulus.shift)
        counts = model(images, batch.uniform)
        hits = (counts.argmax(1) == classes).sum()
        parts = {"accuracy": (hits, len(batch)), "output_spikes": (counts.sum(), len(batch))}
        return Loss(count_loss(counts, classes).sum(), len(batch), parts)

    def metrics(self, session: Session) -> Metrics:
        return {"accuracy": Mean(), "nll": Mean()}

    def examine(self, model: SpikingClassifier | PixelClassifier, batch: Batch, metrics: Any) -> None:
        classes = batch.labels("label", self.classes)
        if isinstance(model, PixelClassifier):
            logs = model.log_probabilities(batch["image"])
        else:
            logs = log_probabilities(self._counts(model, batch).double())
        nll = -logs.gather(1, classes[:, None])[:, 0]
        # A diverged network mustn't get the accuracy of a guess.
        metrics["accuracy"].update((logs.argmax(1) == classes) + 0 * nll)
        metrics["nll"].update(nll)

    def summarise(self, metrics: Mapping[str, Any]) -> dict[str, float]:
        """Means over the images of all the sessions."""
        images = sum(one["accuracy"].count for one in metrics.values())
        return {name: float(sum(one[name].total for one in metrics.values()) / images) for name in self.objectives}

    def notes(self) -> list[str]:
        if self.config.stimulus.shift and len(self.shape) == 1:
            return [f"Rows of {self.shape[0]} values aren't square images, so stimulus.shift isn't applied."]
        return []

    def baselines(self, data: SessionData) -> dict[str, Any]:
        return snn_baselines(data, len(self.classes), partial(class_places, self.classes))

    def _counts(self, model: SpikingClassifier, batch: Batch) -> torch.Tensor:
        _check_shape(batch["image"].shape[1:], self.shape, f"Session {batch.session.id}")
        return model(batch["image"], batch.uniform)

    def predict(self, model: SpikingClassifier, batch: Batch) -> dict[str, torch.Tensor]:
        counts = self._counts(model, batch)
        return {"class": counts.argmax(1), "probabilities": log_probabilities(counts).exp(), "spike_counts": counts}

    def session_modules(self, model: SpikingClassifier, session: Session) -> list[torch.nn.Module]:
        return []

    def methods(self) -> Methods:
        model, stimulus, images = self.config.model, self.config.stimulus, len(self.shape) > 1
        hidden = f"{count(model.layers, 'hidden layer')} of {model.width}" if model.layers else "no hidden layer"
        network = (
            f"our own network ({model.network.use})"
            if model.network
            else f"a network of leaky integrate-and-fire neurons with {hidden}, whose potentials kept "
            f"{model.decay:.0%} of their value at each step"
        )
        coding = f"by our own stimulus ({stimulus.custom.use})" if stimulus.custom else CODINGS[stimulus.coding]
        shown = "" if stimulus.custom else f"{(stimulus.end or stimulus.steps) - stimulus.start} of "
        shape, shift = " by ".join(map(str, self.shape)), stimulus.shift * images
        sentences = [
            "Any split that the files didn't give was drawn at random, evenly over the classes.",
            f"We classified inputs of {shape} values into {len(self.classes)} classes with {network}.",
            f"Each input was presented {coding}, for {shown}{count(stimulus.steps, 'step')}.",
            f"Training images were shifted by up to {count(shift, 'pixel')}." if shift else "",
            "The class probabilities were the output neurons' shares of the spikes, and AdamW minimised their negative "
            f"log-likelihood{'' if model.network else ' through an arctangent surrogate gradient'}.",
        ]
        shifts = f", and its images were shifted by up to {max(SHIFTS)} pixels if that did better in validation"
        baselines = {
            "linear": "The linear baseline was a logistic regression, with its L2 penalty chosen on validation data.",
            "non-spiking": f"The non-spiking network had one hidden layer of {WIDTH} rectified units{shifts * images}.",
        }
        return Methods(" ".join(filter(None, sentences)), baselines=baselines)

    def fitted(self, model: SpikingClassifier) -> "FittedSnn":
        return FittedSnn(self, model.eval())


def _check_shape(given: Sequence[int], trained: Sequence[int], name: str) -> None:
    if list(given) != list(trained):
        raise InputError(f"{name}: each image has shape {tuple(given)}, and the model takes {tuple(trained)}.")


class FittedSnn(Predictor):
    """What `run.best_model()` returns.

    Images are (samples, ...) in the units of the training data, as pictures or as rows of pixels. Every session shares
    the network, so `session` only chooses the random draws of a noisy stimulus.
    """

    task: SnnTask

    @property
    def classes(self) -> list[str]:
        """The label of each output, as text."""
        return list(self.task.classes)

    def predict(self, images: Any, *, session: str | None = None) -> np.ndarray:
        """(samples, classes) probabilities."""
        return self._outputs(images, session)["probabilities"]

    def spike_counts(self, images: Any) -> np.ndarray:
        """(samples, classes) output spikes over the whole simulation."""
        return self._outputs(images, None)["spike_counts"]

    def _outputs(self, given: Any, session: str | None) -> Rows:
        images, shape = np.asarray(given), self.task.shape
        if images.ndim < 2 or not len(images) or images.dtype.kind not in "biuf" or not np.isfinite(images).all():
            raise InputError(f"images: give finite numbers of shape (samples, {', '.join(map(str, shape))}).")
        images = images.reshape(-1, *shape) if images.shape[1:] == (math.prod(shape),) else as_pictures(images)
        _check_shape(images.shape[1:], shape, "images")
        native = images.astype(images.dtype.newbyteorder("="), copy=False)  # torch takes no other byte order.
        return self.apply(session if session in self.sessions else self.sessions[0], image=native)
