"""Carries out `check`: trains every task briefly on a device, and compares it with float32 on the CPU."""

import json
import math
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from raytrain_neuro.cluster.environment import LOOPBACK
from raytrain_neuro.cluster.gpus import connect_ranks, local_device
from raytrain_neuro.config.load import load_space
from raytrain_neuro.messages import RunError, count, describe, printable, size
from raytrain_neuro.tasks import BUILT_IN
from raytrain_neuro.training import checkpoint
from raytrain_neuro.training.exam import CPU
from raytrain_neuro.training.loop import Loop, local_loop

STEPS, TIMED_SECONDS = 8, 1.0
TRIALS_TOGETHER = (1, 2, 4, 8)
# Of a value's size, or of 1 if that is more. Spikes and half precision turn rounding into larger differences.
TOLERANCES = {"float32": 0.02, "bf16": 0.1, "fp16": 0.1}
RESUMED_TOLERANCE = 0.01
# Each device draws its own dropout, so these are set to zero.
NOISE_KEYS = ("dropout", "unit_dropout", "bin_dropout")


def check_machine(device_name: str, *, as_json: bool) -> None:
    """Print each task's results as they come, or all as JSON at the end. Raises RunError if any has a problem."""
    device = local_device(device_name)
    name, tasks = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU", {}
    if not as_json:
        print(f"Checking torch {torch.__version__} on {name}, which takes a few minutes.", flush=True)
    if device.type == "cuda" and torch.cuda.device_count() > 1:
        check_together([torch.device(index) for index in range(torch.cuda.device_count())])
        if not as_json:
            print(f"NCCL connects the {torch.cuda.device_count()} GPUs.", flush=True)
    for task, precisions, together in _check_tasks(device):
        tasks[task] = {"precisions": precisions, "together": together}
        if not as_json:
            print(printable("\n  ".join([task, *_lines(precisions, together)])), flush=True)
    failed = [task for task, found in tasks.items() if any(one["problems"] for one in found["precisions"].values())]
    if as_json:
        print(json.dumps({"torch": torch.__version__, "device": name, "passed": not failed, "tasks": tasks}, indent=1))
    if failed:
        raise RunError(f"The check failed for {', '.join(failed)}.")


def check_together(devices: list[torch.device]) -> None:
    """Raises RunError unless a process on each can sum a tensor with the others."""
    with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(len(devices)) as pool:
        pool.starmap(_join, [(f"{folder}/store", rank, devices) for rank in range(len(devices))], chunksize=1)


def _join(store: str, rank: int, devices: list[torch.device]) -> None:
    os.environ.update(dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), LOOPBACK))
    backend = "nccl" if devices[rank].type == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.FileStore(store, len(devices)), rank=rank, world_size=len(devices))
    connect_ranks(devices[rank])


def _lines(precisions: dict, together: dict) -> Iterator[str]:
    for precision, one in precisions.items():
        speed = "values" in one and f"{one['samples_per_second']:,.0f} samples/s, peak {size(one['peak_bytes'])}, "
        yield f"{precision}: {speed or ''}{'; '.join(one['problems']) or 'agrees and resumes'}"
    if rates := [f"{rate:,.0f} with {count(trials, 'trial')}" for trials, rate in together.items()]:
        yield f"samples/s in all: {', '.join(rates)}"


def _loop(task: str, precision: str, device: torch.device, cache: Path, steps: int = STEPS) -> Loop:
    space = load_space(task)
    values: dict[str, Any] = {key: 0 for key in space.values if key.rpartition(".")[2] in NOISE_KEYS}
    values |= {"train.precision": precision, "train.max_steps": steps, "train.validate_every_steps": steps}
    values |= {"train.epochs": steps, "train.validate_untrained": False, "train.patience": None}
    return local_loop(space.task_class, space.config(values), [], cache, device=device)


def _results(loop: Loop) -> dict[str, float]:
    return {name: loop.run().history[-1][name] for name in ("train/loss", loop.objective.name)}


def _disagreements(found: dict[str, float], expected: dict[str, float], tolerance: float, of: str) -> list[str]:
    return [
        f"{name} is {found[name]:.5g}, and {value:.5g} {of}"
        for name, value in expected.items()
        if not math.isclose(found[name], value, rel_tol=tolerance, abs_tol=tolerance)
    ]


def _rate(loop: Loop, barrier: Any = None) -> float:
    """Samples a second, after a step to warm up."""
    loop.train_step()
    if barrier:
        barrier.wait(120)
    start, samples = time.perf_counter(), loop.samples
    while time.perf_counter() < start + TIMED_SECONDS:
        loop.train_step()
    if loop.device.type == "cuda":
        torch.cuda.synchronize(loop.device)
    return (loop.samples - samples) / (time.perf_counter() - start)


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _check_precision(task: str, precision: str, device: torch.device, cache: Path, expected: dict) -> dict[str, Any]:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    unbroken, resumed = (_loop(task, precision, device, cache) for _ in range(2))
    while unbroken.step < STEPS // 2:
        unbroken.advance(pause=lambda: True)
    resumed.load_state_dict(checkpoint.loads(checkpoint.dumps(unbroken.state_dict())))
    found = _results(unbroken)
    problems = _disagreements(found, expected, TOLERANCES[precision], "in float32 on the CPU")
    problems += _disagreements(_results(resumed), found, RESUMED_TOLERANCE, "without resuming")
    rate = _rate(_loop(task, precision, device, cache, 10**6))
    return {"values": found, "samples_per_second": rate, "peak_bytes": _peak_bytes(device), "problems": problems}


def _rate_in_company(task: str, device: torch.device, cache: Path, barrier: Any) -> float:
    return _rate(_loop(task, "auto", device, cache, 10**6), barrier)


def _check_tasks(device: torch.device) -> Iterator[tuple[str, dict, dict]]:
    """Each task's results by precision, and its total samples a second by the number of trials that run together."""
    torch.set_num_threads(1)
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory(prefix="raytrain-neuro-") as folder,
        context.Manager() as manager,
        ProcessPoolExecutor(max(TRIALS_TOGETHER), context, torch.set_num_threads, (1,)) as pool,
    ):
        cache = Path(folder)
        for task in BUILT_IN:
            expected, precisions = _results(_loop(task, "float32", CPU, cache)), {}
            for precision in TOLERANCES:
                try:
                    precisions[precision] = _check_precision(task, precision, device, cache, expected)
                except Exception as error:
                    precisions[precision] = {"problems": [describe(error)]}
            together = {}
            for trials in () if any(one["problems"] for one in precisions.values()) else TRIALS_TOGETHER:
                barrier = manager.Barrier(trials)
                rates = [pool.submit(_rate_in_company, task, device, cache, barrier) for _ in range(trials)]
                together[trials] = sum(rate.result() for rate in rates)
            yield task, precisions, together
