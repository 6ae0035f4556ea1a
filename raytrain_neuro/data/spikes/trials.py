"""Chooses data as an experimenter does: by a trial's columns, an event in it, an epoch's tag or a range of time."""

import operator
import re
from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd

from raytrain_neuro.data.files.spelling import folded, labels
from raytrain_neuro.data.spikes import choices, intervals
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.contents import spans
from raytrain_neuro.messages import InputError, suggest

CONDITION = re.compile(r"\s*(?P<column>.+?)\s*(?:(?P<sign>[=!<>]=|[=<>])\s*(?P<value>.*?)\s*)?")
NUMBER = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf)", re.IGNORECASE)
FILTER = "data.trial_filter"
ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
TRUTHS = {"true": "1", "false": "0"}
TAG_COLUMNS = ("tags", "tag", "label", "state", "epoch", "name")
BOOKKEEPING = ("start", "end", "clock_zero")
Tables = Mapping[str, Callable[[], pd.DataFrame]]


def trial_columns(trials: pd.DataFrame) -> list[str]:
    return [name for name in trials if name not in BOOKKEEPING]


def column(trials: pd.DataFrame, name: str, key: str) -> pd.Series:
    if (found := choices.first_of(trials, [name])) is None:
        known = trial_columns(trials)
        offer = suggest(name, known) if known else "`inspect` lists its tables, and data.intervals picks one."
        raise InputError(f"has no trial column {name!r} for {key}. {offer}")
    return trials[found]


def numbers(values: pd.Series, key: str) -> np.ndarray:
    try:
        return values.replace("", None).to_numpy(np.float64, na_value=np.nan)
    except (ValueError, TypeError) as error:
        raise InputError(f"{key} needs a number for each trial, but the column {values.name!r} has {error}.") from error


def _comparable(label: str) -> str:
    """The same for 1, 1.0 and True, and for every spelling of a word."""
    text = TRUTHS.get(folded(label), folded(label))
    return f"{float(text):.6g}" if re.fullmatch(r"[+-]?(\d+\.\d*|\.\d+|\d{1,6})(e[+-]?\d+)?", text) else text


def _texts(values: pd.Series) -> np.ndarray:
    return np.array([_comparable(label) for label in labels(values.astype(object).where(values.notna(), None))])


def _parts(condition: str) -> tuple[str, str, str]:
    if not (parts := CONDITION.fullmatch(condition)):
        raise InputError(f"{FILTER} has an empty condition. Write one such as `result = R`.")
    return parts["column"].strip("`"), parts["sign"] or "", parts["value"] or ""


def _other_column(trials: pd.DataFrame, condition: str) -> pd.Series | None:
    """The column that the right side names. Quotes make it a value, and backticks a column."""
    name, sign, value = _parts(condition)
    if re.fullmatch("`.+`", value):
        return column(trials, value[1:-1], FILTER)
    names = trial_columns(trials) if sign not in ORDERS else list(trials)
    if not re.fullmatch(r"[^\W\d][^|\"']*", value) or not (found := choices.first_of(names, [value])):
        return None
    if _comparable(value) in _texts(column(trials, name, FILTER)):
        raise InputError(
            f"{FILTER}: {value} in {condition!r} is both a trial column and a value of {name}. "
            f'Write `{value}` for the column, or "{value}" for the value.'
        )
    return trials[found]


def named_values(condition: str) -> list[str]:
    """What a condition may test a column for equality with."""
    _, sign, value = _parts(condition)
    return [one.strip().strip("\"'") for one in value.split("|")] if sign and sign not in ORDERS else []


def absent_values(trials: pd.DataFrame, condition: str) -> list[str]:
    """Those that a condition names and no trial has. Any column may have missing values, so "" is never one."""
    if _other_column(trials, condition) is not None:
        return []
    found = {"", "nan", *_texts(column(trials, _parts(condition)[0], FILTER))}
    return [value for value in named_values(condition) if _comparable(value) not in found]


