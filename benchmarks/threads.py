"""What a second thread does to a step, on a quiet machine and beside a busy process, by the step's size.

python benchmarks/threads.py
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from raytrain_neuro.cluster.environment import WORKER

os.environ.update(WORKER)  # Before torch is loaded, as in a worker.

import torch

from raytrain_neuro.cluster.sizing import step_flops
from raytrain_neuro.config.load import load_space
from raytrain_neuro.training.device import keep_freed_memory
from raytrain_neuro.training.loop import Loop, local_loop

CASES = [("mtm", {}), ("mtm", {"model.width": 128}), ("mtm", {"model.width": 256, "model.layers": 2})]
CASES += [("vision", {}), ("cells", {}), ("snn", {})]


def speed_up(loop: Loop) -> float:
    steps = {1: 0, 2: 0}
    for threads in [1, 2] * 3:
        torch.set_num_threads(threads)
        end = time.perf_counter() + 0.5
        while time.perf_counter() < end:
            loop.train_step()
            steps[threads] += 1
    return steps[2] / steps[1]


def main() -> None:
    keep_freed_memory()
    for name, settings in CASES:
        space = load_space(name, settings | {"train.epochs": 10_000})
        with tempfile.TemporaryDirectory() as cache:
            loop = local_loop(space.task_class, space.config(), [], Path(cache))
            flops, quiet = step_flops(loop) / 1e9, speed_up(loop)
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
                busy = speed_up(loop)
                neighbour.kill()
        print(f"{name} {settings}: {flops:.2f} GFLOP a step; two threads are {quiet:.2f} times as fast, or {busy:.2f}")


if __name__ == "__main__":
    main()
