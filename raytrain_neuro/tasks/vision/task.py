"""The vision task, and its trained model for use on arrays."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from raytrain_neuro.data.batch import Batch
from raytrain_neuro.data.images import (
    ImageInfo,
    find_image_sources,
    resize,
    scaled_size,
    stimulus_layout,
    write_image_session,
)
from raytrain_neuro.data.session import Session, Split
from raytrain_neuro.data.session_writer import SessionWriter
from raytrain_neuro.data.source import Source
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.inference.predictor import Predictor
from raytrain_neuro.messages import InputError, count
from raytrain_neuro.metrics.per_unit import Correlation, UnitMean
from raytrain_neuro.metrics.poisson import HiddenBitsPerSpike
from raytrain_neuro.tasks.vision.baselines import LAGS, MeanResponse, vision_baselines
from raytrain_neuro.tasks.vision.config import ModelConfig, VisionConfig
from raytrain_neuro.tasks.vision.core import output_size
from raytrain_neuro.tasks.vision.model import (
    BEHAVIOUR_COLUMNS,
    MIN_RATE,
    Responses,
    VisionModel,
    behaviour_inputs,
    training_moments,
)
from raytrain_neuro.training.config import Direction
from raytrain_neuro.training.outputs import Methods, OutputLayout
from raytrain_neuro.training.task import Data, Loss, Metrics, Phase, Task

if TYPE_CHECKING:
    import pandas as pd

LIKELIHOODS = ("poisson", "gamma", "exponential")
READOUTS = {"sample": "read the core at one learned position", "average": "averaged the core over a learned Gaussian"}
RIDGE_INPUTS = {
    "pixels": "the model's own pixels",
    "edges": "local colour and brightness contrast",
    "Gabor energy": "local colour and the rectified outputs of fixed Gabor filters",
}
CORRELATION = "The correlation is Pearson's r between a unit's predicted and recorded responses, averaged over units."


class VisionTask(Task[VisionConfig]):
    """Predicts each unit's response to an image, or to each frame of a video."""

    Config = VisionConfig
    averaging = None
    compiled = ("core.forward",)
    objectives: ClassVar[Mapping[str, Direction]] = {
        "correlation": "max",
        **{f"{name}_loss": "min" for name in LIKELIHOODS},
    }

    def __init__(self, config: VisionConfig, sessions: Sequence[Session]) -> None:
        super().__init__(config, sessions)
        self._shapes = [ImageInfo(session.info).image_shape for session in sessions]
        self._video = ImageInfo(sessions[0].info).video
        # A window's first frames have no past to see.
        self._skipped = config.data.skip_frames if self._video else 0
        most_colours = max(sessions, key=lambda session: ImageInfo(session.info).image_shape[0])
        for session in sessions:
            _check_one_core(most_colours, session, config.model)

    @classmethod
    def sources(cls, data: Data, config: VisionConfig) -> list[Source]:
        return find_image_sources(data, config.data)

    @classmethod
    def read(cls, source: Source, config: VisionConfig, writer: SessionWriter) -> None:
        write_image_session(source, config.data, writer)

    @classmethod
    def statistics(cls, data: SessionData, config: VisionConfig) -> dict[str, np.ndarray]:
        return training_moments(data)

    def build_model(self) -> VisionModel:
        return VisionModel(self.config.model, self.sessions)

    def initialise(self, model: VisionModel, data: Sequence[SessionData]) -> None:
        for one in data:
            model.heads[one.session.index].start(one.statistics())

    def phases(self, model: VisionModel) -> list[Phase]:
        train = self.config.train
        kernels = [parameter for parameter in model.core.parameters() if parameter.ndim > 1]
        weights = [head.readout.weight for head in model.heads]
        decayed = {*kernels, *weights}
        groups: list[dict[str, Any]] = [
            {"params": kernels},
            {"params": weights, "lr": train.base_lr * train.readout_lr_scale},
            {"params": [parameter for parameter in model.parameters() if parameter not in decayed], "weight_decay": 0},
        ]
        optimiser = torch.optim.AdamW(groups, lr=train.base_lr, weight_decay=train.weight_decay, fused=True)
        return [Phase(optimiser, partial(self._loss, model), partial(self._penalties, model))]

    def _loss(self, model: VisionModel, batch: Batch) -> Loss:
        predicted, recorded = self._scored(model, _jittered(batch, self.config.train.shift))
        total = predicted.losses(self.config.loss.likelihood, recorded).sum()
        if self.config.loss.scaling == "mean":
            return Loss(total, recorded.numel())
        # The step's counts add up to 1, so the loop's division leaves the sum as it is.
        return Loss(total * math.sqrt(batch.session.rows["train"] / batch.whole_rows), len(batch) / batch.step_rows)

    def _penalties(self, model: VisionModel, sessions: Sequence[Session]) -> dict[str, torch.Tensor]:
        loss = self.config.loss
        times = len(sessions) if loss.smoothness_per_session else 1
        sizes = torch.cat([model.heads[session.index].readout.weight.abs().sum(1) for session in sessions])
        return {
            "smoothness": loss.smoothness * times * model.core.roughness(),
            "readout_l1": loss.readout_l1 * (sizes.mean() if loss.scaling == "mean" else sizes.sum()),
        }

    def _scored(self, model: VisionModel | MeanResponse, batch: Batch) -> tuple[Responses, torch.Tensor]:
        predicted = model.respond(batch)
        return predicted._replace(rates=predicted.rates[:, self._skipped :]), batch["responses"][:, self._skipped :]

    def predict(self, model: VisionModel, batch: Batch) -> dict[str, torch.Tensor]:
        predicted = model.respond(batch)
        return {"responses": predicted.rates * predicted.std}

    def metrics(self, session: Session) -> Metrics:
        units = len(session.unit_ids)
        metrics = {"correlation": Correlation(units), **{f"{name}_loss": UnitMean(units) for name in LIKELIHOODS}}
        return metrics | ({"bps": HiddenBitsPerSpike(units)} if ImageInfo(session.info).counts else {})

    def examine(self, model: VisionModel | MeanResponse, batch: Batch, metrics: Any) -> None:
        predicted, recorded = self._scored(model, batch)
        observed = ~recorded.isnan()
        metrics["correlation"].update(predicted.rates, recorded)
        for name in LIKELIHOODS:
            metrics[f"{name}_loss"].update(predicted.losses(name, recorded), observed)
        if "bps" in metrics:
            log_counts = ((predicted.rates + MIN_RATE) * predicted.std).log()
            metrics["bps"].update(*(one.flatten(0, -2) for one in (log_counts, recorded.nan_to_num(0), observed)))

    def summarise(self, metrics: Mapping[str, Any]) -> dict[str, float]:
        """Means over the units of all the sessions together. BPS is a mean over the sessions that have counts."""
        sessions, scores = metrics.values(), {}
        observed = torch.cat([one["correlation"].entries > 0 for one in sessions])
        for name in self.objectives:
            values = torch.cat([one[name].per_unit() for one in sessions])[observed]
            scores[name] = float(values.sum() / max(1, len(values)))
        if bits := [one["bps"].compute() for one in sessions if "bps" in one and one["bps"].spikes.any()]:
            scores["bps"] = float(torch.stack(bits).mean())
        return scores

    def baselines(self, data: SessionData) -> dict[str, Any]:
        return vision_baselines(data, self._skipped)

    def output_layout(self, session: Session) -> OutputLayout:
        layout = super().output_layout(session)
        return replace(layout, inputs={name: name == "responses" for name in layout.inputs}, warm_up=self._skipped)

    def fitted(self, model: VisionModel) -> "FittedVision":
        return FittedVision(self, model.eval())

    def session_modules(self, model: VisionModel, session: Session) -> list[nn.Module]:
        return [model.heads[session.index]]

    def notes(self) -> list[str]:
        notes = []
        if len({channels for channels, _, _ in self._shapes}) > 1:
            notes.append("Some sessions have grey images, which the core sees as equal colour channels.")
        if len({(height, width) for _, height, width in self._shapes}) > 1:
            notes.append("The sessions' images differ in size, and the core treats a pixel of each alike.")
        return notes

    def methods(self) -> Methods:
        model, shift, video = self.config.model, self.config.train.shift, self._video
        sizes = sorted({f"{height} by {width}" for _, height, width in self._shapes})
        gabor = f", which saw the pooled outputs of {count(model.gabor_filters, 'fixed Gabor filter')}"
        skipped = f"We neither trained on nor scored the first {count(self._skipped, 'frame')} of a window."
        columns = {name for session in self.sessions for name in session.columns}
        sentences = [
            "Any split that the files didn't give was drawn at random, with the repeats of a stimulus kept together.",
            f"We predicted responses to {'video' if video else 'images'} of {' or '.join(sizes)} pixels with a shared "
            f"convolutional core of {count(model.layers, 'layer')} and {count(model.width, 'channel')}"
            f"{gabor if model.gabor_filters else ''}.",
            f"Each unit's readout {READOUTS[model.readout]}.",
            "Behaviour was a further input." if "behaviour" in columns else "",
            "A small network shifted the readouts with the eye's position." if "eye_position" in columns else "",
            f"AdamW minimised a {'Poisson' if self.config.loss.likelihood == 'poisson' else 'gamma'} loss.",
            f"Training images were shifted by up to {shift:.1%} of their height." if shift else "",
            skipped if self._skipped else "",
        ]
        ridges = {
            f"ridge on {name}": f"The ridge on {name} saw {inputs}{f' in the latest {LAGS} frames' * video}, with its "
            "resolution and penalty chosen on validation data."
            for name, inputs in RIDGE_INPUTS.items()
        }
        return Methods(" ".join(filter(None, sentences)), scores={"correlation": CORRELATION}, baselines=ridges)


