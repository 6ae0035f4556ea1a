"""Runs a run's remaining trials through Tune, and records how each one ends."""

import shutil
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from ray import tune

from raytrain_neuro.cluster.datasets import SharedBlocks
from raytrain_neuro.cluster.groups import WorkerGroups
from raytrain_neuro.cluster.plan import Plan
from raytrain_neuro.cluster.pruning import scheduler_for
from raytrain_neuro.cluster.searcher import RunSearcher
from raytrain_neuro.cluster.stopping import Stop
from raytrain_neuro.cluster.switchboard import STORAGE
from raytrain_neuro.cluster.trainable import LockStepTrial
from raytrain_neuro.errors import describe
from raytrain_neuro.results.progress import Progress
from raytrain_neuro.results.records import Status
from raytrain_neuro.results.run import Run


class _Bookkeeper(tune.Callback):
    def __init__(
        self, run: Run, groups: WorkerGroups, searcher: RunSearcher, stop: Stop, progress: Progress, thin: bool
    ) -> None:
        self._run, self._groups, self._searcher, self._stop, self._progress = run, groups, searcher, stop, progress
        self._records = {record.number: record for record in run.files.trial_records()}
        self._thin, self._told_to_stop = thin, False

    def __reduce__(self) -> tuple[Any, ...]:
        return tune.Callback, ()  # Tune pickles its settings for a snapshot that we never read.

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._stop.error = self._stop.error or self._groups.broken
        if self._stop() and not self._told_to_stop:
            self._told_to_stop = True
            self._groups.switchboard.stop.remote()

    def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **_: Any) -> None:
        number, status = result["number"], result["status"]
        if not result["done"]:
            self._progress.trial(self._run.files.trial(number).read())
        elif status == STORAGE:
            self._stop.error = f"{result['cause']}. Make room, then resume."
            self._end(number, "interrupted")
        else:
            self._end(number, "pruned" if status == "running" else status, result.get("cause"))

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        self._stop.error = f"Tune's own process keeps dying. See {self._run.files.logs}."

    def _end(self, number: int, status: Status, cause: str | None = None) -> None:
        self._groups.switchboard.release.remote(number)
        try:
            record = self._records[number] = self._run.files.trial(number).settle(status, cause)
            self._searcher.settle(record)
            if self._thin:
                self._run.files.thin(self._records.values(), self._run.objective)
        except OSError as error:
            self._stop.error = self._stop.error or f"{self._run.folder} can't be written: {describe(error)}."
        else:
            self._progress.trial(record)


def remaining_trials(run: Run | None, total: int | None) -> int:
    if total is None:
        return sys.maxsize
    records = run.files.trial_records() if run else []
    return max(total, len(records)) - sum(record.finished for record in records)


def run_trials(
    run: Run,
    starts: Sequence[Mapping[str, Any]],
    total: int | None,
    blocks: SharedBlocks,
    plan: Plan,
    stop: Stop,
    progress: Progress,
    *,
    thin: bool = True,
) -> None:
    """Go on until the run has `total` trials, or `stop` says so. The first trials take their values from `starts`.

    With `thin`, only the best few trials keep their weights.
    """
    scratch = run.files.scratch
    shutil.rmtree(scratch, ignore_errors=True)
    progress.begin(run.objective, total, run.files.trial_records())
    try:
        with (
            stop.catching_signals(patiently=True),
            WorkerGroups(run.folder, scratch, blocks, plan, stop, progress) as groups,
        ):
            searcher = RunSearcher(run, starts, total, stop)
            # A trial that held a CPU would starve its own workers.
            relay = tune.PlacementGroupFactory([{"memory": 1 << 20, "node:__internal_head__": 0.001}])
            tune.Tuner(
                tune.with_resources(LockStepTrial, relay),
                param_space=groups.address,
                tune_config=tune.TuneConfig(
                    search_alg=searcher,
                    scheduler=scheduler_for(run, spared=len(starts)),
                    num_samples=-1,
                    max_concurrent_trials=plan.concurrent,
                    reuse_actors=True,
                    trial_dirname_creator=lambda trial: trial.trial_id,
                ),
                run_config=tune.RunConfig(
                    name=f"tune-{time.time_ns()}",
                    storage_path=str(scratch),
                    verbose=0,
                    failure_config=tune.FailureConfig(max_failures=3),
                    callbacks=[_Bookkeeper(run, groups, searcher, stop, progress, thin)],
                    checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                ),
            ).fit()
    finally:
        with suppress(OSError):
            for record in run.files.trial_records():
                if record.status == "running":
                    run.files.trial(record.number).settle("interrupted")
        shutil.rmtree(scratch, ignore_errors=True)
        progress.end()
