"""Named arrays, in an .npz file or in memory: binned `counts`, or `spike_times` with `spike_units`.

Any other array is a signal, a trial column or a unit column, as its name or its length says.
"""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from raytrain_neuro.data.readers import objects
from raytrain_neuro.data.readers.archive import StoredArray, npz_arrays
from raytrain_neuro.data.source import Source
from raytrain_neuro.data.spikes import choices, counts, limits
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.contents import Contents, frame, interval_frame
from raytrain_neuro.data.spikes.signals import Signal, on_bins
from raytrain_neuro.data.spikes.slabs import SLAB_COUNTS
from raytrain_neuro.data.spikes.sources import SpikeSource
from raytrain_neuro.data.spikes.spelling import labels
from raytrain_neuro.data.spikes.times import CHUNK_SPIKES, UnitNumbers
from raytrain_neuro.errors import InputError, suggest

Array = StoredArray | np.ndarray
KEYS = ("counts", "bin_size", "spike_times", "spike_units", "trials", "unit_ids", "regions", "observed", "subject")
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
            raise InputError(f"its {key} can't be made an array ({error}). Pad uneven trials with NaN.") from error
    if "counts" in arrays:
        arrays.setdefault("bin_size", np.asarray(config.file_bin_size or config.bin_size))
    check(arrays, config)
    return SpikeSource(name, options={"format": "spike_arrays"}, arrays=arrays)


def read(source: Source, config: SpikeDataConfig) -> Contents:
    arrays: Mapping[str, Array] = npz_arrays(source.files[0]) if source.files else source.arrays
    contents, unplaced = contents_of(arrays, config)
    for key in unplaced[:5]:
        problem = f"has the unknown key {key!r}, which has no {key}_timestamps, nor a value for each trial or unit."
        if not source.files:
            raise InputError(f"{problem} {suggest(key, KEYS)}")
        contents.notes.append(f"It {problem}")
    return contents


def check(arrays: Mapping[str, Array], config: SpikeDataConfig) -> None:
    if "counts" in arrays:
        counts.check_layout(arrays["counts"].shape, arrays["counts"].dtype)
        _bin_size(arrays, config)
    elif not {"spike_times", "spike_units"} <= set(arrays):
        raise InputError(
            f"has no `counts` (it has {', '.join(list(arrays)[:20]) or 'nothing'}). Save counts (trials, bins, units) "
            "and bin_size, or spike_times and spike_units."
        )
    elif arrays["spike_times"].size != arrays["spike_units"].size:
        raise InputError("its spike_times and spike_units differ in length. Give one of each for every spike.")
    elif "trials" in arrays and arrays["trials"].shape[1:] != (2,):
        raise InputError(f"its trials have shape {arrays['trials'].shape}. Give (trials, 2) start and end times.")


