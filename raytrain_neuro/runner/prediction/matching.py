"""Matches a session that was just read, and its units, to those that a model was trained on."""

import math
import shlex
from dataclasses import dataclass

import numpy as np
from torch import nn

from raytrain_neuro.data.batch import Batch
from raytrain_neuro.data.session import Session
from raytrain_neuro.data.spikes.unit_profile import are_names, are_other_units, stored_profile
from raytrain_neuro.errors import InputError, suggest
from raytrain_neuro.results.run import Run
from raytrain_neuro.training.task import Task


def unknown_session(run: Run, name: str) -> InputError:
    return InputError(
        f"The model wasn't trained on session {name!r}. {suggest(name, [one.id for one in run.record.sessions])} "
        f"To fit it to a new session, run: raytrain-neuro train --init-from {shlex.quote(str(run.folder))} --data PATH"
    )


@dataclass(frozen=True)
class Match:
    """`session` is as the model knows it. `units` has the place of each of its units in the data's `unit_columns`."""

    session: Session
    units: np.ndarray | None = None
    unit_columns: tuple[str, ...] = ()

    @classmethod
    def of(cls, run: Run, task: Task, new: Session) -> "Match":
        sessions = run.record.sessions
        known = next((session for session in sessions if session.id == new.id), None)
        if known is None:
            # No part of the model has this index, so a task that needs one can't use another session's.
            window = max(session.window or 0 for session in sessions) or new.window
            return cls(new.model_copy(update={"index": len(sessions), "window": window}))
        sizes = [one.info.get("bin_size", 0) for one in (new, known)]
        if not math.isclose(*sizes, rel_tol=1e-4):
            raise InputError(
                f"Session {new.id} has bins of {sizes[0]:g} s, but was trained with bins of {sizes[1]:g} s. "
                "Give counts in those bins, or train a model on these."
            )
        if "unit_ids" not in known.info:
            return cls(known.model_copy(update={"info": known.info | new.info, "columns": new.columns}))
        units, read = _unit_places(known, new), len(new.info["unit_ids"])
        unit_columns = []
        for name, by_unit in task.needed_columns(known).items():
            column, found = known.columns[name], new.columns[name].shape if name in new.columns else None
            if by_unit and found == (read,):
                unit_columns.append(name)
            elif found != column.shape:
                has = f"no {name}" if found is None else f"{name} of shape {found}"
                raise InputError(f"Session {new.id} has {has}, but was trained with {name} of shape {column.shape}.")
        return cls(known, units, tuple(unit_columns))

    def check_units(self, task: Task, model: nn.Module, new: Session) -> None:
        """Ids that only count the columns fit any session, so the firing has to fit too."""
        known = self.session
        if self.units is None or "unit_profile" not in new.info or new.digest == known.digest:
            return
        # Ranks are compared, so the means by which a model centres its inputs will do as well as the counts' own.
        centres = (dict(part.named_buffers()).get("centre") for part in task.session_modules(model, known))
        trained = stored_profile(known.info) or next(
            ({"means": one.tolist()} for one in centres if one is not None), {}
        )
        named = are_names(known.info.get("file_unit_ids", known.info["unit_ids"]))
        if not named and are_other_units(trained, new.info["unit_profile"]):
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
    places = {unit: place for place, unit in enumerate(new.info["unit_ids"])}
    seen = set(known.info.get("file_unit_ids", known.info["unit_ids"]))
    for wrong, problem in (
        ([unit for unit in known.info["unit_ids"] if unit not in places], "lacks units that it was trained with"),
        ([unit for unit in places if unit not in seen], "has units that it wasn't trained with"),
    ):
        if wrong:
            raise InputError(
                f"Session {new.id} {problem} ({len(wrong)} in all: {', '.join(wrong[:5])}). "
                "Give the same units, or fit the model to these with `train --init-from`."
            )
    return np.array([places[unit] for unit in known.info["unit_ids"]])
