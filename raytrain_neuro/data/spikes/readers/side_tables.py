"""The tables of trials, epochs or timed values that go with a recording, DeepLabCut's and SLEAP's among them."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd

from raytrain_neuro.data.files.tables import NUMBER_LIKE, Table, open_tables
from raytrain_neuro.data.files.text import cell_label, folded, labels
from raytrain_neuro.data.folders import is_litter
from raytrain_neuro.data.source import READ_ERRORS, Source
from raytrain_neuro.data.spikes import readers
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.contents import MAX_INTERVALS, MAX_LOADED_VALUES, Columns, Contents
from raytrain_neuro.data.spikes.names import is_clock, matches, starts
from raytrain_neuro.data.spikes.readers import NotSpikesError, SpikeSource
from raytrain_neuro.data.spikes.readers.spike_columns import open_columns
from raytrain_neuro.messages import InputError

SPIKE_WORDS = re.compile(r"(?i)[._ -]*(spikes?([._ -]?times)?|units|phy|sorted|kilosort\d*)$")
UNNAMED_SHEET = re.compile(r"[^\W\d]+ ?1")


def _is_header(cells: Sequence[str], *, declared: bool = False) -> bool:
    """A title may speak of a time too, but has no other names beside it."""
    names = [cell for cell in cells if cell and not re.fullmatch(rf"{NUMBER_LIKE}|[\d:/ -]+", cell)]
    usual = matches(cells, "time") or matches(cells, "trial") or starts(cells)
    other = (declared or any(map(is_clock, names))) and len(names) == sum(map(bool, cells))
    return bool((usual or other) and sum(map(bool, cells)) > 1 - declared and not matches(cells, "unit"))


def _open(path: Path, config: SpikeDataConfig, source: Source | None = None) -> dict[str, Columns]:
    """By sheet. A table that `data.variables` names needs no column that is known."""
    if path.suffix.lower() in readers.HDF5_SUFFIXES:
        return {"": found} if (found := _sleap(path)) else {}
    tables = open_tables(path, lambda cells: folded(cells[0]) == "scorer" or _is_header(cells))
    if tables and folded(tables[0].names[0]) == "scorer":
        tables = _deeplabcut(path) or open_tables(path, _is_header)
    if not tables and any(_stem(path).endswith(key.rpartition(":")[2]) for key in config.variables or ()):
        tables = open_tables(path, partial(_is_header, declared=True))
    return {table.sheet: as_columns(table, source or Source("")) for table in tables}


def _stem(path: Path) -> str:
    return path.name if path.is_dir() else Path(path.name.removesuffix(".gz")).stem


@dataclass(frozen=True)
class Neighbours:
    """A folder's recordings, and its tables that could go with one."""

    recordings: list[Path]
    tables: list[Path]

    @classmethod
    def of(cls, folder: Path, config: SpikeDataConfig) -> "Neighbours":
        found = cls([], [])
        for path in sorted(one for one in folder.iterdir() if not is_litter(one.name)):
            with suppress(*READ_ERRORS):  # If it is among the data, it is reported there.
                name = path.name.lower()
                try:
                    if path.is_file() and name.endswith(readers.TABLE_SUFFIXES):
                        open_columns(path, config)
                    elif path.is_file() and name.endswith((".npz", *readers.HDF5_SUFFIXES)):
                        readers.file_format(path)
                    elif not (path.is_dir() and readers.folder_format(path)):
                        continue
                    found.recordings.append(path)
                except NotSpikesError:
                    found.tables.extend([path] if _open(path, config) else [])
        return found


def attached(
    sources: list[SpikeSource], place: Path, config: SpikeDataConfig, beside: Callable[[Path], Neighbours]
) -> list[SpikeSource]:
    """A table goes with the recording whose name it starts with, or else with the folder's only one."""
    home, doubtful = place if place.is_dir() else place.parent, list[Path]()
    if config.tables:
        named = [name.replace("{name}", _stem(place)) for name in config.tables]
        tables = [home / name for name in named]
        if missing := [table for table in tables if not table.is_file()]:
            raise InputError(f"data.tables names {missing[0]}, which isn't there. Paths start from {home}.")
    elif sources[0].options["format"] in ("phy", "spike_table"):
        near = beside(place.parent)
        tables = list(beside(place).tables) if place.is_dir() else [place] * (place.suffix in (".xlsx", ".xls", ".ods"))
        prefixes = {path: SPIKE_WORDS.sub("", _stem(path)) or _stem(path) for path in {*near.recordings, place}}
        for table in near.tables:
            owners = [
                path for path, prefix in prefixes.items() if re.match(rf"{re.escape(prefix)}([._ -]|DLC)", table.name)
            ]
            if owners and max(owners, key=lambda path: len(prefixes[path])) != place:
                continue
            by_session = all(matches(one.names, "session") for one in _open(table, config).values())
            alone = len(sources) == 1 and (owners or len(prefixes) == 1)
            (tables if alone or by_session else doubtful).append(table)
    else:
        return sources
    note = "{} isn't read, because it could be any session's. Give it a session column, or name it in data.tables."
    return [replace(one, tables=tuple(tables), notes=tuple(note.format(t.name) for t in doubtful)) for one in sources]


