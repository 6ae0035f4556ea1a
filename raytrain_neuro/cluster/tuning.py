"""Runs a run's remaining trials through Tune: Optuna is its searcher, ASHA its scheduler, and the pool trains them."""

import itertools
import math
import pickle
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler, FIFOScheduler
from ray.tune.search import Searcher

from raytrain_neuro.cluster.connection import Connection
from raytrain_neuro.cluster.groups import WorkerGroups
from raytrain_neuro.config.own_code import references
from raytrain_neuro.config.space import Space
from raytrain_neuro.messages import RunError
from raytrain_neuro.runs.records import Status, TrialRecord, TrialUpdate
from raytrain_neuro.runs.run import Run, last_checkpoint
from raytrain_neuro.runs.writer import RunWriter
from raytrain_neuro.search.progress import SearchStatus
from raytrain_neuro.search.study import Budget, Curves, Study
from raytrain_neuro.search.tracebacks import Failures, with_source

POLL_SECONDS = 1.0


class NotPickled:
    """Tune pickles its settings for a snapshot. We never read that, since the run folder is what resumes."""

    def __reduce__(self) -> tuple[Any, ...]:
        return object, ()


class RunASHA(NotPickled, FIFOScheduler):
    """Shows ASHA each trial under its number in the run, so that a resumed one keeps its place on the rungs.

    The defaults and the starting points set the bar but are never pruned, so a search can't end below them. Nor is
    a repeat.
    """

    def __init__(self, space: Space, direction: str, curves: Curves, record_of: Callable[[str], TrialRecord]) -> None:
        super().__init__()
        rungs, self._record_of = space.rungs(), record_of
        self._spared = len(space.first_trials())
        self._warmup_steps = max(space.reach("train.warmup_steps"))
        self._rungs = rungs
        self._known: set[int] = set()
        self._asha = rungs and ASHAScheduler(
            time_attr="progress",
            metric="best",
            mode=direction,
            max_t=rungs[-1] * (1 + 1e-9),
            grace_period=rungs[0],
            reduction_factor=space.search.reduction_factor,
            stop_last_trials=False,
        )
        for number, curve in curves.items():
            for row in curve:
                self.decide(number, row)

    def decide(self, number: int, row: Mapping[str, Any]) -> str:
        if not self._asha or row.get("step", math.inf) < self._warmup_steps:
            return self.CONTINUE
        trial = SimpleNamespace(trial_id=number)
        if number not in self._known:
            self._known.add(number)
            self._asha.on_trial_add(None, trial)
        # ASHA takes a result for one rung. If it has passed several, later ones would be compared at the lower rungs.
        decision, *_ = [self._asha.on_trial_result(None, trial, row) for _ in self._rungs]
        return self.CONTINUE if number < self._spared else decision

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        record = self._record_of(trial.trial_id)
        return self.decide(record.number, result) if record.repeats is None else self.CONTINUE

    def on_trial_complete(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> None:
        """A trial that patience has ended still sets the bar at the rung that it reached."""
        if result.get("status") == "completed":
            self.on_trial_result(tune_controller, trial, result)


@dataclass(frozen=True)
class Search:
    """A run's trials to come.

    Attributes:
        starts: The first trials' values.
        total: The run's number of trials, or None to go on until the budget is spent.
        on_score: Called at each one, for work that would only have delayed the first.
        last: No other search will use the workers.
    """

    run: Run
    starts: Sequence[Mapping[str, Any]]
    total: int | None
    callbacks: Sequence[Any] = ()
    on_score: Callable[[], object] = lambda: None
    last: bool = True


class RunSearcher(NotPickled, Searcher):
    """Hands out the unfinished trials first, then `starts`, then Optuna's suggestions.

    Ray's `OptunaSearch` can't replay a run, and would tell Optuna that a pruned trial was complete.

    Args:
        total: The run's number of trials, which `open_ended` lifts once a trial has worked.
        capacity: How many trials have workers. One that would only wait is better chosen later.
        budget: Set if a time budget ends the search.
        notice: Is told when a range widens.
    """

    def __init__(
        self,
        study: Study,
        starts: Sequence[Mapping[str, Any]],
        total: int,
        stopping: Callable[[], bool],
        *,
        open_ended: bool = False,
        capacity: Callable[[], float] = lambda: math.inf,
        budget: Budget | None = None,
        notice: Callable[[str], None] = lambda text: None,
    ) -> None:
        super().__init__()
        self.study, self._starts, self._total, self._stopping = study, starts, total, stopping
        self._open_ended, self._capacity, self._budget, self._notice = open_ended, capacity, budget, notice
        self._waiting = [number for number, record in study.records.items() if not record.finished]
        self._numbers: dict[str, int] = {}  # Of the trials that Tune has, by its ids.

    def record_of(self, trial_id: str) -> TrialRecord:
        return self.study.records[self._numbers[trial_id]]

    def _left(self) -> float:
        """How many new trials may start. A search whose trials all fail mustn't use up its budget."""
        records = self.study.records.values()
        lifted = self._open_ended and any(record.status in ("completed", "pruned") for record in records)
        return math.inf if lifted else max(0, self._total - len(records))

    def unfinished(self) -> float:
        """How many trials are running or may yet start."""
        return math.inf if self._open_ended else len(self._numbers) + len(self._waiting) + self._left()

    def suggest(self, trial_id: str) -> Any:
        if self._stopping():
            return Searcher.FINISHED
        if len(self._numbers) >= max(1, self._capacity()):
            return None
        if not self._waiting and not self._left():
            # Tune never asks again after FINISHED, and a running trial may yet lift the limit.
            return None if self._open_ended and self._numbers else Searcher.FINISHED
        self._numbers[trial_id] = self._waiting.pop(0) if self._waiting else self._new_trial().number
        return dict(self.record_of(trial_id).params)

    def _new_trial(self) -> TrialRecord:
        study, budget, before = self.study, self._budget, self.study.space.searched
        records, number = list(study.records.values()), next(n for n in itertools.count() if n not in study.records)
        if (
            budget
            and budget.in_final_part()
            and (repeat := budget.repeat(number, records, study.space, study.objective))
        ):
            study.add(repeat)
            return repeat
        study.longest_trial = budget.longest_trial(records) if budget else math.inf
        record = study.ask(number, self._starts[number] if number < len(self._starts) else None)
        for key, now in study.space.searched.items():
            if now.limits and not all(map(before[key].holds, now.extremes())):
                self._notice(
                    f"The best trials are at an edge of {key}, so its range is now {now.low:.3g} to {now.high:.3g}."
                )
        return record

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        del self._numbers[trial_id]


def _trainable(pool: Any) -> type:
    # A local class travels by value, so its process imports neither this module nor torch.
    class TrialTrainable(tune.Trainable):
        """A search trial as Tune sees it: its config is the searched values, and its result the validation row."""

        def setup(self, config: dict[str, Any], pool: Any = None) -> None:
            self._pool, self._handle = pool, pickle.dumps(ray.get_runtime_context().current_actor)

        def reset_config(self, new_config: dict[str, Any]) -> bool:
            return True

        def step(self) -> dict[str, Any]:
            result = ray.get(self._pool.train.remote(self.trial_id, self.config, self._handle))
            return result | {"done": result["status"] != "running"}

    return tune.with_parameters(TrialTrainable, pool=pool)


class _OverdueError(Exception):
    """Trials that were asked to stop haven't."""


class _Recorder(NotPickled, tune.Callback):
    """Gives the trials' updates to the writer and to Optuna. Tune calls it often, so it also watches the workers."""

    def __init__(
        self, search: Search, searcher: RunSearcher, groups: WorkerGroups, writer: RunWriter, connection: Connection
    ) -> None:
        self._search, self._searcher, self._groups, self._writer = search, searcher, groups, writer
        self._stop, self._progress, self._told_to_stop, self._polled = connection.stop, connection.progress, False, 0.0
        self.failures = Failures(writer.records, self._progress.notice, may_end=bool(search.run.stored_space.own))
        unfinished = [number for number, record in writer.records.items() if not record.finished]
        self._states = {number: last_checkpoint(search.run.files.trial(number)) for number in unfinished}

    def _poll(self) -> None:
        self._polled = time.monotonic()
        for update in self._groups.poll(self._searcher.unfinished() if self._search.last else math.inf):
            self._writer.update(update)
            self._searcher.study.report(update.record.number, update.rows, restarts=update.restarts)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._stop.error = self._stop.error or self._writer.error
        if self._stop() and not self._told_to_stop:
            self._told_to_stop = True
            self._groups.pool.stop.remote()
            if self._stop.signal:  # Said now, because `ray job stop` may not leave time for the end.
                self._progress.notice(f"Saving the running trials. To go on later: {self._stop.resume}")
        if self._stop() or time.monotonic() > self._polled + POLL_SECONDS:
            self._poll()
        if self._stop.overdue():
            raise _OverdueError

    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        record = self._searcher.record_of(trial.trial_id)
        self._groups.pool.add.remote(
            trial.trial_id, record.number, record.repeats, self._states.pop(record.number, None)
        )
        self._writer.update(TrialUpdate(record))

    def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **__: Any) -> None:
        self._groups.answered(trial.trial_id)
        if result["done"]:
            self._groups.pool.release.remote(trial.trial_id)
            self._poll()
            # One that could have gone on was stopped by the scheduler.
            status: Status = "pruned" if result["status"] == "running" else result["status"]
            cause, _, frames = result.get("cause", "").partition("\n")
            number, frames = self._searcher.record_of(trial.trial_id).number, with_source(frames)
            record = self._writer.finish(number, status, cause or None, frames or None)
            if references(self._search.run.stored_space) or "stalled" in cause:
                self.failures.ended(record)
                self._stop.error = self._stop.error or self.failures.fatal
            if record.finished:
                self._searcher.study.tell(record)
        if "best" in result:
            self._search.on_score()

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        self._stop.error = self._stop.error or f"Tune's own process keeps dying. See {self._search.run.files.logs}"


