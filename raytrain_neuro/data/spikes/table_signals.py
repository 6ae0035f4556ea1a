"""The signals in a table: which columns are its clock, which tell animals apart, and which are measurements."""

import re
from collections.abc import Callable, Iterator
from functools import cache, partial

import numpy as np
import pandas as pd

from raytrain_neuro.data.files.spelling import labels
from raytrain_neuro.data.spikes import names
from raytrain_neuro.data.spikes.clocks import as_numbers
from raytrain_neuro.data.spikes.contents import Columns, Lazy, Series, Times
from raytrain_neuro.data.spikes.declaration import Variable
from raytrain_neuro.messages import InputError, suggest

NUMBER = r"(?i)\s*[(+\-\u2212]?[\d\s.,']*\d[.)]?(e[+-]?\d+)?\s*|nan"
MISSING = r"(?i)\s*(#?n/?a|null|none|nan)?\s*"
IDENTITY = re.compile(
    r"(^|_)(track|animal|mouse|rat|subject|individual|identity|instance|object|eye|body_?part|node|keypoint|marker|led"
    r"|cam(era)?|sensor|channel|roi|id)(_?(id|idx|index|name|num(ber)?))?$"
)
MOST_THINGS = 200
# Turns the rows and their times into seconds, where each trial has a clock of its own.
Placing = Callable[[pd.DataFrame, str, np.ndarray], np.ndarray]


def series(
    name: str, table: Columns, declared: Variable, unused: dict[str, str], place: Placing | None
) -> Iterator[Series]:
    """Under the table's name its measurements together, and under "table/column" each column and each x with its y."""
    if (rows := table.read()).empty:
        unused[name] = "is empty"
        return
    for column in (*(declared.columns or ()), *(declared.by or ()), *filter(None, [declared.times])):
        if column not in rows:
            raise InputError(f"{name} has no column {column!r} for data.variables. {suggest(column, list(rows))}")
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
    for thing, own in rows.groupby([np.array(labels(rows[one])) for one in by]) if by else [((), rows)]:
        prefix = "".join(f"/{key}_{one}" if key in numeric else f"/{one}" for key, one in zip(by, thing, strict=True))
        times = {column: _times(table, own, column, place) for column in clocks}
        for key, columns in parts.items() if values else ():
            likelihoods = [names.likelihood_of(column, values) for column in columns]
            yield Series(
                name + prefix + key.removeprefix(name),
                _lazy(table, own, columns),
                times,
                unit=units.pop() if len(units := set(map(names.value_unit, columns))) == 1 else "",
                columns=columns,
                likelihood=_lazy(table, own, list(map(str, likelihoods))) if all(likelihoods) else None,
                min_likelihood=names.usual_cutoff(likelihoods[0]),
                table=name,
            )


def _is_numeric(cells: pd.Series) -> bool:
    """A stray word doesn't make a column text. It would drop out of the table's signal unnoticed."""
    if cells.dtype.kind != "O":
        return cells.dtype.kind in "biuf"
    given = cells.dropna().astype(str)
    given = given[~given.str.fullmatch(MISSING)]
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
    load = cache(lambda: np.column_stack([table.numbers(rows[column]) for column in columns]).reshape(shape))
    return Lazy(shape, np.dtype(np.float64), lambda part: load()[part])


def _times(table: Columns, rows: pd.DataFrame, column: str, place: Placing | None) -> Times:
    ticks = cache(partial(table.numbers, rows[column]))
    if place:
        seconds = cache(lambda: place(rows, column, as_numbers(ticks())))
        return Times(Lazy((len(rows),), np.dtype(np.float64), lambda part: seconds()[part]), of_bins=True)
    unit = "s" if rows[column].dtype.kind in "mM" else names.time_unit(column) or table.time_unit
    return Times(Lazy((len(rows),), np.dtype(np.float64), lambda part: ticks()[part]), unit)
