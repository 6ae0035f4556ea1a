"""MATLAB files, v5 and v7.3: a cell array of spike times, a struct a unit, a count matrix, or the keys of an .npz."""

import functools
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from raytrain_neuro.data.readers import objects, spike_arrays
from raytrain_neuro.data.source import Source
from raytrain_neuro.data.spikes import choices
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.contents import Contents
from raytrain_neuro.data.spikes.sources import NotSpikesError, SpikeSource
from raytrain_neuro.errors import InputError

MAX_BYTES = 8 * 10**9
SPIKY = re.compile(r"spike|spk|unit|neuron|cell|cluster|raster|count|binned|\b[sm]ua\b", re.IGNORECASE)
ID_FIELDS = ("UID", "unit_ids", "unit_id", "cluster_id", "id", "name")
AXES = ("trials", "bins", "units")


def find(path: Path, config: SpikeDataConfig) -> list[Source]:
    arrays, name = _arrays(path, config)
    spike_arrays.check(arrays, config)
    sure = bool(config.spikes or SPIKY.search(name))
    return [SpikeSource(path.stem.removesuffix(".spikes.cellinfo"), (path,), {"format": "matlab"}, sure=sure)]


def read(source: Source, config: SpikeDataConfig) -> Contents:
    arrays, name = _arrays(source.files[0], config)
    contents, _ = spike_arrays.contents_of(arrays, config)
    contents.used.add("spikes")
    contents.notes.append(f"Its spikes are read from {name}.")
    return contents


@functools.lru_cache(1)
def _variables(path: Path, modified: int) -> dict[str, Any]:
    """By name, with a struct's fields as "struct.field". A struct array's field, like a cell array, is a list."""
    import pymatreader
    from scipy.io.matlab import MatReadError

    def flattened(name: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, list) and value and all(isinstance(one, dict) for one in value):
            value = {field: [one.get(field, ()) for one in value] for field in value[0]}
        if not isinstance(value, dict):
            yield name, value.toarray() if hasattr(value, "toarray") else value
        for field, inner in value.items() if isinstance(value, dict) else ():
            yield from () if field.startswith("__") else flattened(f"{name}.{field}".lstrip("."), inner)

    if path.stat().st_size > MAX_BYTES:
        raise NotSpikesError("is a MATLAB file of over 8 GB, which would be loaded whole. Save its spikes apart.")
    try:
        with warnings.catch_warnings(action="ignore"):  # Of objects that it can't decode, such as tables.
            return dict(flattened("", pymatreader.read_mat(path)))
    except MatReadError as error:
        raise ValueError(error) from error


def _are_trains(value: Any) -> bool:
    if not isinstance(value, list) or any(isinstance(one, list | str | dict) for one in value):
        return False
    trains = [np.asarray(one) for one in value]
    rising = all(
        one.ndim <= 1 and one.dtype.kind in "iuf" and np.mean(np.r_[0, np.diff(one.ravel() * 1.0) < 0]) < 0.2
        for one in trains
    )
    return rising and max((one.size for one in trains), default=0) > 3


def _are_counts(value: Any) -> bool:
    if not isinstance(value, np.ndarray) or value.ndim not in (2, 3) or value.dtype.kind not in "buif":
        return False
    known = value[~np.isnan(value)]
    return bool(known.size > 100 and known.min() == 0 and (known % 1 == 0).all())


def _arrays(path: Path, config: SpikeDataConfig) -> tuple[dict[str, np.ndarray], str]:
    """The keys of an .npz, and the variable that the spikes are from."""
    variables = _variables(path, path.stat().st_mtime_ns)
    paired = {"spike_times", "spike_units"} <= set(variables)
    found = [name for name, value in variables.items() if _are_trains(value) or _are_counts(value)]
    found += ["spike_times"] if paired else []
    if not (name := config.spikes and choices.first_of(found, [config.spikes])):
        found = [one for one in found if SPIKY.search(one)] or found
        # CellExplorer has the same spikes in samples too.
        found = [one for one in found if one == "spikes.times" or "spikes.times" not in found or one[:7] != "spikes."]
        if not found:
            raise NotSpikesError(
                f"is a MATLAB file with no spikes in a layout that is read (it has {', '.join(list(variables)[:10])})."
                " Save a cell array with each unit's spike times, or a table with `writetable`."
            )
        try:
            name = choices.one_of(found, config.spikes, "variables")
        except InputError as error:
            raise error if SPIKY.search(found[0]) else NotSpikesError(error) from None
    owner, spikes = name.rpartition(".")[0], variables[name]
    arrays = {}
    for key, value in variables.items():
        plain = not isinstance(value, list) or all(isinstance(one, str | int | float | np.number) for one in value)
        if key != name and plain and (array := np.asarray(value)).dtype.kind in "biufU":
            arrays[key.removeprefix(f"{owner}.").replace(".", "/")] = array
    edges = [
        choices.first_of(arrays, [f"trials/{word}" for word in words.split()])
        for words in ("start start_time", "end stop stop_time end_time")
    ]
    if all(edges):
        arrays["trials"] = np.column_stack([arrays.pop(edge or "") for edge in edges])
    if isinstance(spikes, list):
        _refuse_a_grid(path, name)
        ids = [arrays[key] for key in ID_FIELDS if key in arrays and np.unique(arrays[key]).shape == (len(spikes),)]
        arrays.pop("counts", None)
        return arrays | objects.from_trains(spikes, ids[0] if ids else np.arange(1, len(spikes) + 1)), name
    return arrays | (
        {name: spikes} if paired and name == "spike_times" else {"counts": _ordered(spikes, name, config)}
    ), name


def _refuse_a_grid(path: Path, name: str) -> None:
    """pymatreader flattens a v7.3 cell array, so that units by trials would pass for so many units."""
    if h5py.is_hdf5(path):
        with h5py.File(path, "r") as file:
            if np.sum(np.greater(getattr(file.get(name.replace(".", "/")), "shape", ()), 1)) > 1:
                raise InputError(f"{name} has several rows and columns. Save a cell a unit, with times on one clock.")


def _ordered(counts: np.ndarray, name: str, config: SpikeDataConfig) -> np.ndarray:
    """As (trials, bins, units) or (bins, units). Of two axes, one ten times as long as the other is time."""
    wanted, axes = AXES[-counts.ndim :], config.axes
    if axes is None and counts.ndim == 2 and max(counts.shape) >= 10 * min(counts.shape):
        axes = list(wanted if counts.shape[0] > counts.shape[1] else wanted[::-1])
    if axes is None or sorted(axes) != sorted(wanted):
        error = InputError if config.spikes or SPIKY.search(name) else NotSpikesError
        raise error(
            f"{name} has shape {counts.shape}. Say what its axes are, in their order, "
            f"as with data.axes=[{', '.join(wanted[::-1])}]."
        )
    return counts.transpose([axes.index(axis) for axis in wanted])