def _check_one_core(first: Session, session: Session, config: ModelConfig) -> None:
    pair, core, info = f"Sessions {first.id} and {session.id}", ImageInfo(first.info), ImageInfo(session.info)
    channels, height, width = info.image_shape
    if info.video != core.video:
        raise InputError(f"{pair} mix still images with video. Train them apart, or for experanto set data.stimuli.")
    if channels not in (1, core.image_shape[0]):
        raise InputError(f"{pair} have images of {core.image_shape[0]} and {channels} channels. Save them alike.")
    if behaviour_inputs(first) != behaviour_inputs(session):
        raise InputError(
            f"{pair} have {behaviour_inputs(first)} and {behaviour_inputs(session)} behaviour channels. "
            "Give them the same ones (NaN where unknown), or set data.behaviour=false."
        )
    rows, columns = output_size(config, height, width)
    if min(rows, columns) < 1 or rows * columns < 2:
        raise InputError(
            f"Session {session.id}: images of {height} x {width} pixels leave the core no output. Set "
            "model.pad_input=true, lower model.input_kernel, or raise data.image_height or model.gabor_grid."
        )


def _jittered(batch: Batch, share: float) -> Batch:
    """With its images and behaviour maps moved by up to `share` of their height, as by small eye movements."""
    height, width = batch["images"].shape[-2:]
    if not (reach := round(share * height)):
        return batch
    top, left = batch.shared_random("shift").integers(0, 2 * reach, 2, endpoint=True).tolist()

    def moved(maps: torch.Tensor) -> torch.Tensor:
        padded = functional.pad(maps.flatten(0, -3).to(batch.dtype), (reach,) * 4, mode="replicate")
        return padded[:, top : top + height, left : left + width].reshape(maps.shape)

    names = [name for name, column in batch.session.columns.items() if len(column.shape) > 1]
    return replace(batch, tensors=batch.tensors | {name: moved(batch[name]) for name in names})


