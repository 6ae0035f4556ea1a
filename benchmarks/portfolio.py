"""Picks a space's defaults and starts from recorded trials, so that they complement each other.

    python benchmarks/portfolio.py CURVES.jsonl ... [--size 4]

Each file is one recording's, from record_curves.py. A setting's regret on a recording is the share by which it trails
the best there. Each pick lowers the mean, over recordings, of the least regret so far plus a part of the mean regret,
since an ensemble also needs its other members to be good. The picks are judged by leaving each recording out.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import yaml

MEAN_PART = 0.25


def picks(regrets: np.ndarray, size: int) -> list[int]:
    """Of (recordings, settings) regrets."""
    chosen: list[int] = []

    def cost(setting: int) -> float:
        own = regrets[:, [*chosen, setting]]
        return float(own.min(1).mean() + MEAN_PART * own.mean())

    while len(chosen) < size:
        chosen.append(min((one for one in range(regrets.shape[1]) if one not in chosen), key=cost))
    return chosen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("curves", type=Path, nargs="+")
    parser.add_argument("--size", type=int, default=4)
    options = parser.parse_args()
    recorded = [[json.loads(line) for line in path.read_text().splitlines()] for path in options.curves]
    settings = [one["params"] for one in min(recorded, key=len)]
    best = np.array(
        [[max((y for _, y in one["curve"]), default=0) for one in each[: len(settings)]] for each in recorded]
    )
    regrets = (1 - best / best.max(1, keepdims=True)).clip(max=1)
    random = np.random.default_rng(0)
    for place, path in enumerate(options.curves):
        own, unseen = regrets[place], picks(np.delete(regrets, place, 0), options.size)
        drawn = np.mean([random.choice(own, options.size, replace=False).min() for _ in range(1000)])
        print(f"{path.stem}, left out: {own[unseen].min():.1%}, first pick {own[unseen[0]]:.1%}, random {drawn:.1%}")
    first, *others = (settings[one] for one in picks(regrets, options.size))
    starts = [{key: value for key, value in one.items() if value != first[key]} for one in others]
    print(yaml.safe_dump({"defaults": first, "starts": starts}, default_flow_style=None, width=116, sort_keys=False))


if __name__ == "__main__":
    main()
