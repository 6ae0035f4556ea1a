"""The wall time of a trial in a search of 1,000, against that in its first 20. Target: at most 1.2 times.

    python benchmarks/many_trials.py [--trials 1000]

The trials are a few steps of the `mtm` space, with its sampler and pruning, so the search itself is most of the time.
"""

import argparse
import tempfile

import numpy as np

import raytrain_neuro

FEW = 20
SETTINGS = {"train.epochs": 2, "train.validate_every": 1, "search.baselines": False}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    trials = parser.parse_args().trials
    data = {"s": {"counts": np.random.default_rng(0).poisson(0.3, (100, 20, 30)), "bin_size": 0.02}}
    with tempfile.TemporaryDirectory() as out:
        options = {"trials": trials, "concurrent": 1, "threads": 1, "overrides": SETTINGS, "progress": False}
        run = raytrain_neuro.tune("mtm", data=data, out=out, **options)
        each, training = np.diff(run.history.groupby("trial")["time"].max()), run.trials.seconds.mean()
    few = each[: FEW - 1].mean()
    print(
        f"a trial of the first {FEW}: {few:.3f} s; of all {trials}: {each.mean():.3f} s; ratio {each.mean() / few:.2f}"
    )
    print(f"of the last 100: {each[-100:].mean():.3f} s; the trial itself is {training:.3f} s")
    print("by tenths of the search:", *(f"{part.mean():.3f}" for part in np.array_split(each, 10)))


if __name__ == "__main__":
    main()
