"""Neurodata Without Borders 2: the units, their electrodes, the interval tables and the time series.

The datasets are read directly. pynwb takes many times as long to open a file as we take to bin it, and refuses a
whole file for a fault in a part that we don't need. The tests compare our values with its.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from raytrain_neuro.data.files.text import labels
from raytrain_neuro.data.source import Source
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.contents import MAX_UNITS, Contents, Series, Times, check_units, edges_of
from raytrain_neuro.data.spikes.names import NO_REGION, REGION_COLUMNS, first_of, one_of, region_column
from raytrain_neuro.data.spikes.readers import SpikeSource, hdf5
from raytrain_neuro.messages import InputError

ELECTRODES = "general/extracellular_ephys/electrodes"
SUBJECT = "general/subject/subject_id"
ELECTRODE_LINKS = ("max_electrode", "electrodes", "electrode")
LONG_COLUMNS = ("spike_times", "obs_intervals")
PROBE = re.compile(r"(probe|imec|shank|tetrode|array)[_ -]?(\d+|[a-z]\b)", re.IGNORECASE)
MAX_OBSERVED_ROWS = 30_000_000
# A time series may lie anywhere but here.
NOT_SEARCHED = ("specifications", "general", "units", "intervals")
MAX_DEPTH = 6
# Anything wider is a film.
MAX_COLUMNS = 2000


def find(path: Path, config: SpikeDataConfig) -> list[SpikeSource]:
    with hdf5.open_file(path) as file:
        tables, intervals = _units_tables(file, config, []), _interval_tables(file)
        parts = {f"{table}/{name}" for table in tables for name in LONG_COLUMNS}
        for table in tables:
            _ends(file[table], "spike_times")
        for table in [*tables, ELECTRODES]:
            short = [name for name in hdf5.columns(file.get(table)) if file[table][name].size <= MAX_UNITS]
            parts |= {f"{table}/{name}" for name in short}
        parts |= {f"intervals/{table}/{name}" for table in intervals for name in ("start_time", "stop_time", "split")}
        names = [name for name in sorted(parts) if file.get(name) is not None]
    name = re.sub(r"\.nwb$", "", path.stem)
    return [hdf5.PartialSource(name, (path,), {"format": "nwb", "parts": names})]


def read(source: Source, config: SpikeDataConfig) -> Contents:
    def chunks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        with hdf5.open_file(path) as file:
            for table, first in zip(tables, firsts, strict=False):
                start, ends = 0, _ends(file[table], "spike_times")
                for times in hdf5.pieces(file[table]["spike_times"]):
                    counts = np.diff(np.clip(ends, start, start + len(times)), prepend=start)
                    yield times.reshape(-1), np.repeat(first + np.arange(len(ends)), counts)
                    start += len(times)

    path, notes = source.files[0], list[str]()
    with hdf5.open_file(path) as file:
        tables, electrodes = _units_tables(file, config, notes), _table(file.get(ELECTRODES))
        frames = [_table(file[table]) for table in tables]
        firsts = np.cumsum([0, *map(len, frames)]).tolist()
        contents = Contents(chunks, pd.concat(frames), observed_by_units=True, notes=notes, applied={"spikes": True})
        if getattr(file.get(SUBJECT), "size", 0) == 1:
            contents.subject = labels(hdf5.read_all(file, SUBJECT))[0]
        contents.series = partial(_series, path, contents.unused)
        others = {name for name, place in units_tables(file).items() if place not in tables}
        contents.unused |= dict.fromkeys(others, "is another units table, which data.spikes can pick")
        contents.regions = [region for units in frames for region in _regions(units, electrodes, config.region_column)]
        if len(tables) > 1:
            contents.units.index = [f"{Path(t).name}/{u}" for t, f in zip(tables, frames, strict=True) for u in f.index]
        for table, first in zip((file[table] for table in tables), firsts, strict=False):
            if getattr(table.get("obs_intervals"), "size", 0):
                stated = hdf5.read_all(table, "obs_intervals", rows=MAX_OBSERVED_ROWS)
                parts = np.split(stated, _ends(table, "obs_intervals")[:-1])
                contents.unit_observed |= {unit: part.reshape(-1, 2) for unit, part in enumerate(parts, first)}
        contents.tables = {name: partial(_intervals, path, name) for name in _interval_tables(file)}
    if "invalid_times" in contents.tables:
        contents.invalid = edges_of(contents.tables["invalid_times"]())
        notes.append("The file's invalid_times are left out.")
    return contents


def units_tables(file: Any) -> dict[str, str]:
    """Their places in the file, by the names that `data.spikes` takes."""
    places = [("units", file.get("units") or {}), *hdf5.groups(file.get("processing", {}), 2, (), "processing/")]
    found = [name for name, group in places if "spike_times" in list(group)]
    unique = len({Path(name).name for name in found}) == len(found)
    return {Path(name).name if unique else name: name for name in found}


def _units_tables(file: Any, config: SpikeDataConfig, notes: list[str]) -> list[str]:
    """The main one, or else one for each probe. Any others may be other sortings of the same neurons."""
    if not (found := list((names := units_tables(file)).values())):
        raise InputError("has no units table with spike_times. Give a spike-sorted NWB 2 file, or leave it out.")
    unique = len({Path(name).name for name in found}) == len(found)
    if not config.spikes_name and found[0] == "units":
        if len(found) > 1:
            notes.append(f"Its first units table is read. data.spikes can pick: {', '.join(list(names)[1:])}.")
        return found[:1]
    if not config.spikes_name and unique and len({PROBE.sub("", name) for name in found}) == 1:
        return found
    return [names[one_of(names, config.spikes_name, "units tables")]]


def _table(group: Any) -> pd.DataFrame:
    if group is None or "id" not in group:
        return pd.DataFrame()
    ids = labels(hdf5.read_all(group, "id"))
    return hdf5.table(group, len(ids), ("id", *LONG_COLUMNS)).set_axis(ids)


def _interval_tables(file: Any) -> list[str]:
    return [name for name, t in hdf5.groups(file.get("intervals", {}), 1) if getattr(t.get("start_time"), "size", 0)]


def _intervals(path: Path, name: str) -> pd.DataFrame:
    with hdf5.open_file(path) as file:
        group = file["intervals"][name]
        start, end = (hdf5.read_all(group, edge).reshape(-1) for edge in ("start_time", "stop_time"))
        table = hdf5.table(group, len(start), ("id", "start_time", "stop_time", "start", "end"))
    return pd.DataFrame({"start": start, "end": end}).join(table)


def _ends(units: Any, name: str) -> np.ndarray:
    """Where each unit ends in a column, which is ragged if it has an index."""
    length, count = hdf5.checked_dataset(units, name).shape[0], hdf5.checked_dataset(units, "id").shape[0]
    check_units(count)
    ragged = f"{name}_index" in units
    ends = hdf5.read_all(units, f"{name}_index").reshape(-1).astype(np.int64) if ragged else np.arange(1, count + 1)
    if len(ends) != count or ends[-1] != length or (np.diff(ends, prepend=0) < 0).any():
        raise InputError(f"{units.name}/{name} doesn't match the table's {count} rows. Write the file again.")
    return ends


def _commonest(names: object) -> str:
    return next((name for name, _ in Counter(labels(names)).most_common() if name.lower() not in NO_REGION), "")


def _regions(units: pd.DataFrame, electrodes: pd.DataFrame, wanted: str | None) -> list[str]:
    """From a column of the units, or else of their electrodes, or else from their electrode group."""
    region_column([*units, *electrodes], wanted)
    names = (wanted,) if wanted else REGION_COLUMNS
    candidates = [units[column]] if (column := first_of(units, names)) else []
    if column := first_of(electrodes, names):
        by_row, by_id = dict(enumerate(electrodes[column])), dict(electrodes[column].items())
        for link in (link for link in ELECTRODE_LINKS if link in units):
            candidates.append([[by_row.get(row) for row in np.ravel(rows)] for rows in units[link]])
        if "peak_channel_id" in units:  # The Allen Institute's files link by id, not by row.
            candidates.append([by_id.get(channel) for channel in labels(units["peak_channel_id"])])
    if not wanted and "electrode_group" in units:
        candidates.append(units["electrode_group"])
    each = ([_commonest(cell) for cell in candidate] for candidate in candidates)
    return next((regions for regions in each if any(regions)), [""] * len(units))


def _series(path: Path, unused: dict[str, str]) -> list[Series]:
    """Each is named by as much of the end of its path as tells it from the others."""
    found = {}
    with hdf5.open_file(path) as file:
        for name, group in hdf5.groups(file, MAX_DEPTH, NOT_SEARCHED):
            data: Any = group.get("data") if "external_file" not in group else None
            stamps = getattr(group.get("timestamps"), "shape", None)
            if not (stamps or "starting_time" in group):
                if "colnames" in group.attrs and "spike_times" not in group:
                    unused[name] = "is a table outside the file's `intervals`"
            elif not (getattr(data, "shape", None) and data.size and data.dtype.kind in "biuf"):
                unused[name] = "has no numbers in this file"
            elif math.prod(data.shape[1:]) > MAX_COLUMNS and data.shape[1:] != stamps:
                unused[name] = f"has over {MAX_COLUMNS:,} values a sample"
            else:
                found[name] = _one_series(path, name, group)
    endings = {name: [name.split("/", cut)[-1] for cut in range(name.count("/"), -1, -1)] for name in found}
    uses = Counter(ending for own in endings.values() for ending in own)
    short = {name: next((ending for ending in own if uses[ending] == 1), name) for name, own in endings.items()}
    return [replace(one, name=short[name]) for name, one in found.items()]


def _one_series(path: Path, name: str, group: Any) -> Series:
    attributes = group["data"].attrs
    scale = np.float64(attributes.get("conversion", 1))
    if getattr(group.get("timestamps"), "shape", None):
        times = Times(hdf5.lazy(path, f"{name}/timestamps", group["timestamps"]), "s")
    else:
        rate = float(group["starting_time"].attrs.get("rate", math.nan))
        times = Times(rate=rate, start=float(hdf5.read_all(group, "starting_time")[0]))
    return Series(
        name,
        hdf5.lazy(path, f"{name}/data", group["data"]),
        {"": times},
        "".join(labels(attributes.get("unit", ""))),
        scale=scale * hdf5.read_all(group, "channel_conversion") if "channel_conversion" in group else scale,
        shift=np.float64(attributes.get("offset", 0)),
    )
