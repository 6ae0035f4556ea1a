"""How large a run's default model is, and what follows for its threads, memory, disk and share of a GPU."""

import os
import shutil
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from torch.utils.flop_counter import FlopCounterMode

from raytrain_neuro.cluster.environment import allocated_cores, allocated_memory
from raytrain_neuro.data.batch import KEPT_BYTES
from raytrain_neuro.data.store import Store
from raytrain_neuro.messages import InputError, describe, is_out_of_memory, size
from raytrain_neuro.runs.ranking import CANDIDATES
from raytrain_neuro.runs.run import Run
from raytrain_neuro.runs.spec import RunSpec
from raytrain_neuro.runs.writer import STATES_KEPT, TRIALS_WITH_WEIGHTS
from raytrain_neuro.training.exam import CPU
from raytrain_neuro.training.loop import Loop
from raytrain_neuro.training.task import Task

# Weights, two Adam moments, and the best weights or the gradients.
COPIES_IN_A_STATE = 4
# A thread with less of a step than this mostly waits for the others. benchmarks/threads.py measures this.
FLOPS_FOR_A_THREAD = 1e9
# A model this large has work for every thread, without a step to count it.
LARGE_PARAMETERS = 5_000_000
MEASURED_STEPS, MOST_TRIALS_A_GPU = 8, 16
# Settings that add no parameters can still add activations, and a few steps miss some sessions.
HEADROOM, USABLE_SHARE = 1.5, 0.9
# What CUDA takes for a process. It can't be measured where others use the GPU too.
CONTEXT_BYTES = 0.7e9


@dataclass(frozen=True)
class ModelSize:
    """`problem` says why the model can't be built."""

    parameters: int = 0
    problem: str | None = None

    def check_fits(self, memory: float) -> None:
        needed = 4 * self.parameters * COPIES_IN_A_STATE
        remedy = "Make the model smaller."
        if needed > memory:
            raise InputError(
                f"The model has {self.parameters:,} parameters, which take {size(needed)} to train, and the largest "
                f"node has {size(memory)}. {remedy}"
            )
        if self.problem and self.problem.startswith("out of memory"):
            raise InputError(f"The model can't be built ({self.problem}). {remedy}")

    def line(self, run: Run, concurrent: int) -> str:
        if self.problem:  # The trials will record this, and other settings may work.
            return f"Model: the default one can't be built ({self.problem})."
        if not self.parameters:
            return ""
        space = run.stored_space
        leaders = CANDIDATES if space.search.ensembling else TRIALS_WITH_WEIGHTS
        kept = min(space.search.trials, leaders + concurrent) * space.values["train.keep_best"]
        disk = 4 * self.parameters * (kept + concurrent * (STATES_KEPT + 1) * COPIES_IN_A_STATE)
        free = disk if run.files.path.scheme else shutil.disk_usage(run.folder).free
        warning = f" Only {size(free)} is free there." if free < disk else ""
        return (
            f"Model: {self.parameters:,} parameters at the defaults; checkpoints will take up to about {size(disk)}."
            + warning
        )


def measure(spec: RunSpec) -> ModelSize:
    try:
        with torch.random.fork_rng(devices=[]):
            return ModelSize(_parameter_count(spec.task()))
    except Exception as error:
        return ModelSize(problem=describe(error))


def _parameter_count(task: Task) -> int:
    try:
        with torch.device("meta"):
            model = task.build_model()
    except Exception as error:  # Not every network can be built without real numbers.
        if is_out_of_memory(error):
            raise
        model = task.build_model()
    return sum(parameter.numel() for parameter in model.parameters())


def largest_trial(spec: RunSpec) -> dict[str, Any]:
    """The searched values with the most parameters and the largest batch, found one key at a time."""

    def cost(params: dict[str, Any]) -> int:
        try:
            with torch.random.fork_rng(devices=[]):
                return _parameter_count(task := spec.task(params)) * task.config.train.batch_size
        except Exception:  # Such a trial fails before it takes memory.
            return 0

    largest: dict[str, Any] = {}
    for key, dimension in spec.stored_space.searched.items():
        if dimension.choices or (dimension.integer and key not in ("train.seed", "data.fold")):
            largest = max([largest, *(largest | {key: value} for value in dimension.extremes())], key=cost)
    return largest


def _quiet_loop(
    spec: RunSpec, store: Store, device: torch.device = CPU, params: dict[str, Any] | None = None, **more: Any
) -> Loop:
    task = spec.task(params)
    quiet = {"callbacks": [], "validate_untrained": False, "compile": False, **more}
    task.config = task.config.model_copy(update={"train": task.config.train.model_copy(update=quiet)})
    return Loop(task, spec.data_for({}, store), device=device)


def step_flops(loop: Loop) -> int:
    # torch can't count the operations of oneDNN's fused LSTM.
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None), FlopCounterMode(display=False) as counter:
        loop.train_step()
    return counter.get_total_flops()


def useful_threads(spec: RunSpec, store: Store) -> int:
    """From a batch's operations. They are counted and not timed, as the number of threads changes the rounding."""
    try:
        flops = step_flops(_quiet_loop(spec, store, batches_per_step=1))
    except Exception:  # The trials will record it.
        return 1
    return max(1, int(flops / FLOPS_FOR_A_THREAD))


def host_memory(gpus: float) -> float:
    """A GPU's share of what is free on its node, within the limits of Slurm and of a container."""
    limit = allocated_memory(os.environ, allocated_cores(os.environ))
    return min(psutil.virtual_memory().available, USABLE_SHARE * limit) / gpus


def trials_a_device(spec: RunSpec, store: Store, device: torch.device, gpus: float = 1) -> int:
    """How many trials it holds, on a node with so many `gpus`, by the peak of the largest trial's first steps."""
    loop = _quiet_loop(spec, store, device, largest_trial(spec))
    for _ in range(min(MEASURED_STEPS, loop.total_steps)):
        loop.train_step()
    if any(session.rows["val"] for session in loop.task.sessions):
        loop.validate()
    # The optimiser has yet to make its state for the sessions that these steps missed.
    needed = COPIES_IN_A_STATE * sum(parameter.nbytes for parameter in loop.model.parameters())
    process, host = psutil.Process().memory_info().rss, host_memory(gpus)
    if device.type != "cuda":
        return trials_that_fit(host, process, needed)
    ours = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) + CONTEXT_BYTES
    on_gpu = trials_that_fit(ours, CONTEXT_BYTES, needed + torch.cuda.max_memory_reserved(device) + KEPT_BYTES)
    return min(on_gpu, trials_that_fit(host, process, 0))


def trials_that_fit(memory: float, process: float, training: float) -> int:
    """Each needs `process` bytes whatever its settings, and a multiple of the measured trial's `training` bytes."""
    return max(1, min(MOST_TRIALS_A_GPU, int(USABLE_SHARE * memory / (process + HEADROOM * training))))
