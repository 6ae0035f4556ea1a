"""NumPy arrays, in an .npz file or in memory: binned `counts`, or `spike_times` with `spike_units`."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from raytrain_neuro.data.readers.archive import StoredArray, npz_arrays
from raytrain_neuro.data.source import Source
from raytrain_neuro.data.spikes import choices, counts, limits
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.observation import timed_recording
from raytrain_neuro.data.spikes.recording import Recording
from raytrain_neuro.data.spikes.slabs import SLAB_COUNTS
from raytrain_neuro.data.spikes.spelling import labels
from raytrain_neuro.data.spikes.times import CHUNK_SPIKES, UnitNumbers, scan
from raytrain_neuro.errors import InputError, suggest

Array = StoredArray | np.ndarray
KEYS = ("counts", "bin_size", "spike_times", "spike_units", "trials", "unit_ids", "regions")
SMALL_BYTES = 1 << 27


def find(path: Path, config: SpikeDataConfig) -> list[Source]:
    _check(npz_arrays(path), config)
    return [Source(path.stem, (path,), {"format": "spike_arrays"})]


def from_memory(name: str, value: Any, config: SpikeDataConfig) -> Source:
    """`value` is an array of counts, or a mapping with an .npz file's keys. Counts default to bins of `bin_size`."""
    arrays = {}
    for key, array in (value if isinstance(value, Mapping) else {"counts": value}).items():
        if key not in KEYS:
            raise InputError(f"has the unknown key {key!r}. {suggest(str(key), KEYS)}")
        try:
            if np.ma.is_masked(array):
                array = array.astype(float).filled(np.nan)
            if array is not None:
                arrays[key] = np.asarray(array)
        except (ValueError, TypeError, RuntimeError) as error:
            raise InputError(f"its {key} can't be made an array ({error}). Pad uneven trials with NaN.") from error
    if "counts" in arrays:
        arrays.setdefault("bin_size", np.asarray(config.file_bin_size or config.bin_size))
    _check(arrays, config)
    return Source(name, options={"format": "spike_arrays"}, arrays=arrays)


def read(source: Source, config: SpikeDataConfig) -> Recording:
    arrays: Mapping[str, Array] = npz_arrays(source.files[0]) if source.files else source.arrays
    recording = _binned(arrays, config) if "counts" in arrays else _timed(arrays, config)
    if "regions" in arrays:
        recording.regions = _unit_labels(arrays, "regions", len(recording.unit_ids))
    return recording


def _check(arrays: Mapping[str, Array], config: SpikeDataConfig) -> None:
    if "counts" in arrays:
        counts.check_layout(arrays["counts"].shape, arrays["counts"].dtype)
        _bin_size(arrays, config)
        for key in {"regions", "unit_ids"} & set(arrays):
            _unit_labels(arrays, key, arrays["counts"].shape[-1])
    elif not {"spike_times", "spike_units"} <= set(arrays):
        raise InputError(
            f"has no `counts` (it has {', '.join(list(arrays)[:20]) or 'nothing'}). Save counts (trials, bins, units) "
            "and bin_size, or spike_times and spike_units."
        )
    elif arrays["spike_times"].size != arrays["spike_units"].size:
        raise InputError("its spike_times and spike_units differ in length. Give one of each for every spike.")
    elif "trials" in arrays and arrays["trials"].shape[1:] != (2,):
        raise InputError(f"its trials have shape {arrays['trials'].shape}. Give (trials, 2) start and end times.")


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


def _binned(arrays: Mapping[str, Array], config: SpikeDataConfig) -> Recording:
    values, units = arrays["counts"], arrays["counts"].shape[-1]
    size = max(1, SLAB_COUNTS // units) * units
    recording = counts.binned_recording(
        lambda: (piece.reshape(-1, units) for piece in _pieces(values, size)), values.shape, _bin_size(arrays, config)
    )
    if "unit_ids" in arrays:
        recording.unit_ids = _unit_labels(arrays, "unit_ids", units)
    return recording


def _timed(arrays: Mapping[str, Array], config: SpikeDataConfig) -> Recording:
    def chunks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        units = map(numbers.index, _pieces(arrays["spike_units"], CHUNK_SPIKES))
        return zip(_pieces(arrays["spike_times"], CHUNK_SPIKES), units, strict=True)

    if "unit_ids" in arrays:
        limits.check_units(arrays["unit_ids"].size)
        numbers = UnitNumbers(_load(arrays["unit_ids"]).reshape(-1))
    else:
        numbers = UnitNumbers.found_in(_pieces(arrays["spike_units"], CHUNK_SPIKES))
    notes: list[str] = []
    spikes = scan(chunks, len(numbers.ids), config, notes)
    chosen = choices.interval_table({"trials"} & set(arrays), config.intervals, notes)
    trials = spikes.in_seconds(_load(arrays[chosen])) if chosen else None
    return timed_recording(spikes, labels(numbers.ids), config, notes, trials=trials)
