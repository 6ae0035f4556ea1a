"""When the first score comes, and what a later trial costs beyond its own training. Targets: 30 s, and 0.2 s.

    python benchmarks/trial_overhead.py [DATA]

The first score is timed from the start of `tune.py --space mtm`. Then short trials are run through Ray and again in
this process. Choosing the values, building the model, the checkpoints and the logs all count as overhead.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import raytrain_neuro
from raytrain_neuro.training.device import keep_freed_memory
from raytrain_neuro.training.loop import Loop

SETTINGS = {"train.epochs": 2, "train.validate_every": 1, "search.prune": False, "search.baselines": False}
TRIALS = 17


def first_score(data: list[str]) -> float:
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, Path(__file__).parents[1] / "tune.py", "--space", "mtm", "--out", out]
        started = time.time()
        with subprocess.Popen(command + ["--data", *data] * bool(data), stdout=subprocess.DEVNULL) as search:
            while search.poll() is None and not any(Path(out).glob("trials/*/history.jsonl")):
                time.sleep(0.1)
            seconds = time.time() - started
            search.terminate()
    return seconds


def main() -> None:
    print(f"the first score: {first_score(sys.argv[1:]):.1f} s")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as out:
        options = {"trials": TRIALS, "concurrent": 1, "threads": 1, "overrides": SETTINGS, "progress": False}
        run = raytrain_neuro.tune("mtm", data=sys.argv[1:] or None, out=out, **options)
        ends = run.history.groupby("trial")["time"].max()
        keep_freed_memory()
        store, training = run.store(), []
        for record in run.files.trial_records():
            loop = Loop(run.task(record.params), store)
            start = time.perf_counter()
            loop.run()
            training.append(time.perf_counter() - start)
    through_ray, alone = (ends.iloc[-1] - ends.iloc[0]) / (TRIALS - 1), sum(training[1:]) / (TRIALS - 1)
    print(f"a trial: {through_ray:.2f} s through Ray, {alone:.2f} s of training; overhead {through_ray - alone:.2f} s")


if __name__ == "__main__":
    main()
