"""How often `evaluate --by` finds the one region and time that have a label, and a false one. Target: at most 7%.

    python -m benchmarks.breakdown [--recordings 95] [--folds 5]

In each simulated recording, three regions drift alike over 200 trials, and one has the label for 0.1 s. Every other
recording's labels come in blocks, which drift can be mistaken for. A window that overlaps the 0.1 s isn't false.
"""

import argparse
import tempfile

import numpy as np
import torch

from tests import simulated
from tests.local_run import local_breakdown, local_run
from tests.loops import tiny


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recordings", type=int, default=95)
    parser.add_argument("--folds", type=int, default=5)
    options, outcomes = parser.parse_args(), []
    torch.set_num_threads(1)
    for seed in range(options.recordings):
        data = {"s": simulated.one_place(np.random.default_rng(seed), in_blocks=bool(seed % 2))}
        with tempfile.TemporaryDirectory() as out:
            run = local_run(out, tiny("decode"), data=data, overrides={"data.targets": "label", "train.epochs": 1})
            each = [
                local_breakdown(run, by, data, folds=options.folds, window=0.1)["rows"] for by in ("region", "time")
            ]
        regions, times = (
            {row.get("region", row.get("time")) for row in one if row["p_corrected"] < 0.05} for one in each
        )
        outcomes.append(["B" in regions, 0.25 in times, bool(regions - {"B"}), bool(times - {0.2, 0.25, 0.3})])
        print(seed, "no claim" if not each[0] else (sorted(regions), sorted(times)), flush=True)
    region, time, false_region, false_time = np.mean(outcomes, 0)
    print(f"found: the region in {region:.0%}, and the time in {time:.0%}")
    print(f"a false region in {false_region:.1%}, a false time in {false_time:.1%}, and either in", end=" ")
    print(f"{np.any(np.array(outcomes)[:, 2:], 1).mean():.1%}")


if __name__ == "__main__":
    main()
