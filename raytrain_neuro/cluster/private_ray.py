"""A Ray for this process alone, on this machine.

A process of its own starts it, because Ray reads its settings when it is imported, which in a notebook may be long ago.
"""

import atexit
import os
import select
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from raytrain_neuro.cluster import fork_server
from raytrain_neuro.cluster.environment import (
    LOCAL_HEAD,
    WORKER,
    allocated_cores,
    allocated_memory,
    driver_environment,
    private_connection,
    private_environment,
)
from raytrain_neuro.data.storage import downloads
from raytrain_neuro.messages import InputError, RunError

# Ray's sockets go about 80 characters below our choice of folder, and a socket's path may have 103.
LONGEST_TEMP_PATH = 21
OBJECT_STORE_SHARE = 0.25
START_SECONDS = 180
# After a call, its Ray waits this long for the next.
IDLE_SECONDS = 300.0
# On macOS, system libraries don't work after a fork.
FORKS = sys.platform == "linux"


class PrivateRay:
    """It ends with this process, however that ends.

    Attributes:
        runtime_env: For the job that joins it.
    """

    def __init__(self, temp_dir: Path | None) -> None:
        self._held, self._port, self.timer = ExitStack(), "", threading.Timer(IDLE_SECONDS, close_idle)
        self.scratch = scratch = self._held.enter_context(scratch_folder(temp_dir))
        variables = os.environ | driver_environment(os.environ) | private_environment(os.environ, scratch)
        variables |= LOCAL_HEAD | {"RAY_TMPDIR": str(scratch)}
        variables.pop("RAY_ADDRESS", None)
        variables["PYTHONPATH"] = _python_path()
        variables["NETRC"] = os.environ.get("NETRC", str(Path.home() / ".netrc"))  # W&B's logger has its login there.
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        command = [sys.executable, "-P", "-m", __name__, str(Path.home())]
        # In a session of its own, because Ctrl-C is for the driver, which still has trials to save.
        self.head: Any = self._held.enter_context(
            subprocess.Popen(command, env=variables, start_new_session=True, **pipes)
        )
        self.runtime_env = {"py_executable": shlex.join(["sh", str(scratch / fork_server.LAUNCHER)])} if FORKS else {}

    def address(self) -> str:
        """Waits for the start."""
        if not self._port:
            if not select.select([self.head.stdout], [], [], START_SECONDS)[0]:
                raise RunError(f"Ray didn't start within {START_SECONDS} s. The machine or --temp-dir may be too busy")
            if not (answer := self.head.stdout.readline().decode().strip()).isdigit():
                cause = answer or "its process died"
                raise RunError(f"Ray couldn't start, perhaps as the machine is too busy ({cause})")
            self._port, self._services = answer, psutil.Process(self.head.pid).children()
        # Ray swaps 127.0.0.1 for the machine's outward address, where this one doesn't listen.
        return f"[::ffff:127.0.0.1]:{self._port}"

    def is_whole(self) -> bool:
        with suppress(psutil.Error):
            return bool(self._port) and all(one.status() != psutil.STATUS_ZOMBIE for one in self._services)
        return False

    def end_workers(self) -> None:
        """Their memory and GPUs are free at once, even if one has frozen."""
        for service in self._services:
            with suppress(psutil.Error):
                if fork_server.__file__ in service.cmdline():
                    _kill_descendants(service.pid)

    def close(self) -> None:
        self.timer.cancel()
        with self._held:
            _kill_descendants(self.head.pid)
            self.head.kill()


# The Ray that stands idle, under the settings that its last call left.
_idle: dict[str, PrivateRay] = {}


def _python_path() -> str:
    """Without our copies of a lab's files, of which each worker makes its own."""
    return os.pathsep.join(str(Path(one).absolute()) for one in sys.path if not Path(one).is_relative_to(downloads()))


def _settings(temp_dir: Path | None) -> str:
    variables = os.environ | driver_environment(os.environ) | private_connection(os.environ)
    return repr([temp_dir, sorted(variables.items()), _python_path(), Path.cwd(), allocated_cores(os.environ)])


@atexit.register
def close_idle() -> None:
    with suppress(KeyError):
        while True:
            _idle.popitem()[1].close()


os.register_at_fork(after_in_child=_idle.clear)


@contextmanager
def private_ray(temp_dir: Path | None) -> Iterator[PrivateRay]:
    """The last call's, unless something has changed that its processes would have inherited."""
    key = _settings(temp_dir)
    private = _idle.pop(key, None) if key in _idle and _idle[key].is_whole() else None
    close_idle()
    private = private or PrivateRay(temp_dir)
    private.timer.cancel()
    try:
        yield private
        if private.is_whole():
            private.end_workers()
            private.timer = threading.Timer(IDLE_SECONDS, close_idle)
            private.timer.daemon, _idle[_settings(temp_dir)] = True, private
            private.timer.start()
    finally:
        if private not in _idle.values():
            private.close()


def _kill_descendants(pid: int) -> None:
    """Ray has nothing to save, and its agents would linger."""
    with suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                process.kill()


@contextmanager
def scratch_folder(chosen: Path | None) -> Iterator[Path]:
    base = chosen or Path(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir())
    try:
        base.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp("", "rn", base))
    except OSError as error:
        raise InputError(f"{base} can't be written ({error.strerror}). Choose another --temp-dir.") from error
    made, owner = [folder], os.getpid()
    try:
        if len(os.fsencode(base)) > LONGEST_TEMP_PATH:
            made.append(Path(tempfile.mkdtemp("", "rn", "/tmp")))
            (folder := made[1] / "t").symlink_to(made[0].resolve())
        yield folder
    finally:
        # A forked child, such as a DataLoader's worker, also gets here when it lets go of this generator.
        for one in made if os.getpid() == owner else ():
            shutil.rmtree(one, ignore_errors=True)


def _object_store_bytes(cores: int) -> int:
    memory = int(OBJECT_STORE_SHARE * allocated_memory(os.environ, cores))
    if Path("/dev/shm").is_dir():
        memory = min(memory, int(0.9 * shutil.disk_usage("/dev/shm").free))
    return min(max(memory, 80 << 20), (2 if sys.platform == "darwin" else 64) << 30)


def _serve() -> None:
    """Answer with the port or the error, and keep Ray up until the input is closed."""
    answer = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    if FORKS:  # With what its libraries read as they load.
        launcher = fork_server.start(os.environ["RAY_TMPDIR"], WORKER | dict(os.environ) | {"HOME": sys.argv[1]})
        if os.access(launcher, os.X_OK):  # Or each worker would import Ray once more, only to read its runtime_env.
            sys.executable = launcher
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
