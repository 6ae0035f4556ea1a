"""The HDF5 files of brainsets and torch_brain, including the IBL's BrainWideBench."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from raytrain_neuro.data.files.text import labels
from raytrain_neuro.data.source import Source
from raytrain_neuro.data.spikes import intervals
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.contents import Contents, Series, Times, check_units
from raytrain_neuro.data.spikes.names import SPLIT_NAMES
from raytrain_neuro.data.spikes.readers import SpikeSource, hdf5
from raytrain_neuro.messages import InputError

# BrainWideBench has a set of splits for each of its suites. The second suite is the one that predicts spikes.
SPLIT_PREFIXES = ("ts2_", "pretrain_", "")
BOOKKEEPING = re.compile(r"timestamps|timestamp_indices_1s|\w*(train|valid|val|test)_mask")
MAX_DEPTH = 3


def find(path: Path, config: SpikeDataConfig) -> list[SpikeSource]:
    with hdf5.open_file(path) as file:
        check_units(len(hdf5.checked_dataset(file, "units/id")))
        if len(hdf5.checked_dataset(file, "spikes/timestamps")) != len(hdf5.checked_dataset(file, "spikes/unit_index")):
            raise InputError("spikes/timestamps and spikes/unit_index differ in length. Write the file again.")
        parts = ["spikes/timestamps", "spikes/unit_index", *(f"units/{name}" for name in hdf5.columns(file["units"]))]
        parts += [f"{table}/{edge}" for table in _interval_tables(file) for edge in ("start", "end")]
        stated = file["session"].attrs.get("id") if "session" in file else file.attrs.get("session")
    return [hdf5.PartialSource("".join(labels(stated)) or path.stem, (path,), {"format": "brainsets", "parts": parts})]


def read(source: Source, config: SpikeDataConfig) -> Contents:
    def chunks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        with hdf5.open_file(path) as file:
            yield from zip(hdf5.pieces(file["spikes/timestamps"]), hdf5.pieces(file["spikes/unit_index"]), strict=True)

    with hdf5.open_file(path := source.files[0]) as file:
        tables, sets = _interval_tables(file), dict[str, dict[str, np.ndarray]]()
        for table in tables:
            if (match := re.fullmatch(r"(\w+_|)([a-z]+)_domain", table)) and match[2] in SPLIT_NAMES:
                sets.setdefault(match[1], {})[SPLIT_NAMES[match[2]]] = _spans(file[table])
        subject = file["subject"].attrs.get("id") if "subject" in file else file.attrs.get("subject")
        return Contents(
            chunks,
            hdf5.table(file["units"], len(file["units/id"])).set_index("id"),
            tables={name: partial(_intervals, path, name) for name in tables},
            subject="".join(labels(subject)),
            series=partial(_series, path, unused := dict[str, str]()),
            unused=unused,
            observed=_spans(file["spikes/domain"]) if "spikes/domain" in tables else None,
            within=_spans(file["domain"]) if "domain" in tables else None,
            splits=next((sets[one] for one in (*SPLIT_PREFIXES, *sorted(sets)) if "train" in sets.get(one, ())), {}),
        )


def _interval_tables(file: Any) -> list[str]:
    tables = [(name, group) for name, group in hdf5.groups(file, MAX_DEPTH) if "start" in group and "end" in group]
    return [name for name, group in tables if {"start", "end"} <= set(hdf5.columns(group)) and len(group["start"])]


def _spans(group: Any) -> np.ndarray:
    return np.column_stack([hdf5.read_all(group, "start"), hdf5.read_all(group, "end")])


def _intervals(path: Path, name: str) -> pd.DataFrame:
    with hdf5.open_file(path) as file:
        table = hdf5.table(file[name], len(file[name]["start"]), list(filter(BOOKKEEPING.fullmatch, file[name])))
    return table[["start", "end", *table.columns.drop(["start", "end"])]]


def _series(path: Path, unused: dict[str, str]) -> Iterator[Series]:
    with hdf5.open_file(path) as file:
        for name, group in hdf5.groups(file, MAX_DEPTH, ["spikes"]):
            if "start" in group or not ("timestamps" in group or "sampling_rate" in group.attrs):
                if "start" not in group and name != "units" and hdf5.columns(group):
                    unused[name] = "has no timestamps, sampling rate or intervals"
                continue
            measured = intervals.merge(_spans(group["domain"]) if "domain" in group else np.array([[-1e300, 1e300]]))
            if "timestamps" in group:
                times = Times(hdf5.lazy(path, f"{name}/timestamps", group["timestamps"]), "s")
            else:
                times = Times(rate=group.attrs["sampling_rate"], start=measured[0, 0] if "domain" in group else 0)
            if f"{name}_outlier_segments" in file:
                measured = intervals.subtract(measured, _spans(file[f"{name}_outlier_segments"]))
            for key, data in group.items():
                if getattr(data, "shape", None) and not BOOKKEEPING.fullmatch(key):
                    place = f"{name}/{key}"
                    if data.dtype.kind in "biuf":
                        yield Series(place, hdf5.lazy(path, place, data), {"": times}, measured=measured)
                    else:
                        unused[place] = "is text, and a signal is numbers"
