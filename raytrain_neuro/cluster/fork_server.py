"""Starts a private Ray's workers by forking one process that has imported torch and Ray.

Ray Train and Tune start seven processes for a trial, and each would spend seconds, and its own memory, on imports. Ray
runs this file in Python's place, by `py_executable`, which it marks as experimental. So at the top this
imports only what is quick.
"""

import importlib
import json
import os
import runpy
import shlex
import socket
import socketserver
import subprocess
import sys
from pathlib import Path

# Nothing of the lab's, so every worker imports its code afresh.
PRELOADED = (
    "raytrain_neuro.cluster.collector",
    "raytrain_neuro.cluster.worker",
    "raytrain_neuro.tasks.decode.task",
    "raytrain_neuro.tasks.mtm.task",
    "ray.tune",
)
# With this, asking whether there is a GPU doesn't start CUDA, which wouldn't work after a fork.
FORK_SAFE_CUDA = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
LAUNCHER = "python"


def start(folder: str, variables: dict[str, str]) -> str:
    """Start the server, and return a script in the folder that stands in for Python."""
    words, launcher = ["-P", __file__, f"{folder}/fork"], Path(folder, LAUNCHER)
    subprocess.Popen([sys.executable, *words], env=variables | FORK_SAFE_CUDA, stdin=subprocess.DEVNULL)
    python = f"exec {shlex.quote(sys.executable)}"
    forking = f'case $1 in *_worker.py) {python} -S {shlex.join(words)} "$@";; esac'
    launcher.write_text(f'#!/bin/sh\n{forking}\n{python} "$@"\n', "utf-8")
    launcher.chmod(0o700)
    return str(launcher)


def request_fork(path: str, arguments: list[str]) -> None:
    """If the server is gone, this process becomes the worker."""
    try:
        with socket.socket(socket.AF_UNIX) as server:
            server.connect(path)
            server.sendall(json.dumps([arguments, dict(os.environ), str(Path.cwd())]).encode() + b"\n")
            if server.recv(1):
                return
    except OSError:
        pass
    os.execv(sys.executable, [sys.executable, *arguments])


class _Worker(socketserver.StreamRequestHandler):
    def handle(self) -> None:
        sys.argv, variables, folder = json.loads(self.rfile.readline())
        self.wfile.write(b"\n")
        self.server.socket.close()  # type: ignore[attr-defined]
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(variables)
        sys.modules["numpy"].random.seed()  # Python's own generator does this by itself.
        sys.modules["torch"].default_generator.seed()
        runpy.run_path(sys.argv[0], run_name="__main__")


class _Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    max_children, request_queue_size = sys.maxsize, socket.SOMAXCONN


def serve(path: str) -> None:
    """Requests that come during the imports wait for them."""
    with _Server(path, _Worker) as server:
        for name in PRELOADED:
            importlib.import_module(name)
        sys.modules["raytrain_neuro.cluster.worker"].import_lazy_modules()
        server.serve_forever()


if __name__ == "__main__":
    request_fork(sys.argv[1], sys.argv[2:]) if sys.argv[2:] else serve(sys.argv[1])
