"""What a task's loss and exam receive, gathered for a device."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from raytrain_neuro.data.plan import SessionBatch
from raytrain_neuro.data.seeds import keyed_generator, keyed_seed
from raytrain_neuro.data.session import Session, Split
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.messages import InputError

# torch has few operations on the wide unsigned types.
_WIDER: dict[np.dtype, type] = {
    np.dtype("uint16"): np.int32,
    np.dtype("uint32"): np.int64,
    np.dtype("uint64"): np.int64,
}


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy to a GPU from pinned memory on a stream of its own, so that the copy overlaps the previous step."""
    tensor = torch.from_numpy(array.astype(_WIDER.get(array.dtype, array.dtype), copy=False))
    if device.type != "cuda":
        return tensor.to(device, non_blocking=True)
    compute, copying = torch.cuda.current_stream(device), _copy_stream(device)
    with torch.cuda.stream(copying):
        tensor = tensor.pin_memory().to(device, non_blocking=True)
    compute.wait_stream(copying)
    tensor.record_stream(compute)
    return tensor


def tensors_and_texts(
    arrays: Mapping[str, np.ndarray], device: torch.device
) -> tuple[dict[str, torch.Tensor], dict[str, np.ndarray]]:
    texts = {name: array for name, array in arrays.items() if array.dtype.kind == "U"}
    return {name: to_device(array, device) for name, array in arrays.items() if name not in texts}, texts


def class_places(classes: Sequence[str], labels: np.ndarray) -> np.ndarray:
    places = {label: place for place, label in enumerate(classes)}
    if unknown := sorted(set(labels.tolist()) - places.keys()):
        raise InputError(f"The model has no class {unknown[0]!r}. It knows: {', '.join(classes[:40])}.")
    return np.array([places[label] for label in labels.tolist()], np.int64)


@dataclass
class Batch:
    """Samples of one session. `batch[name]` is a column on the model's device, in the type it was stored in.

    With several workers or micro-batches this is a part of a larger batch. Draw randomness from `uniform`,
    `normal` and `shared_random`, and the result won't depend on how it was divided.

    Attributes:
        dtype: The model's floating-point type, to convert inputs to.
        texts: The text columns.
        epoch: Completed epochs.
        progress: The share of the planned steps that is done.
        step_rows: Samples in the whole optimiser step, over all its sessions and workers.
    """

    session: Session
    split: Split
    indices: SessionBatch
    tensors: dict[str, torch.Tensor]
    texts: dict[str, np.ndarray]
    device: torch.device
    dtype: torch.dtype
    epoch: int = 0
    step_rows: int = 0
    progress: float = 0.0

    @classmethod
    def gather(
        cls, data: SessionData, split: Split, indices: SessionBatch, device: torch.device, dtype: torch.dtype
    ) -> "Batch":
        return cls.of(data.gather(split, indices.rows, indices.offsets), data.session, split, indices, device, dtype)

    @classmethod
    def of(
        cls,
        arrays: Mapping[str, np.ndarray],
        session: Session,
        split: Split,
        indices: SessionBatch,
        device: torch.device,
        dtype: torch.dtype,
    ) -> "Batch":
        tensors, texts = tensors_and_texts(arrays, device)
        return cls(session, split, indices, tensors, texts, device, dtype, step_rows=indices.whole)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, name: str) -> torch.Tensor:
        if name in self.texts and name not in self.tensors:
            raise InputError(f"{name} is a text column. Use batch.texts[{name!r}], or batch.labels({name!r}, classes).")
        return self.tensors[name]

    def labels(self, name: str, classes: Sequence[str]) -> torch.Tensor:
        """The place of each of a text column's values in `classes`."""
        return to_device(class_places(classes, self.texts[name]), self.device)

    def __setitem__(self, name: str, value: torch.Tensor) -> None:
        self.tensors[name] = value

    @property
    def whole_rows(self) -> int:
        """Samples in this session's batch before it was divided."""
        return self.indices.whole

    def shared_random(self, name: str) -> np.random.Generator:
        """A generator that gives every part of the batch the same draws."""
        return keyed_generator(*self.indices.key, "shared", name)

    def uniform(self, name: str, *shape: int) -> np.ndarray:
        """(samples, *shape) draws from [0, 1). In the exam, a sample's draws never change."""
        stream = np.random.PCG64(keyed_seed(*self.indices.key, "rows", name))
        stream.advance(self.indices.start * math.prod(shape))
        return np.random.Generator(stream).random((len(self), *shape))

    def normal(self, name: str, *shape: int) -> torch.Tensor:
        """(samples, *shape) standard normal draws on the model's device, keyed like `uniform`."""
        draws = torch.special.ndtri(to_device(self.uniform(name, *shape), self.device).clamp_min(1e-16))
        return draws.to(self.dtype)


# Sessions are kept in the order of their first use, until they take this much. It is small, since trials share a GPU.
KEPT_BYTES = 256 << 20


class _KeptRows:
    """One split of a session on a device. A timed column has its rows end to end."""

    def __init__(self, data: SessionData, split: Split, device: torch.device) -> None:
        self._device, self._session, self._edges = device, data.session, data.row_edges(split)
        self._tensors, self._texts = tensors_and_texts(data.columns(split), device)

    def gather(self, indices: SessionBatch) -> tuple[dict[str, torch.Tensor], dict[str, np.ndarray]]:
        bins = (self._edges[indices.rows] + indices.offsets)[:, None] + np.arange(self._session.window or 1)
        places = to_device(np.column_stack([indices.rows, bins]), self._device)
        tensors = {
            name: tensor[places[:, 1:] if self._session.columns[name].kind == "timed" else places[:, 0]]
            for name, tensor in self._tensors.items()
        }
        return tensors, {name: texts[indices.rows] for name, texts in self._texts.items()}


class Batches:
    """On the CPU, and for sessions that aren't kept, a batch is gathered from the blocks."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._room = 0 if device == torch.device("cpu") else KEPT_BYTES
        self._kept: dict[tuple[int, Split], _KeptRows | None] = {}

    def gather(self, data: SessionData, split: Split, indices: SessionBatch) -> Batch:
        key = (data.session.index, split)
        if key not in self._kept:
            sparse = [math.prod(column.shape) for column in data.session.columns.values() if column.kind == "sparse"]
            needed = data.bytes[split] + 4 * sum(sparse) * data.session.rows[split]
            self._kept[key] = _KeptRows(data, split, self._device) if needed < self._room else None
            self._room -= needed if self._kept[key] else 0
        if kept := self._kept[key]:
            tensors, texts = kept.gather(indices)
            return Batch(
                data.session, split, indices, tensors, texts, self._device, self._dtype, step_rows=indices.whole
            )
        return Batch.gather(data, split, indices, self._device, self._dtype)
