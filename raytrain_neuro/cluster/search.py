"""Runs a run's remaining trials through Tune, and stores what they report."""

import math
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray import tune

from raytrain_neuro.cluster.connection import Connection
from raytrain_neuro.cluster.groups import WorkerGroups
from raytrain_neuro.cluster.pruning import RunASHA
from raytrain_neuro.cluster.searcher import NotPickled, RunSearcher, final_status
from raytrain_neuro.cluster.trainable import TrialTrainable
from raytrain_neuro.errors import RunError
from raytrain_neuro.results.records import TrialUpdate
from raytrain_neuro.results.run import Run
from raytrain_neuro.results.writer import RunWriter
from raytrain_neuro.runner.plan import Plan
from raytrain_neuro.runner.progress import SearchStatus
from raytrain_neuro.runner.trial import last_checkpoint
from raytrain_neuro.search.budget import Budget
from raytrain_neuro.search.study import Study

POLL_SECONDS = 1.0


@dataclass(frozen=True)
class Search:
    """A run's trials to come.

    Attributes:
        spec, data: References to the `RunSpec` and the `SharedData`.
        starts: The first trials' values.
        total: The run's number of trials, or None to go on until the budget is spent.
        on_score: Called at each one, for work that would only have delayed the first.
        last: No other search will use the workers.
    """

    run: Run
    spec: Any
    data: Any
    threads: int
    starts: Sequence[Mapping[str, Any]]
    total: int | None
    callbacks: Sequence[Any] = ()
    on_score: Callable[[], object] = lambda: None
    last: bool = True


class _OverdueError(Exception):
    """Trials that were asked to stop haven't."""


class _Recorder(NotPickled, tune.Callback):
    """Passes what the trials report to the run's writer. Tune calls it often, so it also watches the workers."""

    def __init__(
        self, search: Search, searcher: RunSearcher, groups: WorkerGroups, writer: RunWriter, connection: Connection
    ) -> None:
        self._search, self._searcher, self._groups, self._writer = search, searcher, groups, writer
        self._stop, self._told_to_stop, self._polled = connection.stop, False, 0.0
        self._progress = connection.progress
        unfinished = [number for number, record in writer.records.items() if not record.finished]
        self._states = {number: last_checkpoint(search.run.files.trial(number)) for number in unfinished}

    def poll(self) -> None:
        self._polled = time.monotonic()
        for update in self._groups.poll(self._searcher.unfinished() if self._search.last else math.inf):
            self._writer.update(update)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._stop.error = self._stop.error or self._writer.error
        if self._stop() and not self._told_to_stop:
            self._told_to_stop = True
            self._groups.pool.stop.remote()
            if self._stop.signal:  # Said now, because `ray job stop` may not leave time for the end.
                self._progress.notice(f"Saving the running trials. To go on later: {self._stop.resume}")
        if self._stop() or time.monotonic() > self._polled + POLL_SECONDS:
            self.poll()
        if self._stop.overdue():
            raise _OverdueError

    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        record = self._searcher.running[trial.trial_id]
        self._groups.pool.add.remote(trial.trial_id, record, self._states.pop(record.number, None))
        self._writer.update(TrialUpdate(self._writer.records.get(record.number, record)))

    def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **_: Any) -> None:
        self._groups.answered(trial.trial_id)
        if result["done"]:
            self._groups.pool.release.remote(trial.trial_id)
            self.poll()
            number = self._searcher.running[trial.trial_id].number
            self._writer.finish(number, final_status(result), result.get("cause"))
        if "best" in result:
            self._search.on_score()

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        self._stop.error = self._stop.error or f"Tune's own process keeps dying. See {self._search.run.files.logs}"


def run_trials(search: Search, groups: WorkerGroups, writer: RunWriter, connection: Connection) -> None:
    """Go on until the run has its trials, or the connection's `stop` says so. The last search ends the groups."""
    run, stop, progress = search.run, connection.stop, connection.progress
    space, records = run.stored_space, list(writer.records.values())
    progress.doing("reading the earlier trials")
    curves = {number: [r for r in rows if "best" in r] for number, rows in run.files.histories(records).items()}
    study = Study(space, run.objective, records, curves)
    total = search.total or space.search.trials
    open_ended = search.total is None
    share = 0.0 if "train.seed" in space.searched else space.search.retrain_share
    budget = Budget(time.monotonic(), stop.deadline, share) if stop.deadline and (open_ended or share) else None
    searcher = RunSearcher(
        study,
        records,
        search.starts,
        total,
        stop,
        open_ended=open_ended,
        capacity=groups.count,
        budget=budget,
        notice=progress.notice,
    )
    with stop.catching_signals(patiently=True), groups if search.last else nullcontext():
        groups.pool.configure.remote([search.spec, search.data], search.threads)
        recorder = _Recorder(search, searcher, groups, writer, connection)
        epochs, steps = space.values["train.epochs"], space.values.get("train.max_steps")
        progress.begin(SearchStatus(run.objective, search.total, records, epochs, stop.deadline, steps))
        try:
            with suppress(_OverdueError):
                _fit(search, searcher, curves, [recorder, *search.callbacks], groups.pool, groups.plan, connection)
        finally:
            for record in list(writer.records.values()):
                if record.status == "running":
                    writer.finish(record.number, "interrupted")
            writer.submit(lambda: run.files.journal.write_bytes(study.journal()))
            writer.flush(1, trials_only=True)
            progress.end()


def _fit(
    search: Search,
    searcher: RunSearcher,
    curves: Any,
    callbacks: list[Any],
    pool: Any,
    plan: Plan,
    connection: Connection,
) -> None:
    running, name = searcher.running, f"tune-{time.time_ns()}"
    # A trial that held a CPU would starve its own workers. Near the driver, it outlives any other node.
    placement = {"memory": 1 << 20, f"node:{ray.util.get_node_ip_address()}": 0.0001}
    tuner = tune.Tuner(
        tune.with_resources(tune.with_parameters(TrialTrainable, pool=pool), tune.PlacementGroupFactory([placement])),
        tune_config=tune.TuneConfig(
            search_alg=searcher,
            scheduler=RunASHA(search.run, curves, running),
            num_samples=-1,
            max_concurrent_trials=plan.concurrent,
            reuse_actors=True,
            trial_name_creator=lambda trial: f"trial_{running[trial.trial_id].number:04}",
            trial_dirname_creator=lambda trial: f"{running[trial.trial_id].number:04}",
        ),
        run_config=tune.RunConfig(
            name=name,
            storage_path=str(connection.scratch),
            verbose=0,
            failure_config=tune.FailureConfig(max_failures=10),
            callbacks=callbacks,
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        ),
    )
    try:
        tuner.fit()
    except tune.TuneError as error:
        raise error.__cause__ or RunError(f"Tune failed: {error}") from None
    finally:
        if search.callbacks:  # Tune's file loggers write into its own folders for the trials.
            for folder in (connection.scratch / name).glob("[0-9]*"):
                if any(folder.iterdir()):
                    shutil.copytree(folder, search.run.files.logs.local / "tune" / folder.name, dirs_exist_ok=True)
