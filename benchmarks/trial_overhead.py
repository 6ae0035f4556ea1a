"""What a trial after the first costs beyond its own training. Target: 0.2 s.

    python benchmarks/trial_overhead.py [DATA]

Short trials are run through Ray and again in this process. Choosing the values, building the model, the checkpoints
and the logs all count as overhead.
"""

import sys
import tempfile
import time

import torch

import raytrain_neuro
from raytrain_neuro.training.device import keep_freed_memory
from raytrain_neuro.training.loop import Loop

SETTINGS = {"train.epochs": 2, "train.validate_every": 1, "search.prune": False, "search.baselines": False}
TRIALS = 17


def main() -> None:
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
