"""Spike tables. Text is slow to parse, so one pass leaves each session's rows in a file that is quick to reread."""

import functools
import pickle
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from natsort import natsorted

from raytrain_neuro.data.files.spelling import folded, usual_spellings
from raytrain_neuro.data.source import Source
from raytrain_neuro.data.spikes import limits
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.contents import Columns, Contents, spans
from raytrain_neuro.data.spikes.declaration import Declaration
from raytrain_neuro.data.spikes.names import ROLES
from raytrain_neuro.data.spikes.readers import side_tables, table_counts, table_trials
from raytrain_neuro.data.spikes.readers.spike_columns import LABELS, SpikeColumns, open_columns
from raytrain_neuro.data.spikes.sources import SpikeSource
from raytrain_neuro.data.spikes.times import ticks_a_second
from raytrain_neuro.messages import InputError

SESSION_ROLES = ["subject", "session"]
MAX_SESSIONS = 10_000
# Sorters that number units afresh on each channel find only a few there.
UNITS_A_CHANNEL = 10
Label = tuple[str, ...]


@dataclass(frozen=True)
class TableSource(SpikeSource):
    """One of a table's sessions. `rows` has it already parsed, and `content` is the file's hash."""

    rows: Path | None = None
    content: bytes = b""
    subject: str = ""
    keeper: "_Split | None" = field(default=None, compare=False)

    def file_digest(self, path: Path) -> bytes:
        return self.content or super().file_digest(path)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"keeper": None}


class _Split:
    """A file for each session, of (groups, group of each row, times, counts). A group is rows with equal labels."""

    def __init__(self, columns: SpikeColumns) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="raytrain-neuro-", ignore_cleanup_errors=True)
        self.files: dict[Label, Path] = {}
        self.spellings = Counter[Label]()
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
def _split(path: Path, modified: int, settings: str) -> _Split:
    return _Split(open_columns(path, SpikeDataConfig.model_validate_json(settings)))


def _split_of(path: Path, config: SpikeDataConfig) -> _Split:
    keys = {"region_column", "variables", "spikes", "trial_id", "file_bin_size"}
    return _split(path, path.stat().st_mtime_ns, config.model_dump_json(include=keys))


def _blocks(file: Any) -> Iterator[tuple[pd.DataFrame, np.ndarray, np.ndarray, np.ndarray | None]]:
    with file.open("rb") as stream:
        while stream.peek(1):
            yield pickle.load(stream)


def find(path: Path, config: SpikeDataConfig) -> list[Source]:
    columns, stem = open_columns(path, config), Path(path.name.removesuffix(".gz")).stem
    if columns.time_unit:
        ticks_a_second(columns.time_unit, config)
    if not set(SESSION_ROLES) & set(columns.roles):
        sure = not (columns.wide and config.file_bin_size)
        return [TableSource(stem, (path,), {"format": "spike_table", "session": ["", ""]}, sure=sure)]
    split, content, sources = _split_of(path, config), Source("").file_digest(path), list[Source]()
    rows = pd.DataFrame(list(split.spellings), columns=SESSION_ROLES).assign(rows=list(split.spellings.values()))
    sessions = _respelt(rows, SESSION_ROLES)[SESSION_ROLES].drop_duplicates()
    for role in SESSION_ROLES:
        if 0 < np.sum(sessions[role] == "") < len(sessions):
            raise InputError(f"some rows have no {role}. Fill in {columns.name(role)!r} on every row.")
    for subject, session in natsorted(sessions.itertuples(index=False, name=None)):
        name = f"{subject}_{session or stem}" if sessions.subject.nunique() > 1 else session or stem
        options = {"format": "spike_table", "session": (key := [folded(subject), folded(session)])}
        file = split.files[tuple(key)]
        sources.append(TableSource(name, (path,), options, rows=file, content=content, subject=subject, keeper=split))
    return sources


