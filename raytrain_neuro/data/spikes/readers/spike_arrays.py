"""Named arrays, in an .npz file or in memory: binned `counts`, or `spike_times` with `spike_units`.

`array_roles` sorts the others. pynapple, SpikeInterface and pandas objects become such arrays too, though neither of
the first two libraries is imported.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from raytrain_neuro.data.files.archive import StoredArray, npz_arrays
from raytrain_neuro.data.files.text import labels, plain_name
from raytrain_neuro.data.source import Source
from raytrain_neuro.data.spikes.binning import CHUNK_COUNTS, check_counts_shape, fitted_bin_size
from raytrain_neuro.data.spikes.config import TICKS, Declaration, SpikeDataConfig
from raytrain_neuro.data.spikes.contents import Contents, FileCounts, check_units, small
from raytrain_neuro.data.spikes.names import edge, is_clock, one_of, spike_time_unit, time_unit
from raytrain_neuro.data.spikes.readers import SpikeSource, UnitNumbers
from raytrain_neuro.data.spikes.spike_times import CHUNK_SPIKES
from raytrain_neuro.messages import InputError

Values = StoredArray | np.ndarray
USUAL_KEYS = ("counts", "spike_times", "spike_units")
SPIKE_TIMES = re.compile(r"(spikes?|spk)_?(times?|timestamps)(_[a-z]+)?|st")
SPIKE_IDS = (
    "spike_units",
    "(spikes?_?|spk_?)?(clusters?|clu|units?|neurons?|cells?)(_?(ids?|idx|index))?",
    "spike_?(ids?|templates)",
)


def find(path: Path, config: SpikeDataConfig) -> list[SpikeSource]:
    _spike_keys(npz_arrays(path), config)
    return [SpikeSource(path.stem, (path,), {"format": "spike_arrays"})]


def from_memory(name: str, value: Any, config: SpikeDataConfig) -> SpikeSource:
    """`value` is an array of counts, an object of spikes, or a mapping. Counts default to bins of `bin_size`."""
    arrays = {}
    for key, array in _as_arrays(value).items():
        try:
            if array is not None:
                arrays[key] = np.asarray(array.astype(float).filled(np.nan) if np.ma.is_masked(array) else array)
        except (ValueError, TypeError, RuntimeError) as error:
            if key in (*USUAL_KEYS, config.spikes_name) or not isinstance(array, list | tuple):
                raise InputError(f"its {key} can't be made an array ({error}). Pad uneven trials with NaN.") from error
            arrays[key] = np.fromiter(array, object)
    if "counts" in arrays or config.spikes_name in arrays:
        near = [key for key in arrays if re.fullmatch(r"bin_?(size|width|len(gth)?)\w*|dt", plain_name(key))]
        if near and "bin_size" not in arrays and not config.file_bin_size:
            raise InputError(f"has {near[0]} but no bin_size. Give the bins' length under that name, in seconds.")
        arrays.setdefault("bin_size", np.asarray(config.file_bin_size or config.bin_size))
    _spike_keys(arrays, config)
    return SpikeSource(name, options={"format": "spike_arrays"}, arrays=arrays)


def read(source: Source, config: SpikeDataConfig) -> Contents:
    arrays = npz_arrays(source.files[0]) if source.files else source.arrays
    keys = _spike_keys(arrays, config)
    return contents_of(arrays, keys, keys[0], config)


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


def _spike_keys(arrays: Mapping[str, Values], config: SpikeDataConfig) -> tuple[str, ...]:
    """That of the counts, or those of the spikes' times and their units."""
    pairs = spike_pairs({name: array.size for name, array in arrays.items()}, config)
    wanted = str(config.spikes_name) if config.spikes_name in arrays else "counts"
    if wanted in arrays and wanted not in pairs:
        return checked(arrays, (wanted,), config)
    if not pairs:
        raise InputError(
            f"has no `counts` (it has {', '.join(list(arrays)[:20]) or 'nothing'}). Save counts (trials, bins, units) "
            "and bin_size, or spike_times and spike_units, or name the spikes in data.variables."
        )
    usual = "spike_times" in pairs and wanted not in pairs
    times = "spike_times" if usual else one_of(pairs, config.spikes_name, "arrays")
    return checked(arrays, (times, pairs[times]), config)


