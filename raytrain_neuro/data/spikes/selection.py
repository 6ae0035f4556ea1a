"""A session's table of units, and which of them the settings keep."""

import re
from collections import Counter

import numpy as np
import pandas as pd

from raytrain_neuro.data.files.spelling import folded, labels
from raytrain_neuro.data.spikes import choices
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.contents import Contents
from raytrain_neuro.messages import InputError

NO_REGION = {"", "none", "nan", "na", "n/a", "null", "unknown", "unspecified", "undefined"}
NOISE = ("noise", "artifact", "artefact")
CURATED = ("group", "cluster_group")


def unit_table(contents: Contents, spikes: np.ndarray, config: SpikeDataConfig) -> pd.DataFrame:
    units, regions = contents.units, contents.regions
    if regions is None:
        column = choices.region_column(list(units), config.region_column)
        regions = labels(units[column]) if column else []
    quality = quality_labels(units)
    ours = pd.DataFrame(
        {
            "region": ["" if folded(name) in NO_REGION else name for name in regions or [""] * len(units)],
            "quality": quality,
            "kept": _by_quality(quality, config.quality, contents.notes),
            "spikes": spikes,
        },
        pd.Index(unique_ids(labels(units.index), contents.notes), name="id"),
    )
    return ours.join(units.drop(columns=ours.columns, errors="ignore").set_axis(ours.index))


def quality_labels(units: pd.DataFrame) -> list[str]:
    """A curator's label stands. Without one, a unit is noise if any column says so, and else has its first label."""
    worded = {name: labels(cells) for name, cells in units.items() if cells.dtype.kind == "O" and _is_flat(cells)}
    said = {name: np.array([folded(label) for label in cells]) for name, cells in worded.items()}
    curated = [name for name in said if name.lower() in CURATED and np.isin(said[name], [*NOISE, "good", "mua"]).any()]
    noisy = [np.isin(cells, NOISE) for cells in said.values()]
    noisy += [
        cells.isin([1, "True", "true"]) for name, cells in units.items() if re.fullmatch("(?i)(is_?)?noise", name)
    ]
    named = [found for name in choices.QUALITY_COLUMNS if (found := choices.first_of(units, [name]))]
    unnamed = [name for name, cells in said.items() if np.isin(cells, NOISE).any()]
    noise = np.where(np.any([np.zeros(len(units)), *noisy], axis=0), "noise", "").tolist()
    columns = [*(worded[name] for name in curated), noise, *(labels(units[name]) for name in [*named, *unnamed])]
    return [next((one for one in row if folded(one) not in ("", "unsorted")), "") for row in zip(*columns, strict=True)]


def _is_flat(cells: pd.Series) -> bool:
    return all(map(pd.api.types.is_scalar, cells))


def unique_ids(unit_ids: list[str], notes: list[str]) -> list[str]:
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
