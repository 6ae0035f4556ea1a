"""Kilosort's output folder, curated in Phy or not."""

import math
import re
from collections.abc import Iterator, Sequence
from functools import reduce
from pathlib import Path

import numpy as np
import pandas as pd

from raytrain_neuro.data.files.archive import StoredArray, npy_array
from raytrain_neuro.data.files.tables import open_tables
from raytrain_neuro.data.files.text import cell_label, folded, labels, open_text, plain_name
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.contents import Contents
from raytrain_neuro.data.spikes.names import first_of
from raytrain_neuro.data.spikes.readers import SpikeSource, UnitNumbers, folder_id
from raytrain_neuro.data.spikes.spike_times import CHUNK_SPIKES
from raytrain_neuro.messages import InputError

CLUSTER_FILES = ("spike_clusters.npy", "spike_templates.npy")
# Curation comes before Kilosort's own guess, and cluster_info is only Phy's summary of the others.
LABEL_TABLES = ("cluster_group", "cluster_groups", "cluster_kslabel", "cluster_info")
ID_COLUMNS = ("cluster_id", "clusterid", "id", "cluster")
# A pattern, not Python's parser: the Windows paths in params.py are often not valid Python.
SAMPLE_RATE = r"""(?m)^[ \t]*sample_rate\s*=\s*['"]?(\d[\d_]*\.?\d*(?:[eE]\+?\d+)?)['"]?[ \t;]*(?:#.*)?$"""


def find(path: Path, config: SpikeDataConfig) -> list[SpikeSource]:
    present = {file.name.lower(): file for file in sorted(path.iterdir())}
    clusters = next((name for name in CLUSTER_FILES if name in present), None)
    if clusters is None or "spike_times.npy" not in present:
        raise InputError(f"needs spike_times.npy, and {' or '.join(CLUSTER_FILES)}. Copy the whole sorted folder.")
    stems = [*LABEL_TABLES, *(f"cluster_{name.lower()}" for name in (config.region_column, "region") if name)]
    names = ["spike_times.npy", clusters, "params.py", *(stem + kind for stem in stems for kind in (".tsv", ".csv"))]
    files = {name: present.pop(name) for name in names if name in present}
    # Curation tools add a table for each of their labels.
    more = [file for name, file in present.items() if re.fullmatch(r"cluster_.*\.[tc]sv", name)]
    _ticks(spike_pair(*list(files.values())[:2])[0], files.get("params.py"), config, [])
    options = {"format": "phy", "names": list(files)}
    return [SpikeSource(folder_id(path), tuple(files.values()), options, folder=path, extra_files=tuple(more))]


def read(source: SpikeSource, config: SpikeDataConfig) -> Contents:
    def chunks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return zip(times.pieces(CHUNK_SPIKES), map(numbers.index, clusters.pieces(CHUNK_SPIKES)), strict=True)

    files, notes = dict(zip(source.options["names"], source.files, strict=True)), list[str]()
    times, clusters = spike_pair(*source.files[:2])
    numbers = UnitNumbers.found_in(clusters.pieces(CHUNK_SPIKES))
    tables = [_cluster_table(path, notes) for name, path in files.items() if name.startswith("cluster_")]
    for path in source.extra_files:
        try:
            tables.append(_cluster_table(path, notes))
        except InputError as error:
            notes.append(f"Passed over {error}")
    ids = labels(numbers.ids)
    units = reduce(pd.DataFrame.combine_first, [table.reindex(ids) for table in tables], pd.DataFrame(index=ids))
    if "-1" in ids:  # Some sorters put there the spikes that fit no cluster.
        units["group"] = units.reindex(columns=["group"])["group"].astype(object).fillna({"-1": "noise"})
    ticks = _ticks(times, files.get("params.py"), config, notes)
    others = sorted(set(source.files[0].parent.glob("*.npy")) - set(source.files))
    unused = {path.name: "isn't spike times, clusters or their labels" for path in others}
    applied = {"time_unit": ticks != 1} if config.time_unit == "samples" else {}
    return Contents(chunks, units, ticks, ticks if ticks != 1 else None, unused=unused, notes=notes, applied=applied)


def spike_pair(times_path: Path, clusters_path: Path) -> tuple[StoredArray, StoredArray]:
    """A sorter's two arrays with a value for each spike, (spikes,) or (spikes, 1)."""
    times, clusters = npy_array(times_path), npy_array(clusters_path)
    for array in (times, clusters):
        if array.dtype.kind not in "iufO" or (array.size and array.size != max(array.shape, default=0)):
            raise InputError(f"{array}: is {array.dtype} of shape {array.shape}. It should have a number a spike.")
    if times.size != clusters.size:
        raise InputError(
            f"{times_path} has {times.size:,} spikes, but {clusters_path.name} has {clusters.size:,}. "
            "Copy both from the same sorting."
        )
    return times, clusters


def _ticks(times: StoredArray, params: Path | None, config: SpikeDataConfig, notes: list[str]) -> float:
    if times.dtype.kind == "f" and times.size:
        start = next(times.pieces(CHUNK_SPIKES))
        if (start % 1).any() and np.ptp(start) < len(start):  # As samples, there would be several spikes in each.
            notes.append("The times in spike_times.npy look like seconds and not samples, and are read as seconds.")
            return 1.0
    rate = math.nan
    if params:
        with open_text(params) as file:
            rate = float([rate, *re.findall(SAMPLE_RATE, file.read(1 << 20))][-1])
    if 0 < rate < math.inf:
        if config.sample_rate not in (None, rate):
            notes.append(f"The sample rate of {rate:g} Hz in params.py is used, not data.sample_rate.")
        return rate
    if config.sample_rate is None:
        cause = "its params.py gives no plain number as sample_rate" if params else "has no params.py"
        raise InputError(f"{cause}, so the sample rate is unknown. Set data.sample_rate, in Hz (often 30000).")
    return config.sample_rate


def _cluster_table(path: Path, notes: list[str]) -> pd.DataFrame:
    """By cluster id, with NaN for what isn't given."""

    def is_header(cells: Sequence[str]) -> bool:
        names = [plain_name(cell) for cell in cells if cell]
        return len(names) > 1 and any(name in ID_COLUMNS for name in names)

    if path.stat().st_size == 0:
        return pd.DataFrame()
    if not (tables := open_tables(path, is_header)):
        raise InputError(f"{path}: has no header with cluster_id and a label's name. Add one, or remove the file.")
    rows = tables[0].read()
    ids = pd.Series([cell_label(cell) for cell in labels(rows.pop(first_of(rows, ID_COLUMNS)))], rows.index)
    for line, cell in ids[~ids.astype(str).str.fullmatch(r"-?\d+")].items():
        if cell:
            raise InputError(f"{tables[0].place(line)}: {cell[:60]!r} isn't a cluster id. Correct it, or delete it.")
        notes.append(f"Line {line} of {path.name} is passed over, because it has no cluster id.")
    rows = rows.mask(rows.map(lambda cell: isinstance(cell, str) and folded(cell) in ("", "unsorted")))
    rows = rows.rename(columns={first_of(rows, ["group"]): "group"})
    repeated = rows.select_dtypes(object).set_axis(ids).loc[ids.duplicated(False).to_numpy()]
    for (unit, _), cells in repeated.stack().dropna().groupby(level=[0, 1]):
        if unit and len(different := {folded(cell): cell for cell in cells}) > 1:
            raise InputError(f"{path}: cluster {unit} is both {' and '.join(different.values())}. Delete one row.")
    return rows.groupby(ids).first()
