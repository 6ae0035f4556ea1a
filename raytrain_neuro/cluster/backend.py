"""A Ray Train backend that leaves the process group to our workers. It is apart so that it imports no torch."""

from dataclasses import dataclass

from ray.train.backend import Backend, BackendConfig


class _SharedDevices(Backend):
    share_cuda_visible_devices = True  # NCCL needs a node's workers to see each other's GPUs.


@dataclass
class OwnProcessGroup(BackendConfig):
    backend: str = "own"

    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedDevices
