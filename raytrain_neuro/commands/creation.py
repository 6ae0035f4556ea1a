"""Makes the record that turns a folder into a run."""

import importlib.metadata
import platform
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

from raytrain_neuro.commands.request import Request
from raytrain_neuro.commands.resolution import ResolvedRequest
from raytrain_neuro.config.own_code import own_files, relocated
from raytrain_neuro.config.space import Space
from raytrain_neuro.data.lineage import Lineage
from raytrain_neuro.data.storage import Storage
from raytrain_neuro.data.store import Store
from raytrain_neuro.messages import InputError
from raytrain_neuro.runs.folder import RunFolder
from raytrain_neuro.runs.migration.prepared import prepared_session
from raytrain_neuro.runs.records import RunRecord
from raytrain_neuro.runs.run import Run
from raytrain_neuro.runs.spec import RunSpec
from raytrain_neuro.training.config import TRAINING_LOSS
from raytrain_neuro.training.task import Task
from raytrain_neuro.training.transfer import starting_weights

PACKAGES = ("raytrain-neuro", "torch", "ray", "optuna", "numpy", "pyarrow", "torchmetrics")


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):  # A job may run from a plain copy of the source.
            found[name] = importlib.metadata.version(name)
    return found


def stored_paths(entries: Sequence[Storage], run: RunFolder) -> list[str]:
    return [entry.relative_to(run.path) or str(entry) for entry in entries]


def new_spec(
    folder: RunFolder, request: Request, resolved: ResolvedRequest, entries: Sequence[Storage], command: list[str]
) -> RunSpec:
    """A new run on these cache entries, once it is clear that they suit its space."""
    store, space = Store([entry.local for entry in entries]), resolved.space
    started = time.time() - (time.monotonic() - request.started)
    record = RunRecord(
        kind=request.kind,
        space=relocated(space).to_json(),
        objective=space.objective,
        command=command,
        versions=versions(),
        created=started,
        data=[],
        prepared=[],
        sessions=[],
    )
    if not space.has_task:
        unpruned = request.kind == "tune" and space.task == "loop" and not space.values["train.epochs"]
        record.notes += ["No trial is pruned, since train.epochs doesn't say how many yields to expect."] * unpruned
        return RunSpec(record, own_files(space), inputs=_inputs(space))
    task, lineage = space.task_class(space.config(), store.sessions), resolved.lineage
    # An earlier run's prepared sessions are already split as the lineage needs.
    assert resolved.data is None or {one.lineage for one in store.sessions} == {lineage.digest if lineage else ""}
    sessions = [one.model_copy(update={"lineage": lineage.digest if lineage else ""}) for one in store.sessions]
    if not any(data.extent("train").training_windows().any() for data in store):
        notes = " ".join(f"{session.id}: {note}" for session in store.sessions[:3] for note in session.notes)
        raise InputError(f"No session has a training sample. {notes}".strip())
    validated = any(data.extent("val").training_windows().any() for data in store)
    if not validated and request.kind == "tune":
        raise InputError("There is no validation data to rank trials on. Raise data.val_fraction, or use `train`.")
    for name in (space.objective.score_name, task.config.train.monitor or ""):
        if validated and (reason := task.cannot_score(name)):
            raise InputError(f"{name} can't be scored on this data: {reason}.")
    start_weights = None
    if pretrained_run := resolved.pretrained_run:
        with torch.random.fork_rng(devices=[]):
            model, other_task = task.build_model(), pretrained_run.stored_space.task != relocated(space).task
            trained = pretrained_run.predictor(ensemble=False)
            start_weights = starting_weights(trained.task, trained.module, task, model, other_task=other_task)
        if task.config.train.freeze_shared and not any(task.session_modules(model, one) for one in store.sessions):
            raise InputError("train.freeze_shared would leave nothing to train: sessions have no parts of their own.")
    if resolved.data is None and resolved.earlier:
        data = resolved.earlier.record.data
    else:
        data = [str(path) for path in resolved.data] if isinstance(resolved.data, list) else None
    record.objective = space.objective if validated else TRAINING_LOSS
    record.data, record.prepared, record.sessions = data, stored_paths(entries, folder), sessions
    record.notes = task.notes() + (transfer_notes(pretrained_run, task) if pretrained_run else [])
    record.score_names, record.init_from = (
        dict(task.score_names),
        str(pretrained_run.folder) if pretrained_run else None,
    )
    splits = Lineage.of(prepared_session(entry.local) for entry in entries)
    return RunSpec(record, own_files(space), start_weights, lineage.stored if lineage else None, splits.stored)


def _inputs(space: Space) -> np.ndarray | None:
    return np.frombuffer(space.inputs, np.uint8) if space.inputs else None


def resumed_spec(run: Run, resolved: ResolvedRequest, entries: Sequence[Storage]) -> RunSpec:
    """The run with what may change on resuming: the number of trials, and where the data is."""
    changes: dict[str, object] = {
        "space": relocated(resolved.space).to_json() | {"name": run.stored_space.name},
        "prepared": stored_paths(entries, run.files),
    }
    if isinstance(resolved.data, list):
        changes["data"] = [str(path) for path in resolved.data]
    stored, space = RunSpec.of(run), resolved.space
    # Pickles that were made together share their classes.
    source = {**stored.source, **(own_files(space) if space.own else {})}
    return replace(stored, record=run.record.model_copy(update=changes), source=source, inputs=_inputs(space))


def transfer_notes(pretrained_run: Run, task: Task) -> list[str]:
    """Where the weights came from, and a warning of other bins."""
    space, name = pretrained_run.stored_space.name, pretrained_run.files.path.name
    notes = [f"Fine-tuned: the weights start from those of the {space} run {name}."]
    sides = (pretrained_run.record.sessions, task.sessions)
    old, new = ({f"{one.bin_size:g}" for one in side if one.bin_size} for side in sides)
    if new - old:
        notes.append(
            f"The bins are {', '.join(sorted(new - old))} s long, but the starting weights were trained on bins of "
            f"{', '.join(sorted(old))} s, so they may help less. data.bin_size can match them."
        )
    return notes
