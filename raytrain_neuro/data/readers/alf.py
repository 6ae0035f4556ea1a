"""The International Brain Laboratory's ALF folders. All of a session's probes make one session."""

import importlib.util
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow.parquet

from raytrain_neuro.data.readers import alf_folder
from raytrain_neuro.data.readers.archive import npy_array
from raytrain_neuro.data.readers.phy import spike_pair
from raytrain_neuro.data.readers.text_table import open_table
from raytrain_neuro.data.source import Source
from raytrain_neuro.data.spikes import choices, intervals, limits
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.observation import timed_recording
from raytrain_neuro.data.spikes.recording import Recording
from raytrain_neuro.data.spikes.sources import FolderSource, folder_id
from raytrain_neuro.data.spikes.spelling import cell_label, labels
from raytrain_neuro.data.spikes.times import CHUNK_SPIKES, UnitNumbers, scan
from raytrain_neuro.errors import InputError

ATLAS_COLUMNS = ("brainLocationIds_ccf_2017", "brainLocationIds", "atlas_id")
REGION_COLUMNS = ("acronym", "acronyms", "brainLocationAcronyms_ccf_2017", *ATLAS_COLUMNS, *choices.REGION_COLUMNS)
MAPPINGS = ("allen", "beryl", "cosmos")
SMALL_BYTES = 1 << 27
# A probe whose spikes stop this long before the session's do was no longer recording.
PROBE_SILENCE = 10.0
Files = dict[str, Path]


def find(path: Path, config: SpikeDataConfig) -> list[Source]:
    files: Files = {}
    pickled = set()
    for probe, present in alf_folder.probes(path).items():
        if "spikes.clusters" not in present:
            raise InputError(f"{present['spikes.times']} has no spikes.clusters.npy beside it. Download that too.")
        spike_pair(present["spikes.times"], present["spikes.clusters"])
        used = ["spikes.times", "spikes.clusters", "clusters.channels", "clusters.depths", "clusters.metrics"]
        used.append(_region_dataset(present, config.region_column) or "")
        files |= {f"{probe}/{name}": present[name] for name in used if name in present}
        named = [path for name, path in present.items() if name.partition(".")[2] in REGION_COLUMNS]
        pickled |= {path.name for path in named if path.suffix == ".npy" and npy_array(path).dtype.hasobject}
    if trials := alf_folder.trials_file(path):
        files["trials"] = trials
    choices.interval_table({"trials"} & set(files), config.intervals, [])
    # Installing iblatlas changes the regions' names, so it has to change the cache's key.
    options = {"format": "alf", "names": list(files), "atlas": importlib.util.find_spec("iblatlas") is not None}
    return [FolderSource(folder_id(path), tuple(files.values()), options | {"pickled": sorted(pickled)}, folder=path)]


def read(source: Source, config: SpikeDataConfig) -> Recording:
    named = dict(zip(source.options["names"], source.files, strict=True))
    probes: dict[str, Files] = {}
    for name in named:
        if "/" in name:
            probes.setdefault(name.partition("/")[0], {})[name.partition("/")[2]] = named[name]
    numbers = {probe: _clusters(files) for probe, files in probes.items()}
    edges = np.cumsum([0, *(len(found.ids) for found in numbers.values())])

    def chunks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for (probe, files), first in zip(probes.items(), edges, strict=False):
            times, clusters = spike_pair(files["spikes.times"], files["spikes.clusters"])
            for piece, units in zip(times.pieces(CHUNK_SPIKES), clusters.pieces(CHUNK_SPIKES), strict=True):
                yield piece, numbers[probe].index(units) + first

    notes = [
        f"{name} isn't read, because it is pickled. Save it with .astype(str)." for name in source.options["pickled"]
    ]
    spikes = scan(chunks, int(edges[-1]), config, notes)
    chosen = choices.interval_table({"trials"} & set(named), config.intervals, notes)
    trials = spikes.in_seconds(_trials(named[chosen])) if chosen else None
    recording = timed_recording(spikes, [], config, notes, trials=trials)
    for (probe, files), first in zip(probes.items(), edges.tolist(), strict=False):
        ids = numbers[probe].ids.astype(np.int64)
        recording.unit_ids += [f"{probe}/{unit}" if probe else str(unit) for unit in ids]
        recording.regions += _regions(files, ids, config.region_column, source.options["atlas"], notes)
        recording.quality += _quality(files.get("clusters.metrics"), ids)
        if len(probes) > 1:
            span = _span(files["spikes.times"]) / spikes.ticks
            span = np.where(np.abs(span - [spikes.first, spikes.last]) > PROBE_SILENCE, span, [-np.inf, np.inf])
            if np.isfinite(span).any():
                observed = intervals.intersect(recording.observed, span[None])
                recording.unit_observed |= dict.fromkeys(range(first, first + len(ids)), observed)
    return recording


def _load(path: Path) -> np.ndarray:
    return npy_array(path).load(limit=SMALL_BYTES)


