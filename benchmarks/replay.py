"""Searches on two workers, replayed over the curves that record_curves.py has kept, for ten seeds a recording.

    python benchmarks/replay.py samplers|time CURVES.jsonl ... [--seeds 10] [--set KEY=VALUE ...]

A Gaussian process over the recorded trials gives any setting's score, a forest the shape of its curve, and a regression
its cost. Searches start from random values. `samplers` compares the values of `search.sampler` under ASHA, in
the time of 15 average trials. `time` gives how much sooner we come within 2% of the best of 32 unpruned TPE trials,
each in a plain loop in a fresh Tune process (target: 10 times), and than TPE with Hyperband on our own loop without Ray
(target: 2). Every side pays for its start.
"""

import argparse
import heapq
import itertools
import json
import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, get_args

import numpy as np
import optuna
from record_curves import SETTINGS
from scipy import stats
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score
from sklearn.model_selection import cross_val_predict

from raytrain_neuro.cluster.tuning import RunASHA
from raytrain_neuro.config.keys import parse_assignments
from raytrain_neuro.config.load import load_space
from raytrain_neuro.config.space import SearchConfig
from raytrain_neuro.data.seeds import keyed_generator, keyed_seed
from raytrain_neuro.metrics.confidence import interval
from raytrain_neuro.search.study import Study

SPACE, SHIPPED, GRID = load_space("mtm", SETTINGS), load_space("mtm"), np.linspace(0.05, 1, 20)
WORKERS, UNPRUNED_TRIALS, AVERAGE_TRIALS, WITHIN = 2, 32, 15, 0.02
# Seconds until Ray is up, until a process can train, and until our workers can. The second worker's is an estimate.
RAY_START, PROCESS_START, OUR_STARTS = 7, 8, (21, 36)
Params = dict[str, Any]


class Recorded:
    def __init__(self, path: Path) -> None:
        trials = [json.loads(line) for line in path.read_text().splitlines()]
        places, costs = [self._place(one["params"]) for one in trials], [one["seconds"] for one in trials]
        curves = np.array([np.interp(GRID, *np.array(one["curve"]).T) for one in trials])
        curves = np.maximum.accumulate(curves, axis=1)
        # It models the scores' ranks, so that a few failures don't set the noise, and no score exceeds a real one.
        best = curves[:, -1]
        ranks = stats.norm.ppf((stats.rankdata(best) - 0.5) / len(best))
        self._quantiles = np.sort(ranks), np.sort(best)
        process = GaussianProcessRegressor(ConstantKernel() * Matern(2, (0.5, 30), 2.5) + WhiteKernel(0.05, (0.01, 1)))
        fit = r2_score(ranks, cross_val_predict(process, places, ranks, cv=10))
        self._rank = process.fit(places, ranks)
        self._noise = math.sqrt(process.kernel_.k2.noise_level)
        self._shape = ExtraTreesRegressor(50, random_state=0).fit(places, curves - best[:, None])
        self._cost, self.mean_seconds = Ridge(0.1).fit(places, np.log(costs)), np.mean(costs)
        print(f"{path.stem}: {len(trials)} trials of {self.mean_seconds:.0f} s; held-out R² of the rank {fit:.2f}")

    @staticmethod
    def _place(params: Params) -> list[float]:
        pairs = [(one, params[key]) for key, one in SPACE.searched.items()]
        return [one.choices.index(value) if one.choices else one.share(value) for one, value in pairs]

    def validations(self, params: Params) -> Iterator[dict[str, float]]:
        place, epochs, every = [self._place(params)], params["train.epochs"], SPACE.values["train.validate_every"]
        luck = keyed_generator(json.dumps(params, sort_keys=True)).normal(0, self._noise)
        curve = np.interp(self._rank.predict(place)[0] + luck, *self._quantiles) + self._shape.predict(place)[0]
        seconds = math.exp(self._cost.predict(place)[0])
        for epoch in [*range(every, epochs, every), epochs]:
            progress = epoch / epochs
            yield {"progress": progress, "best": float(np.interp(progress, GRID, curve)), "seconds": seconds * progress}


class Ours:
    starts = OUR_STARTS

    def __init__(self, seed: int, defaults: bool = False, **settings: Any) -> None:
        self._first = dict(enumerate(SHIPPED.first_trials() if defaults else []))
        settings |= {"search.starts": SHIPPED.search.starts} if defaults else {}
        space = load_space("mtm", SETTINGS | {"train.seed": seed} | settings)
        self._study = Study(space, space.objective, {}, {})
        self._asha = RunASHA(SimpleNamespace(stored_space=space, objective=space.objective), {}, {})

    def seconds(self, training: float) -> float:
        return training

    def ask(self, number: int) -> Params:
        return self._study.ask(number, self._first.get(number)).params

    def ends(self, number: int, row: dict[str, float]) -> bool:
        self._study.report(number, [row])
        status = "completed" if row["progress"] == 1 else "pruned" if self._asha.decide(number, row) == "STOP" else None
        if status:
            self._study.tell(
                self._study.records[number].model_copy(update={"status": status, "objective": row["best"]})
            )
        return bool(status)


