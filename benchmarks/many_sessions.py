"""The time of an MtM step with 1,000 sessions, against 20. Target: at most 1.2 times.

python benchmarks/many_sessions.py
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from raytrain_neuro.config.load import load_space
from raytrain_neuro.training.device import keep_freed_memory
from raytrain_neuro.training.loop import Loop, local_loop

UNITS, TRIALS, BINS, STEPS = 300, 32, 20, 100


def build(sessions: int, cache: Path) -> Loop:
    regions = np.resize(["a", "b", "c"], UNITS)
    data = {
        f"s{number}": {
            "counts": np.random.default_rng(number).poisson(0.1, (TRIALS, BINS, UNITS)).astype(np.uint8),
            "bin_size": 0.02,
            "regions": regions,
        }
        for number in range(sessions)
    }
    settings = {"data.val_fraction": 0.25, "data.test_fraction": 0.25, "train.epochs": 999, "train.validate_every": 999}
    space = load_space("mtm", settings)
    return local_loop(space.task_class, space.config(), data, cache)


def step_seconds(loop: Loop, steps: int) -> float:
    start = time.perf_counter()
    for _ in range(steps):
        loop.advance(pause=lambda: True)
    return (time.perf_counter() - start) / steps


def main() -> None:
    torch.set_num_threads(1)
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as cache:
        loops = [build(sessions, Path(cache)) for sessions in (20, 1000)]
        for loop in loops:
            loop.advance()  # The first epoch makes each session's optimiser state.
        few, many = np.median([[step_seconds(loop, STEPS) for loop in loops] for _ in range(8)], axis=0)
    print(f"20 sessions: {1000 * few:.2f} ms a step; 1,000 sessions: {1000 * many:.2f} ms; ratio {many / few:.2f}")


if __name__ == "__main__":
    main()
