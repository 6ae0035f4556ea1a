"""What a process is given: its variables, cores, memory and packages. This must be usable before Ray is imported."""

import functools
import hashlib
import importlib.metadata
import math
import os
import re
import secrets
import site
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

# One a process, because Ray caches the first token that it reads.
_TOKEN = secrets.token_hex(32)

SILENCE_VARIABLE = "RAY_TRAIN_WORKER_HEALTH_CHECK_TIMEOUT_S"
TRAIN_VERSION_VARIABLE = "RAY_TRAIN_V2_ENABLED"
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

# For any cluster: the driver reads these, and Ray Train passes its own on to the workers.
DRIVER = {
    "RAY_ENABLE_AUTO_CONNECT": "0",  # Else a late call from a thread starts a second, default cluster.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, Ray would upload the working folder with its data.
    SILENCE_VARIABLE: "30",
    TRAIN_VERSION_VARIABLE: "1",
    "RAY_COLOR_PREFIX": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "2",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "30",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000",  # The run folder is what resumes, not Tune's own snapshot.
    "TUNE_RESULT_BUFFER_LENGTH": "1",
}

# A thread that spins while it waits takes the core from the one that it is waiting for, on a busy machine.
WORKER = {"OMP_WAIT_POLICY": "PASSIVE", "KMP_BLOCKTIME": "0", "OPENBLAS_NUM_THREADS": "1"}

LOCAL_HEAD = {
    # Nobody reads a private Ray's metrics or task events, and gathering them takes CPU.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_event_stats": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",  # Else it lists the log folder ten times a second.
    "LOG_NAME_UPDATE_INTERVAL_S": "2",
    "REPORTER_UPDATE_INTERVAL_MS": "600000",
    "RAY_prestart_worker_first_driver": "0",  # Ray Train gives its actors a runtime_env, so they can't use those.
    "RAY_enable_worker_prestart": "0",
    "RAY_preload_python_modules": "raytrain_neuro.cluster.collector",
}


def driver_environment(current: Mapping[str, str]) -> dict[str, str]:
    """`DRIVER`, but for what the user has set."""
    return {name: current.get(name, value) for name, value in DRIVER.items()}


def private_connection(current: Mapping[str, str]) -> dict[str, str]:
    """What a private Ray and its driver share."""
    return {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": current.get("RAY_AUTH_TOKEN", _TOKEN),
    }


def private_environment(current: Mapping[str, str], home: Path) -> dict[str, str]:
    """What a local Ray needs so that it listens on loopback, asks nobody anything, and leaves the real home alone.

    Ray queries the cloud metadata addresses unless its home holds a bootstrap file, so it gets a home that does.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return private_connection(current) | {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_worker_niceness": "0",  # At Ray's default of 15, any other busy process starves the training.
        "GLOO_SOCKET_IFNAME": LOOPBACK,
        "NCCL_SOCKET_IFNAME": LOOPBACK,
    }


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def job_working_folder() -> Path | None:
    """The copy of the working folder that `ray job submit` runs in, which is deleted after the job."""
    here = Path.cwd()
    return next((path for path in (here, *here.parents) if path.parent.name == "working_dir_files"), None)


def allocated_cores(current: Mapping[str, str], cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores that the affinity mask, Slurm and a container's quota all allow."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    limits += _number(current.get("SLURM_CPUS_PER_TASK") or current.get("SLURM_CPUS_ON_NODE"))
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        words = " ".join((cgroup / file).read_text() for file in files if (cgroup / file).is_file()).split()
        if len(words) == 2 and words[0].isdigit():
            limits.append(math.floor(int(words[0]) / int(words[1])))
    return max(1, min(limits))


def allocated_memory(current: Mapping[str, str], cores: int, cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The same for memory, in bytes."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    limits += [megabytes << 20 for megabytes in _number(current.get("SLURM_MEM_PER_NODE"))]
    limits += [cores * megabytes << 20 for megabytes in _number(current.get("SLURM_MEM_PER_CPU"))]
    for file in (cgroup / "memory.max", cgroup / "memory/memory.limit_in_bytes"):
        limits += _number(file.read_text() if file.is_file() else None)
    return min(limits)


def _number(text: str | None) -> list[int]:
    match = re.match(r"[1-9]\d*", text or "")
    return [int(match[0])] if match else []


# Ray compares its own version, and Python's.
PACKAGES = ("torch", "torchmetrics", "numpy", "pyarrow", "pydantic", "safetensors")


@functools.cache
def installed() -> dict[str, str]:
    """Our own source is hashed, since a job may bring a copy, and checkouts share a version number."""
    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    found = {"raytrain-neuro": f"source {hashlib.sha256(source).hexdigest()[:8]}"}
    for name in PACKAGES:
        try:
            found[name] = ".".join(importlib.metadata.version(name).split(".")[:2])
        except importlib.metadata.PackageNotFoundError:
            found[name] = "missing"
    return found


def mismatch(node: str, theirs: dict[str, str], ours: dict[str, str]) -> str | None:
    found = [f"{name} is {theirs[name]} there and {ours[name]} here" for name in theirs if theirs[name] != ours[name]]
    return f"Node {node} has other packages: {'; '.join(found)}. Install the same on every node." if found else None
