"""Spike tables, with a row for each spike or count: their sessions, units, bins and trials."""

import functools
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd
from natsort import natsorted

from raytrain_neuro.data.files.text import folded, usual_spellings
from raytrain_neuro.data.source import Source
from raytrain_neuro.data.spikes.config import Declaration, SpikeDataConfig
from raytrain_neuro.data.spikes.contents import Columns, Contents, check_units, edges_of
from raytrain_neuro.data.spikes.names import ROLES, first_of
from raytrain_neuro.data.spikes.readers import SpikeSource, side_tables
from raytrain_neuro.data.spikes.readers.spike_columns import (
    SESSION_ROLES,
    ParsedTable,
    RowBlock,
    SpikeColumns,
    open_columns,
    parsed_blocks,
    parsed_table,
)
from raytrain_neuro.data.spikes.spike_times import EDGE_SPIKES, on_grid
from raytrain_neuro.messages import InputError

# Sorters that number units afresh on each channel find only a few there.
UNITS_A_CHANNEL = 10
MAX_ROW_COUNT = 10**5
CONDITIONS = re.compile(
    r"(?i)#.*(cond|stim|block|run|task|orient|direction|angle|contrast|freq|odou?r|image|target|protocol|type)"
)


@dataclass(frozen=True)
class TableSource(SpikeSource):
    """One of a table's sessions. `rows` has it already parsed, and `content` is the file's hash."""

    rows: Path | None = None
    content: bytes = b""
    subject: str = ""
    keeper: ParsedTable | None = field(default=None, compare=False)

    def file_digest(self, path: Path) -> bytes:
        return self.content or super().file_digest(path)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"keeper": None}


def find(path: Path, config: SpikeDataConfig) -> list[SpikeSource]:
    columns, stem = open_columns(path, config), Path(path.name.removesuffix(".gz")).stem
    if columns.time_unit:
        config.ticks_a_second(columns.time_unit)
    if not set(SESSION_ROLES) & set(columns.roles):
        sure = not (columns.wide and config.file_bin_size)
        return [TableSource(stem, (path,), {"format": "spike_table", "session": ["", ""]}, sure=sure)]
    split, content, sources = parsed_table(path, config), Source("").file_digest(path), list[SpikeSource]()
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
        for part, index, times, counts in parsed_blocks(file):
            own, first = slice(first, first + len(part)), first + len(part)
            times, index = _as_spikes(times, index, counts, step) if step else (times, index)
            yield times + shifts[own][index] if shifts.any() else times, unit_of[own][index]

    columns, notes, keeper, file = open_columns(source.files[0], config), list[str](), source.keeper, source.rows
    if file is None or not file.exists():  # It wasn't parsed, or was on another machine.
        file = (keeper := parsed_table(source.files[0], config)).files[tuple(source.options["session"])]
    groups = pd.concat([part for part, *_ in parsed_blocks(file)], ignore_index=True)
    groups = _respelt(groups, ["unit", "site", "region", "quality"])
    units, unit_of = _units(groups, columns, notes)
    declaration = Declaration(config.variables, source.id)
    stated = declaration.spikes[1].time_unit or columns.time_unit
    groups["unit"], ticks = unit_of, config.ticks_a_second(stated or config.time_unit)
    step = _bin_length(groups, next(parsed_blocks(file)), columns, ticks, config, notes)
    groups[["first", "last"]] = _centres(groups[["first", "last"]].to_numpy(), step)
    shifts, trials = _trials(groups, columns.name("trial"), ticks, config, notes)
    contents = Contents(functools.partial(chunks, keeper), units, ticks if columns.time_unit else None, notes=notes)
    contents.regions, contents.subject = list(units.region), source.subject
    contents.applied = {"spikes": bool(columns.table.sheet), "trial_id": not columns.wide}
    contents.applied["file_bin_size"] = math.isclose(step / ticks, config.file_bin_size or -1, rel_tol=1e-3)
    contents.trials = trials
    wanted = (config.intervals or "trials").lower() == "trials" and declaration["trials"].role != "unused"
    if trials is not None and (contents.own_clocks or wanted):
        contents.observed = edges_of(trials)
    taken = {*columns.roles.values(), *columns.wide}
    others = [name for number, name in enumerate(columns.table.names) if name and number not in taken]
    if others and columns.wide and step:
        contents.columns["behavior"] = _behaviour(columns, others, source, step, ticks)
    else:
        others += [role[1:] for role in columns.roles if role[0] == "#"]
        others = [name for name in others if name not in (*units, *(() if trials is None else trials))]
        contents.unused = dict.fromkeys(others, "is a column that describes neither a unit nor a trial")
    return contents


