"""A trained MtM model, for use with numpy."""

from typing import Any

import numpy as np
import torch
from torch import nn

from raytrain_neuro.inference.matching import kept_units
from raytrain_neuro.inference.predictor import Predictor
from raytrain_neuro.messages import InputError, suggest
from raytrain_neuro.models.config import MODES
from raytrain_neuro.models.masked_batch import Mask, MaskedBatch
from raytrain_neuro.models.mtm import is_autoregressive

WINDOWS_A_PASS = 64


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


class FittedMtm(Predictor):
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
            raise InputError(
                f"counts must be (windows, at most {known.window} bins, {units} units) for {session}, "
                f"not {counts.shape}."
            )
        if hidden.dtype != bool or hidden.shape not in (counts.shape[1:], counts.shape[2:]):
            raise InputError(f"hidden must be bool of shape {counts.shape[1:]}, not {hidden.dtype} {hidden.shape}.")
        mask = Mask(mode, np.atleast_2d(hidden)[None][..., kept])
        parameter = next(self.module.parameters())
        log_rates = np.full(counts.shape, np.nan, np.float32)
        with torch.no_grad():
            for start in range(0, len(counts), WINDOWS_A_PASS):
                part = slice(start, start + WINDOWS_A_PASS)
                shown = torch.from_numpy(np.where(mask.hidden, 0.0, counts[part][..., kept])).to(parameter)
                if mode == "causal":
                    made = _forecasts(self.module, known.index, shown, mask.hidden)
                else:
                    made = self.module(MaskedBatch(known.index, shown, mask))
                log_rates[part, :, kept] = made.cpu().numpy()
        return log_rates
