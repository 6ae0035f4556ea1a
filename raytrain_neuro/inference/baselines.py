"""One of a task's baselines in place of its network."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from raytrain_neuro.data.batch import Batch
from raytrain_neuro.data.session import Session
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.inference.predictor import Predictor
from raytrain_neuro.messages import InputError
from raytrain_neuro.training.outputs import OutputLayout
from raytrain_neuro.training.task import Task

# These are told of the labels, or of the simulator's rates, that lie round the scored data.
ONLY_FOR_SCORING = ("chance", "ceiling")


def baseline_predictor(task: Task, sessions: Sequence[SessionData], name: str) -> Predictor:
    """`name` may be any part of a baseline's that tells it apart. It is fitted when a session is first asked for."""
    prepared, chosen = {data.session.id: data for data in sessions}, copy.copy(task)

    @cache
    def fitted(session: str) -> Any:
        models = {key: one for key, one in task.baselines(prepared[session]).items() if key not in ONLY_FOR_SCORING}
        found = [key for key in models if name.lower() == key.lower()] or [
            k for k in models if name.lower() in k.lower()
        ]
        if len(found) != 1:
            offer = f"Choose from: {', '.join(models)}." if models else "It has none that can predict."
            raise InputError(f"--baseline: {name!r} names {len(found)} of the baselines of session {session}. {offer}")
        return models[found[0]]

    def output_layout(session: Session) -> OutputLayout:
        layout = task.output_layout(session)
        return replace(layout, about={**layout.about, **getattr(fitted(session.id), "about", {})})

    def predict(_: Any, batch: Batch) -> dict[str, Any]:
        model = fitted(batch.session.id)
        try:
            return task.predict(model, batch)
        except (AttributeError, TypeError) as error:
            raise InputError(f"--baseline: {name} can be scored, but lacks the network's outputs.") from error

    chosen.predict = predict  # type: ignore[assignment]
    chosen.output_layout = output_layout  # type: ignore[method-assign]
    return Predictor(chosen, None)
