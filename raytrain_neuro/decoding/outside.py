"""Decoders that were trained elsewhere: their predictions, or a function of counts, as the metrics take them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from raytrain_neuro.data.session import Session, Split
from raytrain_neuro.data.spikes import Recording, Signal, Target, intervals
from raytrain_neuro.data.spikes.config import Variable
from raytrain_neuro.data.spikes.contents import Series, Times
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.decoding.estimates import Estimates, encoded, targets_of
from raytrain_neuro.decoding.timeline import TargetRows
from raytrain_neuro.messages import InputError, listed, suggest, warn
from raytrain_neuro.training.outputs import Rows

TIMES, TRIALS = "timestamps", "trials"
AS_GIVEN = Variable(time_unit="s", missing=[], period=0, by=[])


class UncoveredError(InputError):
    """A bin or trial that is scored has no finite prediction."""


def _array(values: Any, name: str) -> np.ndarray:
    try:
        if isinstance(values, torch.Tensor):
            values = values.detach().cpu()
            return (values.double() if values.is_floating_point() else values).numpy()
        return np.asarray(values)
    except (ValueError, TypeError):
        raise InputError(f"{name} isn't an array with rows of one shape.") from None


def _numbers(values: np.ndarray, name: str) -> np.ndarray:
    if values.dtype.kind not in "biuf":
        raise InputError(f"{name} must be numbers, not {values.dtype}.")
    return np.where(np.isfinite(values), values, np.nan).astype(np.float64)


@dataclass(frozen=True)
class Values:
    """(samples, columns) of one target, with NaN for none: in its own units, classes' places, or `probabilities`."""

    target: Target
    values: np.ndarray
    probabilities: bool = False

    @classmethod
    def of(cls, name: str, target: Target, given: Any, axes: tuple[int, ...], meaning: str) -> "Values":
        """`given` must start with these `axes`, which are the samples."""
        values, classes = _array(given, name), target.classes
        rest = values.shape[len(axes) :] if values.shape[: len(axes)] == axes else None
        if classes and rest == (len(classes),):
            values = _numbers(values, name).reshape(-1, len(classes))
            if (values < 0).any() or (np.abs(values.sum(1) - 1) > 0.02).any():
                raise InputError(f"{name} isn't probabilities, which are at least 0 and sum to 1. Apply a softmax.")
            return cls(target, values, probabilities=True)
        if rest != target.shape and not (target.columns == 1 and rest in ((), (1,))):
            other = f", or {(*axes, len(classes))} probabilities" if classes else ""
            raise InputError(
                f"{name} has shape {values.shape}, and must be {(*axes, *target.shape)}{other}: {meaning}."
            )
        if not classes:
            return cls(target, _numbers(values, name).reshape(-1, target.columns))
        labels = pd.Series(values.ravel().tolist(), dtype=object)
        places = labels.map({label: place for place, label in enumerate(classes)}.get).to_numpy(float)
        if len(unknown := labels[np.isnan(places) & labels.notna() & (labels != "")]):
            known = listed(list(map(repr, classes)), 20)
            raise InputError(f"{name} has the label {unknown.iloc[0]!r}, but this session's classes are {known}.")
        return cls(target, places[:, None])

    @property
    def labels(self) -> bool:
        return bool(self.target.classes) and not self.probabilities

    def estimates(self, values: np.ndarray) -> np.ndarray:
        """For some of its rows, or resampled ones."""
        by_bin = self.target.model_copy(update={"per_trial": False})
        return values if self.probabilities else encoded(by_bin, torch.from_numpy(values)[None])[0].numpy()


