"""Keeps one TorchTrainer alive for each concurrent trial, and rebuilds any that dies."""

import itertools
import logging
import os
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray

from raytrain_neuro.cluster.datasets import SharedBlocks
from raytrain_neuro.cluster.nodes import live_nodes, on_this_node, possible_nodes
from raytrain_neuro.cluster.plan import Plan
from raytrain_neuro.cluster.stopping import Stop
from raytrain_neuro.cluster.switchboard import LOST, Switchboard
from raytrain_neuro.cluster.trainer import GroupTrainer
from raytrain_neuro.cluster.worker import Job
from raytrain_neuro.errors import describe
from raytrain_neuro.results.progress import Progress
from raytrain_neuro.wording import count

MOST_FAILED_STARTS = 3
CLOSING_SECONDS = 40
logger = logging.getLogger("ray.raytrain_neuro")


class WorkerGroups:
    """Starting a TorchTrainer costs more than many a trial, so trials borrow these through the switchboard.

    Attributes:
        address: What another process needs to find the switchboard.
        broken: Why workers can't be started at all, once that is clear.
    """

    def __init__(
        self, folder: Path, scratch: Path, blocks: SharedBlocks, plan: Plan, stop: Stop, progress: Progress
    ) -> None:
        name = f"raytrain-neuro-{uuid.uuid4().hex}"
        self.address = {"switchboard": name, "namespace": ray.get_runtime_context().namespace}
        self.switchboard: Any = Switchboard.options(name=name, scheduling_strategy=on_this_node()).remote()  # type: ignore[attr-defined]
        self.broken: str | None = None
        self._plan, self._scratch, self._progress = plan, scratch, progress
        home = os.environ.get("HOME") if len(ray.nodes()) == 1 else None
        self._job = ray.put(Job(folder, blocks, self.switchboard, plan.threads, plan.gpus > 0, home))
        # A group that is killed while it starts keeps its resources until we leave Ray.
        self._grace = 1 if stop.disconnects else CLOSING_SECONDS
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
        started = time.monotonic()
        # No thread may still be calling Ray when it shuts down.
        while (alive := [t for t in self._threads if t.is_alive()]) and time.monotonic() < started + self._grace + 20:
            alive[0].join(0.2)
            if time.monotonic() > started + self._grace:
                with suppress(ray.exceptions.RayError):
                    for controller in ray.get(self.switchboard.controllers.remote(), timeout=5):
                        ray.kill(controller)
        ray.kill(self.switchboard)

    def _keep(self, slot: int) -> None:
        try:
            failed_starts = 0
            while workers := self._wait_for_room(slot):
                cause = self._run_group(slot, workers)
                failed_starts = failed_starts + 1 if cause else 0
                if failed_starts == MOST_FAILED_STARTS:
                    self.broken = f"The workers can't be started: {cause}."
                    return
        except Exception as error:
            self.broken = f"The Ray cluster was lost ({describe(error)})."

    def _run_group(self, slot: int, workers: int) -> str | None:
        """Run a group until it ends. Returns the cause if it couldn't be started for a reason other than room."""
        name = f"group-{slot}-{uuid.uuid4().hex[:8]}"
        settings = {"job": [self._job], "slot": slot, "name": name}
        try:
            GroupTrainer(settings, self._plan, workers, self._scratch, self.switchboard).fit()
        except Exception as error:
            logger.warning("%s ended: %s", name, error)
            cause = _cause(error)
        else:
            return None
        placement = ray.get(self.switchboard.retire.remote(name, {"status": LOST, "cause": cause}))
        if placement:
            ray.util.remove_placement_group(placement)
        if self._closing.is_set():
            return None
        if placement:
            self._progress.notice("A group of workers ended, and is being started again.")
        elif "timed out" in cause:
            self._progress.notice(f"Waiting for the cluster to free or add room for {count(workers, 'worker')}.")
        else:
            return cause
        return None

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


def _cause(error: Exception) -> str:
    text = str(error)
    if "OutOfMemoryError" in text or "running low on memory" in text:
        return "its worker ran out of memory"
    if "ActorDiedError" in text or "actor died" in text or "health check" in text:
        return "its worker died, perhaps for lack of memory"
    telling = [line.strip() for line in text.splitlines() if "Error" in line or "timed out" in line]
    return next((line for line in telling if "timed out" in line), (telling or [type(error).__name__])[-1])[:300]
