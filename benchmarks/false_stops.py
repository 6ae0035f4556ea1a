"""How often ASHA stops the trial that would have won, and what that costs.

    python benchmarks/false_stops.py CURVES.jsonl ...

It passes random draws of 32 of the trials that record_curves.py has kept through Tune's ASHA, for the `mtm` space's
rungs and some others. As in a search, the defaults and starts come first and are never stopped. It also gives the rank
correlation between the random trials' scores at the first rung and at their end, for each file.
"""

import itertools
import json
import sys
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

from raytrain_neuro.cluster.tuning import RunASHA
from raytrain_neuro.config.load import load_space
from raytrain_neuro.config.space import Space

ORDERS, TRIALS = 100, 32
Curve = list[tuple[float, float]]


def curves_in(path: Path, *, random: bool) -> list[Curve]:
    """The (progress, best score so far) of each random trial, or of each of the others."""
    records = [one for one in map(json.loads, path.read_text().splitlines()) if one["random"] == random]
    curves = [np.array(one["curve"]).T for one in records]
    return [list(zip(progress, np.maximum.accumulate(scores), strict=True)) for progress, scores in curves]


def pruned(curves: list[Curve], space: Space) -> tuple[float, float]:
    """The best score that the pruned search sees, and the share of the full search's steps that it trains."""
    asha, ends = RunASHA(space, "max", {}, {}.__getitem__), []
    for number, curve in enumerate(curves):
        stops = (one for one in curve if asha.decide(number, {"progress": one[0], "best": one[1]}) == asha.STOP)
        ends.append(next(stops, curve[-1]))
    return max(score for _, score in ends), sum(done for done, _ in ends) / sum(curve[-1][0] for curve in curves)


def correlation(curves: list[Curve], rung: float) -> float:
    early = [next((score for done, score in curve if done >= rung - 1e-9), curve[-1][1]) for curve in curves]
    return spearmanr(early, [curve[-1][1] for curve in curves]).statistic


def main() -> None:
    searches = [[curves_in(Path(path), random=one) for one in (False, True)] for path in sys.argv[1:]]
    search, random = load_space("mtm", budgeted=True).search, np.random.default_rng(0)
    ours = (search.first_rung, search.reduction_factor)
    for setting in sorted({ours, *itertools.product((0.03, 0.1, 0.15, 0.2), (3, 4))}):
        space = load_space("mtm", {"search.first_rung": setting[0], "search.reduction_factor": setting[1]})
        lost, trained = [], []
        for first, recorded in searches * ORDERS:
            curves = first + [recorded[place] for place in random.permutation(len(recorded))[: TRIALS - len(first)]]
            best, share = pruned(curves, space)
            lost.append(1 - best / max(curve[-1][1] for curve in curves))
            trained.append(share)
        print(
            f"first rung {setting[0]:g}, factor {setting[1]:g}{' (mtm)' if setting == ours else ''}: "
            f"the winner is stopped in {np.mean(np.array(lost) > 0):.0%} of searches, the best score falls by "
            f"{np.mean(lost):.2%} on average, and {np.mean(trained):.0%} of the steps are trained. Correlation:",
            *(f"{correlation(recorded, setting[0]):.2f}" for _, recorded in searches),
        )


if __name__ == "__main__":
    main()
