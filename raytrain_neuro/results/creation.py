"""Writes the record that makes a folder a run."""

import importlib.metadata
import platform
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch

from raytrain_neuro.data.store import Store
from raytrain_neuro.errors import InputError
from raytrain_neuro.results.changes import in_run_order
from raytrain_neuro.results.folder import RunFolder
from raytrain_neuro.results.intent import Intent
from raytrain_neuro.results.records import RunRecord
from raytrain_neuro.results.request import Request
from raytrain_neuro.results.run import Run
from raytrain_neuro.results.source_copy import relocated
from raytrain_neuro.results.transfer import check_fit, leak_notes, transferable
from raytrain_neuro.training import checkpoint
from raytrain_neuro.training.objective import TRAINING_LOSS
from raytrain_neuro.training.task import Task

PACKAGES = ("raytrain-neuro", "torch", "ray", "optuna", "numpy", "pyarrow", "torchmetrics")


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):  # A job may run from a plain copy of the source.
            found[name] = importlib.metadata.version(name)
    return found


def stored_paths(folders: Sequence[Path], run: Path) -> list[str]:
    return [path.relative_to(run).as_posix() if path.is_relative_to(run) else str(path) for path in folders]


def create_run(folder: RunFolder, request: Request, intent: Intent, prepared: Sequence[Path]) -> Run:
    store, space = Store(prepared), intent.space
    task = space.task_class(space.config(), store.sessions)
    if not any(data.extent("train").training_windows().any() for data in store):
        notes = " ".join(f"{session.id}: {note}" for session in store.sessions[:3] for note in session.notes)
        raise InputError(f"No session has a training sample. {notes}".strip())
    validated = any(data.extent("val").training_windows().any() for data in store)
    if not validated and request.kind == "tune":
        raise InputError("There is no validation data to rank trials on. Raise data.val_fraction, or use `train`.")
    for name in (space.objective.score_name, task.config.train.monitor or ""):
        if validated and (reason := task.cannot_score(name)):
            raise InputError(f"{name} can't be scored on this data: {reason}.")
    if intent.donor:
        stored = transferable(intent.donor)
        with torch.random.fork_rng(devices=[]):
            model = task.build_model()
        check_fit(stored, task, model)
        if task.config.train.freeze_shared and not any(task.session_modules(model, one) for one in store.sessions):
            raise InputError("train.freeze_shared would leave nothing to train: sessions have no parts of their own.")
        checkpoint.save(folder.start_weights, stored)
    if intent.data is None and intent.earlier:
        data = intent.earlier.record.data
    else:
        data = [str(path) for path in intent.data] if isinstance(intent.data, list) else None
    folder.write(
        RunRecord(
            kind=request.kind,
            space=relocated(space).to_json(),
            objective=space.objective if validated else TRAINING_LOSS,
            command=request.command(folder.path),
            versions=versions(),
            created=time.time() - (time.monotonic() - request.started),
            data=data,
            prepared=stored_paths(prepared, folder.path),
            sessions=store.sessions,
            notes=task.notes() + (leak_notes(intent.donor, task) if intent.donor else []),
            init_from=str(intent.donor.folder) if intent.donor else None,
        )
    )
    return Run(folder.path, trusted=True)


def continue_run(run: Run, intent: Intent, prepared: Sequence[Path]) -> Run:
    """Bring the record up to date with what may change on resuming: the number of trials, and where the data is."""
    changes: dict[str, object] = {
        "space": relocated(intent.space).to_json() | {"name": run.stored_space.name},
        "prepared": stored_paths(in_run_order(run, prepared), run.folder),
    }
    if isinstance(intent.data, list):
        changes["data"] = [str(path) for path in intent.data]
    run.files.write(run.record.model_copy(update=changes))
    return Run(run.folder, trusted=True)


def parameter_count(task: Task) -> int:
    with torch.random.fork_rng(devices=[]):
        try:
            with torch.device("meta"):
                model = task.build_model()
        except Exception:  # Not every network can be built without real numbers.
            model = task.build_model()
    return sum(parameter.numel() for parameter in model.parameters())
