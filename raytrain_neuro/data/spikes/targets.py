"""What is to be decoded: a signal, a trial column or an expression of either, with NaN where it is missing."""

import math
import re
import zlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any, Literal

import numpy as np
import pandas as pd
from pydantic import BaseModel

from raytrain_neuro.data.files.text import folded
from raytrain_neuro.data.spikes import intervals, selection
from raytrain_neuro.data.spikes.config import SpikeDataConfig, TargetKind
from raytrain_neuro.data.spikes.expressions import OPERATOR, Expression, Operand
from raytrain_neuro.data.spikes.intervals import Segments
from raytrain_neuro.data.spikes.names import first_of
from raytrain_neuro.data.spikes.recording import Recording
from raytrain_neuro.data.spikes.signals import Signal
from raytrain_neuro.messages import InputError, suggest

Label = bool | int | float | str
# Numbers are taken for classes if there are this few different ones, and they repeat.
INFERRED_CLASSES, REPEATS = 16, 3
MOST_CLASSES, MOST_COLUMNS = 1000, 1000
# A trial column has no wrapping to show that it is an angle, so only a plain name counts.
ANGLE_COLUMN = re.compile(r"angle|dir(ection)?\b|heading|theta", re.IGNORECASE)
# A shorter gap in the targets is kept, because its spikes are context for the bins around it.
KEPT_GAP_SECONDS = 5.0
# So many of a wide target's columns tell how slowly it changes.
TIMED_COLUMNS = 32


class Target(BaseModel):
    """How one session's target is stored. A class is its index in `classes`.

    Attributes:
        shape: Of one value.
        period, lowest: An angle runs from `lowest` to `lowest + period`.
    """

    kind: Literal["continuous", "angle", "class"]
    per_trial: bool
    shape: tuple[int, ...] = ()
    unit: str = ""
    classes: list[Label] = []
    column_names: list[str] = []
    period: float = 0.0
    lowest: float = 0.0

    @property
    def columns(self) -> int:
        return math.prod(self.shape)

    @property
    def width(self) -> int:
        """Of a model's estimate: a probability for each class, a cosine and a sine for each angle, or the columns."""
        return len(self.classes) or self.columns * (2 if self.kind == "angle" else 1)

    def __str__(self) -> str:
        kind = {"class": f"one of {len(self.classes)} classes", "angle": "an angle", "continuous": "a continuous value"}
        columns = f" of {self.columns} columns" if self.columns > 1 else ""
        return f"{kind[self.kind]}{columns} for each {'trial' if self.per_trial else 'bin'}"


@dataclass(frozen=True)
class TargetValues:
    """`values` is a signal, or a (trials, ...) array."""

    target: Target
    values: Signal | np.ndarray

    def digest(self) -> int:
        """The same for sessions that have the same values in the same order."""
        pieces = self.values.pieces() if isinstance(self.values, Signal) else [self.values]
        return reduce(lambda digest, piece: zlib.crc32(np.ascontiguousarray(piece).data, digest), pieces, 0)

    def of_bins(self, starts: np.ndarray, bin_size: float) -> np.ndarray:
        assert isinstance(self.values, Signal)
        values = self.values.resample(starts, bin_size).reshape(len(starts), *self.target.shape)
        return _class_indices(values, self.target.classes) if self.target.classes else values

    def of_rows(self, rows: Segments, recording: Recording) -> np.ndarray:
        assert isinstance(self.values, np.ndarray)
        return np.asarray(self.values[recording.trials_at(rows.starts)])


Targets = Mapping[str, TargetValues]


