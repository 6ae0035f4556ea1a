"""The JSON documents of a run folder. docs/run-folder.md is their specification."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel

from raytrain_neuro.data.config import FORMAT_1_KEY, SKIP_KEY
from raytrain_neuro.data.session import Session
from raytrain_neuro.training.objective import Objective

FORMAT_VERSION = 2
# The simulator's own rates: listed among the baselines, but not one to beat.
CEILING = "ceiling"
Status = Literal["completed", "pruned", "diverged", "failed", "interrupted", "running"]


class RunRecord(BaseModel):
    """run.json: what was asked for, and of which data.

    Attributes:
        data: The paths that were given. Empty for built-in data, and None for arrays in memory.
        prepared: Each session's cache folder, relative to the run folder if it is inside.
        init_from: The run whose shared weights the trials start from.
        created: Unix time at which the first command started.
    """

    format_version: int = FORMAT_VERSION
    kind: Literal["tune", "train"]
    space: dict[str, Any]
    objective: Objective
    command: list[str]
    versions: dict[str, str]
    created: float
    data: list[str] | None
    prepared: list[str]
    sessions: list[Session]
    notes: list[str] = []
    init_from: str | None = None


def migrated(document: dict[str, Any]) -> dict[str, Any]:
    """A run.json of any released format, in the newest."""
    values = document["space"]["values"]
    if document["format_version"] == 1 and SKIP_KEY in values:
        values[FORMAT_1_KEY] = True
    return document | {"format_version": FORMAT_VERSION}


class Kept(BaseModel):
    """One of a trial's best checkpoints. `merit` is its monitored score, signed so that higher is better."""

    file: str
    step: int
    merit: float
    objective: float


class TrialRecord(BaseModel):
    """trial.json: one search trial's settings and outcome so far.

    Attributes:
        objective: The objective at the best checkpoint.
        progress: The share of the planned steps that is done.
        seconds: Time spent on the trial itself, over all the commands that ran it.
        scores: The best checkpoint's validation scores, and `by_session` the same for each session.
    """

    number: int
    params: dict[str, Any]
    status: Status = "running"
    cause: str | None = None
    objective: float | None = None
    epochs: int = 0
    steps: int = 0
    progress: float = 0.0
    seconds: float = 0.0
    checkpoints: list[Kept] = []
    scores: dict[str, float | None] = {}
    by_session: dict[str, dict[str, float | None]] = {}

    @property
    def finished(self) -> bool:
        return self.status not in ("interrupted", "running")


@dataclass
class TrialUpdate:
    """What a trial has to store since its last update.

    Attributes:
        rows: New rows of its history, or all of them if it `restarts`, as it does from a checkpoint.
        files: New weights and checkpoints, by name.
    """

    record: TrialRecord
    rows: list[dict[str, float]] = field(default_factory=list)
    files: dict[str, bytes] = field(default_factory=dict)
    restarts: bool = False


def ranked(records: Iterable[TrialRecord], objective: Objective) -> list[TrialRecord]:
    """The trials that can win, best first. A tie goes to the one that took fewer steps."""
    able = [
        record for record in records if record.objective is not None and record.status not in ("diverged", "failed")
    ]
    return sorted(
        able, key=lambda record: (-round(objective.merit(record.objective or 0), 9), record.steps, record.number)
    )
