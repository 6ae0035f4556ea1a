"""Scores trained models and baselines, as Ray tasks do it for `tune` and `evaluate`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from raytrain_neuro.data.session import Split
from raytrain_neuro.data.store import SessionData, Store, prefetch
from raytrain_neuro.decoding.held_out import SessionResult, decoded_result
from raytrain_neuro.inference.predictor import Predictor
from raytrain_neuro.metrics.confidence import BLOCKS, MOST_SESSIONS_IN_BLOCKS
from raytrain_neuro.runs.spec import RunSpec
from raytrain_neuro.training import checkpoint
from raytrain_neuro.training.exam import Exam, Scores
from raytrain_neuro.training.task import Task

# A trial's values, and its weights as a checkpoint.
Member = tuple[Mapping[str, Any], bytes]
# By session.
Results = dict[str, SessionResult]
BASELINE_TYPE = torch.float32  # Whatever `train.precision` is.
ResultT = TypeVar("ResultT")


def _each_baseline(task: Task, exam: Exam, result: Callable[[Any, str], ResultT]) -> dict[str, dict[str, ResultT]]:
    """By baseline and session, `result(model, session)`."""
    found: dict[str, dict[str, ResultT]] = {}
    for session, data in exam.data.items():
        for name, model in task.baselines(data).items() if data.session.rows["train"] else ():
            found.setdefault(name, {})[session] = result(model, session)
    return found


def baseline_scores(task: Task, data: Sequence[SessionData], split: Split) -> dict[str, Scores]:
    """A baseline that some session lacks is left out."""
    exam = Exam(task, data, split, dtype=BASELINE_TYPE)
    states = _each_baseline(task, exam, lambda model, session: exam.blocks(model, session)[0])
    return {name: exam.scores_from(own) for name, own in states.items() if len(own) == len(exam.data)}


def validation_baselines(spec: RunSpec, store: Store) -> dict[str, Any]:
    """What baselines.json holds."""
    found = baseline_scores(spec.task(), store, "val")
    return {name: {"scores": one.overall, "by_session": one.by_session} for name, one in found.items()}


def _result(task: Task, exam: Exam, folds: int | None, model: Any, session: str) -> SessionResult:
    data, blocks = exam.data[session], -(-BLOCKS // (folds or 1)) if len(exam.data) <= MOST_SESSIONS_IN_BLOCKS else 1
    if task.output_layout(data.session).decodes_targets:
        return decoded_result(Predictor(task, model), data, blocks)
    return SessionResult(exam.blocks(model, session, blocks))


def model_results(predictor: Predictor, data: Sequence[SessionData], folds: int | None = None) -> Results:
    exam = predictor.exam(data, "test")
    prefetch((one, "test") for one in data)
    return {session: _result(predictor.task, exam, folds, predictor.module, session) for session in exam.data}


def baseline_results(folds: Sequence[tuple[Task, Store]]) -> dict[str, Results]:
    """For each fold's task and sessions, or for the run's own as the only fold."""
    exams = [(task, exam) for task, data in folds if (exam := Exam(task, data, "test", dtype=BASELINE_TYPE)).data]
    found = [_each_baseline(task, exam, partial(_result, task, exam, len(folds))) for task, exam in exams]
    return {name: over_folds([one.get(name, {}) for one in found]) for name in found[0]}


def score_on_test(spec: RunSpec, store: Store, device: torch.device, members: Sequence[Member]) -> Results:
    """Of one model, or of the ensemble of several."""
    predictor = Predictor.of([(spec.task(params), checkpoint.loads(weights)) for params, weights in members])
    predictor.module.to(device)
    return model_results(predictor, spec.data_for(members[0][0], store), spec.record.folds)


def each_fold(spec: RunSpec, store: Store) -> list[tuple[Task, Store]]:
    each = [{"data.fold": fold} for fold in range(spec.record.folds)] if spec.record.folds else [{}]
    return [(spec.task(fold), spec.data_for(fold, store)) for fold in each]


def score_baselines_on_test(spec: RunSpec, store: Store) -> dict[str, Results]:
    return baseline_results(each_fold(spec, store))


def over_folds(folds: Sequence[Results]) -> Results:
    """Each session's blocks and estimates from every fold, which together cover its data once."""
    joined = {}
    for session in dict.fromkeys(session for fold in folds for session in fold):
        each = [fold[session] for fold in folds if session in fold]
        estimates: dict[str, Any] = {
            name: tuple(map(np.concatenate, zip(*(one.estimates[name] for one in each), strict=True)))
            for name in each[0].estimates
        }
        blocks, shifted = [b for one in each for b in one.blocks], [b for one in each for b in one.shifted]
        joined[session] = SessionResult(blocks, estimates, shifted)
    return joined
