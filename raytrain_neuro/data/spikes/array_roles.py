"""Sorts the named arrays of an .npz file, a MATLAB file or a dict into unit columns, tables and signals."""

import math
import re
from collections.abc import Mapping
from functools import cache, partial

import numpy as np
import pandas as pd

from raytrain_neuro.data.files.text import labels
from raytrain_neuro.data.spikes import names
from raytrain_neuro.data.spikes.config import Declaration, Variable
from raytrain_neuro.data.spikes.contents import (
    Array,
    Columns,
    Contents,
    FileCounts,
    Lazy,
    Series,
    Times,
    frame,
    on_bins,
    small,
)
from raytrain_neuro.messages import InputError, suggest

# Arrays this long don't have the same length by chance.
SHARED_LENGTH = 100
BIN_PLACES = re.compile(r"(time_?)?bins?_?(edges|cent(er|re)s?|starts?)?|edges")
UNPLACED = (
    "has no times of its length, nor a value for each trial or unit. Save {0}_timestamps beside it, or give its role, "
    "times or rate in data.variables"
)


def sort(contents: Contents, declaration: Declaration, region_column: str | None) -> None:
    """Moves `contents.arrays` to its `units`, `trials`, `columns` and `series`, or lists them as unused.

    Each step takes what it recognises from those that are `left`: tables, then signals, then single columns.
    """
    left = _usable(contents, declaration)
    counts = contents.spikes if isinstance(contents.spikes, FileCounts) else None
    bins = counts.shape[:-1] if counts else ()
    if of_bins := len(bins) == 1 and _bin_times(left, bins[0], declaration):
        contents.bin_times = np.ravel(left[of_bins][:])[: bins[0]]
    tables = {} if len(bins) == 2 else _tables(left, declaration)
    own = tables.get("trials", {})
    trials = bins[0] if len(bins) == 2 else next((one.shape[0] for one in own.values()), None)
    series, used = _signals(contents, left, declaration, bins, trials)
    left = {name: array for name, array in left.items() if name not in used and name != of_bins}

    of_trials, of_units = _columns(left, "trials", trials), _columns(left, "units", len(contents.units))
    of_trials = {name: key for name, key in of_trials.items() if name not in (*own, "start", "end")}
    contents.units = frame({name: small(left[key]) for name, key in of_units.items()}, contents.units.index)
    if counts and len(bins) == 2:
        contents.trials = counts.trials().join(frame({name: small(left[key]) for name, key in of_trials.items()}))
    else:
        own |= {name: left[key] for name, key in of_trials.items()}
    contents.columns |= {name: _table(columns, of_trials=name == "trials") for name, columns in tables.items()}
    contents.series = lambda: series
    if unplaced := [name for name in left if name not in (*of_trials.values(), *of_units.values())]:
        contents.notes.append(f"It has arrays that aren't used: {', '.join(unplaced[:10])}. `inspect` says why.")
        contents.unused |= {name: UNPLACED.format(name) for name in unplaced}

    if names.first_of(of_units, [region_column] if region_column else names.REGION_COLUMNS):
        contents.regions = contents.regions if contents.regions and not region_column else None
    elif region_column and contents.regions and not names.first_of(["regions"], [region_column]):
        contents.applied["region_column"] = False
        contents.notes.append(f"It has no {region_column} for data.region_column, so `regions` is used.")


def _usable(contents: Contents, declaration: Declaration) -> dict[str, Array]:
    arrays = {key: one for each in (contents.arrays or {}).items() for key, one in _fields(*each).items()}
    unused = {}
    for name, array in arrays.items():
        if "unused" in (declaration[name].role, declaration[_group(name)].role):
            unused[name] = "is declared unused"
        elif not isinstance(array, np.ndarray) and array.dtype.hasobject:
            unused[name] = "holds Python objects, which are never unpickled"
        elif not array.shape or not math.prod(array.shape):
            unused[name] = "is empty" if array.shape else "is a single value"
    contents.unused |= unused
    return {name: array for name, array in arrays.items() if name not in unused}


def _fields(name: str, array: Array) -> dict[str, Array]:
    """A structured array, as `DataFrame.to_records` makes, is a struct."""

    def field(key: str) -> Lazy:
        return Lazy((*array.shape, *array.dtype[key].shape), array.dtype[key].base, lambda rows: array[rows][key])

    return {f"{name}/{key}": field(key) for key in array.dtype.names or ()} or {name: array}


