"""Trains numbered settings of a space to their end, and keeps their curves for portfolio.py and false_stops.py.

    python benchmarks/record_curves.py SPACE DATA CURVES.jsonl [--trials 20] [--target NAME] [--seconds 60]

The first settings are the space's defaults and starts, and the rest are random. A number gives the same settings on
every recording. A trial also ends after `--seconds` of CPU time, as a budget would end it. Those that the file already
has are skipped, so the command can be run again.
"""

import argparse
import json
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import optuna
import torch

from raytrain_neuro.config.load import load_space
from raytrain_neuro.config.space import Space
from raytrain_neuro.training.device import keep_freed_memory
from raytrain_neuro.training.loop import DivergedError, Loop
from raytrain_neuro.training.preparation import local_store

# A few sessions need a larger validation sample than the spaces', to tell scores 2% apart.
SETTINGS = {"data.val_fraction": 0.2}


def numbered(space: Space, number: int) -> dict[str, Any]:
    if number < len(first := space.first_trials()):
        return first[number]
    trial = optuna.create_study(sampler=optuna.samplers.RandomSampler(number)).ask()
    return {key: dimension.suggest(trial, key) for key, dimension in space.searched.items()} | {"train.seed": number}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("space", choices=["mtm", "decode"])
    parser.add_argument("data", type=Path)
    parser.add_argument("curves", type=Path)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--target")
    parser.add_argument("--seconds", type=float, default=60)
    options = parser.parse_args()
    torch.set_num_threads(1)
    keep_freed_memory()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    own = {"data.targets": options.target} if options.space == "decode" else {"exam.masks_per_mode": 2}
    space = load_space(options.space, SETTINGS | own, budgeted=True)
    done = len(options.curves.read_text().splitlines()) if options.curves.exists() else 0
    with tempfile.TemporaryDirectory() as cache:
        store = local_store(space.task_class, space.config(), [options.data.absolute()], Path(cache))
        for number in range(done, options.trials):
            params, started = numbered(space, number), time.process_time()
            loop, name = Loop(space.task_class(space.config(params), store.sessions), store), space.objective.name
            with suppress(DivergedError):
                while not loop.finished:
                    if time.process_time() > started + options.seconds:
                        loop.request_stop()
                    loop.advance()
            curve = [(row["progress"], row[name]) for row in loop.history if name in row]
            record = {"params": params, "random": number >= len(space.first_trials()), "curve": curve}
            with options.curves.open("a") as file:
                print(json.dumps(record | {"seconds": time.process_time() - started}), file=file)


if __name__ == "__main__":
    main()
