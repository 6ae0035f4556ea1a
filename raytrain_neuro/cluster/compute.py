"""Shares a cluster's cores and GPUs among trials. Pure arithmetic, so it needs no Ray."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypedDict

from raytrain_neuro.data.storage import PathLike, Storage
from raytrain_neuro.messages import InputError, count

MOST_THREADS = 16
MOST_THREADS_BESIDE_A_GPU = 4
MOST_WORKERS_A_CORE = 2


class ComputeOptions(TypedDict, total=False):
    """The keyword arguments that make a `Compute`."""

    workers: int
    concurrent: int | None
    threads: int | None
    device: str
    address: str | None
    temp_dir: PathLike | None
    cache_dir: PathLike | None


@dataclass(frozen=True, kw_only=True)
class Compute:
    """Where and how widely to run. None of this changes a result beyond rounding."""

    workers: int = 1
    concurrent: int | None = None
    threads: int | None = None
    device: str = "auto"
    address: str | None = None
    temp_dir: PathLike | None = None
    cache_dir: PathLike | None = None

    def __post_init__(self) -> None:
        for name in ("workers", "concurrent", "threads"):
            check_count(f"--{name}", getattr(self, name))
        if self.device not in ("auto", "cpu", "gpu"):
            raise InputError(f"--device must be auto, cpu or gpu, not {self.device!r}.")
        if self.cache_dir:
            Storage.of(self.cache_dir)
        if self.temp_dir and Storage.of(self.temp_dir).scheme:
            raise InputError("--temp-dir must be on a local disk.")

    def flags(self) -> list[str]:
        return flags_for({name: value for name, value in vars(self).items() if value != getattr(Compute, name)})


def flags_for(options: Mapping[str, Any]) -> list[str]:
    """As a command line gives them."""
    words = []
    for name, value in options.items():
        if value is not None:
            words += [f"--{name.replace('_', '-')}", f"{value:g}" if isinstance(value, float) else str(value)]
    return words


def check_count(name: str, value: Any, least: int = 1) -> None:
    if value is not None and not (hasattr(value, "__index__") and value >= least):
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")


@dataclass(frozen=True)
class Node:
    cpus: float
    gpus: float = 0


@dataclass(frozen=True)
class Plan:
    """`concurrent` trials at a time, each with `workers` workers that get `cpus` and `gpus` apiece.

    With `needs_gpus`, a worker that can't use its GPU doesn't train on the CPU instead.
    """

    workers: int
    concurrent: int
    cpus: float
    gpus: float
    threads: int = 1
    needs_gpus: bool = False

    def room(self, nodes: Sequence[Node]) -> int:
        """How many such workers the nodes hold."""
        return sum(int(min(n.cpus / self.cpus, n.gpus / self.gpus if self.gpus else math.inf) + 1e-6) for n in nodes)

    def __str__(self) -> str:
        each = count(self.threads, "thread") + (" on a shared core" if self.cpus < 1 else "")
        if self.gpus:
            each += " and " + ("a GPU" if self.gpus == 1 else f"1/{round(1 / self.gpus)} of a GPU")
        return f"{count(self.concurrent, 'trial')} at a time, {count(self.workers, 'worker')} a trial, {each} a worker"


def make_plan(
    nodes: Sequence[Node],
    *,
    workers: int,
    concurrent: int | None,
    trials: int,
    device: str,
    threads: int | None = None,
    independent: bool = False,
    trials_a_gpu: int = 1,
) -> Plan:
    """`trials_a_gpu` is how many one-worker trials a GPU's memory holds."""
    cores, gpus = sum(int(node.cpus) for node in nodes), sum(int(node.gpus) for node in nodes)
    if device == "gpu" and not gpus:
        raise InputError("--device gpu: there is no GPU that Ray can use.")
    use_gpus = gpus > 0 and device != "cpu"

    def packed(each: int) -> int:
        return sum(min(int(node.gpus) * each, int(node.cpus) // (threads or 1)) for node in nodes)

    if concurrent is None:
        fitting = sum(int(node.cpus) // (threads or 1) for node in nodes) // workers
        if use_gpus:
            fitting = max(gpus, packed(trials_a_gpu)) if workers == 1 else gpus // workers
        # With every trial started at once, none could learn from another's result.
        concurrent = min(fitting, trials if independent else max(2, trials // 3))
    concurrent = max(1, min(concurrent, trials))
    needed = workers * concurrent
    asked = f"{count(concurrent, 'trial')} of {count(workers, 'worker')}"
    if use_gpus and workers > 1 and needed > gpus:
        raise InputError(
            f"{asked} need {needed} GPUs, and there {'is' if gpus == 1 else 'are'} {gpus}. Workers of one trial can't "
            "share a GPU. Lower --workers or --concurrent, or use --device cpu."
        )
    share = 0.0
    if use_gpus:
        # The largest share that fits, or Ray would fill one GPU and leave another idle.
        fewest = math.ceil(needed / gpus)
        sharing = next((each for each in range(fewest, trials_a_gpu + 1) if packed(each) >= needed), fewest)
        share = math.floor(1e4 / sharing) / 1e4
    plan = Plan(workers, concurrent, 1, share, needs_gpus=device == "gpu")
    most = MOST_THREADS_BESIDE_A_GPU if use_gpus else MOST_THREADS
    for cpus in [threads] if threads and threads > 1 else [*range(threads or most, 0, -1), 1 / MOST_WORKERS_A_CORE]:
        if (plan := replace(plan, cpus=cpus, threads=max(1, int(cpus)))).room(nodes) >= needed:
            return plan
    if threads and threads > 1:
        raise InputError(
            f"{asked} with {threads} threads each don't fit on the {count(cores, 'core')} that there are. "
            "Lower --threads, --workers or --concurrent."
        )
    raise InputError(
        f"{asked} need at least {count(math.ceil(needed / MOST_WORKERS_A_CORE), 'CPU core')}"
        f"{' beside their GPUs' if use_gpus else ''}, and there {'is' if cores == 1 else 'are'} {cores}. "
        "Lower --workers or --concurrent."
    )