def run_trials(search: Search, groups: WorkerGroups, writer: RunWriter, connection: Connection) -> None:
    """Go on until the run has its trials, or the connection's `stop` says so. The last search ends the groups."""
    run, space, stop, progress = search.run, search.run.stored_space, connection.stop, connection.progress
    progress.doing("reading the earlier trials")
    earlier, open_ended = list(writer.records.values()), search.total is None
    curves = {number: [r for r in rows if "best" in r] for number, rows in run.files.histories(earlier).items()}
    study = Study(space, run.objective, writer.records, curves)
    share = 0.0 if "train.seed" in space.searched else space.search.retrain_share
    searcher = RunSearcher(
        study,
        search.starts,
        search.total or space.search.trials,
        stop,
        open_ended=open_ended,
        capacity=groups.count,
        budget=Budget(time.monotonic(), stop.deadline, share) if stop.deadline and (open_ended or share) else None,
        notice=progress.notice,
    )
    with stop.catching_signals(patiently=True), groups if search.last else nullcontext():
        recorder = _Recorder(search, searcher, groups, writer, connection)
        epochs, steps = space.values.get("train.epochs"), space.values.get("train.max_steps")
        progress.begin(SearchStatus(run.objective, search.total, earlier, epochs, stop.deadline, steps))
        try:
            with suppress(_OverdueError):
                asha = RunASHA(space, run.objective.direction, curves, searcher.record_of)
                _fit(search, searcher, asha, recorder, groups, connection.scratch)
        finally:
            writer.interrupt_running()
            writer.submit(lambda: run.files.journal.write_bytes(study.journal()))
            writer.flush(1, trials_only=True)
            progress.end()
    if not stop.signal:
        recorder.failures.raise_any()


