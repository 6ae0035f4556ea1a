"""Compares the values of `search.sampler` in real `mtm` searches, one trial at a time and without Ray's processes.

    python benchmarks/samplers.py DATA [--seconds 20] [--seeds 10] [--samplers tpe ...] [--set KEY=VALUE ...]

As in replay.py, each search starts from no known values, prunes with ASHA, and ends once its trials have trained for
so many seconds. A sampler's own time is given beside that, because with real trials it is a far smaller share.
"""

import argparse
import itertools
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import optuna
import torch
from record_curves import SETTINGS

from raytrain_neuro.cluster.tuning import RunASHA
from raytrain_neuro.config.keys import parse_assignments
from raytrain_neuro.config.load import load_space
from raytrain_neuro.config.space import Space
from raytrain_neuro.data.store import Store
from raytrain_neuro.metrics.confidence import interval
from raytrain_neuro.search.study import Study
from raytrain_neuro.training.loop import DivergedError, Loop
from raytrain_neuro.training.preparation import local_store

SAMPLERS = ("tpe", "gp", "random")


def search(space: Space, store: Store, seconds: float) -> tuple[float, int, float]:
    """The best validation score, the number of trials, and the sampler's seconds."""
    name, study = space.objective.name, Study(space, space.objective, {}, {})
    asha = RunASHA(SimpleNamespace(stored_space=space, objective=space.objective), {}, {})
    best, trained, sampling = -np.inf, 0.0, 0.0
    for number in itertools.count():
        started = time.process_time()
        record = study.ask(number)
        sampling += time.process_time() - started
        started, status, score = time.process_time(), "completed", None
        loop = Loop(space.task_class(space.config(record.params), store.sessions), store)
        while not loop.finished and status == "completed":
            try:
                row = loop.advance()
            except DivergedError:
                status = "diverged"
                break
            if name in row:
                score = loop.best_row[name]
                best = max(best, score)
                study.report(number, [row | {"best": score}])
                if asha.decide(number, row | {"best": score}) == "STOP" and not loop.finished:
                    status = "pruned"
            if trained + time.process_time() - started > seconds:
                return best, number + 1, sampling
        trained += time.process_time() - started
        study.tell(record.model_copy(update={"status": status, "objective": score}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--samplers", nargs="+", choices=SAMPLERS, default=SAMPLERS)
    parser.add_argument("--set", nargs="+", default=[])
    options = parser.parse_args()
    torch.set_num_threads(1)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    settings = SETTINGS | parse_assignments(options.set)
    results: dict[str, list[tuple[float, int, float]]] = {name: [] for name in options.samplers}
    with tempfile.TemporaryDirectory() as cache:
        space = load_space("mtm", settings)
        store = local_store(space.task_class, space.config(), [options.data.absolute()], Path(cache))
        for seed, name in itertools.product(range(options.seeds), options.samplers):
            space = load_space("mtm", settings | {"train.seed": seed, "search.sampler": name})
            results[name].append(search(space, store, options.seconds))
            print(seed, name, results[name][-1], flush=True)
    first = np.array(results[options.samplers[0]])[:, 0]
    for name, found in results.items():
        scores, trials, sampling = np.array(found).T
        low, high = interval(first - scores) or (np.nan, np.nan)
        behind = f"{(first - scores).mean():.4f} ({low:.4f} to {high:.4f}) behind the first"
        print(f"{name}: {scores.mean():.4f}, {behind}, in {trials.mean():.0f} trials; its own: {sampling.mean():.1f} s")


if __name__ == "__main__":
    main()
