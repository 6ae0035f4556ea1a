"""Searches on two workers, replayed over the curves that record_curves.py has kept, for ten seeds a recording.

    python benchmarks/replay.py samplers|time CURVES.jsonl ... [--seeds 10] [--set KEY=VALUE ...]

A forest of the recorded trials gives any setting's curve, and a regression its cost. No search starts from the
space's defaults. `samplers` compares the values of `search.sampler` under ASHA, in the time of 15 average trials.
`time` gives how much sooner we come within 2% of the best of 32 unpruned TPE trials in a plain loop (target: 10
times), and than TPE with Hyperband on our own loop (target: 2). Only our side pays for starting processes.
"""

import argparse
import heapq
import itertools
import json
import math
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, get_args

import numpy as np
import optuna
from record_curves import SETTINGS
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score

from raytrain_neuro.cluster.pruning import RunASHA
from raytrain_neuro.runner.bootstrap import interval
from raytrain_neuro.search.study import Study
from raytrain_neuro.spaces.assignments import parse_assignments
from raytrain_neuro.spaces.load import load_space
from raytrain_neuro.spaces.space import SearchConfig

SPACE, GRID = load_space("mtm", SETTINGS), np.linspace(0.05, 1, 20)
WORKERS, UNPRUNED_TRIALS, AVERAGE_TRIALS, WITHIN = 2, 32, 15, 0.02
Params = dict[str, Any]


class Recorded:
    def __init__(self, path: Path) -> None:
        trials = [json.loads(line) for line in path.read_text().splitlines()]
        places, costs = [self._place(one["params"]) for one in trials], [one["seconds"] for one in trials]
        curves = np.array([np.interp(GRID, *np.array(one["curve"]).T) for one in trials])
        curves = np.maximum.accumulate(curves, axis=1)
        # The check is on trials that a tree hasn't seen.
        check = ExtraTreesRegressor(200, bootstrap=True, oob_score=True, random_state=0).fit(places, curves[:, -1])
        self._forest = ExtraTreesRegressor(50, random_state=0).fit(places, curves)
        self._cost, self.mean_seconds = Ridge(0.1).fit(places, np.log(costs)), np.mean(costs)
        fit = r2_score(curves[:, -1], check.oob_prediction_)
        print(
            f"{path.stem}: {len(trials)} trials of {self.mean_seconds:.0f} s; held-out R² of the best score {fit:.2f}"
        )

    @staticmethod
    def _place(params: Params) -> list[float]:
        pairs = [(one, params[key]) for key, one in SPACE.searched.items()]
        return [one.choices.index(value) if one.choices else one.share(value) for one, value in pairs]

    def validations(self, params: Params) -> Iterator[dict[str, float]]:
        place, epochs, every = [self._place(params)], params["train.epochs"], SPACE.values["train.validate_every"]
        curve, seconds = self._forest.predict(place)[0], math.exp(self._cost.predict(place)[0])
        for epoch in [*range(every, epochs, every), epochs]:
            progress = epoch / epochs
            yield {"progress": progress, "best": float(np.interp(progress, GRID, curve)), "seconds": seconds * progress}


class Ours:
    def __init__(self, seed: int, **settings: Any) -> None:
        space = load_space("mtm", SETTINGS | {"train.seed": seed} | settings)
        self._study = Study(space, space.objective, [], {})
        self._asha = RunASHA(SimpleNamespace(stored_space=space, objective=space.objective), {}, {})

    def ask(self, number: int) -> Params:
        return self._study.ask(number).params

    def ends(self, number: int, row: dict[str, float]) -> bool:
        self._study.report(number, row)
        status = "completed" if row["progress"] == 1 else "pruned" if self._asha.decide(number, row) == "STOP" else None
        if status:
            self._study.tell(
                self._study.records[number].model_copy(update={"status": status, "objective": row["best"]})
            )
        return bool(status)


