"""Finds the columns of a spike table by their names, and parses any layout as a row a spike or a count.

Text is slow to parse, so one pass leaves each session's rows in a file that is quick to read again.
"""

import functools
import pickle
import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from raytrain_neuro.data.files.tables import Table, open_tables, relabelled
from raytrain_neuro.data.files.text import cell_label, folded, plain_name
from raytrain_neuro.data.spikes.config import SpikeDataConfig, TimeUnit
from raytrain_neuro.data.spikes.names import ROLES, matches, named_column, one_of, region_column, spike_time_unit
from raytrain_neuro.data.spikes.readers import NotSpikesError
from raytrain_neuro.messages import InputError

LABELS = ("subject", "session", "trial", "unit", "site", "region", "quality")
UNIT_NAME = re.compile(r"(unit|neuron|cell|cluster|n|u|c|t|tt|spk|sig|ch|chan|channel|elec|nr)_?(id_?)?\d+\w*")
SESSION_ROLES = ["subject", "session"]
MAX_SESSIONS = 10_000
SessionKey = tuple[str, ...]
# Groups of rows with equal labels, and each row's group, time and count.
RowBlock = tuple[pd.DataFrame, np.ndarray, np.ndarray, np.ndarray | None]


def _has_a_unit_column(cells: Sequence[str]) -> bool:
    named = matches(cells, "unit") or (matches(cells, "sort") and matches(cells, "site"))
    return bool(len(cells) < 1000 and matches(cells, "time") and named)


def _unit_columns(cells: Sequence[str], config: SpikeDataConfig) -> list[int]:
    """Where each unit has a column. Beside a time column, data.file_bin_size says that any others are counts."""
    known = {number for role in ("time", "subject", "session", "trial") for number in matches(cells, role)}
    others = [number for number, cell in enumerate(cells) if cell and number not in known]
    named = [number for number in others if UNIT_NAME.fullmatch(plain_name(cells[number]))]
    if config.file_bin_size and matches(cells, "time") and len(others) > 3:
        return named or others
    return named if len(named) > max(1, len(others) / 2) else []


@dataclass(frozen=True)
class SpikeColumns:
    """`roles` has column numbers, by role or else by "#" and the name. `wide` has them where each is one unit's."""

    table: Table
    roles: dict[str, int]
    wide: list[int] = field(default_factory=list)

    def name(self, role: str) -> str:
        return self.table.names[self.roles[role]] if role in self.roles else ""

    @property
    def time_unit(self) -> TimeUnit | None:
        return spike_time_unit(self.name("time") or self.table.names[self.wide[0]])

    def frames(self) -> Iterator[pd.DataFrame]:
        """By line: `time`, perhaps `count`, and a categorical column for each other role."""
        numeric = {role: self.roles[role] for role in ("time", "count") if role in self.roles}
        texts = {role: number for role, number in self.roles.items() if role not in numeric}
        for cells in self.table.frames([*numeric.values(), *self.wide], set(texts.values())):
            rows = pd.DataFrame({role: cells[number] for role, number in numeric.items()}, cells.index, copy=False)
            for role, number in texts.items():
                rows[role] = relabelled(cells[number], lambda names: list(map(cell_label, names)))
            if self.wide:
                value = "count" if numeric else "time"
                rows = rows.iloc[np.tile(np.arange(len(rows)), len(self.wide))]
                units = pd.Categorical([self.table.names[number] for number in self.wide]).repeat(len(cells))
                rows = rows.assign(unit=units, **{value: cells[self.wide].to_numpy().ravel("F")})
                rows = rows if numeric else rows[rows.time.notna()]
            yield rows


def open_columns(path: Path, config: SpikeDataConfig) -> SpikeColumns:
    if not path.stat().st_size:
        raise InputError("is empty. Copy or save it again.")
    tables = open_tables(path, _has_a_unit_column)
    if not (long := bool(tables)):
        tables = open_tables(path, lambda cells: _unit_columns(cells, config))
    if not tables:
        raise NotSpikesError(
            "has no header with a time and a unit column. For a row a spike, name them `time` (in seconds) and `unit`."
            " For a column a unit, of its times or of its counts beside `time`, name those unit_1, unit_2 and so on."
            " If it has trials or behaviour, name it in data.tables."
        )
    sheets = {table.sheet: table for table in tables}
    names = (table := sheets[one_of(sheets, config.spikes_name, "sheets")]).names
    roles = {role: number for role in ROLES if (number := _column(names, role)) is not None}
    if (sort := roles.pop("sort", None)) is not None and "unit" not in roles:
        roles["unit"] = sort
    if not long:
        kept: dict[str, int] = {role: roles[role] for role in ("time", "subject", "session", "trial") if role in roles}
        return SpikeColumns(table, kept, _unit_columns(names, config))
    if region := region_column(names, config.region_column):
        roles["region"] = names.index(region)
    for name in config.trial_id or ():
        found = named_column(names, name, "data.trial_id")
        roles[f"#{found}"] = names.index(found)
    others = [number for number, name in enumerate(names) if name and number not in roles.values()]
    if others:
        # Those with few values may describe trials or units. The rest, such as amplitudes, describe spikes.
        first = next(table.frames(texts=others), pd.DataFrame())
        roles |= {f"#{names[n]}": n for n, cells in first.items() if cells.nunique() <= min(2000, len(cells) / 5)}
    return SpikeColumns(table, roles)