def _span(times: Path) -> np.ndarray:
    ends = [(np.fmin.reduce(piece), np.fmax.reduce(piece)) for piece in npy_array(times).pieces(CHUNK_SPIKES)]
    return np.array([np.nanmin(ends), np.nanmax(ends)] if ends else [0.0, 0.0])


def _clusters(files: Files) -> UnitNumbers:
    """A cluster's id is its row in the `clusters` files, which also list those with no spikes."""
    for name, path in files.items():
        if name.startswith("clusters.") and path.suffix == ".npy":
            limits.check_units(count := npy_array(path).size)
            return UnitNumbers(np.arange(count))
    return UnitNumbers.found_in(npy_array(files["spikes.clusters"]).pieces(CHUNK_SPIKES))


def _region_dataset(files: Files, wanted: str | None) -> str | None:
    owners = ("clusters", "channels") if "clusters.channels" in files else ("clusters",)
    offered = {
        name.partition(".")[2]: name
        for owner in reversed(owners)
        for name, path in files.items()
        if name.startswith(f"{owner}.") and path.suffix == ".npy" and not npy_array(path).dtype.hasobject
    }
    if wanted and wanted.lower() not in MAPPINGS:
        return offered.get(choices.region_column([*offered, *MAPPINGS], wanted) or "")
    return offered.get(choices.first_of(offered, (*(ATLAS_COLUMNS if wanted else ()), *REGION_COLUMNS)) or "")


def _regions(files: Files, ids: np.ndarray, wanted: str | None, atlas: bool, notes: list[str]) -> list[str]:
    name = _region_dataset(files, wanted)
    if name is None:
        return [""] * len(ids)
    values = _load(files[name]).reshape(-1)
    rows = _load(files["clusters.channels"]).reshape(-1).astype(np.int64)[ids] if name.startswith("channels") else ids
    if rows.min() < 0 or rows.max() >= len(values):
        raise InputError(f"{files[name]} has {len(values)} rows, too few for the clusters. Download the same revision.")
    if name.partition(".")[2] in ATLAS_COLUMNS:
        mapping = wanted if wanted and wanted.lower() in MAPPINGS else "allen"
        return _atlas_names(np.nan_to_num(values[rows]).astype(np.int64), mapping, atlas, notes)
    return labels(values[rows])


def _atlas_names(ids: np.ndarray, mapping: str, installed: bool, notes: list[str]) -> list[str]:
    """Acronyms for Allen atlas ids, whose sign only gives the hemisphere."""
    if not installed:
        if mapping.lower() != "allen":
            raise InputError(f"data.region_column={mapping} needs the atlas. Run `pip install iblatlas`.")
        if (note := "Regions are atlas ids. To name them, run `pip install iblatlas`.") not in notes:
            notes.append(note)
        return [{0: "void", 997: "root"}.get(number, str(number)) for number in np.abs(ids).tolist()]
    from iblatlas.regions import BrainRegions

    atlas = BrainRegions()
    known = np.isin(ids, atlas.id)
    acronyms = atlas.id2acronym(np.where(known, ids, 0), mapping=mapping.capitalize())
    return labels(np.where(known, acronyms, ids.astype(str)))


def _table(path: Path, wanted: tuple[str, ...]) -> dict[str, list[str]]:
    """Those of the `wanted` columns that a small table has, as text."""
    if path.suffix != ".pqt":
        table = open_table(path, lambda cells: any(cell in wanted for cell in cells))
        return dict(zip(table.names, table.read(), strict=True)) if table else {}
    with pyarrow.parquet.ParquetFile(path) as file:
        if file.metadata.num_rows > limits.MAX_INTERVALS:
            raise InputError(f"{path}: has more rows than the limit of {limits.MAX_INTERVALS:,}. Download it again.")
        columns = file.read([name for name in wanted if name in file.schema_arrow.names]).to_pydict()
    return {name: labels(np.array(values, object)) for name, values in columns.items()}


def _quality(metrics: Path | None, ids: np.ndarray) -> list[str]:
    """The IBL's `label` is the share of its three quality tests that a unit passed."""
    table = _table(metrics, ("cluster_id", "label", "ks2_label")) if metrics else {}
    found = table.get("ks2_label", [])
    if "label" in table:
        found = [score and ("good" if cell_label(score) in ("1", "good") else "mua") for score in table["label"]]
    by_id = dict(zip(map(cell_label, table.get("cluster_id", map(str, range(len(found))))), found, strict=False))
    return [by_id.get(str(unit), "") for unit in ids]


def _trials(path: Path) -> np.ndarray:
    if path.suffix == ".npy":
        return _load(path).reshape(-1, 2)
    table = _table(path, edges := ("intervals_0", "intervals_1"))
    if not set(edges) <= set(table):
        raise InputError(f"{path}: has no {' and '.join(edges)}. Set data.intervals=all to use the whole recording.")
    return np.array([[float(cell or "nan") for cell in table[edge]] for edge in edges]).T