def _behaviour(columns: SpikeColumns, others: list[str], source: SpikeSource, step: float, ticks: float) -> Columns:
    """The columns beside the counts, at the same bins' centres."""

    def read() -> pd.DataFrame:
        times = _centres(table.numbers((rows := table.read())[columns.name("time")]), step)
        return rows[names[:-1]].assign(time_s=times / ticks)

    table = side_tables.as_columns(columns.table, source)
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
    check_units(len(order := keys.unique()))
    order = pd.MultiIndex.from_tuples(natsorted(sorted(order)))
    unit_of = order.get_indexer(keys)
    others = groups.filter(regex="^#|^quality$").astype(str).rename(columns=lambda name: name.removeprefix("#"))
    by_unit = others.mask(others == "").groupby(unit_of)
    units = by_unit.last().loc[:, (by_unit.nunique().max() <= 1) | (others.columns == "quality")]
    return units.assign(region=order.get_level_values(1)).set_axis(order.get_level_values(0)), unit_of


def _bin_length(
    groups: pd.DataFrame,
    block: RowBlock,
    columns: SpikeColumns,
    ticks: float,
    config: SpikeDataConfig,
    notes: list[str],
) -> float:
    """In the table's unit, or 0 if each row is a spike. A count that never varies within a unit is the unit's total."""
    part, _, times, counts = block
    distinct = np.unique(times[np.isfinite(times)])
    steps = np.diff(distinct)
    if counts is None or not (groups.groupby("unit").most.max() > groups.groupby("unit").least.min()).any():
        spare = set(columns.table.names) - {""} - {columns.name(role) for role in columns.roles if role[0] != "#"}
        every_bin = len(times) >= max(100, 0.99 * len(distinct) * max(2, part.unit.nunique()))
        if every_bin and spare and len(steps) and np.ptp(steps) < steps.min() / 10:
            raise InputError(
                f"has a row for every unit at every time, so its rows aren't spikes. If one of {', '.join(spare)} "
                "has spike counts, name it `count`. Rates can't be used."
            )
        return 0.0
    name, steps = columns.name("count") or "its units' columns", steps[steps > 1e-6 * ticks]
    step = float(np.mean(steps[steps < 1.5 * steps.min()])) if len(steps) else config.bin_size * ticks
    factor = max(1, round(config.bin_size * ticks / step))
    if not math.isclose(factor * step, config.bin_size * ticks, rel_tol=1e-3):
        raise InputError(
            f"has counts in {name}, at times {step / ticks:.4g} s apart, which can't make bins of "
            f"{config.bin_size:g} s. Set data.bin_size to a multiple of that. If the times aren't seconds, set "
            "data.time_unit. If each row is one spike, rename that column."
        )
    notes.append(f"Its rows are bins of {config.bin_size / factor:g} s, with the counts in {name}.")
    return config.bin_size * ticks / factor


def _centres(times: np.ndarray, step: float) -> np.ndarray:
    """Of the bins that begin at these times or have them as centres."""
    return (np.floor(times / step + 0.25) + 0.5) * step if step else times


