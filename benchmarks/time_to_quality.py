"""How much sooner a search reaches a good MtM model than BrainWideBench's arrangement does. Target: 5 times.

    python benchmarks/time_to_quality.py OUT DATA ... [--seeds 3]

The baseline is Ray Tune with Optuna's TPE: 32 trials, each to its end in a fresh process, in a plain PyTorch loop.
Both sides have the `mtm` space, model and exam, and neither starts from the space's defaults. A side's time is the
wall time, from the start of its process, to a validation score within 2% of the baseline's final best.
Ours gets no longer than the baseline took for that, and counts as 0 times if it isn't there by then.
A side whose result is in OUT isn't run again.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

TRIALS, WITHIN = 32, 0.02
# A few sessions need a larger validation sample than the space's, to tell scores 2% apart.
SETTINGS = {"data.test_fraction": 0, "data.val_fraction": 0.15, "exam.masks_per_mode": 2, "search.baselines": False}
# A validation: its trial, progress, score and Unix time.
Point = dict[str, float]


def plain_trial(params: dict[str, Any], prepared: list[Path], seed: int, log: Path) -> None:
    import torch
    from plain_loop import PlainLoop
    from ray import tune

    from raytrain_neuro.data.store import Store
    from raytrain_neuro.spaces.load import load_space
    from raytrain_neuro.tasks.mtm.masked_batch import MaskedBatch
    from raytrain_neuro.tasks.mtm.masks import Mask
    from raytrain_neuro.training.exam import Exam

    torch.set_num_threads(1)
    torch.manual_seed(seed)
    space, store = load_space("mtm", SETTINGS), Store(prepared)
    task = space.task_class(space.config(params), store.sessions)
    model, train, exam = task.build_model(), task.config.train, Exam(task, store, "val")
    with torch.no_grad():
        task.initialise(model, store)
    (phase,) = task.phases(model)
    loop = PlainLoop(
        task.config,
        store,
        lambda counts, hidden, session, mode: model(MaskedBatch(session, counts, Mask(mode, hidden.numpy()))),
        torch.optim.AdamW([group | {"fused": None} for group in phase.optimiser.param_groups]),
        lambda session: sum(phase.penalty([store.sessions[session]]).values()),
    )
    best, misses = -float("inf"), 0
    for epoch in range(1, train.epochs + 1):
        model.train()
        loop.epoch()
        if epoch % train.validate_every == 0 or epoch == train.epochs:
            score = exam.score(model.eval()).overall["bps"]
            best, misses = (score, 0) if score > best else (best, misses + 1)
            point = {"trial": tune.get_context().get_trial_id(), "progress": epoch / train.epochs, "score": score}
            with log.open("a") as file:
                print(json.dumps(point | {"time": time.time(), "params": params}), file=file)
            if misses == train.patience:
                break
    tune.report({"bps": best})


def draw(searched: dict[str, Any], trial: Any) -> None:
    for key, dimension in searched.items():
        dimension.suggest(trial, key)


def baseline(data: list[Path], seed: int, folder: Path) -> list[Point]:
    from raytrain_neuro.cluster.environment import private_environment

    os.environ.update(private_environment(os.environ, folder) | {"PYTHONPATH": str(Path(__file__).parent.absolute())})
    import ray
    from ray import tune
    from ray.tune.search.optuna import OptunaSearch

    from raytrain_neuro.spaces.load import load_space
    from raytrain_neuro.training.local import local_store

    space, log = load_space("mtm", SETTINGS), folder / "points.jsonl"
    prepared = local_store(space.task_class, space.config(), data, folder).folders

    ray.init("local", include_dashboard=False, log_to_driver=False, _temp_dir=str(folder))
    results = tune.Tuner(
        lambda params: plain_trial(params, prepared, seed, log),
        tune_config=tune.TuneConfig(
            search_alg=OptunaSearch(partial(draw, space.searched), "bps", "max", seed=seed),
            num_samples=TRIALS,
            max_concurrent_trials=int(ray.cluster_resources()["CPU"]),
            reuse_actors=False,
        ),
        run_config=tune.RunConfig(storage_path=str(folder), verbose=0),
    ).fit()
    ray.shutdown()
    if results.errors:
        raise results.errors[0]
    return [json.loads(line) for line in log.read_text().splitlines()]


def ours(data: list[Path], seed: int, folder: Path, target: float, budget: float) -> list[Point]:
    import signal

    import raytrain_neuro.collector
    from raytrain_neuro.errors import InterruptedRun
    from raytrain_neuro.runner.progress import Progress

    class UntilTarget(Progress):
        def notice(self, text: str) -> None:
            # Not before: importing this ahead of `tune` would hold up Ray's start, which it overlaps for a user.
            from raytrain_neuro.spaces.space import Space

            Space.first_trials = lambda space: []

        def trial(self, record: Any) -> None:
            if (record.objective or 0) >= target:
                signal.raise_signal(signal.SIGTERM)

    try:
        options = {"seed": seed, "time_budget": budget, "overrides": SETTINGS, "progress": UntilTarget()}
        run = raytrain_neuro.tune("mtm", data=data, out=folder, **options)
    except InterruptedRun as stopped:
        run = stopped.run
    if run.files.trial(0).read().params == run.stored_space.defaults():
        raise RuntimeError("The search started from the space's defaults.")
    rows = run.history.rename(columns={"val/bps": "score"})
    return rows[["trial", "progress", "score", "time"]].dropna().to_dict("records")


def side(name: str, options: argparse.Namespace, seed: int, *more: float) -> list[Point]:
    """A side's validations, timed from the start of its process."""
    result = options.out / f"{name}-{seed}.json"
    if not result.exists():
        started = time.time()
        with tempfile.TemporaryDirectory(dir="/tmp") as folder, result.with_suffix(".log").open("w") as log:
            job = json.dumps([name, [str(path.absolute()) for path in options.data], seed, folder, more])
            subprocess.run([sys.executable, __file__, "--side", job], stdout=log, stderr=log, check=True)
            points = json.loads((Path(folder) / "result.json").read_text())
        result.write_text(json.dumps([point | {"time": point["time"] - started} for point in points]))
    return sorted(json.loads(result.read_text()), key=lambda point: point["time"])


