"""Chooses the part of a recording that a decoder can learn from, and gives the splits its targets."""

from collections.abc import Iterable, Mapping
from functools import partial

import numpy as np
import pandas as pd
from scipy import fft

from raytrain_neuro.data.spikes import intervals
from raytrain_neuro.data.spikes.autocorrelation import standardised
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.layout import NOTABLE_LOSS, Layout, lay_out
from raytrain_neuro.data.spikes.recording import Recording
from raytrain_neuro.data.spikes.segments import Segments
from raytrain_neuro.data.spikes.stretches import one_hot
from raytrain_neuro.data.spikes.targets import TargetValues
from raytrain_neuro.messages import InputError

# A shorter gap in the targets is kept, because its spikes are context for the bins around it.
KEPT_GAP_SECONDS = 5.0
# So many of a wide target's columns tell how slowly it changes.
TIMED_COLUMNS = 32
# The units' gaps follow a target if they correlate this well, or this many deviations better than their shifts.
PLAIN_CORRELATION, PLAIN_DEVIATIONS = 0.7, 5
MOST_PIECES = 4000


def _known(values: np.ndarray) -> np.ndarray:
    return np.asarray(np.isfinite(values).reshape(len(values), -1).all(axis=1))


def _known_bins(targets: Iterable[TargetValues], starts: np.ndarray, bin_size: float) -> np.ndarray:
    known = [_known(one.of_bins(starts, bin_size)) for one in targets if not one.target.per_trial]
    return np.any([np.zeros(len(starts), bool), *known], axis=0)


def labelled_layout(
    recording: Recording, observed: np.ndarray, targets: Mapping[str, TargetValues], config: SpikeDataConfig
) -> Layout:
    notes = recording.notes
    per_trial = [name for name, one in targets.items() if one.target.per_trial]
    if config.supervised:
        observed = labelled_time(recording, observed, targets, config)
        values = partial(_targets_of, recording=recording, targets=targets)
        layout = lay_out(recording, observed, config, notes, targets_of=values, one_length=bool(per_trial))
    else:
        layout = lay_out(recording, observed, config, notes)
    if per_trial and not layout.within_trials:
        raise InputError(f"{per_trial[0]} belongs to trials, but the windows don't. Train with data.intervals=trials.")
    return layout


def labelled_time(
    recording: Recording, observed: np.ndarray, targets: Mapping[str, TargetValues], config: SpikeDataConfig
) -> np.ndarray:
    """The observed time in which a target is known. The recording's trials are dropped if nothing calls for them."""
    per_trial = [one.values for one in targets.values() if isinstance(one.values, np.ndarray)]
    names, size = " or ".join(targets), config.bin_size
    if not (per_trial or config.needs_trials or "clock_zero" in recording.trials):
        recording.windows = None
    spans = observed if recording.windows is None else np.nan_to_num(recording.windows)
    owners, places = intervals.repeat(intervals.whole_bins(spans, size).clip(0))
    starts = spans[owners, 0] + places * size
    known = _known_bins(targets.values(), starts, size)
    if recording.windows is not None:
        labelled = np.any([np.isin(np.arange(len(spans)), owners[known]), *map(_known, per_trial)], axis=0)
        if unlabelled := int(np.sum(~labelled & np.isfinite(recording.windows).all(axis=1))):
            recording.notes.append(f"{unlabelled} of {len(spans)} trials are left out: they have no {names}.")
        kept = intervals.intersect(observed, intervals.merge(recording.windows[labelled]))
    else:
        reach = intervals.merge(starts[known, None] + [0, size + KEPT_GAP_SECONDS]) - [0, KEPT_GAP_SECONDS]
        kept = intervals.intersect(observed, reach)
        if (used := intervals.duration(kept)) < (1 - NOTABLE_LOSS) * (total := intervals.duration(observed)):
            recording.notes.append(f"Only the time with {names} is used: {used:,.0f} of {total:,.0f} s.")
    if not len(kept):
        raise InputError(f"has no {names} while its spikes were recorded. Check that both are on one clock.")
    return kept


def gaps_follow_targets(
    recording: Recording, units: np.ndarray, rows: Segments, targets: Mapping[str, TargetValues]
) -> bool:
    """Whether a target can be told from which units were observed. No filling of the gaps would hide that."""
    size, step = recording.bin_size, -(-int(rows.bins.sum()) // MOST_PIECES)
    own = [recording.unit_observed[unit] for unit in units.tolist() if unit in recording.unit_observed]
    for name, one in targets.items():
        pieces = rows if one.target.per_trial else rows.cut(step, 1, size)
        seen = np.column_stack([intervals.covers(spans, pieces.starts, pieces.bins * size) for spans in own])
        masks, values = (
            np.nan_to_num(standardised(columns))
            for columns in (np.column_stack([seen, seen.mean(1)]), _targets_of(pieces, recording, {name: one})[0][0])
        )
        spectra, strength = fft.rfft(masks, axis=0), np.zeros(len(pieces))
        for column in fft.rfft(values, axis=0).conj().T:
            squares = np.square(fft.irfft(spectra * column[:, None], len(pieces), axis=0) / len(pieces))
            strength += squares.sum(1)
            if squares[0].max(initial=0) > PLAIN_CORRELATION**2:
                return True
        if len(pieces) > 1 and strength[0] > strength[1:].mean() + PLAIN_DEVIATIONS * strength[1:].std():
            return True
    return False


def _targets_of(
    rows: Segments, recording: Recording, targets: Mapping[str, TargetValues]
) -> tuple[list[np.ndarray], np.ndarray]:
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
