"""A run's Optuna study, rebuilt from the trials' records so that no crash can leave the two in disagreement."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import optuna
from optuna.storages import JournalStorage
from optuna.storages.journal import BaseJournalBackend
from optuna.trial import TrialState

from raytrain_neuro.data.keys import keyed_seed
from raytrain_neuro.results.records import TrialRecord
from raytrain_neuro.search.sampler import STEPS, CurveSampler
from raytrain_neuro.spaces.space import Space
from raytrain_neuro.training.objective import Direction

NAME = "raytrain-neuro"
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
    """Knows trials by their number in the run."""

    def __init__(self, space: Space, direction: Direction, records: Sequence[TrialRecord], curves: Curves) -> None:
        # A resumed search with the first one's seed would suggest the same trials again.
        seed = keyed_seed(space.values["train.seed"], "sampler", len(records)) % 2**32
        self._searched, self._journal = space.searched, _Journal()
        self.optuna = optuna.create_study(
            storage=JournalStorage(self._journal),
            sampler=CurveSampler(space.rungs(), seed=seed, random_trials=space.search.random_trials),
            study_name=NAME,
            direction="maximize" if direction == "max" else "minimize",
        )
        self._open: dict[int, tuple[optuna.Trial, set[int]]] = {}
        for record in records:
            self.ask(record.number, record.params)
            for row in curves[record.number]:
                self.report(record.number, row)
            if record.finished:
                self.tell(record.number, record.status, record.objective)

    def ask(self, number: int, fixed: Mapping[str, Any] | None = None) -> dict[str, Any]:
        if fixed:
            self.optuna.enqueue_trial(dict(fixed))
        trial = self.optuna.ask()
        self._open[number] = (trial, set())
        return {key: dimension.suggest(trial, key) for key, dimension in self._searched.items()}

    def report(self, number: int, row: Mapping[str, float]) -> None:
        trial, reported = self._open[number]
        if (step := round(row["progress"] * STEPS)) not in reported:
            reported.add(step)
            trial.report(row["best"], step)

    def tell(self, number: int, status: str, objective: float | None) -> None:
        trial, _ = self._open.pop(number)
        trial.set_user_attr("status", status)
        if status == "completed":
            self.optuna.tell(trial, objective)
        else:
            self.optuna.tell(trial, state=TrialState.FAIL if status == "failed" else TrialState.PRUNED)

    def journal(self) -> bytes:
        """In the format of Optuna's `JournalFileBackend`."""
        return "".join(json.dumps(log) + "\n" for log in self._journal.logs).encode()
