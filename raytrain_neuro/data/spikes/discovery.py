"""Finds the sessions in what the user pointed at."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from raytrain_neuro.data import folders
from raytrain_neuro.data.config import SKIP_HINT
from raytrain_neuro.data.files.tables import EXCEL_SUFFIXES
from raytrain_neuro.data.source import Source, check_unique_ids, reading
from raytrain_neuro.data.spikes import readers
from raytrain_neuro.data.spikes.config import SpikeDataConfig, fits_any
from raytrain_neuro.data.spikes.readers import NotSpikesError, SpikeSource, side_tables, simulation, spike_arrays
from raytrain_neuro.messages import InputError, suggest

FOREIGN_SHOWN = 5
# In a folder these may well be recordings, so the user is told that they aren't read.
UNREAD_SUFFIXES = (".nex", ".nex5", ".plx", ".pl2", ".nev", ".kwik", ".pkl", ".zip")
# Labs keep these beside their recordings, as copies or for other things.
SECONDARY_SUFFIXES = (".mat", *EXCEL_SUFFIXES)
# A shell's `data/*` brings these along.
DOCUMENT_NAMES = ("readme*", "licen[cs]e*", "*.md", "*.json", "*.yaml", "*.yml", "*.pdf", "*.log")
LOGGER = logging.getLogger("raytrain_neuro")
Warn = Callable[[str], None]


def find_sources(
    data: Sequence[Path] | Mapping[str, Any], config: SpikeDataConfig, warn: Warn = LOGGER.warning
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
        beside = cache(partial(side_tables.Neighbours.of, config=config))
        finders = {str(place): partial(_in_place, place, config, beside) for place, _ in places.values()}
        sources = _collect(finders, config, warn, {str(place) for place, named in places.values() if not named})
    else:
        sources = simulation.sources()
    if not sources:
        where = "The data" if isinstance(data, Mapping) else ", ".join(map(str, data[:5]))
        raise InputError(f"{where}: has no spike recording that can be used. The formats are {readers.FORMATS}.")
    for pattern in config.sessions or []:
        if not any(fits_any(source.id, [pattern]) for source in sources):
            known = suggest(pattern, {source.id for source in sources})
            raise InputError(f"data.sessions names {pattern!r}, but no session has that id. {known}")
    sources = [source for source in sources if not config.sessions or fits_any(source.id, config.sessions)]
    found: list[Source] = [replace(source, config=config) for source in sources]
    check_unique_ids(found)
    return found


def _collect(
    finders: Mapping[str, Callable[[], list[SpikeSource]]],
    config: SpikeDataConfig,
    warn: Warn,
    unnamed: Container[str] = (),
) -> list[SpikeSource]:
    """A file that the user named must hold spikes. An `unnamed` one, only found in their folder, need not."""
    sources, failures = list[SpikeSource](), dict[str, InputError]()
    for name, find in finders.items():
        try:
            sources += find()
        except InputError as error:
            failures[name] = error

    # A workbook or a MATLAB file gives way to a recording of the same name, and an unsure one to any sure recording.
    sure = Counter(source.id for source in sources if source.sure)
    for source in [one for one in sources if str(one) in unnamed and str(one).lower().endswith(SECONDARY_SUFFIXES)]:
        if sure[source.id] > source.sure or (sure and not source.sure):
            sure[source.id] -= source.sure
            sources = [other for other in sources if other is not source]
            cause = "another file has its name" if sure[source.id] else "it may hold other things than spikes"
            failures[str(source)] = NotSpikesError(f"{source}: {cause}. To read it, name it in --data.")
    for table in (table for source in sources for table in (*source.tables, *source.extra_files)):
        failures.pop(str(table), None)
    if failures and not sources:
        raise min(failures.values(), key=lambda failure: isinstance(failure, NotSpikesError))

    foreign = [name for name, error in failures.items() if name in unnamed and isinstance(error, NotSpikesError)]
    for name in foreign[:FOREIGN_SHOWN]:
        warn(f"Passed over {failures[name]}")
    if len(foreign) > FOREIGN_SHOWN:
        warn(f"Passed over {len(foreign) - FOREIGN_SHOWN} more files that hold no spikes in a format that is read.")

    # Once every session that data.sessions names is found, a fault in some other file stops nothing.
    wanted = config.sessions or []
    picked = wanted and all(any(fits_any(source.id, [name]) for source in sources) for name in wanted)
    failures = {name: failure for name, failure in failures.items() if name not in foreign}
    for name, failure in failures.items():
        if not (config.skip_bad_files or (picked and not fits_any(Path(name).stem, wanted))):
            others = f" {len(failures) - 1} more can't be read either." if len(failures) > 1 else ""
            raise InputError(f"{failure}{SKIP_HINT}{others}") from failure
        warn(f"Skipped {failure}")
    return sources


def _in_memory(name: str, value: Any, config: SpikeDataConfig) -> list[SpikeSource]:
    with reading(f"session {name}"):
        return [spike_arrays.from_memory(name, value, config)]


def _in_place(
    path: Path, config: SpikeDataConfig, beside: Callable[[Path], side_tables.Neighbours]
) -> list[SpikeSource]:
    with reading(path):
        name = (path.is_dir() and readers.folder_format(path)) or readers.file_format(path)
        sources = readers.reader(name).find(path, config)
        return side_tables.attached(sources, path, config, beside)


def _places(path: Path) -> Iterator[tuple[Path, bool]]:
    """Each file or session folder that a path stands for, and whether the user named it outright."""
    for match in folders.expand(path):
        if match.is_dir():
            for place in folders.walk(match, _session_folders):
                readable = place.name.lower().endswith(readers.SUFFIXES + UNREAD_SUFFIXES)
                if place.is_dir() or (readable and not folders.named_like(place.name, DOCUMENT_NAMES[:2])):
                    yield place, False
        elif _is_part(match):
            yield match.parent, False
        elif not folders.named_like(match.name, DOCUMENT_NAMES) or match.name.lower().endswith(".npz"):
            yield match, os.path.lexists(path)


def _is_part(file: Path) -> bool:
    """Whether a file belongs to a sorter's folder, which is then what is meant."""
    sorter_file = file.suffix == ".npy" or file.name == "params.py" or file.name.startswith("cluster_")
    with reading(file.parent):
        return bool((sorter_file or readers.ALF_FILE.fullmatch(file.name)) and readers.folder_format(file.parent))


def _session_folders(folder: Path) -> list[Path]:
    if readers.folder_format(folder):
        return [folder]
    # An IBL session keeps raw sorter output and videos' tables beside its alf folder.
    return [folder / "alf"] if (folder / "alf").is_dir() and readers.folder_format(folder / "alf") == "alf" else []
