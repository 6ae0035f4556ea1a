"""How busy one driver keeps many concurrent trials, which only sleep and report. Target: 95% with 32.

    python benchmarks/many_workers.py [--concurrent 32] [--seconds 1] [--megabytes 0]

Each trial reports 20 times, and with --megabytes saves a checkpoint of that size every 10 s. The CPUs are logical
ones. The figures are from when every worker has started until the last trial has. Linux only.
"""

import argparse
import os
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
import torch

import raytrain_neuro
from raytrain_neuro.cluster import private_ray

REPORTS, ROUNDS = 20, 5


def sleeper(config: dict) -> Iterator[dict[str, float]]:
    if config["megabytes"]:
        raytrain_neuro.register_for_checkpointing(torch.nn.Linear(250_000, config["megabytes"], bias=False))
    for _ in range(REPORTS):
        time.sleep(config["seconds"])
        yield {"score": config["x"], "worker": os.getpid()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--concurrent", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=1)
    parser.add_argument("--megabytes", type=int, default=0)
    options = parser.parse_args()
    samples: list[tuple[float, ...]] = []

    def sample() -> None:
        while True:
            machine = psutil.cpu_times()
            samples.append((time.time(), time.process_time(), machine.user + machine.nice + machine.system))
            time.sleep(0.5)

    threading.Thread(target=sample, daemon=True).start()
    with tempfile.TemporaryDirectory() as folder:
        # The private Ray's process then counts so many cores.
        Path(folder, "sitecustomize.py").write_text(
            f"import os, sys\nif {private_ray.__name__!r} in sys.orig_argv:\n"
            f"    os.sched_getaffinity = lambda _: range({options.concurrent})\n"
        )
        sys.path.insert(0, folder)
        os.environ["SLURM_MEM_PER_NODE"] = "8000"  # For a small object store.
        space = {"x": {"low": 0.0, "high": 1.0, "default": 0.5}, "seconds": options.seconds}
        settings = {"train.epochs": REPORTS, "search.prune": False, "train.checkpoint_every_seconds": 10}
        run = raytrain_neuro.tune(
            space | {"megabytes": options.megabytes},
            trainer=sleeper,
            metric="score",
            mode="max",
            overrides=settings,
            progress=False,
            out=f"{folder}/run",
            trials=ROUNDS * options.concurrent,
            concurrent=options.concurrent,
        )
        rows = run.history
    start, end = rows.groupby("worker").time.min().max(), rows.groupby("trial").time.min().max()
    reports, (times, *used) = rows.time.between(start, end).sum(), np.array(samples).T
    driver, machine = (1e3 * np.ptp(np.interp([start, end], times, one)) / reports for one in used)
    print(f"the slots are {reports * options.seconds / (end - start) / options.concurrent:.1%} busy")
    print(f"a report takes {driver:.1f} ms of the driver's CPU time, and {machine:.1f} ms of the machine's")


if __name__ == "__main__":
    main()