def contents_of(arrays: Mapping[str, Array], config: SpikeDataConfig) -> tuple[Contents, list[str]]:
    """Also gives the keys that fit nowhere."""
    contents = _binned(arrays, config) if "counts" in arrays else _timed(arrays)
    units, binned = len(contents.units), contents.spikes if isinstance(contents.spikes, counts.Counts) else None
    trials = binned.trials() if binned and len(binned.shape) == 3 else None
    if trials is None and "trials" in arrays and arrays["trials"].shape[1:] == (2,):
        trials = interval_frame(_load(arrays["trials"]))
    extra = {
        key: one
        for key, one in arrays.items()
        if one.shape and (key not in KEYS or (key == "subject" and one.size > 1))
    }
    extra = {key: one for key, one in extra.items() if isinstance(one, np.ndarray) or not one.dtype.hasobject}
    signals = _signals(extra, binned)
    of_trials, of_units = (
        {key.removeprefix(f"{kind}/"): key for key, one in extra.items() if _is_column(key, one, kind, rows)}
        for kind, rows in (("trials", None if trials is None else len(trials)), ("units", units))
    )
    of_trials = {name: key for name, key in of_trials.items() if key not in signals and name not in ("start", "end")}
    contents.signals = signals.values
    if (stated := arrays.get("subject")) is not None and (isinstance(stated, np.ndarray) or not stated.dtype.hasobject):
        contents.subject = names.pop() if len(names := set(labels(_load(stated)))) == 1 else ""
    contents.units = frame({name: _load(extra[key]) for name, key in of_units.items()}, contents.units.index)
    if (table := trials) is not None:
        contents.tables["trials"] = lambda: table.join(frame({n: _load(extra[key]) for n, key in of_trials.items()}))
    for key in [key for key in extra if key.startswith("intervals/")]:
        contents.tables[key.partition("/")[2]] = partial(interval_frame, _load(extra.pop(key)))
    if "observed" in arrays and arrays["observed"].shape[1:] == (2,):
        contents.observed = contents.within = _load(arrays["observed"])
    if not choices.first_of(of_units, [config.region_column] if config.region_column else choices.REGION_COLUMNS):
        contents.regions = _unit_labels(arrays, "regions", units) if "regions" in arrays else []
    elif "regions" in arrays and not config.region_column:
        contents.regions = _unit_labels(arrays, "regions", units)
    if config.region_column and contents.regions and not choices.first_of(["regions"], [config.region_column]):
        contents.other_regions = True
        contents.notes.append(f"It has no {config.region_column} for data.region_column, so `regions` is used.")
    placed = {*signals, *of_trials.values(), *of_units.values()}
    return contents, [key for key in extra if key not in placed and not key.endswith(("timestamps", "times"))]


def _is_column(key: str, array: Array, kind: str, rows: int | None) -> bool:
    return array.shape[0] == rows and len(array.shape) <= 2 and ("/" not in key or key.startswith(f"{kind}/"))


def _signals(arrays: Mapping[str, Array], binned: counts.Counts | None) -> dict[str, Signal]:
    def load(times: Array, values: Array) -> tuple[np.ndarray, np.ndarray]:
        return _load(times, 1 << 33), _load(values, 1 << 33)

    signals, bins = {}, binned.shape[:-1] if binned else None
    for key, array in arrays.items():
        names = [f"{key}_timestamps", f"{key}_times", f"{key.rpartition('/')[0]}/timestamps", "timestamps"]
        times = next((arrays[n] for n in names if n in arrays and arrays[n].size == array.shape[0]), None)
        if array.dtype.kind not in "biuf" or key.endswith("timestamps") or key.startswith(("trials/", "units/")):
            continue
        if binned and bins and array.shape[: len(bins)] == bins and names[0] not in arrays and names[1] not in arrays:
            shape = (math.prod(bins), *array.shape[len(bins) :])
            signals[key] = on_bins(key, shape, partial(_load, array, 1 << 33), binned.bin_size)
        elif times is not None:
            signals[key] = Signal(key, array.shape, partial(load, times, array))
    return signals


def _load(array: Array, limit: int = SMALL_BYTES) -> np.ndarray:
    return array.load(limit=limit) if isinstance(array, StoredArray) else array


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


def _binned(arrays: Mapping[str, Array], config: SpikeDataConfig) -> Contents:
    def slabs() -> Iterator[np.ndarray]:
        return (piece.reshape(-1, units) for piece in _pieces(values, max(1, SLAB_COUNTS // units) * units))

    values, units = arrays["counts"], arrays["counts"].shape[-1]
    ids = _unit_labels(arrays, "unit_ids", units) if "unit_ids" in arrays else range(units)
    return Contents(counts.Counts(slabs, values.shape, _bin_size(arrays, config)), pd.DataFrame(index=ids))


def _timed(arrays: Mapping[str, Array]) -> Contents:
    def chunks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        units = map(numbers.index, _pieces(arrays["spike_units"], CHUNK_SPIKES))
        return zip(_pieces(arrays["spike_times"], CHUNK_SPIKES), units, strict=True)

    if "unit_ids" in arrays:
        limits.check_units(arrays["unit_ids"].size)
        numbers = UnitNumbers(_load(arrays["unit_ids"]).reshape(-1))
    else:
        numbers = UnitNumbers.found_in(_pieces(arrays["spike_units"], CHUNK_SPIKES))
    return Contents(chunks, pd.DataFrame(index=labels(numbers.ids)))