def _bin_times(arrays: Mapping[str, Array], bins: int, declaration: Declaration) -> str | None:
    """The array that has them. It may have the bins' edges, of which there is one more."""
    for name in sorted(arrays, key=lambda one: names.time_unit(one) == "frames"):
        array, owner = arrays[name], names.clock_owner(name)
        named = BIN_PLACES.fullmatch(owner) or (names.is_clock(name) and owner in ("", "counts", "spike", "spikes"))
        fits = math.prod(array.shape) - bins in (0, 1) and array.dtype.kind in "iufmM"
        if named and fits and declaration[name].role != "signal":
            return name
    return None


def _group(name: str) -> str:
    return name.rpartition("/")[0]


def _leaf(name: str) -> str:
    return name.rpartition("/")[2]


def _table(columns: Mapping[str, Array], *, of_trials: bool = False) -> Columns:
    @cache
    def read() -> pd.DataFrame:
        return frame({name: small(one) if of_trials else one[:] for name, one in columns.items()}).infer_objects()

    return Columns(list(columns), read, rows=lambda: max(array.shape[0] for array in columns.values()))


def _split(matrix: Array, columns: list[str]) -> dict[str, Array]:
    """Its columns by name. One that was saved with a row for each is turned round."""
    turned = matrix.shape[1] != len(columns)
    load = cache(lambda: matrix[:].T if turned else matrix[:])

    def column(place: int, rows: slice) -> np.ndarray:
        return np.asarray(load()[rows, place])

    return {name: Lazy((matrix.shape[turned],), matrix.dtype, partial(column, n)) for n, name in enumerate(columns)}


def _tables(left: dict[str, Array], declaration: Declaration) -> dict[str, dict[str, Array]]:
    """Takes pairs of edges, and structs that have a start, from `left`. Arrays outside any struct are the trials'."""
    found: dict[str, dict[str, Array]] = {}
    for name, array in list(left.items()):
        named = re.fullmatch(r"(intervals/(.+))|(trials?|epochs)(_?(times?|intervals))?(_\w+)?", name, re.IGNORECASE)
        unit = names.time_unit(name)
        wanted = named and (named[1] or not named[6] or unit) and not declaration[name].role
        if (wanted or declaration[name].role in ("trials", "intervals")) and len(array.shape) == 2 and 2 in array.shape:
            table = named[2] or named[3].lower().removesuffix("s") + "s" if named and wanted else name
            found[table] = _split(left.pop(name), [f"{edge}_{unit}" if unit else edge for edge in ("start", "end")])
    for group in [one for one in dict.fromkeys(map(_group, left)) if one != "units"]:
        table, own = group or "trials", {_leaf(name): name for name in left if _group(name) == group}
        declared, kinds = declaration[table], ("start", "onset")[: 1 + bool(group)]
        starts = [one for one in own if one == declared.start or names.edge(one) in kinds]
        # Text with a value for each sample may tell animals apart, as it does in a table.
        texts = {left[name].shape for name in own.values() if left[name].dtype.kind in "OSU"} if group else set()
        starts = starts or [one for one in own if names.is_clock(one) and left[own[one]].shape in texts]
        if not group:
            edges = [one for one in own if names.edge(one) or one in (declared.start, declared.end, declared.duration)]
            own = {one: one for one in edges if starts and table not in found}
        if own and (starts or table in found or group == "trials"):
            rows = [*found.get(table, {}).values(), *(left[own[one]] for one in starts or own)][0].shape[0]
            for column, name in own.items():
                if left[name].shape[0] == rows and len(left[name].shape) <= 2:
                    found.setdefault(table, {}).setdefault(column, left.pop(name))
    return found


def _columns(arrays: Mapping[str, Array], kind: str, rows: int | None) -> dict[str, str]:
    """The arrays that have a value for each trial or unit, by their names as columns."""
    fitting = [name for name, array in arrays.items() if array.shape[0] == rows and len(array.shape) <= 2]
    return {_leaf(name): name for name in fitting if _group(name) in ("", kind)}


