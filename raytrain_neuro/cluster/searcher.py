"""Optuna as Tune's searcher, with the run folder as its memory."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import optuna
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend
from optuna.trial import TrialState
from ray.tune.search import Searcher
from ray.tune.search.optuna import OptunaSearch

from raytrain_neuro.cluster.sampler import STEPS, CurveSampler
from raytrain_neuro.data.keys import keyed_seed
from raytrain_neuro.results.records import TrialRecord
from raytrain_neuro.results.run import Run

STUDY = "raytrain-neuro"


class _NoLock:
    """The run folder's lock already keeps other writers out, and unlike the journal's it can't go stale."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


class RunSearcher(OptunaSearch):
    """Hands out the unfinished trials first, then `starts`, then Optuna's suggestions.

    The journal is rebuilt from the trials' records, so no crash can leave the two in disagreement.
    """

    def __init__(
        self, run: Run, starts: Sequence[Mapping[str, Any]], total: int | None, stopping: Callable[[], bool]
    ) -> None:
        self._run, self._starts, self._stopping = run, starts, stopping
        self._open_ended = total is None
        self._total: float = total or run.stored_space.search.trials
        self._searched = run.stored_space.searched
        records = run.files.trial_records()
        run.files.journal.unlink(missing_ok=True)
        # A resumed search with the first one's seed would suggest the same trials again.
        seed = keyed_seed(run.stored_space.values["train.seed"], "sampler", len(records)) % 2**32
        sampler = CurveSampler(run.stored_space.rungs(), seed=seed, random_trials=run.stored_space.search.random_trials)
        storage = JournalStorage(JournalFileBackend(str(run.files.journal), lock_obj=_NoLock()))  # type: ignore[arg-type]
        super().__init__(
            self._draw, "objective", run.objective.direction, sampler=sampler, study_name=STUDY, storage=storage
        )
        self._unsettled: dict[int, set[int]] = {}  # The steps that Optuna has heard of, by trial.
        self._asked: list[optuna.Trial] = []
        for record in records:
            self._ask(record.params)
            self.settle(record)
        self._waiting = [record.number for record in records if not record.finished]

    def _draw(self, trial: optuna.Trial) -> None:
        for key, dimension in self._searched.items():
            dimension.suggest(trial, key)

    def _ask(self, fixed: Mapping[str, Any] | None) -> optuna.Trial:
        if fixed:
            self._ot_study.enqueue_trial(dict(fixed))
        self._unsettled[len(self._asked)] = set()
        self._asked.append(trial := self._ot_study.ask())
        self._draw(trial)
        return trial

    def suggest(self, trial_id: str) -> Any:
        number = len(self._asked)
        if self._stopping():
            return Searcher.FINISHED
        if not self._waiting and number >= self._total:
            # Tune never asks again after FINISHED, and a running trial may yet lift the limit.
            return None if self._open_ended and self._unsettled else Searcher.FINISHED
        if self._waiting:
            return {"number": self._waiting.pop(0)}
        for running in self._unsettled:
            self._report_curve(running)
        trial = self._ask(self._starts[number] if number < len(self._starts) else None)
        self._run.files.trial(number).write(TrialRecord(number=number, params=trial.params))
        return {"number": number}

    def settle(self, record: TrialRecord) -> None:
        """Tell Optuna how a trial ended."""
        trial = self._asked[record.number]
        if not record.finished:
            return
        if record.status in ("completed", "pruned"):
            self._report_curve(record.number)
            if self._open_ended:
                self._total = math.inf  # Only now: a search whose trials all fail mustn't use up its budget.
        del self._unsettled[record.number]
        trial.set_user_attr("status", record.status)
        if record.status == "completed":
            self._ot_study.tell(trial, record.objective)
        elif record.status == "failed":
            self._ot_study.tell(trial, state=TrialState.FAIL)
        else:
            self._ot_study.tell(trial, state=TrialState.PRUNED)

    def _report_curve(self, number: int) -> None:
        reported = self._unsettled[number]
        for step, best in {round(done * STEPS): best for done, best in best_so_far(self._run, number)}.items():
            if step not in reported:
                reported.add(step)
                self._asked[number].report(best, step)

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        """The curves are read from the run folder instead."""

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        """`settle` does this, once the run folder has the outcome."""

    def save(self, checkpoint_path: str) -> None:
        raise NotImplementedError  # Tune takes this to mean that there is nothing to snapshot.


def best_so_far(run: Run, number: int) -> list[tuple[float, float]]:
    """(progress, objective) at each validation, as the trial reported them."""
    rows = run.files.trial(number).history()
    return [(row["progress"], row["best"]) for row in rows if "best" in row]
