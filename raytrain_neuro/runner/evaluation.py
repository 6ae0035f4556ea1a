"""Retrains a winner's settings on fresh seeds or folds, and scores the models on the test split."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from raytrain_neuro.data.keys import keyed_seed
from raytrain_neuro.data.store import Store, prefetch
from raytrain_neuro.results.folder import RunFolder
from raytrain_neuro.results.records import TrialRecord
from raytrain_neuro.results.run import Run, built_model
from raytrain_neuro.runner.baselines import each_baseline
from raytrain_neuro.runner.comparison import Results
from raytrain_neuro.runner.confidence import BLOCKS, MOST_SESSIONS_IN_BLOCKS
from raytrain_neuro.runner.creation import write_run
from raytrain_neuro.runner.spec import RunSpec
from raytrain_neuro.spaces.dimension import Dimension
from raytrain_neuro.storage import Storage
from raytrain_neuro.training import checkpoint
from raytrain_neuro.training.exam import CPU, Exam
from raytrain_neuro.training.precision import weight_type
from raytrain_neuro.training.task import Task
from raytrain_neuro.training.testing import SessionResult

# A trial's values, and its weights as a checkpoint.
Member = tuple[Mapping[str, Any], bytes]


def seed_run(run: Run, trial: TrialRecord, seeds: int, entries: Sequence[Storage], folds: int | None = None) -> Run:
    """A run inside `evaluation/` whose trials are one search trial's settings on fresh seeds.

    With `folds`, `entries` has all the sessions for each fold in turn, and each trial trains on one fold's.
    """
    name, sessions = f"trial-{trial.number:04}", run.record.sessions
    if folds:  # Models that were trained on other folds must never be taken for these.
        sessions = Store([entry.local for entry in entries]).sessions
        name += f"-folds-{folds}-{keyed_seed(*(repr(session.intervals) for session in sessions)) % 16**6:06x}"
    folder = RunFolder(run.files.evaluation / name)
    space = run.stored_space.pinned({**trial.params, **({"data.folds": folds, "data.fold": 0} if folds else {})})
    search = space.search.model_copy(update={"trials": seeds * (folds or 1), "prune": False, "time_budget": None})
    searched = {key: Dimension(low=0, high=2**62, integer=True) for key in fresh_seeds(run, trial, 1, folds)[0]}
    paths = [f"../../{inner}" if (inner := entry.relative_to(run.files.path)) else str(entry) for entry in entries]
    changes: dict[str, Any] = {
        "space": replace(space, searched=searched, search=search).to_json(),
        "prepared": paths,
        "folds": folds,
        "sessions": sessions,
    }
    return write_run(folder, replace(RunSpec.of(run), record=run.record.model_copy(update=changes)))


def fresh_seeds(run: Run, trial: TrialRecord, seeds: int, folds: int | None = None) -> list[dict[str, int]]:
    used = (run.stored_space.values | trial.params)["train.seed"]
    each = [{"data.fold": fold} for fold in range(folds)] if folds else [{}]
    return [{"train.seed": used + 1 + number, **fold} for number in range(seeds) for fold in each]


def _result(task: Task, exam: Exam, folds: int | None, model: Any, session: str) -> SessionResult:
    blocks = -(-BLOCKS // (folds or 1)) if len(exam.data) <= MOST_SESSIONS_IN_BLOCKS else 1
    return task.test(model, exam.data[session], blocks) or SessionResult(exam.sums(model, session, blocks))


def model_results(task: Task, model: Any, data: Store, folds: int | None = None, device: torch.device = CPU) -> Results:
    exam = Exam(task, data, "test", device=device, dtype=weight_type(task.config.train.precision))
    prefetch((one, "test") for one in data)
    return {session: _result(task, exam, folds, model.to(device), session) for session in exam.data}


def baseline_results(folds: Sequence[tuple[Task, Store]]) -> dict[str, Results]:
    """For each fold's task and sessions, or for the run's own as the only fold."""
    found = []
    for task, data in folds:
        if (exam := Exam(task, data, "test")).data:
            found.append(each_baseline(task, exam, partial(_result, task, exam, len(folds))))
    return {name: over_folds([one.get(name, {}) for one in found]) for name in found[0]}


def score_on_test(spec: RunSpec, store: Store, members: Sequence[Member], device: torch.device) -> Results:
    """Of one model, or of the ensemble of several."""
    task, model = built_model([(spec.task(params), checkpoint.loads(weights)) for params, weights in members])
    return model_results(task, model, spec.data_for(members[0][0], store), spec.record.folds, device)


def each_fold(spec: RunSpec, store: Store) -> list[tuple[Task, Store]]:
    each = [{"data.fold": fold} for fold in range(spec.record.folds)] if spec.record.folds else [{}]
    return [(spec.task(fold), spec.data_for(fold, store)) for fold in each]


def score_baselines_on_test(spec: RunSpec, store: Store) -> dict[str, Results]:
    return baseline_results(each_fold(spec, store))


def seeds_by_fold(run: Run, records: Sequence[TrialRecord], folds: int) -> list[list[Member]]:
    """Each fold's completed seeds, to be averaged. Empty unless every fold has several."""
    done = [one for one in records if one.status == "completed"]
    members = [[member(run, one) for one in done if one.params["data.fold"] == fold] for fold in range(folds)]
    return members if min(map(len, members)) > 1 else []


def member(run: Run, record: TrialRecord) -> Member:
    return record.params, checkpoint.dumps(run.weights(record))


def over_folds(folds: Sequence[Results]) -> Results:
    """Each session's blocks and estimates from every fold, which together cover its data once."""
    joined = {}
    for session in dict.fromkeys(session for fold in folds for session in fold):
        each = [fold[session] for fold in folds if session in fold]
        estimates = {
            name: tuple(map(np.concatenate, zip(*(one.estimates[name] for one in each), strict=True)))
            for name in each[0].estimates
        }
        shifted = [one.shifted_sums for one in each if one.shifted_sums is not None]
        sums = torch.cat([one.sums for one in each])
        joined[session] = SessionResult(sums, estimates, torch.cat(shifted) if shifted else None)  # type: ignore[arg-type]
    return joined
