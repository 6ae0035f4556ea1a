"""ASHA on the share of a trial's planned steps, with the rungs of earlier commands."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from ray.tune.schedulers import ASHAScheduler, FIFOScheduler

from raytrain_neuro.cluster.searcher import NotPickled
from raytrain_neuro.results.records import TrialRecord
from raytrain_neuro.results.run import Run
from raytrain_neuro.search.study import Curves


class RunASHA(NotPickled, FIFOScheduler):
    """Shows ASHA each trial under its number in the run, so that a resumed one keeps its place on the rungs.

    The defaults and the starting points set the bar but are never pruned, so a search can't end below them. Nor is
    a repeat.
    """

    def __init__(self, run: Run, curves: Curves, running: Mapping[str, TrialRecord]) -> None:
        super().__init__()
        rungs, self._running = run.stored_space.rungs(), running
        self._spared = len(run.stored_space.first_trials())
        self._known: set[int] = set()
        self._asha = rungs and ASHAScheduler(
            time_attr="progress",
            metric="best",
            mode=run.objective.direction,
            max_t=rungs[-1] * (1 + 1e-9),
            grace_period=rungs[0],
            reduction_factor=run.stored_space.search.reduction_factor,
            stop_last_trials=False,
        )
        for number, curve in curves.items():
            for row in curve:
                self.decide(number, row)

    def decide(self, number: int, row: Mapping[str, Any]) -> str:
        if not self._asha:
            return self.CONTINUE
        trial = SimpleNamespace(trial_id=number)
        if number not in self._known:
            self._known.add(number)
            self._asha.on_trial_add(None, trial)
        decision = self._asha.on_trial_result(None, trial, row)
        return self.CONTINUE if number < self._spared else decision

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        record = self._running[trial.trial_id]
        return self.decide(record.number, result) if record.repeats is None else self.CONTINUE

    def on_trial_complete(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> None:
        """A trial that patience has ended still sets the bar at the rung that it reached."""
        if result.get("status") == "completed":
            self.on_trial_result(tune_controller, trial, result)
