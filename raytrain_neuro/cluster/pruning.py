"""ASHA on the share of a trial's planned steps, with the rungs of earlier commands."""

from types import SimpleNamespace
from typing import Any

from ray.tune.schedulers import ASHAScheduler, FIFOScheduler, TrialScheduler

from raytrain_neuro.cluster.searcher import best_so_far
from raytrain_neuro.results.run import Run


class RunASHA(ASHAScheduler):
    """Knows trials by their number in the run, so that a resumed one keeps its place on the rungs.

    The first `spared` trials set the bar but are never pruned, so a search can't end below its own defaults.
    """

    def __init__(self, run: Run, spared: int = 0) -> None:
        space, self._spared = run.stored_space, spared
        rungs = space.rungs()
        super().__init__(
            time_attr="progress",
            metric="objective",
            mode=run.objective.direction,
            max_t=rungs[-1] * (1 + 1e-9),
            grace_period=rungs[0],
            reduction_factor=space.search.reduction_factor,
            stop_last_trials=False,
        )
        for record in run.files.trial_records():
            for progress, objective in best_so_far(run, record.number):
                self._decide({"number": record.number, "progress": progress, "objective": objective})

    def _decide(self, result: dict[str, Any]) -> str:
        trial: Any = SimpleNamespace(trial_id=result["number"])
        self._trial_info[trial.trial_id] = self._brackets[0]
        decision = super().on_trial_result(None, trial, result)
        return self.CONTINUE if trial.trial_id < self._spared else decision

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        return self._decide(result)

    def on_trial_complete(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> None:
        """A trial that patience has ended still sets the bar at the rung that it reached."""
        if result.get("status") == "completed":
            self._decide(result)

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        """There is one bracket, so there is none to draw."""

    def on_trial_remove(self, tune_controller: Any, trial: Any) -> None:
        """Its results stay on the rungs."""


def scheduler_for(run: Run, *, spared: int = 0) -> TrialScheduler:
    return RunASHA(run, spared) if run.stored_space.rungs() else FIFOScheduler()