def read_targets(recording: Recording, config: SpikeDataConfig) -> Targets:
    notes, kinds = recording.notes, config.target_kinds or ["auto"]
    if config.supervised and not config.targets:
        lists = {"signals": list(recording.signals), "trial columns": selection.trial_columns(recording.trials)}
        offer = " ".join(f"Its {kind} are {', '.join(names[:30])}." for kind, names in lists.items() if names)
        offer = offer or "It has no signals or trial columns: data.tables adds them."
        raise InputError(f"needs data.targets to say what to decode, as in --set data.targets=NAME. {offer}")
    found = {}
    for place, name in enumerate(config.targets or []):
        kind = kinds[place % len(kinds)]
        found[name] = one = _read(recording, name, kind)
        if kind == "auto":
            notes.append(f"{name} is taken to be {one.target}. data.target_kinds can change that.")
        spellings = Counter(folded(label) for label in one.target.classes if isinstance(label, str))
        if alike := [repr(label) for label in one.target.classes if spellings[folded(str(label))] > 1]:
            notes.append(f"{name} has classes that differ only in spelling, and are kept apart: {', '.join(alike)}.")
    return found


def _read(recording: Recording, name: str, kind: TargetKind) -> TargetValues:
    # The prefixes tell a signal from a trial column of the same name.
    signal = recording.signals.get(name) or recording.signals.get(name.removeprefix("signals/"))
    column = first_of(selection.trial_columns(recording.trials), [name, name.removeprefix("trials/")])
    derived = None if signal else derive(recording, name, or_column=bool(column))
    if isinstance(derived, Signal):
        signal, column = derived, None
    if signal and column:
        raise InputError(f"{name} is both a signal and a trial column. Write signals/{name} or trials/{name}.")
    if signal:
        recording.notes += signal.notes()
        target = _describe(name, signal.examples(), kind, per_trial=False, unit=signal.unit, period=signal.period)
        target.column_names = signal.columns
        return TargetValues(
            target, signal.as_target(labels=target.kind == "class", period=target.period, lowest=target.lowest)
        )
    if not column and derived is None:
        recording.variables.explain_absence(name.removeprefix("signals/"))
        known = [*recording.signals, *selection.trial_columns(recording.trials)]
        offer = suggest(name, known) if known else "It has none: `inspect` lists them, and data.tables adds more."
        raise InputError(f"has no signal or trial column {name!r} for data.targets. {offer}")
    if recording.windows is None:
        raise InputError(f"its trials have no times, so {name} can't be placed. Set data.align_to.")
    values = derived if isinstance(derived, np.ndarray) else _cells(recording.trials[column], name)
    target = _describe(name, values, kind, per_trial=True)
    values = values.reshape(len(values), *target.shape)
    return TargetValues(target, _class_indices(values, target.classes) if target.classes else values.astype(np.float64))


def derive(recording: Recording, text: str, *, or_column: bool = False) -> Signal | np.ndarray | None:
    """The signal, or the value for each trial, that an expression gives. None for a plain name.

    With `or_column`, text that is no expression is taken for a loose spelling of a trial column.
    """
    signals, columns = recording.signals, list(recording.trials)
    homes = {name: ("trials", name) for name in columns} | {name: ("signals", name) for name in signals}
    for home, names in (("trials", columns), ("signals", signals)):
        homes |= {f"{home}/{name}": (home, name) for name in names}
    misspelt_path = re.fullmatch(r"\w+(/\w+)+", text) and not homes.keys() >= set(text.split("/"))
    if text in homes or misspelt_path or not OPERATOR.search(text):
        return None
    loaded: dict[str, Operand] = {}

    def load(name: str) -> Operand:
        if name in signals and name in columns:
            raise InputError(f"{name} is both a signal and a trial column. Write signals/{name} or trials/{name}.")
        home, own = homes[name]
        if home == "trials":
            return selection.operand(recording.trials[own])
        return loaded.get(name, Operand(np.zeros((1, 1))))  # The parser only asks whether it is text.

    def on_signals(times: np.ndarray, max_gap: float) -> Operand:
        for place, name in enumerate(expression.used):
            loaded[name] = signals[homes[name][1]].operand(times if place else None)
        # Trials with clocks of their own only seem to follow each other.
        trials = np.searchsorted(recording.variables.trial_starts() - 1e-9, times)
        return expression.evaluate(
            np.where((np.diff(times) <= max_gap) & (np.diff(trials) == 0), np.diff(times), np.nan)
        )

    try:
        expression = Expression(text, homes, load, "data.targets", "signal or trial column")
        if len(kinds := {homes[name][0] for name in expression.used}) > 1:
            raise InputError(f"data.targets: {text!r} mixes signals and trial columns. Use only one kind.")
        if kinds == {"signals"}:
            recording.notes += [note for name in expression.used for note in signals[homes[name][1]].notes()]
            return signals[homes[expression.used[0]][1]].derived(text, on_signals)
        values = expression.evaluate().values
    except InputError:
        if or_column:
            return None
        raise
    return values[:, 0] if values.shape[1] == 1 else values