def read(source: TableSource, config: SpikeDataConfig) -> Contents:
    def chunks(keeper: object = None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        first = 0
        for part, index, times, counts in _blocks(file):
            own, first = slice(first, first + len(part)), first + len(part)
            times, index = table_counts.as_spikes(times, index, counts, step) if step else (times, index)
            yield times + shifts[own][index] if shifts.any() else times, unit_of[own][index]

    columns, notes, keeper, file = open_columns(source.files[0], config), list[str](), source.keeper, source.rows
    if file is None or not file.exists():  # It wasn't parsed, or was on another machine.
        file = (keeper := _split_of(source.files[0], config)).files[tuple(source.options["session"])]
    groups = pd.concat([part for part, *_ in _blocks(file)], ignore_index=True)
    groups = _respelt(groups, ["unit", "site", "region", "quality"])
    units, unit_of = _units(groups, columns, notes)
    stated = Declaration(config.variables, source.id).spikes[1].time_unit or columns.time_unit
    groups["unit"], ticks = unit_of, ticks_a_second(stated or config.time_unit, config)
    step = table_counts.bin_length(groups, next(_blocks(file)), columns, ticks, config, notes)
    groups[["first", "last"]] = table_counts.centres(groups[["first", "last"]].to_numpy(), step)
    shifts, trials = table_trials.on_one_clock(groups, columns.name("trial"), ticks, config, notes)
    contents = Contents(functools.partial(chunks, keeper), units, ticks if columns.time_unit else None, notes=notes)
    contents.regions, contents.subject = list(units.region), source.subject
    contents.table_bin_size = step / ticks or None
    contents.used |= {key for key, used in (("spikes", columns.table.sheet), ("trial_id", not columns.wide)) if used}
    contents.trials, wanted = trials, (config.intervals or "trials").lower() == "trials"
    if trials is not None and (
        "clock_zero" in trials or (wanted and Declaration(config.variables, source.id)["trials"].role != "unused")
    ):
        contents.observed = spans(trials)
    taken = {*columns.roles.values(), *columns.wide}
    others = [name for number, name in enumerate(columns.table.names) if name and number not in taken]
    if others and columns.wide and step:
        contents.columns["behavior"] = _behaviour(
            columns, others, side_tables.as_columns(columns.table, source), step, ticks
        )
    else:
        others += [role[1:] for role in columns.roles if role[0] == "#"]
        others = [name for name in others if name not in (*units, *(() if trials is None else trials))]
        contents.unused = dict.fromkeys(others, "is a column that describes neither a unit nor a trial")
    return contents


def _behaviour(columns: SpikeColumns, others: list[str], table: Columns, step: float, ticks: float) -> Columns:
    """The columns beside the counts, at the same bins' centres."""

    def read() -> pd.DataFrame:
        times = table_counts.centres(table.numbers((rows := table.read())[columns.name("time")]), step)
        return rows[names[:-1]].assign(time_s=times / ticks)

    names = [*others, *filter(None, [columns.name("trial")]), "time_s"]
    return replace(table, names=names, read=functools.cache(read), file="", role="signal")


def _respelt(groups: pd.DataFrame, roles: list[str]) -> pd.DataFrame:
    """Each label in its column's usual spelling, so that one "ca1" among the "CA1"s isn't a region of its own."""
    for role in roles:
        uses = groups.rows.groupby(groups[role].astype(str)).sum().to_dict()
        usual = usual_spellings(uses)
        groups[role] = groups[role].astype(str).map({label: usual[folded(label)] for label in uses})
    return groups


def _units(groups: pd.DataFrame, columns: SpikeColumns, notes: list[str]) -> tuple[pd.DataFrame, np.ndarray]:
    """The units, in an order that the rows' order doesn't change, and the unit of each group."""
    ids, site = groups.unit, columns.name("site")
    coded = pd.Series([columns.name("unit").lower()]).str.match(ROLES["sort"][0]).any()
    if coded or (groups[groups.site != ""].groupby("unit").site.nunique() > 1).any():
        by_site = coded or ids.nunique() <= UNITS_A_CHANNEL or not site.lower().startswith(("ch", "electrode"))
        notes.append(
            f"Some units have several values of {site!r}, and {'are split by it' if by_site else 'stay whole'}."
        )
        ids = groups.site + "/" + ids if by_site else ids
    # An id in two regions is two units, while a region written on only some of a unit's rows holds for all of them.
    named = groups.region.mask(groups.region == "").groupby(ids)
    regions = groups.region.where(named.transform("nunique") > 1, named.transform("first")).fillna("")
    keys = pd.MultiIndex.from_arrays([ids, regions])
    limits.check_units(len(order := keys.unique()))
    order = pd.MultiIndex.from_tuples(natsorted(sorted(order)))
    unit_of = order.get_indexer(keys)
    others = groups.filter(regex="^#|^quality$").astype(str).rename(columns=lambda name: name.removeprefix("#"))
    by_unit = others.mask(others == "").groupby(unit_of)
    units = by_unit.last().loc[:, (by_unit.nunique().max() <= 1) | (others.columns == "quality")]
    return units.assign(region=order.get_level_values(1)).set_axis(order.get_level_values(0)), unit_of
