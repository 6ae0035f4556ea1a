"""A trained MtM model, for use with numpy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from raytrain_neuro.data.session import Session
from raytrain_neuro.errors import InputError, suggest
from raytrain_neuro.tasks.mtm.config import MODES
from raytrain_neuro.tasks.mtm.masks import Mask
from raytrain_neuro.tasks.mtm.question import Question

WINDOWS_A_PASS = 64


class FittedMtm:
    """`module` is the torch network, and `sessions` are the ids that it knows."""

    def __init__(self, module: nn.Module, sessions: Sequence[Session]) -> None:
        self.module = module
        self._sessions = {session.id: session for session in sessions}
        self.sessions = list(self._sessions)

    def predict(self, counts: Any, *, session: str, hidden: Any, mode: str = "neuron") -> np.ndarray:
        """Log-rates (log of expected counts a bin), shaped like `counts`. Only hidden entries' are trained.

        Args:
            counts: (windows, bins, units) spike counts, in the run's bin size, for every unit in the file's order.
                A unit that the run's filters left out is ignored, and its log-rates are NaN.
            hidden: (bins, units) or (units,) bool, true for the entries that the model mustn't see.
        """
        if session not in self._sessions:
            raise InputError(f"The model has no session {session!r}. {suggest(str(session), self._sessions)}")
        if mode not in MODES:
            raise InputError(f"There is no mode {mode!r}. {suggest(mode, MODES)}")
        known = self._sessions[session]
        place = {unit: index for index, unit in enumerate(known.info["file_unit_ids"])}
        counts, hidden = np.asarray(counts), np.asarray(hidden)
        if counts.ndim != 3 or counts.shape[2] != len(place) or not 0 < counts.shape[1] <= (known.window or 1):
            raise InputError(
                f"counts must be (windows, at most {known.window} bins, {len(place)} units) for {session}, "
                f"not {counts.shape}."
            )
        if hidden.dtype != bool or hidden.shape not in (counts.shape[1:], counts.shape[2:]):
            raise InputError(f"hidden must be bool of shape {counts.shape[1:]}, not {hidden.dtype} {hidden.shape}.")
        kept = np.array([place[unit] for unit in known.info["unit_ids"]])
        mask = Mask(mode, np.atleast_2d(hidden)[None][..., kept])
        parameter = next(self.module.parameters())
        log_rates = np.full(counts.shape, np.nan, np.float32)
        with torch.no_grad():
            for start in range(0, len(counts), WINDOWS_A_PASS):
                part = slice(start, start + WINDOWS_A_PASS)
                shown = torch.from_numpy(np.where(mask.hidden, 0.0, counts[part][..., kept])).to(parameter)
                log_rates[part, :, kept] = self.module(Question(known.index, shown, mask)).cpu().numpy()
        return log_rates