class Tpe:
    def __init__(self, seed: int, pruner: optuna.pruners.BasePruner) -> None:
        sampler, self._trials = optuna.samplers.TPESampler(seed=seed), {}
        self._study = optuna.create_study(study_name=str(seed), direction="maximize", sampler=sampler, pruner=pruner)

    def ask(self, number: int) -> Params:
        trial = self._trials[number] = self._study.ask()
        return {key: dimension.suggest(trial, key) for key, dimension in SPACE.searched.items()}

    def ends(self, number: int, row: dict[str, float]) -> bool:
        trial = self._trials[number]
        trial.report(row["best"], round(100 * row["progress"]))
        if row["progress"] == 1:
            self._study.tell(trial, row["best"])
        elif trial.should_prune():
            self._study.tell(trial, state=optuna.trial.TrialState.PRUNED)
        else:
            return False
        return True


def search(side: Ours | Tpe, recorded: Recorded, trials: int | None = None) -> Iterator[tuple[float, float]]:
    """(seconds, score) for each validation, in order."""
    numbers, due = iter(range(trials)) if trials else itertools.count(), []

    def schedule(started: float, number: int, rows: Iterator[dict[str, float]]) -> None:
        row = next(rows)
        heapq.heappush(due, (started + row["seconds"], number, started, row, rows))

    def start(now: float) -> None:
        for number in itertools.islice(numbers, 1):
            schedule(now, number, recorded.validations(side.ask(number)))

    for _ in range(WORKERS):
        start(0.0)
    while due:
        now, number, started, row, rows = heapq.heappop(due)
        yield now, row["best"]
        if side.ends(number, row):
            start(now)
        else:
            schedule(started, number, rows)


def until(seconds: float, points: Iterator[tuple[float, float]]) -> Iterator[tuple[float, float]]:
    return itertools.takewhile(lambda point: point[0] <= seconds, points)


def compare_samplers(recorded: Recorded, seeds: int) -> None:
    seconds, found = AVERAGE_TRIALS * recorded.mean_seconds / WORKERS, {}
    for name in get_args(SearchConfig.model_fields["sampler"].annotation):
        searches = (search(Ours(seed, **{"search.sampler": name}), recorded) for seed in range(seeds))
        found[name] = np.array([max(score for _, score in until(seconds, points)) for points in searches])
    for name, scores in found.items():
        gains = scores - found["tpe"]
        low, high = interval(list(gains[:, None])) or (np.nan, np.nan)
        print(f"  {name}: {scores.mean():.4f}, {gains.mean():.4f} ({low:.4f} to {high:.4f}) above tpe", flush=True)


def ratios_of_time(recorded: Recorded, seed: int, options: argparse.Namespace) -> list[float]:
    """A side that isn't there when the unpruned search ends counts as arriving then if theirs, and never if ours."""
    unpruned = list(search(Tpe(seed, optuna.pruners.NopPruner()), recorded, UNPRUNED_TRIALS))
    best, whole = max(score for _, score in unpruned), options.plain * unpruned[-1][0]

    def arrival(points: Any, never: float) -> float:
        return next((now for now, score in until(whole, points) if score >= best - WITHIN * abs(best)), never)

    slow, ours = (
        options.plain * arrival(unpruned, whole),
        arrival(search(Ours(seed, **parse_assignments(options.set)), recorded), math.inf),
    )
    expert = arrival(search(Tpe(seed, optuna.pruners.HyperbandPruner(10, 100)), recorded), whole)
    return [theirs / (ours + start) for theirs in (slow, expert) for start in (options.start, 0)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", choices=["samplers", "time"])
    parser.add_argument("curves", type=Path, nargs="+")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--plain", type=float, default=2.5, help="a plain loop's time over ours, from step.py")
    parser.add_argument("--start", type=float, default=36, help="our start-up in seconds, from trial_overhead.py")
    parser.add_argument("--set", nargs="+", default=[], help="for our side of `time`")
    options = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    ratios = []
    for recorded in map(Recorded, options.curves):
        if options.question == "samplers":
            compare_samplers(recorded, options.seeds)
        else:
            ratios += [ratios_of_time(recorded, seed, options) for seed in range(options.seeds)]
            print("  medians:", np.median(ratios[-options.seeds :], axis=0).round(2), flush=True)
    names = itertools.product(("unpruned", "Hyperband"), ("with", "without"))
    for (side, start), values in zip(names, np.array(ratios).T, strict=False):
        spread = f"from {values.min():.1f} to {values.max():.1f}, and {(values < 3).sum()} of {len(values)} under 3"
        print(f"against {side}, {start} our start-up: a median of {np.median(values):.1f} times, {spread}")


if __name__ == "__main__":
    main()
