"""Whether a table has intervals or signals, and which of its columns are edges, clocks, identities and values."""

import re
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import pandas as pd

from raytrain_neuro.data.files.text import MISSING, labels
from raytrain_neuro.data.spikes import names
from raytrain_neuro.data.spikes.clocks import Clock, Conversion, as_numbers
from raytrain_neuro.data.spikes.config import KEYS, TICKS, Declaration, Variable, asking, check_declared_columns
from raytrain_neuro.data.spikes.contents import Columns, Lazy, Series, Times, check_intervals
from raytrain_neuro.data.spikes.signal_evidence import CODES
from raytrain_neuro.messages import InputError

NUMBER = r"(?i)\s*[(+\-\u2212]?[\d\s.,']*\d[.)]?(e[+-]?\d+)?\s*|nan"
IDENTITY = re.compile(
    r"(^|_)(track|animal|mouse|rat|subject|individual|identity|instance|object|eye|body_?part|node|keypoint|marker|led"
    r"|cam(era)?|sensor|channel|roi|id)(_?(id|idx|index|name|num(ber)?))?$"
)
MOST_THINGS = 200
# Turns the rows and their times into seconds, where each trial has a clock of its own.
Placing = Callable[[pd.DataFrame, str, np.ndarray], np.ndarray]


def role(name: str, table: Columns, declared: Variable) -> str | None:
    """Whether it is "intervals" or a "signal", if anything says so."""
    given = declared.given.keys()
    if declared.role or given - set(KEYS["signal"]):
        return "signal" if declared.role == "signal" else "intervals"
    if table.role or given - set(KEYS["intervals"]):
        return table.role or "signal"
    timed = any(names.is_clock(column) and not names.edge(column) for column in table.names)
    if starts := names.starts(table.names):
        # Beside a signal's times, a column may flag or repeat each trial's start.
        repeats = (
            timed and "trial" not in name.lower() and len(table.read()) > 20 * table.read()[starts].nunique().max()
        )
        return "signal" if repeats else "intervals"
    if (numbers := _numbers_in(table)) is not None:
        return "signal" if timed and not numbers.is_unique else "intervals"
    return "intervals" if "trial" in name.lower() else "signal" if timed or declared.rate else None


def _numbers_in(table: Columns) -> pd.Index | None:
    """Its trial numbers. Without that column, it isn't read."""
    return trial_numbers(table.read()) if names.matches(table.names, "trial") else None


def trial_numbers(rows: pd.DataFrame) -> pd.Index | None:
    return pd.Index(labels(rows.iloc[:, found[0]])) if (found := names.matches(list(rows), "trial")) else None


def trial_tables(tables: Mapping[str, Columns], declaration: Declaration) -> list[str]:
    """The likeliest. Several are a doubt."""
    ranks = {}
    for name, table in tables.items():
        told, behaviour = declaration[name].role, bool(names.BEHAVIOUR.search(name))
        if told == "trials" or (not told and _may_be_trials(name, table)):
            ranks[name] = (told == "trials", name.lower() == "trials", not behaviour, "trial" in name.lower())
    return [name for name, rank in ranks.items() if rank == max(ranks.values())]


def _may_be_trials(name: str, table: Columns) -> bool:
    """A table of events has the same trial in one row after another."""
    numbers = None if name.lower() == "trials" else _numbers_in(table)
    repeats = 0 if numbers is None else np.sum(numbers[1:] == numbers[:-1]) / max(1, len(numbers))
    if "trial" in name.lower():
        return repeats <= 0.25
    says_so = numbers is not None or any("trial" in column.lower() for column in names.starts(table.names))
    return says_so and not repeats and not names.BEHAVIOUR.search(name)


