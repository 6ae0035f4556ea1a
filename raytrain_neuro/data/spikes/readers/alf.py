"""The International Brain Laboratory's ALF folders. All of a session's probes make one session.

Its files lie in alf/probe00/pykilosort/#revision#/spikes.times.npy, or in any simpler layout.
"""

import importlib.util
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet

from raytrain_neuro.data.files.archive import npy_array
from raytrain_neuro.data.files.tables import open_tables
from raytrain_neuro.data.files.text import labels
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.contents import (
    Array,
    Contents,
    Lazy,
    Series,
    Times,
    check_intervals,
    check_units,
    frame,
    interval_frame,
    small,
)
from raytrain_neuro.data.spikes.names import REGION_COLUMNS, first_of, likelihoods, one_of, region_column
from raytrain_neuro.data.spikes.readers import ALF_FILE, SpikeSource, UnitNumbers, folder_id
from raytrain_neuro.data.spikes.readers.phy import spike_pair
from raytrain_neuro.data.spikes.spike_times import CHUNK_SPIKES
from raytrain_neuro.messages import InputError

ATLAS_COLUMNS = ("brainLocationIds_ccf_2017", "brainLocationIds", "atlas_id")
REGION_DATASETS = ("acronym", "acronyms", "brainLocationAcronyms_ccf_2017", *ATLAS_COLUMNS, *REGION_COLUMNS)
METRICS = ("cluster_id", "label", "ks2_label")
MAPPINGS = ("allen", "beryl", "cosmos")
# The IBL keeps a session in SUBJECT/DATE/NUMBER.
SESSION_PATH = re.compile(r"([^/]+)/\d{4}-\d\d-\d\d/\d{1,3}(/|$)")
# A probe whose spikes stop this long before the session's do was no longer recording.
PROBE_SILENCE = 10.0
PROBE = re.compile(r"(probe|imec)[_-]?(\d+[a-z]?|[a-z])", re.IGNORECASE)
SORTERS = ("iblsorter", "pykilosort", ".", "ks2", "kilosort")
# A namespace on these marks a curator's version of the sorting. On any other object, it says who defined that.
SORTED = ("spikes.", "clusters.", "templates.")
EDGES = {"intervals_0": "start", "intervals_1": "end"}
# The IBL's own loaders take a tracked point for lost below this.
IBL_LIKELIHOOD = 0.9
Files = dict[str, Path]


def find(path: Path, config: SpikeDataConfig) -> list[SpikeSource]:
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
        trials = _trials_file(present := _datasets(folder))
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
    contents.applied["spikes"] = any(any(_sortings(place)) for place in probe_folders(folder).values())
    contents.series = partial(_series, _behaviour_folders(folder), contents.unused)
    for files in probes.values():
        for name, path in files.items():
            if name.startswith(("spikes.", "clusters.", "channels.")) and path not in source.files:
                contents.unused[name] = "isn't spike times, clusters, or their regions or quality"

    if tasks := _trial_folders(folder):
        contents.tables["trials"] = partial(_trials, tasks, contents.unused)
    if len(probes) > 1:
        contents.one_clock, spans = True, np.array([_span(files["spikes.times"]) for files in probes.values()])
        apart = np.abs(spans - [spans.min(), spans.max()]) > PROBE_SILENCE * config.ticks_a_second(config.time_unit)
        for number in np.flatnonzero(apart.any(axis=1)):
            span = np.where(apart[number], spans[number], [-np.inf, np.inf])[None]
            contents.unit_observed |= dict.fromkeys(range(*edges[number : number + 2]), span)
    return contents


def _probes(folder: Path, config: SpikeDataConfig, notes: list[str]) -> dict[str, Files]:
    """Each probe's datasets, all from one sorting."""
    found = {}
    for probe, place in probe_folders(folder).items():
        sortings = _sortings(place)
        usual = next((name for name in sortings if name in SORTERS), None)
        files = sortings[sorter := one_of(sortings, config.spikes_name or usual, "sortings")]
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
    rows = npy_array(path).shape[0] if path.suffix == ".npy" else len(_read_table(path, METRICS))
    return rows != max(piece.max() for piece in npy_array(spikes).pieces(CHUNK_SPIKES)) + 1


def _trial_folders(folder: Path) -> list[Path]:
    found = [one for one in _behaviour_folders(folder) if _trials_file(_datasets(one))]
    plain = [one for one in found if not one.name.startswith("task_")][:1]
    return plain or found