def time_to(points: list[Point], target: float) -> float:
    return next((point["time"] for point in points if point["score"] >= target), float("inf"))


def main() -> None:
    from statistics import median

    from raytrain_neuro.runner.allocation import allocated_cores

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    ratios = []
    for seed in range(options.seeds):
        theirs = side("baseline", options, seed)
        best, whole = max(point["score"] for point in theirs), theirs[-1]["time"]
        target = best - WITHIN * abs(best)
        slow = time_to(theirs, target)
        points = side("ours", options, seed, target, slow)
        fast, reached = time_to(points, target), max(point["score"] for point in points)
        ratios.append(slow / fast)
        outcome = f"our {fast:.0f} s, {slow / fast:.2f} times" if reached >= target else f"our {reached:.4f} by then"
        print(
            f"seed {seed}: the baseline's best is {best:.4f}, and its search takes {whole:.0f} s, "
            f"{whole * allocated_cores(os.environ) / TRIALS:.0f} s a trial. "
            f"Within 2%: {slow:.0f} s against {outcome}",
            flush=True,
        )
    print(f"median: {median(ratios):.2f} times")


def run_side(name: str, data: list[str], seed: int, folder: str, more: list[float]) -> None:
    points = {"baseline": baseline, "ours": ours}[name](list(map(Path, data)), seed, Path(folder), *more)
    (Path(folder) / "result.json").write_text(json.dumps(points))


if __name__ == "__main__":
    run_side(*json.loads(sys.argv[2])) if sys.argv[1:2] == ["--side"] else main()
