"""Joins a Ray cluster, or starts a private one, and sends Ray's own chatter to a file."""

import importlib
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import TextIO

from raytrain_neuro.cluster.environment import (
    DRIVER,
    UNWATCHED,
    allocated_cores,
    allocated_memory,
    environment,
    job_working_folder,
    private_environment,
)
from raytrain_neuro.cluster.fork_server import forking_workers
from raytrain_neuro.cluster.stopping import Stop
from raytrain_neuro.errors import InputError
from raytrain_neuro.results.request import Compute, absolute

# Ray's sockets go about 65 characters below its temporary folder, and a socket's path may have 103.
LONGEST_TEMP_PATH = 25
OBJECT_STORE_SHARE = 0.25


@contextmanager
def connected(log: Path, compute: Compute, stop: Stop) -> Iterator[None]:
    """A Ray that this process is already part of is used, and left running."""
    address = compute.address or os.environ.get("RAY_ADDRESS") or "local"
    log.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        stack.enter_context(environment({name: os.environ.get(name, value) for name, value in DRIVER.items()}))
        if "ray" in sys.modules and sys.modules["ray"].is_initialized():
            stack.enter_context(_chatter_to(log))
            stop.disconnects = False
        elif address == "local":
            stack.enter_context(_private_ray(log, absolute(compute.temp_dir) if compute.temp_dir else None))
        else:
            stack.enter_context(_existing_ray(log, address))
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
def _private_ray(log: Path, temp_dir: Path | None) -> Iterator[None]:
    with _scratch(temp_dir) as scratch:
        private = private_environment(os.environ, scratch)
        home = {"HOME": private.pop("HOME")}
        with environment(private | UNWATCHED), forking_workers(scratch, log) as launcher:
            import ray
            import torch

            # Ray read this setting when it was first imported, which in a notebook may be long ago.
            ray._private.ray_constants.ENABLE_RAY_CLUSTER = False
            cores = allocated_cores(os.environ)
            memory = int(OBJECT_STORE_SHARE * allocated_memory(os.environ, cores))
            if Path("/dev/shm").is_dir():
                memory = min(memory, int(0.9 * shutil.disk_usage("/dev/shm").free))
            with _chatter_to(log):
                try:
                    with environment(home), _workers_started_by(launcher):
                        ray.init(
                            "local",
                            num_cpus=cores,
                            num_gpus=torch.cuda.device_count(),
                            object_store_memory=min(
                                max(memory, 80 << 20), (2 if sys.platform == "darwin" else 64) << 30
                            ),
                            include_dashboard=False,
                            log_to_driver=False,
                            configure_logging=False,
                            _temp_dir=str(scratch),
                            _system_config={"preload_python_modules": ["raytrain_neuro.collector"]},
                        )
                    yield
                finally:
                    ray.shutdown()


@contextmanager
def _workers_started_by(launcher: str | None) -> Iterator[None]:
    from ray._private import ray_constants

    usual = ray_constants.SETUP_WORKER_FILENAME
    ray_constants.SETUP_WORKER_FILENAME = launcher or usual
    try:
        yield
    finally:
        ray_constants.SETUP_WORKER_FILENAME = usual


@contextmanager
def _scratch(chosen: Path | None) -> Iterator[Path]:
    base = chosen or Path(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir())
    with ExitStack() as stack:
        try:
            base.mkdir(parents=True, exist_ok=True)
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory("", "rn", base, ignore_cleanup_errors=True)))
        except OSError as error:
            raise InputError(f"{base} can't be written ({error.strerror}). Choose another --temp-dir.") from error
        if len(os.fsencode(base)) > LONGEST_TEMP_PATH:
            link = Path(stack.enter_context(tempfile.TemporaryDirectory("", "rn", "/tmp"))) / "ray"
            link.symlink_to(folder.resolve())
            folder = link
        yield folder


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
