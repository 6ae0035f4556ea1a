"""What runs in each TorchTrainer worker: one trial after another, in lock-step with the search."""

import gc
import os
import socket
import traceback
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import ray
import ray.train
import ray.train.collective
import ray.train.torch
import torch
import torch.distributed as dist

from raytrain_neuro.cluster.datasets import SharedBlocks
from raytrain_neuro.cluster.switchboard import LOST, STORAGE, Reply
from raytrain_neuro.data.store import Store
from raytrain_neuro.errors import describe
from raytrain_neuro.results.recorder import RecordedTrial, StorageError
from raytrain_neuro.results.request import absolute
from raytrain_neuro.results.run import Run
from raytrain_neuro.training.collective import Collective, ProcessGroup
from raytrain_neuro.training.memory import keep_freed_memory


@dataclass(frozen=True)
class Job:
    """What every worker of a run is given. `home` is the user's, which a private Ray's processes don't inherit."""

    folder: Path
    blocks: SharedBlocks
    switchboard: Any
    threads: int
    use_gpu: bool
    home: str | None


def work(settings: dict[str, Any]) -> None:
    job: Job = ray.get(settings["job"][0])
    if job.home:
        os.environ["HOME"] = job.home
    run = Run(job.folder, trusted=True)
    rank = ray.train.get_context().get_world_rank()
    run.files.logs.mkdir(exist_ok=True)
    log = run.files.logs / f"worker-{settings['slot']}-{rank}.log"
    with log.open("a", buffering=1, encoding="utf-8") as file, redirect_stdout(file), redirect_stderr(file):
        _Worker(job, run, settings["name"]).serve()


class _Worker:
    def __init__(self, job: Job, run: Run, name: str) -> None:
        self._job, self._run, self._name = job, run, name
        torch.set_num_threads(job.threads)
        keep_freed_memory()
        self._device = (
            ray.train.torch.get_device() if job.use_gpu and torch.cuda.is_available() else torch.device("cpu")
        )
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        elif job.use_gpu:
            print("Ray gave this worker a GPU that torch can't use, so it trains on the CPU.")
        self._collective = _join_ranks(self._device)
        # Normalised, because the driver's blocks are found by path.
        self._store = Store([absolute(run.folder / folder) for folder in run.record.prepared], job.blocks.fetch)
        self._stop = job.switchboard.stopped.remote().future()
        self._trial: RecordedTrial | None = None
        # The first optimiser imports much of torch. Done now, that is start-up and not the first trial's time,
        # and once frozen, the modules' objects don't slow the collection after each trial.
        torch.optim.SGD([torch.zeros(1, requires_grad=True)])
        gc.freeze()

    def serve(self) -> None:
        done, reply = 0, None
        self._job.switchboard.enrol.remote(self._name, placement=ray.util.get_current_placement_group())
        while True:
            asked = self._job.switchboard.order.remote(self._name, done, reply) if self._collective.rank == 0 else None
            order = self._collective.gather(asked and ray.get(asked))[0]
            if order is None:
                break
            done, number = order
            reply = self._advance(number)
        if dist.is_initialized():
            dist.destroy_process_group()

    def _advance(self, number: int) -> Reply:
        try:
            if self._trial is None or self._trial.record.number != number:
                self._forget_trial()
                self._trial = RecordedTrial(
                    self._run, number, self._store, device=self._device, collective=self._collective
                )
            self._trial.advance(self._stop.done)
            return self._trial.record.model_dump(include={"status", "objective", "progress", "cause"})
        except Exception as error:
            traceback.print_exc()
            reply = {"status": _status_after(error), "cause": describe(error)}
            # The other ranks may be waiting in a collective, and a CUDA error outlasts its trial.
            if self._collective.ranks > 1 or (
                self._device.type == "cuda" and not isinstance(error, torch.OutOfMemoryError)
            ):
                ray.get(self._job.switchboard.retire.remote(self._name, reply))
                raise
        self._forget_trial()
        return reply

    def _forget_trial(self) -> None:
        self._trial = None
        gc.collect()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()


def _status_after(error: Exception) -> str:
    if isinstance(error, StorageError):
        return STORAGE
    frames = traceback.extract_tb(error.__traceback__)
    peer_died = isinstance(error, dist.DistError) or (
        isinstance(error, RuntimeError) and any("distributed_c10d" in frame.filename for frame in frames)
    )
    return LOST if peer_died else "failed"


def _join_ranks(device: torch.device) -> Collective:
    """Form the process group on the node's own address. torch's default store listens on every interface."""
    context = ray.train.get_context()
    rank, ranks = context.get_world_rank(), context.get_world_size()
    if ranks == 1:
        return Collective()
    listener, address = None, None
    if rank == 0:
        host = ray.util.get_node_ip_address()
        server = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        address, listener = server.getsockname()[:2], server.detach()
    host, port = ray.train.collective.broadcast_from_rank_zero(address)
    store = dist.TCPStore(host, port, ranks, rank == 0, timedelta(minutes=5), master_listen_fd=listener)
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", store=store, rank=rank, world_size=ranks)
    return ProcessGroup()
