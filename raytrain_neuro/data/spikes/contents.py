"""What every spike reader returns: one session as its files describe it, before any setting is applied."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from raytrain_neuro.data.spikes.counts import Counts
from raytrain_neuro.data.spikes.signals import Signal
from raytrain_neuro.data.spikes.times import Chunks


@dataclass
class Contents:
    """Times are in the file's own unit. Intervals are (intervals, 2) arrays of start and end.

    Attributes:
        units: A row a unit, under its id, with all the file's columns.
        ticks: The spike times' units in a second, if the file says.
        regions: Each unit's, where the format has more to it than choosing a column.
        tables: Each loads a table of intervals: `start`, `end` and its other columns. Where each trial has a clock
            of its own, they are laid end to end, and `clock_zero` has the time that is 0 on the trial's clock.
        signals: Lists them.
        observed: When spikes were being recorded, if the file says. `unit_observed` has it by a unit's index.
        observed_by_units: True if the session was observed when any unit was.
        within, invalid: Time that observed time must lie in, and time that it leaves out.
        splits: The file's own.
        one_clock: True if the reader has made sure that the times don't start again.
        true_rates: The simulator's expected counts.
        subject: As the file states it.
        used: Those of the keys `spikes`, `trial_id` and `sample_rate` that only the reader knows to have applied.
        other_regions: True if the regions aren't from `data.region_column`, which the file lacks.
        table_bin_size: In seconds, if the spikes were made from a table's counts.
    """

    spikes: Chunks | Counts
    units: pd.DataFrame
    ticks: float | None = None
    regions: list[str] | None = None
    tables: dict[str, Callable[[], pd.DataFrame]] = field(default_factory=dict)
    signals: Callable[[], Iterable[Signal]] = tuple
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


def frame(columns: Mapping[str, Iterable[object]], index: Iterable[object] | None = None) -> pd.DataFrame:
    """A table whose cells may be arrays themselves."""
    cells = {name: list(values) if getattr(values, "ndim", 1) > 1 else values for name, values in columns.items()}
    return pd.DataFrame(cells, index=index)


def spans(table: pd.DataFrame) -> np.ndarray:
    return table[["start", "end"]].to_numpy(np.float64)


def interval_frame(edges: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(edges, columns=["start", "end"])
