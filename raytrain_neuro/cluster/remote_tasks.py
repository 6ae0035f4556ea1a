"""Work on a run that isn't training, as Ray tasks."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import ray
import torch

from raytrain_neuro.cluster.blocks import SharedData
from raytrain_neuro.cluster.connection import Connection
from raytrain_neuro.cluster.datasets import on_the_driver
from raytrain_neuro.data.store import Store
from raytrain_neuro.errors import DamagedRunError, RunError, describe
from raytrain_neuro.results.folder import json_bytes
from raytrain_neuro.results.run import Run
from raytrain_neuro.results.writer import RunWriter
from raytrain_neuro.runner import evaluation
from raytrain_neuro.runner.baselines import validation_baselines
from raytrain_neuro.runner.comparison import Results
from raytrain_neuro.runner.plan import Plan
from raytrain_neuro.runner.sizing import LARGE_PARAMETERS, MOST_TRIALS_A_GPU, ModelSize, trials_a_device, useful_threads
from raytrain_neuro.runner.spec import RunSpec
from raytrain_neuro.training.exam import CPU

MEASURING_SECONDS = 180.0


@ray.remote
def _call(function: Callable[..., Any], spec: RunSpec, folders: Any, *arguments: Any) -> Any:
    torch.set_num_threads(1)
    return function(spec, Store(folders), *arguments)


def beside_the_driver(connection: Connection, function: Callable[..., Any], *arguments: Any) -> Any:
    """Start `function(spec, store, ...)` for a spec and cache folders, on the node that has all the data."""
    return _call.options(**on_the_driver(connection)).remote(function, *arguments)


def _own_device() -> torch.device:
    """The GPU that Ray gave this task, if any."""
    torch.set_num_threads(1)
    return torch.device(0) if ray.get_gpu_ids() and torch.cuda.is_available() else CPU


# By default Ray starts a process for each task that has a GPU.
@ray.remote(max_calls=0)
def score_on_test(spec: RunSpec, data: SharedData, members: list[evaluation.Member]) -> Results:
    return evaluation.score_on_test(spec, data.store(), members, _own_device())


@ray.remote(num_gpus=1, max_calls=1, max_retries=0)
def _trials_a_gpu(spec: RunSpec, data: SharedData) -> int:
    return trials_a_device(spec, data.store(), _own_device())


def could_pack(plan: Plan, plan_with: Callable[..., Plan]) -> bool:
    """Whether sharing GPUs would run more trials at once. `plan_with` is `plan_for` with the plan's arguments."""
    return plan.gpus > 0 and plan_with(trials_a_gpu=MOST_TRIALS_A_GPU).concurrent > plan.concurrent


def packed_plan(plan_with: Callable[..., Plan], spec: Any, data: Any, connection: Connection) -> Plan:
    connection.progress.doing("measuring a step's memory on a GPU")
    task = _trials_a_gpu.options(runtime_env=connection.runtime_env).remote(spec, data)
    deadline = time.monotonic() + MEASURING_SECONDS
    try:
        return plan_with(trials_a_gpu=result(task, lambda: connection.stop() or time.monotonic() > deadline))
    except (RunError, TimeoutError) as error:
        connection.progress.notice(f"Trials won't share GPUs, as no step could be measured: {str(error) or 'no time'}.")
        return plan_with()


def with_useful_threads(plan: Plan, size: ModelSize, spec: Any, folders: Any, connection: Connection) -> Plan:
    """The plan without the spare cores that wouldn't help."""
    if plan.threads == 1 or plan.gpus or size.parameters >= LARGE_PARAMETERS:
        return plan
    connection.progress.doing("counting a step's operations")
    try:
        useful = result(beside_the_driver(connection, useful_threads, spec, folders), lambda: False)
    except RunError:  # The trials will record this.
        useful = 1
    return replace(plan, threads=min(plan.threads, useful))


class Baselines:
    """Fits a run's baselines beside its trials, whose results stand without them."""

    def __init__(self, run: Run, spec: Any, folders: Any, writer: RunWriter, connection: Connection) -> None:
        self._files, self._writer, self._connection = run.files, writer, connection
        try:
            self._wanted = not run.baselines and not run.files.baselines.exists() and run.stored_space.search.baselines
        except DamagedRunError:
            connection.progress.notice(f"{run.files.baselines} is missing or damaged, so they are fitted again.")
            self._wanted = True
        self._arguments, self._task = (validation_baselines, spec, folders), None

    def poll(self) -> None:
        """Start them, or store them if they are ready."""
        if self._wanted and self._task and ray.wait([self._task], timeout=0)[0]:
            self.finish()
        elif self._wanted and not self._task and not self._connection.stop():
            self._task = beside_the_driver(self._connection, *self._arguments)

    def finish(self) -> None:
        if not self._task:
            self.poll()
        if not self._wanted:
            return
        self._wanted, stop, progress = False, self._connection.stop, self._connection.progress
        progress.doing("fitting the baselines")
        try:
            if not self._task:
                raise TimeoutError
            with stop.catching_signals(patiently=True):
                scores = json_bytes(result(self._task, stop))
                self._writer.submit(partial(self._files.manifest.store, {self._files.baselines: scores}))
        except TimeoutError:
            progress.notice("The baselines weren't ready in time. Resuming the run computes them.")
        except RunError as error:
            progress.notice(f"The baselines failed: {error}")


def result(task: Any, stop: Callable[[], bool]) -> Any:
    """What a task returned. Raises TimeoutError, and cancels it, if `stop` comes first."""
    try:
        while not ray.wait([task], timeout=0.1)[0]:
            if stop():
                raise TimeoutError
    except BaseException:
        ray.cancel(task, force=True)  # Never for a finished task: Ray may then abort the driver.
        raise
    try:
        return ray.get(task)
    except ray.exceptions.RayError as error:
        raise RunError(describe(getattr(error, "cause", error))) from error
