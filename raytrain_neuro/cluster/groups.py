"""Keeps one TorchTrainer alive for each concurrent trial, and replaces any that dies or falls silent."""

import logging
import math
import os
import pickle
import threading
import time
import uuid
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer
from ray.util.placement_group import PlacementGroup

from raytrain_neuro.cluster import nodes
from raytrain_neuro.cluster.compute import Plan
from raytrain_neuro.cluster.connection import Connection
from raytrain_neuro.cluster.controller import OwnProcessGroup, RegisterController
from raytrain_neuro.cluster.environment import SILENCE_VARIABLE, installed
from raytrain_neuro.cluster.pool import IDLE, GroupStatus, WorkerPool
from raytrain_neuro.cluster.worker import work
from raytrain_neuro.messages import RunError, count, duration
from raytrain_neuro.runs.records import TrialUpdate

MOST_FAILED_STARTS = 3
SHORTEST_TIME_TO_START = 180.0
SILENCE_WHEN_STOPPING = 3.0
LONGEST_WAIT_FOR_ROOM = 900.0
NO_ROOM = "there was no room"
logger = logging.getLogger("ray.raytrain_neuro")


@dataclass
class _Trainer:
    name: str
    thread: threading.Thread
    error: Exception | None = None
    heard: float | None = None
    silence: float = 0.0


