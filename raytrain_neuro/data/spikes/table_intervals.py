"""Which table has the trials, and which of a table's columns are its intervals' edges."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from raytrain_neuro.data.files.spelling import labels
from raytrain_neuro.data.spikes import limits, names
from raytrain_neuro.data.spikes.clocks import Clock, Reading, as_numbers
from raytrain_neuro.data.spikes.contents import Columns
from raytrain_neuro.data.spikes.declaration import KEYS, Declaration, Variable, asking
from raytrain_neuro.data.spikes.signal_evidence import CODES
from raytrain_neuro.messages import InputError, suggest


def role(name: str, table: Columns, declared: Variable) -> str | None:
    """Whether it is "intervals" or a "signal", if anything says so."""
    given = declared.model_dump(exclude_none=True).keys()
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
    if absent := [column for column in found.values() if column not in table.names]:
        raise InputError(f"{name} has no column {absent[0]!r} for data.variables. {suggest(absent[0], table.names)}")
    kinds = {column: names.edge(column) for column in table.names}
    # A stimulus has an onset and an offset too, so those are edges only where there is no start.
    by_onset = kinds[found["start"]] == "onset" if "start" in found else "start" not in kinds.values()
    wanted = [("start", "onset" if by_onset else "start"), *[("end", "offset")] * by_onset]
    for key, kind in (*wanted, ("end", "end"), ("duration", "duration")):
        if key in found or (key != "start" and len(found) != 1):
            continue
        fitting = [column for column in kinds if kinds[column] == kind]
        # The same edge may be given in seconds and in frames.
        fitting = [one for one in fitting if names.time_unit(one) in (None, *names.TICKS)] or fitting
        if len(fitting) > 1:
            raise asking(name, f"several columns could be its {key}", *(f"{key}: {one}" for one in fitting))
        found |= {key: fitting[0]} if fitting else {}
    return found if "start" in found else {}


def in_seconds(
    name: str, table: Columns, declared: Variable, clock: Clock, notes: list[str]
) -> tuple[pd.DataFrame, Reading]:
    """`start` and `end` on the spikes' clock, and the other columns as they are."""
    limits.check_intervals(name, table.rows())
    edges, rows = edge_columns(name, table, declared), table.read().reset_index(drop=True)
    others = rows.drop(columns=[edges.get("start"), edges.get("end"), "start", "end"], errors="ignore")
    if not edges:
        return pd.DataFrame({"start": np.nan, "end": np.nan}, rows.index).join(others), Reading()
    ticks = {key: as_numbers(table.numbers(table.read()[column])) for key, column in edges.items()}
    ticks |= {key: without_codes(ticks[key]) for key in ticks.keys() - {"duration"}}
    units = {
        key: "s" if rows[column].dtype.kind in "mM" else names.time_unit(column) or table.time_unit
        for key, column in edges.items()
    }
    same_unit = len(set(units.values())) == 1
    if same_unit and "end" in ticks and np.sum(ticks["end"] < ticks["start"]) > len(rows) / 2:
        problem = f"most values of {edges['end']} are before their {edges['start']}"
        raise asking(name, problem, f"duration: {edges['end']}", "start: COLUMN, end: COLUMN")
    if len(rows) > 3 and np.unique(ticks["start"]).size == 1 and np.isfinite(ticks["start"]).all():
        problem = f"every {edges['start']} is the same, so its times aren't on the spikes' clock"
        raise asking(name, problem, "start: COLUMN", "role: unused")
    lasts = ticks.get("end", ticks["start"]) if same_unit else ticks["start"]
    reading = clock.of_events(name, ticks["start"], lasts, units["start"], declared)
    starts = reading.seconds(ticks["start"])
    if "end" in ticks:
        own = reading if same_unit else clock.of_events(name, ticks["end"], ticks["end"], units["end"], declared)
        ends = own.seconds(ticks["end"])
    elif np.any(ticks.get("duration", 0) > 0):  # BIDS gives a moment the duration 0.
        ends = starts + ticks["duration"] / names.TICKS.get(units["duration"] or "", reading.ticks)
    else:
        ends = _next_starts(starts)
        notes.append(f"{name} has no end or duration, so each row runs to the next one's start.")
    key = "end" if "end" in edges else "duration"
    if key in edges and not (units[key] or getattr(declared, key)):
        _check_lengths(name, key, edges[key], starts, ends)
    notes += filter(None, [reading.note])
    return pd.DataFrame({"start": starts, "end": ends}).join(others), reading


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


def joined(name: str, own: pd.DataFrame, rows: pd.DataFrame) -> pd.DataFrame:
    """The trials that come with the spikes, with a table's columns matched by number."""
    theirs, ours = trial_numbers(rows), trial_numbers(own)
    if theirs is None or ours is None or not (theirs.is_unique and ours.is_unique):
        raise InputError(f"{name} can't be matched to its trials. Give both a `trial` column, without repeats.")
    return own.join(rows.set_axis(theirs).reindex(ours).reset_index(drop=True).drop(columns=own, errors="ignore"))
