"""Matches new data, and its units, to the sessions that a model was trained on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import nn

from raytrain_neuro.data.batch import Batch
from raytrain_neuro.data.session import Session
from raytrain_neuro.data.spikes import Profiler, are_names, are_other_units, stored_profile
from raytrain_neuro.messages import InputError
from raytrain_neuro.training.task import Task


@dataclass(frozen=True)
class Match:
    """`session` is as the model knows it. `units` has the place of each of its units in the data's `unit_columns`."""

    session: Session
    units: np.ndarray | None = None
    unit_columns: tuple[str, ...] = ()

    @classmethod
    def of(cls, task: Task, new: Session) -> "Match":
        sessions = task.sessions
        known = next((session for session in sessions if session.id == new.id), None)
        if known is None:
            # No part of the model has this index, so a task that needs one can't use another session's.
            window = max(session.window or 0 for session in sessions) or new.window
            return cls(new.model_copy(update={"index": len(sessions), "window": window}))
        sizes = [one.bin_size for one in (new, known)]
        if not math.isclose(*sizes, rel_tol=1e-4):
            raise InputError(
                f"Session {new.id} has bins of {sizes[0]:g} s, but was trained with bins of {sizes[1]:g} s. "
                "Give counts in those bins, or train a model on these."
            )
        if not known.unit_ids:
            return cls(known.model_copy(update={"info": known.info | new.info, "columns": new.columns}))
        units, read = _unit_places(known, new), len(new.unit_ids)
        unit_columns = []
        for name, by_unit in task.output_layout(known).inputs.items():
            column, found = known.columns[name], new.columns[name].shape if name in new.columns else None
            if by_unit and found == (read,):
                unit_columns.append(name)
            elif found != column.shape:
                has = f"no {name}" if found is None else f"{name} of shape {found}"
                raise InputError(f"Session {new.id} has {has}, but was trained with {name} of shape {column.shape}.")
        return cls(known, units, tuple(unit_columns))

    def check_units(self, session_modules: Sequence[nn.Module], new: Session) -> None:
        """Ids that only count the columns fit any session, so the firing has to fit too."""
        known = self.session
        if self.units is None or not new.spikes.unit_profile or new.digest == known.digest:
            return
        # Ranks are compared, so the means by which a model centres its inputs will do as well as the counts' own.
        centres = (dict(part.named_buffers()).get("centre") for part in session_modules)
        trained = stored_profile(known.info) or next(
            ({"means": one.tolist()} for one in centres if one is not None), {}
        )
        named = are_names(known.spikes.file_unit_ids or known.unit_ids)
        if not named and are_other_units(trained, new.spikes.unit_profile):
            raise InputError(
                f"Session {new.id} has other units than it was trained with, or has them in another order: their "
                "firing doesn't match, and their ids only number them. Give the same units in the same order, or fit "
                "the model to these with `train --init-from`. If they are the same, set data.same_units=true."
            )

    def apply(self, batch: Batch) -> Batch:
        batch.session = self.session
        for name in self.unit_columns:
            batch[name] = batch[name][..., self.units]
        return batch


def _unit_places(known: Session, new: Session) -> np.ndarray:
    places = {unit: place for place, unit in enumerate(new.unit_ids)}
    seen = set(known.spikes.file_unit_ids or known.unit_ids)
    for wrong, problem in (
        ([unit for unit in known.unit_ids if unit not in places], "lacks units that it was trained with"),
        ([unit for unit in places if unit not in seen], "has units that it wasn't trained with"),
    ):
        if wrong:
            raise InputError(
                f"Session {new.id} {problem} ({len(wrong)} in all: {', '.join(wrong[:5])}). "
                "Give the same units, or fit the model to these with `train --init-from`."
            )
    return np.array([places[unit] for unit in known.unit_ids])


def kept_units(session: Session) -> np.ndarray:
    """The place of each of the model's units among the file's."""
    places = {unit: place for place, unit in enumerate(session.spikes.file_unit_ids)}
    return np.array([places[unit] for unit in session.unit_ids])


def model_counts(counts: np.ndarray, session: Session) -> np.ndarray:
    """(trials, bins, the model's units), from a user's counts of all the file's units, with or without trials."""
    units = len(session.spikes.file_unit_ids)
    if counts.ndim not in (2, 3) or counts.shape[-1] != units or not counts.size:
        raise InputError(
            f"counts must be (bins, {units}) or (trials, bins, {units}) for {session.id}, not {counts.shape}."
        )
    kept = counts.reshape(-1, *counts.shape[-2:])[..., kept_units(session)]
    if kept.dtype.kind not in "buif" or not (np.isfinite(kept) & (kept >= 0)).all():
        raise InputError("counts must be numbers of spikes, with none negative or NaN. Pass observed stretches alone.")
    profiler = Profiler(kept.shape[2], kept[..., 0].size, session.bin_size, min(kept.shape[1], session.window or 1))
    for trial in kept:
        profiler.add(trial)
    if are_other_units(stored_profile(session.info), profiler.profile()):
        raise InputError(
            f"counts has other units than {session.id} was trained with, or has them in another order: their firing "
            "doesn't match. If that is meant, give them to `predict` with data.same_units=true."
        )
    return kept.astype(np.float32) if kept.dtype.kind == "f" else kept
