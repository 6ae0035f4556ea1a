"""A Ray for one command on this machine.

A process of its own starts it, because Ray reads its settings when it is imported, which in a notebook may be long ago.
"""

import os
import select
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from raytrain_neuro.cluster.environment import (
    LOCAL_HEAD,
    allocated_cores,
    allocated_memory,
    driver_environment,
    private_environment,
)
from raytrain_neuro.messages import InputError, RunError

# Ray's sockets go about 80 characters below our choice of folder, and a socket's path may have 103.
LONGEST_TEMP_PATH = 21
OBJECT_STORE_SHARE = 0.25
START_SECONDS = 180


class PrivateRay:
    """It ends with this process, however that ends."""

    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        variables = os.environ | driver_environment(os.environ) | private_environment(os.environ, scratch)
        variables |= LOCAL_HEAD | {"RAY_TMPDIR": str(scratch)}
        variables.pop("RAY_ADDRESS", None)
        variables["PYTHONPATH"] = os.pathsep.join(str(Path(path).absolute()) for path in sys.path)
        variables["NETRC"] = os.environ.get("NETRC", str(Path.home() / ".netrc"))  # W&B's logger has its login there.
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        # In a session of its own, because Ctrl-C is for the driver, which still has trials to save.
        self.head: Any = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__], env=variables, start_new_session=True, **pipes
        )

    def address(self) -> str:
        """Waits for the start."""
        if not select.select([self.head.stdout], [], [], START_SECONDS)[0]:
            raise RunError(f"Ray didn't start within {START_SECONDS} s. The machine or --temp-dir may be too busy")
        answer = self.head.stdout.readline().decode().strip()
        if not answer.isdigit():
            raise RunError(f"Ray couldn't start, perhaps as the machine is too busy ({answer or 'its process died'})")
        # Ray swaps 127.0.0.1 for the machine's outward address, where this one doesn't listen.
        return f"[::ffff:127.0.0.1]:{answer}"


@contextmanager
def private_ray(temp_dir: Path | None) -> Iterator[PrivateRay]:
    with scratch_folder(temp_dir) as scratch, (private := PrivateRay(scratch)).head:
        try:
            yield private
        finally:
            _kill_descendants(private.head.pid)
            private.head.kill()


def _kill_descendants(pid: int) -> None:
    """Ray has nothing to save, and its agents would linger."""
    with suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                process.kill()


@contextmanager
def scratch_folder(chosen: Path | None) -> Iterator[Path]:
    base = chosen or Path(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir())
    with ExitStack() as stack:
        try:
            base.mkdir(parents=True, exist_ok=True)
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory("", "rn", base, ignore_cleanup_errors=True)))
        except OSError as error:
            raise InputError(f"{base} can't be written ({error.strerror}). Choose another --temp-dir.") from error
        if len(os.fsencode(base)) > LONGEST_TEMP_PATH:
            link = Path(stack.enter_context(tempfile.TemporaryDirectory("", "rn", "/tmp"))) / "t"
            link.symlink_to(folder.resolve())
            folder = link
        yield folder


def _object_store_bytes(cores: int) -> int:
    memory = int(OBJECT_STORE_SHARE * allocated_memory(os.environ, cores))
    if Path("/dev/shm").is_dir():
        memory = min(memory, int(0.9 * shutil.disk_usage("/dev/shm").free))
    return min(max(memory, 80 << 20), (2 if sys.platform == "darwin" else 64) << 30)


def _serve() -> None:
    """Answer with the port or the error, and keep Ray up until the input is closed."""
    answer = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    import raytrain_neuro.cluster.collector  # noqa: F401, I001
    import ray

    cores = allocated_cores(os.environ)
    options = {"include_dashboard": False, "log_to_driver": False, "object_store_memory": _object_store_bytes(cores)}
    try:
        ray.init("local", num_cpus=cores, **options)
    except Exception as error:
        print(" ".join(str(error).split())[:300], file=answer)
        raise
    print(ray.get_runtime_context().gcs_address.rpartition(":")[2], file=answer)
    sys.stdin.read()
    _kill_descendants(os.getpid())
    shutil.rmtree(Path(os.environ["RAY_TMPDIR"]).resolve(), ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    _serve()
