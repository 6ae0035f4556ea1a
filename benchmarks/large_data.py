"""How preparation grows with ten times the data, and how data larger than the object store trains.

    python benchmarks/large_data.py

Targets: preparation takes at most 12 times as long and under 1.5 times the driver's peak memory; data three times
the object store's size trains at 80% of the speed or more. Each measurement has a process and a Ray of its own.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

SESSIONS, SHAPE = 40, (160, 50, 1000)
SMALL_MEMORY_MB = 320  # A local Ray gives its object store a quarter of the allocation.


def measure(folder: Path, pattern: str, cache: str, train: bool) -> dict[str, float]:
    import raytrain_neuro
    from raytrain_neuro.cluster.connection import connected
    from raytrain_neuro.data.store import Store
    from raytrain_neuro.results.folder import RunFolder
    from raytrain_neuro.runner.progress import Progress
    from raytrain_neuro.runner.request import Compute
    from raytrain_neuro.runner.stopping import Stop
    from raytrain_neuro.spaces.load import load_space

    space, compute = load_space("mtm"), Compute(cache_dir=folder / cache)
    with connected(folder / "ray.log", compute, Stop()):
        from raytrain_neuro.cluster import datasets, nodes

        def prepare(files: list[Path]) -> datasets.SharedBlocks:
            sources = space.task_class.sources(files, space.config())
            return datasets.SharedBlocks(
                Store(datasets.prepare_sessions(space, sources, RunFolder(folder), compute, Stop(), Progress()))
            )

        prepare([])  # Ray's processes start here, outside the timing.
        start = time.perf_counter()
        size = prepare(sorted(folder.glob(pattern))).bytes
        result = {"seconds": time.perf_counter() - start, "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}
        result["times_the_store"] = size / nodes.smallest_object_store()
        if train:
            settings = {"train.epochs": 3, "train.validate_every": 9, "search.baselines": False}
            out = tempfile.mkdtemp(dir=folder)
            run = raytrain_neuro.train(
                "mtm", data=folder / pattern, out=out, cache_dir=folder / cache, overrides=settings, progress=False
            )
            result["epoch_seconds"] = float(run.history.seconds[1] - run.history.seconds[0])
    return result


def in_a_process(*arguments: object, **variables: str) -> dict[str, float]:
    command = [sys.executable, __file__, *map(str, arguments)]
    return json.loads(subprocess.check_output(command, env=os.environ | variables))


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, counts = Path(name), np.random.default_rng(0).poisson(0.1, SHAPE).astype(np.uint8)
        for number in range(SESSIONS):
            np.savez(folder / f"s{number % 10}-{number}.npz", counts=np.roll(counts, number, axis=2), bin_size=0.02)
        small = in_a_process(folder, "s0-*.npz", "small", "")
        large = in_a_process(folder, "s*.npz", "large", "train")
        tight = in_a_process(folder, "s*.npz", "large", "train", SLURM_MEM_PER_NODE=str(SMALL_MEMORY_MB))
    few, many, speed = small["seconds"], large["seconds"], large["epoch_seconds"] / tight["epoch_seconds"]
    print(f"preparation: {few:.1f} s, and {many:.1f} s for ten times the data: {many / few:.1f} times")
    print(f"the driver's peak memory: {large['peak'] / small['peak']:.2f} times")
    print(f"data {tight['times_the_store']:.1f} times the object store: {speed:.0%} of the speed")


if __name__ == "__main__":
    print(json.dumps(measure(Path(sys.argv[1]), *sys.argv[2:4], bool(sys.argv[4])))) if sys.argv[1:] else main()
