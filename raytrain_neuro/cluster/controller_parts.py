"""What runs in Ray Train's controller process. It is kept apart so that the controller imports no torch."""

from dataclasses import dataclass
from typing import Any

import ray
from ray.train.backend import Backend, BackendConfig
from ray.train.v2._internal.execution.callback import ControllerCallback


class _SharedDevices(Backend):
    share_cuda_visible_devices = True  # NCCL needs a node's workers to see each other's GPUs.


@dataclass
class OwnProcessGroup(BackendConfig):
    """Leaves the process group to our workers."""

    backend: str = "own"

    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedDevices


class EnrolController(ControllerCallback):
    """Hands over the controller's handle, which `fit` keeps to itself, so that a group can be ended at any time."""

    def __init__(self, switchboard: Any, name: str) -> None:
        self._switchboard, self._name = switchboard, name

    def after_controller_start(self, train_run_context: Any) -> None:
        self._switchboard.enrol.remote(self._name, controller=ray.get_runtime_context().current_actor)
