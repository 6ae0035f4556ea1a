"""What Ray Train's controller process gets. It is kept apart so that the controller imports no torch."""

import pickle
from dataclasses import dataclass
from typing import Any

import ray
from ray.train import UserCallback
from ray.train.backend import Backend, BackendConfig


class _SharedDevices(Backend):
    share_cuda_visible_devices = True  # NCCL needs a node's workers to see each other's GPUs.


@dataclass
class OwnProcessGroup(BackendConfig):
    """Leaves the process group to our workers. torch's default store would listen on every interface."""

    backend: str = "own"

    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedDevices


class RegisterController(UserCallback):
    """Gives the pool the controller's handle on arriving there, since `fit` can't be cancelled from a thread."""

    def __init__(self, pool: Any, name: str) -> None:
        self._pool, self._name = pool, name

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        context = ray.get_runtime_context()
        if context.get_actor_id():  # Workers get a copy too, but the first handle stands.
            self._pool.register.remote(self._name, controller=pickle.dumps(context.current_actor))