def edge_columns(name: str, table: Columns, declared: Variable) -> dict[str, str]:
    """The `start`, with the `end` or the `duration`, as far as the table has them."""
    found = {key: column for key in ("start", "end", "duration") if (column := getattr(declared, key))}
    check_declared_columns(name, found.values(), table.names)
    kinds = {column: names.edge(column) for column in table.names}
    # A stimulus has an onset and an offset too, so those are edges only where there is no start.
    by_onset = kinds[found["start"]] == "onset" if "start" in found else "start" not in kinds.values()
    wanted = [("start", "onset" if by_onset else "start"), *[("end", "offset")] * by_onset]
    for key, kind in (*wanted, ("end", "end"), ("duration", "duration")):
        if key in found or (key != "start" and len(found) != 1):
            continue
        fitting = [column for column in kinds if kinds[column] == kind]
        # The same edge may be given in seconds and in frames.
        fitting = [one for one in fitting if names.time_unit(one) in (None, *TICKS)] or fitting
        if len(fitting) > 1:
            raise asking(name, f"several columns could be its {key}", *(f"{key}: {one}" for one in fitting))
        found |= {key: fitting[0]} if fitting else {}
    return found if "start" in found else {}


def in_seconds(
    name: str, table: Columns, declared: Variable, clock: Clock, notes: list[str]
) -> tuple[pd.DataFrame, Conversion]:
    """`start` and `end` on the spikes' clock, and the other columns as they are."""
    check_intervals(name, table.rows())
    edges, rows = edge_columns(name, table, declared), table.read().reset_index(drop=True)
    others = rows.drop(columns=[edges.get("start"), edges.get("end"), "start", "end"], errors="ignore")
    if not edges:
        return pd.DataFrame({"start": np.nan, "end": np.nan}, rows.index).join(others), Conversion()
    ticks = {key: as_numbers(table.numbers(table.read()[column])) for key, column in edges.items()}
    ticks |= {key: without_codes(ticks[key]) for key in ticks.keys() - {"duration"}}
    units = {key: _unit(rows[column]) or ("s" if table.stated else None) for key, column in edges.items()}
    same_unit = len(set(units.values())) == 1
    if same_unit and "end" in ticks and np.sum(ticks["end"] < ticks["start"]) > len(rows) / 2:
        problem = f"most values of {edges['end']} are before their {edges['start']}"
        raise asking(name, problem, f"duration: {edges['end']}", "start: COLUMN, end: COLUMN")
    if len(rows) > 3 and np.unique(ticks["start"]).size == 1 and np.isfinite(ticks["start"]).all():
        problem = f"every {edges['start']} is the same, so its times aren't on the spikes' clock"
        raise asking(name, problem, "start: COLUMN", "role: unused")
    lasts = ticks.get("end", ticks["start"]) if same_unit else ticks["start"]
    conversion = clock.of_events(name, ticks["start"], lasts, units["start"], declared)
    starts = conversion.seconds(ticks["start"])
    if "end" in ticks:
        own = conversion if same_unit else clock.of_events(name, ticks["end"], ticks["end"], units["end"], declared)
        ends = own.seconds(ticks["end"])
    elif np.any(ticks.get("duration", 0) > 0):  # BIDS gives a moment the duration 0.
        ends = starts + ticks["duration"] / TICKS.get(units["duration"] or "", conversion.ticks)
    else:
        ends = _next_starts(starts)
        notes.append(f"{name} has no end or duration, so each row runs to the next one's start.")
    key = "end" if "end" in edges else "duration"
    if key in edges and not (units[key] or getattr(declared, key)):
        _check_lengths(name, key, edges[key], starts, ends)
    notes += filter(None, [conversion.note])
    return pd.DataFrame({"start": starts, "end": ends}).join(others), conversion


def _unit(times: pd.Series) -> str | None:
    return "s" if times.dtype.kind in "mM" else names.time_unit(str(times.name))


def without_codes(times: np.ndarray) -> np.ndarray:
    """NaN for what rigs write where an event never came: a 0 amid rising times, or a code amid positive ones."""
    coded = np.isin(times, [code for code in CODES if code < 0])
    later = times[times > 0]
    if (times[~coded] < 0).any() or len(later) < 2:
        return times
    rising = len(later) > 3 and (np.diff(later) > 0).all()
    return np.where(coded | (rising & (times == 0) & (np.arange(len(times)) > 0)), np.nan, times)


