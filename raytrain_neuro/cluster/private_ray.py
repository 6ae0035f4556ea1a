"""A Ray for one command on this machine. This must be usable before Ray or torch is imported."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from raytrain_neuro.cluster import fork_client
from raytrain_neuro.cluster.environment import (
    UNWATCHED,
    allocated_cores,
    allocated_memory,
    driver_environment,
    environment,
    private_environment,
)
from raytrain_neuro.cluster.fork_server import forking_workers
from raytrain_neuro.errors import InputError

# Ray's sockets go about 65 characters below its temporary folder, and a socket's path may have 103.
LONGEST_TEMP_PATH = 25
OBJECT_STORE_SHARE = 0.25
# Nothing uses these processes on one machine with no dashboard, and each would import Ray anew.
UNUSED_SERVICES = ("start_api_server", "start_monitor", "start_log_monitor")


@dataclass(frozen=True)
class PrivateRay:
    """`variables` must be in the environment from Ray's import to its end, and `home` while it starts."""

    scratch: Path
    home: str
    variables: dict[str, str]

    @classmethod
    @contextmanager
    def prepared(cls, temp_dir: Path | None) -> Iterator[Self]:
        with _scratch(temp_dir) as scratch:
            variables = private_environment(os.environ, scratch) | UNWATCHED
            home = variables.pop("HOME")
            with forking_workers(scratch, driver_environment(os.environ) | variables) as forking:
                yield cls(scratch, home, variables | forking)

    @contextmanager
    def running(self) -> Iterator[None]:
        import ray
        import torch
        from ray._private import node, ray_constants

        # Ray read this setting when it was first imported, which in a notebook may be long ago.
        ray_constants.ENABLE_RAY_CLUSTER = False
        cores = allocated_cores(os.environ)
        try:
            with environment({"HOME": self.home}), ExitStack() as changes:
                for service in UNUSED_SERVICES:
                    changes.enter_context(_replaced(node.Node, service, lambda *_, **__: None))
                if fork_client.SOCKET_VARIABLE in self.variables:
                    changes.enter_context(_replaced(ray_constants, "SETUP_WORKER_FILENAME", fork_client.__file__))
                ray.init(
                    "local",
                    num_cpus=cores,
                    num_gpus=torch.cuda.device_count(),
                    object_store_memory=_object_store_bytes(cores),
                    include_dashboard=False,
                    log_to_driver=False,
                    configure_logging=False,
                    _temp_dir=str(self.scratch),
                    _system_config={"preload_python_modules": ["raytrain_neuro.collector"]},
                )
            yield
        finally:
            ray.shutdown()


def _object_store_bytes(cores: int) -> int:
    memory = int(OBJECT_STORE_SHARE * allocated_memory(os.environ, cores))
    if Path("/dev/shm").is_dir():
        memory = min(memory, int(0.9 * shutil.disk_usage("/dev/shm").free))
    return min(max(memory, 80 << 20), (2 if sys.platform == "darwin" else 64) << 30)


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    usual = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, usual)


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
