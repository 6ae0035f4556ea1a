"""What every reader returns: one session as its files state it. `variables` decides what they leave open."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Protocol, Self

import numpy as np
import pandas as pd
from numpy.typing import DTypeLike

from raytrain_neuro.data.files.archive import StoredArray
from raytrain_neuro.messages import InputError

# The largest session that is read. Each limit is far above real use, and is checked before memory is spent.
MAX_SECONDS = 30 * 86_400
MAX_TIME = 1e10  # Seconds since 1970 fit.
MAX_UNITS = 100_000
MAX_INTERVALS = 5_000_000
MAX_BINS = 10**9
MAX_COUNTS = 10**11
MAX_COUNT = 2**32 - 1
# Of a signal, and of one whose `values` are asked for all at once.
MAX_SIGNAL_VALUES, MAX_LOADED_VALUES = 2 * 10**10, 5 * 10**8
# Of an array with a value for each unit or trial.
SMALL_BYTES = 1 << 27


def check_units(units: int) -> None:
    if units == 0:
        raise InputError("has no units. Give spike-sorted data, or leave it out of --data.")
    if units > MAX_UNITS:
        raise InputError(
            f"has {units:,} units, and the limit is {MAX_UNITS:,}. Check that units and times aren't swapped."
        )


def check_size(bins: float, units: int) -> None:
    if bins > MAX_BINS or bins * units > MAX_COUNTS:
        raise InputError(
            f"would be {bins:,.0f} bins of {units:,} units, and the limits are {MAX_BINS:,} bins and {MAX_COUNTS:,} "
            "counts. Raise data.bin_size. A part of it can be picked with data.intervals."
        )


def check_intervals(name: str, rows: int) -> None:
    if rows > MAX_INTERVALS:
        raise InputError(f"{name} has over {MAX_INTERVALS:,} rows, which is the limit for trials and other intervals.")


class Array(Protocol):
    """An array that may still be in its file. A slice of its rows reads those."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, rows: slice, /) -> np.ndarray: ...


@dataclass(frozen=True)
class Lazy:
    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[slice], np.ndarray]

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self.read(rows)

    @classmethod
    def loaded_once(cls, shape: tuple[int, ...], load: Callable[[], np.ndarray], dtype: DTypeLike = float) -> Self:
        """For an array that can only be read whole."""
        load = cache(load)
        return cls(shape, np.dtype(dtype), lambda rows: load()[rows])


def small(array: Array) -> np.ndarray:
    """All of an array that has no reason to be large."""
    if isinstance(array, StoredArray):
        return array.load(limit=SMALL_BYTES)
    return array if isinstance(array, np.ndarray) else array[:]


@dataclass(frozen=True)
class Times:
    """Without `values`, a signal's rows are samples at `rate` from `start`.

    Attributes:
        unit: As the file, its format or a name states it.
        of_bins: True if they go by the spikes' own bins or trials, and so can't be on another clock.
        surveys: What a pass over `values` found, by the rows in a block. All the signals of a table share it.
    """

    values: Array | None = None
    unit: str | None = None
    rate: float | None = None
    start: float = 0.0
    of_bins: bool = False
    surveys: dict[int, Any] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class Series:
    """Values over time.

    Attributes:
        clocks: By name, whatever may be its times.
        scale, shift: Turn stored values into `unit`.
        measured: (intervals, 2) seconds outside which the values don't count.
        on_change: True for a device that records only when its value changes, so that a wait is no gap.
        likelihood: A tracker's, for each value. Below `min_likelihood`, its format takes the value for lost.
        table: The table that it is part of, whose declaration holds for it too.
    """

    name: str
    values: Array
    clocks: Mapping[str, Times]
    unit: str = ""
    columns: Sequence[str] = ()
    scale: Any = 1
    shift: float = 0
    measured: np.ndarray | None = None
    on_change: bool = False
    likelihood: Array | None = None
    min_likelihood: float = 0
    table: str = ""

    @property
    def key(self) -> str:
        """The name under which a doubt about it is settled."""
        return self.table or self.name


@dataclass(frozen=True)
class Columns:
    """A table as its file has it. `role` is set where the format states it.

    Attributes:
        numbers: Parses one of its columns, or says which cell isn't a number.
        rows: FileCounts them without reading them, and may count a few too many.
        stated: True if the format itself makes it intervals, with `start` and `end` in seconds.
    """

    names: Sequence[str]
    read: Callable[[], pd.DataFrame]
    file: str = ""
    numbers: Callable[[pd.Series], np.ndarray] = lambda cells: np.asarray(cells.values)
    rows: Callable[[], int] = int
    stated: bool = False
    role: str | None = None


