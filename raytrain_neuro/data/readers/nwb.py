"""Neurodata Without Borders 2: the `units` table, its electrodes and the interval tables."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np

from raytrain_neuro.data.readers import hdf5
from raytrain_neuro.data.session import Split
from raytrain_neuro.data.source import Source
from raytrain_neuro.data.spikes import choices, intervals, limits
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.observation import timed_recording
from raytrain_neuro.data.spikes.recording import Recording
from raytrain_neuro.data.spikes.selection import NO_REGION
from raytrain_neuro.data.spikes.spelling import labels
from raytrain_neuro.data.spikes.times import SpikeTimes, scan
from raytrain_neuro.errors import InputError

ELECTRODES = "general/extracellular_ephys/electrodes"
ELECTRODE_LINKS = ("max_electrode", "electrodes", "electrode")
MAX_OBSERVED_ROWS = 30_000_000


def find(path: Path, config: SpikeDataConfig) -> list[Source]:
    with hdf5.open_file(path) as file:
        units, tables = _units_table(file), _interval_tables(file)
        _regions(units, len(_spike_ends(units)), config.region_column)
        choices.interval_table(tables, config.intervals, [])
        parts = [units[name] for name in ("spike_times", "obs_intervals") if name in units]
        for table in (units, file.get(ELECTRODES)):
            parts += [table[name] for name in hdf5.columns(table) if len(table[name]) <= limits.MAX_UNITS]
        for table in tables.values():
            parts += [table[name] for name in ("start_time", "stop_time", "split") if name in table]
        names = sorted({part.name.lstrip("/") for part in parts if part.file == file})
    return [hdf5.PartialSource(path.stem, (path,), {"format": "nwb", "parts": names})]


def read(source: Source, config: SpikeDataConfig) -> Recording:
    def chunks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        with hdf5.open_file(source.files[0]) as file:
            start = 0
            for times in hdf5.pieces(_units_table(file)["spike_times"]):
                counts = np.diff(np.clip(ends, start, start + len(times)), prepend=start)
                yield times.reshape(-1), np.repeat(np.arange(len(ends)), counts)
                start += len(times)

    notes: list[str] = []
    with hdf5.open_file(source.files[0]) as file:
        units, tables = _units_table(file), _interval_tables(file)
        ends = _spike_ends(units)
        spikes = scan(chunks, len(ends), config, notes)
        chosen = choices.interval_table(tables, config.intervals, notes)
        trials = spikes.in_seconds(_times(tables[chosen])) if chosen else None
        stated = _observed(units, spikes)
        everyone = intervals.merge(np.concatenate(list(stated.values()))) if len(stated) == len(ends) else None
        unit_ids = _per_unit(units, "id", len(ends))
        recording = timed_recording(spikes, unit_ids, config, notes, trials=trials, observed=everyone)
        if "invalid_times" in tables:
            invalid = spikes.in_seconds(_times(tables["invalid_times"]))
            recording.observed = intervals.subtract(recording.observed, invalid)
            notes.append("The file's invalid_times are left out.")
        for unit, spans in stated.items():
            if everyone is None or not np.array_equal(spans, everyone):
                recording.unit_observed[unit] = intervals.intersect(recording.observed, spans)
        if chosen and trials is not None and "split" in tables[chosen]:
            recording.splits = _splits(trials, labels(hdf5.load(tables[chosen], "split")))
        recording.regions = _regions(units, len(ends), config.region_column)
        if quality := choices.first_of(hdf5.columns(units), choices.QUALITY_COLUMNS):
            recording.quality = _per_unit(units, quality, len(ends))
    return recording


def _units_table(file: h5py.File) -> h5py.Group:
    modules = [module for module in file.get("processing", {}).values() if isinstance(module, h5py.Group)]
    nested = [table for module in modules for table in module.values()]
    for table in [file.get("units"), *nested]:
        if isinstance(table, h5py.Group) and "spike_times" in table:
            return table
    raise InputError("has no units table with spike_times. Give a spike-sorted NWB 2 file, or leave it out of --data.")


def _interval_tables(file: h5py.File) -> dict[str, h5py.Group]:
    tables = file.get("intervals", {}).items()
    return {name: table for name, table in tables if isinstance(table, h5py.Group) and len(table.get("start_time", ()))}


def _times(table: h5py.Group) -> np.ndarray:
    return np.column_stack([hdf5.load(table, "start_time"), hdf5.load(table, "stop_time")])


def _ends(table: h5py.Group, name: str, count: int) -> np.ndarray:
    """Where each of `count` rows ends in a column, which is ragged if it has an index."""
    length = len(hdf5.dataset(table, name))
    ragged = f"{name}_index" in table
    ends = hdf5.load(table, f"{name}_index").reshape(-1).astype(np.int64) if ragged else np.arange(1, count + 1)
    if len(ends) != count or ends[-1] != length or (np.diff(ends, prepend=0) < 0).any():
        raise InputError(f"{table.name}/{name} doesn't match the table's {count} rows. Write the file again.")
    return ends


def _spike_ends(units: h5py.Group) -> np.ndarray:
    count = len(hdf5.dataset(units, "id"))
    limits.check_units(count)
    return _ends(units, "spike_times", count)


def _commonest(names: list[str]) -> str:
    return next((name for name, _ in Counter(names).most_common() if name.lower() not in NO_REGION), "")


def _per_unit(table: h5py.Group, name: str, count: int, meanings: list[str] | None = None) -> list[str]:
    """One label a row. With `meanings`, the column holds indices into those."""
    ends, values = _ends(table, name, count).tolist(), hdf5.load(table, name).reshape(-1)
    if meanings is None:
        names = labels(values)
    else:
        names = [meanings[int(row)] if 0 <= row < len(meanings) else "" for row in values.tolist()]
    if f"{name}_index" not in table:
        return names
    return [_commonest(names[start:end]) for start, end in zip([0, *ends], ends, strict=False)]


def _regions(units: h5py.Group, count: int, wanted: str | None) -> list[str]:
    """From a column of the units, or else of their electrodes, or else from their electrode group."""
    electrodes = units.file.get(ELECTRODES)
    own, theirs = hdf5.columns(units), hdf5.columns(electrodes)
    choices.region_column([*own, *theirs], wanted)
    names = (wanted,) if wanted else choices.REGION_COLUMNS

    def candidates() -> Iterator[list[str]]:
        if column := choices.first_of(own, names):
            yield _per_unit(units, column, count)
        if (column := choices.first_of(theirs, names)) and len(electrodes[column]):
            places = _per_unit(electrodes, column, len(electrodes["id"]))
            yield from (_per_unit(units, link, count, places) for link in ELECTRODE_LINKS if link in own)
            if "peak_channel_id" in own:  # The Allen Institute's files link by id, not by row.
                by_id = dict(zip(labels(hdf5.load(electrodes, "id")), places, strict=True))
                yield [by_id.get(channel, "") for channel in _per_unit(units, "peak_channel_id", count)]
        if not wanted and "electrode_group" in own:
            yield _per_unit(units, "electrode_group", count)

    return next((regions for regions in candidates() if _commonest(regions)), [])


def _observed(units: h5py.Group, spikes: SpikeTimes) -> dict[int, np.ndarray]:
    """Each unit's obs_intervals. A unit that has spikes and no intervals has simply not been given any."""
    if not len(units.get("obs_intervals", ())):
        return {}
    ends = _ends(units, "obs_intervals", len(spikes.unit_spikes))
    spans = spikes.in_seconds(hdf5.load(units, "obs_intervals", rows=MAX_OBSERVED_ROWS))
    merged = [intervals.merge(part.reshape(-1, 2)) for part in np.split(spans, ends[:-1])]
    return {unit: part for unit, part in enumerate(merged) if len(part) or not spikes.unit_spikes[unit]}


def _splits(trials: np.ndarray, names: list[str]) -> dict[Split, np.ndarray]:
    """The Neural Latents Benchmark names each trial's split in a column."""
    splits = np.array([choices.SPLIT_NAMES.get(name.lower(), "") for name in names])
    return {split: trials[splits == split] for split in set(choices.SPLIT_NAMES.values())}
