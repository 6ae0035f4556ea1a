"""MATLAB cells of structs, nested by day, epoch, tetrode and cell, as the Frank lab saves them. A day is a session."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from raytrain_neuro.data.spikes import intervals
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.contents import Columns, Contents, interval_frame
from raytrain_neuro.data.spikes.readers import SpikeSource

Structs = dict[tuple[int, ...], dict[str, Any]]
# A `timerange` counts tenths of a millisecond.
TIMERANGE_TICKS = 1e4
# Each is in the spikes' file, or in one that has this word for "spikes" in its name.
BESIDE = ("pos", "task")


@functools.lru_cache(4)
def _structs(path: Path, name: str, modified: int) -> Structs:
    """By their places in the cells, counted from 1. pymatreader would drop the levels that have one cell."""
    import hdf5storage

    def walk(value: np.ndarray, place: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], dict[str, Any]]]:
        if value.dtype.names and value.size == 1:
            yield place, {field: np.asarray(value.flat[0][field]) for field in value.dtype.names}
        for number, inner in enumerate(value.flat if value.dtype == object and value.ndim else (), 1):
            yield from walk(np.asarray(inner), (*place, number))

    return dict(
        walk(np.asarray(hdf5storage.loadmat(str(path), appendmat=False, variable_names=[name]).get(name, 0)), ())
    )


def _of_day(files: tuple[Path, ...], name: str, day: int | None = None) -> Structs:
    found = (one for path in files for one in _structs(path, name, path.stat().st_mtime_ns).items())
    return {place: struct for place, struct in found if place and day in (None, place[0])}


def find(path: Path, name: str, others: list[str]) -> list[SpikeSource]:
    """Nothing, unless the variable `name` is nested in this way."""
    cells = _of_day((path,), name).items()
    days = sorted({place[0] for place, cell in cells if len(place) == 4 and np.size(cell.get("data", ()))})
    named = [path.with_name(re.sub("spikes", word, path.name)) for word in BESIDE]
    beside = tuple(one for one in named if one != path and one.is_file())
    return [
        SpikeSource(
            f"{path.stem}_day{day}" if len(days) > 1 else path.stem,
            (path,),
            {"format": "frank_lab", "variable": name, "day": day, "others": others},
            extra_files=beside,
        )
        for day in days
    ]


def read(source: SpikeSource, config: SpikeDataConfig) -> Contents:
    """A cell is one unit all day, and is unobserved in an epoch that has no struct for it."""
    name, day, files = source.options["variable"], source.options["day"], (*source.files, *source.extra_files)
    cells = {place[1:]: one for place, one in _of_day(source.files, name, day).items() if len(place) == 4}
    trains = {place: _times(cell) for place, cell in cells.items() if "data" in cell}
    units = {unit: number for number, unit in enumerate(sorted({place[1:] for place in trains}))}
    epochs = {}
    for epoch in sorted({place[0] for place, train in trains.items() if len(train)}):
        times = np.concatenate([train for place, train in trains.items() if place[0] == epoch])
        stated = (cell.get("timerange", times[:0]).ravel() for place, cell in cells.items() if place[0] == epoch)
        ranges = [one / TIMERANGE_TICKS for one in stated if one.size == 2]
        own = [times.min(), times.max()]
        epochs[epoch] = next((one for one in ranges if one[0] - 1 <= own[0] and own[1] <= one[1] + 1), own)
    contents = Contents(
        lambda: ((train, np.full(len(train), units[place[1:]])) for place, train in trains.items()),
        pd.DataFrame(list(units), [f"{tetrode}/{cell}" for tetrode, cell in units], ["tetrode", "cell"]),
        name=name,
        observed_by_units=True,
        one_clock=len(intervals.merge(np.array(list(epochs.values())).reshape(-1, 2))) == len(epochs),
        applied={"spikes": True},
    )
    for unit, number in units.items():
        own = [span for epoch, span in epochs.items() if (epoch, *unit) in trains]
        contents.unit_observed[number] = np.array(own).reshape(-1, 2)
    tasks = _of_day(files, "task", day)
    tags = [[str(epoch), *map(str, tasks.get((day, epoch), {}).get("type", np.zeros(0)).flat)] for epoch in epochs]
    contents.tables["epochs"] = lambda: interval_frame(np.array(list(epochs.values()))).assign(tags=tags)
    if parts := [_table(one) for one in _of_day(files, "pos", day).values() if np.size(one.get("data", ())) > 1]:
        rows = pd.concat(parts, ignore_index=True)
        contents.columns["pos"] = Columns(list(rows), rows.copy)
    fields = {field for cell in cells.values() for field in cell} - {"data", "fields", "timerange"}
    contents.unused = dict.fromkeys(sorted(f"{name}/{field}" for field in fields), "is a field of each epoch's cell")
    others = [one for one in source.options["others"] if one not in (name, *BESIDE)]
    contents.unused |= dict.fromkeys(
        others, f"lies beside nested cells, with which only {' and '.join(BESIDE)} are read"
    )
    return contents


def _times(cell: dict[str, Any]) -> np.ndarray:
    """The column that `fields` calls time, or else the first, or a vector that has only times."""
    data, named = np.atleast_2d(cell["data"]).astype(np.float64), _fields(cell)
    if not data.size or (len(data) == 1 and data.size != len(named)):
        return data.ravel()
    return data[:, named.index("time") if "time" in named[: data.shape[1]] else 0]


def _fields(struct: dict[str, Any]) -> list[str]:
    return " ".join(map(str, np.ravel(struct.get("fields", ())))).split()


def _table(struct: dict[str, Any]) -> pd.DataFrame:
    """Columns that `fields` doesn't name are numbered from 0."""
    names, width = _fields(struct), struct["data"].shape[1]
    return pd.DataFrame(struct["data"], columns=[*names, *map(str, range(len(names), width))][:width])