def _as_spikes(
    times: np.ndarray, index: np.ndarray, counts: np.ndarray | None, step: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each count becomes that many spikes at its bin's centre."""
    assert counts is not None
    if len(odd := counts[~((counts >= 0) & (counts <= MAX_ROW_COUNT) & (counts == np.rint(counts)))]):
        raise InputError(
            f"its counts hold {odd[0]:g}, which isn't a number of spikes. Save raw counts, not rates or smoothed "
            "values. For bins that weren't observed, save an .npz file with NaN."
        )
    return np.repeat(_centres(times, step), counts.astype(np.int64)), np.repeat(index, counts.astype(np.int64))


def _extents(groups: pd.DataFrame, key: list[str]) -> pd.DataFrame:
    return groups.groupby(key).agg(first=("first", "min"), last=("last", "max"))


def _length(extents: pd.DataFrame) -> float:
    return float(np.sum(extents["last"] - extents["first"]))


def _on_one_clock(extents: pd.DataFrame) -> bool:
    return _length(extents) <= extents["last"].max() - extents["first"].min()


def _identity(groups: pd.DataFrame, trial_name: str, config: SpikeDataConfig, notes: list[str]) -> list[str]:
    """The columns that tell trials apart. Their numbers may start again in each condition."""
    others = [name for name in groups if name.startswith("#")]
    if config.trial_id:
        return [first_of(others, [name]) or "trial" for name in config.trial_id]
    key = ["trial"]
    for name in sorted(others, key=lambda name: not CONDITIONS.match(name)):
        if _on_one_clock(before := _extents(groups, key)) or groups.groupby("unit")[name].nunique().max() < 2:
            continue
        after = _extents(groups, [name, *key])
        piled = _length(after) > 1.2 * _length(before)
        if piled and not CONDITIONS.match(name):
            raise InputError(
                f"one trial number has spikes at the same times under several values of {name[1:]!r}. If those are "
                f"different trials, set data.trial_id=[{name[1:]}, {trial_name}]. "
                f"If not, set data.trial_id={trial_name}."
            )
        if piled or _on_one_clock(after):
            key.insert(-1, name)
            notes.append(f"Trial numbers start again for each {name[1:]}, so the two together name a trial.")
    return key


def _trials(
    groups: pd.DataFrame, trial_name: str, ticks: float, config: SpikeDataConfig, notes: list[str]
) -> tuple[np.ndarray, pd.DataFrame | None]:
    """What to add to each group's times, and the trials in seconds, if the table has any.

    Trials that all cover the same times have a clock each, and are laid end to end.
    """
    shifts, names = np.zeros(len(groups)), ["trial", *groups.filter(regex="^#")]
    if not (trial_name or config.trial_id):
        return shifts, None
    groups = groups.astype(dict.fromkeys(names, str)).replace({"first": {-np.inf: np.nan}, "last": {np.inf: np.nan}})
    key = _identity(groups, trial_name, config, notes)
    numbered = groups[groups[key[-1]] != ""]
    extents = _extents(numbered, key).dropna().sort_index(key=lambda labels: labels.str.zfill(20))
    if len(extents) < 2:
        return shifts, None
    by_trial = numbered.groupby(key)[[name for name in names if name not in key]]
    trials = by_trial.first().loc[extents.index, by_trial.nunique().max() == 1].reset_index()
    trials = trials.loc[:, (trials != "").any()].rename(columns=lambda name: name.removeprefix("#"))
    trials = trials.loc[:, ~trials.columns.duplicated()].copy()
    for name, cells in trials.items():
        with suppress(ValueError):
            trials[name] = pd.to_numeric(cells)
    exact, seconds = extents.to_numpy() / ticks, _length(extents) / ticks
    edges = on_grid(exact, config.bin_size)
    start, end = edges[:, 0].min(), edges[:, 1].max()
    if seconds <= end - start:
        notes.append("Each trial is taken to run from its first spike to its last.")
        trials = trials.assign(start=edges[:, 0], end=edges[:, 1]).sort_values("start", ignore_index=True)
        return shifts, trials.assign(end=np.fmin(trials.end, trials.start.shift(-1)))
    if len(numbered) < len(groups):
        raise InputError("its times start again in each trial, but some rows have no trial. Fill those in.")
    # A trial runs to the ends that all share, unless its spikes stop too early for that to be chance.
    margin = EDGE_SPIKES * seconds / groups.rows.sum() + config.bin_size
    edges = np.where(np.abs(edges - [start, end]) <= margin, [start, end], edges)
    zeros = np.arange(len(edges)) * (end - start) - start
    notes.append(f"Times start again in each trial. Trials are taken to run from {start:g} s to at most {end:g} s.")
    shifts = zeros[extents.index.get_indexer(groups.set_index(key).index)] * ticks
    return shifts, trials.assign(start=edges[:, 0] + zeros, end=edges[:, 1] + zeros, clock_zero=zeros)