class WorkerGroups:
    """The driver keeps them, since a TorchTrainer is slow to start and Tune discards its actors at will."""

    def __init__(self, plan: Plan, connection: Connection) -> None:
        actor = ray.remote(num_cpus=0, max_concurrency=10_000, label_selector=nodes.on_nodes(nodes.this_node()))
        self.pool = actor(WorkerPool).remote()
        self.plan, self._connection, self._progress = plan, connection, connection.progress
        self._config = {"pool": self.pool, "packages": installed()}
        self._patience = float(os.environ[SILENCE_VARIABLE])
        self._time_to_start = max(SHORTEST_TIME_TO_START, self._patience)
        self._groups: dict[int, _Trainer] = {}
        self._wanted: float = plan.concurrent
        self._threads: list[threading.Thread] = []
        self._closed, self._earlier_placements = False, set(ray.util.placement_group_table())
        self._failed_starts: Counter[int] = Counter()
        self._unclaimed: dict[str, float] = {}
        self._polled, self._without_workers = time.monotonic(), 0.0

    def __enter__(self) -> "WorkerGroups":
        self._start_groups()
        return self

    def __exit__(self, *_: object) -> None:
        if self._closed:
            return
        self._closed = True
        self.pool.stop.remote(close=True)
        # A controller that is left to end by itself also ends its helpers.
        self._join(0 if self._connection.kind == "private" else 4)
        deadline = time.monotonic() + 10
        # No thread may still be calling Ray when it shuts down.
        while any(thread.is_alive() for thread in self._threads) and time.monotonic() < deadline:
            for group in self._groups.values():
                with suppress(ray.exceptions.RayError):
                    self._end(group, "the search has ended", timeout=2)
            self._join(0.3)
        ray.kill(self.pool)

    def _join(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def poll(self, unfinished: float = math.inf) -> list[TrialUpdate]:
        """The trials' updates since the last call. This also shows their progress, and replaces lost groups.

        Groups give their GPUs back once there are more of them than `unfinished` trials.
        """
        self._wanted = min(self.plan.concurrent, max(1, unfinished) if self.plan.gpus else math.inf)
        try:
            names = [group.name for group in self._groups.values()]
            if len(names) > self._wanted:
                self._get(self.pool.retire_idle.remote(names, self._wanted))
            updates, statuses, unclaimed = self._get(self.pool.poll.remote(names))
        except ray.exceptions.RayError as error:
            raise RunError(f"Ray's processes on the driver's node died or froze ({type(error).__name__})") from error
        # Time in which we weren't looking, as when this node was frozen itself, counts against nobody.
        now = time.monotonic()
        elapsed, self._polled = min(now - self._polled, 2.0), now
        for slot, group in list(self._groups.items()):
            status = statuses[group.name]
            if status.trial:
                self._progress.trial(status.trial)
            if cause := self._cause(group, status, elapsed):
                self._replace(slot, cause, status)
        self._unclaimed = {trial: self._unclaimed.get(trial, 0) + elapsed for trial in unclaimed}
        for trial_id in [trial for trial, seconds in self._unclaimed.items() if seconds > self._patience]:
            ray.kill(pickle.loads(unclaimed[trial_id]))  # Tune starts another.
            del self._unclaimed[trial_id]
        self._without_workers = 0 if any(g.heard for g in self._groups.values()) else self._without_workers + elapsed
        if self._without_workers > max(LONGEST_WAIT_FOR_ROOM, self._time_to_start):
            wanted = count(self.plan.workers, "worker")
            raise RunError(f"The cluster has had no room for {wanted} for {duration(self._without_workers)}")
        if len(self._groups) < self._wanted and not self._connection.stop():
            self._start_groups()
        return updates

    def count(self) -> int:
        return len(self._groups)

    def answered(self, trial_id: str) -> None:
        self._unclaimed.pop(trial_id, None)

    def _get(self, reference: Any) -> Any:
        waited = 0
        while not ray.wait([reference], timeout=1)[0]:
            waited += 1
            if waited > self._time_to_start or self._connection.stop.overdue():
                raise ray.exceptions.GetTimeoutError
        return ray.get(reference)

    def _cause(self, group: _Trainer, status: GroupStatus, elapsed: float) -> str | None:
        group.silence = group.silence + elapsed if status.heard == group.heard else 0
        group.heard = status.heard
        if status.cause or not group.thread.is_alive():
            return status.cause or _describe(group.error)
        if not group.heard:
            return "its workers didn't start in time" if group.silence > self._time_to_start else None
        limit = SILENCE_WHEN_STOPPING if self._connection.stop() else self._patience
        return f"a worker was silent for {limit:.0f} s" if group.silence > limit else None

    def _replace(self, slot: int, cause: str, status: GroupStatus) -> None:
        group = self._groups.pop(slot)
        logger.warning("%s ended: %s\n%s", group.name, cause, group.error or "")
        self._end(group, cause, timeout=self._patience)
        if cause == IDLE:
            return
        self._failed_starts[slot] = 0 if group.heard else self._failed_starts[slot] + (cause != NO_ROOM)
        if status.fatal or self._failed_starts[slot] == MOST_FAILED_STARTS:
            self._connection.stop.error = cause if status.fatal else f"The workers can't be started: {cause}"
        elif cause == NO_ROOM:
            self._progress.notice(
                f"Waiting for the cluster to free or add room for {count(self.plan.workers, 'worker')}."
            )
        elif not self._connection.stop():
            self._progress.notice(f"A group of workers is being started again, because {cause}.")

    def _end(self, group: _Trainer, cause: str, timeout: float) -> None:
        handles = ray.get(self.pool.retire.remote(group.name, cause), timeout=timeout)
        if placement := handles.get("placement"):  # This kills even a frozen worker.
            ray.util.remove_placement_group(placement)
            group.thread.join(0 if self._connection.stop() or self._connection.kind == "private" else 2)
        if handles.get("controller") and group.thread.is_alive():
            ray.kill(pickle.loads(handles["controller"]))
            if not placement:
                self._remove_unregistered_placement_groups(timeout)

    def _remove_unregistered_placement_groups(self, timeout: float) -> None:
        """A controller that is killed before its workers have started leaves theirs behind, and can't say which."""
        known = self._earlier_placements | ray.get(self.pool.placement_ids.remote(), timeout=timeout)
        job = ray.get_runtime_context().get_job_id()
        for key, entry in ray.util.placement_group_table().items():
            ours = key.endswith(job) and key not in known and entry["bundles"][0].get("CPU") == self.plan.cpus
            if ours and entry["state"] != "REMOVED":
                ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(key)))

    @cached_property
    def _autoscales(self) -> bool:
        return nodes.autoscales(self._connection)

    def _start_groups(self) -> None:
        """A cluster that has lost a node gets fewer groups, or one smaller group, with the same result."""
        room, wanted = self.plan.room(nodes.live_nodes()), self.plan.workers
        for slot in range(self.plan.concurrent):
            if slot in self._groups or len(self._groups) >= self._wanted:
                continue
            if room >= (len(self._groups) + 1) * wanted or self._autoscales:
                self._start(slot, wanted)
            elif room and not self._groups:
                self._progress.notice(f"The cluster has shrunk, so trials go on with {count(room, 'worker')}.")
                self._start(slot, room)

    def _start(self, slot: int, workers: int) -> None:
        name, plan = f"group-{slot}-{uuid.uuid4().hex[:8]}", self.plan
        resources = {"CPU": plan.cpus} | ({"GPU": plan.gpus} if plan.gpus else {})
        trainer = TorchTrainer(
            work,
            train_loop_config=self._config | {"name": name, "use_gpu": plan.gpus > 0, "needs_gpu": plan.needs_gpus},
            torch_config=OwnProcessGroup(),
            scaling_config=ScalingConfig(num_workers=workers, use_gpu=plan.gpus > 0, resources_per_worker=resources),
            run_config=RunConfig(
                name=name,
                storage_path=str(self._connection.scratch),
                # A failed group is built again for the nodes that are left, and its trial may go to another.
                failure_config=FailureConfig(max_failures=0, controller_failure_limit=0),
                callbacks=[RegisterController(self.pool, name)],
                worker_runtime_env=self._connection.runtime_env,
            ),
        )

        def fit() -> None:
            try:
                trainer.fit()
            except Exception as error:
                group.error = error

        group = self._groups[slot] = _Trainer(name, threading.Thread(target=fit, daemon=True))
        self._threads = [*filter(threading.Thread.is_alive, self._threads), group.thread]
        group.thread.start()


def _describe(error: Exception | None) -> str:
    text = str(error)
    if "WorkerGroupStartupTimeoutError" in text or "worker group startup timed out" in text:
        return NO_ROOM
    if "OutOfMemoryError" in text or "running low on memory" in text:
        return "its worker ran out of memory"
    if "has been hanging" in text:
        return "a worker was silent for too long"
    if "ActorDiedError" in text or "actor died" in text or "health check" in text:
        return "its worker died, perhaps for lack of memory"
    return ([line.strip() for line in text.splitlines() if "Error" in line] or [type(error).__name__])[-1][:300]
