"""Kilosort's output folder, curated in Phy or not."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from raytrain_neuro.data.readers.archive import StoredArray, npy_array
from raytrain_neuro.data.readers.text_table import open_table, open_text, plain_name
from raytrain_neuro.data.source import Source
from raytrain_neuro.data.spikes import choices
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.observation import timed_recording
from raytrain_neuro.data.spikes.recording import Recording
from raytrain_neuro.data.spikes.sources import FolderSource, folder_id
from raytrain_neuro.data.spikes.spelling import cell_label, folded, labels
from raytrain_neuro.data.spikes.times import CHUNK_SPIKES, UnitNumbers, scan
from raytrain_neuro.errors import InputError

CLUSTER_FILES = ("spike_clusters.npy", "spike_templates.npy")
# Curation comes before Kilosort's own guess, and cluster_info is only Phy's summary of the others.
LABEL_TABLES = ("cluster_group", "cluster_groups", "cluster_kslabel", "cluster_info")
ID_COLUMNS = ("cluster_id", "clusterid", "id", "cluster")


def find(path: Path, config: SpikeDataConfig) -> list[Source]:
    present = {file.name.lower(): file for file in sorted(path.iterdir())}
    clusters = next((name for name in CLUSTER_FILES if name in present), None)
    if clusters is None or "spike_times.npy" not in present:
        raise InputError(f"needs spike_times.npy, and {' or '.join(CLUSTER_FILES)}. Copy the whole sorted folder.")
    stems = [*LABEL_TABLES, *(f"cluster_{name.lower()}" for name in (config.region_column, "region") if name)]
    names = ["spike_times.npy", clusters, "params.py", *(stem + kind for stem in stems for kind in (".tsv", ".csv"))]
    files = {name: present[name] for name in names if name in present}
    source = FolderSource(folder_id(path), tuple(files.values()), {"format": "phy", "names": list(files)}, folder=path)
    spike_pair(*source.files[:2])
    _sample_rate(files.get("params.py"), config, [])
    _cluster_labels(source.files[2:], config)
    return [source]


def read(source: Source, config: SpikeDataConfig) -> Recording:
    def chunks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return zip(times.pieces(CHUNK_SPIKES), map(numbers.index, clusters.pieces(CHUNK_SPIKES)), strict=True)

    notes: list[str] = []
    times, clusters = spike_pair(*source.files[:2])
    rate = _sample_rate(dict(zip(source.options["names"], source.files, strict=True)).get("params.py"), config, notes)
    numbers = UnitNumbers.found_in(clusters.pieces(CHUNK_SPIKES))
    spikes = scan(chunks, len(numbers.ids), config, notes, ticks=rate)
    recording = timed_recording(spikes, labels(numbers.ids), config, notes)
    quality, regions = _cluster_labels(source.files[2:], config)
    # Some sorters put the spikes that fit no cluster in cluster -1.
    recording.quality = [quality.get(unit, "noise" if unit == "-1" else "") for unit in recording.unit_ids]
    recording.regions = [regions.get(unit, "") for unit in recording.unit_ids]
    return recording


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


def _sample_rate(params: Path | None, config: SpikeDataConfig, notes: list[str]) -> float:
    rate = math.nan
    if params:
        with open_text(params) as file:
            # A pattern, not Python's parser: the Windows paths in these files are often not valid Python.
            pattern = r"""(?m)^[ \t]*sample_rate\s*=\s*['"]?(\d[\d_]*\.?\d*(?:[eE]\+?\d+)?)['"]?[ \t;]*(?:#.*)?$"""
            for number in re.findall(pattern, file.read(1 << 20)):
                rate = float(number.replace("_", ""))
    if 0 < rate < math.inf:
        if config.sample_rate not in (None, rate):
            notes.append(f"The sample rate of {rate:g} Hz in params.py is used, not data.sample_rate.")
        return rate
    if config.sample_rate is None:
        cause = "its params.py gives no plain number as sample_rate" if params else "has no params.py"
        raise InputError(f"{cause}, so the sample rate is unknown. Set data.sample_rate, in Hz (often 30000).")
    return config.sample_rate


def _cluster_labels(files: Sequence[Path], config: SpikeDataConfig) -> tuple[dict[str, str], dict[str, str]]:
    """The quality and the region of each cluster, from the first table that gives it one."""
    quality: dict[str, str] = {}
    regions: dict[str, str] = {}
    offered = []
    for path in files:
        if path.suffix.lower() == ".py":
            continue
        columns = _cluster_table(path)
        ids = [cell_label(cell) for cell in columns.get(choices.first_of(columns, ID_COLUMNS) or "", [])]
        offered += list(columns)
        wanted = (config.region_column,) if config.region_column else choices.REGION_COLUMNS
        for found, names in ((quality, ["group"]), (quality, choices.QUALITY_COLUMNS), (regions, wanted)):
            if column := choices.first_of(columns, names):
                own: dict[str, str] = {}
                for unit, label in zip(ids, columns[column], strict=True):
                    if label and folded(own.setdefault(unit, label)) != folded(label):
                        raise InputError(f"{path}: cluster {unit} is both {own[unit]} and {label}. Delete one row.")
                    if label and folded(label) != "unsorted":
                        found.setdefault(unit, label)
    choices.region_column(offered, config.region_column)
    return quality, regions


def _cluster_table(path: Path) -> dict[str, list[str]]:
    def is_header(cells: Sequence[str]) -> bool:
        names = [plain_name(cell) for cell in cells if cell]
        return len(names) > 1 and any(name in ID_COLUMNS for name in names)

    table = open_table(path, is_header)
    if table is None:
        if path.stat().st_size == 0:
            return {}
        raise InputError(f"{path}: has no header with cluster_id and a label's name. Add one, or remove the file.")
    columns = dict(zip(table.names, table.read(), strict=True))
    for cell in columns[choices.first_of(columns, ID_COLUMNS) or ""]:
        if not re.fullmatch(r"-?\d+", cell_label(cell)):
            raise InputError(f"{table.place(cell)}: {cell[:60]!r} isn't a cluster id. Correct it, or delete the row.")
    return columns
