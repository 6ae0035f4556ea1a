"""Windows a second through Ray, against Optuna with Hyperband driving our loop without Ray. Target: 95%.

    python benchmarks/throughput.py DATA ... [--seconds 120]

Both sides search the `mtm` space on every core, at one size of model, so that a window costs both the same. Each is
counted from its first validation.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from pathlib import Path

import optuna
import pandas as pd
import torch
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend

import raytrain_neuro
from raytrain_neuro.config.load import load_space
from raytrain_neuro.data.store import Store
from raytrain_neuro.training.device import keep_freed_memory
from raytrain_neuro.training.loop import Loop

SIZE = {"model.body": "transformer", "model.width": 64, "model.layers": 1, "model.extend_smoothing": False}
SETTINGS = SIZE | {"search.starts": [], "search.baselines": False, "search.ensemble": False}


def search_without_ray(prepared: list[Path], journal: Path, seconds: float) -> list[dict[str, float]]:
    """One process's share of the study. Returns a row for each epoch."""
    torch.set_num_threads(1)
    keep_freed_memory()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    space, store, rows, deadline = (
        load_space("mtm", SETTINGS, budgeted=True),
        Store(prepared),
        [],
        time.time() + seconds,
    )

    def objective(trial: optuna.Trial) -> float:
        params = {key: dimension.suggest(trial, key) for key, dimension in space.searched.items()}
        loop = Loop(space.task_class(space.config(params), store.sessions), store)
        while not loop.finished:
            row = loop.advance()
            rows.append(row | {"time": time.time()})
            if "val/bps" in row:
                trial.report(loop.best_row["val/bps"], loop.epoch)
            if time.time() > deadline or ("val/bps" in row and trial.should_prune()):
                raise optuna.TrialPruned
        return loop.best_row["val/bps"]

    epochs = space.values["train.epochs"]
    first, factor = round(space.first_rung() * epochs), round(space.search.reduction_factor)
    optuna.create_study(
        storage=JournalStorage(JournalFileBackend(str(journal))),
        pruner=optuna.pruners.HyperbandPruner(first, epochs, factor),
        study_name="mtm",
        direction="maximize",
        load_if_exists=True,
    ).optimize(objective, timeout=seconds)
    return rows


def epochs_a_second(rows: pd.DataFrame) -> float:
    start = rows.time[rows["val/bps"].notna()].min()
    return (rows.time > start).sum() / (rows.time.max() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--seconds", type=float, default=120)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as out:
        run = raytrain_neuro.tune(
            "mtm", data=options.data, out=out, time_budget=options.seconds + 20, overrides=SETTINGS, progress=False
        )
        cores, store = len(os.sched_getaffinity(0)), run.store()
        with multiprocessing.get_context("spawn").Pool(cores) as pool:
            shares = pool.starmap(search_without_ray, [(store.folders, Path(out) / "journal", options.seconds)] * cores)
        windows = sum(int(one.extent("train").training_windows().sum()) for one in store)
        ours, theirs = (
            windows * epochs_a_second(rows)
            for rows in (run.history, pd.concat(map(pd.DataFrame, shares), ignore_index=True))
        )
    print(f"through Ray: {ours:.0f} windows/s; without: {theirs:.0f} windows/s; {ours / theirs:.0%}")


if __name__ == "__main__":
    main()
