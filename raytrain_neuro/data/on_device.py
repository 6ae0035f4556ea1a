"""Gathers batches for a device, on which small sessions stay."""

import math

import numpy as np
import torch

from raytrain_neuro.data.batch import Batch, tensors_and_texts, to_device
from raytrain_neuro.data.plan import Piece
from raytrain_neuro.data.session import Split
from raytrain_neuro.data.store import SessionData

# Sessions are kept in the order of their first use, until they take this much. It is small, since trials share a GPU.
KEPT_BYTES = 256 << 20


class _KeptRows:
    """One split of a session on a device. A timed column has its rows end to end."""

    def __init__(self, data: SessionData, split: Split, device: torch.device) -> None:
        self._device, self._session, self._edges = device, data.session, data.row_edges(split)
        self._tensors, self._texts = tensors_and_texts(data.columns(split), device)

    def gather(self, piece: Piece) -> tuple[dict[str, torch.Tensor], dict[str, np.ndarray]]:
        bins = (self._edges[piece.rows] + piece.offsets)[:, None] + np.arange(self._session.window or 1)
        places = to_device(np.column_stack([piece.rows, bins]), self._device)
        tensors = {
            name: tensor[places[:, 1:] if self._session.columns[name].kind == "timed" else places[:, 0]]
            for name, tensor in self._tensors.items()
        }
        return tensors, {name: texts[piece.rows] for name, texts in self._texts.items()}


class Batches:
    """On the CPU, and for sessions that aren't kept, a batch is gathered from the blocks."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._room = 0 if device == torch.device("cpu") else KEPT_BYTES
        self._kept: dict[tuple[int, Split], _KeptRows | None] = {}

    def gather(self, data: SessionData, split: Split, piece: Piece) -> Batch:
        key = (data.session.index, split)
        if key not in self._kept:
            sparse = [math.prod(column.shape) for column in data.session.columns.values() if column.kind == "sparse"]
            needed = data.bytes[split] + 4 * sum(sparse) * data.session.rows[split]
            self._kept[key] = _KeptRows(data, split, self._device) if needed < self._room else None
            self._room -= needed if self._kept[key] else 0
        if kept := self._kept[key]:
            tensors, texts = kept.gather(piece)
            return Batch(data.session, split, piece, tensors, texts, self._device, self._dtype, step_rows=piece.whole)
        return Batch.gather(data, split, piece, self._device, self._dtype)
