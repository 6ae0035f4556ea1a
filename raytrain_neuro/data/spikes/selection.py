"""Chooses data as an experimenter does: units by quality and rate, and trials by a column, an event or an epoch."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress

import numpy as np
import pandas as pd

from raytrain_neuro.data.files.text import folded, labels
from raytrain_neuro.data.spikes import intervals
from raytrain_neuro.data.spikes.config import DEFAULT_WINDOW, SpikeDataConfig
from raytrain_neuro.data.spikes.contents import Contents, edges_of
from raytrain_neuro.data.spikes.expressions import Expression, Operand
from raytrain_neuro.data.spikes.names import NO_REGION, QUALITY_COLUMNS, first_of, region_column
from raytrain_neuro.messages import InputError, suggest

NOISE = ("noise", "artifact", "artefact")
CURATED = ("group", "cluster_group")
TAG_COLUMNS = ("tags", "tag", "label", "state", "epoch", "name")
BOOKKEEPING = ("start", "end", "clock_zero")
Tables = Mapping[str, Callable[[], pd.DataFrame]]


def unit_table(contents: Contents, spikes: np.ndarray, config: SpikeDataConfig) -> pd.DataFrame:
    units, regions = contents.units, contents.regions
    if regions is None:
        column = region_column(list(units), config.region_column)
        regions = labels(units[column]) if column else []
    quality = quality_labels(units)
    ours = pd.DataFrame(
        {
            "region": ["" if folded(name) in NO_REGION else name for name in regions or [""] * len(units)],
            "quality": quality,
            "kept": _by_quality(quality, config.quality, contents.notes),
            "spikes": spikes,
        },
        pd.Index(_unique_ids(labels(units.index), contents.notes), name="id"),
    )
    table = ours.join(units.drop(columns=ours.columns, errors="ignore").set_axis(ours.index))
    if config.unit_filter:
        chosen = meeting(unit_columns(table[table.kept]), config.unit_filter, "unit", contents.notes)[0]
        table.loc[table.kept, "kept"] = chosen
    return table


def quality_labels(units: pd.DataFrame) -> list[str]:
    """A curator's label stands. Without one, a unit is noise if any column says so, and else has its first label."""
    worded = {name: labels(cells) for name, cells in units.items() if cells.dtype.kind == "O" and _is_flat(cells)}
    said = {name: np.array([folded(label) for label in cells]) for name, cells in worded.items()}
    curated = [name for name in said if name.lower() in CURATED and np.isin(said[name], [*NOISE, "good", "mua"]).any()]
    noisy = [np.isin(cells, NOISE) for cells in said.values()]
    noisy += [
        cells.isin([1, "True", "true"]) for name, cells in units.items() if re.fullmatch("(?i)(is_?)?noise", name)
    ]
    named = [found for name in QUALITY_COLUMNS if (found := first_of(units, [name]))]
    unnamed = [name for name, cells in said.items() if np.isin(cells, NOISE).any()]
    noise = np.where(np.any([np.zeros(len(units)), *noisy], axis=0), "noise", "").tolist()
    columns = [*(worded[name] for name in curated), noise, *(labels(units[name]) for name in [*named, *unnamed])]
    return [next((one for one in row if folded(one) not in ("", "unsorted")), "") for row in zip(*columns, strict=True)]


def _is_flat(cells: pd.Series) -> bool:
    return all(map(pd.api.types.is_scalar, cells))


def _unique_ids(unit_ids: list[str], notes: list[str]) -> list[str]:
    """The ids, with a repeated "7" going on as "7#2", "7#3"."""
    taken, seen = set(unit_ids), Counter[str]()
    unique = []
    for unit in unit_ids:
        seen[unit] += 1
        while seen[unit] > 1 and f"{unit}#{seen[unit]}" in taken:
            seen[unit] += 1
        unique.append(unit if seen[unit] == 1 else f"{unit}#{seen[unit]}")
    if renamed := [new for new, old in zip(unique, unit_ids, strict=True) if new != old]:
        notes.append(f"Repeated unit ids stay separate units, named like {renamed[0]} ({len(renamed)} in all).")
    return unique


def _by_quality(quality: list[str], wanted: list[str] | None, notes: list[str]) -> np.ndarray:
    """Whether each unit has a wanted label. By default, any but noise."""
    found = np.array([folded(label) for label in quality], str)
    if not any(quality):
        if wanted:
            notes.append("It has no quality labels, so data.quality keeps all its units.")
        return np.ones(len(found), bool)
    kept = np.isin(found, [folded(label) for label in wanted]) if wanted else found != "noise"
    if not kept.any():
        known = ", ".join(sorted(set(found) - {""})[:20])
        raise InputError(f"no unit has a wanted quality label. Set data.quality to some of: {known}.")
    if not kept.all():
        dropped = ", ".join(sorted({label or "unlabelled" for label in found[~kept]})[:20])
        notes.append(f"data.quality leaves out {np.sum(~kept)} of {len(kept)} units ({dropped}).")
    return kept


def by_rate(units: np.ndarray, rates: np.ndarray, min_rate: float, notes: list[str]) -> np.ndarray:
    """Those of `units` that fire at `min_rate` or more. `rates` has every unit of the file, in Hz."""
    kept = units[rates[units] >= min_rate * (1 - 1e-9)]
    if not len(kept):
        raise InputError(
            f"no unit fires at {min_rate:g} Hz in the training split; the busiest has {rates[units].max():.3g} Hz. "
            "Lower data.min_rate."
        )
    if len(kept) < len(units):
        notes.append(f"data.min_rate leaves out {len(units) - len(kept)} of {len(units)} units.")
    return kept


