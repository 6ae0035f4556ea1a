"""Picks a file's region column and interval table: the one that the settings name, or else the usual one."""

import re
from collections.abc import Collection, Iterable, Sequence

from raytrain_neuro.data.session import Split
from raytrain_neuro.errors import InputError, suggest

REGION_COLUMNS = (
    *("region_cosmos", "region", "regions", "brain_region", "brain_area", "area", "location", "brain_location"),
    *("ecephys_structure_acronym", "structure_acronym", "acronym", "structure", "region_beryl", "region_allen"),
)
QUALITY_COLUMNS = ("quality", "cluster_quality", "unit_quality", "cluster_group", "KSLabel", "ks2_label")
SPLIT_NAMES: dict[str, Split] = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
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
    if wanted and columns and not found:
        raise InputError(f"has no column {wanted!r} for data.region_column. {suggest(wanted, set(columns))}")
    return found


def interval_table(
    tables: Collection[str], wanted: str | None, notes: list[str], usual: Sequence[str] = ("trials",)
) -> str | None:
    """The table whose intervals are the trials. None means the whole recording."""
    found = first_of(tables, [wanted] if wanted else usual)
    if found or not tables or (wanted or "").lower() == WHOLE_RECORDING:
        return found
    if wanted:
        known = suggest(wanted, [*tables, WHOLE_RECORDING])
        raise InputError(f"has no interval table {wanted!r} for data.intervals. {known}")
    if others := sorted(set(tables) - {"invalid_times"}):
        notes.append(f"It has no trials, so all of it is used. data.intervals can pick: {', '.join(others[:20])}.")
    return None
