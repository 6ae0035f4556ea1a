"""Multi-task masked spike modelling (Zhang et al. 2024)."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

from raytrain_neuro.data.batch import Batch
from raytrain_neuro.data.session import Session
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.figures.predictions import TaskFigure
from raytrain_neuro.inference.samples import Samples
from raytrain_neuro.metrics.poisson import BitsPerSpike
from raytrain_neuro.models.config import MODES
from raytrain_neuro.models.masked_batch import Mask, MaskedBatch, square_roots
from raytrain_neuro.models.mtm import MtmModel, OwnNetwork, is_autoregressive
from raytrain_neuro.models.statistics import input_statistics
from raytrain_neuro.tasks.mtm.baselines import TrueRates, session_baselines
from raytrain_neuro.tasks.mtm.config import MtmConfig
from raytrain_neuro.tasks.mtm.figures import mtm_figures
from raytrain_neuro.tasks.mtm.fitted import FittedMtm
from raytrain_neuro.tasks.mtm.loss import masked_loss, readout_penalty
from raytrain_neuro.tasks.mtm.masks import Masker, own_mask
from raytrain_neuro.tasks.mtm.methods import mtm_methods
from raytrain_neuro.tasks.mtm.optimiser import build_optimiser
from raytrain_neuro.tasks.mtm.outputs import model_outputs
from raytrain_neuro.tasks.mtm.scores import SessionScores, summarise_modes
from raytrain_neuro.training.config import Direction
from raytrain_neuro.training.outputs import Methods, OutputLayout
from raytrain_neuro.training.spike_task import SpikeTask
from raytrain_neuro.training.task import Loss, Phase

_SCORES: dict[str, Direction] = {"bps": "max", "d2": "max", "loss": "min"}


class MtmTask(SpikeTask[MtmConfig]):
    Config = MtmConfig
    averaging = "log_mean_exp"
    # Dropout stays outside, or each searched value would be compiled anew.
    compiled = ("network.forward", "layers.*.attend", "layers.*.feed_forward")
    resizable = ("positions",)
    masks_unobserved = True
    score_names: ClassVar[Mapping[str, str]] = {
        "bps": "bits per spike (BPS)",
        "bps_nlb": "Neural Latents' BPS",
        "silent_units": "units left out",
    }
    shown_with: ClassVar[Mapping[str, tuple[str, ...]]] = {"bps": ("bps_nlb", "silent_units")}
    objectives: ClassVar[Mapping[str, Direction]] = _SCORES | {
        f"{score}_{mode}": direction for score, direction in _SCORES.items() for mode in MODES
    }

    def __init__(self, config: MtmConfig, sessions: Sequence[Session]) -> None:
        super().__init__(config, sessions)
        self._maskers = [Masker(session, config.exam) for session in sessions]
        for masker in self._maskers:
            masker.shares(config.masking)
        self._exam_masks: dict[tuple[int, bool], list[Mask]] = {}

    @classmethod
    def statistics(cls, data: SessionData, config: MtmConfig) -> dict[str, np.ndarray]:
        statistics = input_statistics(data)
        data.session.spikes.mean_counts = statistics["mean"].tolist()
        data.session.spikes.training_bins = int(data.extent("train").lengths.sum())
        if "observed" in data.session.columns:
            data.session.spikes.observed_share = float(statistics["observed_share"].mean())
        return statistics

    def cannot_score(self, name: str) -> str | None:
        lacking = name.endswith("_region") and not any(masker.regions for masker in self._maskers)
        return "no session has two regions" if lacking else None

    def notes(self) -> list[str]:
        plain = [session.id for session in self.sessions if not self._maskers[session.index].regions]
        note = f"The region modes are left out for sessions with fewer than two regions: {', '.join(plain)}."
        return [note] if plain else []

    def build_model(self) -> nn.Module:
        if self.config.model.network:
            units = [len(session.regions) for session in self.sessions]
            return OwnNetwork(self.config.model.network.build(units, self.config.model))
        return MtmModel(self.config.model, self.sessions)

    def initialise(self, model: nn.Module, data: Sequence[SessionData]) -> None:
        if isinstance(model, MtmModel):
            for one in data:
                if statistics := one.statistics():
                    model.parts(one.session.index).start_from(statistics, self.config.model)

    def phases(self, model: nn.Module) -> list[Phase]:
        masking = self.config.masking
        own = masking.masker and masking.masker.build(masking)

        autoregressive = is_autoregressive(model)

        def loss(batch: Batch) -> Loss:
            masker = self._maskers[batch.session.index]
            mask = own_mask(own(batch), batch) if own else masker.draw(batch, masking, autoregressive=autoregressive)
            return masked_loss(model, batch, mask, equal_entries=masking.equal_entries)

        strength = self.config.train.readout_l2
        penalty = partial(readout_penalty, model, strength) if strength and isinstance(model, MtmModel) else None
        return [Phase(build_optimiser(model, self.config.train), loss, penalty)]

    def exam_masks(self, session: Session, *, complete: bool) -> list[Mask]:
        key = (session.index, complete)
        if key not in self._exam_masks:
            self._exam_masks[key] = self._maskers[session.index].exam(complete=complete)
        return self._exam_masks[key]

    def metrics(self, session: Session) -> dict[str, BitsPerSpike]:
        return {mode: BitsPerSpike(len(session.regions)) for mode in self._maskers[session.index].modes}

    def examine(self, model: Any, batch: Batch, metrics: Mapping[str, BitsPerSpike]) -> None:
        counts = batch["counts"].to(batch.dtype)
        roots, observed = square_roots(counts), batch.tensors.get("observed")
        # Another model may keep a tensor from here and train with it, which inference mode forbids.
        with torch.inference_mode() if isinstance(model, MtmModel) else nullcontext():
            for mask in self.exam_masks(batch.session, complete=batch.split == "test"):
                masked = MaskedBatch(batch.session.index, counts, mask, roots)
                true = isinstance(model, TrueRates)
                log_rates = masked.wanted(batch["true_rates"].log()) if true else model(masked)
                scored = None if observed is None else masked.wanted(observed)
                metrics[mask.mode].update(log_rates, masked.wanted(counts), masked.units, scored)

    def summarise(self, metrics: Mapping[str, Any]) -> dict[str, float]:
        return summarise_modes([self._scores[session].of(by_mode) for session, by_mode in metrics.items()])

    @cached_property
    def _scores(self) -> dict[str, SessionScores]:
        return {session.id: SessionScores(session.spikes.mean_counts) for session in self.sessions}

    def baselines(self, data: SessionData) -> dict[str, Any]:
        return session_baselines(data, self.exam_masks(data.session, complete=True))

    def session_modules(self, model: nn.Module, session: Session) -> list[nn.Module]:
        return [model.parts(session.index)] if isinstance(model, MtmModel) else []

    def predict(self, model: nn.Module, batch: Batch) -> dict[str, torch.Tensor]:
        return model_outputs(
            model, batch["counts"].to(batch.dtype), batch.session, self.exam_masks(batch.session, complete=True)
        )

    def output_layout(self, session: Session) -> OutputLayout:
        layout = super().output_layout(session)
        units = {**layout.units, "rates": "spikes/s", "denoised": "spikes/s"}
        return replace(layout, units=units, representations=("rates", "denoised", "latents"))

    def figures(self, samples: Samples) -> dict[str, TaskFigure]:
        return mtm_figures(samples)

    def methods(self) -> Methods:
        return mtm_methods(self.config)

    def fitted(self, model: nn.Module) -> FittedMtm:
        return FittedMtm(self, model)