class Hyperband:
    starts = (PROCESS_START,) * WORKERS

    def __init__(self, seed: int, pruner: optuna.pruners.BasePruner | None = None) -> None:
        name, self._trials = f"{type(self).__name__} {seed}", {}
        self._study = optuna.create_study(
            study_name=name,
            direction="maximize",
            sampler=optuna.samplers.TPESampler(seed=keyed_seed(seed, name) % 2**32),
            pruner=pruner or optuna.pruners.HyperbandPruner(10, 100),
        )

    def seconds(self, training: float) -> float:
        return training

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


class Unpruned(Hyperband):
    starts = (RAY_START,) * WORKERS

    def __init__(self, seed: int, slowdown: float) -> None:
        super().__init__(seed, optuna.pruners.NopPruner())
        self._slowdown = slowdown

    def seconds(self, training: float) -> float:
        return PROCESS_START + self._slowdown * training


def search(side: Ours | Hyperband, recorded: Recorded, trials: int | None = None) -> Iterator[tuple[float, float]]:
    """(seconds, score) for each validation, in order."""
    numbers, due = iter(range(trials)) if trials else itertools.count(), []

    def schedule(started: float, number: int, rows: Iterator[dict[str, float]]) -> None:
        row = next(rows)
        heapq.heappush(due, (started + side.seconds(row["seconds"]), number, started, row, rows))

    def start(now: float) -> None:
        for number in itertools.islice(numbers, 1):
            schedule(now, number, recorded.validations(side.ask(number)))

    for ready in side.starts:
        start(ready)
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
    seconds, found = (sum(OUR_STARTS) + AVERAGE_TRIALS * recorded.mean_seconds) / WORKERS, {}
    for name in get_args(SearchConfig.model_fields["sampler"].annotation):
        searches = (search(Ours(seed, **{"search.sampler": name}), recorded) for seed in range(seeds))
        found[name] = np.array([max(score for _, score in until(seconds, points)) for points in searches])
    for name, scores in found.items():
        gains = scores - found["tpe"]
        low, high = interval(gains) or (np.nan, np.nan)
        print(f"  {name}: {scores.mean():.4f}, {gains.mean():.4f} ({low:.4f} to {high:.4f}) above tpe", flush=True)


def ratios_of_time(recorded: Recorded, seed: int, options: argparse.Namespace) -> list[float]:
    """A side that isn't there when the unpruned search ends counts as arriving then if theirs, and never if ours."""
    unpruned = list(search(Unpruned(seed, options.plain), recorded, UNPRUNED_TRIALS))
    best, whole = max(score for _, score in unpruned), unpruned[-1][0]

    def arrival(points: Any, never: float) -> float:
        return next((now for now, score in until(whole, points) if score >= best - WITHIN * abs(best)), never)

    ours = arrival(search(Ours(seed, options.defaults, **parse_assignments(options.set)), recorded), math.inf)
    return [arrival(theirs, whole) / ours for theirs in (unpruned, search(Hyperband(seed), recorded))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", choices=["samplers", "time"])
    parser.add_argument("curves", type=Path, nargs="+")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--plain", type=float, default=3.0, help="a plain loop's time over ours, from step.py")
    parser.add_argument("--defaults", action="store_true", help="in `time`, begin with the space's own first trials")
    parser.add_argument("--set", nargs="+", default=[], help="for our side of `time`")
    options = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.simplefilter("ignore", ConvergenceWarning)  # The noise may be at its bound.
    ratios = []
    for recorded in map(Recorded, options.curves):
        if options.question == "samplers":
            compare_samplers(recorded, options.seeds)
        else:
            ratios += [ratios_of_time(recorded, seed, options) for seed in range(options.seeds)]
            print("  medians:", np.median(ratios[-options.seeds :], axis=0).round(2), flush=True)
    for side, values in zip(("unpruned", "Hyperband"), np.array(ratios).T, strict=False):
        spread = f"from {values.min():.1f} to {values.max():.1f}, and {(values < 3).sum()} of {len(values)} under 3"
        print(f"against {side}: a median of {np.median(values):.1f} times, {spread}")


if __name__ == "__main__":
    main()
