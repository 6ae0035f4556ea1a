"""The trials and signals of an IBL ALF session."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet

from raytrain_neuro.data.readers.alf_folder import Files, datasets, trials_file
from raytrain_neuro.data.readers.archive import npy_array
from raytrain_neuro.data.readers.tables import open_tables
from raytrain_neuro.data.spikes.contents import frame, interval_frame
from raytrain_neuro.data.spikes.signals import Signal
from raytrain_neuro.errors import InputError

EDGES = {"intervals_0": "start", "intervals_1": "end"}


def read_table(path: Path, wanted: tuple[str, ...]) -> pd.DataFrame:
    """Empty unless it has one of the `wanted` columns."""
    tables = open_tables(path, lambda cells: any(cell in wanted for cell in cells))
    return tables[0].read().reset_index(drop=True) if tables else pd.DataFrame()


def _task_trials(files: Files) -> pd.DataFrame:
    path = trials_file(files)
    assert path
    if path.suffix == ".npy":
        table = interval_frame(npy_array(path).load().reshape(-1, 2))
    elif not {"start", "end"} <= set(table := read_table(path, tuple(EDGES)).rename(columns=EDGES)):
        raise InputError(f"{path}: has no {' and '.join(EDGES)}. Download it again, or move it away.")
    arrays = {name[7:]: npy_array(f) for name, f in files.items() if name.startswith("trials.") and f.suffix == ".npy"}
    fitting = [name for name, one in arrays.items() if one.shape[:1] == (len(table),) and not one.dtype.hasobject]
    return table.join(frame({name: arrays[name].load() for name in fitting if name not in ("intervals", *table)}))


def trials(folders: list[Path]) -> pd.DataFrame:
    """With a `task` column if there are several."""
    tables = {folder.name: _task_trials(datasets(folder)) for folder in folders}
    parts = [table.assign(task=name) if len(tables) > 1 else table for name, table in tables.items()]
    return pd.concat(parts, ignore_index=True)


def signals(folders: list[Path]) -> Iterator[Signal]:
    """Every attribute of an object that has times. One that several tasks have is joined in order."""
    found: dict[str, list[tuple[Path, Path, str | None, tuple[int, ...]]]] = {}
    for files in map(datasets, folders):
        for name, path in files.items():
            owner, attribute = name.split(".")
            times = files.get(f"{owner}.timestamps") or files.get(f"{owner}.times")
            if not times or times.suffix != ".npy" or owner == "spikes" or attribute.startswith("time"):
                continue
            if path.suffix == ".pqt":
                metadata = pyarrow.parquet.read_metadata(path)
                for column in (one.name for one in metadata.schema if one.physical_type in ("FLOAT", "DOUBLE")):
                    found.setdefault(f"{owner}.{column}", []).append((times, path, column, (metadata.num_rows,)))
            elif path.suffix == ".npy" and (array := npy_array(path)).shape and array.dtype.kind in "biuf":
                found.setdefault(name, []).append((times, path, None, array.shape))
    for name, parts in found.items():
        shape = (sum(part[3][0] for part in parts), *parts[0][3][1:])
        yield Signal(name, shape, partial(_load, parts), on_change=name.startswith("wheel."))


def _load(parts: list[tuple[Path, Path, str | None, tuple[int, ...]]]) -> tuple[np.ndarray, np.ndarray]:
    times, values = [], []
    for stamps, path, column, shape in parts:
        values.append(pd.read_parquet(path, columns=[column])[column] if column else npy_array(path).load())
        given = npy_array(stamps).load()
        # ALF may give the times of only a few samples, as rows of (sample, seconds).
        times.append(np.interp(np.arange(shape[0]), *given.T) if given.shape[1:] == (2,) else given.reshape(-1))
    return np.concatenate(times), np.concatenate(values)
