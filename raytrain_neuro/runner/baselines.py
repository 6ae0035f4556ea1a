"""Scores a task's baselines on the run's own exam."""

from typing import Any

import torch

from raytrain_neuro.data.session import Split
from raytrain_neuro.data.store import Store
from raytrain_neuro.runner.spec import RunSpec
from raytrain_neuro.training.exam import Exam
from raytrain_neuro.training.task import Task

Sums = dict[str, torch.Tensor]


def baseline_sums(task: Task, store: Store, split: Split, groups: int = 1) -> dict[str, Sums]:
    """By baseline and session, `Exam.sums`. A baseline that some session lacks is left out."""
    exam = Exam(task, store, split)
    sums: dict[str, Sums] = {}
    for session, data in exam.data.items():
        if data.session.rows["train"]:
            for name, model in task.baselines(data).items():
                sums.setdefault(name, {})[session] = exam.sums(model, session, groups)
    return {name: by_session for name, by_session in sums.items() if len(by_session) == len(exam.data)}


def validation_baselines(spec: RunSpec, store: Store) -> dict[str, Any]:
    """What baselines.json holds."""
    exam = Exam(spec.task(), store, "val")
    document = {}
    for name, sums in baseline_sums(spec.task(), store, "val").items():
        scores = exam.scores_from({session: groups.sum(0) for session, groups in sums.items()})
        document[name] = {"scores": scores.overall, "by_session": scores.by_session}
    return document
