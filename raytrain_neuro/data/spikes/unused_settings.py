"""Refuses a setting that has nothing to act on. In a folder of several formats, one session that it fits is enough."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from raytrain_neuro.data.config import DataConfig
from raytrain_neuro.data.source import CheckedSource, Source, reading
from raytrain_neuro.data.spikes import selection
from raytrain_neuro.data.spikes.config import SpikeDataConfig, name_in
from raytrain_neuro.data.spikes.contents import FileCounts
from raytrain_neuro.data.spikes.layout import lay_out
from raytrain_neuro.data.spikes.names import first_of, time_unit
from raytrain_neuro.data.spikes.readers import SpikeSource
from raytrain_neuro.data.spikes.recording import load_recording, read_contents
from raytrain_neuro.data.spikes.variables import Variables
from raytrain_neuro.messages import InputError

# A space sets these for whatever data it may get, so they are checked only where a command gives them.
GENERAL_KEYS = ("bin_size", "val_fraction", "test_fraction", "split_seed", "gap", "eye_position")


def _agree(first: float | None, second: float | None) -> bool:
    return first is not None and second is not None and math.isclose(first, second, rel_tol=1e-3)


class _Session:
    """Says for each key whether it acts on this session, or at least is true of it."""

    def __init__(self, source: SpikeSource) -> None:
        assert source.config
        self.source, self.config = source, source.config
        self.contents = contents = read_contents(source, self.config)
        self.file_bin_size = contents.spikes.bin_size if isinstance(contents.spikes, FileCounts) else None
        self.timed, self.variables = self.file_bin_size is None, Variables(contents, source, self.config)

    @cached_property
    def trials(self) -> pd.DataFrame | None:
        name = self.variables.chosen_table([])
        return self.variables.tables[name]() if name else None

    def has_variable(self, key: str) -> bool:
        name = name_in(key, self.source.id) or key
        return name in self.variables.declarable() or (name == self.config.spikes_name and self.applied("spikes"))

    def applied(self, key: str, *, otherwise: bool = False) -> bool:
        return self.contents.applied.get(key, otherwise)

    def sample_rate(self) -> bool:
        in_samples = self.timed and self.contents.ticks is None and self.config.time_unit == "samples"
        columns = [column for table in self.contents.columns.values() for column in table.names]
        units = {*map(time_unit, [*columns, *(self.contents.arrays or ())])}
        units |= {one.time_unit for one in (self.config.variables or {}).values()}
        named = "samples" in units and not self.contents.sample_rate
        return in_samples or named or _agree(self.contents.ticks, self.config.sample_rate)

    def time_unit(self) -> bool:
        if "time_unit" in self.contents.applied:
            return self.applied("time_unit")
        stated = self.contents.ticks
        return self.timed and (stated is None or _agree(stated, self.config.ticks_a_second(self.config.time_unit)))

    def intervals(self) -> bool:
        self.variables.chosen_table([])  # Its error, for a name that the file lacks, says more.
        named = first_of(self.variables.tables, [self.config.intervals or ""])
        return not self.contents.own_clocks or named is not None

    def regions(self) -> bool:
        return bool(self.units.region.any()) and self.applied("region_column", otherwise=True)

    @cached_property
    def units(self) -> pd.DataFrame:
        unfiltered = self.config.model_copy(update={"unit_filter": None})
        return selection.unit_columns(
            selection.unit_table(self.contents, np.zeros(len(self.contents.units)), unfiltered)
        )

    def splits_follow(self, key: str) -> bool:
        """Whether another value gives other rows. Only a session that may ignore the key is laid out to see."""
        config, stated = self.config, self.contents.splits or (self.trials is not None and "split" in self.trials)
        if not (self.trials is not None if key == "gap" else (stated and config.use_file_splits) or config.folds):
            return True
        value = getattr(config, key)
        others = {"split_seed": [value + 1, value + 2], "gap": [0, 2 * value + 10]}.get(key, [0 if value else 0.1])
        recording = load_recording(self.source, config)

        def splits(value: float) -> object:
            changed = config.model_copy(update={key: value, "min_rate": 0})
            return lay_out(replace(recording, notes=[]), changed).rows.split_intervals(recording.bin_size)

        own = splits(value)
        return any(splits(other) != own for other in others)


class _ValuesOccur:
    """The rule that each value in a condition is in some session, and its message."""

    def __init__(self, condition: str, row: str) -> None:
        self._condition, self._row = condition, row
        self._absent: list[str] | None = None

    def __call__(self, session: _Session) -> bool:
        if (table := session.trials if self._row == "trial" else session.units) is None:
            return True
        # Its error, where no row is left, lists the values.
        absent = selection.meeting(table, [self._condition], self._row, [])[1]
        self._absent = [one for one in absent if self._absent is None or one in self._absent]
        return not self._absent

    def __str__(self) -> str:
        row, value = self._row, (self._absent or [""])[0]
        problem = f"no {row} of any session has the value {value!r} that {self._condition!r} names"
        return f"data.{row}_filter: {problem}. Correct or remove it."


Rule = tuple[Callable[[Any], bool], Any]
NO_EFFECT = "data.{} would have no effect: {}. Leave it out."
OWN_SPLITS = "the files' own splits, or else data.folds, decide that. data.use_file_splits=false splits the files anew"
RULES: dict[str, Rule] = {
    "sample_rate": (_Session.sample_rate, "no file has times in samples at a rate that it doesn't state itself"),
    "time_unit": (_Session.time_unit, "no file has spike times in a unit that it doesn't state itself"),
    "file_bin_size": (
        lambda one: one.applied("file_bin_size") or _agree(one.file_bin_size, one.config.file_bin_size),
        "no file has counts in bins that it doesn't state itself",
    ),
    "bin_size": (
        lambda one: one.timed or not one.config.keeps_bins(one.file_bin_size or 0),
        "every file has wider bins, which data.keep_wider_bins keeps",
    ),
    "one_clock": (lambda one: one.timed, "no file has spike times"),
    "drop_invalid_times": (lambda one: one.timed, "no file has spike times"),
    "spikes": (lambda one: one.applied("spikes"), "no file has named parts to choose from"),
    "axes": (lambda one: one.applied("axes"), "no file is a MATLAB array whose axes are in doubt"),
    "tables": (lambda one: bool(one.source.tables), "no session comes from a file"),
    "trial_id": (lambda one: one.applied("trial_id"), "no file is a table with a row for each spike or count"),
    "region_column": (_Session.regions, "no file has regions in such a column"),
    "quality": (lambda one: any(selection.quality_labels(one.contents.units)), "no file has quality labels"),
    "intervals": (_Session.intervals, "in every file each trial has a clock of its own, so only trials can be used"),
    "subjects": (lambda one: bool(one.config.subjects_of(one.source.id)), "it fits no session id"),
    "target_kinds": (lambda one: bool(one.config.targets) or one.applied("target_kinds"), "there are no data.targets"),
    "gap": (lambda one: one.splits_follow("gap"), "every session is split by trial, or has its own splits"),
    **{key: (partial(_Session.splits_follow, key=key), OWN_SPLITS) for key in GENERAL_KEYS[1:4]},
}


def _is_used(key: str, idle: Collection[str]) -> bool:
    return key not in idle


def _checks(config: DataConfig, keys: Collection[str]) -> Iterator[Rule]:
    """Each has the message for when no session passes it."""
    if not isinstance(config, SpikeDataConfig):
        for key, cause in config.idle_causes.items():
            if key in keys and getattr(config, key) is not None:
                yield partial(_is_used, key), NO_EFFECT.format(key, cause)
        return
    for key, (rule, cause) in RULES.items():
        if key in keys and getattr(config, key) is not None and getattr(config, key) is not False:
            yield rule, NO_EFFECT.format(key, cause)
    for name in (config.variables or ()) if any(key.partition(".")[0] == "variables" for key in keys) else ():
        problem = f"data.variables names {name!r}, which no session has as a table or a signal. `inspect` lists those."
        yield partial(_Session.has_variable, key=name), problem
    for row in (row for row in ("trial", "unit") if f"{row}_filter" in keys):
        for occur in (_ValuesOccur(condition, row) for condition in getattr(config, f"{row}_filter") or ()):
            yield occur, occur


def refuse_unused(sources: Sequence[Source], given: Collection[str], *, inherited: bool = False) -> None:
    """Sessions are opened until every setting has found a use, which is mostly in the first.

    Args:
        given: The dotted keys that the command itself set, or its overrides, which may be nested.
        inherited: Whether the other settings are an earlier run's. Those were chosen for other data, and may be idle.
    """
    checked = [one for one in sources if isinstance(one, SpikeSource | CheckedSource) and one.config]
    if not checked or not (config := checked[0].config):
        return
    given = [*given, *given.get("data", ())] if isinstance(given, Mapping) else given
    keys = {key.removeprefix("data.") for key in given}
    keys |= set() if inherited else set(config.model_dump(exclude_defaults=True)) - set(GENERAL_KEYS)
    keys -= {"bin_size"} if "keep_wider_bins" in {key.removeprefix("data.") for key in given} else set()
    pending, opened = list(_checks(config, keys)), False
    for source in checked:
        if not pending:
            return
        try:
            with reading(source):
                session = source.idle_settings() if isinstance(source, CheckedSource) else _Session(source)
                pending, opened = [(rule, message) for rule, message in pending if not rule(session)], True
        except InputError:
            if not config.skip_bad_files:  # Preparing it will give the error, which says more.
                return
    if pending and opened:
        others = f" and {len(checked) - 1} more" if len(checked) > 1 else ""
        raise InputError(f"{checked[0]}{others}: {pending[0][1]}")
