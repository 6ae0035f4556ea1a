"""Joins a Ray cluster, or starts a private one."""

import importlib
import io
import logging
import os
import re
import socket
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from raytrain_neuro.cluster.compute import Compute
from raytrain_neuro.cluster.environment import (
    TRAIN_VERSION_VARIABLE,
    WORKER,
    driver_environment,
    environment,
    job_working_folder,
    private_connection,
)
from raytrain_neuro.cluster.private_ray import PrivateRay, private_ray, scratch_folder
from raytrain_neuro.data.storage import Storage
from raytrain_neuro.messages import InputError
from raytrain_neuro.search.progress import Progress
from raytrain_neuro.search.stopping import OutOfTime, Stop

JOIN_SECONDS = 90
# What an HTTP/2 client says first: the preface, and empty settings.
HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"


@dataclass(frozen=True)
class Connection:
    """One command's use of Ray.

    Attributes:
        kind: A `borrowed` connection was made by the caller, and outlives the command.
        scratch: A temporary folder on the driver's machine.
        runtime_env: For the training workers and our tasks.
    """

    kind: Literal["private", "joined", "borrowed"]
    scratch: Path
    runtime_env: dict[str, Any]
    stop: Stop
    progress: Progress


def _kind(compute: Compute) -> tuple[Any, str]:
    address = compute.address or os.environ.get("RAY_ADDRESS") or "local"
    borrowed = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    return "borrowed" if borrowed else "private" if address == "local" else "joined", address


def _temp_dir(compute: Compute) -> Path | None:
    return Storage.of(compute.temp_dir).local if compute.temp_dir else None


@contextmanager
def started_early(compute: Compute) -> Iterator[PrivateRay | None]:
    """The private Ray that `connected` will need, if its start can overlap the import of torch."""
    if _kind(compute)[0] == "private" and "torch" not in sys.modules:
        with private_ray(_temp_dir(compute)) as private:
            yield private
    else:
        yield None


@contextmanager
def connected(
    log: Storage, compute: Compute, stop: Stop, progress: Progress, private: PrivateRay | None = None
) -> Iterator[Connection]:
    """A Ray that this process is already part of is used, and left running."""
    kind, address = _kind(compute)
    if (version := os.environ.get(TRAIN_VERSION_VARIABLE, "1")).lower() not in ("1", "true"):
        raise InputError(
            f"{TRAIN_VERSION_VARIABLE}={version} asks for the older Ray Train, which this doesn't run on. Set it to 1 "
            "for this command, or in the job's env_vars. The cluster's other jobs can keep theirs."
        )
    if kind == "joined":
        _check_listening(address)
    # Under `uv run`, a Ray that was imported before our settings uploads the working folder.
    excludes = {"excludes": ["*"]} if "ray" in sys.modules and "UV_RUN_RECURSION_DEPTH" in os.environ else {}
    progress.doing("starting Ray" if kind == "private" else "joining Ray")
    with ExitStack() as stack:
        stack.enter_context(environment(driver_environment(os.environ)))
        if kind == "private":
            private = private or stack.enter_context(private_ray(_temp_dir(compute)))
            stack.enter_context(environment(private_connection(os.environ)))
        scratch = private.scratch if private else stack.enter_context(scratch_folder(_temp_dir(compute)))
        stack.enter_context(output_to(log.download()))
        if kind != "borrowed":
            address, job = (private.address(), private.runtime_env) if private else (address, {})
            stack.enter_context(_joined(address, job | excludes, stop))
        variables = {name: os.environ.get(name, value) for name, value in WORKER.items()}
        # No command takes over another's idle processes, which may have imported other code of the lab's.
        variables["RAYTRAIN_NEURO_COMMAND"] = uuid.uuid4().hex
        if kind == "private":
            variables["HOME"] = str(Path.home())  # Ray's own processes have another.
        # Again, because Ray has set a SIGTERM handler of its own.
        with stop.catching_signals(patiently=False):
            yield Connection(kind, scratch, {"env_vars": variables}, stop, progress)


