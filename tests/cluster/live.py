"""Starts, watches and ends the real processes of the Ray tests."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from raytrain_neuro.data.storage import Storage
from raytrain_neuro.runs.folder import RunFolder
from tests.loops import TESTS

RAY = str(Path(sys.executable).with_name("ray"))


def wait_for(condition, what, seconds=300):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.1)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def family(process):
    with suppress(psutil.NoSuchProcess):
        return [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    return []


def alive(processes, name=""):
    found = []
    for process in processes:
        with suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE and name in " ".join(process.cmdline()[:1]):
                found.append(process)
    return found


def kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@contextmanager
def running(command, **options):
    """A process whose whole family is ended afterwards."""
    process = subprocess.Popen([str(word) for word in command], **{"cwd": TESTS.parent, "text": True, **options})
    try:
        yield process
    finally:
        kill(family(process))
        process.wait()


def records(folder):
    return RunFolder(Storage.of(folder)).trial_records()


def is_mid_trial(folder, finished=0):
    """Whether some trials have ended, and another has a checkpoint and far to go."""
    trials = records(folder)
    under_way = [r for r in trials if r.status == "running" and r.progress < 0.5]
    return sum(r.finished for r in trials) >= finished and any(
        RunFolder(Storage.of(folder)).trial(r.number).states() for r in under_way
    )


def without_cluster():
    return {name: value for name, value in os.environ.items() if name not in ("RAY_ADDRESS", "RAY_AUTH_TOKEN")}