class Predictions:
    """One session's, checked: `timestamps` with each signal's values, and a value a trial for the other targets."""

    def __init__(self, data: SessionData, given: Any, recording: Callable[[], Recording]) -> None:
        self._data, self._recording, targets = data, recording, targets_of(data.session)
        signals = not all(target.per_trial for target in targets.values())
        needed = [*[TIMES] * signals, *targets]
        if not isinstance(given, Mapping):
            raise InputError(f"give a dict with the keys {', '.join(needed)}, not a {type(given).__name__}.")
        known = [*needed, *[TRIALS] * any(target.per_trial for target in targets.values())]
        if lacking := [key for key in needed if key not in given]:
            raise InputError(f"there is no {lacking[0]!r} among {listed(list(map(repr, given)), 10) or 'its keys'}.")
        if unknown := [str(key) for key in given if key not in known]:
            raise InputError(f"{unknown[0]!r} isn't among data.targets. {suggest(unknown[0], known)}")
        self._times = _numbers(_array(given[TIMES], TIMES), TIMES) if signals else np.zeros(1)
        if self._times.ndim != 1 or not len(self._times) or np.isnan(self._times).any():
            raise InputError(f"{TIMES} must be finite seconds of shape (samples,), and has shape {self._times.shape}.")
        self._trials = self._given_trials(given) if TRIALS in known else np.zeros(0, int)
        each = {
            False: ((len(self._times),), f"a row for each of the {TIMES}"),
            True: ((len(self._trials),), f"a row for each of the recording's trials, or of those in `{TRIALS}`"),
        }
        self.values = {name: Values.of(name, one, given[name], *each[one.per_trial]) for name, one in targets.items()}

    def _given_trials(self, given: Mapping[str, Any]) -> np.ndarray:
        total = len(self._recording().trials)
        trials = _array(given.get(TRIALS, np.arange(total)), TRIALS)
        fits = trials.ndim == 1 and trials.dtype.kind in "iu" and np.isin(trials, np.arange(total)).all()
        if not fits or len(np.unique(trials)) < len(trials):
            raise InputError(f"{TRIALS} must be different whole numbers from 0 to {total - 1}: places in its trials.")
        return trials

    def estimates(self, rows: TargetRows, split: Split) -> Rows:
        """(bins, width) for each target. Where there is no truth, a missing prediction is the mean of the others."""
        size, found = self._data.session.bin_size, {}
        starts = rows.starts.repeat(rows.bins) + rows.places() * size
        for name, one in self.values.items():
            scored = np.isfinite(rows.truths(name))
            if one.target.per_trial:
                every = np.full((len(self._recording().trials), one.values.shape[1]), np.nan)
                every[self._trials] = one.values
                trials = self._recording().trials_at(rows.starts)
                made = one.estimates(every[trials]).repeat(rows.bins, 0)
            else:
                made = one.estimates(self._resampled(name, one, starts, split))
            if (missing := (scored & ~np.isfinite(made.astype(np.float32))).any(1)).any():
                where = f"{missing.sum():,} of the {scored.any(1).sum():,} bins of the {split} split"
                first = f"the first at {starts[missing][0]:.10g} s. Its {TIMES} run from {self._times.min():g} to "
                first += f"{self._times.max():g}, and must be seconds on the recording's clock"
                if one.target.per_trial:
                    lost = trials[missing[rows.offsets]]
                    where, first = f"{len(lost):,} trials of the {split} split", f"such as trial {lost[0]}"
                raise UncoveredError(f"{name} has no finite prediction for {where}, {first}.")
            known = np.isfinite(made)
            found[name] = np.where(known, made, np.where(known, made, 0).sum(0) / known.sum(0).clip(1))
        return found

    def _resampled(self, name: str, one: Values, starts: np.ndarray, split: Split) -> np.ndarray:
        """As a signal is, except that a bin with a missing sample is missing."""
        order, size, target = np.argsort(self._times, kind="stable"), self._data.session.bin_size, one.target
        times, values = self._times[order], one.values[order]
        signal = Signal(Series(name, values, {"": Times(times, "s")}), declared=AS_GIVEN)
        signal = signal.as_target(labels=one.labels, period=target.period, lowest=target.lowest)
        made = signal.resample(starts, size)
        # Predictions that are sparser than the bins also stand for half a step on each side.
        centres, step = starts + size / 2, np.median(steps) if len(steps := np.diff(np.unique(times))) else 0
        nearest = np.searchsorted((times[1:] + times[:-1]) / 2, centres)
        near = np.abs(times[nearest] - centres) <= step / 2 + 1e-6
        made = np.where(np.isnan(made) & near[:, None], values[nearest], made)
        first, end = np.searchsorted(times, np.stack([starts, starts + size]) - intervals.tolerance(starts))
        at_starts = np.abs(times[first.clip(max=len(times) - 1)] - starts) < size / 1000
        if split == "test" and np.isclose(step, size) and at_starts.mean() > 0.5:
            warn(f"{self._data.session.id}: the {TIMES} are the bins' starts. For values of bins, give their centres.")
        missing = np.pad(np.cumsum(np.isnan(values), 0), ((1, 0), (0, 0)))
        return np.where(missing[end] > missing[first], np.nan, made)


class FunctionDecoder(torch.nn.Module):
    """A function from (windows, bins, units) counts to the targets' values, in the place of a decoder's network.

    Attributes:
        labelled: The targets for which it has given labels, and not probabilities.
    """

    def __init__(self, function: Callable[[torch.Tensor, Session], Any]) -> None:
        super().__init__()
        self._function, self.labelled = function, set[str]()

    def forward(self, counts: torch.Tensor, recorded: torch.Tensor, session: Session) -> Estimates:
        targets, found = targets_of(session), {}
        made = self._function(counts.clone(), session)
        if len(targets) == 1 and not isinstance(made, Mapping):
            made = dict.fromkeys(targets, made)
        if not isinstance(made, Mapping) or set(made) != set(targets):
            raise InputError(f"The function must return a dict with the keys {', '.join(targets)}.")
        for name, target in targets.items():
            axes = tuple(counts.shape[: 1 if target.per_trial else 2])
            meaning = f"a value for each {'window' if target.per_trial else 'bin'} of counts {tuple(counts.shape)}"
            one = Values.of(f"The function's {name}", target, made[name], axes, meaning)
            self.labelled |= {name} if one.labels else set()
            found[name] = torch.from_numpy(one.estimates(one.values)).float().reshape(*axes, -1)
            if not found[name].isfinite().all():
                raise InputError(f"The function's {name} isn't finite for some counts of session {session.id}.")
        return found
