"""Says how a resumed run differs from the one in its folder."""

from collections.abc import Sequence
from typing import Any

from raytrain_neuro.data.store import Store
from raytrain_neuro.errors import InputError
from raytrain_neuro.results.run import Run
from raytrain_neuro.results.source_copy import own_files, relocated
from raytrain_neuro.spaces.keys import dotted, validated
from raytrain_neuro.spaces.space import Space
from raytrain_neuro.storage import Storage
from raytrain_neuro.wording import listed

# These change how long a run goes on, or what it writes, and never a trial's result.
FREE_TO_CHANGE = (
    "search.trials",
    "search.time_budget",
    "search.baselines",
    "search.starts",
    "search.ensemble",
    "search.retrain_share",
    "train.checkpoint_every_seconds",
    "train.checkpoint_every_steps",
    "train.tensorboard",
    "train.log_every_steps",
)


def _settings(space: Space, like: Space) -> dict[str, Any]:
    # Validating fills in the keys that were added since the run was stored.
    settings = dotted(validated(like.task_class.Config, relocated(space).values))
    for key, dimension in space.searched.items():
        settings[key] = dimension.model_dump(exclude_defaults=True) | {"default": settings[key]}
    return settings | {f"search.{key}": value for key, value in space.search.model_dump().items()}


def check_same_space(run: Run, space: Space) -> None:
    if run.stored_space.task != relocated(space).task:
        _refuse(run, "space", [f"the task was {run.stored_space.task} and is {relocated(space).task}"])
    old, new = _settings(run.stored_space, space), _settings(space, space)
    changes = [
        f"{key} was {old[key]} and is {new[key]}" for key in new if old[key] != new[key] and key not in FREE_TO_CHANGE
    ]
    for name, content in own_files(space).items():
        if (kept := run.files.source / name).exists() and kept.read_bytes() != content:
            changes.append(f"{name} was edited")
    _refuse(run, "space", changes)


def in_run_order(run: Run, prepared: Sequence[Storage]) -> list[Storage]:
    """Prepared sessions in the run's own order, once it is clear that they are the run's data."""
    sessions = Store([entry.local for entry in prepared]).sessions
    old, new = ({one.id: one.digest + one.extra_digest for one in side} for side in (run.record.sessions, sessions))
    changes = [f"session {name} is missing" for name in old if name not in new]
    changes += [f"session {name} is new" for name in new if name not in old]
    changes += [f"session {name} has other content" for name in old if new.get(name, old[name]) != old[name]]
    _refuse(run, "data", changes)
    by_id = {session.id: path for session, path in zip(sessions, prepared, strict=True)}
    return [by_id[name] for name in old]


def _refuse(run: Run, what: str, changes: list[str]) -> None:
    if changes:
        shown = listed(changes, 8, "; ")
        raise InputError(f"The {what} differs from that of {run.folder}: {shown}. Undo that, or start a new run.")