# Each call goes through the session again, as (bins, units) arrays with trials laid end to end.
CountChunks = Callable[[], Iterable[np.ndarray]]


@dataclass(frozen=True)
class FileCounts:
    """A (trials, bins, units) or (bins, units) array in a file, not yet checked. NaN marks what wasn't observed."""

    chunks: CountChunks
    shape: tuple[int, ...]
    bin_size: float

    def trials(self) -> pd.DataFrame:
        edges = np.arange(self.shape[0] + 1) * self.shape[1] * self.bin_size
        return pd.DataFrame({"start": edges[:-1], "end": edges[1:], "clock_zero": edges[:-1]})


# Each call goes through the session again, as arrays of times, in the file's unit, and of unit indices.
Chunks = Callable[[], Iterable[tuple[np.ndarray, np.ndarray]]]


@dataclass
class Contents:
    """Times are in the file's own unit. Intervals are (intervals, 2) arrays of start and end.

    Attributes:
        units: A row a unit, under its id, with all the file's columns.
        ticks: The spike times' units in a second, if the file says. `sample_rate` is set if those are samples.
        name: Of the variable with the spikes.
        regions: Each unit's, where the format has more to it than choosing a column.
        trials: Those that come with the spikes themselves, in seconds. Where each has a clock of its own, they are
            laid end to end, and `clock_zero` has the time that is 0 on the trial's clock.
        tables: Each loads what the format states to be intervals: `start` and `end` in seconds, and other columns.
        series: Lists what the format states to be signals, and may add to `unused`.
        columns, arrays: Tables and arrays whose role isn't stated.
        bin_times: When each bin of the counts is.
        unused: What else the files have, and why it isn't read.
        observed: When spikes were being recorded, if the file says. `unit_observed` has it by a unit's index.
        observed_by_units: True if the session was observed when any unit was.
        within: Time that observed time must lie in, and `invalid` time that it leaves out.
        splits: The file's own.
        one_clock: True if the reader has made sure that the times don't start again.
        true_rates: The simulator's expected counts.
        subject: As the file states it.
        applied: For the settings of which only the reader can tell, whether each has acted on this session.
    """

    spikes: Chunks | FileCounts
    units: pd.DataFrame
    ticks: float | None = None
    sample_rate: float | None = None
    name: str = "spikes"
    regions: list[str] | None = None
    trials: pd.DataFrame | None = None
    tables: dict[str, Callable[[], pd.DataFrame]] = field(default_factory=dict)
    series: Callable[[], Iterable[Series]] = tuple
    columns: dict[str, Columns] = field(default_factory=dict)
    arrays: dict[str, Array] | None = None
    bin_times: np.ndarray | None = None
    unused: dict[str, str] = field(default_factory=dict)
    observed: np.ndarray | None = None
    unit_observed: dict[int, np.ndarray] = field(default_factory=dict)
    observed_by_units: bool = False
    within: np.ndarray | None = None
    invalid: np.ndarray | None = None
    splits: Mapping[str, np.ndarray] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    one_clock: bool = False
    true_rates: np.ndarray | None = None
    subject: str = ""
    applied: dict[str, bool] = field(default_factory=dict)

    @property
    def own_clocks(self) -> bool:
        return self.trials is not None and "clock_zero" in self.trials


def on_bins(name: str, values: Array, bin_size: float, columns: Sequence[str] = ()) -> Series:
    """For (bins, ...) values that were binned with the spikes."""
    return Series(name, values, {"": Times(rate=1 / bin_size, start=bin_size / 2, of_bins=True)}, columns=columns)


def frame(columns: Mapping[str, Iterable[object]], index: Iterable[object] | None = None) -> pd.DataFrame:
    """A table whose cells may be arrays themselves."""
    cells = {name: list(values) if getattr(values, "ndim", 1) > 1 else values for name, values in columns.items()}
    return pd.DataFrame(cells, index=index)


def edges_of(table: pd.DataFrame) -> np.ndarray:
    return table[["start", "end"]].to_numpy(np.float64)


def interval_frame(edges: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(edges, columns=["start", "end"])
