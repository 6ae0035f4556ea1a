"""The International Brain Laboratory's ALF folders. All of a session's probes make one session."""

import importlib.util
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from raytrain_neuro.data.files.archive import npy_array
from raytrain_neuro.data.files.spelling import labels
from raytrain_neuro.data.source import Source
from raytrain_neuro.data.spikes import choices, limits
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.contents import Contents
from raytrain_neuro.data.spikes.readers import alf_behaviour, alf_folder
from raytrain_neuro.data.spikes.readers.alf_folder import Files
from raytrain_neuro.data.spikes.readers.phy import spike_pair
from raytrain_neuro.data.spikes.sources import SpikeSource, folder_id
from raytrain_neuro.data.spikes.times import CHUNK_SPIKES, UnitNumbers, ticks_a_second
from raytrain_neuro.messages import InputError

ATLAS_COLUMNS = ("brainLocationIds_ccf_2017", "brainLocationIds", "atlas_id")
REGION_COLUMNS = ("acronym", "acronyms", "brainLocationAcronyms_ccf_2017", *ATLAS_COLUMNS, *choices.REGION_COLUMNS)
METRICS = ("cluster_id", "label", "ks2_label")
MAPPINGS = ("allen", "beryl", "cosmos")
# The IBL keeps a session in SUBJECT/DATE/NUMBER.
SESSION_PATH = re.compile(r"([^/]+)/\d{4}-\d\d-\d\d/\d{1,3}(/|$)")
SMALL_BYTES = 1 << 27
# A probe whose spikes stop this long before the session's do was no longer recording.
PROBE_SILENCE = 10.0


def find(path: Path, config: SpikeDataConfig) -> list[Source]:
    files: Files = {}
    pickled, extra = set(), list[Path]()
    for probe, present in _probes(path, config, []).items():
        if "spikes.clusters" not in present:
            raise InputError(f"{present['spikes.times']} has no spikes.clusters.npy beside it. Download that too.")
        spike_pair(present["spikes.times"], present["spikes.clusters"])
        used = ["spikes.times", "spikes.clusters", "clusters.channels", "clusters.depths", "clusters.metrics"]
        used.append(region := _region_dataset(present, config.region_column) or "")
        used += ["channels.rawInd"] if region.startswith("electrodeSites") else []
        files |= {f"{probe}/{name}": present[name] for name in used if name in present}
        pickled |= set(_pickled_regions(present))
    for folder in _trial_folders(path):
        trials = alf_folder.trials_file(present := alf_folder.datasets(folder))
        files.setdefault("trials", trials or folder)
        extra += [file for name, file in present.items() if name.startswith("trials.")]
    # Installing iblatlas changes the regions' names, so it has to change the cache's key.
    options = {"format": "alf", "names": list(files), "atlas": importlib.util.find_spec("iblatlas") is not None}
    options["pickled"] = sorted(pickled)
    return [SpikeSource(folder_id(path), tuple(files.values()), options, folder=path, extra_files=tuple(extra))]


def read(source: SpikeSource, config: SpikeDataConfig) -> Contents:
    def chunks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for (probe, files), first in zip(probes.items(), edges, strict=False):
            times, clusters = spike_pair(files["spikes.times"], files["spikes.clusters"])
            for piece, units in zip(times.pieces(CHUNK_SPIKES), clusters.pieces(CHUNK_SPIKES), strict=True):
                yield piece, numbers[probe].index(units) + first

    notes = [
        f"{name} isn't read, because it is pickled. Save it with .astype(str)." for name in source.options["pickled"]
    ]
    probes = _probes(folder := source.folder or Path(), config, notes)
    numbers = {probe: _clusters(files) for probe, files in probes.items()}
    edges, units = np.cumsum([0, *(len(found.ids) for found in numbers.values())]).tolist(), []
    for probe, files in probes.items():
        ids = numbers[probe].ids.astype(np.int64)
        regions = _regions(files, ids, config.region_column, source.options["atlas"], notes)
        table = _metrics(files.get("clusters.metrics"), ids).assign(region=regions)
        units.append(table.set_axis([f"{probe}/{unit}" if probe else str(unit) for unit in ids]))
    contents = Contents(chunks, table := pd.concat(units), regions=list(table.region), notes=notes)
    contents.subject = found[1] if (found := SESSION_PATH.search(folder.as_posix())) else ""
    if any(any(alf_folder.sortings(place)) for place in alf_folder.probes(folder).values()):
        contents.used.add("spikes")
    contents.series = partial(alf_behaviour.series, alf_folder.behaviour_folders(folder), contents.unused)
    for files in probes.values():
        for name, path in files.items():
            if name.startswith(("spikes.", "clusters.", "channels.")) and path not in source.files:
                contents.unused[name] = "isn't spike times, clusters, or their regions or quality"

    if tasks := _trial_folders(folder):
        contents.tables["trials"] = partial(alf_behaviour.trials, tasks, contents.unused)
    if len(probes) > 1:
        contents.one_clock, spans = True, np.array([_span(files["spikes.times"]) for files in probes.values()])
        apart = np.abs(spans - [spans.min(), spans.max()]) > PROBE_SILENCE * ticks_a_second(config.time_unit, config)
        for number in np.flatnonzero(apart.any(axis=1)):
            span = np.where(apart[number], spans[number], [-np.inf, np.inf])[None]
            contents.unit_observed |= dict.fromkeys(range(*edges[number : number + 2]), span)
    return contents


