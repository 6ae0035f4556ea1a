"""What a task's loss and exam receive."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from raytrain_neuro.data.keys import keyed_generator, keyed_seed
from raytrain_neuro.data.plan import Piece
from raytrain_neuro.data.session import Session, Split
from raytrain_neuro.data.store import SessionData

_WIDER = {"uint16": np.int32, "uint32": np.int64, "uint64": np.int64}  # torch has few operations on these


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy to a GPU through pinned memory, so that the host runs on while the device works."""
    tensor = torch.from_numpy(array.astype(_WIDER.get(array.dtype.name, array.dtype), copy=False))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


@dataclass
class Batch:
    """Samples of one session. `batch[name]` is a column on the model's device, in the type it was stored in.

    With several workers or micro-batches this is a part of a larger batch. Draw randomness from `uniform`,
    `normal` and `shared_random`, and the result won't depend on how it was divided.

    Attributes:
        dtype: The model's floating-point type, to convert inputs to.
        texts: The text columns.
        epoch: Completed epochs.
        step_rows: Samples in the whole optimiser step, over all its sessions and workers.
    """

    session: Session
    split: Split
    piece: Piece
    tensors: dict[str, torch.Tensor]
    texts: dict[str, np.ndarray]
    device: torch.device
    dtype: torch.dtype
    epoch: int = 0
    step_rows: int = 0

    @classmethod
    def gather(cls, data: SessionData, split: Split, piece: Piece, device: torch.device, dtype: torch.dtype) -> "Batch":
        arrays = data.gather(split, piece.rows, piece.offsets)
        texts = {name: arrays.pop(name) for name, column in data.session.columns.items() if column.kind == "text"}
        tensors = {name: to_device(array, device) for name, array in arrays.items()}
        return cls(data.session, split, piece, tensors, texts, device, dtype, step_rows=piece.whole)

    def __len__(self) -> int:
        return len(self.piece)

    def __getitem__(self, name: str) -> torch.Tensor:
        return self.tensors[name]

    def __setitem__(self, name: str, value: torch.Tensor) -> None:
        self.tensors[name] = value

    @property
    def whole_rows(self) -> int:
        """Samples in this session's batch before it was divided."""
        return self.piece.whole

    def shared_random(self, name: str) -> np.random.Generator:
        """A generator that gives every part of the batch the same draws."""
        return keyed_generator(*self.piece.key, "shared", name)

    def uniform(self, name: str, *shape: int) -> np.ndarray:
        """(samples, *shape) draws from [0, 1). In the exam, a sample's draws never change."""
        stream = np.random.PCG64(keyed_seed(*self.piece.key, "rows", name))
        stream.advance(self.piece.start * math.prod(shape))
        return np.random.Generator(stream).random((len(self), *shape))

    def normal(self, name: str, *shape: int) -> torch.Tensor:
        """(samples, *shape) standard normal draws on the model's device, keyed like `uniform`."""
        draws = torch.special.ndtri(to_device(self.uniform(name, *shape), self.device).clamp_min(1e-16))
        return draws.to(self.dtype)