def _pickled_regions(files: Files) -> list[str]:
    named = [path for name, path in files.items() if name.partition(".")[2] in REGION_DATASETS]
    return [path.name for path in named if path.suffix == ".npy" and npy_array(path).dtype.hasobject]


def _span(times: Path) -> np.ndarray:
    ends = [(np.fmin.reduce(piece), np.fmax.reduce(piece)) for piece in npy_array(times).pieces(CHUNK_SPIKES)]
    return np.array([np.nanmin(ends), np.nanmax(ends)] if ends else [0.0, 0.0])


def _clusters(files: Files) -> UnitNumbers:
    """A cluster's id is its row in the `clusters` files, which also list those with no spikes."""
    for name, path in files.items():
        if name.startswith("clusters.") and path.suffix == ".npy":
            check_units(count := npy_array(path).size)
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
        return offered.get(region_column([*offered, *MAPPINGS], wanted) or "")
    return offered.get(first_of(offered, (*(ATLAS_COLUMNS if wanted else ()), *REGION_DATASETS)) or "")


def _regions(files: Files, ids: np.ndarray, wanted: str | None, atlas: bool, notes: list[str]) -> list[str]:
    name = _region_dataset(files, wanted)
    if name is None:
        return [""] * len(ids)
    values = small(npy_array(files[name])).reshape(-1)
    rows, steps = ids, ["clusters.channels", "channels.rawInd"]
    try:
        for step in steps[: ["clusters", "channels", "electrodeSites"].index(name.partition(".")[0])]:
            rows = small(npy_array(files[step])).reshape(-1).astype(np.int64)[rows]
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
    table = _read_table(path, METRICS) if path else pd.DataFrame()
    if "label" in table:
        table["quality"] = [score and ("good" if score in ("1", "good") else "mua") for score in labels(table["label"])]
    table = table.set_axis(labels(table.pop("cluster_id") if "cluster_id" in table else table.index))
    return table[~table.index.duplicated(keep="last")].reindex(labels(ids))


def _named(folder: Path) -> list[tuple[str, str, Path]]:
    """Each file's namespace and "object.attribute", with later revisions last."""
    places = [folder, *sorted(path for path in folder.glob("#*#") if path.is_dir())] if folder.is_dir() else []
    files = [file for place in places for file in sorted(place.iterdir())]
    return [(match[1] or "", match[2], file) for file in files if (match := ALF_FILE.fullmatch(file.name))]


def _datasets(folder: Path, curator: str = "") -> Files:
    """A folder's files by "object.attribute", each from its latest revision. `_ibl_` outranks other namespaces.

    A curator's clusters are numbered afresh, so the sorter's other files about clusters don't go with them.
    """
    named = sorted(_named(folder), key=lambda one: one[0] in ("", "ibl"))
    found = {name: file for space, name, file in named if space in ("", "ibl") or not name.startswith(SORTED)}
    own = {name: file for space, name, file in named if curator and space == curator}
    renumbered = "spikes.clusters" in own
    return {name: file for name, file in found.items() if not (renumbered and name.startswith("clusters."))} | own


def _sortings(probe: Path) -> dict[str, Files]:
    """A probe's datasets by sorter, the preferred one first, and then by curator. Each is offered the probe's own."""
    found = {sorter: files for sorter in SORTERS if "spikes.times" in (files := _datasets(probe / sorter))}
    found = {sorter: _datasets(probe) | files for sorter, files in found.items()}
    for place in (probe / sorter for sorter in SORTERS):
        for space in {space for space, name, _ in _named(place) if name.startswith(SORTED)} - {"", "ibl"}:
            if "spikes.times" in (files := _datasets(place, space)):
                found.setdefault(space, files)
    return found


def probe_folders(folder: Path) -> dict[str, Path]:
    """The folder of each probe, if `folder` is one session's. A probe that has no folder of its own is ""."""
    children = [child for child in sorted(folder.iterdir()) if child.is_dir() and child.name[0] not in "#."]
    named = [one for one in children if PROBE.fullmatch(one.name) or (folder.name == "alf" and one.name not in SORTERS)]
    return {child.name: child for child in named if _sortings(child)} or ({"": folder} if _sortings(folder) else {})


def _behaviour_folders(folder: Path) -> list[Path]:
    """Where a session's trials and signals may be: above a probe's folder, and in a folder for each task."""
    places = [folder]
    while len(places) < 4 and (PROBE.fullmatch(places[-1].name) or places[-1].name in SORTERS):
        places.append(places[-1].parent)
    return places + sorted(places[-1].glob("task_[0-9]*"))


def _trials_file(files: Files) -> Path | None:
    return files.get("trials.table") or files.get("trials.intervals")


