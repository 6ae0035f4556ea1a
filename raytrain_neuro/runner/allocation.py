"""The cores and memory that this process may use."""

import math
import os
import re
from collections.abc import Mapping
from pathlib import Path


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
