"""Joins a Ray cluster, or starts a private one, and sends Ray's own chatter to a file."""

import importlib
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import TextIO

from raytrain_neuro.cluster.environment import driver_environment, environment, job_working_folder
from raytrain_neuro.cluster.private_ray import PrivateRay
from raytrain_neuro.cluster.stopping import Stop
from raytrain_neuro.errors import InputError
from raytrain_neuro.results.request import Compute, absolute


def _address(compute: Compute) -> str:
    return compute.address or os.environ.get("RAY_ADDRESS") or "local"


def _already_connected() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


@contextmanager
def getting_ready(compute: Compute) -> Iterator[PrivateRay | None]:
    """The private Ray that `connected` will start, if any. Entered early, its imports overlap the caller's."""
    if _already_connected() or _address(compute) != "local":
        yield None
    else:
        with PrivateRay.prepared(absolute(compute.temp_dir) if compute.temp_dir else None) as private:
            yield private


@contextmanager
def connected(log: Path, compute: Compute, stop: Stop, private: PrivateRay | None = None) -> Iterator[None]:
    """A Ray that this process is already part of is used, and left running."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        stack.enter_context(environment(driver_environment(os.environ)))
        if _already_connected():
            stack.enter_context(_chatter_to(log))
            stop.disconnects = False
        elif private := private or stack.enter_context(getting_ready(compute)):
            stack.enter_context(environment(private.variables))
            stack.enter_context(_chatter_to(log))
            stack.enter_context(private.running())
        else:
            stack.enter_context(_existing_ray(log, _address(compute)))
        # After Ray's start, which sets a SIGTERM handler of its own.
        with stop.catching_signals(patiently=False):
            yield


@contextmanager
def _existing_ray(log: Path, address: str) -> Iterator[None]:
    if "://" in address:
        raise InputError(f"{address} isn't a cluster's HOST:PORT. From outside the cluster, use `ray job submit`.")
    import ray

    job_folder = job_working_folder() and Path.cwd()
    with _chatter_to(log):
        try:
            ray.init(address, log_to_driver=False, configure_logging=False)
        except Exception as error:
            raise InputError(f"Can't join the Ray cluster at {address}: {error}") from error
        try:
            if job_folder:
                _reenter(job_folder)
            yield
        finally:
            ray.shutdown()


def _reenter(job_folder: Path) -> None:
    """Another node on this machine deletes a job's working folder and unpacks it again, when the job joins Ray."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    nodes = {node["NodeID"]: node["NodeManagerHostname"] for node in ray.nodes() if node["Alive"]}
    host = nodes.pop(ray.get_runtime_context().get_node_id(), None)
    # A task starts only once its node has the folder. This one imports nothing from it.
    unpacked = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(lambda: None)
    for node in (node for node, name in nodes.items() if name == host):
        ray.wait([unpacked.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)).remote()])
    os.chdir(job_folder)
    importlib.invalidate_caches()


@contextmanager
def _chatter_to(path: Path) -> Iterator[None]:
    with path.open("a", buffering=1, encoding="utf-8") as file:
        # Importing these sets up their loggers, which would undo ours if it came later.
        import optuna  # noqa: F401
        import ray.data
        import ray.train
        import ray.tune  # noqa: F401

        with redirect_stdout(file), redirect_stderr(file), _loggers_to(file):
            yield


@contextmanager
def _loggers_to(file: TextIO) -> Iterator[None]:
    handler = logging.StreamHandler(file)
    handler.setLevel(logging.INFO)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    names = [name for name in logging.root.manager.loggerDict if name.partition(".")[0] in ("ray", "optuna")]
    loggers = [logger for logger in map(logging.getLogger, names) if logger.handlers]
    before = [(logger.handlers, logger.propagate) for logger in loggers]
    for logger in loggers:
        logger.handlers, logger.propagate = [handler], False
    try:
        yield
    finally:
        for logger, (handlers, propagate) in zip(loggers, before, strict=True):
            logger.handlers, logger.propagate = handlers, propagate