def _read_table(path: Path, wanted: tuple[str, ...]) -> pd.DataFrame:
    """Empty unless it has one of the `wanted` columns."""
    tables = open_tables(path, lambda cells: any(cell in wanted for cell in cells))
    return tables[0].read().reset_index(drop=True) if tables else pd.DataFrame()


def _task_trials(files: Files, unused: dict[str, str]) -> pd.DataFrame:
    path = _trials_file(files)
    assert path
    if path.suffix == ".npy":
        check_intervals(path.name, npy_array(path).size // 2)
        edges = npy_array(path).load()
        table = interval_frame((edges if edges.shape[-1:] == (2,) else edges.T).reshape(-1, 2))
    elif not {"start", "end"} <= set(table := _read_table(path, tuple(EDGES)).rename(columns=EDGES)):
        raise InputError(f"{path}: has no {' and '.join(EDGES)}. Download it again, or move it away.")
    arrays = {name[7:]: npy_array(f) for name, f in files.items() if name.startswith("trials.") and f.suffix == ".npy"}
    fitting = [name for name, one in arrays.items() if one.shape[:1] == (len(table),) and not one.dtype.hasobject]
    unused |= {
        f"trials.{name}": "has no plain value for each trial" for name in arrays.keys() - {*fitting, "intervals"}
    }
    return table.join(frame({name: arrays[name].load() for name in fitting if name not in ("intervals", *table)}))


def _trials(folders: list[Path], unused: dict[str, str]) -> pd.DataFrame:
    """With a `task` column if there are several."""
    tables = {folder.name: _task_trials(_datasets(folder), unused) for folder in folders}
    parts = [table.assign(task=name) if len(tables) > 1 else table for name, table in tables.items()]
    return pd.concat(parts, ignore_index=True)


def _series(folders: list[Path], unused: dict[str, str]) -> Iterator[Series]:
    """Every attribute of an object that has times. One that several tasks have is joined in order."""
    found: dict[str, list[tuple[Array, Array, Array | None]]] = {}
    for files in map(_datasets, folders):
        for name, path in files.items():
            owner, attribute = name.split(".")
            times = files.get(f"{owner}.timestamps") or files.get(f"{owner}.times")
            if owner in ("spikes", "clusters", "channels", "trials"):
                continue
            columns = _columns(path, attribute) if times and times.suffix == ".npy" and path != times else {}
            tracked = likelihoods(columns)
            for column, values in columns.items():
                assert times
                likelihood = columns.get(tracked.get(column, ""))
                found.setdefault(f"{owner}.{column}", []).append(
                    (values, _sample_times(times, values.shape[0]), likelihood)
                )
            if not columns and (path != times or sum(one.startswith(f"{owner}.") for one in files) == 1):
                unused[name] = "isn't numbers that have times beside them"
    for name, parts in found.items():
        pieces, stamps, sure = zip(*parts, strict=True)
        clocks, on_change = {"": Times(_joined(stamps), "s")}, name.startswith("wheel.")
        likelihood = _joined(sure) if all(sure) else None
        yield Series(
            name, _joined(pieces), clocks, on_change=on_change, likelihood=likelihood, min_likelihood=IBL_LIKELIHOOD
        )


def _columns(path: Path, attribute: str) -> dict[str, Array]:
    def read(column: str) -> np.ndarray:
        return np.asarray(pd.read_parquet(path, columns=[column])[column])

    if path.suffix == ".pqt":
        metadata = pyarrow.parquet.read_metadata(path)
        columns = [one.name for one in metadata.schema if one.physical_type in ("FLOAT", "DOUBLE")]
        return {one: Lazy.loaded_once((metadata.num_rows,), partial(read, one)) for one in columns}
    array = npy_array(path) if path.suffix == ".npy" and not attribute.startswith("time") else None
    return {attribute: array} if array and array.shape and array.dtype.kind in "biuf" else {}


def _sample_times(path: Path, samples: int) -> Array:
    """ALF may give the times of only a few samples, as rows of (sample, seconds)."""
    if (given := npy_array(path)).shape[1:] != (2,):
        return given
    return Lazy((samples,), np.dtype(float), lambda rows: np.interp(np.arange(*rows.indices(samples)), *given[:].T))


def _joined(arrays: Sequence[Array]) -> Array:
    if len(arrays) == 1:
        return arrays[0]
    shape = (sum(array.shape[0] for array in arrays), *arrays[0].shape[1:])
    return Lazy.loaded_once(shape, lambda: np.concatenate([array[:] for array in arrays]), arrays[0].dtype)