class FittedVision(Predictor):
    """What `run.best_model()` returns."""

    def predict(
        self,
        images: Any,
        *,
        session: str | None = None,
        behaviour: Any = None,
        behaviour_map: Any = None,
        eye_position: Any = None,
    ) -> np.ndarray:
        """(trials, [frames,] units) expected responses, in the recording's own units.

        The arrays are laid out as in an .npz session, with pixels in the range of the session's own.
        Behaviour that is NaN, or not given, counts as its mean.
        """
        known = self.session(session)
        columns = {"images": _as_trained_images(np.asarray(images), known)}
        for name, given in zip(BEHAVIOUR_COLUMNS, (behaviour, behaviour_map, eye_position), strict=True):
            if name in known.columns:
                columns[name] = _as_trained_behaviour(
                    name, given, columns["images"].shape[:-3], known.columns[name].shape
                )
            elif given is not None:
                raise InputError(f"{name}: the model was trained without any. Leave it out.")
        return self.apply(known.id, **columns)["responses"]

    def unit_scores(self, data: Sequence[SessionData], split: Split = "val") -> "pd.DataFrame":
        """A row a unit, with its position and each measure on a split of `data`, which is `run.store()`."""
        import pandas as pd

        exam, tables = self.exam(data, split), []
        if not exam.data:
            raise InputError(f"No session has a {split} split.")
        for name in exam.data:
            session = self.session(name)
            metrics: dict[str, Any] = {
                key: one.to(self.placement[0]) for key, one in self.task.metrics(session).items()
            }
            with torch.no_grad():
                for batch in exam.batches(name, exam.samples(name)):
                    self.task.examine(self.module, replace(batch, session=session), metrics)
                x, y = self.module.heads[session.index].readout.position().T.cpu().numpy()
            scores = {measure: metrics[measure].per_unit().cpu().numpy() for measure in self.task.objectives}
            tables.append(pd.DataFrame({"session": name, "unit": session.unit_ids, "x": x, "y": y, **scores}))
        return pd.concat(tables, ignore_index=True)


def _as_trained_images(images: np.ndarray, session: Session) -> np.ndarray:
    video, (channels, height, width) = ImageInfo(session.info).video, ImageInfo(session.info).image_shape
    if images.ndim - video in (3, 4) and images.size:
        pixels = stimulus_layout(images, video=video)
        if pixels.shape[-3] in (1, channels) and scaled_size(pixels.shape[-2:], height) == (height, width):
            return resize(pixels, (height, width))
    raise InputError(
        f"images has shape {images.shape}, and session {session.id} needs (trials, {channels}, "
        f"{'frames, ' if video else ''}{height}, {width}), or larger images of the same proportions."
    )


def _as_trained_behaviour(name: str, given: Any, leading: tuple[int, ...], shape: tuple[int, ...]) -> np.ndarray:
    values = np.full(leading + shape, np.nan, np.float32) if given is None else np.array(given, np.float32)
    if values.shape == leading:
        values = values[..., None]
    elif len(shape) == 2 and values.shape[:-2] == leading:
        values = resize(values, shape)
    if values.shape != leading + shape:
        raise InputError(f"{name} has shape {np.shape(given)}, and these images need {leading + shape}.")
    return values