def checked(arrays: Mapping[str, Values], keys: tuple[str, ...], config: SpikeDataConfig) -> tuple[str, ...]:
    """The keys, if their arrays have the shapes of spikes."""
    if len(keys) == 1:
        check_counts_shape(arrays[keys[0]].shape, arrays[keys[0]].dtype)
        _bin_size(arrays, config)
    elif arrays[keys[0]].size != arrays[keys[1]].size:
        raise InputError(f"its {keys[0]} and {keys[1]} differ in length. Give one of each for every spike.")
    return keys


def contents_of(arrays: Mapping[str, Values], keys: tuple[str, ...], name: str, config: SpikeDataConfig) -> Contents:
    """`name` is what the file calls the spikes that are under `keys`."""
    contents = _timed(arrays, *keys) if len(keys) == 2 else _binned(arrays, keys[0], config)
    contents.name, taken = name, [*keys, "unit_ids", "regions", *["bin_size"] * (len(keys) == 1)]
    if len(keys) == 2 and (unit := spike_time_unit(name)):
        contents.ticks = config.ticks_a_second(unit)
    if (stated := arrays.get("subject")) is not None and (isinstance(stated, np.ndarray) or not stated.dtype.hasobject):
        contents.subject = names.pop() if len(names := set(labels(small(stated)))) == 1 else ""
        taken += ["subject"] * (stated.size == 1 or bool(contents.subject))
    if "observed" in arrays and arrays["observed"].shape[1:] == (2,):
        contents.observed = contents.within = small(arrays["observed"])
        taken.append("observed")
    starts = [key for key, one in arrays.items() if one.size == 1 and one.dtype.kind in "iuf" and edge(key) == "start"]
    if len(starts) == 1 and "/" not in starts[0] and len(keys) == 1 and len(shape := arrays[keys[0]].shape) == 2:
        first = small(arrays[starts[0]]).item() / TICKS.get(spike_time_unit(starts[0]) or "", 1)
        contents.bin_times = first + np.arange(shape[0]) * _bin_size(arrays, config)
        taken += starts
    contents.regions = _unit_labels(arrays, "regions", len(contents.units)) if "regions" in arrays else []
    contents.arrays = {key: array for key, array in arrays.items() if key not in taken}
    contents.applied["spikes"] = config.spikes_name == name
    return contents


def _pieces(array: Values, size: int) -> Iterator[np.ndarray]:
    if isinstance(array, StoredArray):
        return array.pieces(size)
    flat = array.reshape(-1)
    return (flat[start : start + size] for start in range(0, flat.size, size))


def _bin_size(arrays: Mapping[str, Values], config: SpikeDataConfig) -> float:
    stated = arrays.get("bin_size")
    if stated is not None and (stated.size != 1 or stated.dtype.kind not in "iuf"):
        raise InputError("its bin_size isn't one number. Save it in seconds, such as 0.02.")
    return fitted_bin_size(None if stated is None else small(stated).item(), config)


def _unit_labels(arrays: Mapping[str, Values], key: str, units: int) -> list[str]:
    if arrays[key].size != units:
        raise InputError(
            f"has {arrays[key].size} {key} for {units} units. Give one a unit, and make units the last axis of counts."
        )
    return labels(small(arrays[key]))


