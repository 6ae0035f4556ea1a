"""MATLAB files, v5 and v7.3: a cell array of spike times, a struct a unit, a count matrix, or the keys of an .npz."""

import functools
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from raytrain_neuro.data.spikes.config import Declaration, SpikeDataConfig
from raytrain_neuro.data.spikes.contents import Contents
from raytrain_neuro.data.spikes.names import EVENTS, first_of, one_of, spike_time_unit
from raytrain_neuro.data.spikes.readers import NotSpikesError, SpikeSource, frank_lab, hdf5, spike_arrays
from raytrain_neuro.messages import InputError

MAX_BYTES = 8 * 10**9
SPIKY = re.compile(r"spike|spk|unit|neuron|cell|cluster|raster|count|binned|\b[sm]ua\b", re.IGNORECASE)
ID_FIELDS = ("UID", "unit_ids", "unit_id", "cluster_id", "id", "name")
OF_A_TRIAL = re.compile(
    r"^(trial(_?(id|num(ber)?))?|cond(ition)?|choice|stim(ulus)?|direction|outcome|reward(ed)?)$", re.I
)
# Trains that are all over this soon are likelier trials than a recording. The second is for many, not named as units.
TRIAL_SECONDS = (5, 15)
AXES = ("trials", "bins", "units")


def find(path: Path, config: SpikeDataConfig) -> list[SpikeSource]:
    variables, nested = _variables(path, path.stat().st_mtime_ns)
    for name in nested:
        wanted = name == config.spikes_name if config.spikes_name else SPIKY.search(name)
        if wanted and (days := frank_lab.find(path, name, sorted({one.partition(".")[0] for one in variables}))):
            return days
    arrays, name, _ = _arrays(path, config)
    _keys(arrays, config)
    sure = bool(config.spikes_name or SPIKY.search(name))
    return [SpikeSource(path.stem.removesuffix(".spikes.cellinfo"), (path,), {"format": "matlab"}, sure=sure)]


def read(source: SpikeSource, config: SpikeDataConfig) -> Contents:
    arrays, name, others = _arrays(source.files[0], config)
    contents = spike_arrays.contents_of(arrays, _keys(arrays, config), name, config)
    contents.applied |= {"spikes": True, "axes": "counts" in arrays or config.axes == ["units"]}
    contents.notes.append(f"Its spikes are read from {name}.")
    contents.unused |= dict.fromkeys(others, "is a cell array or an object, and not the spikes")
    return contents


def _keys(arrays: dict[str, np.ndarray], config: SpikeDataConfig) -> tuple[str, ...]:
    return spike_arrays.checked(arrays, tuple(key for key in spike_arrays.USUAL_KEYS if key in arrays), config)


@functools.lru_cache(1)
def _variables(path: Path, modified: int) -> tuple[dict[str, Any], list[str]]:
    """By name, and the names of those that may be cells of structs.

    A struct's fields are named "struct.field". A struct array's field, like a cell array, is a list.
    """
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
            found = pymatreader.read_mat(path)
            return dict(flattened("", found)), [name for name, value in found.items() if _has_data(value)]
    except MatReadError as error:
        raise ValueError(error) from error


def _has_data(value: Any) -> bool:
    """Whether it is, or its cells hold, a struct with a field `data`."""
    if isinstance(value, h5py.Reference):  # pymatreader doesn't look into a lone v7.3 cell.
        return True
    if isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype.kind == "O"):
        return any(map(_has_data, value if isinstance(value, list) else value.flat))
    return "data" in (value if isinstance(value, dict) else getattr(getattr(value, "dtype", None), "names", None) or ())


def _as_array(value: Any) -> np.ndarray | None:
    """A struct array's field is a list, which is empty where a value is missing."""
    if isinstance(value, list):
        blank = "" if any(isinstance(one, str) for one in value) else np.nan
        value = [blank if isinstance(one, np.ndarray | tuple | list) and not len(one) else one for one in value]
        if not all(isinstance(one, str | int | float | np.number | np.bool_) for one in value):
            return None
    return array if (array := np.asarray(value)).dtype.kind in "biufU" else None


def _unpadded(value: Any) -> Any:
    """A matrix with a rising row or column for each unit, filled up with NaN or zeros, as the list of those."""
    if not (isinstance(value, np.ndarray) and value.ndim == 2 and value.dtype.kind in "iuf") or _are_counts(value):
        return value
    found = []
    for lines in (value, value.T):
        kept = ~np.isnan(lines) & (lines != 0)
        kept[:, :1] |= (lines[:, :1] == 0) & kept.any(axis=1, keepdims=True)  # A first spike may be at 0.
        if lines.shape[1] > 3 and (np.diff(np.where(kept, lines, 1e300)) >= 0).all():
            found.append([line[mask] for line, mask in zip(lines, kept, strict=True)])
    return found[0] if len(found) == 1 else value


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


