"""Where the files of an IBL ALF session are: alf/probe00/pykilosort/#revision#/spikes.times.npy and simpler."""

import re
from pathlib import Path

PROBE = re.compile(r"(probe|imec)[_-]?(\d+[a-z]?|[a-z])", re.IGNORECASE)
SORTERS = ("iblsorter", "pykilosort", ".", "ks2", "kilosort")
# An optional namespace, the object, the attribute, an optional dataset id, and the extension.
FILE_NAME = re.compile(r"(?:_[a-z]+_)?([a-zA-Z]+\.\w+)(?:\.[0-9a-f-]{36})?\.(?:npy|pqt|csv|tsv)")


def datasets(folder: Path) -> dict[str, Path]:
    """A folder's files by "object.attribute", each from its latest revision."""
    if not folder.is_dir():
        return {}
    places = [folder, *sorted(path for path in folder.glob("#*#") if path.is_dir())]
    files = [file for place in places for file in sorted(place.iterdir())]
    return {match[1]: file for file in files if (match := FILE_NAME.fullmatch(file.name))}


def _sorting(folder: Path) -> dict[str, Path]:
    for sorter in SORTERS:
        if "spikes.times" in (files := datasets(folder / sorter)):
            return datasets(folder) | files
    return {}


def probes(folder: Path) -> dict[str, dict[str, Path]]:
    """The datasets of each probe, if `folder` is one session's. A probe that has no folder of its own is ""."""
    children = [child for child in sorted(folder.iterdir()) if child.is_dir() and child.name[0] not in "#."]
    named = [
        child
        for child in children
        if PROBE.fullmatch(child.name) or (folder.name == "alf" and child.name not in SORTERS)
    ]
    found = {child.name: files for child in named if (files := _sorting(child))}
    return found or ({"": files} if (files := _sorting(folder)) else {})


def trials_file(folder: Path) -> Path | None:
    """The session's trials, which are above a probe's folder."""
    places = [folder]
    while len(places) < 4 and (PROBE.fullmatch(places[-1].name) or places[-1].name in SORTERS):
        places.append(places[-1].parent)
    for files in map(datasets, places):
        if found := files.get("trials.table") or files.get("trials.intervals"):
            return found
    return None