def add(contents: Contents, source: SpikeSource, config: SpikeDataConfig) -> None:
    contents.notes += source.notes
    prefix = re.escape(SPIKE_WORDS.sub("", _stem(place := Path(str(source)))))
    for path in source.tables:
        if not (tables := _open(path, config, source)) and path != place:
            raise InputError(
                f"{path} has no header with a `start`, `trial` or `time` column. Add one, or declare its columns in "
                "data.variables."
            )
        for sheet, table in tables.items():
            # A sheet that still has the name that its program gave it goes by its file's.
            name = _stem(path) if path != place and len(tables) == 1 and UNNAMED_SHEET.fullmatch(sheet) else sheet
            name = re.sub(rf"^{prefix}([._ -]+|(?=DLC))", "", name or _stem(path))
            name = re.sub(r"^(.*?)[._ -]*DLC_.*", lambda found: found[1] or "pose", name)
            if not matches(table.names, "session") or len(table.read()):
                contents.columns[name if name not in contents.columns else f"{path.name}:{sheet}".rstrip(":")] = table


def as_columns(table: Table, source: Source) -> Columns:
    def numbers(cells: pd.Series) -> np.ndarray:
        if cells.dtype.kind in "biuf":
            return cells.to_numpy(np.float64, na_value=np.nan)
        first = str(cells.iloc[0]) if len(cells) else ""
        with suppress(ValueError):  # Then the parser names the cell.
            if cells.dtype.kind == "m" or re.match(r"(\d+ days? )?\d+:\d\d:\d\d", first):
                return np.asarray(pd.to_timedelta(cells))
            if re.match(r"\d{4}-\d\d-\d\d[T ]\d", first):
                return np.asarray(pd.to_datetime(cells, format="ISO8601", utc=True).dt.tz_localize(None))
        return table.parser(table.names.index(cells.name)).parse(cells)

    count = partial(table.count_rows, MAX_INTERVALS)
    return Columns(table.names, cache(partial(_rows, table, source)), table.path.name, numbers, count)


def _rows(table: Table, source: Source) -> pd.DataFrame:
    """This session's."""
    rows = table.read()
    wanted = dict(zip(("subject", "session"), source.options.get("session", ("", "")), strict=True))
    for role, value in (wanted | {"session": wanted["session"] or folded(source.id)}).items():
        if value and (found := matches(list(rows), role)):
            cells = np.array([folded(cell_label(cell)) for cell in labels(rows.iloc[:, found[0]])])
            rows = rows[cells == value] if wanted[role] or len(set(cells)) > 1 else rows
    return rows


def _deeplabcut(path: Path) -> list[Table]:
    """Its header has a row for the animals, if there are several, one for the body parts and one for x and y."""

    def header(name: str) -> list[Table]:
        return open_tables(path, lambda cells: cells[0].lower() == name)

    headers = [header(name) for name in ("individuals", "bodyparts", "coords")]
    if not all(headers[1:]):
        return []
    levels = [found[0].names[1:] for found in headers if found]
    return [replace(headers[2][0], names=("frame", *map("_".join, zip(*levels, strict=False))))]


def _sleap(path: Path) -> Columns | None:
    """Its analysis HDF5, with a row a frame. Its CSV is a plain table already."""
    from raytrain_neuro.data.spikes.readers import hdf5

    def read() -> pd.DataFrame:
        with hdf5.open_file(path) as file:
            points = hdf5.read_all(file, "tracks", rows=MAX_LOADED_VALUES)  # (animals, 2, nodes, frames)
        columns = points.transpose(3, 0, 2, 1).reshape(points.shape[3], -1)
        return pd.DataFrame(np.column_stack([np.arange(len(columns)), columns]), columns=names)

    with hdf5.open_file(path) as file:
        if "node_names" not in file or getattr(file.get("tracks"), "ndim", 0) != 4:
            return None
        shape = file["tracks"].shape
        tracks = labels(hdf5.read_all(file, "track_names")) if "track_names" in file else []
        animals = [f"{name}_" for name in tracks or range(shape[0])] if shape[0] > 1 else [""]
        nodes = labels(hdf5.read_all(file, "node_names"))
    names = ["frame", *(f"{animal}{node}_{axis}" for animal in animals for node in nodes for axis in "xyz"[: shape[1]])]
    return Columns(names, cache(read), path.name)