def _cells(column: pd.Series, name: str) -> np.ndarray:
    """Booleans, numbers with NaN for a missing one, or text with "" for a missing one."""
    column = column.infer_objects()
    if column.dtype.kind in "biu" and not column.hasnans:
        return column.to_numpy(column.dtype.type)
    if pd.api.types.is_numeric_dtype(column):
        return column.to_numpy(np.float64, na_value=np.nan)
    if not any(np.ndim(cell) for cell in column):
        return np.array(selection.cell_labels(column))
    try:
        return np.array(column.tolist(), np.float64)
    except ValueError:
        raise InputError(f"{name} has lists that aren't equally many numbers, so it can't be decoded.") from None


def _describe(
    name: str, values: np.ndarray, kind: TargetKind, *, per_trial: bool, unit: str = "", period: float | None = None
) -> Target:
    text = values.dtype.kind == "U"
    known = values[values != ""] if text else values[np.isfinite(values)]
    shape = () if values.shape[1:] == (1,) and kind == "class" else values.shape[1:]
    distinct = np.unique(known)
    if len(distinct) < 2:
        has = f"the one value {distinct[0]}" if len(distinct) else "no values"
        raise InputError(f"{name} has {has}, so there is nothing to decode. Leave the session out of --data.")
    if kind == "auto":
        few = len(distinct) <= min(INFERRED_CLASSES, len(known) / REPEATS) and math.prod(shape) == 1
        named = per_trial and not text and ANGLE_COLUMN.search(name) and _spans_a_turn(distinct)
        kind = "class" if text or values.dtype == bool or few else "angle" if period or named else "continuous"
    fields: dict[str, Any] = {"kind": kind, "per_trial": per_trial, "shape": shape, "unit": unit}
    if kind == "class":
        if math.prod(shape) > 1 or len(distinct) > MOST_CLASSES:
            raise InputError(
                f"{name} has {math.prod(shape)} columns and {len(distinct):,} different values, but classes need one "
                f"column and at most {MOST_CLASSES:,}. Change data.targets or data.target_kinds."
            )
        whole = distinct.dtype.kind == "f" and (distinct == distinct.round()).all()
        return Target.model_validate(
            fields | {"shape": (), "classes": (distinct.astype(np.int64) if whole else distinct).tolist()}
        )
    if text:
        raise InputError(f"{name} is text, such as {str(distinct[0])!r}, so its data.target_kinds can only be class.")
    if math.prod(shape) > MOST_COLUMNS:
        raise InputError(f"{name} has {math.prod(shape):,} columns, and at most {MOST_COLUMNS:,} can be decoded.")
    if kind == "angle":
        period = period or _turn(distinct, unit)
        fields |= {"period": period, "lowest": -period / 2 if distinct[0] < -period / 100 else 0.0}
    return Target(**fields)


def _turn(values: np.ndarray, unit: str = "") -> float:
    in_radians = unit.lower().startswith("rad") or (not unit.lower().startswith("deg") and np.ptp(values) < 6.3)
    return 2 * math.pi if in_radians else 360.0


