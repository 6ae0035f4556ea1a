"""The one step that gives each of a session's variables its role, clock and unit, for all formats alike.

It goes by what the user declared, then by what the file states, then by the only reading that the evidence allows.
Otherwise it asks, but only when the variable is used.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from raytrain_neuro.data.source import Source, reading
from raytrain_neuro.data.spikes import names, selection, table_roles
from raytrain_neuro.data.spikes.clocks import Clock, Conversion, TimeExtent
from raytrain_neuro.data.spikes.config import TICKS, Declaration, DoubtError, SpikeDataConfig, Variable, asking
from raytrain_neuro.data.spikes.contents import Columns, Contents, Series, Times, edges_of
from raytrain_neuro.data.spikes.expressions import OPERATOR
from raytrain_neuro.data.spikes.signals import Signal
from raytrain_neuro.messages import InputError, suggest

# `inspect` doesn't go through a signal with more values than this, such as raw traces.
INSPECTED_VALUES = 5 * 10**7


class Variables:
    """A session's tables and signals. Without the spikes' `clock`, no time is checked.

    Attributes:
        tables: Each loads intervals: `start` and `end` in seconds, and other columns.
        usual: The one that has the trials, unless `data.intervals` picks another.
    """

    def __init__(self, contents: Contents, source: Source, config: SpikeDataConfig, clock: Clock | None = None) -> None:
        self._contents, self._source, self._config = contents, source, config
        self._declaration = declaration = Declaration(config.variables, source.id)
        self.clock = clock or Clock(sample_rate=contents.sample_rate or config.sample_rate)
        self._unused, self._read = contents.unused, dict[str, tuple[pd.DataFrame, Conversion]]()
        stated = {
            name: Columns(("start", "end"), read, stated=True)
            for name, read in contents.tables.items()
            if self._is_used(name)
        }
        roles = {name: self._role(name, table) for name, table in contents.columns.items() if self._is_used(name)}
        self._timed = {name: contents.columns[name] for name, role in roles.items() if role == "signal"}
        unstated = {name: contents.columns[name] for name, role in roles.items() if role == "intervals"}
        declared = {name: table for name, table in stated.items() if declaration[name].role == "trials"}
        self._trials = table_roles.trial_tables(declared | unstated, declaration)
        self._stated_trials = stated.get("trials") if declaration["trials"].role != "intervals" else None
        self._intervals = stated | unstated
        self.tables: dict[str, Callable[[], pd.DataFrame]] = {
            name: partial(self._table, name) for name in self._intervals
        }
        if self._trials or (contents.trials is not None and (contents.own_clocks or self._is_used("trials"))):
            self.tables["trials"] = self._trial_table
        self.usual = "trials" if self._trials else names.first_of(self.tables, names.TRIAL_TABLES)
        if self.usual and not self._trials and declaration[self.usual].role == "intervals":
            self.usual = None

    def _role(self, name: str, table: Columns) -> str | None:
        try:
            if role := table_roles.role(name, table, self._declaration[name]):
                return role
            self._unused[name] = (
                "has no `start`, `trial` or `time` column. data.variables can give its role and columns"
            )
        except InputError as error:
            self._unused[name] = f"can't be read: {error}"
        return None

    def chosen_table(self, notes: list[str]) -> str | None:
        """The name of the table whose intervals are trained on. None means the whole recording."""
        tables, wanted = self.tables, self._config.intervals
        name = names.first_of(tables, [wanted]) if wanted else self.usual
        if wanted and not name and wanted.lower() != "all":
            known = suggest(wanted, [*tables, "all"]) if tables else "It has none, so leave that key out."
            raise InputError(f"has no interval table {wanted!r} for data.intervals. {known}")
        others = sorted(one for one in tables if one != "invalid_times" and not one.endswith("domain"))
        if others and not (wanted or name):
            notes.append(f"It has no trials, so all of it is used. data.intervals can pick: {', '.join(others[:20])}.")
        if not self._contents.own_clocks:
            return name
        # Between such trials, the clock that they were laid on means nothing.
        if name not in ("trials", None):
            raise InputError(f"each of its trials has a clock of its own, so data.intervals can't pick {name}.")
        if name is None:
            notes.append("Each trial has a clock of its own, so its trials are all that there is.")
        return "trials"

    def named_content(self) -> Iterator[bytes]:
        """The values of the signals and tables that the settings depend on."""
        with suppress(InputError):  # Whatever needs the signals raises it again, and a prediction doesn't need them.
            for name in self._config.named_signals:
                derived = name not in self.signals and OPERATOR.search(name)
                for one in self.signals:
                    if one == name or (derived and names.letters(one) in names.letters(name)):
                        yield from self.signals[one].stored()
        if table := names.first_of(self.tables, [self._config.intervals or self.usual or ""]):
            yield self.tables[table]().to_json(double_precision=15).encode()
        if self._config.epochs:
            yield selection.epochs(self.tables, self._config.epochs).tobytes()

    def unchecked(self) -> "Variables":
        """With their times as the files have them."""
        contents = replace(self._contents, notes=[], unused={})
        return Variables(contents, self._source, self._config, replace(self.clock, span=None))

    def _is_used(self, name: str) -> bool:
        if self._declaration[name].role == "unused":
            self._unused[name] = "is declared unused"
        return name not in self._unused

    def _table(self, name: str) -> pd.DataFrame:
        if name not in self._read:
            table, declared, notes = self._intervals[name], self._declaration[name], self._contents.notes
            if table.stated:
                rows, told = table.read(), filter(None, [declared.start, declared.end, declared.duration])
                table = replace(table, names=[*{"start", "end", *told} & set(rows)], read=rows.copy)
            self._read[name] = table_roles.in_seconds(name, table, declared, self.clock, notes)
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
        return table_roles.with_columns(name, own, self._intervals[name].read()) if name else own.copy()

    @property
    def replaces_trials(self) -> bool:
        name = self._trials[0] if len(self._trials) == 1 and not self._contents.own_clocks else None
        return bool(name and table_roles.edge_columns(name, self._intervals[name], self._declaration[name]))

    def events(self, table: str, rows: pd.DataFrame, column: str) -> np.ndarray:
        """A trial column's times in seconds. They are in the unit of the trials' edges, if they then lie near those."""
        cells = selection.column(rows, column, "data.align_to")
        ticks, unit = selection.numbers(cells, "data.align_to"), names.time_unit(str(cells.name))
        if cells.name in selection.BOOKKEEPING:
            return ticks
        ticks = table_roles.without_codes(ticks)
        name = self._trials[0] if table == "trials" and self._trials else table
        edges = self._read[name][1] if name in self._read else Conversion()
        seconds = replace(edges, ticks=TICKS.get(unit or "", edges.ticks)).seconds(ticks)
        placed = not self._contents.own_clocks and np.isfinite(edges_of(rows)).any()
        if placed and not selection.lie_far(seconds, edges_of(rows)):
            return seconds
        clock = self._trial_clock() if self._contents.own_clocks else self.clock
        try:
            return clock.of_events(name, ticks, ticks, unit, self._declaration[name]).seconds(ticks)
        except DoubtError:
            if placed:  # That they lie far from their trials says more.
                return seconds
            raise

    def trial_starts(self) -> np.ndarray:
        """Of all the file's trials, if each has a clock of its own."""
        own = self._contents.trials
        return np.sort(own["start"].to_numpy()) if own is not None and self._contents.own_clocks else np.zeros(0)

    def _trial_clock(self) -> Clock:
        assert self._contents.trials is not None
        edges = edges_of(self._contents.trials) - self._contents.trials[["clock_zero"]].to_numpy()
        return replace(self.clock, span=self.clock.span and (edges.min(), edges.max()), doubt="")

    def _placed(self, name: str, rows: pd.DataFrame, column: str, ticks: np.ndarray) -> np.ndarray:
        """In seconds, without the declared offset, which the signal adds."""
        own, declared = self._trial_table(), self._declaration[name].model_copy(update={"offset": None})
        theirs, ours = table_roles.trial_numbers(rows), table_roles.trial_numbers(own)
        if theirs is None or ours is None or not ours.is_unique:
            raise InputError(f"{name} needs a `trial` column, since times start again in each trial.")
        extent = TimeExtent.of(ticks, float(np.nanmedian(np.abs(np.diff(ticks)))))
        conversion = self._trial_clock().conversion(name, extent, Times(ticks, names.time_unit(column)), declared)
        return np.asarray(conversion.seconds(ticks) + own.clock_zero.set_axis(ours).reindex(theirs).to_numpy())

    def _series(self) -> Iterator[Series]:
        yield from self._contents.series()
        for name, table in self._timed.items():
            place = partial(self._placed, name) if self._contents.own_clocks else None
            try:
                yield from table_roles.series(name, table, self._declaration[name], self._unused, place)
            except InputError as error:
                if name in self._declaration:
                    raise
                self._unused[name] = f"can't be read: {error}"

    @cached_property
    def signals(self) -> dict[str, Signal]:
        found = {}
        with reading(self._source):
            for series in (series for series in self._series() if self._is_used(series.name)):
                declared = self._declaration[series.name].over(self._declaration[series.table])
                declared.check_fits(series.name, "signal")
                found[series.name] = Signal(series, self.clock, declared, str(self._source))
        return found

    @property
    def unused(self) -> dict[str, str]:
        """Why each of the files' other variables isn't read."""
        signals = self.signals  # Listing them finds those that can't be read.
        return {name: why for name, why in self._unused.items() if name not in signals}

    def signal(self, name: str) -> Signal:
        if name not in self.signals:
            self.explain_absence(name)
            raise InputError(
                f"has no signal {name!r}. {suggest(name, self.signals) if self.signals else 'It has none.'}"
            )
        return self.signals[name]

    def explain_absence(self, name: str) -> None:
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

        def decided(decide: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, Any]:
            try:
                return {key: value for key, value in decide(*arguments).items() if value is not None}
            except InputError as error:
                doubts.append(in_doubt(error))
                asked = getattr(_bare(error), "keys", ())
                return {key: None for key in Variable.model_fields if key in asked and key != "role"}

        def noted(signal: Signal) -> dict[str, Any]:
            doubts.extend(signal.notes())
            return signal.decisions()

        found: dict[str, dict[str, Any]] = {self._contents.name: {"role": "spikes"}}
        found[self._contents.name] |= {"time_unit": self.clock.unit} if self.clock.unit else {}
        for name, table in self._intervals.items():
            if name == self.usual or not table.stated or name in self._declaration:
                is_trials = name in (self._trials if len(self._trials) == 1 else [self.usual])
                role = "trials" if is_trials else None if name in self._trials else "intervals"
                found[name] = {"role": role} | ({} if self._contents.own_clocks else decided(self._edges, name))
        for signal in self.signals.values():
            name = signal.series.key
            if signal.size > INSPECTED_VALUES:
                found.setdefault(name, {"role": "signal"})
            elif name not in found:
                columns = {"columns": signal.columns} if len(signal.columns) > 1 else {}
                found[name] = {"role": "signal"} | columns | decided(noted, signal)
            elif None not in found[name].values():
                own = decided(signal.decisions)
                differing = [key for key in ("missing", "period") if own.get(key, 0) not in (0, found[name].get(key))]
                found |= {signal.name: {key: own[key] for key in differing}} if differing else {}
        for name in self.declarable() & self._declaration.keys():
            found[name] = found.get(name, {}) | self._declaration[name].given
        return found

    def _edges(self, name: str) -> dict[str, Any]:
        self._table(name)
        table, conversion = self._intervals[name], self._read[name][1]
        edges = {} if table.stated else table_roles.edge_columns(name, table, self._declaration[name])
        return edges | conversion.settings if edges or table.stated else {}


def _bare(error: InputError) -> InputError:
    """As it was before the file's name was put in front."""
    return error.__cause__ if isinstance(error.__cause__, InputError) else error


def in_doubt(error: InputError) -> str:
    """Without the file's name, so that sessions with the same doubt share one line."""
    return f"A run that uses this stops: {_bare(error)}"
