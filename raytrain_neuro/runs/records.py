"""The JSON documents of a run folder. docs/run-folder.md is their specification."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from raytrain_neuro.data.session import Session
from raytrain_neuro.training.config import Objective

FORMAT_VERSION = 3
# The simulator's own rates: listed among the baselines, but not one to beat.
CEILING = "ceiling"
Status = Literal["completed", "pruned", "diverged", "failed", "interrupted", "running"]


class RunRecord(BaseModel):
    """run.json: what was asked for, and of which data.

    Attributes:
        migrated_from: The earlier format in which the run was started, if any.
        data: The paths that were given. Empty for built-in data, and None for arrays in memory.
        prepared: Each session's cache folder, relative to the run folder if it is inside.
        init_from: The run whose shared weights the trials start from.
        folds: Set if `sessions` has them all for each fold in turn, and a trial's `data.fold` picks its own.
        score_names: What a score's short name stands for.
        created: Unix time at which the first command started.
    """

    format_version: int = FORMAT_VERSION
    migrated_from: int | None = None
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
    folds: int | None = None
    score_names: dict[str, str] = {}

    @property
    def sample_name(self) -> str:
        """What `Session.sample_count` counts."""
        return "windows" if self.sessions[0].windows else "rows" if self.sessions[0].window else "samples"

    def sessions_of(self, params: Mapping[str, Any]) -> list[Session]:
        """Those that a trial with these values trains on."""
        if not self.folds:
            return self.sessions
        size = len(self.sessions) // self.folds
        own = self.sessions[params.get("data.fold", 0) * size :][:size]
        return [session.model_copy(update={"index": index}) for index, session in enumerate(own)]


class RunManifest(BaseModel):
    """run-manifest.json: what the folder must hold.

    Attributes:
        finished: The trials whose records say that they have ended, and `unfinished` the others that have a record.
        checksums: The SHA-256 of each file that belongs to no trial, by path. Empty where none was stored.
        replaced: Those of earlier versions of these files, by which a leftover is told from a user's own file.
    """

    finished: set[int] = set()
    unfinished: set[int] = set()
    checksums: dict[str, str] = {}
    replaced: set[str] = set()


class BestCheckpoint(BaseModel):
    """One of a trial's best checkpoints. `score` is its monitored score, signed so that higher is better."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    file: str
    step: int
    score: float = Field(validation_alias="merit", serialization_alias="merit")
    objective: float


class TrialRecord(BaseModel):
    """trial.json: one search trial's settings and outcome so far.

    Attributes:
        repeats: The trial whose settings this one trains again, on a fresh seed.
        objective: The objective at the best checkpoint.
        progress: The share of the planned steps that is done.
        seconds: Time spent on the trial itself, over all the commands that ran it.
        scores: The best checkpoint's validation scores, and `by_session` the same for each session.
        checksums: The SHA-256 of each of its weights and checkpoints, by file name.
        history_rows: How many its history has, once it has ended.
        traceback: Where a lab's own code failed or stalled.
    """

    number: int
    params: dict[str, Any]
    repeats: int | None = None
    status: Status = "running"
    cause: str | None = None
    objective: float | None = None
    epochs: int = 0
    steps: int = 0
    progress: float = 0.0
    seconds: float = 0.0
    checkpoints: list[BestCheckpoint] = []
    scores: dict[str, float | None] = {}
    by_session: dict[str, dict[str, float | None]] = {}
    checksums: dict[str, str] = {}
    history_rows: int = 0
    traceback: str | None = None

    @property
    def original(self) -> int:
        return self.number if self.repeats is None else self.repeats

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
