"""What a user asked `evaluate` to do."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from raytrain_neuro.errors import InputError
from raytrain_neuro.results.run import Run
from raytrain_neuro.runner.request import Compute, data_flags, set_flags
from raytrain_neuro.spaces.keys import dotted


@dataclass(frozen=True)
class EvaluationRequest:
    seeds: int
    folds: int | None
    runner_up: bool
    data: Any
    overrides: Mapping[str, Any]
    compute: Compute

    def command(self, run: Run) -> str:
        words = ["raytrain-neuro", "evaluate", str(run.folder), "--seeds", str(self.seeds), *self.compute.flags()]
        words += [
            *(["--folds", str(self.folds)] if self.folds else []),
            *data_flags(self.data),
            *set_flags(self.overrides),
        ]
        return shlex.join([*words, *["--runner-up"] * self.runner_up, *["--trust"] * run.trusted])


def check_request(run: Run, request: EvaluationRequest) -> None:
    run.winner()
    if request.folds and "data.folds" not in dotted(run.space.config()):
        raise InputError(f"--folds is for models of spikes, and {run.folder} is a {run.stored_space.task} run.")
    if request.folds and run.stored_space.values.get("data.min_rate"):
        raise InputError("--folds needs a run without data.min_rate, which would keep other units in each fold.")
    if request.folds and request.overrides:
        raise InputError("--set is for the run's own test split. Run evaluate once with it, and once with --folds.")
    if not request.folds and not any(session.rows["test"] for session in run.record.sessions):
        other = " --folds can cross-validate its settings." if "data.folds" in run.stored_space.values else ""
        raise InputError(f"{run.folder} has no test split: it was run with data.test_fraction=0.{other}")
