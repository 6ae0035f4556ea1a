"""Chooses data as an experimenter does: by a trial's columns, an event in it, an epoch's tag or a range of time."""

import operator
import re
from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd

from raytrain_neuro.data.spikes import choices, intervals
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.contents import spans
from raytrain_neuro.data.spikes.spelling import folded, labels
from raytrain_neuro.errors import InputError, suggest

CONDITION = re.compile(r"\s*(?P<column>.+?)\s*(?:(?P<sign>[=!<>]=|[=<>])\s*(?P<value>.*?)\s*)?")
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


def meets(trials: pd.DataFrame, condition: str) -> np.ndarray:
    """Whether each trial meets "rewarded", "result = R", "side != left|none" or "contrast >= 0.5"."""
    parts, key = CONDITION.fullmatch(condition), "data.trial_filter"
    if not parts:
        raise InputError(f"{key} has an empty condition. Write one such as `result = R`.")
    values, sign = column(trials, parts["column"], key), parts["sign"]
    if sign in ORDERS:
        try:
            limit = float(parts["value"])
        except ValueError:
            raise InputError(f"{key}: {parts['value']!r} in {condition!r} isn't a number.") from None
        return np.asarray(ORDERS[sign](numbers(values, key), limit))
    found = np.array([_comparable(label) for label in labels(values.astype(object).where(values.notna(), None))])
    if not sign and not set(found) <= {"0", "1", ""}:
        raise InputError(f"{key}: {values.name} isn't true or false. Say which of its values, as in {values.name}=1.")
    wanted = [_comparable(value.strip().strip("\"'")) for value in (parts["value"] if sign else "1").split("|")]
    return np.isin(found, wanted, invert=sign == "!=") & ((found != "") | ("" in wanted))


def filtered(trials: pd.DataFrame, conditions: list[str], notes: list[str]) -> pd.DataFrame:
    kept = trials
    for condition in conditions:
        if not len(kept := kept[meets(kept, condition)]):
            name = re.split("[=!<>]", condition)[0].strip()
            values = ", ".join(sorted(set(labels(column(trials, name, ""))))[:20])
            raise InputError(f"no trial is left by data.trial_filter at {condition!r}. {name} has the values {values}.")
    notes.append(f"data.trial_filter keeps {len(kept)} of {len(trials)} trials.")
    return kept


def aligned(trials: pd.DataFrame, events: np.ndarray, config: SpikeDataConfig, notes: list[str]) -> np.ndarray:
    """The span round each trial's event, or NaN. A trial on a clock of its own can't reach into its neighbours."""
    own_clocks, whole = "clock_zero" in trials, spans(trials)
    if own_clocks and config.align_to not in BOOKKEEPING:
        events = events + trials["clock_zero"].to_numpy()
    windows = events[:, None] + np.array(config.aligned_span)
    if not np.isfinite(events).any():
        raise InputError(f"no trial has a time in {config.align_to}. Choose another data.align_to.")
    length = np.nanmedian(np.r_[whole[:, 1] - whole[:, 0], np.inf])
    if np.mean((events < whole[:, 0] - length) | (events > whole[:, 1] + length)) > 0.5:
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
