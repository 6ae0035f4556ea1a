"""What runs in each TorchTrainer worker: one trial after another, in lock-step with the search."""

import gc
import threading
import time
import traceback
from contextlib import suppress
from typing import Any

import ray
import ray.train
import ray.train.torch
import torch
import torch.distributed as dist

from raytrain_neuro.cluster.blocks import FetchedBlocks, NodeError
from raytrain_neuro.cluster.process_group import join_ranks
from raytrain_neuro.data.store import Store
from raytrain_neuro.errors import RunError, describe
from raytrain_neuro.results.records import TrialRecord, TrialUpdate
from raytrain_neuro.runner.installation import installed, mismatch
from raytrain_neuro.runner.pool import Order, Result
from raytrain_neuro.runner.trial import Trial
from raytrain_neuro.training.memory import keep_freed_memory

HEARTBEAT_SECONDS = 1.0


def work(config: dict[str, Any]) -> None:
    pool, name = config["pool"], config["name"]
    ray.get(pool.register.remote(name, placement=ray.util.get_current_placement_group()))
    try:
        if problem := mismatch(ray.util.get_node_ip_address(), installed(), config["packages"]):
            raise NodeError(problem)
        _Worker(config).serve()
    except RunError as error:
        ray.get(pool.retire.remote(name, str(error), fatal=isinstance(error, NodeError)))
        raise


class _Worker:
    def __init__(self, config: dict[str, Any]) -> None:
        self._pool, self._name = config["pool"], config["name"]
        keep_freed_memory()
        use_gpu = config["use_gpu"] and torch.cuda.is_available()
        self._device = ray.train.torch.get_device() if use_gpu else torch.device("cpu")
        if use_gpu:
            torch.cuda.set_device(self._device)
        elif config["needs_gpu"]:
            node = ray.util.get_node_ip_address()
            raise NodeError(
                f"--device gpu: torch can't use the GPU of node {node}. Install a CUDA build of torch there."
            )
        elif config["use_gpu"]:
            print("Ray gave this worker a GPU that torch can't use, so it trains on the CPU.")
        self._trial: Trial | None = None
        self._update: TrialUpdate | None = None
        # The first optimiser imports much of torch. Done now, that is start-up and not the first trial's time,
        # and once frozen, the modules' objects don't slow the collection after each trial.
        torch.optim.SGD([torch.zeros(1, requires_grad=True)])
        gc.freeze()
        self._collective = join_ranks(self._device)
        self._stop = self._pool.stopped.remote().future()

    def serve(self) -> None:
        if not (settings := ray.get(self._pool.settings.remote())):
            return
        torch.set_num_threads(settings[1])
        self._shared = settings[0]
        self._spec, data = ray.get(self._shared)
        self._blocks = FetchedBlocks(data)
        self._store = Store(data.folders, self._blocks)
        threading.Thread(target=self._send_heartbeats, daemon=True).start()
        if self._collective.rank == 0:
            self._pool.register.remote(self._name, ready=True)
        done = 0
        # Every rank waits at the pool. Waiting in a collective would run into its time limit.
        while order := ray.get(self._pool.next_order.remote(self._name, done, self._trial is not None)):
            if order.start or not order.turn:
                self._forget_trial()
            if order.turn:
                done, result = order.turn, self._train(order)
                if self._collective.rank == 0:
                    ray.get(self._pool.report.remote(self._name, self._update, result))
                self._update = None
        self._forget_trial()
        if dist.is_initialized():
            dist.destroy_process_group()

    def _send_heartbeats(self) -> None:
        with suppress(ray.exceptions.RayError):
            while True:
                ray.get(self._pool.heartbeat.remote(self._name, self._collective.rank, self._position()))
                time.sleep(HEARTBEAT_SECONDS)

    def _position(self) -> TrialRecord | None:
        if not (trial := self._trial) or self._collective.rank:
            return None
        known = trial.record.model_dump(include={"number", "params", "objective", "seconds"})
        return TrialRecord(**known, epochs=trial.loop.epoch, steps=trial.record.steps, progress=trial.record.progress)

    def _send(self, update: TrialUpdate, with_result: bool) -> None:
        if with_result:
            self._update = update
        else:
            ray.get(self._pool.report.remote(self._name, update))

    def _train(self, order: Order) -> Result:
        try:
            if order.shared and order.shared != self._shared:  # `evaluate` has gone on to other settings.
                self._shared, self._spec = order.shared, ray.get(order.shared[0])
            if order.start:
                options: dict[str, Any] = {"device": self._device, "collective": self._collective}
                self._trial = Trial(self._spec, order.start, order.state, self._store, self._send, **options)
            assert self._trial
            return self._result(self._trial, self._trial.advance(self._stop.done))
        except (NodeError, ray.exceptions.RayError):
            raise
        except Exception as error:
            traceback.print_exc()
            if isinstance(error, OSError) and self._blocks.lost_a_file():
                raise NodeError(f"The prepared data was deleted meanwhile ({describe(error)})") from error
            cause = describe(error)
            # The other ranks may be waiting in a collective, and a CUDA error outlasts its trial.
            cuda_broken = self._device.type == "cuda" and not isinstance(error, torch.OutOfMemoryError)
            if self._collective.ranks > 1 or cuda_broken:
                lost = _peer_died(error)
                cause = "one of its workers died, perhaps for lack of memory" if lost else cause
                ray.get(self._pool.retire.remote(self._name, cause, failed=not lost))
                raise
        self._forget_trial()
        return {"status": "failed", "cause": cause}

    def _result(self, trial: Trial, row: dict[str, float]) -> Result:
        # Each session's score stays in the history. MLflow refuses many a session's id as a metric's name.
        by_session = f"{trial.loop.objective.name}/"
        result: Result = {name: value for name, value in row.items() if not name.startswith(by_session)}
        result["fetched_bytes"] = max(self._collective.gather(self._blocks.bytes))
        return result | trial.record.model_dump(include={"status", "cause"}, exclude_none=True)

    def _forget_trial(self) -> None:
        if trial := self._trial:
            self._trial = None
            try:
                trial.loop.end()
            except Exception:  # The trial has its result, and the worker has others to train.
                traceback.print_exc()
            del trial
            gc.collect()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()


def _peer_died(error: Exception) -> bool:
    frames = traceback.extract_tb(error.__traceback__)
    return isinstance(error, dist.DistError) or (
        isinstance(error, RuntimeError) and any("distributed_c10d" in frame.filename for frame in frames)
    )