def _check_lengths(name: str, key: str, column: str, starts: np.ndarray, ends: np.ndarray) -> None:
    """An end or a duration that is in another unit than the starts makes rows that overlap many others, or vanish."""
    lengths, known = (ends - starts)[ends > starts], np.unique(starts[np.isfinite(starts)])
    if len(lengths) and len(known) > 1:
        usual, apart = np.median(lengths), np.ptp(known) / (len(known) - 1)
        if usual > 20 * apart or (key == "duration" and usual < np.median(np.diff(known)) / 1000):
            problem = f"by its {column}, a row lasts {usual:g} s, which doesn't fit starts {apart:g} s apart"
            raise asking(name, f"{problem}. If their units differ, end their names so, as in _ms", f"{key}: {column}")


def _next_starts(starts: np.ndarray) -> np.ndarray:
    """In time, whatever the rows' order. The last interval gets the usual length."""
    known = np.unique(starts[np.isfinite(starts)])
    last = known[-1] + np.median(np.diff(known)) if len(known) > 1 else np.nan
    return np.r_[known, last][np.searchsorted(known, starts, side="right")]


def with_columns(name: str, own: pd.DataFrame, rows: pd.DataFrame) -> pd.DataFrame:
    """The trials that come with the spikes, with a table's columns matched by number."""
    theirs, ours = trial_numbers(rows), trial_numbers(own)
    if theirs is None or ours is None or not (theirs.is_unique and ours.is_unique):
        raise InputError(f"{name} can't be matched to its trials. Give both a `trial` column, without repeats.")
    return own.join(rows.set_axis(theirs).reindex(ours).reset_index(drop=True).drop(columns=own, errors="ignore"))


def series(
    name: str, table: Columns, declared: Variable, unused: dict[str, str], place: Placing | None
) -> Iterator[Series]:
    """Under the table's name its measurements together, and under "table/column" each column and each x with its y."""
    if (rows := table.read()).empty:
        unused[name] = "is empty"
        return
    check_declared_columns(name, [*(declared.columns or ()), *(declared.by or ()), declared.times], list(rows))
    numeric = [column for column in rows if _is_numeric(rows[column])]
    clocks = _clocks(rows, declared)
    by = declared.by if declared.by is not None else _identities(rows, clocks, numeric)
    keys = [rows.columns[n] for role in ("trial", "session", "subject") for n in names.matches(list(rows), role)]
    values = [column for column in numeric if column not in (*clocks[:1], *by, *keys)]
    for column in rows.columns.difference([*values, *clocks, *by]):
        unused[f"{name}/{column}"] = (
            "says what a row belongs to" if column in keys else "is text, and a signal is numbers"
        )
    if not values:
        unused[name] = "has no column of numbers beside its times"
    together = declared.columns or _measurements(rows[[one for one in values if one not in clocks]]) or values
    parts = {name: together} | {f"{name}/{stem}": group for stem, group in names.points(values).items() if stem}
    parts |= {f"{name}/{column}": [column] for column in values if len(values) > 1}
    tracked = names.likelihoods([*values, *together])
    for thing, own in rows.groupby([np.array(labels(rows[one])) for one in by]) if by else [((), rows)]:
        prefix = "".join(f"/{key}_{one}" if key in numeric else f"/{one}" for key, one in zip(by, thing, strict=True))
        times = {column: _times(table, own, column, place) for column in clocks}
        for key, columns in parts.items() if values else ():
            likelihoods = [tracked.get(column, "") for column in columns]
            yield Series(
                name + prefix + key.removeprefix(name),
                _lazy(table, own, columns),
                times,
                unit=units.pop() if len(units := set(map(names.value_unit, columns))) == 1 else "",
                columns=columns,
                likelihood=_lazy(table, own, likelihoods) if all(likelihoods) else None,
                min_likelihood=names.usual_cutoff(likelihoods[0]),
                table=name,
            )


