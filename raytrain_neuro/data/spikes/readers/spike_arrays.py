"""Named arrays, in an .npz file or in memory: binned `counts`, or `spike_times` with `spike_units`.

`array_roles` sorts the others.
"""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from raytrain_neuro.data.files.archive import StoredArray, npz_arrays
from raytrain_neuro.data.files.spelling import labels, plain_name
from raytrain_neuro.data.source import Source
from raytrain_neuro.data.spikes import choices, counts, limits
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.contents import Contents
from raytrain_neuro.data.spikes.declaration import Declaration
from raytrain_neuro.data.spikes.names import TICKS, edge, spike_time_unit
from raytrain_neuro.data.spikes.readers import objects
from raytrain_neuro.data.spikes.slabs import SLAB_COUNTS
from raytrain_neuro.data.spikes.sources import SpikeSource
from raytrain_neuro.data.spikes.times import CHUNK_SPIKES, UnitNumbers, ticks_a_second
from raytrain_neuro.messages import InputError

Array = StoredArray | np.ndarray
SPIKE_TIMES = re.compile(r"(spikes?|spk)_?(times?|timestamps)(_[a-z]+)?|st")
SPIKE_IDS = (
    "spike_units",
    "(spikes?_?|spk_?)?(clusters?|clu|units?|neurons?|cells?)(_?(ids?|idx|index))?",
    "spike_?(ids?|templates)",
)
SMALL_BYTES = 1 << 27


def find(path: Path, config: SpikeDataConfig) -> list[Source]:
    check(npz_arrays(path), config)
    return [SpikeSource(path.stem, (path,), {"format": "spike_arrays"})]


def from_memory(name: str, value: Any, config: SpikeDataConfig) -> Source:
    """`value` is an array of counts, an object of spikes, or a mapping. Counts default to bins of `bin_size`."""
    arrays = {}
    for key, array in objects.as_arrays(value).items():
        try:
            if array is not None:
                arrays[key] = np.asarray(array.astype(float).filled(np.nan) if np.ma.is_masked(array) else array)
        except (ValueError, TypeError, RuntimeError) as error:
            if key in ("counts", "spike_times", "spike_units", config.spikes_name) or not isinstance(
                array, list | tuple
            ):
                raise InputError(f"its {key} can't be made an array ({error}). Pad uneven trials with NaN.") from error
            arrays[key] = np.fromiter(array, object)
    if "counts" in arrays or config.spikes_name in arrays:
        near = [key for key in arrays if re.fullmatch(r"bin_?(size|width|len(gth)?)\w*|dt", plain_name(key))]
        if near and "bin_size" not in arrays and not config.file_bin_size:
            raise InputError(f"has {near[0]} but no bin_size. Give the bins' length under that name, in seconds.")
        arrays.setdefault("bin_size", np.asarray(config.file_bin_size or config.bin_size))
    check(arrays, config)
    return SpikeSource(name, options={"format": "spike_arrays"}, arrays=arrays)


def read(source: Source, config: SpikeDataConfig) -> Contents:
    return contents_of(npz_arrays(source.files[0]) if source.files else source.arrays, config)


def spike_pairs(sizes: Mapping[str, int], config: SpikeDataConfig) -> dict[str, str]:
    """The names of vectors of spike times, each with that of the vector of their units."""
    name, declared = Declaration(config.variables).spikes
    if name and declared.units and {name, declared.units} <= set(sizes):
        return {name: declared.units}
    found = {}
    for times in sizes:
        if times != name and not any(SPIKE_TIMES.fullmatch(plain_name(one)) for one in (times, _leaf(times))):
            continue
        beside = [one for one in sizes if one.removesuffix(_leaf(one)) == times.removesuffix(_leaf(times))]
        ids = (one for pattern in SPIKE_IDS for one in beside if re.fullmatch(pattern, plain_name(_leaf(one))))
        if (units := next(ids, None)) and (sizes[units] == sizes[times] or units == "spike_units"):
            found[times] = units
    return found


def _leaf(name: str) -> str:
    return re.split("[./]", name)[-1]


def check(arrays: Mapping[str, Array], config: SpikeDataConfig) -> tuple[str, ...]:
    """Gives the keys with the spikes: those of the counts, or of the times and their units."""
    pairs = spike_pairs({name: array.size for name, array in arrays.items()}, config)
    wanted = str(config.spikes_name) if config.spikes_name in arrays else "counts"
    if wanted in arrays and wanted not in pairs:
        counts.check_layout(arrays[wanted].shape, arrays[wanted].dtype)
        _bin_size(arrays, config)
        return (wanted,)
    if not pairs:
        raise InputError(
            f"has no `counts` (it has {', '.join(list(arrays)[:20]) or 'nothing'}). Save counts (trials, bins, units) "
            "and bin_size, or spike_times and spike_units, or name the spikes in data.variables."
        )
    usual = "spike_times" in pairs and wanted not in pairs
    times = "spike_times" if usual else choices.one_of(pairs, config.spikes_name, "arrays")
    if arrays[times].size != arrays[pairs[times]].size:
        raise InputError(f"its {times} and {pairs[times]} differ in length. Give one of each for every spike.")
    return times, pairs[times]