def _column(names: Sequence[str], role: str) -> int | None:
    found = matches(names, role)
    if role == "time":
        found = [number for number in found if spike_time_unit(names[number]) == "s"] or found
    if len(found) > 1 and (role == "time" or len({plain_name(names[number]) for number in found}) == 1):
        raise InputError(f"{' and '.join(repr(names[n]) for n in found)} could each be the {role}. Rename one.")
    return found[0] if found else None


class ParsedTable:
    """A temporary file of blocks for each session."""

    def __init__(self, columns: SpikeColumns) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="raytrain-neuro-", ignore_cleanup_errors=True)
        self.files: dict[SessionKey, Path] = {}
        self.spellings = Counter[SessionKey]()
        for rows in columns.frames():
            self._add(rows, columns)
        if not self.files:
            raise InputError("has a header but no spikes. Copy or save it again.")

    def _add(self, rows: pd.DataFrame, columns: SpikeColumns) -> None:
        for role in ("unit", *SESSION_ROLES):
            if role in rows and (blank := rows[role] == "").any() and (role == "unit" or not blank.all()):
                place = columns.table.place(rows.index[blank][0])
                raise InputError(f"{place}: has no {role}. Fill in {columns.name(role)!r}, or delete the row.")
        groups, group = _grouped(rows)
        groups = groups.assign(**{role: "" for role in LABELS if role not in groups})
        for session, part in groups.groupby(SESSION_ROLES, observed=True):
            self.spellings[session] += part.rows.sum()
            file = self.files.setdefault(tuple(map(folded, session)), Path(self._folder.name, str(len(self.files))))
            if len(self.files) > MAX_SESSIONS:
                raise InputError(f"has more sessions than the limit of {MAX_SESSIONS:,}. Check its session column.")
            (places := np.full(len(groups), -1, np.int32))[part.index] = np.arange(len(part))
            mine = slice(None) if len(part) == len(groups) else np.flatnonzero(places[group] >= 0)
            index = group if len(part) == len(groups) else places[group[mine]]
            counts = rows["count"].to_numpy()[mine] if "count" in rows else None
            with file.open("ab") as stream:
                pickle.dump((part, index, rows.time.to_numpy()[mine], counts), stream, protocol=5)


def _grouped(rows: pd.DataFrame) -> tuple[pd.DataFrame, np.ndarray]:
    """The distinct labels, with the range of their times and counts, and each row's. groupby would take far longer."""
    labels, group = rows.select_dtypes("category"), np.zeros(len(rows), np.int64)
    for _, cells in labels.items():
        group = group * len(cells.cat.categories) + cells.array.codes
        group = pd.factorize(group)[0] if group.max(initial=0) > 4 * len(rows) else group
    sizes = np.bincount(group)
    group, sizes = (np.cumsum(sizes > 0) - 1)[group], sizes[sizes > 0]
    (examples := np.empty(len(sizes), np.int64))[group] = np.arange(len(rows))
    groups = labels.iloc[examples].reset_index(drop=True).assign(rows=sizes)
    for role, names in {"time": ("first", "last"), "count": ("least", "most")}.items():
        for name, extreme in zip(names, (np.fmin, np.fmax), strict=True) if role in rows else ():
            extreme.at(found := np.full(len(sizes), np.nan), group, rows[role].to_numpy())
            groups[name] = found
    return groups, group.astype(np.int32)


@functools.lru_cache(1)
def _parsed(path: Path, modified: int, settings: str) -> ParsedTable:
    return ParsedTable(open_columns(path, SpikeDataConfig.model_validate_json(settings)))


def parsed_table(path: Path, config: SpikeDataConfig) -> ParsedTable:
    keys = {"region_column", "variables", "spikes", "trial_id", "file_bin_size"}
    return _parsed(path, path.stat().st_mtime_ns, config.model_dump_json(include=keys))


def parsed_blocks(file: Any) -> Iterator[RowBlock]:
    with file.open("rb") as stream:
        while stream.peek(1):
            yield pickle.load(stream)
