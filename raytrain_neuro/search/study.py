"""A run's Optuna study, rebuilt from the trials' records so that no crash can leave the two in disagreement."""

import json
import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import optuna
from optuna.samplers import BaseSampler
from optuna.storages import JournalStorage
from optuna.storages.journal import BaseJournalBackend
from optuna.trial import TrialState

from raytrain_neuro.config.space import Space
from raytrain_neuro.data.keys import keyed_seed
from raytrain_neuro.runs.ranking import widened
from raytrain_neuro.runs.records import TrialRecord
from raytrain_neuro.search.budget import shortened
from raytrain_neuro.training.config import Objective

NAME = "raytrain-neuro"
# Optuna's steps are whole numbers, so progress is reported in thousandths.
STEPS = 1000
# By trial number, the rows of its history that have a `best` score.
Curves = Mapping[int, Sequence[Mapping[str, float]]]


class _Journal(BaseJournalBackend):
    """In memory, because an object store can't append."""

    def __init__(self) -> None:
        self.logs: list[dict[str, Any]] = []

    def read_logs(self, log_number_from: int) -> Iterable[dict[str, Any]]:
        return self.logs[log_number_from:]

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        self.logs += json.loads(json.dumps(logs))


class Study:
    """Knows trials by their number in the run.

    Attributes:
        records: The run's own, which its writer keeps up to date. The study adds each trial that it suggests.
        space: With its ranges as they are now.
        longest_trial: In seconds. A suggestion that would take longer gets fewer steps, where those are searched.
    """

    def __init__(self, space: Space, objective: Objective, records: dict[int, TrialRecord], curves: Curves) -> None:
        self._written, self.objective = space, objective
        self.records = records
        self._curves = {number: list(curves[number]) for number in records}
        self.longest_trial = math.inf
        self._rebuild(widened(space, list(records.values()), objective))

    def _rebuild(self, space: Space) -> None:
        """Optuna's samplers drop a key whose range has changed, so they get a study in which it never did."""
        # A resumed search with the first one's seed would suggest the same trials again.
        seed = keyed_seed(space.values["train.seed"], "sampler", len(self.records)) % 2**32
        self.space, self._journal = space, _Journal()
        self.optuna = optuna.create_study(
            storage=JournalStorage(self._journal),
            sampler=AdjustedSampler(space, seed, self._affordable),
            study_name=NAME,
            direction="maximize" if self.objective.direction == "max" else "minimize",
        )
        self._open: dict[int, tuple[optuna.Trial, set[int]]] = {}
        for number, record in list(self.records.items()):
            self._start(number, record.params)
            for row in self._curves[number]:
                self._report(number, row)
            if record.finished:
                self.tell(record)

    def _affordable(self, params: dict[str, Any]) -> dict[str, Any]:
        return (
            params
            if math.isinf(self.longest_trial)
            else shortened(params, self.space, list(self.records.values()), self.longest_trial)
        )

    def ask(self, number: int, fixed: Mapping[str, Any] | None = None) -> TrialRecord:
        if (space := widened(self._written, list(self.records.values()), self.objective)) != self.space:
            self._rebuild(space)
        self.records[number], self._curves[number] = TrialRecord(number=number, params=self._start(number, fixed)), []
        return self.records[number]

    def add(self, record: TrialRecord) -> None:
        """A trial whose values were chosen elsewhere."""
        self.ask(record.number, record.params)
        self.records[record.number] = record

    def _start(self, number: int, fixed: Mapping[str, Any] | None) -> dict[str, Any]:
        if fixed:
            self.optuna.enqueue_trial(dict(fixed))
        trial, values = self.optuna.ask(), dict(self.space.values)
        self._open[number] = (trial, set())
        for key, dimension in sorted(self.space.searched.items(), key=lambda entry: bool(entry[1].when)):
            if dimension.applies(values):
                values[key] = dimension.suggest(trial, key)
        return {key: values[key] for key in self.space.searched}

    def report(self, number: int, rows: Sequence[Mapping[str, float]], *, restarts: bool = False) -> None:
        """Tell Optuna of the validations in a running trial's new rows, which are all its rows if it `restarts`."""
        rows = [row for row in rows if "best" in row]
        if number in self._open:
            self._curves[number] = [*([] if restarts else self._curves[number]), *rows]
            for row in rows:
                self._report(number, row)

    def _report(self, number: int, row: Mapping[str, float]) -> None:
        trial, reported = self._open[number]
        if (step := round(row["progress"] * STEPS)) not in reported:
            reported.add(step)
            trial.report(row["best"], step)

    def tell(self, record: TrialRecord) -> None:
        self.records[record.number] = record
        trial, _ = self._open.pop(record.number)
        trial.set_user_attr("status", record.status)
        if record.status == "completed":
            self.optuna.tell(trial, record.objective)
        else:
            # Also for a failure: TPE ignores failed trials, and would suggest their values again and again.
            self.optuna.tell(trial, state=TrialState.PRUNED)

    def journal(self) -> bytes:
        """In the format of Optuna's `JournalFileBackend`."""
        return "".join(json.dumps(log) + "\n" for log in self._journal.logs).encode()


def _named(space: Space, seed: int) -> BaseSampler:
    name, random_trials = space.search.sampler, space.search.random_trials
    if name == "tpe":
        return optuna.samplers.TPESampler(seed=seed, n_startup_trials=random_trials, multivariate=True)
    if name == "gp":
        return optuna.samplers.GPSampler(seed=seed, n_startup_trials=random_trials)
    return optuna.samplers.RandomSampler(seed)


class AdjustedSampler(BaseSampler):
    """A space's sampler, whose suggestions pass through `adjust`."""

    def __init__(self, space: Space, seed: int, adjust: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            self._sampler, self._adjust = _named(space, seed), adjust

    def infer_relative_search_space(self, *arguments: Any) -> dict[str, Any]:
        return self._sampler.infer_relative_search_space(*arguments)

    def sample_relative(self, *arguments: Any) -> dict[str, Any]:
        return self._adjust(self._sampler.sample_relative(*arguments))

    def sample_independent(self, *arguments: Any) -> Any:
        return self._sampler.sample_independent(*arguments)
