"""Trains random settings of the `mtm` space to their end, and keeps their curves for replay.py.

    python benchmarks/record_curves.py DATA CURVES.jsonl [--seconds 600] [--first 0]

It adds a line for each trial. Several commands can fill one file, if their `--first` trial numbers are far apart.
The figures in the docs use 134 trials on the rats, and 77 on the Steinmetz session hench_2017-06-16.
"""

import argparse
import itertools
import json
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import optuna
import torch

from raytrain_neuro.config.load import load_space
from raytrain_neuro.training.device import keep_freed_memory
from raytrain_neuro.training.loop import DivergedError, Loop
from raytrain_neuro.training.preparation import local_store

# A few sessions need a larger validation sample than the space's, to tell scores 2% apart.
SETTINGS = {"data.val_fraction": 0.2, "exam.masks_per_mode": None, "train.patience": None, "search.starts": []}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("curves", type=Path)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--first", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    keep_freed_memory()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    space, end = load_space("mtm", SETTINGS), time.monotonic() + options.seconds
    with tempfile.TemporaryDirectory() as cache:
        store = local_store(space.task_class, space.config(), [options.data.absolute()], Path(cache))
        for number in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count(options.first)):
            trial = optuna.create_study(sampler=optuna.samplers.RandomSampler(number)).ask()
            params = {key: dimension.suggest(trial, key) for key, dimension in space.searched.items()}
            started = time.process_time()
            loop = Loop(space.task_class(space.config(params), store.sessions), store)
            with suppress(DivergedError), options.curves.open("a") as file:
                curve = [(row["progress"], row["val/bps"]) for row in loop.run().history if "val/bps" in row]
                print(
                    json.dumps({"params": params, "seconds": time.process_time() - started, "curve": curve}), file=file
                )


if __name__ == "__main__":
    main()
