"""Spends a time budget: cheap trials first, longer ones later, and then the leaders again on fresh seeds."""

import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raytrain_neuro.config.space import Space
from raytrain_neuro.data.keys import keyed_seed
from raytrain_neuro.runs.ranking import ranked
from raytrain_neuro.runs.records import TrialRecord
from raytrain_neuro.training.config import Objective

# A trial may take this share of the time spent so far, or else a few times what the cheapest took.
GROWTH, START = 0.35, 3.0
LEADERS = 3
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
        leaders = [by_number[one] for one in list(order)[: 2 * LEADERS] if by_number[one].seconds * MARGIN < left]
        if not leaders:
            return None
        chosen = min(leaders[:LEADERS], key=lambda one: seeds[one.number])
        seed = keyed_seed(space.values["train.seed"], "repeat", number) % 10**9
        return TrialRecord(number=number, params=chosen.params | {"train.seed": seed}, repeats=chosen.number)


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
