"""The one step that gives each of a session's variables its role, clock and unit, for all formats alike.

It goes by what the user declared, then by what the file states, then by the only reading that the evidence allows.
Otherwise it asks, but only when the variable is used.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from raytrain_neuro.data.spikes import choices, names, table_intervals, table_signals, trials
from raytrain_neuro.data.spikes.clocks import Clock, Extent, Reading
from raytrain_neuro.data.spikes.contents import Columns, Contents, Series, Times, spans
from raytrain_neuro.data.spikes.declaration import Declaration, DoubtError, Variable, asking
from raytrain_neuro.data.spikes.signals import Signal
from raytrain_neuro.messages import InputError

# `inspect` doesn't go through a signal with more values than this, such as raw traces.
INSPECTED_VALUES = 5 * 10**7
UNKNOWN_TABLE = "has no `start`, `trial` or `time` column. data.variables can give its role and columns"


class Variables:
    """
    Attributes:
        tables: Each loads intervals: `start` and `end` in seconds, and other columns.
        own_clocks: True if each trial has a clock of its own.
    """

    def __init__(
        self,
        contents: Contents,
        declaration: Declaration,
        clock: Clock,
        naming_errors: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._contents, self._declaration, self.clock, self._naming_errors = contents, declaration, clock, naming_errors
        self._unused, self._read = contents.unused, dict[str, tuple[pd.DataFrame, Reading]]()
        self.own_clocks = contents.own_clocks
        stated = {name: Columns(("start", "end"), read, time_unit="s") for name, read in contents.tables.items()}
        self._intervals = {name: table for name, table in stated.items() if self._is_used(name)}
        self._timed: dict[str, Columns] = {}
        unstated: dict[str, Columns] = {}
        for name, table in ((name, table) for name, table in contents.columns.items() if self._is_used(name)):
            try:
                role = table_intervals.role(name, table, declaration[name])
            except InputError as error:
                role, self._unused[name] = None, f"can't be read: {error}"
            if role:
                (self._timed if role == "signal" else unstated)[name] = table
            else:
                self._unused.setdefault(name, UNKNOWN_TABLE)
        declared = {name: table for name, table in self._intervals.items() if declaration[name].role == "trials"}
        self._trials = table_intervals.trial_tables(declared | unstated, declaration)
        self._stated_trials = self._intervals.get("trials") if declaration["trials"].role != "intervals" else None
        self._intervals |= unstated
        self.tables: dict[str, Callable[[], pd.DataFrame]] = {
            name: partial(self._table, name) for name in self._intervals
        }
        if self._trials or (contents.trials is not None and (self.own_clocks or self._is_used("trials"))):
            self.tables["trials"] = self._trial_table
        self.usual = "trials" if self._trials else choices.first_of(self.tables, choices.TRIAL_TABLES)
        if self.usual and not self._trials and declaration[self.usual].role == "intervals":
            self.usual = None

    def unchecked(self) -> "Variables":
        """With their times as the files have them."""
        contents = replace(self._contents, notes=[], unused={})
        return Variables(contents, self._declaration, replace(self.clock, span=None), self._naming_errors)

    def _is_used(self, name: str) -> bool:
        if self._declaration[name].role == "unused":
            self._unused[name] = "is declared unused"
        return name not in self._unused

    def _table(self, name: str) -> pd.DataFrame:
        if name not in self._read:
            table, declared, notes = self._intervals[name], self._declaration[name], self._contents.notes
            if table.time_unit:
                rows, told = table.read(), filter(None, [declared.start, declared.end, declared.duration])
                table = replace(table, names=[*{"start", "end", *told} & set(rows)], read=rows.copy)
            self._read[name] = table_intervals.in_seconds(name, table, declared, self.clock, notes)
            if table.file:
                notes.append(f"Its {'trials' if [name] == self._trials else name} are read from {table.file}.")
        return self._read[name][0].copy()

    def _trial_table(self) -> pd.DataFrame:
        """A table with times replaces the trials that come with the spikes. Any other adds its columns to them."""
        own, (name, *others) = self._contents.trials, self._trials or [""]
        if others:
            problem = f"several tables could be the trials: {', '.join(self._trials)}"
            raise asking(name, problem, "role: trials", "role: intervals")
        own = self._stated_trials.read() if own is None and self._stated_trials else own
        if own is None or (name and self.replaces_trials):
            return self._table(name)
        return table_intervals.joined(name, own, self._intervals[name].read()) if name else own.copy()

    @property
    def replaces_trials(self) -> bool:
        name = self._trials[0] if len(self._trials) == 1 and not self.own_clocks else None
        return bool(name and table_intervals.edge_columns(name, self._intervals[name], self._declaration[name]))

    def events(self, table: str, rows: pd.DataFrame, column: str) -> np.ndarray:
        """A trial column's times in seconds. They are in the unit of the trials' edges, if they then lie near those."""
        cells = trials.column(rows, column, "data.align_to")
        ticks, unit = trials.numbers(cells, "data.align_to"), names.time_unit(str(cells.name))
        if cells.name in trials.BOOKKEEPING:
            return ticks
        ticks = table_intervals.without_codes(ticks)
        name = self._trials[0] if table == "trials" and self._trials else table
        reading = self._read.get(name, (None, Reading()))[1]
        seconds = replace(reading, ticks=names.TICKS.get(unit or "", reading.ticks)).seconds(ticks)
        placed = not self.own_clocks and np.isfinite(spans(rows)).any()
        if placed and not trials.lie_far(seconds, spans(rows)):
            return seconds
        clock = self._trial_clock() if self.own_clocks else self.clock
        try:
            return clock.of_events(name, ticks, ticks, unit, self._declaration[name]).seconds(ticks)
        except DoubtError:
            if placed:  # That they lie far from their trials says more.
                return seconds
            raise

    def _trial_clock(self) -> Clock:
        assert self._contents.trials is not None
        edges = spans(self._contents.trials) - self._contents.trials[["clock_zero"]].to_numpy()
        return replace(self.clock, span=self.clock.span and (edges.min(), edges.max()), doubt="")

    def _placed(self, name: str, rows: pd.DataFrame, column: str, ticks: np.ndarray) -> np.ndarray:
        """In seconds, without the declared offset, which the signal adds."""
        own, declared = self._trial_table(), self._declaration[name].model_copy(update={"offset": None})
        theirs, ours = table_intervals.trial_numbers(rows), table_intervals.trial_numbers(own)
        if theirs is None or ours is None or not ours.is_unique:
            raise InputError(f"{name} needs a `trial` column, since times start again in each trial.")
        extent = Extent.of(ticks, float(np.nanmedian(np.abs(np.diff(ticks)))))
        reading = self._trial_clock().reading(name, extent, Times(ticks, names.time_unit(column)), declared)
        return np.asarray(reading.seconds(ticks) + own.clock_zero.set_axis(ours).reindex(theirs).to_numpy())

    def _series(self) -> Iterator[Series]:
        yield from self._contents.series()
        for name, table in self._timed.items():
            place = partial(self._placed, name) if self.own_clocks else None
            try:
                yield from table_signals.series(name, table, self._declaration[name], self._unused, place)
            except InputError as error:
                if name in self._declaration:
                    raise
                self._unused[name] = f"can't be read: {error}"

    @cached_property
    def signals(self) -> dict[str, Signal]:
        found = {}
        with self._naming_errors():
            for series in (series for series in self._series() if self._is_used(series.name)):
                declared = self._declaration[series.name].over(self._declaration[series.table])
                declared.check_fits(series.name, "signal")
                found[series.name] = Signal(series, self.clock, declared, self._naming_errors)
        return found

    @property
    def unused(self) -> dict[str, str]:
        """Why each of the files' other variables isn't read."""
        signals = self.signals  # Listing them finds those that can't be read.
        return {name: why for name, why in self._unused.items() if name not in signals}

    def refuse_unused(self, name: str) -> None:
        if why := self.unused.get(name) or self.unused.get(name.partition("/")[0]):
            raise InputError(f"{name} {why.removesuffix('.')}.")

    def declarable(self) -> set[str]:
        """Those on which their declaration can act. This refuses a key that doesn't fit."""
        for name, declared in ((name, self._declaration[name]) for name in self._intervals):
            declared.check_fits(name, "trials" if declared.role == "trials" else "intervals")
        found = {*self.signals, *self._timed, *self.tables, "spikes", self._contents.name}
        unused = {*self._unused, *(name.rpartition("/")[0] for name in self._unused)}
        return found | {name for name in unused if self._declaration[name].role == "unused"}

    def decisions(self, doubts: list[str]) -> dict[str, dict[str, Any]]:
        """`data.variables`, if all were declared. A key that is in doubt is None, and `doubts` says why."""
        found: dict[str, dict[str, Any]] = {self._contents.name: _given(role="spikes", time_unit=self.clock.unit)}
        for name, table in self._intervals.items():
            if name == self.usual or not table.time_unit or name in self._declaration:
                is_trials = name in (self._trials if len(self._trials) == 1 else [self.usual])
                found[name] = {"role": "trials" if is_trials else None if name in self._trials else "intervals"}
                self._decide(found[name], partial(self._table_decisions, name), doubts)
        for signal in self.signals.values():
            name = signal.series.key
            if math.prod(signal.shape) > INSPECTED_VALUES:
                found.setdefault(name, {"role": "signal"})
            elif name not in found:
                found[name] = {"role": "signal"} | ({"columns": signal.columns} if len(signal.columns) > 1 else {})
                self._decide(found[name], partial(self._signal_decisions, signal, doubts), doubts)
            elif None not in found[name].values():
                self._decide(own := dict[str, Any](), signal.decisions, doubts)
                differing = [key for key in ("missing", "period") if own.get(key, 0) not in (0, found[name].get(key))]
                found |= {signal.name: {key: own[key] for key in differing}} if differing else {}
        for name in self.declarable() & self._declaration.keys():
            found[name] = found.get(name, {}) | self._declaration[name].model_dump(exclude_none=True)
        return found

    def _table_decisions(self, name: str) -> dict[str, Any]:
        if self.own_clocks:
            return {}
        self._table(name)
        table, reading = self._intervals[name], self._read[name][1]
        edges = {} if table.time_unit else table_intervals.edge_columns(name, table, self._declaration[name])
        return edges | reading.settings if edges or table.time_unit else {}

    @staticmethod
    def _signal_decisions(signal: Signal, notes: list[str]) -> dict[str, Any]:
        notes += signal.notes()
        return signal.decisions()

    @staticmethod
    def _decide(entry: dict[str, Any], decide: Callable[[], dict[str, Any]], doubts: list[str]) -> None:
        try:
            entry |= _given(**decide())
        except InputError as doubt:
            doubts.append(in_doubt(doubt))
            entry |= dict.fromkeys(key for key in Variable.model_fields if f"{key}: " in str(doubt) and key != "role")


def _given(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def in_doubt(doubt: InputError) -> str:
    """Without the file's name, so that sessions with the same doubt share one line."""
    return f"A run that uses this stops: {doubt.__cause__ if isinstance(doubt.__cause__, InputError) else doubt}"
