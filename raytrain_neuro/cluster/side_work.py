"""Work on a run that isn't training, as Ray tasks."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
import torch

from raytrain_neuro.cluster.stopping import Stop
from raytrain_neuro.errors import RunError, describe
from raytrain_neuro.results import evaluation
from raytrain_neuro.results.baselines import Sums
from raytrain_neuro.results.progress import Progress
from raytrain_neuro.results.run import Run
from raytrain_neuro.training.exam import CPU


@ray.remote
def _on_run(function: Callable[..., Any], folder: Path, *arguments: Any) -> Any:
    torch.set_num_threads(1)
    return function(Run(folder, trusted=True), *arguments)


def submit(function: Callable[..., Any], run: Run, *arguments: Any, cpus: float = 1, gpus: float = 0) -> Any:
    """Start `function(run, *arguments)` somewhere on the cluster."""
    return _on_run.options(num_cpus=cpus, num_gpus=gpus).remote(function, run.folder, *arguments)


def result(task: Any, stop: Callable[[], bool] = lambda: False) -> Any:
    """What a submitted function returned. Raises TimeoutError, and cancels it, if `stop` comes first."""
    try:
        while not ray.wait([task], timeout=0)[0]:
            if stop():
                raise TimeoutError
            time.sleep(0.05)
        return ray.get(task)
    except ray.exceptions.RayError as error:
        raise RunError(describe(getattr(error, "cause", error))) from error
    finally:
        ray.cancel(task, force=True)


def finish_baselines(task: Any, stop: Stop, progress: Progress) -> None:
    """The trials' results stand without the baselines, so a fault here is only reported."""
    try:
        result(task, stop)
    except TimeoutError:
        progress.notice("The baselines weren't ready in time. Resuming the run computes them.")
    except RunError as error:
        progress.notice(f"The baselines failed: {error}")


def score_on_test(run: Run, number: int) -> Sums:
    """On the GPU that Ray gave this task, if any."""
    return evaluation.score_on_test(
        run, number, torch.device(0) if ray.get_gpu_ids() and torch.cuda.is_available() else CPU
    )
