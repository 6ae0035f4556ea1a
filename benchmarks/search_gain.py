"""What `mtm` searches deliver over time, against an expert's set-up, in test bits per spike.

    python benchmarks/search_gain.py OUT DATA ... [--seeds 3] [--times 150 200 300 600 1200] [--expert 600]

Each recording and seed has one search, as long as the last of the times. At each earlier time, less what a budget of
that length keeps for closing, its folder is copied, and an ensemble is later chosen in the copy. The expert has the
same cores, loop, space, seeds and first trials, with Optuna's TPE and Hyperband and no Ray. Start-up counts for both.
Finished searches are kept in OUT, so the command can be run again until all are there.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import optuna
import pandas as pd
import torch
from optuna.storages.journal import JournalFileBackend

import raytrain_neuro
from raytrain_neuro.commands.ensembling import choose_ensemble
from raytrain_neuro.commands.tune import ENSEMBLE_SHARE
from raytrain_neuro.config.load import load_space
from raytrain_neuro.inference.predictor import Predictor
from raytrain_neuro.messages import DamagedRunError
from raytrain_neuro.search.stopping import CLOSING_SECONDS
from raytrain_neuro.search.study import own_seed
from raytrain_neuro.training import checkpoint
from raytrain_neuro.training.device import keep_freed_memory
from raytrain_neuro.training.loop import DivergedError, Loop
from raytrain_neuro.training.preparation import local_store


def test_score(predictor: Predictor, store: Any) -> float:
    return predictor.exam(store, "test").score(predictor.module).overall["bps"]


def copy_running(run: Path, copy: Path) -> None:
    """Its files are replaced meanwhile, so a copy's records may disagree. It is then made again."""
    for _ in range(5):
        shutil.rmtree(copy, ignore_errors=True)
        with suppress(shutil.Error):
            shutil.copytree(run, copy, ignore=shutil.ignore_patterns("logs", "state-*"))
        with suppress(DamagedRunError):
            raytrain_neuro.load_run(copy).ranking()
            return
    print(f"{copy} is damaged, and can't be scored.", file=sys.stderr)


def ours(data: Path, out: Path, seed: int, times: list[int]) -> dict[str, float]:
    words = ["tune", "--space", "mtm", "--data", data, "--out", out / "run", "--time-budget", times[-1]]
    started = time.monotonic()
    with subprocess.Popen([sys.executable, "-m", "raytrain_neuro", *map(str, words), "--set", f"train.seed={seed}"]):
        for seconds in times[:-1]:
            time.sleep(max(0, started + seconds * (1 - ENSEMBLE_SHARE) - CLOSING_SECONDS - time.monotonic()))
            copy_running(out / "run", out / str(seconds))
    scores = {}
    for seconds in times:
        run = raytrain_neuro.load_run(out / ("run" if seconds == times[-1] else str(seconds)))
        if seconds != times[-1]:
            choose_ensemble(run, None)
        scores[f"delivered at {seconds}"] = test_score(run.predictor(), run.store())
        scores[f"single at {seconds}"] = test_score(run.predictor(ensemble=False), run.store())
    return scores


def expert_study(out: Path, seed: int) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    space = load_space("mtm", budgeted=True)
    epochs = space.values["train.epochs"]
    return optuna.create_study(
        study_name="expert",
        storage=optuna.storages.JournalStorage(JournalFileBackend(str(out / "optuna.log"))),
        sampler=optuna.samplers.TPESampler(seed=seed, multivariate=True, n_startup_trials=space.search.random_trials),
        pruner=optuna.pruners.HyperbandPruner(round(space.search.first_rung * epochs), epochs, 3),
        direction="maximize",
        load_if_exists=True,
    )


def expert_worker(data: Path, out: Path, seed: int, worker: int, end: float) -> None:
    torch.set_num_threads(1)
    keep_freed_memory()
    space = load_space("mtm", {"train.seed": seed}, budgeted=True)
    store = local_store(space.task_class, space.config(), [data], out / "cache")

    def objective(trial: optuna.Trial) -> float:
        params = {key: dimension.suggest(trial, key) for key, dimension in space.searched.items()}
        params |= own_seed(space, trial.number)
        loop, pruned = Loop(space.task_class(space.config(params), store.sessions), store), False
        with suppress(DivergedError):
            while not (loop.finished or pruned or time.time() > end):
                if "val/bps" in (loop.advance() or {}) and loop.best_row:
                    trial.report(loop.best_row["val/bps"], loop.epoch)
                    pruned = trial.number >= len(space.first_trials()) and trial.should_prune()
        if loop.best_row:
            kept = {"score": loop.best_row["val/bps"], "params": params, "weights": loop.best_weights}
            (out / f"{trial.number}.safetensors").write_bytes(checkpoint.dumps(kept))
        if pruned or not loop.best_row:
            raise optuna.TrialPruned
        return loop.best_row["val/bps"]

    expert_study(out, 1000 * seed + worker).optimize(objective, timeout=end - time.time())


def expert(data: Path, out: Path, seed: int, seconds: int) -> dict[str, float]:
    end, space, study = (
        time.time() + seconds,
        load_space("mtm", {"train.seed": seed}, budgeted=True),
        expert_study(out, seed),
    )
    store = local_store(space.task_class, space.config(), [data], out / "cache")
    for params in space.first_trials():
        study.enqueue_trial(params)
    with multiprocessing.get_context("spawn").Pool(cores := len(os.sched_getaffinity(0))) as pool:
        pool.starmap(expert_worker, [(data, out, seed, worker, end) for worker in range(cores)], 1)
    best = sorted(map(checkpoint.load, out.glob("*.safetensors")), key=lambda one: -one["score"])[:5]
    members = [(space.task_class(space.config(one["params"]), store.sessions), one["weights"]) for one in best]
    return {f"expert's best {size}": test_score(Predictor.of(members[:size]), store) for size in (1, 5)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--times", type=int, nargs="+", default=[150, 200, 300, 600, 1200])
    parser.add_argument("--expert", type=int, default=600)
    options = parser.parse_args()
    table: dict[tuple[str, int], dict[str, float]] = {}
    for seed in range(options.seeds):
        for data in options.data:
            for search, length in ((ours, sorted(options.times)), (expert, options.expert)):
                out = options.out.absolute() / f"{data.stem}-{seed}-{search.__name__}"
                if not (done := out / "scores.json").exists():
                    shutil.rmtree(out, ignore_errors=True)  # A search that was cut short has lost its clock.
                    out.mkdir(parents=True)
                    done.write_text(json.dumps(search(data.absolute(), out, seed, length)))
                table.setdefault((data.stem, seed), {}).update(json.loads(done.read_text()))
    scores = pd.DataFrame(table).T
    for shown in (scores, scores.groupby(level=0).agg(["median", "mean"])):
        print(shown.T.round(4).to_string(), end="\n\n")


if __name__ == "__main__":
    main()
