"""Chooses each trial's values: a run's Optuna study, rebuilt from its records, within the time budget."""

import json
import math
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import optuna
from optuna.samplers import BaseSampler
from optuna.storages import JournalStorage
from optuna.storages.journal import BaseJournalBackend
from optuna.trial import TrialState

from raytrain_neuro.config.space import Space
from raytrain_neuro.data.seeds import keyed_seed
from raytrain_neuro.runs.ranking import ranked, widened
from raytrain_neuro.runs.records import TrialRecord
from raytrain_neuro.training.config import Objective

# A trial may take this share of the time spent so far, or else a few times what the cheapest took.
GROWTH, START = 0.35, 3.0
LEADERS = 3
# Where a leader would take too long, a runner-up stands in if it trails by at most this share.
NEAR = 0.05
# Room for a trial to be slower than it was the first time.
MARGIN = 1.1
FEWEST_TIMED = 3
LENGTH_KEYS = ("train.max_steps", "train.epochs")


@dataclass(frozen=True)
class Budget:
    """The trials' time, from `start` to `deadline` by `time.monotonic`. Its last `final_share` is for the leaders."""

    start: float
    deadline: float
    final_share: float

    def in_final_part(self) -> bool:
        return self.deadline - time.monotonic() < self.final_share * (self.deadline - self.start)

    def longest_trial(self, records: Sequence[TrialRecord]) -> float:
        """In seconds, for a trial that starts now. It must end in time to be retrained."""
        now, costs = time.monotonic(), [one.seconds / one.progress for one in records if one.progress]
        left = self.deadline - now
        return min(
            max(GROWTH * (now - self.start), START * min(costs, default=math.inf)),
            left / 2 if self.final_share else left,
        )

    def repeat(
        self, number: int, records: Sequence[TrialRecord], space: Space, objective: Objective
    ) -> TrialRecord | None:
        """The leader with the fewest seeds, of those that there is time to train again."""
        by_number, seeds = {one.number: one for one in records}, Counter(one.original for one in records)
        order = dict.fromkeys(one.original for one in ranked(records, objective) if one.status == "completed")
        left = self.deadline - time.monotonic()
        leaders = [by_number[one] for one in list(order)[: 2 * LEADERS]]
        scores = [objective.signed(one.objective or 0) for one in leaders]
        leaders = [
            one
            for place, (one, score) in enumerate(zip(leaders, scores, strict=True))
            if one.seconds * MARGIN < left and (place < LEADERS or score >= scores[0] - NEAR * abs(scores[0]))
        ]
        if not leaders:
            return None
        chosen = min(leaders[:LEADERS], key=lambda one: seeds[one.number])
        return TrialRecord(number=number, params=chosen.params | own_seed(space, number), repeats=chosen.number)


def own_seed(space: Space, number: int) -> dict[str, int]:
    """A trial's, which follows from the run's. The first trial has the run's own, so that it is what `train` gives."""
    return {"train.seed": keyed_seed(space.values["train.seed"], "repeat", number) % 10**9} if number else {}


def shortened(params: dict[str, Any], space: Space, records: Sequence[TrialRecord], seconds: float) -> dict[str, Any]:
    """The values with fewer steps or epochs, if those are searched and the trial would take longer than `seconds`."""
    key = next((key for key in LENGTH_KEYS if key in params and space.searched[key].choices is None), None)
    timed = [one for one in records if one.progress and one.seconds]
    if not key or len(timed) < FEWEST_TIMED:
        return params

    def features(values: Mapping[str, Any]) -> list[float]:
        found: list[float] = []
        for name, dimension in space.searched.items():
            if name != key:
                value = values.get(name, space.values[name])
                found += [value == one for one in dimension.choices] if dimension.choices else [dimension.share(value)]
        return found

    # A ridge regression of the log cost of a step on the other values.
    tried = np.array([features(one.params) for one in timed], float)
    logs = np.log([one.seconds / one.progress / one.params[key] for one in timed])
    centred = tried - tried.mean(0)
    weights = np.linalg.solve(centred.T @ centred + 0.1 * np.eye(tried.shape[1]), centred.T @ (logs - logs.mean()))
    affordable = seconds / math.exp(logs.mean() + (features(params) - tried.mean(0)) @ weights)
    return params | {key: space.searched[key].nearest(min(params[key], affordable))}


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
        params = self._start(number, fixed)
        # One seed makes settings easier to compare, but its models make the same errors, which no mean removes.
        if space.search.ensembling:
            params = own_seed(space, number) | params
        self.records[number], self._curves[number] = TrialRecord(number=number, params=params), []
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
