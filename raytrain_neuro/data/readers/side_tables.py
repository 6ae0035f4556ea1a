"""Tables of trials, epochs or timed values that lie beside a spike table or a sorter's folder."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from raytrain_neuro.data.folders import is_litter
from raytrain_neuro.data.readers.spike_columns import matches, open_columns, time_unit
from raytrain_neuro.data.readers.tables import NUMBER_LIKE, Table, open_tables, plain_name
from raytrain_neuro.data.readers.text_numbers import MISSING
from raytrain_neuro.data.source import Source
from raytrain_neuro.data.spikes import formats
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.contents import Contents
from raytrain_neuro.data.spikes.signals import Signal
from raytrain_neuro.data.spikes.sources import DAMAGE, NotSpikesError
from raytrain_neuro.data.spikes.spelling import cell_label, folded, labels
from raytrain_neuro.data.spikes.times import ticks_a_second
from raytrain_neuro.errors import InputError

EDGES = {
    edge: re.compile(
        rf"((trial|t|time)_)?({words})(_?(times?|t))?(_(s|secs?|seconds|ms|us|samples?))?|intervals_{number}"
    )
    for number, (edge, words) in enumerate({"start": "start|begin|onset", "end": "end|stop|offset"}.items())
}
SPIKE_WORDS = re.compile(r"(?i)[._ -]*(spikes?([._ -]?times)?|units|phy|sorted|kilosort\d*)$")


def _edge(names: Sequence[str], edge: str) -> str | None:
    return next((name for name in names if EDGES[edge].fullmatch(plain_name(name))), None)


def _is_header(cells: Sequence[str]) -> bool:
    known = _edge(cells, "start") or matches(cells, "time") or matches(cells, "trial")
    return bool(known and sum(map(bool, cells)) > 1 and not matches(cells, "unit"))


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
            with suppress(*DAMAGE):  # If it is among the data, it is reported there.
                if path.is_file() and path.name.lower().endswith(formats.TABLE_SUFFIXES):
                    try:
                        open_columns(path, config)
                        found.recordings.append(path)
                    except NotSpikesError:
                        found.tables.extend([path] if open_tables(path, _is_header) else [])
                elif formats.folder_format(path) if path.is_dir() else path.suffix in (".npz", *formats.HDF5_SUFFIXES):
                    found.recordings.append(path)
        return found


def attached(
    sources: list[Any], place: Path, config: SpikeDataConfig, beside: Callable[[Path], Neighbours]
) -> list[Source]:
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
            owners = [path for path, prefix in prefixes.items() if re.match(rf"{re.escape(prefix)}[._ -]", table.name)]
            if owners and max(owners, key=lambda path: len(prefixes[path])) != place:
                continue
            by_session = all(matches(one.names, "session") for one in open_tables(table, _is_header))
            alone = len(sources) == 1 and (owners or len(prefixes) == 1)
            (tables if alone or by_session else doubtful).append(table)
    else:
        return sources
    note = "{} isn't read, because it could be any session's. Give it a session column, or name it in data.tables."
    return [replace(one, tables=tuple(tables), notes=tuple(note.format(t.name) for t in doubtful)) for one in sources]


def add(contents: Contents, source: Source, config: SpikeDataConfig) -> None:
    contents.notes += getattr(source, "notes", ())
    timed, own_signals, place, found_trials = [], contents.signals, Path(str(source)), False
    for path in getattr(source, "tables", ()):
        if not (tables := open_tables(path, _is_header)) and path != place:
            raise InputError(f"{path} has no header with a `start`, `trial` or `time` column. Add one.")
        for table in tables:
            if "samples" in map(time_unit, table.names):
                contents.used.add("sample_rate")
            name = re.sub(rf"^{re.escape(SPIKE_WORDS.sub('', _stem(place)))}[._ -]+", "", table.sheet or _stem(path))
            if matches(table.names, "time") and "trial" not in name.lower() and not _edge(table.names, "start"):
                timed.append((name, table))
            elif len(rows := _rows(table, source)):
                is_trials = "trial" in name.lower() or matches(table.names, "trial")
                name, found_trials = ("trials", True) if is_trials and not found_trials else (name, found_trials)
                contents.tables[name] = _intervals(table, rows, contents, name, config).copy
                contents.notes.append(f"Its {name} are read from {path.name}.")
    if timed:
        contents.signals = lambda: [*own_signals(), *_signals(timed, source, contents, config)]


def _rows(table: Table, source: Source) -> pd.DataFrame:
    """This session's."""
    rows = table.read()
    wanted = dict(zip(("subject", "session"), source.options.get("session", ("", "")), strict=True))
    for role, value in (wanted | {"session": wanted["session"] or folded(source.id)}).items():
        if value and (found := matches(list(rows), role)):
            cells = np.array([folded(cell_label(cell)) for cell in labels(rows.iloc[:, found[0]])])
            rows = rows[cells == value] if wanted[role] or len(set(cells)) > 1 else rows
    return rows


