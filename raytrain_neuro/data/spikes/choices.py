"""Picks a file's region column and interval table: the one that the settings name, or else the usual one."""

import re
from collections.abc import Collection, Iterable

from raytrain_neuro.data.session import Split
from raytrain_neuro.messages import InputError, suggest

REGION_COLUMNS = (
    *("region_cosmos", "region", "regions", "brain_region", "brain_area", "area", "location", "brain_location"),
    *("ecephys_structure_acronym", "structure_acronym", "acronym", "structure", "region_beryl", "region_allen"),
)
QUALITY_COLUMNS = ("quality", "cluster_quality", "unit_quality", "cluster_group", "KSLabel", "ks2_label")
SPLIT_NAMES: dict[str, Split] = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
TRIAL_TABLES = ("task_aligned_intervals/domain", "trials")
WHOLE_RECORDING = "all"


def first_of(present: Iterable[str], wanted: Iterable[str]) -> str | None:
    """The first of `wanted` that is present, as the file spells it. Case and punctuation don't matter."""
    names = list(present)
    spellings = {_letters(name): name for name in reversed(names)}
    for name in wanted:
        if name in names or _letters(name) in spellings:
            return name if name in names else spellings[_letters(name)]
    return None


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def region_column(columns: Collection[str], wanted: str | None) -> str | None:
    found = first_of(columns, [wanted] if wanted else REGION_COLUMNS)
    if wanted and len(columns) and not found:
        raise InputError(f"has no column {wanted!r} for data.region_column. {suggest(wanted, set(columns))}")
    return found


def interval_table(tables: Collection[str], usual: str | None, wanted: str | None, notes: list[str]) -> str | None:
    """The table whose intervals are the trials. None means the whole recording."""
    found = first_of(tables, [wanted]) if wanted else usual
    if found or (wanted or "").lower() == WHOLE_RECORDING:
        return found
    if wanted:
        known = suggest(wanted, [*tables, WHOLE_RECORDING]) if tables else "It has none, so leave that key out."
        raise InputError(f"has no interval table {wanted!r} for data.intervals. {known}")
    if others := sorted(name for name in tables if name != "invalid_times" and not name.endswith("domain")):
        notes.append(f"It has no trials, so all of it is used. data.intervals can pick: {', '.join(others[:20])}.")
    return None


def one_of(candidates: Collection[str], wanted: str | None, kind: str) -> str:
    """The part of a file that holds its spikes. `kind` is what the parts are, in the plural."""
    found = first_of(candidates, [wanted] if wanted else [])
    if not found and (len(candidates) > 1 or (wanted and any(candidates))):
        problem = f"has no {wanted!r} among its {kind}" if wanted else f"has several {kind} that could be the spikes"
        raise InputError(f"{problem}. Set data.spikes to one of: {', '.join(sorted(candidates)[:20])}.")
    return found or next(iter(candidates))
