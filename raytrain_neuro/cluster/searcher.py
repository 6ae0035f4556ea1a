"""Optuna as Tune's searcher."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ray.tune.search import Searcher

from raytrain_neuro.results.records import TrialRecord
from raytrain_neuro.search.budget import Budget
from raytrain_neuro.search.study import Study


class NotPickled:
    """Tune pickles its settings for a snapshot. We never read that, since the run folder is what resumes."""

    def __reduce__(self) -> tuple[Any, ...]:
        return object, ()


class RunSearcher(NotPickled, Searcher):
    """Hands out the unfinished trials first, then `starts`, then Optuna's suggestions.

    Ray's `OptunaSearch` can't replay a run, and would tell Optuna that a pruned trial was complete.

    Args:
        total: The run's number of trials, which `open_ended` lifts once a trial has worked.
        capacity: How many trials have workers. One that would only wait is better chosen later.
        budget: Set if a time budget ends the search.
        notice: Is told when a range widens.

    Attributes:
        running: The records of the trials that Tune has, by its ids.
    """

    def __init__(
        self,
        study: Study,
        records: Sequence[TrialRecord],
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
        self._study, self._starts, self._stopping, self._open_ended = study, starts, stopping, open_ended
        self._capacity, self._budget, self._notice = capacity, budget, notice
        self._waiting = [record for record in records if not record.finished]
        used = {record.number for record in records}
        self._numbers = (number for number in itertools.count() if number not in used)
        self._left: float = total - len(records)
        self.running: dict[str, TrialRecord] = {}
        for record in records:
            self._note(record.status)

    def _note(self, status: str) -> None:
        if self._open_ended and status in ("completed", "pruned"):
            self._left = math.inf  # Only now: a search whose trials all fail mustn't use up its budget.

    def unfinished(self) -> float:
        """How many trials are running or may yet start."""
        return math.inf if self._open_ended else len(self.running) + len(self._waiting) + max(0, self._left)

    def suggest(self, trial_id: str) -> Any:
        if self._stopping():
            return Searcher.FINISHED
        if len(self.running) >= max(1, self._capacity()):
            return None
        if self._waiting:
            record = self._waiting.pop(0)
        elif self._left > 0:
            record, self._left = self._new_trial(next(self._numbers)), self._left - 1
        else:
            # Tune never asks again after FINISHED, and a running trial may yet lift the limit.
            return None if self._open_ended and self.running else Searcher.FINISHED
        self.running[trial_id] = record
        return dict(record.params)

    def _new_trial(self, number: int) -> TrialRecord:
        study, budget, before = self._study, self._budget, self._study.space.searched
        records = list(study.records.values())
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

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        if "best" in result:
            self._study.report(self.running[trial_id].number, result)

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        if result and (status := final_status(result)) != "interrupted":
            self.on_trial_result(trial_id, result)
            outcome = {name: result[name] for name in ("seconds", "progress") if name in result}
            self._study.tell(
                self.running[trial_id].model_copy(update=outcome | {"status": status, "objective": result.get("best")})
            )
            self._note(status)
        del self.running[trial_id]


def final_status(result: Mapping[str, Any]) -> Any:
    """Of a trial that Tune has ended. One that could have gone on was stopped by the scheduler."""
    return "pruned" if result["status"] == "running" else result["status"]
