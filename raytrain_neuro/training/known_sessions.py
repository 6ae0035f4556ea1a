"""Checks the counts that a user hands to a trained model of spikes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from raytrain_neuro.data.session import Session
from raytrain_neuro.data.spikes.unit_profile import Profiler, are_other_units, stored_profile
from raytrain_neuro.errors import InputError, suggest


class KnownSessions:
    def __init__(self, sessions: Sequence[Session]) -> None:
        self._sessions = {session.id: session for session in sessions}

    def __getitem__(self, name: str) -> Session:
        if name not in self._sessions:
            raise InputError(f"The model has no session {name!r}. {suggest(str(name), self._sessions)}")
        return self._sessions[name]

    def kept_units(self, name: str) -> np.ndarray:
        """The place of each of the model's units among the file's."""
        places = {unit: place for place, unit in enumerate(self[name].info["file_unit_ids"])}
        return np.array([places[unit] for unit in self[name].info["unit_ids"]])

    def trials(self, counts: Any, name: str) -> np.ndarray:
        """(trials, bins, the model's units), from all the file's units with or without an axis of trials."""
        counts, units = np.asarray(counts), len(self[name].info["file_unit_ids"])
        if counts.ndim not in (2, 3) or counts.shape[-1] != units or not counts.size:
            raise InputError(
                f"counts must be (bins, {units}) or (trials, bins, {units}) for {name}, not {counts.shape}."
            )
        kept = counts.reshape(-1, *counts.shape[-2:])[..., self.kept_units(name)]
        if kept.dtype.kind not in "buif" or not (np.isfinite(kept) & (kept >= 0)).all():
            raise InputError(
                "counts must be numbers of spikes, with none negative or NaN. Pass observed stretches alone."
            )
        info = self[name].info
        profiler = Profiler(
            kept.shape[2], kept[..., 0].size, info["bin_size"], min(kept.shape[1], self[name].window or 1)
        )
        for trial in kept:
            profiler.add(trial)
        if are_other_units(stored_profile(info), profiler.profile()):
            raise InputError(
                f"counts has other units than {name} was trained with, or has them in another order: their firing "
                "doesn't match. If that is meant, give them to `predict` with data.same_units=true."
            )
        return kept