def _binned(arrays: Mapping[str, Values], key: str, config: SpikeDataConfig) -> Contents:
    def chunks() -> Iterator[np.ndarray]:
        return (piece.reshape(-1, units) for piece in _pieces(values, max(1, CHUNK_COUNTS // units) * units))

    values, units = arrays[key], arrays[key].shape[-1]
    ids = _unit_labels(arrays, "unit_ids", units) if "unit_ids" in arrays else range(units)
    return Contents(FileCounts(chunks, values.shape, _bin_size(arrays, config)), pd.DataFrame(index=ids))


def _timed(arrays: Mapping[str, Values], times: str, ids: str) -> Contents:
    def chunks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        units = map(numbers.index, _pieces(arrays[ids], CHUNK_SPIKES))
        return zip(_pieces(arrays[times], CHUNK_SPIKES), units, strict=True)

    if "unit_ids" in arrays:
        check_units(arrays["unit_ids"].size)
        numbers = UnitNumbers(small(arrays["unit_ids"]).reshape(-1))
    else:
        numbers = UnitNumbers.found_in(_pieces(arrays[ids], CHUNK_SPIKES))
    return Contents(chunks, pd.DataFrame(index=labels(numbers.ids)))


def _kind(value: Any) -> str:
    """The name of the first of its classes that is read."""
    known = ("TsGroup", "Tsd", "TsdFrame", "TsdTensor", "IntervalSet", "Ts", "BaseSorting", "SortingAnalyzer")
    ours = (kind for kind in type(value).__mro__ if kind.__module__.startswith(("pynapple", "spikeinterface")))
    return next((kind.__name__ for kind in ours if kind.__name__ in (*known, "NWBFile")), "")


def _is_session(value: Any) -> bool:
    return _kind(value) in ("TsGroup", "BaseSorting", "SortingAnalyzer", "NWBFile")


def from_trains(trains: Sequence[Any], ids: Any) -> dict[str, Any]:
    """The keys for an array of spike times for each unit."""
    trains = [np.ravel(train) for train in trains]
    units = np.repeat(np.asarray(ids), [len(train) for train in trains])
    return {"spike_times": np.concatenate([np.zeros(0), *trains]), "spike_units": units, "unit_ids": np.asarray(ids)}


def _as_arrays(session: Any) -> dict[str, Any]:
    if not isinstance(session, Mapping) or _kind(session) == "TsGroup":
        session = {"counts": session}
    session = {key: session[key] for key in session.keys()}  # noqa: SIM118  (pynapple loads a file's objects only so)
    if len(groups := [str(key) for key, value in session.items() if _is_session(value)]) > 1:
        raise InputError(f"has several sets of units ({', '.join(groups)}). Give a dict with only one of them.")
    return {name: array for key, value in session.items() for name, array in _object_arrays(str(key), value).items()}


def _fields(prefix: str, table: pd.DataFrame) -> dict[str, Any]:
    return {f"{prefix}/{name}": cells.to_numpy() for name, cells in table.items()}


def _object_arrays(key: str, value: Any) -> dict[str, Any]:
    kind = _kind(value)
    if kind == "TsGroup":
        arrays = from_trains([train.t for train in value.values()], value.index)
        return arrays | _fields("units", value.metadata) | {"observed": value.time_support.values}
    if kind == "SortingAnalyzer":
        return _object_arrays(key, value.sorting)
    if kind == "BaseSorting":
        if value.get_num_segments() > 1:
            raise InputError(
                "its sorting has several segments, each with its own clock. Give each as a session, "
                "with spikeinterface.select_segment_sorting(sorting, number)."
            )
        trains = [value.get_unit_spike_train(unit, return_times=True) for unit in value.unit_ids]
        properties = {f"units/{name}": value.get_property(name) for name in value.get_property_keys()}
        return from_trains(trains, value.unit_ids) | {name: one for name, one in properties.items() if one.ndim <= 2}
    if kind.startswith("Tsd"):
        return {key: np.asarray(value.values), f"{key}_timestamps_s": value.t} | _column_names(key, value)
    if key == "trials" and (kind == "IntervalSet" or isinstance(value, pd.DataFrame)):
        return _fields(key, value.as_dataframe() if kind else value)
    if kind == "IntervalSet":
        edges = (table := value.as_dataframe())[["start", "end"]].to_numpy()
        tags = table["tags"].map(lambda cell: str(np.ravel(cell)[0])) if "tags" in table else pd.Series(dtype=str)
        by_tag = {f"intervals/{tag}": edges[tags == tag] for tag in tags.unique()} if key == "epochs" else {}
        return {f"intervals/{key}": edges} | by_tag
    if isinstance(value, Mapping):
        return {
            name: one for field, inner in value.items() for name, one in _object_arrays(f"{key}/{field}", inner).items()
        }
    if isinstance(value, pd.DataFrame) and value.columns.names[0] == "scorer":  # DeepLabCut's, with a row a frame.
        value = value.set_axis(["_".join(name[1:]) for name in value], axis=1).assign(frame=np.arange(len(value)))
    times = {}
    if isinstance(value, pd.DataFrame | pd.Series):
        index, unit = value.index, time_unit(str(value.index.name))
        if index.dtype.kind in "fmM" or is_clock(str(index.name)):
            times = {"timestamps" + f"_{unit}" * bool(unit): index.values}
    if isinstance(value, pd.DataFrame) and any(edge(str(n)) or one.kind == "O" for n, one in value.dtypes.items()):
        return _fields(key, value.assign(**times))
    times = {f"{key}_{name}": one for name, one in times.items()}
    return {key: value.t if kind == "Ts" else value} | times | _column_names(key, value)


def _column_names(key: str, value: Any) -> dict[str, Any]:
    names = list(getattr(value, "columns", ()))
    return {f"{key}_columns": names} if key != "counts" and any(isinstance(name, str) for name in names) else {}