def _signals(
    contents: Contents, arrays: Mapping[str, Array], declaration: Declaration, bins: tuple[int, ...], trials: int | None
) -> tuple[list[Series], set[str]]:
    """Also gives the names of the arrays that they take. A matrix that has its times in a column becomes a table."""
    arrays = {name: array for name, array in arrays.items() if _group(name) not in ("trials", "units")}
    told = {one.times for one in declaration.values()}
    clocks = {
        name: array
        for name, array in arrays.items()
        if (names.is_clock(name) or name in told or BIN_PLACES.fullmatch(names.clock_owner(name)))
        and array.dtype.kind in "iufmM"
        and declaration[name].role != "signal"
        and not {f"{name}_timestamps", f"{name}_timestamps_s"} & arrays.keys()
        # A `reaction_time` for each bin doesn't rise as a clock does.
        and not (array.shape == bins and names.clock_owner(name) and np.median(np.diff(array[:]).astype(float)) <= 0)
    }
    found, used = [], set[str]()
    for name, array in arrays.items():
        declared, width = declaration[name], min(array.shape)
        columns = labels(arrays[key][:]) if (key := f"{name}_columns") in arrays and len(array.shape) == 2 else []
        columns = columns if len(columns) in array.shape else []
        numbered = columns or [str(number) for number in range(width if len(array.shape) == 2 else 0)]
        own = [] if name in clocks or declared.times in numbered else _clocks_of(name, array, clocks, declared, trials)
        stated = any(one == declared.times or names.clock_owner(one) == names.plain_name(name) for one in own)
        binned = None if stated or declared.rate or name in clocks else _on_bins(array, bins)
        has_times = names.matches(columns, "time") if stated else not binned and any(map(names.is_clock, columns))
        if declared.times in numbered or has_times:
            own = own if stated else []
            contents.columns[name] = _table({one: clocks[one] for one in own} | _split(array, numbered))
            used |= set(own)
        elif name in clocks or array.dtype.kind not in "biuf":
            continue
        elif binned and isinstance(contents.spikes, FileCounts):
            found.append(on_bins(name, binned, contents.spikes.bin_size, columns))
        elif own or declared.rate or declared.role == "signal":
            times = {one: Times(clocks[one], names.time_unit(one)) for one in own}
            found.append(Series(name, array, times, names.value_unit(name), columns))
            used |= set(own)
        else:
            continue
        used |= {name, key}
    return found, used


def _clocks_of(
    name: str, array: Array, clocks: Mapping[str, Array], declared: Variable, trials: int | None
) -> list[str]:
    """Those named after it, or else the nearest of its length. With a value for each trial, it is rather a column."""
    if declared.times:
        if declared.times not in clocks:
            known = suggest(declared.times, clocks) if clocks else ""
            raise InputError(f"data.variables gives {name} the times {declared.times!r}, which it lacks. {known}")
        return [declared.times]
    plain, stated = names.plain_name(name), [one for one in clocks if re.match(rf"{re.escape(name)}_timestamps", one)]
    if stated or (trials == array.shape[0] and declared.role != "signal"):
        return stated
    # A short clock is as long as a row only by chance.
    lengths = [size for axis, size in enumerate(array.shape[:2]) if not axis or size > 16]
    owners = {one: names.clock_owner(one) for one, clock in clocks.items() if math.prod(clock.shape) in lengths}
    return (
        [one for one, owner in owners.items() if owner == plain]
        or [one for one, owner in owners.items() if owner and plain.startswith(owner)]
        or [one for one, owner in owners.items() if not owner]
        or [one for one in owners if math.prod(clocks[one].shape) >= SHARED_LENGTH and not declared.rate]
    )


def _on_bins(array: Array, bins: tuple[int, ...]) -> Lazy | None:
    """As (bins, ...), if it has the axes of the counts' trials and bins, in any order that their sizes show."""
    if not (axes := list(range(len(bins)))):
        return None
    if array.shape[: len(bins)] != bins:
        if len(set(bins)) < len(bins) or any(array.shape.count(size) != 1 for size in bins):
            return None
        axes = [array.shape.index(size) for size in bins]
    shape = (math.prod(bins), *(size for axis, size in enumerate(array.shape) if axis not in axes))
    if axes == [0]:
        return Lazy(shape, array.dtype, array.__getitem__)
    return Lazy.loaded_once(shape, lambda: np.moveaxis(array[:], axes, range(len(bins))).reshape(shape), array.dtype)
