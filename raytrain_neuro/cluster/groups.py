"""Keeps one TorchTrainer alive for each concurrent trial, and rebuilds any that dies."""

import itertools
import logging
import os
import threading
import time
import uuid
from pathlib import Path
from typing import Any

import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

from raytrain_neuro.cluster.backend import OwnProcessGroup
from raytrain_neuro.cluster.datasets import SharedBlocks
from raytrain_neuro.cluster.nodes import live_nodes, on_this_node, possible_nodes
from raytrain_neuro.cluster.plan import Plan
from raytrain_neuro.cluster.switchboard import LOST, Switchboard
from raytrain_neuro.cluster.worker import Job, work
from raytrain_neuro.results.progress import Progress
from raytrain_neuro.wording import count

MOST_FAILED_STARTS = 3
CLOSING_SECONDS = 10
logger = logging.getLogger("ray.raytrain_neuro")


class WorkerGroups:
    """Starting a TorchTrainer costs more than many a trial, so trials borrow these through the switchboard.

    Attributes:
        address: What another process needs to find the switchboard.
        broken: Why workers can't be started at all, once that is clear.
    """

    def __init__(self, folder: Path, scratch: Path, blocks: SharedBlocks, plan: Plan, progress: Progress) -> None:
        name = f"raytrain-neuro-{uuid.uuid4().hex}"
        self.address = {"switchboard": name, "namespace": ray.get_runtime_context().namespace}
        self.switchboard: Any = Switchboard.options(name=name, scheduling_strategy=on_this_node()).remote()  # type: ignore[attr-defined]
        self.broken: str | None = None
        self._plan, self._scratch, self._progress = plan, scratch, progress
        home = os.environ.get("HOME") if len(ray.nodes()) == 1 else None
        self._job = ray.put(Job(folder, blocks, self.switchboard, plan.threads, plan.gpus > 0, home))
        self._closing = threading.Event()
        self._threads = [
            threading.Thread(target=self._keep, args=(slot,), daemon=True) for slot in range(plan.concurrent)
        ]

    def __enter__(self) -> "WorkerGroups":
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self.switchboard.stop.remote(close=True)
        deadline = time.monotonic() + CLOSING_SECONDS
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))
        ray.kill(self.switchboard)

    def _keep(self, slot: int) -> None:
        failed_starts = 0
        while workers := self._wait_for_room(slot):
            name = f"group-{slot}-{uuid.uuid4().hex[:8]}"
            try:
                self._trainer(slot, name, workers).fit()
            except Exception as error:
                if self._closing.is_set():
                    return
                logger.warning("%s ended: %s", name, error)
                cause = _cause(error)
                started = ray.get(self.switchboard.has_started.remote(name))
                ray.get(self.switchboard.retire.remote(name, {"status": LOST, "cause": cause}))
                if started:
                    failed_starts = 0
                    self._progress.notice("A group of workers ended, and is being started again.")
                elif "timed out" in cause:
                    self._progress.notice(
                        f"Waiting for the cluster to free or add room for {count(workers, 'worker')}."
                    )
                elif (failed_starts := failed_starts + 1) == MOST_FAILED_STARTS:
                    self.broken = f"The workers can't be started: {cause}"
                    return

    def _wait_for_room(self, slot: int) -> int:
        """Workers for this slot, or 0 once closing. A cluster that has lost a node gets fewer, with the same result."""
        for attempt in itertools.count():
            if self._closing.wait(1 if attempt else 0):
                break
            room = max(self._plan.room(live_nodes()), self._plan.room(possible_nodes()))
            if room >= (slot + 1) * self._plan.workers:
                return self._plan.workers
            if slot == 0 and room:
                self._progress.notice(f"The cluster has shrunk, so trials go on with {count(room, 'worker')}.")
                return room
            if slot == attempt == 0:
                self._progress.notice("The cluster has no room for a worker. Waiting for a node to join.")
        return 0

    def _trainer(self, slot: int, name: str, workers: int) -> TorchTrainer:
        plan = self._plan
        resources = {"CPU": plan.cpus} | ({"GPU": plan.gpus} if plan.gpus else {})
        no_retries = FailureConfig(max_failures=0, controller_failure_limit=0, max_preemption_failures=0)
        return TorchTrainer(
            work,
            train_loop_config={"job": [self._job], "slot": slot, "name": name},
            torch_config=OwnProcessGroup(),  # type: ignore[arg-type]
            scaling_config=ScalingConfig(num_workers=workers, use_gpu=plan.gpus > 0, resources_per_worker=resources),
            run_config=RunConfig(name=name, storage_path=str(self._scratch), failure_config=no_retries),
        )


def _cause(error: Exception) -> str:
    text = str(error)
    if "OutOfMemoryError" in text or "running low on memory" in text:
        return "its worker ran out of memory"
    if "ActorDiedError" in text or "actor died" in text or "health check" in text:
        return "its worker died, perhaps for lack of memory"
    telling = [line.strip() for line in text.splitlines() if "Error" in line or "timed out" in line]
    return next((line for line in telling if "timed out" in line), (telling or [type(error).__name__])[-1])[:300]
