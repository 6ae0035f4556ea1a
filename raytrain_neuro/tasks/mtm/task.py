"""Multi-task masked spike modelling (Zhang et al. 2024)."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

from raytrain_neuro.data.batch import Batch
from raytrain_neuro.data.session import Session
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.figures.predictions import TaskFigure
from raytrain_neuro.inference.ensemble import members_of
from raytrain_neuro.inference.matching import kept_units
from raytrain_neuro.inference.predictor import Predictor
from raytrain_neuro.inference.samples import Samples
from raytrain_neuro.messages import InputError, suggest
from raytrain_neuro.metrics.poisson import BitsPerSpike
from raytrain_neuro.metrics.sums import packed_sums
from raytrain_neuro.models.masked_batch import Mask, MaskedBatch, square_roots
from raytrain_neuro.models.mtm import MODES, MtmModel, OwnMtmNetwork, is_autoregressive
from raytrain_neuro.models.statistics import input_statistics
from raytrain_neuro.models.unit_terms import unit_statistics
from raytrain_neuro.tasks.mtm.baselines import TrueRates, mtm_baselines
from raytrain_neuro.tasks.mtm.config import MtmConfig
from raytrain_neuro.tasks.mtm.likelihood import masked_loss, over_modes, readout_penalty, session_scores
from raytrain_neuro.tasks.mtm.masks import Masker, own_mask
from raytrain_neuro.tasks.mtm.reporting import mtm_figures, mtm_methods
from raytrain_neuro.training.config import Direction
from raytrain_neuro.training.outputs import Methods, OutputLayout
from raytrain_neuro.training.task import Loss, Phase, SpikeTask

# A unit's gain is estimated under a Gaussian of this many bins, with a Gamma prior worth this many spikes.
GAIN_BINS, GAIN_SPIKES = 5.0, 1.0
WINDOWS_A_PASS = 64
# Of the peak rate, for the few weights of the coupling and of the nearest neighbours.
TERMS_LR_SCALE = 4.0
PREPARED_EARLIER = (
    "model.coupling and model.nearest_neighbours can't use data that an earlier release prepared. "
    "Give the recordings with --data."
)
_SCORES: dict[str, Direction] = {"bps": "max", "d2": "max", "loss": "min"}


class MtmTask(SpikeTask[MtmConfig]):
    Config = MtmConfig
    data_version = 2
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
        self._maskers = {session.id: Masker(session, config.exam, config.masking) for session in sessions}
        self._latest: dict[str, tuple[torch.Tensor, dict[str, float]]] = {}

    def exam_masks(self, session: Session, *, complete: bool) -> list[Mask]:
        return self._maskers[session.id].exam(complete=complete)

    @classmethod
    def statistics(cls, data: SessionData, config: MtmConfig) -> dict[str, np.ndarray]:
        statistics = input_statistics(data)
        data.session.spikes.mean_counts = statistics["mean"].tolist()
        data.session.spikes.training_bins = int(data.extent("train").lengths.sum())
        if "observed" in data.session.columns:
            data.session.spikes.observed_share = float(statistics["observed_share"].mean())
        return statistics | unit_statistics(data)

    def cannot_score(self, name: str) -> str | None:
        lacking = name.endswith("_region") and not any(masker.regions for masker in self._maskers.values())
        return "no session has two regions" if lacking else None

    def notes(self) -> list[str]:
        plain = [name for name, masker in self._maskers.items() if not masker.regions]
        note = f"The region modes are left out for sessions with fewer than two regions: {', '.join(plain)}."
        return [note] if plain else []

    def build_model(self) -> nn.Module:
        if self.config.model.network:
            units = [len(session.regions) for session in self.sessions]
            return OwnMtmNetwork(self.config.model.network.build(units, self.config.model))
        return MtmModel(self.config.model, self.sessions)

    def initialise(self, model: nn.Module, data: Sequence[SessionData]) -> None:
        if isinstance(model, MtmModel):
            for one in data:
                if statistics := one.statistics():
                    (parts := model.parts(one.session.index)).start_from(statistics, self.config.model)
                    for term in (one for one in (parts.coupling, parts.neighbours) if one):
                        if "pairs" not in statistics:
                            raise InputError(PREPARED_EARLIER)
                        term.start_from(statistics)

    def phases(self, model: nn.Module) -> list[Phase]:
        masking, autoregressive = self.config.masking, is_autoregressive(model)
        own = masking.masker and masking.masker.build(masking)

        def loss(batch: Batch) -> Loss:
            masker = self._maskers[batch.session.id]
            mask = own_mask(own(batch), batch) if own else masker.draw(batch, autoregressive=autoregressive)
            return masked_loss(model, batch, mask, equal_entries=masking.equal_entries)

        strength = self.config.train.readout_l2
        penalty = partial(readout_penalty, model, strength) if strength and isinstance(model, MtmModel) else None
        return [Phase(self._optimiser(model), loss, penalty)]

    def _optimiser(self, model: nn.Module) -> torch.optim.AdamW:
        """With no decay on biases, norms, embeddings or either end's session layers."""
        train = self.config.train
        peak = train.base_lr * math.sqrt(train.batch_size)
        sessions = [model.parts(one.index) for one in self.sessions] if isinstance(model, MtmModel) else []
        stitchers = [parameter for parts in sessions for parameter in parts.stitcher.parameters()]
        readouts = [parameter for parts in sessions for parameter in parts.readout.parameters()]
        histories = [parts.history.weight for parts in sessions if parts.history]
        if not train.history_lr_scale:
            readouts, histories = readouts + histories, []
        for parameter in stitchers if not train.stitcher_lr_scale else ():
            parameter.requires_grad_(False)
        terms = [one.weight for parts in sessions for one in (parts.coupling, parts.neighbours) if one]
        own = {*stitchers, *readouts, *histories, *terms}
        matrices = {module.weight for module in model.modules() if isinstance(module, nn.Linear | nn.Conv1d)}
        shared = [parameter for parameter in model.parameters() if parameter not in own]
        groups: list[dict[str, Any]] = [
            {"params": [one for one in shared if one in matrices], "weight_decay": train.weight_decay},
            {"params": [one for one in shared if one not in matrices]},
            {"params": stitchers, "lr": peak * train.stitcher_lr_scale},
            {"params": readouts, "lr": peak * train.readout_lr_scale},
            {"params": histories, "lr": peak * (train.history_lr_scale or 1)},
            {"params": terms, "lr": peak * TERMS_LR_SCALE},
        ]
        return torch.optim.AdamW([group for group in groups if group["params"]], lr=peak, weight_decay=0.0, fused=True)

    def metrics(self, session: Session) -> dict[str, BitsPerSpike]:
        return {mode: BitsPerSpike(len(session.regions)) for mode in self._maskers[session.id].modes}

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
        # An exam asks for each session's scores twice, alone and with the others, so the latest are kept.
        for name, by_mode in metrics.items():
            sums = packed_sums(by_mode.values())
            if name not in self._latest or not torch.equal(sums, self._latest[name][0]):
                self._latest[name] = sums, session_scores(by_mode, self._maskers[name].session)
        return over_modes([self._latest[name][1] for name in metrics])

    def baselines(self, data: SessionData) -> dict[str, Any]:
        return mtm_baselines(data, self.exam_masks(data.session, complete=True))

    def session_modules(self, model: nn.Module, session: Session) -> list[nn.Module]:
        return [model.parts(session.index)] if isinstance(model, MtmModel) else []

    def predict(self, model: nn.Module, batch: Batch) -> dict[str, torch.Tensor]:
        """`rates` and `denoised` in spikes a second, and `latents`. The exam's neuron masks hide each unit once."""
        session, counts = batch.session, batch["counts"].to(batch.dtype)
        expected, roots = torch.empty_like(counts), square_roots(counts)
        for mask in self.exam_masks(session, complete=True):
            if mask.mode == "neuron":
                masked = MaskedBatch(session.index, counts, mask, roots)
                expected[..., masked.units] = model(masked).exp()
        bins = torch.arange(counts.shape[1], device=counts.device, dtype=counts.dtype)
        near = (-0.5 * ((bins[:, None] - bins) / GAIN_BINS).square()).clamp_min(-30).exp()
        gains = (near @ counts + GAIN_SPIKES) / (near @ expected + GAIN_SPIKES)
        outputs = {"rates": expected / session.bin_size, "denoised": expected * gains / session.bin_size}
        # Each member of an ensemble has a latent space of its own, so these are the best one's.
        if isinstance(leader := members_of(model)[0], MtmModel):
            nothing = Mask("neuron", np.zeros((1, 1, counts.shape[2]), bool))
            outputs["latents"] = leader.latents(MaskedBatch(session.index, counts, nothing, roots))
        return outputs

    def output_layout(self, session: Session) -> OutputLayout:
        layout = super().output_layout(session)
        units = {**layout.units, "rates": "spikes/s", "denoised": "spikes/s"}
        return replace(layout, units=units, representations=("rates", "denoised", "latents"))

    def figures(self, samples: Samples) -> dict[str, TaskFigure]:
        return mtm_figures(samples)

    def methods(self) -> Methods:
        return mtm_methods(self.config)

    def fitted(self, model: nn.Module) -> "MtmPredictor":
        return MtmPredictor(self, model)


