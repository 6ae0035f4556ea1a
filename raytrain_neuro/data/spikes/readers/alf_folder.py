"""Where the files of an IBL ALF session are: alf/probe00/pykilosort/#revision#/spikes.times.npy and simpler."""

import re
from pathlib import Path

PROBE = re.compile(r"(probe|imec)[_-]?(\d+[a-z]?|[a-z])", re.IGNORECASE)
SORTERS = ("iblsorter", "pykilosort", ".", "ks2", "kilosort")
# An optional namespace, the object, the attribute, an optional dataset id, and the extension.
FILE_NAME = re.compile(r"(?:_([a-zA-Z0-9]+)_)?([a-zA-Z]+\.\w+)(?:\.[0-9a-f-]{36})?\.(?:npy|pqt|csv|tsv)")
# A namespace on these marks a curator's version of the sorting. On any other object, it says who defined that.
SORTED = ("spikes.", "clusters.", "templates.")
Files = dict[str, Path]


def _named(folder: Path) -> list[tuple[str, str, Path]]:
    """Each file's namespace and "object.attribute", with later revisions last."""
    places = [folder, *sorted(path for path in folder.glob("#*#") if path.is_dir())] if folder.is_dir() else []
    files = [file for place in places for file in sorted(place.iterdir())]
    return [(match[1] or "", match[2], file) for file in files if (match := FILE_NAME.fullmatch(file.name))]


def datasets(folder: Path, curator: str = "") -> Files:
    """A folder's files by "object.attribute", each from its latest revision. `_ibl_` outranks other namespaces.

    A curator's clusters are numbered afresh, so the sorter's other files about clusters don't go with them.
    """
    named = sorted(_named(folder), key=lambda one: one[0] in ("", "ibl"))
    found = {name: file for space, name, file in named if space in ("", "ibl") or not name.startswith(SORTED)}
    own = {name: file for space, name, file in named if curator and space == curator}
    renumbered = "spikes.clusters" in own
    return {name: file for name, file in found.items() if not (renumbered and name.startswith("clusters."))} | own


def sortings(probe: Path) -> dict[str, Files]:
    """A probe's datasets by sorter, the preferred one first, and then by curator. Each is offered the probe's own."""
    found = {sorter: files for sorter in SORTERS if "spikes.times" in (files := datasets(probe / sorter))}
    found = {sorter: datasets(probe) | files for sorter, files in found.items()}
    for place in (probe / sorter for sorter in SORTERS):
        for space in {space for space, name, _ in _named(place) if name.startswith(SORTED)} - {"", "ibl"}:
            if "spikes.times" in (files := datasets(place, space)):
                found.setdefault(space, files)
    return found


def probes(folder: Path) -> dict[str, Path]:
    """The folder of each probe, if `folder` is one session's. A probe that has no folder of its own is ""."""
    children = [child for child in sorted(folder.iterdir()) if child.is_dir() and child.name[0] not in "#."]
    named = [one for one in children if PROBE.fullmatch(one.name) or (folder.name == "alf" and one.name not in SORTERS)]
    return {child.name: child for child in named if sortings(child)} or ({"": folder} if sortings(folder) else {})


def behaviour_folders(folder: Path) -> list[Path]:
    """Where a session's trials and signals may be: above a probe's folder, and in a folder for each task."""
    places = [folder]
    while len(places) < 4 and (PROBE.fullmatch(places[-1].name) or places[-1].name in SORTERS):
        places.append(places[-1].parent)
    return places + sorted(places[-1].glob("task_[0-9]*"))


def trials_file(files: Files) -> Path | None:
    return files.get("trials.table") or files.get("trials.intervals")