def _probes(folder: Path, config: SpikeDataConfig, notes: list[str]) -> dict[str, Files]:
    """Each probe's datasets, all from one sorting."""
    found = {}
    for probe, place in alf_folder.probes(folder).items():
        sortings = alf_folder.sortings(place)
        usual = next((name for name in sortings if name in alf_folder.SORTERS), None)
        files = sortings[sorter := choices.one_of(sortings, config.spikes_name or usual, "sortings")]
        if len(sortings) > 1:
            notes.append(
                f"{place.name} is read from {sorter}. data.spikes can pick {' or '.join(map(repr, sortings))}."
            )
        if foreign := [name for name in files if _of_another_sorting(name, files, len(sortings) > 1)]:
            notes.append(f"{', '.join(foreign)} of {place.name} are passed over: they are of another sorting.")
        found[probe] = {name: path for name, path in files.items() if name not in foreign}
    return found


def _of_another_sorting(name: str, files: Files, among_others: bool) -> bool:
    """A cluster's number means something only beside its own spikes. An older revision counts if it has as many."""
    path, spikes = files[name], files.get("spikes.clusters", files["spikes.times"])
    home, own = (file.parents[file.parent.name.startswith("#")] for file in (path, files["spikes.times"]))
    if home != own:
        return among_others and name.startswith(("clusters.", "spikes.", "channels."))
    if not name.startswith("clusters.") or path.parent >= spikes.parent:
        return False
    rows = npy_array(path).shape[0] if path.suffix == ".npy" else len(alf_behaviour.read_table(path, METRICS))
    return rows != max(piece.max() for piece in npy_array(spikes).pieces(CHUNK_SPIKES)) + 1


def _trial_folders(folder: Path) -> list[Path]:
    found = [one for one in alf_folder.behaviour_folders(folder) if alf_folder.trials_file(alf_folder.datasets(one))]
    plain = [one for one in found if not one.name.startswith("task_")][:1]
    return plain or found


def _pickled_regions(files: Files) -> list[str]:
    named = [path for name, path in files.items() if name.partition(".")[2] in REGION_COLUMNS]
    return [path.name for path in named if path.suffix == ".npy" and npy_array(path).dtype.hasobject]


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
    owners = ["clusters", "channels", "electrodeSites"] if "clusters.channels" in files else ["clusters"]
    owners = owners if "channels.rawInd" in files else owners[:2]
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
    rows, steps = ids, ["clusters.channels", "channels.rawInd"]
    try:
        for step in steps[: ["clusters", "channels", "electrodeSites"].index(name.partition(".")[0])]:
            rows = _load(files[step]).reshape(-1).astype(np.int64)[rows]
        values = values[np.where(rows < 0, len(values), rows)]
    except IndexError:
        raise InputError(f"{files[name]} has too few rows for the clusters. Download the same revision.") from None
    if name.partition(".")[2] in ATLAS_COLUMNS:
        mapping = wanted if wanted and wanted.lower() in MAPPINGS else "allen"
        return _atlas_names(np.nan_to_num(values).astype(np.int64), mapping, atlas, notes)
    return labels(values)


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


def _metrics(path: Path | None, ids: np.ndarray) -> pd.DataFrame:
    """The IBL's `label` is the share of its three quality tests that a unit passed."""
    table = alf_behaviour.read_table(path, METRICS) if path else pd.DataFrame()
    if "label" in table:
        table["quality"] = [score and ("good" if score in ("1", "good") else "mua") for score in labels(table["label"])]
    table = table.set_axis(labels(table.pop("cluster_id") if "cluster_id" in table else table.index))
    return table[~table.index.duplicated(keep="last")].reindex(labels(ids))
