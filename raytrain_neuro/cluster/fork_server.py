"""Imports torch and Ray once, and forks a private Ray's workers from itself.

A search needs about 15 processes, and importing in each of them would be most of its start-up.
"""

import argparse
import ctypes
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from raytrain_neuro.cluster import fork_client

PRELOADED = (
    *(f"raytrain_neuro.cluster.{name}" for name in ("trainer", "trainable", "side_work")),
    "torch._dynamo",  # Any optimiser imports it.
)
# CUDA doesn't survive a fork, and an import may have touched it.
GPU_DEVICES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
_SET_PARENT_DEATH_SIGNAL = 1


@contextmanager
def forking_workers(scratch: Path, variables: dict[str, str]) -> Iterator[dict[str, str]]:
    """Runs the server with more `variables`. Gives those that `fork_client` needs, or none if forking isn't safe."""
    if sys.platform != "linux" or any(Path(device).exists() for device in GPU_DEVICES):
        yield {}
        return
    address = str(scratch / "fork")
    variables = os.environ | variables | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen(socket.SOMAXCONN)
        server = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(listener.fileno())],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,  # If it fails, Ray starts ordinary workers, which report the same fault.
            pass_fds=[listener.fileno()],
            env=variables,
            process_group=0,  # Ctrl-C is for the driver.
        )
    with server:
        try:
            yield {fork_client.SOCKET_VARIABLE: address}
        finally:
            server.kill()


def _next_child(listener: socket.socket) -> socket.socket:
    """Returns only in a child, with its client. The server ends when the driver does, which closes its input."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        client, _ = listener.accept()
        if os.fork() == 0:
            ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.setpgid(0, 0)  # Ray ends a worker's whole process group.
            listener.close()
            return client
        client.close()
    os._exit(0)


def _become_worker(client: socket.socket) -> None:
    import numpy as np
    from ray._private.utils import update_envs

    request = json.loads(client.makefile("rb").readline())
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--serialized-runtime-env-context", dest="context", type=json.loads, default={})
    parser.add_argument("--language")
    options, sys.argv = parser.parse_known_args(request["arguments"])
    context = options.context
    if context.get("command_prefix") or context.get("container"):
        return
    if context.get("py_executable", sys.executable) != sys.executable:
        return
    os.environ.clear()
    os.environ.update(request["environment"])
    update_envs(context.get("env_vars", {}))
    np.random.seed()
    client.sendall(fork_client.STARTED)
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    gc.disable()
    for module in PRELOADED:
        importlib.import_module(module)
    gc.freeze()  # Or each child's first collection would copy every page.
    gc.enable()
    _become_worker(_next_child(socket.socket(fileno=int(sys.argv[1]))))
