"""The Neural Latents Benchmark's HDF5 tensors: (trials, bins, units) counts of held-in and held-out units."""

import math
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np
import pandas as pd

from raytrain_neuro.data.source import Source
from raytrain_neuro.data.spikes.binning import CHUNK_COUNTS, check_counts_shape, fitted_bin_size
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.contents import Contents, FileCounts, Lazy, edges_of, on_bins
from raytrain_neuro.data.spikes.readers import SpikeSource, hdf5
from raytrain_neuro.messages import InputError


def tensor_groups(file: h5py.File) -> list[str]:
    """Where the tensors are: "." for the top, or a group for each of several data sets."""
    items = {".": file} | {name: item for name, item in file.items() if isinstance(item, h5py.Group)}
    return [name for name, group in items.items() if "train_spikes_heldin" in group or "eval_spikes_heldin" in group]


def find(path: Path, config: SpikeDataConfig) -> list[SpikeSource]:
    with hdf5.open_file(path) as file:
        names = tensor_groups(file)
        for name in names:
            _shape(_tensors(file[name]))
    fitted_bin_size(None, config)
    ids = [path.stem if name == "." or len(names) == 1 else f"{path.stem}_{name}" for name in names]
    options = [{"format": "neural_latents", "group": name} for name in names]
    return [SpikeSource(session, (path,), option) for session, option in zip(ids, options, strict=True)]


def read(source: Source, config: SpikeDataConfig) -> Contents:
    def chunks() -> Iterator[np.ndarray]:
        with hdf5.open_file(source.files[0]) as file:
            step = max(1, CHUNK_COUNTS // math.prod(shape[1:]))
            for tensors in _tensors(file[source.options["group"]]).values():
                for start in range(0, len(tensors[0]), step):
                    chunk = np.concatenate([tensor[start : start + step] for tensor in tensors], axis=-1)
                    if missing := shape[2] - chunk.shape[2]:
                        chunk = np.concatenate([chunk, np.full((*chunk.shape[:2], missing), np.nan)], axis=-1)
                    yield chunk.reshape(-1, shape[2])

    def behaviour() -> np.ndarray:
        """NaN for the trials whose behaviour the benchmark keeps back."""
        with hdf5.open_file(source.files[0]) as file:
            group, tail = file[source.options["group"]], (shape[1], *columns[0])
            each = [group.get(f"{part}_behavior", np.full((size, *tail), np.nan))[()] for part, size in sizes.items()]
        return np.concatenate(each, dtype=np.float64).reshape(-1, *columns[0])

    with hdf5.open_file(source.files[0]) as file:
        parts = _tensors(group := file[source.options["group"]])
        shape, sizes = _shape(parts), {part: len(tensors[0]) for part, tensors in parts.items()}
        complete = len({len(tensors) for tensors in parts.values()}) == 1
        given = {part: getattr(group.get(f"{part}_behavior"), "shape", ()) for part in parts}
        columns = [found[2:] for part, found in given.items() if found[:2] == (sizes[part], shape[1])]
        taken = ("_spikes_heldin", "_spikes_heldout", *["_behavior"] * bool(columns))
        unused = {name: "isn't spikes or behaviour in the trials' bins" for name in group if not name.endswith(taken)}
    spikes = FileCounts(chunks, shape, fitted_bin_size(None, config))
    contents = Contents(spikes, pd.DataFrame(index=range(shape[2])), trials=spikes.trials(), unused=unused)
    if columns:
        values = Lazy.loaded_once((shape[0] * shape[1], *columns[0]), behaviour)
        contents.series = lambda: [on_bins("behavior", values, spikes.bin_size)]
    if len(sizes) == 2:
        train, held = np.split(edges_of(spikes.trials()), [sizes["train"]])
        if complete:
            contents.splits = {"train": train, "val": held}
        else:
            contents.invalid = held
            contents.notes.append(f"The {len(held)} eval trials lack the held-out units, so they count as unobserved.")
    return contents


def _tensors(group: h5py.Group) -> dict[str, list[h5py.Dataset]]:
    """The held-in tensor and any held-out one, of the "train" and "eval" trials."""
    parts = {}
    for part in ("train", "eval"):
        names = [f"{part}_spikes_{units}" for units in ("heldin", "heldout")]
        if names[0] in group and len(group[names[0]]):
            parts[part] = [hdf5.checked_dataset(group, name) for name in names if name in group and group[name].size]
    return parts


def _shape(parts: dict[str, list[h5py.Dataset]]) -> tuple[int, int, int]:
    every = [tensor for tensors in parts.values() for tensor in tensors]
    fits = bool(every) and all(parts.values()) and all(tensor.ndim == 3 for tensor in every)
    if fits:
        widths = [[tensor.shape[2] for tensor in tensors] for tensors in parts.values()]
        fits = widths[-1] == widths[0][: len(widths[-1])] and all(
            tensor.shape[:2] == (len(tensors[0]), every[0].shape[1]) for tensors in parts.values() for tensor in tensors
        )
    if not fits:
        shapes = ", ".join(f"{tensor.name} {tensor.shape}" for tensor in every)
        raise InputError(f"its tensors don't fit together as (trials, bins, units): {shapes}. Make them again.")
    shape = (sum(len(tensors[0]) for tensors in parts.values()), every[0].shape[1], sum(widths[0]))
    check_counts_shape(shape, np.result_type(*(tensor.dtype for tensor in every)))
    return shape
