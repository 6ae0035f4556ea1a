"""What every spike reader returns: one session as its files state it. `variables` decides what they leave open."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import pandas as pd

from raytrain_neuro.data.spikes.counts import Counts
from raytrain_neuro.data.spikes.times import Chunks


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


@dataclass(frozen=True)
class Times:
    """Without `values`, a signal's rows are samples at `rate` from `start`.

    Attributes:
        unit: As the file, its format or a name states it.
        of_bins: True if they go by the spikes' own bins or trials, and so can't be on another clock.
    """

    values: Array | None = None
    unit: str | None = None
    rate: float | None = None
    start: float = 0.0
    of_bins: bool = False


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
    """A table as its file has it. `time_unit` and `role` are set where the format states them.

    Attributes:
        numbers: Parses one of its columns, or says which cell isn't a number.
        rows: Counts them without reading them, and may count a few too many.
    """

    names: Sequence[str]
    read: Callable[[], pd.DataFrame]
    file: str = ""
    numbers: Callable[[pd.Series], np.ndarray] = lambda cells: np.asarray(cells.values)
    rows: Callable[[], int] = int
    time_unit: str | None = None
    role: str | None = None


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
        used: Those of the keys `spikes`, `axes` and `trial_id` that only the reader knows to have applied.
        other_regions: True if the regions aren't from `data.region_column`, which the file lacks.
        table_bin_size: In seconds, if the spikes were made from a table's counts.
    """

    spikes: Chunks | Counts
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
    used: set[str] = field(default_factory=set)
    other_regions: bool = False
    table_bin_size: float | None = None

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


def spans(table: pd.DataFrame) -> np.ndarray:
    return table[["start", "end"]].to_numpy(np.float64)


def interval_frame(edges: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(edges, columns=["start", "end"])