def _check_listening(address: str) -> None:
    """Ray would try a wrong address for minutes, and then blame the token."""
    host, _, port = address.rpartition(":")
    if address == "auto":
        return
    if "://" in address or not port.isdigit() or int(port) > 65535:
        raise InputError(f"{address} isn't a cluster's HOST:PORT. From outside the cluster, use `ray job submit`.")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), timeout=10) as server:
            server.sendall(HTTP2_GREETING)
            speaks_grpc = os.environ.get("RAY_USE_TLS") in ("1", "true") or server.recv(9)[3:4] == b"\4"
    except OSError as error:
        raise InputError(f"No Ray cluster answers at {address} ({error.strerror or error}). Is it started?") from error
    if not speaks_grpc:
        raise InputError(f"What listens at {address} isn't a Ray head. Give the port of `ray start`, usually 6379.")


@contextmanager
def _joined(address: str, runtime_env: dict[str, Any], stop: Stop) -> Iterator[None]:
    import ray

    job_folder, limit = job_working_folder() and Path.cwd(), Stop(time.monotonic(), JOIN_SECONDS)
    try:
        try:
            with limit.catching_signals(patiently=False):
                ray.init(address, runtime_env=runtime_env, configure_logging=False)
                if job_folder:
                    _reenter(job_folder)
        except (Exception, OutOfTime) as error:
            if stop():
                raise
            if isinstance(error.__cause__, Exception) and "RAY_AUTH_MODE is currently" in str(error.__cause__):
                raise InputError("Ray needs a token here. Set RAY_AUTH_MODE=token before `ray` is imported.") from error
            if len(found := re.findall(r"Ray: (\S+)\s+Python: (\S+)", str(error))) == 2:
                raise InputError(
                    "The cluster has Ray {} on Python {}, and this command has Ray {} on Python {}. ".format(
                        *sum(found, ())
                    )
                    + "They must be the very same. Install the cluster's here, or run there with `ray job submit`."
                ) from error
            raise InputError(f"Can't join the Ray cluster at {address}: {str(error) or 'no answer'}") from error
        finally:
            stop.signal = stop.signal or limit.signal
        yield
    finally:
        ray.shutdown()


def _reenter(job_folder: Path) -> None:
    """Another node on this machine deletes a job's working folder and unpacks it again, when the job joins Ray."""
    import ray

    nodes = {node["NodeID"]: node["NodeManagerHostname"] for node in ray.nodes() if node["Alive"]}
    host = nodes.pop(ray.get_runtime_context().get_node_id(), None)
    # A task starts only once its node has the folder. This one imports nothing from it.
    unpacked = ray.remote(num_cpus=0, max_retries=0)(lambda: None)
    for node in (node for node, name in nodes.items() if name == host):
        ray.wait([unpacked.options(label_selector={"ray.io/node-id": node}).remote()], timeout=JOIN_SECONDS / 3)
    os.chdir(job_folder)
    importlib.invalidate_caches()


class _Log(io.TextIOWrapper):
    def write(self, text: str) -> int:
        with suppress(OSError, ValueError):  # A full disk is reported where it matters.
            super().write(text)
        return len(text)


@contextmanager
def output_to(log: Path) -> Iterator[None]:
    # Importing these sets up their loggers, which would undo ours if it came later.
    import optuna  # noqa: F401
    import ray.data
    import ray.train
    import ray.tune  # noqa: F401

    log.parent.mkdir(parents=True, exist_ok=True)
    file = _Log(log.open("ab", buffering=0), "utf-8", write_through=True)
    handler = logging.StreamHandler(file)
    handler.setLevel(logging.INFO)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    names = [name for name in logging.root.manager.loggerDict if name.partition(".")[0] in ("ray", "optuna")]
    loggers = [logger for logger in map(logging.getLogger, names) if logger.handlers]
    before = [(logger.handlers, logger.propagate) for logger in loggers]
    for logger in loggers:
        logger.handlers, logger.propagate = [handler], False
    try:
        with file, redirect_stdout(file), redirect_stderr(file):
            yield
    finally:
        for logger, (handlers, propagate) in zip(loggers, before, strict=True):
            logger.handlers, logger.propagate = handlers, propagate