def _forecasts(module: nn.Module, session: int, counts: torch.Tensor, hidden: np.ndarray) -> torch.Tensor:
    """Each bin's log-rates from the visible entries of earlier bins. `hidden` is (1, bins or 1, units)."""
    bins = np.arange(counts.shape[1])
    # For each bin, the one after the last earlier bin that shows anything, or 0.
    firsts = np.r_[0, np.maximum.accumulate(np.where(hidden[0].all(1), 0, bins + 1))[:-1]]
    log_rates, at_once = torch.empty_like(counts), is_autoregressive(module)
    for first in [0] if at_once else np.unique(firsts).tolist():
        mask = Mask("causal", hidden | (bins >= first)[:, None], first_bin=first)
        stop = int(np.searchsorted(firsts, first, side="right"))
        log_rates[:, first:stop] = module(MaskedBatch(session, counts, mask))[:, : stop - first]
    if at_once and firsts.any():
        start = int(np.searchsorted(firsts, 1))
        mask = Mask("causal", hidden, first_bin=start, horizons=(bins + 1 - firsts)[start:])
        log_rates[:, start:] = module(MaskedBatch(session, counts, mask))
    return log_rates


class MtmPredictor(Predictor):
    """What `run.best_model()` returns."""

    def outputs(self, counts: Any, *, session: str) -> dict[str, np.ndarray]:
        """`rates`, `denoised` and `latents`, as the `predict` command gives them.

        Args:
            counts: (bins, units) or (trials, bins, units) of any length, with every unit in the file's order.
                A unit that the run's filters left out is ignored, and its rates are NaN.
        """
        rows = self.apply(session, counts=counts)
        for name in ("rates", "denoised"):
            kept, rows[name] = rows[name], np.full(np.shape(counts), np.nan, rows[name].dtype)
            rows[name][..., kept_units(self.session(session))] = kept
        return rows

    def predict(self, counts: Any, *, session: str, hidden: Any, mode: str = "neuron") -> np.ndarray:
        """Log-rates (log of expected counts a bin), shaped like `counts`. Only hidden entries' are trained.

        Args:
            counts: (windows, bins, units) spike counts, in the run's bin size, for every unit in the file's order.
                A unit that the run's filters left out is ignored, and its log-rates are NaN.
            hidden: (bins, units) or (units,) bool, true for the entries that the model mustn't see.
            mode: The kind of mask. With `causal`, each bin is forecast from the visible entries of earlier bins alone.
        """
        known = self.session(session)
        if mode not in MODES:
            raise InputError(f"There is no mode {mode!r}. {suggest(mode, MODES)}")
        units, kept = len(known.spikes.file_unit_ids), kept_units(known)
        counts, hidden = np.asarray(counts), np.asarray(hidden)
        if counts.ndim != 3 or counts.shape[2] != units or not 0 < counts.shape[1] <= (known.window or 1):
            shape = f"(windows, at most {known.window} bins, {units} units)"
            raise InputError(f"counts must be {shape} for {session}, not {counts.shape}.")
        if hidden.dtype != bool or hidden.shape not in (counts.shape[1:], counts.shape[2:]):
            raise InputError(f"hidden must be bool of shape {counts.shape[1:]}, not {hidden.dtype} {hidden.shape}.")
        mask = Mask(mode, np.atleast_2d(hidden)[None][..., kept])
        log_rates = np.full(counts.shape, np.nan, np.float32)
        with torch.no_grad():
            for start in range(0, len(counts), WINDOWS_A_PASS):
                part = slice(start, start + WINDOWS_A_PASS)
                shown = torch.from_numpy(np.where(mask.hidden, 0.0, counts[part][..., kept])).to(*self.placement)
                if mode == "causal":
                    made = _forecasts(self.module, known.index, shown, mask.hidden)
                else:
                    made = self.module(MaskedBatch(known.index, shown, mask))
                log_rates[part, :, kept] = made.cpu().numpy()
        return log_rates