def _arrays(path: Path, config: SpikeDataConfig) -> tuple[dict[str, np.ndarray], str, list[str]]:
    """The keys of an .npz, the variable that the spikes are from, and those that are no arrays."""
    variables = dict(_variables(path, path.stat().st_mtime_ns)[0])
    wanted = config.spikes or Declaration(config.variables, path.stem).spikes[0]
    variables |= {key: _unpadded(one) for key, one in variables.items() if key == wanted or SPIKY.search(key)}
    sizes = {key: one.size for key, one in variables.items() if isinstance(one, np.ndarray)}
    pairs = spike_arrays.spike_pairs(sizes, config)
    found = [*pairs, *(name for name, value in variables.items() if _are_trains(value) or _are_counts(value))]
    if not (name := wanted and first_of(found, [wanted])):
        name = _likeliest(found, variables, None if wanted == "spikes" != config.spikes else wanted)
    owner, spikes = name.rpartition(".")[0], variables.pop(name)
    ids = variables.pop(pairs[name]) if name in pairs else None
    arrays, others = {}, []
    for key, value in variables.items():
        if (array := _as_array(value)) is None:
            others.append(key)
        else:
            key = key.removeprefix(f"{owner}.").replace(".", "/")
            arrays[f"{key}_" if key in spike_arrays.USUAL_KEYS else key] = array
    if ids is not None:
        return arrays | {"spike_times": spikes, "spike_units": ids}, name, others
    if not isinstance(spikes, list):
        return arrays | _ordered(spikes, name, arrays, config), name, others
    _refuse_a_grid(path, name)
    _refuse_trials(name, spikes, arrays, config)
    ids = [arrays[key] for key in ID_FIELDS if key in arrays and np.unique(arrays[key]).shape == (len(spikes),)]
    return arrays | spike_arrays.from_trains(spikes, ids[0] if ids else np.arange(1, len(spikes) + 1)), name, others


def _likeliest(found: list[str], variables: dict[str, Any], wanted: str | None) -> str:
    """By its name. Times of licks or of stimuli look like spikes too."""
    found = [one for one in found if not EVENTS.search(leaf := one.rpartition(".")[2]) or SPIKY.search(leaf)]
    found = [one for one in found if SPIKY.search(one)] or found
    # CellExplorer has the same spikes in samples too.
    found = [one for one in found if one == "spikes.times" or "spikes.times" not in found or one[:7] != "spikes."]
    if not found:
        raise NotSpikesError(
            f"is a MATLAB file with no spikes in a layout that is read (it has {', '.join(list(variables)[:10])})."
            " Save a cell array with each unit's spike times, or spike_times and spike_units, or a table with "
            "`writetable`. data.spikes can name a variable."
        )
    spiky = [one for one, value in variables.items() if SPIKY.search(one) and getattr(value, "size", 0) > 100]
    sure = SPIKY.search(found[0]) or found[0].rpartition(".")[2] == "st"
    try:
        return one_of(found if sure else [*found, *spiky], wanted, "variables")
    except InputError as error:
        raise error if SPIKY.search(found[0]) else NotSpikesError(error) from None


def _refuse_trials(name: str, trains: list[Any], arrays: dict[str, np.ndarray], config: SpikeDataConfig) -> None:
    """One neuron's trials would pass for so many neurons."""
    beside = [key for key, array in arrays.items() if array.shape == (len(trains),) and OF_A_TRIAL.search(key)]
    spans = np.array([[np.min(train), np.max(train)] for train in trains if np.size(train)])
    of_units = re.search("unit|neuron|cell|cluster", name, re.IGNORECASE) and "trial" not in name.lower()
    unit = config.time_unit or Declaration(config.variables).spikes[1].time_unit or spike_time_unit(name)
    longest = TRIAL_SECONDS[len(trains) >= 10 and not of_units] * config.ticks_a_second(unit or "s")
    brief = len(trains) >= 5 and np.ptp(spans) < longest
    in_turn = len(spans) >= 5 and (spans[1:, 0] >= spans[:-1, 1]).all()
    if config.axes != ["units"] and (in_turn or brief or (not of_units and ("trial" in name.lower() or beside))):
        raise InputError(
            f"{name} may have the spikes of each trial, and not of each unit. If they are units, set data.axes=[units]."
            " If they are trials, save a table with the columns trial, unit and time."
        )


def _refuse_a_grid(path: Path, name: str) -> None:
    """pymatreader flattens a v7.3 cell array, so that units by trials would pass for so many units."""
    if h5py.is_hdf5(path):
        with hdf5.open_file(path) as file:
            if np.sum(np.greater(getattr(file.get(name.replace(".", "/")), "shape", ()), 1)) > 1:
                raise InputError(f"{name} has several rows and columns. Save a cell a unit, with times on one clock.")


def _ordered(
    counts: np.ndarray, name: str, others: dict[str, np.ndarray], config: SpikeDataConfig
) -> dict[str, np.ndarray]:
    """As (trials, bins, units) or (bins, units). Of two axes, one ten times as long as the other is time."""
    wanted, axes = AXES[-counts.ndim :], config.axes
    if axes is None and counts.ndim == 2 and max(counts.shape) >= 10 * min(counts.shape):
        axes = list(wanted if counts.shape[0] > counts.shape[1] else wanted[::-1])
    if axes is None or sorted(axes) != sorted(wanted):
        error = InputError if config.spikes_name or SPIKY.search(name) else NotSpikesError
        raise error(
            f"{name} has shape {counts.shape}. Say what its axes are, in their order, "
            f"as with data.axes=[{', '.join(wanted[::-1])}]."
        )
    ordered = counts.transpose(order := [axes.index(axis) for axis in wanted])
    # With as many trials as bins, only the counts' order shows that of the behaviour's axes.
    square = ordered.shape[:2] if counts.ndim == 3 and len(ordered) == ordered.shape[1] else None
    turned = {
        key: one.transpose(order if one.ndim == 3 else np.argsort(np.argsort(order[:2])))
        for key, one in others.items()
        if square and one.ndim in (2, 3)
    }
    return {key: one for key, one in turned.items() if one.shape[:2] == square} | {"counts": ordered}
