"""The HDF5 files of brainsets and torch_brain, including the IBL's BrainWideBench."""

import re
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
from raytrain_neuro.data.spikes.spelling import labels
from raytrain_neuro.data.spikes.times import scan
from raytrain_neuro.errors import InputError

TRIAL_TABLES = ("task_aligned_intervals/domain", "trials")
# BrainWideBench has a set of splits for each of its suites. The second suite is the one that predicts spikes.
SPLIT_PREFIXES = ("ts2_", "pretrain_", "")
MAX_DEPTH = 3


def find(path: Path, config: SpikeDataConfig) -> list[Source]:
    with hdf5.open_file(path) as file:
        limits.check_units(len(hdf5.dataset(file, "units/id")))
        if len(hdf5.dataset(file, "spikes/timestamps")) != len(hdf5.dataset(file, "spikes/unit_index")):
            raise InputError("spikes/timestamps and spikes/unit_index differ in length. Write the file again.")
        tables = _interval_tables(file)
        choices.interval_table(tables, config.intervals, [], TRIAL_TABLES)
        choices.region_column(hdf5.columns(file["units"]), config.region_column)
        parts = ["spikes/timestamps", "spikes/unit_index", *(f"units/{name}" for name in hdf5.columns(file["units"]))]
        parts += [f"{table}/{edge}" for table in tables for edge in ("start", "end")]
        stated = file["session"].attrs.get("id") if "session" in file else file.attrs.get("session")
    return [hdf5.PartialSource("".join(labels(stated)) or path.stem, (path,), {"format": "brainsets", "parts": parts})]


def read(source: Source, config: SpikeDataConfig) -> Recording:
    def chunks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        with hdf5.open_file(source.files[0]) as file:
            yield from zip(hdf5.pieces(file["spikes/timestamps"]), hdf5.pieces(file["spikes/unit_index"]), strict=True)

    def times(table: str) -> np.ndarray:
        return spikes.in_seconds(np.column_stack([hdf5.load(file, f"{table}/{edge}") for edge in ("start", "end")]))

    def column(name: str | None) -> list[str]:
        return labels(hdf5.load(file["units"], name, rows=limits.MAX_UNITS)) if name else []

    notes: list[str] = []
    with hdf5.open_file(source.files[0]) as file:
        unit_ids, tables = column("id"), _interval_tables(file)
        spikes = scan(chunks, len(unit_ids), config, notes)
        offered = tables if config.intervals else [name for name in tables if name in TRIAL_TABLES]
        chosen = choices.interval_table(offered, config.intervals, notes, TRIAL_TABLES)
        observed = intervals.merge(times("spikes/domain")) if "spikes/domain" in tables else None
        if observed is not None and np.array_equal(observed, [[spikes.first, spikes.last]]):
            observed = None  # The library's automatic domain, which says nothing of the recording's own ends.
        trials = times(chosen) if chosen else None
        recording = timed_recording(spikes, unit_ids, config, notes, trials=trials, observed=observed)
        if "domain" in tables:
            recording.observed = intervals.intersect(recording.observed, intervals.merge(times("domain")))
        recording.splits = {split: times(table) for split, table in _split_tables(tables).items()}
        names = hdf5.columns(file["units"])
        recording.regions = column(choices.region_column(names, config.region_column))
        recording.quality = column(choices.first_of(names, choices.QUALITY_COLUMNS))
    return recording


def _interval_tables(group: h5py.Group, prefix: str = "") -> list[str]:
    tables = []
    for name, item in group.items():
        if not isinstance(item, h5py.Group):
            continue
        if {"start", "end"} <= set(hdf5.columns(item)):
            tables += [prefix + name] if len(item["start"]) else []
        elif prefix.count("/") < MAX_DEPTH - 1:
            tables += _interval_tables(item, f"{prefix}{name}/")
    return tables


def _split_tables(tables: list[str]) -> dict[Split, str]:
    sets: dict[str, dict[Split, str]] = {}
    for table in tables:
        if (match := re.fullmatch(r"(\w+_|)([a-z]+)_domain", table)) and match[2] in choices.SPLIT_NAMES:
            sets.setdefault(match[1], {})[choices.SPLIT_NAMES[match[2]]] = table
    return next((sets[prefix] for prefix in (*SPLIT_PREFIXES, *sorted(sets)) if "train" in sets.get(prefix, ())), {})
