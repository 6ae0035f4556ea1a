"""Says how a resumed run differs from the one in its folder."""

import shlex
from collections.abc import Sequence
from typing import Any

from raytrain_neuro.commands.request import data_flags
from raytrain_neuro.config.keys import dotted, validated
from raytrain_neuro.config.own_code import own_files, relocated
from raytrain_neuro.config.space import OwnModel, Space
from raytrain_neuro.data.session import Session
from raytrain_neuro.data.storage import Storage
from raytrain_neuro.data.store import Store
from raytrain_neuro.messages import InputError, listed
from raytrain_neuro.runs.migration import may_be_split_alike
from raytrain_neuro.runs.run import Run

# These change how long a run goes on, or what it writes, and never a trial's result.
FREE_TO_CHANGE = (
    "search.trials",
    "search.time_budget",
    "search.baselines",
    "search.starts",
    "search.ensemble",
    "search.ensemble_size",
    "search.family",
    "search.retrain_share",
    "search.stall_seconds",
    "train.checkpoint_every_seconds",
    "train.checkpoint_every_steps",
    "train.tensorboard",
    "train.log_every_steps",
)
# Of a session's `info`, these say what the model's inputs and outputs stand for.
UNIT_KEYS = ("unit_ids", "modalities", "batches", "classes")


def _settings(space: Space, like: Space) -> dict[str, Any]:
    # Validating fills in the keys that were added since the run was stored.
    space = relocated(space)
    settings = dict(space.values) if space.own else dotted(validated(like.task_class.Config, space.values))
    settings |= space.arguments()
    for key, dimension in space.searched.items():
        settings[key] = dimension.model_dump(exclude_defaults=True) | {"default": settings[key]}
    return settings | {f"search.{key}": value for key, value in space.search.model_dump().items()}


def _own_changes(old: OwnModel | None, new: OwnModel | None) -> list[str]:
    if not (old and new and old.name == new.name):
        names = [one.name if one else "ours" for one in (old, new)]
        return [f"it was {names[0]} and is {names[1]}"] if old or new else []
    same = {
        f"{new.name}, or an object that it is given, was edited": (old.code_checksum, old.data)
        == (new.code_checksum, new.data),
        "its data has other content": old.data_checksum == new.data_checksum,
        "it has another metric or mode": old.objective == new.objective,
    }
    return [change for change, agrees in same.items() if not agrees]


def changed_settings(run: Run, space: Space) -> list[str]:
    if run.stored_space.task != relocated(space).task:
        return [f"the task was {run.stored_space.task} and is {relocated(space).task}"]
    old, new = _settings(run.stored_space, space), _settings(space, space)
    return [
        f"{key} was {old.get(key, 'not set')} and is {new.get(key, 'not set')}"
        for key in new | old
        if old.get(key) != new.get(key) and key not in FREE_TO_CHANGE
    ]


def check_same_space(run: Run, space: Space) -> None:
    if run.stored_space.task == relocated(space).task:
        _refuse(run, "model", _own_changes(run.stored_space.own, relocated(space).own))
    changes = changed_settings(run, space)
    for name, content in own_files(space).items():  # The same objects needn't give the same pickle.
        if name.endswith(".py") and (kept := run.files.source / name).exists() and kept.read_bytes() != content:
            changes.append(f"{name} was edited")
    _refuse(run, "space", changes)


def in_run_order(run: Run, prepared: Sequence[Storage], *, fold: bool = False) -> list[Storage]:
    """Prepared sessions in the run's own order, once it is clear that they are the run's data.

    Where the same recordings now give other rows, these are the run's own sessions. A `fold` has rows of its own.
    """
    sessions = Store([entry.local for entry in prepared]).sessions
    old, new = ({one.id: one for one in side} for side in (run.record.sessions, sessions))
    shared = [name for name in old if name in new]
    changes = [f"session {name} is missing" for name in old if name not in new]
    changes += [f"session {name} is new" for name in new if name not in old]
    changes += [f"session {name} has other content" for name in shared if _digest(old[name]) != _digest(new[name])]
    if not run.record.migrated_from:
        _refuse(run, "data", changes)
    if not changes and not fold:
        found = {name: _differences(old[name], new[name]) for name in shared}
        changes = [f"session {name} has other {' and '.join(parts)}" for name, parts in found.items() if parts]
        if (changes or run.record.migrated_from) and run.prepared():
            return run.cache_entries()
    if changes:
        raise InputError(_other_data(run, changes, fold))
    by_id = {session.id: path for session, path in zip(sessions, prepared, strict=True)}
    return [by_id[name] for name in old]


def _digest(session: Session) -> str:
    return session.digest + session.extra_digest


def _differences(old: Session, new: Session) -> list[str]:
    """What an earlier release didn't store isn't compared."""
    placed_alike = old.intervals == new.intervals or (not old.intervals and may_be_split_alike(old, new))
    same = {
        "units": all(new.info.get(key) == old.info[key] for key in UNIT_KEYS if key in old.info),
        "windows": new.window == old.window and old.windows in ({}, new.windows),
        "columns": all(new.columns.get(name) == one for name, one in old.columns.items()),
        "splits": new.rows == old.rows and placed_alike,
    }
    return [name for name, agrees in same.items() if not agrees]


def _other_data(run: Run, changes: list[str], fold: bool) -> str:
    command = ["raytrain-neuro", "train", "--from-run", str(run.folder), *data_flags(run.record.data)]
    state = "is gone"
    if run.prepared():
        state = "can't be split into folds" if fold else "is used if you leave out --data"
    return (
        f"As they are read today, the recordings give other data than {run.folder} was trained on: "
        f"{listed(changes, 8, '; ')}. Its prepared data {state}. "
        f"To start a new run from its settings: {shlex.join(command)}"
    )


def _refuse(run: Run, what: str, changes: list[str]) -> None:
    if changes:
        shown = listed(changes, 8, "; ")
        raise InputError(f"The {what} differs from that of {run.folder}: {shown}. Undo that, or start a new run.")
