"""The TorchTrainer of one worker group."""

from pathlib import Path
from typing import Any

from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

from raytrain_neuro.cluster.controller_parts import EnrolController, OwnProcessGroup
from raytrain_neuro.cluster.plan import Plan
from raytrain_neuro.cluster.worker import work

# Each starts a process that takes seconds to import Ray. The workers get their blocks by reference,
# and `WorkerGroups` removes a dead group's placement group itself.
_UNNEEDED_CALLBACKS = ("DatasetsCallback", "PlacementGroupCleanerCallback")


class GroupTrainer(TorchTrainer):
    """It never retries by itself: a failed group is rebuilt for the nodes that are left, from our checkpoints."""

    def __init__(self, settings: dict[str, Any], plan: Plan, workers: int, storage: Path, switchboard: Any) -> None:
        self._enrol = EnrolController(switchboard, settings["name"])
        resources = {"CPU": plan.cpus} | ({"GPU": plan.gpus} if plan.gpus else {})
        no_retries = FailureConfig(max_failures=0, controller_failure_limit=0, max_preemption_failures=0)
        super().__init__(
            work,
            train_loop_config=settings,
            torch_config=OwnProcessGroup(),
            scaling_config=ScalingConfig(num_workers=workers, use_gpu=plan.gpus > 0, resources_per_worker=resources),
            run_config=RunConfig(name=settings["name"], storage_path=str(storage), failure_config=no_retries),
        )

    def _create_default_callbacks(self) -> list[Any]:
        callbacks = [*super()._create_default_callbacks(), self._enrol]
        return [callback for callback in callbacks if type(callback).__name__ not in _UNNEEDED_CALLBACKS]
