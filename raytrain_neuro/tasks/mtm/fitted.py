"""A trained MtM model, for use with numpy."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from raytrain_neuro.data.session import Session
from raytrain_neuro.errors import InputError, suggest
from raytrain_neuro.tasks.mtm.config import MODES
from raytrain_neuro.tasks.mtm.masked_batch import MaskedBatch
from raytrain_neuro.tasks.mtm.masks import Mask
from raytrain_neuro.training.blending import predict_counts
from raytrain_neuro.training.known_sessions import KnownSessions

WINDOWS_A_PASS = 64


def _first_forecast_bin(hidden: np.ndarray) -> int:
    """Where (bins or 1, units) `hidden` turns from showing every unit to hiding them all, or 0 if it doesn't."""
    first = int((~hidden.all(1)).sum())
    return first if first < len(hidden) and not hidden[:first].any() else 0


class FittedMtm:
    """`module` is the torch network, and `sessions` are the ids that it knows."""

    def __init__(
        self, module: nn.Module, sessions: Sequence[Session], outputs: Callable[..., dict[str, torch.Tensor]]
    ) -> None:
        self.module, self._known, self._outputs = module, KnownSessions(sessions), outputs
        self.sessions = [session.id for session in sessions]

    def outputs(self, counts: Any, *, session: str) -> dict[str, np.ndarray]:
        """`rates`, `denoised` and `latents`, as the `predict` command gives them.

        Args:
            counts: (bins, units) or (trials, bins, units) of any length, with every unit in the file's order.
                A unit that the run's filters left out is ignored, and its rates are NaN.
        """
        known, parameter = self._known[session], next(self.module.parameters())
        trials = self._known.trials(counts, session)
        rows = predict_counts(trials, known.window or 1, 0, lambda one: self._outputs(one.to(parameter), known))
        for name in ("rates", "denoised"):
            kept, rows[name] = rows[name], np.full((*trials.shape[:2], np.shape(counts)[-1]), np.nan, rows[name].dtype)
            rows[name][..., self._known.kept_units(session)] = kept
        return rows if np.ndim(counts) == 3 else {name: values[0] for name, values in rows.items()}

    def predict(self, counts: Any, *, session: str, hidden: Any, mode: str = "neuron") -> np.ndarray:
        """Log-rates (log of expected counts a bin), shaped like `counts`. Only hidden entries' are trained.

        Args:
            counts: (windows, bins, units) spike counts, in the run's bin size, for every unit in the file's order.
                A unit that the run's filters left out is ignored, and its log-rates are NaN.
            hidden: (bins, units) or (units,) bool, true for the entries that the model mustn't see.
        """
        known = self._known[session]
        if mode not in MODES:
            raise InputError(f"There is no mode {mode!r}. {suggest(mode, MODES)}")
        units, kept = len(known.info["file_unit_ids"]), self._known.kept_units(session)
        counts, hidden = np.asarray(counts), np.asarray(hidden)
        if counts.ndim != 3 or counts.shape[2] != units or not 0 < counts.shape[1] <= (known.window or 1):
            raise InputError(
                f"counts must be (windows, at most {known.window} bins, {units} units) for {session}, "
                f"not {counts.shape}."
            )
        if hidden.dtype != bool or hidden.shape not in (counts.shape[1:], counts.shape[2:]):
            raise InputError(f"hidden must be bool of shape {counts.shape[1:]}, not {hidden.dtype} {hidden.shape}.")
        mask = Mask(mode, np.atleast_2d(hidden)[None][..., kept])
        first = _first_forecast_bin(mask.hidden[0]) if mode == "causal" else 0
        parameter = next(self.module.parameters())
        log_rates = np.full(counts.shape, np.nan, np.float32)
        with torch.no_grad():
            for start in range(0, len(counts), WINDOWS_A_PASS):
                part = slice(start, start + WINDOWS_A_PASS)
                shown = torch.from_numpy(np.where(mask.hidden, 0.0, counts[part][..., kept])).to(parameter)
                log_rates[part, :, kept] = self.module(MaskedBatch(known.index, shown, mask)).cpu().numpy()
                if first:
                    ahead = MaskedBatch(known.index, shown, replace(mask, first_bin=first))
                    log_rates[part, first:, kept] = self.module(ahead).cpu().numpy()
        return log_rates
