"""How 10 GB of prepared data trains, and how preparation grows with ten times the data.

    python benchmarks/large_data.py [--gigabytes 10]

Targets: a worker stays within 3 GB, at 85% or more of the speed with every block in memory. Preparation takes at most
12 times as long as for a tenth of the data, and under 1.5 times the driver's peak memory. This needs twice the data's
size on disk, and the comparison needs its size in memory.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

import raytrain_neuro
from raytrain_neuro.data.store import CacheFiles, Store
from raytrain_neuro.search.progress import Progress
from raytrain_neuro.training.device import keep_freed_memory
from raytrain_neuro.training.loop import Loop

SESSIONS, BINS, UNITS = 40, 50, 1000
WARM_UP, STEPS = 300, 1000


def peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


class Timing(raytrain_neuro.Callback):
    def __init__(self, steps: int) -> None:
        self._steps, self._times = steps, {}

    def on_step(self, loop: Loop) -> None:
        self._times[loop.step] = time.perf_counter()
        if loop.step == self._steps:
            loop.request_stop()

    def on_report(self, loop: Loop, row: dict[str, float]) -> None:
        first = min(WARM_UP, loop.step - 1)
        row["steps_a_second"] = (loop.step - first) / (self._times[loop.step] - self._times[first])
        row["peak"] = peak_gigabytes()


class PreparationTime(Progress):
    def __init__(self) -> None:
        self.times: list[float] = []

    def doing(self, activity: str) -> None:
        if activity.startswith("preparing"):
            self.times.append(time.perf_counter())


class InMemory(CacheFiles):
    def block(self, path: str) -> pa.Table:
        return pa.ipc.open_file(Path(path).read_bytes()).read_all()


def through_ray(data: Path, out: Path, steps: int) -> dict[str, Any]:
    timing = {"use": f"{Path(__file__).absolute()}:Timing", "options": {"steps": steps}}
    settings = {"data.test_fraction": 0, "data.val_fraction": 0.01, "search.baselines": False}
    settings["data.keep_duplicates"] = True  # Every session has the same units, in another order.
    progress = PreparationTime()
    options = {"threads": 1, "overrides": settings | {"train.callbacks": [timing]}, "progress": progress}
    row = raytrain_neuro.train("mtm", data=data, out=out, **options).history.iloc[-1].to_dict()
    return row | {"preparation": progress.times[-1] - progress.times[0], "driver": peak_gigabytes()}


def in_memory(out: Path) -> dict[str, float]:
    torch.set_num_threads(1)
    keep_freed_memory()
    run = raytrain_neuro.load_run(out, trusted=True)
    store = Store(run.store().folders, InMemory())
    size = sum(store.cache[path].bytes for data in store for paths in data.block_paths.values() for path in paths)
    return Loop(run.task(), store).run().history[-1] | {"gigabytes": size / 1e9}


def in_a_process(function: Any, *arguments: Any) -> dict[str, Any]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=10)
    trials = int(parser.parse_args().gigabytes * 1e9 / (SESSIONS * BINS * UNITS))
    with tempfile.TemporaryDirectory() as name:
        folder, counts = Path(name), np.random.default_rng(0).poisson(0.1, (500, BINS, UNITS)).astype(np.uint8)
        for number in range(SESSIONS):
            rolled = np.resize(np.roll(counts, number, axis=2), (trials, BINS, UNITS))
            np.savez(folder / f"s{number % 10}-{number}.npz", counts=rolled, bin_size=0.02)
        small = in_a_process(through_ray, folder / "s0-*.npz", folder / "small", 2)
        large = in_a_process(through_ray, folder / "s*.npz", folder / "large", WARM_UP + STEPS)
        held = in_a_process(in_memory, folder / "large")
    ours, theirs, few, many = (
        one[key] for key, *pair in (("steps_a_second", large, held), ("preparation", small, large)) for one in pair
    )
    print(f"{held['gigabytes']:.1f} GB: {ours:.1f} steps a second, against {theirs:.1f} in memory: {ours / theirs:.0%}")
    print(f"the worker's peak resident memory: {large['peak']:.2f} GB")
    print(f"preparation: {few:.0f} s, and {many:.0f} s for ten times the data: {many / few:.1f} times")
    print(f"the driver's peak memory: {large['driver'] / small['driver']:.2f} times")


if __name__ == "__main__":
    main()
