"""How large a run's default model is, and what follows for its threads, memory and disk."""

import shutil
from dataclasses import dataclass

import torch
from torch.utils.flop_counter import FlopCounterMode

from raytrain_neuro.data.store import Store
from raytrain_neuro.errors import InputError, describe, is_out_of_memory
from raytrain_neuro.results.run import Run
from raytrain_neuro.results.writer import STATES_KEPT, weights_kept
from raytrain_neuro.runner.spec import RunSpec
from raytrain_neuro.training.loop import Loop
from raytrain_neuro.training.task import Task
from raytrain_neuro.wording import size

# Weights, two Adam moments, and the best weights or the gradients.
COPIES_IN_A_STATE = 4
# A thread with less of a step than this mostly waits for the others. benchmarks/threads.py measures this.
FLOPS_FOR_A_THREAD = 1e9
# A model this large has work for every thread, without a step to count it.
LARGE_PARAMETERS = 5_000_000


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
        space = run.stored_space
        kept = min(space.search.trials, weights_kept(space) + concurrent) * space.values["train.keep_best"]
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


def useful_threads(spec: RunSpec, store: Store) -> int:
    """From a batch's operations. They are counted and not timed, as the number of threads changes the rounding."""
    task = spec.task()
    quiet = {"callbacks": [], "validate_untrained": False, "batches_per_step": 1}
    task.config = task.config.model_copy(update={"train": task.config.train.model_copy(update=quiet)})
    try:
        loop = Loop(task, spec.data_for({}, store))
        with FlopCounterMode(display=False) as counter:
            loop.train_step()
    except Exception:  # The trials will record it.
        return 1
    return max(1, int(counter.get_total_flops() / FLOPS_FOR_A_THREAD))
