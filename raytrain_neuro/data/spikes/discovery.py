"""Finds the sessions in what the user pointed at."""

import fnmatch
import glob
import logging
import os
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from raytrain_neuro.data.config import SKIP_HINT
from raytrain_neuro.data.readers import alf_folder, spike_arrays
from raytrain_neuro.data.source import Source, check_unique_ids
from raytrain_neuro.data.spikes import formats, simulation
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.sources import NotSpikesError, reading
from raytrain_neuro.errors import InputError, suggest

MAX_DEPTH = 12
FOREIGN_SHOWN = 5
# In a folder these may well be recordings, so the user is told that they aren't read.
UNREAD_SUFFIXES = (".mat", ".xlsx", ".xls", ".nex", ".nex5", ".plx", ".pl2", ".nev", ".kwik", ".pkl", ".zip")
# A shell's `data/*` brings these along.
DOCUMENT_NAMES = ("readme*", "licen[cs]e*", "*.md", "*.json", "*.yaml", "*.yml", "*.pdf", "*.log")
IGNORED_NAMES = (".*", "~$*", "__macosx", "__pycache__", "readme*", "licen[cs]e*")
# With `--data .`, earlier runs and a Python environment may lie among the recordings.
NOT_DATA_MARKERS = ("run.json", "pyvenv.cfg", "conda-meta")
LOGGER = logging.getLogger("raytrain_neuro")
Warn = Callable[[str], None]


def find_sources(
    data: Sequence[Path] | Mapping[str, Any],
    config: SpikeDataConfig,
    warn: Warn = LOGGER.warning,
) -> list[Source]:
    """The sessions in files, folders and globs, or in arrays by session id. With no paths, the simulator's."""
    if isinstance(data, Mapping):
        finders = {str(name): partial(_in_memory, str(name), value, config) for name, value in data.items()}
        sources = _collect(finders, config, warn)
    elif data:
        places: dict[Path, tuple[Path, bool]] = {}
        for path in data:
            for place, named in _places(Path(path)):
                if (real := Path(os.path.realpath(place))) not in places or named:
                    places[real] = place, named
        finders = {str(place): partial(_in_place, place, config) for place, _ in places.values()}
        sources = _collect(finders, config, warn, {str(place) for place, named in places.values() if not named})
    else:
        sources = simulation.sources()
    if not sources:
        where = "The data" if isinstance(data, Mapping) else ", ".join(map(str, data[:5]))
        raise InputError(f"{where}: has no spike recording that can be used. The formats are {formats.FORMATS}.")
    for pattern in config.sessions or []:
        if not any(_picks([pattern], source.id) for source in sources):
            known = suggest(pattern, {source.id for source in sources})
            raise InputError(f"data.sessions names {pattern!r}, but no session has that id. {known}")
    sources = [source for source in sources if not config.sessions or _picks(config.sessions, source.id)]
    check_unique_ids(sources)
    return sources


def _picks(patterns: Sequence[str], session: str) -> bool:
    return any(session == pattern or fnmatch.fnmatchcase(session, pattern) for pattern in patterns)


def _collect(
    finders: Mapping[str, Callable[[], list[Source]]], config: SpikeDataConfig, warn: Warn, unnamed: Container[str] = ()
) -> list[Source]:
    """A file that the user named must hold spikes. An `unnamed` one, only found in their folder, need not."""
    sources, failures = [], {}
    for name, find in finders.items():
        try:
            sources += find()
        except InputError as error:
            failures[name] = error
    picked = config.sessions and all(any(_picks([name], source.id) for source in sources) for name in config.sessions)
    if failures and not sources:
        raise min(failures.values(), key=lambda failure: isinstance(failure, NotSpikesError))
    foreign = [name for name, error in failures.items() if name in unnamed and isinstance(error, NotSpikesError)]
    for name in foreign[:FOREIGN_SHOWN]:
        warn(f"Passed over {failures[name]}")
    if len(foreign) > FOREIGN_SHOWN:
        warn(f"Passed over {len(foreign) - FOREIGN_SHOWN} more files that hold no spikes in a format that is read.")
    for name in foreign:
        del failures[name]
    for name, failure in failures.items():
        unwanted = picked and not _picks(config.sessions or [], Path(name).stem)
        if not (config.skip_bad_files or unwanted):
            others = f" {len(failures) - 1} more can't be read either." if len(failures) > 1 else ""
            raise InputError(f"{failure}{SKIP_HINT}{others}") from failure
        warn(f"Skipped {failure}")
    return sources


