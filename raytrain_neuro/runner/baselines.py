"""Scores a task's baselines on the run's own exam."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from raytrain_neuro.data.session import Split
from raytrain_neuro.data.store import SessionData, Store
from raytrain_neuro.runner.spec import RunSpec
from raytrain_neuro.training.exam import Exam
from raytrain_neuro.training.task import Task

ResultT = TypeVar("ResultT")


def each_baseline(task: Task, exam: Exam, result: Callable[[Any, str], ResultT]) -> dict[str, dict[str, ResultT]]:
    """By baseline and session, `result(model, session)`."""
    found: dict[str, dict[str, ResultT]] = {}
    for session, data in exam.data.items():
        if data.session.rows["train"]:
            for name, model in task.baselines(data).items():
                found.setdefault(name, {})[session] = result(model, session)
    return found


def baseline_sums(task: Task, store: Sequence[SessionData], split: Split) -> dict[str, dict[str, torch.Tensor]]:
    """A baseline that some session lacks is left out."""
    exam = Exam(task, store, split)
    return {name: sums for name, sums in each_baseline(task, exam, exam.sums).items() if len(sums) == len(exam.data)}


def validation_baselines(spec: RunSpec, store: Store) -> dict[str, Any]:
    """What baselines.json holds."""
    exam = Exam(spec.task(), store, "val")
    document = {}
    for name, sums in baseline_sums(spec.task(), store, "val").items():
        scores = exam.scores_from({session: groups.sum(0) for session, groups in sums.items()})
        document[name] = {"scores": scores.overall, "by_session": scores.by_session}
    return document
