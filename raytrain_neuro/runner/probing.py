"""For `evaluate`: how well a model's outputs decode `data.targets`, where its task can say."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from raytrain_neuro.data.source import Source
from raytrain_neuro.data.store import Store
from raytrain_neuro.errors import InputError
from raytrain_neuro.results.run import Run
from raytrain_neuro.spaces.load import with_overrides
from raytrain_neuro.spaces.space import Space
from raytrain_neuro.training.preparation import prepare
from raytrain_neuro.training.task import Task

KEYS = ("data.targets", "data.target_kinds", "data.tables")


def probing_space(run: Run, overrides: Mapping[str, Any]) -> Space:
    if run.space.task_class.probe is Task.probe or not set(overrides) <= set(KEYS):
        raise InputError(f"evaluate keeps the run's settings. Only a run of masked modelling takes {', '.join(KEYS)}.")
    return with_overrides(run.space, overrides)


def with_targets(run: Run, space: Space, sources: Sequence[Source], cache: Path) -> list[Path]:
    """The run's sessions prepared anew, with the same splits and the targets that `space` names."""
    by_id = {source.id: source for source in sources}
    for session in run.record.sessions:
        if session.id not in by_id or by_id[session.id].digest() != session.digest:
            raise InputError(f"Session {session.id} is missing or has changed since {run.folder} was trained on it.")
    return [prepare(space.task_class, space.config(), by_id[session.id], cache) for session in run.record.sessions]


def probe(run: Run, folders: Sequence[Path]) -> dict[str, Any]:
    """What the evaluation's document gets on the decoding, if the sessions have targets."""
    store = Store(folders)
    if not any("targets" in session.info for session in store.sessions):
        return {}
    with torch.random.fork_rng(devices=[]):
        task, model = run.delivered()
    return task.probe(model, store)