def _fit(
    search: Search, searcher: RunSearcher, asha: RunASHA, recorder: _Recorder, groups: WorkerGroups, scratch: Path
) -> None:
    name = f"tune-{time.time_ns()}"
    # A trial that held a CPU would starve its own workers. Near the driver, it outlives any other node.
    placement = {"memory": 1 << 20, f"node:{ray.util.get_node_ip_address()}": 0.0001}
    tuner = tune.Tuner(
        tune.with_resources(_trainable(groups.pool), tune.PlacementGroupFactory([placement])),
        tune_config=tune.TuneConfig(
            search_alg=searcher,
            scheduler=asha,
            num_samples=-1,
            max_concurrent_trials=groups.plan.concurrent,
            reuse_actors=True,
            trial_name_creator=lambda trial: f"trial_{searcher.record_of(trial.trial_id).number:04}",
            trial_dirname_creator=lambda trial: f"{searcher.record_of(trial.trial_id).number:04}",
        ),
        run_config=tune.RunConfig(
            name=name,
            storage_path=str(scratch),
            verbose=0,
            failure_config=tune.FailureConfig(max_failures=10),
            callbacks=[recorder, *search.callbacks],
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        ),
    )
    try:
        tuner.fit()
    except tune.TuneError as error:
        raise error.__cause__ or RunError(f"Tune failed: {error}") from None
    finally:
        if search.callbacks:  # Tune's file loggers write into its own folders for the trials.
            for folder in (scratch / name).glob("[0-9]*"):
                if any(folder.iterdir()):
                    shutil.copytree(folder, search.run.files.logs.local / "tune" / folder.name, dirs_exist_ok=True)
