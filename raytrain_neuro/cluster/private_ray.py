"""A Ray for one command on this machine.

A process of its own starts it, because Ray reads its settings when it is imported, which in a notebook may be long ago.
"""

import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from raytrain_neuro.cluster.environment import LOCAL_HEAD, allocated_cores, allocated_memory, private_environment
from raytrain_neuro.errors import InputError, RunError

# Ray's sockets go about 80 characters below our choice of folder, and a socket's path may have 103.
LONGEST_TEMP_PATH = 21
OBJECT_STORE_SHARE = 0.25
START_SECONDS = 180


@contextmanager
def private_ray(scratch: Path, log: IO[str]) -> Iterator[Callable[[], str]]:
    """Starts Ray, and gives a function that waits for its address. Ray ends with this process, however that ends."""
    variables = os.environ | private_environment(os.environ, scratch) | LOCAL_HEAD | {"RAY_TMPDIR": str(scratch)}
    variables.pop("RAY_ADDRESS", None)
    variables["PYTHONPATH"] = os.pathsep.join(os.path.abspath(path) for path in sys.path)  # noqa: PTH100
    variables["NETRC"] = os.environ.get("NETRC", str(Path.home() / ".netrc"))  # Where W&B's logger finds its login.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
    # In a session of its own, because Ctrl-C is for the driver, which still has trials to save.
    head = subprocess.Popen([sys.executable, "-P", "-m", __name__], env=variables, start_new_session=True, **pipes)  # type: ignore[call-overload]

    def address() -> str:
        if not select.select([head.stdout], [], [], START_SECONDS)[0]:
            raise RunError(f"Ray didn't start within {START_SECONDS} s. The machine or --temp-dir may be too busy")
        answer = head.stdout.readline().decode().strip()
        if not answer.isdigit():
            raise RunError(f"Ray couldn't start, perhaps as the machine is too busy ({answer or 'its process died'})")
        # Ray swaps 127.0.0.1 for the machine's outward address, where this one doesn't listen.
        return f"[::ffff:127.0.0.1]:{answer}"

    with head:
        try:
            yield address
        finally:
            head.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                head.wait(5)
            with suppress(OSError):
                os.killpg(head.pid, signal.SIGKILL)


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
    ray.shutdown()
    shutil.rmtree(Path(os.environ["RAY_TMPDIR"]).resolve(), ignore_errors=True)
    os.killpg(0, signal.SIGKILL)  # Ray's agents would linger.


if __name__ == "__main__":
    _serve()
