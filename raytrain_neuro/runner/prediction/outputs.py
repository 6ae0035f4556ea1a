"""Runs a model over all of a session, a batch at a time, so that each sample or bin comes out once."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from raytrain_neuro.data.batch import Batch
from raytrain_neuro.data.plan import Extent, Piece, tile
from raytrain_neuro.data.session import SPLITS, Split
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.runner.prediction.matching import Match
from raytrain_neuro.training.exam import CPU
from raytrain_neuro.training.precision import weight_type
from raytrain_neuro.training.task import Task
from raytrain_neuro.training.transforms import Transforms

# Arrays of one length: first those that say which sample or bin each row is, and then the outputs.
Rows = dict[str, np.ndarray]


def _windows(lengths: np.ndarray, window: int, context: int) -> np.ndarray:
    """(windows, 4): row, offset, bins, and how many of the first bins an earlier window has given already.

    Windows overlap by `context` bins. A row shorter than a window is one short window.
    """
    context = min(context, window - 1)
    rows, offsets = tile(Extent(np.maximum(lengths, window) - context, window - context), cover=True)
    given = np.where(offsets == 0, 0, np.roll(offsets, 1) + window - offsets)
    return np.column_stack([rows, offsets, np.minimum(lengths[rows], window), given])


def session_outputs(task: Task, model: nn.Module, data: SessionData, match: Match) -> Iterator[Rows]:
    config, window = task.config, match.session.window
    transforms, dtype = Transforms(config.exam.transforms), weight_type(config.train.precision)
    # A lab's own reader may deal its rows into splits even when asked for the whole.
    splits: list[Split] = [split for split in SPLITS if data.session.rows[split]]
    for split in splits:
        windows = _windows(data.extent(split).lengths, window or 1, getattr(config.data, "skip_frames", 0))
        key = ("exam", config.exam.seed, match.session.id, split)
        piece = Piece(match.session.index, windows[:, 0], windows[:, 1], key, 0, len(windows))
        changes = np.flatnonzero(np.diff(windows[:, 2])) + 1
        for start, stop in itertools.pairwise([0, *changes.tolist(), len(windows)]):
            for part in piece.cut(start, stop).parts(config.exam.batch_size):
                bins, given = int(windows[start, 2]), windows[part.start : part.start + len(part), 3]
                data.session.window = bins if window else None
                batch = transforms(match.apply(Batch.gather(data, split, part, CPU, dtype)))
                with torch.no_grad():
                    outputs = {name: values.numpy() for name, values in task.predict(model, batch).items()}
                labels: Rows = {"split": np.full(len(part), split)} if len(splits) > 1 else {}
                labels |= {"sample": part.rows} | ({"id": batch.texts["id"]} if "id" in batch.texts else {})
                yield _by_bin(batch, labels, outputs, bins, given) if window else labels | outputs


def _by_bin(batch: Batch, labels: Rows, outputs: Rows, bins: int, given: np.ndarray) -> Rows:
    """A row for each new bin. An output that doesn't run over time is repeated for its window's bins."""
    windows, places = np.nonzero(np.arange(bins) >= given[:, None])
    rows = {name: values[windows] for name, values in labels.items()}
    rows["bin"] = batch.piece.offsets[windows] + places
    if "start" in batch.tensors and "bin_size" in batch.session.info:
        rows["time"] = batch["start"].numpy()[windows] + rows["bin"] * batch.session.info["bin_size"]
    for name, values in outputs.items():
        rows[name] = values[windows, places] if values.shape[1:2] == (bins,) else values[windows]
    return rows