def trial_columns(trials: pd.DataFrame) -> list[str]:
    return [name for name in trials if name not in BOOKKEEPING]


def column(trials: pd.DataFrame, name: str, key: str) -> pd.Series:
    if (found := first_of(trials, [name])) is None:
        known = trial_columns(trials)
        offer = suggest(name, known) if known else "`inspect` lists its tables, and data.intervals picks one."
        raise InputError(f"has no trial column {name!r} for {key}. {offer}")
    return trials[found]


def numbers(values: pd.Series, key: str) -> np.ndarray:
    try:
        return values.replace("", None).to_numpy(np.float64, na_value=np.nan)
    except (ValueError, TypeError) as error:
        raise InputError(f"{key} needs a number for each trial, but the column {values.name!r} has {error}.") from error


def cell_labels(cells: pd.Series) -> list[str]:
    """As text, which is empty for a missing cell of any type."""
    return labels(cells.astype(object).where(cells.notna(), None))


def operand(cells: pd.Series) -> Operand:
    """A table's column, whose cells may be lists of numbers."""
    cells, name = cells.infer_objects(), str(cells.name)
    cells = cells.astype(str).astype(float) if cells.dtype == np.float32 else cells  # Or 0.6 would be above 0.6.
    if pd.api.types.is_numeric_dtype(cells):
        return Operand(cells.to_numpy(np.float64, na_value=np.nan)[:, None], name)
    if _is_flat(cells):
        return Operand(np.array(cell_labels(cells), str)[:, None], name)
    try:
        return Operand(np.array(cells.tolist(), np.float64).reshape(len(cells), -1), name)
    except ValueError:
        raise InputError(f"{name} has lists that aren't equally many numbers.") from None


def meeting(table: pd.DataFrame, conditions: list[str], row: str, notes: list[str]) -> tuple[np.ndarray, list[str]]:
    """Which rows, each a "trial" or a "unit", meet all the conditions, and the values in those that no row has."""
    key, kept, absent = f"data.{row}_filter", np.ones(len(table), bool), []
    for condition in conditions:
        expression = Expression(condition, list(table), lambda name: operand(table[name]), key, f"{row} column")
        kept &= expression.truths(expression.evaluate())[:, 0] == 1
        if not kept.any():
            values = ", ".join(sorted(set(cell_labels(table[name := expression.used[0]].explode())))[:20])
            raise InputError(f"no {row} is left by {key} at {condition!r}. {name} has the values {values}.")
        notes += [f"No {row} has the value {one!r} that {condition!r} names." for one in expression.absent[:1]]
        absent += expression.absent
    notes.append(f"{key} keeps {kept.sum()} of {len(table)} {row}s.")
    return kept, absent


def unit_columns(units: pd.DataFrame) -> pd.DataFrame:
    """Those that a filter may name. The number of spikes includes the test split's, so data.min_rate is for that."""
    return units.drop(columns=["kept", "spikes", "id"], errors="ignore").reset_index()


def lie_far(events: np.ndarray, edges: np.ndarray) -> bool:
    length = np.nanmedian(np.r_[edges[:, 1] - edges[:, 0], np.inf])
    return bool(np.mean((events < edges[:, 0] - length) | (events > edges[:, 1] + length)) > 0.5)


def aligned(trials: pd.DataFrame, events: np.ndarray, config: SpikeDataConfig, notes: list[str]) -> np.ndarray:
    """The span round each trial's event, or NaN. A trial on a clock of its own can't reach into its neighbours."""
    own_clocks, whole = "clock_zero" in trials, edges_of(trials)
    if own_clocks and config.align_to not in BOOKKEEPING:
        events = events + trials["clock_zero"].to_numpy()
    windows = events[:, None] + np.array(config.align_window or [0.0, config.window or DEFAULT_WINDOW])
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


def _epoch_tags(tables: Tables) -> dict[str, np.ndarray]:
    """The intervals of each tag in the file's table of epochs."""
    table = tables[name]() if (name := first_of(tables, ["epochs", "states", "blocks"])) else pd.DataFrame()
    tags = table[name].explode().dropna() if (name := first_of(table, TAG_COLUMNS)) else pd.Series()
    return {str(tag): edges_of(table.loc[rows.index]) for tag, rows in tags.groupby(np.array(labels(tags))) if tag}


def epochs(tables: Tables, wanted: list[str]) -> np.ndarray:
    """The time that has any of these tags, or that lies in an interval table of such a name."""
    tags, found = _epoch_tags(tables), []
    for name in wanted:
        if tag := first_of(tags, [name]):
            found.append(tags[tag])
        elif table := first_of(tables, [name]):
            found.append(edges_of(tables[table]()))
        else:
            offer = suggest(name, [*tags, *tables]) if tables else "It has no epochs, but data.time_range needs none."
            raise InputError(f"has no epoch {name!r} for data.epochs. {offer}")
    return intervals.merge(np.concatenate(found))


def chosen_time(observed: np.ndarray, tables: Tables, config: SpikeDataConfig, notes: list[str]) -> np.ndarray:
    chosen = observed
    if config.epochs:
        chosen = intervals.intersect(chosen, epochs(tables, config.epochs))
    else:
        with suppress(InputError):  # They aren't used, so a doubt about them stops nothing.
            if len(tags := list(_epoch_tags(tables))) > 1:
                notes.append(f"All its epochs are used together. data.epochs can pick: {', '.join(tags[:20])}.")
    if config.time_range:
        chosen = intervals.intersect(chosen, np.array([config.time_range]))
    if len(observed) and not len(chosen):
        raise InputError(
            f"was recorded from {observed[0, 0]:g} to {observed[-1, 1]:g} s, and data.time_range and data.epochs "
            "leave none of that. Widen them."
        )
    return chosen
