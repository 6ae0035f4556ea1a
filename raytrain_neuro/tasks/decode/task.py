"""Decodes signals and trial columns from the spikes of many sessions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from raytrain_neuro.data.batch import Batch, to_device
from raytrain_neuro.data.session import Session
from raytrain_neuro.data.session_writer import SessionWriter
from raytrain_neuro.data.source import Source
from raytrain_neuro.data.spikes import Target, find_sources, write_session
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.decoding.chance import Chance
from raytrain_neuro.decoding.estimates import (
    SCORE_KINDS,
    Estimates,
    decoded,
    decoding_scores,
    encoded,
    new_metric,
    output_name,
    targets_of,
)
from raytrain_neuro.figures.predictions import TaskFigure
from raytrain_neuro.inference.ensemble import members_of
from raytrain_neuro.inference.predictor import Predictor
from raytrain_neuro.inference.samples import Samples
from raytrain_neuro.messages import InputError
from raytrain_neuro.models.mtm import MtmModelConfig
from raytrain_neuro.tasks.decode.baselines import decoding_baselines
from raytrain_neuro.tasks.decode.config import DecodeConfig
from raytrain_neuro.tasks.decode.model import DecoderModel, decoder_statistics
from raytrain_neuro.tasks.decode.online import OnlineDecoder
from raytrain_neuro.tasks.decode.reporting import decoding_figures, decoding_methods
from raytrain_neuro.training.config import Direction
from raytrain_neuro.training.outputs import Methods, OutputLayout
from raytrain_neuro.training.task import Data, Loss, Metrics, Phase, SpikeTask, Task

BUILT_IN_TARGETS = ["velocity"]


def _check_alike(name: str, first: Target, first_session: str, other: Target, other_session: str) -> None:
    if (first.kind, first.per_trial, first.shape) != (other.kind, other.per_trial, other.shape):
        raise InputError(
            f"{name} is {first} in {first_session}, and {other} in {other_session}. "
            "Set data.target_kinds, or train on them separately."
        )
    ours, theirs = first.column_names, other.column_names
    if any(column in theirs and theirs.index(column) != place for place, column in enumerate(ours)):
        raise InputError(
            f"{name} has the columns {', '.join(ours)} in {first_session}, and {', '.join(theirs)} in "
            f"{other_session}. Give their order as its `columns` in data.variables."
        )


def _estimates(model: Callable[..., Estimates], batch: Batch) -> Estimates:
    """Of the network or a baseline. A short trial is padded, as it was in training."""
    if isinstance(model, Chance):
        return model(batch)
    counts = batch["counts"].to(batch.dtype)
    if isinstance(model, OnlineDecoder):
        return {name: one[None] for name, one in model.estimates(counts[0]).items()}
    recorded = batch["recorded"].to(batch.dtype) if "recorded" in batch.tensors else counts.new_ones(counts.shape[:2])
    if padding := (batch.session.window or 1) - counts.shape[1]:
        counts, recorded = F.pad(counts, (0, 0, 0, padding)), F.pad(recorded, (0, padding))
    return model(counts, recorded, batch.session)


class DecodeTask(SpikeTask[DecodeConfig]):
    Config = DecodeConfig
    data_version = 2
    objectives: ClassVar[Mapping[str, Direction]] = {
        "d2": "max",
        "r2": "max",
        "distance": "min",
        "circular_error": "min",
        "balanced_accuracy": "max",
    }
    score_names: ClassVar[Mapping[str, str]] = {"d2": "D², the share of deviance explained"}
    also_compared = ("distance", "circular_error", "balanced_accuracy")
    resizable = ("heads.*.linear.weight", "heads.*.linear.bias", "heads.*.time_weights", "encoder.network.positions")
    pretrained_module = "encoder.network"

    def __init__(self, config: DecodeConfig, sessions: Sequence[Session]) -> None:
        super().__init__(config, sessions)
        # torch doesn't compile an LSTM, which is one fused kernel already.
        self.compiled = [] if config.model.has_lstm else ["body.forward"]
        self._targets = {session.id: targets_of(session) for session in sessions}
        self.targets = self._targets[sessions[0].id]
        # A pretrained model's classes keep their places in the head.
        classes = dict(zip(self.targets, map(list, config.model.classes), strict=False))
        for session, targets in self._targets.items():
            for name, target in targets.items():
                _check_alike(name, self.targets[name], sessions[0].id, target, session)
                classes.setdefault(name, []).extend(target.classes)
        self._classes = [list(dict.fromkeys(classes[name])) for name in self.targets]

    @classmethod
    def sources(cls, data: Data, config: DecodeConfig) -> list[Source]:
        return find_sources(data, config.data.for_readers())

    @classmethod
    def read(cls, source: Source, config: DecodeConfig, writer: SessionWriter) -> None:
        changes: dict[str, Any] = {"bin_size": writer.trained.bin_size} if writer.trained else {}
        if source.options["format"] == "simulation" and not config.data.targets:
            changes["targets"] = BUILT_IN_TARGETS
        write_session(source, config.data.for_readers(**changes), writer)

    @classmethod
    def statistics(cls, data: SessionData, config: DecodeConfig) -> dict[str, np.ndarray]:
        return decoder_statistics(data)

    @classmethod
    def check_search(cls, searched: Mapping[str, Sequence[Any]], config: DecodeConfig) -> None:
        if "model.causal" in searched:
            raise InputError("model.causal can't be searched: seeing later bins always wins. Give it one value.")

    def cannot_score(self, name: str) -> str | None:
        kind = SCORE_KINDS.get(name.removeprefix("val/"))
        lacking = kind and all(target.kind != kind for target in self.targets.values())
        return f"no target is of the kind `{kind}`" if lacking else None

    def build_model(self) -> DecoderModel:
        return DecoderModel(self.config, self.sessions, self._classes)

    def initialise(self, model: DecoderModel, data: Sequence[SessionData]) -> None:
        model.start_from({one.session.index: statistics for one in data if (statistics := one.statistics())})

    def phases(self, model: DecoderModel) -> list[Phase]:
        train, tuning = self.config.train, self.config.encoder.tuning
        if model.encoder and tuning == "frozen":
            model.encoder.requires_grad_(False)
        pretrained = list(model.encoder.parameters()) if model.encoder else []
        inputs = [model.parts(session.index).linear.weight for session in self.sessions]
        others = {*pretrained, *inputs}
        shared = {name: one for name, one in model.named_parameters() if one not in others}
        decayed = {name for name, one in shared.items() if one.ndim > 1 and not name.endswith(("bias", "time_weights"))}
        groups: list[dict[str, Any]] = [
            {"params": pretrained, "lr": train.base_lr * self.config.encoder.lr_scale, "weight_decay": 0},
            {"params": inputs, "lr": train.base_lr * train.input_lr_scale},
            {"params": [one for name, one in shared.items() if name not in decayed], "weight_decay": 0},
            {"params": [one for name, one in shared.items() if name in decayed]},
        ]
        optimiser = torch.optim.AdamW(
            [group for group in groups if group["params"]], train.base_lr, weight_decay=train.weight_decay, fused=True
        )
        stages = model.encoder.stages() if model.encoder and tuning == "gradual" else []
        penalty = partial(self._penalty, model) if train.input_l2 else None
        return [Phase(optimiser, partial(self._loss, model, stages), penalty)]

    def _penalty(self, model: DecoderModel, sessions: Sequence[Session]) -> dict[str, torch.Tensor]:
        """A Gaussian prior on the input layers, so a session with few labels is held back more than one with many."""
        per_bin = not all(target.per_trial for target in self.targets.values())
        terms = []
        for session in sessions:
            labels = session.sample_count("train") * ((session.window or 1) if per_bin else 1)
            terms.append(model.parts(session.index).linear.weight.square().sum() / labels)
        return {"input_l2": self.config.train.input_l2 * torch.stack(terms).mean()}

    def _loss(self, model: DecoderModel, stages: Sequence[tuple[float, list[nn.Parameter]]], batch: Batch) -> Loss:
        """Each window weighs the same, so that a trial's value and a signal count alike."""
        for share, parameters in stages:
            for parameter in parameters:
                parameter.requires_grad_(batch.progress >= share)
        targets = self._targets[batch.session.id]
        counts, recorded = batch["counts"].to(batch.dtype), batch["recorded"].to(batch.dtype)
        truths = {name: encoded(target, batch[name].to(batch.dtype)) for name, target in targets.items()}
        if self.config.train.reverse_time and batch.shared_random("reverse").random() < 0.5:
            counts, recorded = counts.flip(1), recorded.flip(1)
            truths = {name: one if targets[name].per_trial else one.flip(1) for name, one in truths.items()}
        losses = model.losses(counts, recorded, batch.session, truths)
        return Loss(torch.stack([one.sum() / one[0].numel() for one in losses.values()]).mean(), len(batch))

    def metrics(self, session: Session) -> Metrics:
        return {name: new_metric(target) for name, target in self._targets[session.id].items()}

    def examine(self, model: Any, batch: Batch, metrics: Any) -> None:
        estimates, context = _estimates(model, batch), self._overlap(batch.session)
        for name, target in self._targets[batch.session.id].items():
            truths = encoded(target, batch[name].double())
            if context:  # The window before has scored these bins.
                scored = (batch.indices.offsets[:, None] > 0) & (np.arange(truths.shape[1]) < context)
                truths = truths.masked_fill(to_device(scored[..., None], batch.device), torch.nan)
            metrics[name].update(estimates[name], truths)

    def _warm_up(self, session: Session) -> int:
        """A causal model knows nothing at a window's start."""
        return (session.window or 1) // 2 if self.config.model.causal else 0

    def _overlap(self, session: Session) -> int:
        return 0 if any(target.per_trial for target in self.targets.values()) else self._warm_up(session)

    def summarise(self, metrics: Mapping[str, Any]) -> dict[str, float]:
        return decoding_scores([self._targets[session] for session in metrics], list(metrics.values()))

    def baselines(self, data: SessionData) -> dict[str, Any]:
        return decoding_baselines(data, causal=self.config.model.causal)

    def session_modules(self, model: DecoderModel, session: Session) -> list[nn.Module]:
        return [model.parts(session.index), *([model.encoder.network.parts(session.index)] if model.encoder else [])]

    @classmethod
    def pretrained_settings(cls, pretrained: Task) -> dict[str, Any]:
        if isinstance(pretrained, DecodeTask):
            encoder, targets = pretrained.config.encoder, pretrained.targets
            kept = {"encoder.model": encoder.model, "encoder.window": encoder.window, "data.targets": list(targets)}
            kinds = [target.kind for target in targets.values()]
            return kept | {"model.classes": pretrained._classes, "data.target_kinds": kinds}
        network = getattr(pretrained.config, "model", None)
        if not isinstance(network, MtmModelConfig) or network.network:
            return {}
        return {
            "encoder.model": network.model_dump(mode="json"),
            "encoder.window": max(session.window or 1 for session in pretrained.sessions),
            "data.bin_size": max(session.bin_size for session in pretrained.sessions),
        }

    def predict(self, model: Any, batch: Batch) -> dict[str, torch.Tensor]:
        """Every target's estimates for each bin."""
        targets, bins = self._targets[batch.session.id], batch["counts"].shape[1]
        outputs = {}
        for name, one in _estimates(model, batch).items():
            by_bin = one[:, None].expand(-1, bins, -1) if name in targets and targets[name].per_trial else one[:, :bins]
            outputs[output_name(name, targets[name]) if name in targets else name] = by_bin
        return outputs

    def online(self, model: Any, session: Session) -> OnlineDecoder | None:
        members, signals = members_of(model), not any(target.per_trial for target in self.targets.values())
        if self.config.model.causal and signals and all(type(one) is DecoderModel for one in members):
            return OnlineDecoder(members, getattr(model, "weights", [1]), session)
        return None

    def output_layout(self, session: Session) -> OutputLayout:
        targets, layout = self._targets[session.id], super().output_layout(session)
        outputs = {output_name(name, target): target for name, target in targets.items()}
        classes = {name: target.classes for name, target in targets.items() if target.classes}
        return replace(
            layout,
            numbered=[f"decoded/{name}" for name in targets],
            own_names={f"probabilities/{name}": list(map(str, labels)) for name, labels in classes.items()},
            about={**layout.about, **{f"classes/{name}": np.array(labels) for name, labels in classes.items()}},
            warm_up=self._warm_up(session),
            overlap=self._overlap(session),
            decodes_targets=True,
            by_trial=[name for name, target in outputs.items() if target.per_trial],
            by_bin=not all(target.per_trial for target in targets.values()),
            finish=partial(decoded, targets),
            units={**layout.units, **{f"decoded/{name}": target.unit for name, target in targets.items()}},
        )

    def figures(self, samples: Samples) -> dict[str, TaskFigure]:
        return decoding_figures(samples, self._targets[samples.session.id])

    def methods(self) -> Methods:
        return decoding_methods(self.config, self.targets)

    def fitted(self, model: nn.Module) -> "DecodePredictor":
        return DecodePredictor(self, model)


class DecodePredictor(Predictor):
    """What `run.best_model()` returns."""

    def predict(self, counts: Any, *, session: str) -> dict[str, np.ndarray]:
        """`decoded/TARGET` for each target, and `probabilities/TARGET` for a class, as the `predict` command gives.

        Args:
            counts: (bins, units) or (trials, bins, units), in the run's bin size, for every unit in the file's order.
                A model of a trial's value reads as many of each trial's first bins as it was trained on.
        """
        return self.apply(session, counts=counts)

    def online(self, session: str | None = None) -> OnlineDecoder:
        """A new decoder that takes one bin at a time, and keeps its state."""
        if not (decoder := self.task.online(self.module, self.session(session))):
            raise InputError("Only a decoder of signals that was trained with model.causal=true can run online.")
        return decoder
