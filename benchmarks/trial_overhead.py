"""What a search trial costs beyond its own training, after the first. Target: under 1 s.

    python benchmarks/trial_overhead.py [DATA]

The same trials are run through Ray and then in this process. Building the model, the checkpoints and the logs
all count as overhead.
"""

import sys
import tempfile
import time

import torch

import raytrain_neuro
from raytrain_neuro.training.loop import Loop
from raytrain_neuro.training.memory import keep_freed_memory

SETTINGS = {"train.epochs": 2, "train.validate_every": 1, "search.prune": False, "search.baselines": False}


def main() -> None:
    with tempfile.TemporaryDirectory() as out:
        started = time.time()
        run = raytrain_neuro.tune(
            "mtm", data=sys.argv[1:] or None, out=out, trials=9, concurrent=1, overrides=SETTINGS, progress=False
        )
        ends = run.history.groupby("trial")["time"].max()
        keep_freed_memory()
        store, training = run.store(), []
        for record in run.files.trial_records():
            loop = Loop(run.task(record), store)
            start = time.perf_counter()
            loop.run()
            training.append(time.perf_counter() - start)
    through_ray, alone = (ends.iloc[-1] - ends.iloc[0]) / (len(ends) - 1), sum(training[1:]) / (len(ends) - 1)
    print(f"start-up: {ends.iloc[0] - started - training[0]:.0f} s, with {torch.get_num_threads()} threads")
    print(f"a trial: {through_ray:.2f} s through Ray, {alone:.2f} s of training; overhead {through_ray - alone:.2f} s")


if __name__ == "__main__":
    main()
