"""Refuses a setting that has nothing to act on. In a folder of several formats, one session that it fits is enough."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from raytrain_neuro.data.config import DataConfig
from raytrain_neuro.data.source import CheckedSource, Source, reading
from raytrain_neuro.data.spikes import choices, selection, subjects, trials
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.counts import Counts
from raytrain_neuro.data.spikes.declaration import name_in
from raytrain_neuro.data.spikes.loading import contents_of, load, trial_table, variables_of
from raytrain_neuro.data.spikes.names import time_unit
from raytrain_neuro.data.spikes.recording import Recording
from raytrain_neuro.data.spikes.sessions import design_recording
from raytrain_neuro.data.spikes.sources import SpikeSource
from raytrain_neuro.data.spikes.times import ticks_a_second
from raytrain_neuro.messages import InputError

# A space sets these for whatever data it may get, so they are checked only where a command gives them.
GENERAL_KEYS = ("bin_size", "val_fraction", "test_fraction", "split_seed", "gap", "eye_position")


def _agree(first: float | None, second: float | None) -> bool:
    return first is not None and second is not None and math.isclose(first, second, rel_tol=1e-3)


@dataclass
class _Session:
    """Says for each key whether it acts on this session, or at least is true of it."""

    source: SpikeSource
    config: SpikeDataConfig

    @classmethod
    def of(cls, source: SpikeSource) -> "_Session":
        assert source.config
        return cls(source, source.config)

    def __post_init__(self) -> None:
        self.contents = contents = contents_of(self.source, self.config)
        self.file_bin_size = contents.spikes.bin_size if isinstance(contents.spikes, Counts) else None
        self.timed, self.format = self.file_bin_size is None, self.source.options["format"]
        self.variables = variables_of(self.source, self.config, contents)

    @cached_property
    def trials(self) -> pd.DataFrame | None:
        name = trial_table(self.variables, self.config, [])
        return self.variables.tables[name]() if name else None

    def has_variable(self, key: str) -> bool:
        name = name_in(key, self.source.id) or key
        return name in self.variables.declarable() or (
            name == self.config.spikes_name and "spikes" in self.contents.used
        )

    def sample_rate(self) -> bool:
        in_samples = self.timed and self.contents.ticks is None and self.config.time_unit == "samples"
        columns = [column for table in self.contents.columns.values() for column in table.names]
        units = {*map(time_unit, [*columns, *(self.contents.arrays or ())])}
        units |= {one.time_unit for one in (self.config.variables or {}).values()}
        named = "samples" in units and not self.contents.sample_rate
        return in_samples or named or _agree(self.contents.ticks, self.config.sample_rate)

    def time_unit(self) -> bool:
        if self.config.time_unit == "samples" and self.format == "phy":
            return self.contents.ticks != 1
        stated = self.contents.ticks
        return self.timed and (stated is None or _agree(stated, ticks_a_second(self.config.time_unit, self.config)))

    def intervals(self) -> bool:
        trial_table(self.variables, self.config, [])  # Its error, for a name that the file lacks, says more.
        named = choices.first_of(self.variables.tables, [self.config.intervals or ""])
        return not self.variables.own_clocks or named is not None

    def regions(self) -> bool:
        named = selection.unit_table(self.contents, np.zeros(len(self.contents.units)), self.config).region.any()
        return bool(named) and not self.contents.other_regions

    def has_value(self, condition: str, value: str) -> bool:
        if self.trials is None:
            return True
        trials.filtered(self.trials, [condition], [])  # Its error, where no trial is left, lists the values.
        return value not in trials.absent_values(self.trials, condition)

    def splits_follow(self, key: str) -> bool:
        """Whether another value gives other rows. Only a session that may ignore the key is laid out to see."""
        config, stated = self.config, self.contents.splits or (self.trials is not None and "split" in self.trials)
        if not (self.trials is not None if key == "gap" else (stated and config.use_file_splits) or config.folds):
            return True
        value = getattr(config, key)
        others = {"split_seed": [value + 1, value + 2], "gap": [0, 2 * value + 10]}.get(key, [0 if value else 0.1])
        rows = self._rows(config)
        return any(self._rows(config.model_copy(update={key: other})) != rows for other in others)

    @cached_property
    def _recording(self) -> Recording:
        return load(self.source, self.config)

    def _rows(self, config: SpikeDataConfig) -> object:
        design = design_recording(replace(self._recording, notes=[]), config.model_copy(update={"min_rate": 0}))
        return design.layout.rows.split_intervals(design.recording.bin_size)


Rule = tuple[Callable[[Any], bool], str]
NO_EFFECT = "data.{} would have no effect: {}. Leave it out."
OWN_SPLITS = "the files' own splits, or else data.folds, decide that. data.use_file_splits=false splits the files anew"
RULES: dict[str, Rule] = {
    "sample_rate": (_Session.sample_rate, "no file has times in samples at a rate that it doesn't state itself"),
    "time_unit": (_Session.time_unit, "no file has spike times in a unit that it doesn't state itself"),
    "file_bin_size": (
        lambda one: _agree(one.file_bin_size or one.contents.table_bin_size, one.config.file_bin_size),
        "no file has counts in bins that it doesn't state itself",
    ),
    "bin_size": (
        lambda one: one.timed or not one.config.keeps_bins(one.file_bin_size or 0),
        "every file has wider bins, which data.keep_wider_bins keeps",
    ),
    "one_clock": (lambda one: one.timed, "no file has spike times"),
    "drop_invalid_times": (lambda one: one.timed, "no file has spike times"),
    "spikes": (lambda one: "spikes" in one.contents.used, "no file has named parts to choose from"),
    "axes": (lambda one: "axes" in one.contents.used, "no file is a MATLAB array whose axes are in doubt"),
    "tables": (lambda one: bool(one.source.tables), "no session comes from a file"),
    "trial_id": (lambda one: "trial_id" in one.contents.used, "no file is a table with a row for each spike or count"),
    "region_column": (_Session.regions, "no file has regions in such a column"),
    "quality": (lambda one: any(selection.quality_labels(one.contents.units)), "no file has quality labels"),
    "intervals": (_Session.intervals, "in every file each trial has a clock of its own, so only trials can be used"),
    "subjects": (
        lambda one: bool(subjects.named_by(one.config.subjects or {}, one.source.id)),
        "it fits no session id",
    ),
    "target_kinds": (
        lambda one: bool(one.config.targets or (one.config.supervised and one.format == "simulation")),
        "there are no data.targets",
    ),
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
    for condition in (config.trial_filter or ()) if "trial_filter" in keys else ():
        for value in trials.named_values(condition):
            problem = f"data.trial_filter: no trial of any session has the value {value!r} that {condition!r} names."
            yield partial(_Session.has_value, condition=condition, value=value), f"{problem} Correct or remove it."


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
                session = source.idle_settings() if isinstance(source, CheckedSource) else _Session.of(source)
                pending, opened = [(rule, message) for rule, message in pending if not rule(session)], True
        except InputError:
            if not config.skip_bad_files:  # Preparing it will give the error, which says more.
                return
    if pending and opened:
        others = f" and {len(checked) - 1} more" if len(checked) > 1 else ""
        raise InputError(f"{checked[0]}{others}: {pending[0][1]}")