def _times(table: Table, rows: pd.DataFrame, name: str, config: SpikeDataConfig) -> np.ndarray:
    return _numbers(table, rows[name]) / ticks_a_second(time_unit(name), config)


def _numbers(table: Table, cells: pd.Series) -> np.ndarray:
    return (
        cells.to_numpy(np.float64) if cells.dtype == bool else table.parser(table.names.index(cells.name)).parse(cells)
    )


def _is_numeric(cells: pd.Series) -> bool:
    """A stray word doesn't make a column text. It would drop out of the table's signal unnoticed."""
    if cells.dtype.kind != "O":
        return cells.dtype.kind in "biuf"
    given = cells[~cells.isin(MISSING)].dropna().astype(str)
    return bool(given.str.fullmatch(NUMBER_LIKE).sum() > len(given) / 2)


def _next_starts(starts: np.ndarray) -> np.ndarray:
    """In time, whatever the rows' order. The last interval gets the usual length."""
    known = np.unique(starts[np.isfinite(starts)])
    last = known[-1] + np.median(np.diff(known)) if len(known) > 1 else np.nan
    return np.r_[known, last][np.searchsorted(known, starts, side="right")]


def _trial_labels(rows: pd.DataFrame) -> pd.Index | None:
    return pd.Index(labels(rows.iloc[:, found[0]])) if (found := matches(list(rows), "trial")) else None


def _intervals(
    table: Table, rows: pd.DataFrame, contents: Contents, name: str, config: SpikeDataConfig
) -> pd.DataFrame:
    """With no end, each runs to the next one's start. The spike table's own trials get these columns by number."""
    start, end = (_edge(list(rows), edge) for edge in EDGES)
    starts = _times(table, rows, start, config) if start else np.full(len(rows), np.nan)
    ends = _times(table, rows, end, config) if start and end else _next_starts(starts)
    columns = rows.drop(columns=[start, end, "start", "end"], errors="ignore").reset_index(drop=True)
    own = contents.tables[name]() if name in contents.tables else None
    if own is None or (start and "clock_zero" not in own):
        contents.observed = None if own is not None and "trial" in own else contents.observed
        return pd.DataFrame({"start": starts, "end": ends}).join(columns)
    theirs, ours = _trial_labels(columns), _trial_labels(own)
    if theirs is None or ours is None or not (theirs.is_unique and ours.is_unique):
        raise InputError(f"{table.path} can't be matched to its trials. Give both a `trial` column, without repeats.")
    return own.join(columns.set_axis(theirs).reindex(ours).reset_index(drop=True).drop(columns=own, errors="ignore"))


def _signals(
    tables: list[tuple[str, Table]], source: Source, contents: Contents, config: SpikeDataConfig
) -> Iterator[Signal]:
    """Each numeric column, and under the table's name all of them together."""
    trials = contents.tables["trials"]() if "trials" in contents.tables else pd.DataFrame()
    for name, table in tables:
        rows = _rows(table, source)
        time = list(rows)[matches(list(rows), "time")[0]]
        times = _times(table, rows, time, config)
        if "clock_zero" in trials:
            if (theirs := _trial_labels(rows)) is None or (ours := _trial_labels(trials)) is None or not ours.is_unique:
                raise InputError(f"{table.path} needs a `trial` column, since times start again in each trial.")
            times = times + trials.clock_zero.set_axis(ours).reindex(theirs).to_numpy()
        known = [list(rows)[number] for role in ("trial", "session", "subject") for number in matches(list(rows), role)]
        values = rows[[column for column in rows if column not in (time, *known) and _is_numeric(rows[column])]]
        parts = {f"{name}/{column}": values[column] for column in values} if values.shape[1] > 1 else {}
        for key, cells in ({name: values.squeeze(axis=1)} | parts).items() if values.size else ():
            yield Signal(key, cells.shape, partial(_as_arrays, table, times, cells))


def _as_arrays(table: Table, times: np.ndarray, cells: pd.DataFrame | pd.Series) -> tuple[np.ndarray, np.ndarray]:
    columns = [_numbers(table, column) for _, column in pd.DataFrame(cells).items()]
    return times, np.column_stack(columns).reshape(cells.shape)