def _in_memory(name: str, value: Any, config: SpikeDataConfig) -> list[Source]:
    with reading(f"session {name}"):
        return [spike_arrays.from_memory(name, value, config)]


def _in_place(path: Path, config: SpikeDataConfig) -> list[Source]:
    with reading(path):
        name = (path.is_dir() and formats.folder_format(path)) or formats.file_format(path)
        return formats.reader(name).find(path, config)


def _named_like(path: Path, patterns: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(path.name.lower(), pattern) for pattern in patterns)


def _places(path: Path) -> Iterator[tuple[Path, bool]]:
    """Each file or session folder that a path stands for, and whether the user named it outright."""
    named = os.path.lexists(path)
    matches = [path] if named else _expand(path)
    for match in matches:
        if match.is_dir():
            yield from ((place, False) for place in _walk(match, set(), 0))
        elif _is_part(match):
            yield match.parent, False
        elif not _named_like(match, DOCUMENT_NAMES) or match.name.lower().endswith(".npz"):
            yield match, named


def _expand(pattern: Path) -> list[Path]:
    # Folders that exist are taken literally, even with brackets in their names.
    root = next(parent for parent in pattern.absolute().parents if os.path.isdir(parent))  # noqa: PTH112
    rest = str(pattern.absolute().relative_to(root))
    matches = [root / name for name in sorted(glob.glob(rest, root_dir=root, recursive=True))]  # noqa: PTH207
    if not matches:
        problem = "no file matches this pattern" if glob.has_magic(rest) else "no such file or folder"
        raise InputError(f"{pattern}: {problem}. Check the path.")
    return matches


def _is_part(file: Path) -> bool:
    """Whether a file belongs to a sorter's folder, which is then what is meant."""
    sorter_file = file.suffix == ".npy" or file.name == "params.py" or file.name.startswith("cluster_")
    with reading(file.parent):
        return bool((sorter_file or alf_folder.FILE_NAME.fullmatch(file.name)) and formats.folder_format(file.parent))


def _walk(folder: Path, seen: set[Path], depth: int) -> Iterator[Path]:
    if folder.resolve() in seen:
        return
    if depth > MAX_DEPTH:
        raise InputError(f"{folder}: is more than {MAX_DEPTH} folders deep. Point --data nearer to the recordings.")
    seen.add(folder.resolve())
    with reading(folder):
        if folder.name.lower().endswith((".zarr", ".nwb")) and (folder / ".zgroup").exists():
            raise InputError("is NWB in Zarr, which isn't read. Export it to HDF5 with pynwb.")
        is_session, children = formats.folder_format(folder), sorted(folder.iterdir())
        # An IBL session keeps raw sorter output and videos' tables beside its alf folder.
        if (folder / "alf").is_dir() and formats.folder_format(folder / "alf") == "alf":
            children = [folder / "alf"]
    if is_session:
        yield folder
    if is_session or (depth and any(child.name in NOT_DATA_MARKERS for child in children)):
        return
    for child in children:
        if _named_like(child, IGNORED_NAMES):
            continue
        if child.is_dir():
            yield from _walk(child, seen, depth + 1)
        elif child.name.lower().endswith(formats.SUFFIXES + UNREAD_SUFFIXES):
            yield child