def _spans_a_turn(values: np.ndarray) -> bool:
    return bool(0.8 < np.ptp(values.astype(np.float64)) / _turn(values) <= 1.001)


def _class_indices(values: np.ndarray, classes: list[Label]) -> np.ndarray:
    places = pd.Index(np.array(classes, values.dtype)).get_indexer(pd.Index(values))
    return np.where(places < 0, np.nan, places)


def _known(values: np.ndarray) -> np.ndarray:
    return np.asarray(np.isfinite(values).reshape(len(values), -1).all(axis=1))


def labelled_time(recording: Recording, observed: np.ndarray, targets: Targets, config: SpikeDataConfig) -> np.ndarray:
    """The observed time in which a target is known. The recording's trials are dropped if nothing calls for them."""
    per_trial = [one.values for one in targets.values() if isinstance(one.values, np.ndarray)]
    names, size = " or ".join(targets), config.bin_size
    if not (per_trial or config.needs_trials or recording.own_clocks):
        recording.windows = None
    spans = observed if recording.windows is None else np.nan_to_num(recording.windows)
    owners, places = intervals.repeat(intervals.whole_bins(spans, size).clip(0))
    starts = spans[owners, 0] + places * size
    each = [_known(one.of_bins(starts, size)) for one in targets.values() if not one.target.per_trial]
    known = np.any([np.zeros(len(starts), bool), *each], axis=0)
    if recording.windows is not None:
        labelled = np.any([np.isin(np.arange(len(spans)), owners[known]), *map(_known, per_trial)], axis=0)
        if unlabelled := int(np.sum(~labelled & np.isfinite(recording.windows).all(axis=1))):
            recording.notes.append(f"{unlabelled} of {len(spans)} trials are left out: they have no {names}.")
        kept = intervals.intersect(observed, intervals.merge(recording.windows[labelled]))
    else:
        reach = intervals.merge(starts[known, None] + [0, size + KEPT_GAP_SECONDS]) - [0, KEPT_GAP_SECONDS]
        kept = intervals.intersect(observed, reach)
        if (used := intervals.duration(kept)) < (1 - intervals.NOTABLE_LOSS) * (total := intervals.duration(observed)):
            recording.notes.append(f"Only the time with {names} is used: {used:,.0f} of {total:,.0f} s.")
    if not len(kept):
        raise InputError(f"has no {names} while its spikes were recorded. Check that both are on one clock.")
    return kept


def target_columns(rows: Segments, recording: Recording, targets: Targets) -> tuple[list[np.ndarray], np.ndarray]:
    """Each target as (rows, columns) numbers, and a number for each row that is the same where the rows' classes are.

    A signal is taken at each row's middle.
    """
    size, found, classes = recording.bin_size, [], [np.zeros(len(rows))]
    for one in targets.values():
        target = one.target
        values = (
            one.of_rows(rows, recording) if target.per_trial else one.of_bins(rows.starts + rows.bins // 2 * size, size)
        )
        values = values.reshape(len(rows), -1)[:, :: target.columns // TIMED_COLUMNS + 1].astype(np.float64)
        if target.classes:
            classes.append(pd.Series(values[:, 0]).ffill().fillna(0).to_numpy())
            values = one_hot(values[:, 0])
        elif target.kind == "angle":
            radians = values * (2 * np.pi / target.period)
            values = np.hstack([np.cos(radians), np.sin(radians)])
        found.append(values)
    return found, np.unique(np.column_stack(classes), axis=0, return_inverse=True)[1]


def one_hot(classes: np.ndarray) -> np.ndarray:
    """(samples, classes) for whole numbers from 0. Past 32 classes some share a column, which keeps this small."""
    return np.where(np.isfinite(classes)[:, None], classes[:, None] % 32 == np.arange(32), np.nan)
