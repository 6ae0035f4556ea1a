"""The trials and signals of an IBL ALF session."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet

from raytrain_neuro.data.files.archive import npy_array
from raytrain_neuro.data.files.tables import open_tables
from raytrain_neuro.data.spikes import limits
from raytrain_neuro.data.spikes.contents import Array, Lazy, Series, Times, frame, interval_frame
from raytrain_neuro.data.spikes.names import likelihood_of
from raytrain_neuro.data.spikes.readers.alf_folder import Files, datasets, trials_file
from raytrain_neuro.messages import InputError

EDGES = {"intervals_0": "start", "intervals_1": "end"}
# The IBL's own loaders take a tracked point for lost below this.
IBL_LIKELIHOOD = 0.9


def read_table(path: Path, wanted: tuple[str, ...]) -> pd.DataFrame:
    """Empty unless it has one of the `wanted` columns."""
    tables = open_tables(path, lambda cells: any(cell in wanted for cell in cells))
    return tables[0].read().reset_index(drop=True) if tables else pd.DataFrame()


def _task_trials(files: Files, unused: dict[str, str]) -> pd.DataFrame:
    path = trials_file(files)
    assert path
    if path.suffix == ".npy":
        limits.check_intervals(path.name, npy_array(path).size // 2)
        edges = npy_array(path).load()
        table = interval_frame((edges if edges.shape[-1:] == (2,) else edges.T).reshape(-1, 2))
    elif not {"start", "end"} <= set(table := read_table(path, tuple(EDGES)).rename(columns=EDGES)):
        raise InputError(f"{path}: has no {' and '.join(EDGES)}. Download it again, or move it away.")
    arrays = {name[7:]: npy_array(f) for name, f in files.items() if name.startswith("trials.") and f.suffix == ".npy"}
    fitting = [name for name, one in arrays.items() if one.shape[:1] == (len(table),) and not one.dtype.hasobject]
    unused |= {
        f"trials.{name}": "has no plain value for each trial" for name in arrays.keys() - {*fitting, "intervals"}
    }
    return table.join(frame({name: arrays[name].load() for name in fitting if name not in ("intervals", *table)}))


def trials(folders: list[Path], unused: dict[str, str]) -> pd.DataFrame:
    """With a `task` column if there are several."""
    tables = {folder.name: _task_trials(datasets(folder), unused) for folder in folders}
    parts = [table.assign(task=name) if len(tables) > 1 else table for name, table in tables.items()]
    return pd.concat(parts, ignore_index=True)


def series(folders: list[Path], unused: dict[str, str]) -> Iterator[Series]:
    """Every attribute of an object that has times. One that several tasks have is joined in order."""
    found: dict[str, list[tuple[Array, Array, Array | None]]] = {}
    for files in map(datasets, folders):
        for name, path in files.items():
            owner, attribute = name.split(".")
            times = files.get(f"{owner}.timestamps") or files.get(f"{owner}.times")
            if owner in ("spikes", "clusters", "channels", "trials"):
                continue
            columns = _columns(path, attribute) if times and times.suffix == ".npy" and path != times else {}
            for column, values in columns.items():
                assert times
                likelihood = columns.get(likelihood_of(column, list(columns)) or "")
                found.setdefault(f"{owner}.{column}", []).append((values, _times(times, values.shape[0]), likelihood))
            if not columns and (path != times or sum(one.startswith(f"{owner}.") for one in files) == 1):
                unused[name] = "isn't numbers that have times beside them"
    for name, parts in found.items():
        joined, stamps, likelihood = (_joined(each) for each in zip(*parts, strict=True))
        assert joined
        clocks, on_change = {"": Times(stamps, "s")}, name.startswith("wheel.")
        yield Series(name, joined, clocks, on_change=on_change, likelihood=likelihood, min_likelihood=IBL_LIKELIHOOD)


def _columns(path: Path, attribute: str) -> dict[str, Array]:
    def read(column: str, rows: slice) -> np.ndarray:
        return np.asarray(pd.read_parquet(path, columns=[column])[column])[rows]

    if path.suffix == ".pqt":
        metadata = pyarrow.parquet.read_metadata(path)
        columns = [one.name for one in metadata.schema if one.physical_type in ("FLOAT", "DOUBLE")]
        return {one: Lazy((metadata.num_rows,), np.dtype(np.float64), partial(read, one)) for one in columns}
    array = npy_array(path) if path.suffix == ".npy" and not attribute.startswith("time") else None
    return {attribute: array} if array and array.shape and array.dtype.kind in "biuf" else {}


def _times(path: Path, samples: int) -> Array:
    """ALF may give the times of only a few samples, as rows of (sample, seconds)."""
    if (given := npy_array(path)).shape[1:] != (2,):
        return given
    return Lazy(
        (samples,), np.dtype(np.float64), lambda rows: np.interp(np.arange(*rows.indices(samples)), *given[:].T)
    )


def _joined(parts: Sequence[Array | None]) -> Array | None:
    arrays = [part for part in parts if part is not None]
    if len(parts) == 1 or len(arrays) < len(parts):
        return parts[0] if arrays == list(parts) else None
    load = cache(lambda: np.concatenate([array[:] for array in arrays]))
    shape = (sum(array.shape[0] for array in arrays), *arrays[0].shape[1:])
    return Lazy(shape, arrays[0].dtype, lambda rows: load()[rows])
