"""What `tune` and `evaluate` have a cluster do: hold the data, train trials, and call functions beside them."""

import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import ray
import torch

from raytrain_neuro.cluster import datasets, nodes, sizing
from raytrain_neuro.cluster.compute import Compute, Plan
from raytrain_neuro.cluster.connection import Connection
from raytrain_neuro.cluster.groups import WorkerGroups
from raytrain_neuro.cluster.private_ray import FORKS
from raytrain_neuro.cluster.shared_data import SharedData, delete_copies
from raytrain_neuro.cluster.sizing import LARGE_PARAMETERS, MOST_TRIALS_A_GPU, ModelSize
from raytrain_neuro.cluster.tuning import Search, run_trials
from raytrain_neuro.data.storage import Storage
from raytrain_neuro.data.store import Store
from raytrain_neuro.messages import RunError, describe
from raytrain_neuro.runs.spec import RunSpec
from raytrain_neuro.runs.writer import RunWriter
from raytrain_neuro.training.exam import CPU

MEASURING_SECONDS = 180.0


@ray.remote
def _call_beside_driver(function: Callable[..., Any], spec: RunSpec, folders: Sequence[Path]) -> Any:
    torch.set_num_threads(1)
    return function(spec, Store(folders))


def _own_device() -> torch.device:
    torch.set_num_threads(1)
    return torch.device(0) if ray.get_gpu_ids() and torch.cuda.is_available() else CPU


# By default Ray starts a process for each task that has a GPU.
@ray.remote(max_calls=0)
def _call_on_device(function: Callable[..., Any], spec: RunSpec, data: SharedData, *arguments: Any) -> Any:
    return function(spec, data.store(), _own_device(), *arguments)


@ray.remote(max_calls=0)
def _call_on_sessions(function: Callable[..., Any], spec: RunSpec, data: SharedData, places: Any, *more: Any) -> Any:
    return function(spec, replace(data, folders=[data.folders[one] for one in places]).store(), _own_device(), *more)


@ray.remote(max_calls=0)
def _stream(function: Callable[..., Iterator[Any]], spec: RunSpec, data: SharedData, *arguments: Any) -> Iterator[Any]:
    try:
        yield from function(spec, data.store(), _own_device(), *arguments)
    finally:
        delete_copies(data.copies)


# This one's process does end, so that no trial finds a CUDA context in its way.
@ray.remote(num_gpus=1, max_calls=1, max_retries=0)
def _trials_a_gpu(spec: RunSpec, data: SharedData) -> int:
    torch.set_num_threads(1)
    gpus = next(node["Resources"]["GPU"] for node in ray.nodes() if node["NodeID"] == nodes.this_node())
    return sizing.trials_a_device(spec, data.store(), torch.device(0) if torch.cuda.is_available() else CPU, gpus)


@dataclass(frozen=True)
class RemoteCall:
    """A Ray task under way."""

    reference: Any

    def ready(self, seconds: float = 0) -> bool:
        return bool(ray.wait([self.reference], timeout=seconds)[0])

    def result(self, stop: Callable[[], bool] = lambda: False) -> Any:
        """Raises TimeoutError, and cancels the task, if `stop` comes first."""
        try:
            while not self.ready(0.1):
                if stop():
                    raise TimeoutError
        except BaseException:
            ray.cancel(self.reference, force=True)  # Never for a finished task: Ray may then abort the driver.
            raise
        try:
            return ray.get(self.reference)
        except ray.exceptions.RayError as error:
            raise RunError(describe(getattr(error, "cause", error))) from error