def _is_numeric(cells: pd.Series) -> bool:
    """A stray word doesn't make a column text. It would drop out of the table's signal unnoticed."""
    if cells.dtype.kind != "O":
        return cells.dtype.kind in "biuf"
    given = cells.dropna().astype(str)
    given = given[~given.str.strip().str.lower().isin({*map(str.lower, MISSING)})]
    return bool(given.str.fullmatch(NUMBER).sum() > len(given) / 2)


def _clocks(rows: pd.DataFrame, declared: Variable) -> list[str]:
    """Times outrank frame numbers, unless a rate was declared. A `time_since_reward` starts again, and is no clock."""
    if declared.times:
        return [declared.times]
    found = [column for column in rows if names.is_clock(column) or rows[column].dtype.kind in "mM"]
    for is_better in (
        lambda one: rows[one].dtype.kind != "O",
        lambda one: rows[one].dropna().is_monotonic_increasing and rows[one].nunique() > 1,
        lambda one: (names.time_unit(one) in ("frames", "samples")) == bool(declared.rate),
    ):
        found = list(filter(is_better, found)) or found
    return found


def _identities(rows: pd.DataFrame, clocks: list[str], numeric: list[str]) -> list[str]:
    """Columns whose few values are present at the same times, or take turns from row to row."""
    if not clocks:
        return []
    keys = [clocks[0], *(rows.columns[n] for n in names.matches(list(rows), "trial"))]
    rows, found = rows.sort_values(keys[::-1], kind="stable"), []
    repeats = rows.duplicated(keys).mean()
    for column in rows.columns.drop([*clocks, *keys]):
        if not (named := IDENTITY.search(names.plain_name(column))) and column in numeric:
            continue
        if 1 < (cells := rows[column].astype(str)).nunique() <= min(MOST_THINGS, len(cells) / 10):
            left = rows[keys].assign(_thing=cells).duplicated().mean()
            # A second animal may be in view only briefly.
            told_apart = repeats - left > (0 if named and not left else 0.05)
            found += [column] * bool(told_apart or (named and (cells != cells.shift()).mean() > 0.3))
    return found


def _measurements(rows: pd.DataFrame) -> list[str]:
    """Without counters, flags and a tracker's likelihoods. A point is x, y, z, whatever the file's order."""
    found = [
        column
        for column, cells in rows.items()
        if not (names.is_clock(column) or names.starts([column]) or names.LIKELIHOOD.search(names.plain_name(column)))
        and not re.fullmatch(r"(unnamed|index|level|row)(_\d+)?", names.plain_name(column))
        and (names.coordinate(column) or (cells.nunique() > 2 and not _is_counter(cells)))
    ]
    return names.in_axis_order(found)


def _is_counter(cells: pd.Series) -> bool:
    """It rises by the same whole number, except where a frame was dropped."""
    steps = np.diff(cells.to_numpy(np.float64, na_value=np.nan)) if cells.dtype.kind in "iuf" else np.zeros(0)
    return bool(len(steps) and (step := np.median(steps)) >= 1 and step % 1 == 0 and np.mean(steps == step) > 0.9)


def _lazy(table: Columns, rows: pd.DataFrame, columns: list[str]) -> Lazy:
    shape = (len(rows), len(columns))[: 1 + (len(columns) > 1)]
    return Lazy.loaded_once(
        shape, lambda: np.column_stack([table.numbers(rows[one]) for one in columns]).reshape(shape)
    )


def _times(table: Columns, rows: pd.DataFrame, column: str, place: Placing | None) -> Times:
    def load() -> np.ndarray:
        ticks = table.numbers(rows[column])
        return place(rows, column, as_numbers(ticks)) if place else ticks

    return Times(Lazy.loaded_once((len(rows),), load), None if place else _unit(rows[column]), of_bins=bool(place))