def meets(trials: pd.DataFrame, condition: str) -> np.ndarray:
    """Whether each trial meets "rewarded", "result = R", "side != left|none", "contrast >= 0.5" or "left > right"."""
    name, sign, value = _parts(condition)
    values, other = column(trials, name, FILTER), _other_column(trials, condition)
    if sign in ORDERS:
        if other is None and not NUMBER.fullmatch(value):
            offer = suggest(value, trial_columns(trials))
            raise InputError(f"{FILTER}: {value!r} in {condition!r} isn't a number or a trial column. {offer}")
        return np.asarray(
            ORDERS[sign](numbers(values, FILTER), float(value) if other is None else numbers(other, FILTER))
        )
    found = _texts(values)
    if other is not None:
        return np.asarray(((found == (theirs := _texts(other))) != (sign == "!=")) & (found != "") & (theirs != ""))
    if not sign and not set(found) <= {"0", "1", ""}:
        raise InputError(
            f"{FILTER}: {values.name} isn't true or false. Say which of its values, as in {values.name}=1."
        )
    wanted = [_comparable(one) for one in named_values(condition) or ["1"]]
    if pd.api.types.is_numeric_dtype(values):
        wanted = ["" if one == "nan" else one for one in wanted]
        if words := [one for one in wanted if one and not NUMBER.fullmatch(one)]:
            raise InputError(
                f"{FILTER}: {values.name} has numbers, and {words[0]!r} in {condition!r} isn't a number or a trial "
                f"column. {suggest(words[0], trial_columns(trials))}"
            )
    return np.isin(found, wanted, invert=sign == "!=") & ((found != "") | ("" in wanted and sign != "!="))


def filtered(trials: pd.DataFrame, conditions: list[str], notes: list[str]) -> pd.DataFrame:
    kept = np.ones(len(trials), bool)
    for condition in conditions:
        kept &= meets(trials, condition)
        if not kept.any():
            name = _parts(condition)[0]
            values = ", ".join(sorted(set(labels(column(trials, name, ""))))[:20])
            raise InputError(f"no trial is left by {FILTER} at {condition!r}. {name} has the values {values}.")
        if absent := absent_values(trials, condition):
            notes.append(f"No trial has the value {absent[0]!r} that {condition!r} names.")
    notes.append(f"{FILTER} keeps {kept.sum()} of {len(trials)} trials.")
    return trials[kept]


def lie_far(events: np.ndarray, edges: np.ndarray) -> bool:
    length = np.nanmedian(np.r_[edges[:, 1] - edges[:, 0], np.inf])
    return bool(np.mean((events < edges[:, 0] - length) | (events > edges[:, 1] + length)) > 0.5)


def aligned(trials: pd.DataFrame, events: np.ndarray, config: SpikeDataConfig, notes: list[str]) -> np.ndarray:
    """The span round each trial's event, or NaN. A trial on a clock of its own can't reach into its neighbours."""
    own_clocks, whole = "clock_zero" in trials, spans(trials)
    if own_clocks and config.align_to not in BOOKKEEPING:
        events = events + trials["clock_zero"].to_numpy()
    windows = events[:, None] + np.array(config.aligned_span)
    if not np.isfinite(events).any():
        raise InputError(f"no trial has a time in {config.align_to}. Choose another data.align_to.")
    if lie_far(events, whole):
        raise InputError(
            f"the values of {config.align_to} lie far from their trials, so they aren't times on the spikes' clock. "
            "Choose another data.align_to, or add each trial's start to them."
        )
    if missing := int(np.sum(~np.isfinite(events))):
        notes.append(f"{missing} of {len(events)} trials are left out: they have no {config.align_to}.")
    return np.clip(windows, whole[:, :1], whole[:, 1:]) if own_clocks else windows


def _tagged(table: pd.DataFrame) -> dict[str, np.ndarray]:
    tags = table[name].explode().dropna() if (name := choices.first_of(table, TAG_COLUMNS)) else pd.Series()
    return {str(tag): spans(table.loc[rows.index]) for tag, rows in tags.groupby(np.array(labels(tags))) if tag}


def epoch_tags(tables: Tables) -> dict[str, np.ndarray]:
    """The intervals of each tag in the file's table of epochs."""
    return _tagged(tables[name]()) if (name := choices.first_of(tables, ["epochs", "states", "blocks"])) else {}


def epochs(tables: Tables, wanted: list[str]) -> np.ndarray:
    """The time that has any of these tags, or that lies in an interval table of such a name."""
    tags, found = epoch_tags(tables), []
    for name in wanted:
        if tag := choices.first_of(tags, [name]):
            found.append(tags[tag])
        elif table := choices.first_of(tables, [name]):
            found.append(spans(tables[table]()))
        else:
            offer = suggest(name, [*tags, *tables]) if tables else "It has no epochs, but data.time_range needs none."
            raise InputError(f"has no epoch {name!r} for data.epochs. {offer}")
    return intervals.merge(np.concatenate(found))