class Runner:
    """Plans at once, so that a request which doesn't fit the cluster is refused before any data is prepared.

    Args:
        independent: No trial learns from another's result, so all may run at once.
    """

    def __init__(self, connection: Connection, compute: Compute, trials: int, *, independent: bool = False) -> None:
        self._connection, self._compute = connection, compute
        if compute.device != "cpu":
            nodes.check_gpus()
        self._plan_with = partial(nodes.plan_for, compute, trials, connection, independent=independent)
        self.plan = self._plan_with()
        self._specs: dict[RunSpec, Any] = {}

    def _shared(self, spec: RunSpec) -> Any:
        if spec not in self._specs:
            self._specs[spec] = ray.put(spec)
        return self._specs[spec]

    @contextmanager
    def started(
        self, spec: RunSpec, entries: Sequence[Storage], run: Storage, *, training: bool
    ) -> Iterator[ModelSize]:
        """Share the prepared sessions, settle the plan, and start the workers if there is `training` to do."""
        connection, self._folders = self._connection, [entry.local for entry in entries]
        most = self._plan_with(trials_a_gpu=MOST_TRIALS_A_GPU) if training and self.plan.gpus else self.plan
        # A step of a lab's own loop or estimator can't be taken alone, to be measured.
        measurable = not (own := spec.stored_space.own) or own.kind == "network"
        packing = measurable and most.concurrent > self.plan.concurrent
        with ExitStack() as stack:
            if training and not packing:  # The workers take long to start, so they do that meanwhile.
                self._groups = stack.enter_context(WorkerGroups(self.plan, connection))
            size = self._model_size(spec) if measurable else ModelSize()
            size.check_fits(nodes.largest_memory(self.plan))
            self._data = stack.enter_context(datasets.shared_data(Store(self._folders), run, self.plan, connection))
            if packing:
                self.plan = self._packed_plan(spec)
                self._groups = stack.enter_context(WorkerGroups(self.plan, connection))
            if measurable and not (
                self._compute.threads or self.plan.threads == 1 or self.plan.gpus or size.parameters >= LARGE_PARAMETERS
            ):
                self.plan = replace(self.plan, threads=min(self.plan.threads, self._useful_threads(spec)))
            yield size

    def _model_size(self, spec: RunSpec) -> ModelSize:
        """Building a model without its weights imports much more of torch, which a forked worker has already."""
        if self._connection.kind == "private" and FORKS:
            with suppress(RunError):
                return cast(ModelSize, self.beside_driver(lambda spec, _: sizing.measure(spec), spec).result())
        return sizing.measure(spec)

    def _packed_plan(self, spec: RunSpec) -> Plan:
        connection, deadline = self._connection, time.monotonic() + MEASURING_SECONDS
        connection.progress.doing("measuring a step's memory on a GPU")
        call = RemoteCall(
            _trials_a_gpu.options(runtime_env=connection.runtime_env).remote(self._shared(spec), self._data)
        )
        try:
            return self._plan_with(trials_a_gpu=call.result(lambda: connection.stop() or time.monotonic() > deadline))
        except (RunError, TimeoutError) as error:
            connection.progress.notice(
                f"Trials won't share GPUs, as no step could be measured: {str(error) or 'no time'}."
            )
            return self.plan

    def _useful_threads(self, spec: RunSpec) -> int:
        self._connection.progress.doing("counting a step's operations")
        with suppress(RunError):  # The trials will record it.
            return int(self.beside_driver(sizing.useful_threads, spec).result())
        return 1

    def describe_plan(self) -> str:
        return nodes.describe_plan(self.plan)

    def beside_driver(self, function: Callable[[RunSpec, Store], Any], spec: RunSpec) -> RemoteCall:
        """Start `function(spec, store)` on the node that has all the data."""
        task = _call_beside_driver.options(**datasets.on_the_driver(self._connection))
        return RemoteCall(task.remote(function, self._shared(spec), self._folders))

    def on_device(self, function: Callable[..., Any], spec: RunSpec, *arguments: Any) -> RemoteCall:
        """Start `function(spec, store, device, ...)` on any node, with a trial's share of a GPU."""
        task = _call_on_device.options(num_gpus=self.plan.gpus, runtime_env=self._connection.runtime_env)
        return RemoteCall(task.remote(function, self._shared(spec), self._data, *arguments))

    def on_sessions(
        self, function: Callable[..., Any], spec: RunSpec, jobs: Sequence[Sequence[Any]]
    ) -> Iterator[tuple[int, Any]]:
        """Each job's place and result, as they end. A job is the places of its sessions, and then its arguments."""
        task, left = _call_on_sessions.options(runtime_env=self._connection.runtime_env), list(enumerate(jobs))[::-1]
        running: dict[Any, int] = {}
        try:
            while left or running:
                while left and len(running) < self.plan.concurrent:
                    place, job = left.pop()
                    running[task.remote(function, self._shared(spec), self._data, *job)] = place
                for ended in ray.wait(list(running), timeout=0.5)[0]:
                    yield running.pop(ended), RemoteCall(ended).result()
        finally:
            for reference in running:
                ray.cancel(reference)

    def streamed(
        self, function: Callable[..., Iterator[Any]], spec: RunSpec, store: Store, *arguments: Any
    ) -> Iterator[Any]:
        """Start the generator `function(spec, store, device, ...)` on any node, for sessions of its own."""
        data = SharedData.of(store, -1, datasets.on_the_driver(self._connection), f"blocks-{uuid.uuid4().hex}")
        task = _stream.options(num_gpus=self.plan.gpus, runtime_env=self._connection.runtime_env)
        return (RemoteCall(one).result() for one in task.remote(function, self._shared(spec), data, *arguments))

    def run_trials(self, spec: RunSpec, search: Search, writer: RunWriter) -> None:
        self._groups.pool.configure.remote([self._shared(spec), self._data], self.plan.threads)
        run_trials(search, self._groups, writer, self._connection)