def contents_of(arrays: Mapping[str, Array], config: SpikeDataConfig) -> Contents:
    keys = check(arrays, config)
    contents = _timed(arrays, *keys) if len(keys) == 2 else _binned(arrays, keys[0], config)
    contents.name, taken = keys[0], [*keys, "unit_ids", "regions", *["bin_size"] * (len(keys) == 1)]
    if len(keys) == 2 and (unit := spike_time_unit(keys[0])):
        contents.ticks = ticks_a_second(unit, config)
    if (stated := arrays.get("subject")) is not None and (isinstance(stated, np.ndarray) or not stated.dtype.hasobject):
        contents.subject = names.pop() if len(names := set(labels(_load(stated)))) == 1 else ""
        taken += ["subject"] * (stated.size == 1 or bool(contents.subject))
    if "observed" in arrays and arrays["observed"].shape[1:] == (2,):
        contents.observed = contents.within = _load(arrays["observed"])
        taken.append("observed")
    starts = [key for key, one in arrays.items() if one.size == 1 and one.dtype.kind in "iuf" and edge(key) == "start"]
    if len(starts) == 1 and "/" not in starts[0] and len(keys) == 1 and len(shape := arrays[keys[0]].shape) == 2:
        first = _load(arrays[starts[0]]).item() / TICKS.get(spike_time_unit(starts[0]) or "", 1)
        contents.bin_times = first + np.arange(shape[0]) * _bin_size(arrays, config)
        taken += starts
    contents.regions = _unit_labels(arrays, "regions", len(contents.units)) if "regions" in arrays else []
    contents.arrays = {key: array for key, array in arrays.items() if key not in taken}
    contents.used |= {"spikes"} if config.spikes_name == keys[0] else set()
    return contents


def _load(array: Array) -> np.ndarray:
    return array.load(limit=SMALL_BYTES) if isinstance(array, StoredArray) else array


def _pieces(array: Array, size: int) -> Iterator[np.ndarray]:
    if isinstance(array, StoredArray):
        return array.pieces(size)
    flat = array.reshape(-1)
    return (flat[start : start + size] for start in range(0, flat.size, size))


def _bin_size(arrays: Mapping[str, Array], config: SpikeDataConfig) -> float:
    stated = arrays.get("bin_size")
    if stated is not None and (stated.size != 1 or stated.dtype.kind not in "iuf"):
        raise InputError("its bin_size isn't one number. Save it in seconds, such as 0.02.")
    return counts.fitted_bin_size(None if stated is None else _load(stated).item(), config)


def _unit_labels(arrays: Mapping[str, Array], key: str, units: int) -> list[str]:
    if arrays[key].size != units:
        raise InputError(
            f"has {arrays[key].size} {key} for {units} units. Give one a unit, and make units the last axis of counts."
        )
    return labels(_load(arrays[key]))


def _binned(arrays: Mapping[str, Array], key: str, config: SpikeDataConfig) -> Contents:
    def slabs() -> Iterator[np.ndarray]:
        return (piece.reshape(-1, units) for piece in _pieces(values, max(1, SLAB_COUNTS // units) * units))

    values, units = arrays[key], arrays[key].shape[-1]
    ids = _unit_labels(arrays, "unit_ids", units) if "unit_ids" in arrays else range(units)
    return Contents(counts.Counts(slabs, values.shape, _bin_size(arrays, config)), pd.DataFrame(index=ids))


def _timed(arrays: Mapping[str, Array], times: str, ids: str) -> Contents:
    def chunks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        units = map(numbers.index, _pieces(arrays[ids], CHUNK_SPIKES))
        return zip(_pieces(arrays[times], CHUNK_SPIKES), units, strict=True)

    if "unit_ids" in arrays:
        limits.check_units(arrays["unit_ids"].size)
        numbers = UnitNumbers(_load(arrays["unit_ids"]).reshape(-1))
    else:
        numbers = UnitNumbers.found_in(_pieces(arrays[ids], CHUNK_SPIKES))
    return Contents(chunks, pd.DataFrame(index=labels(numbers.ids)))
