"""Lays out all of a recording to be predicted, with the columns that are carried through to the predictions."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from raytrain_neuro.data.plan import window_counts
from raytrain_neuro.data.session import CARRIED, SPLITS, Session, Split
from raytrain_neuro.data.source import Source, reading
from raytrain_neuro.data.spikes import intervals, unobserved
from raytrain_neuro.data.spikes.config import DEFAULT_WINDOW, SpikeDataConfig
from raytrain_neuro.data.spikes.contents import spans
from raytrain_neuro.data.spikes.layout import ROW_BINS, Layout, observed_pieces
from raytrain_neuro.data.spikes.loading import load
from raytrain_neuro.data.spikes.recording import Recording
from raytrain_neuro.data.spikes.segments import Segments
from raytrain_neuro.data.spikes.sessions import Design, design_session
from raytrain_neuro.data.writer import SessionWriter
from raytrain_neuro.messages import InputError

# A larger signal, such as raw voltage or video, is carried only if a setting names it.
CARRIED_COLUMNS, CARRIED_VALUES = 16, 2e7
BETWEEN_TRIALS = -1
Timed = dict[str, Iterator[np.ndarray]]


def whole_session(
    source: Source, config: SpikeDataConfig, writer: SessionWriter, *, fill: bool
) -> tuple[Design, Timed, dict[str, np.ndarray]]:
    """A design with nothing held out or left out, and its timed and fixed columns to carry.

    `info["stretches"]` gets the rows that don't continue the one before, and `info["trial_count"]` the trials.
    """
    trained = writer.trained.info if writer.trained else {}
    recording = load(source, config.model_copy(update={"quality": None, "subjects": None}))
    config = config.model_copy(update={"bin_size": (size := recording.bin_size)})
    per_trial = [name for name, target in trained.get("targets", {}).items() if target["per_trial"]]
    with reading(source):
        if config.supervised and per_trial and recording.windows is None:
            raise InputError(f"has no trials, and {per_trial[0]} is decoded for each trial. data.tables adds them.")
        every, used = np.arange(len(recording.units)), used_units(recording, trained)
        fill = fill and "unit_profile" in trained
        if trained:
            observed = _usable_time(recording, used, fill=fill)
        else:
            _, observed = unobserved.choose(recording, used, recording.notes, fill=False)
        own_clocks = "clock_zero" in recording.trials
        trials = recording.windows if own_clocks or trained.get("within_trials", True) else None
        if trials is not None and "trial_bins" in trained:
            ends = np.minimum(trials[:, 1], trials[:, 0] + trained["trial_bins"] * size)
            trials = np.column_stack([trials[:, 0], ends])
        _, pieces, origins = observed_pieces(recording, trials, observed, config, [])
        only_trials = own_clocks or config.needs_trials or bool(config.supervised and per_trial)
        rows = _rows(pieces, origins, intervals.NONE if only_trials else intervals.subtract(observed, pieces), size)
        usual = int(np.median(intervals.whole_bins(pieces, size)))
        default = int(config.window / size + 1e-6) if config.window else min(round(DEFAULT_WINDOW / size), usual)
        window = (writer.trained and writer.trained.window) or max(1, default)
        # A model of short trials has learnt their time course, so its windows start where they do.
        aligned = trials is not None and (only_trials or usual < 2 * window)
        touching = rows.starts[1:] - (rows.starts + rows.bins * size)[:-1] < size
        continues = touching & ((np.diff(rows.origins) == 0) | (not aligned))
        writer.info.update(
            stretches=np.flatnonzero(np.r_[True, ~continues]).tolist(), trial_count=len(recording.trials)
        )

        def by_row(values: Callable[[np.ndarray], np.ndarray]) -> Iterator[np.ndarray]:
            return (values(start + np.arange(bins) * size) for start, bins in zip(rows.starts, rows.bins, strict=True))

        columns = {"trial": _trial_finder(recording), "split": _split_finder(source, config, writer, size)}
        timed = {CARRIED + name: by_row(one) for name, one in (columns | _signals(recording, config)).items()}
    fill_means = None
    if fill and unobserved.has_gaps(recording, used, rows):
        means = pd.Series(trained["unit_profile"]["means"], trained["unit_ids"])
        fill_means = means.reindex(recording.units.index, fill_value=0.0).to_numpy()
        timed[f"{CARRIED}observed"] = unobserved.masks(recording, every, rows)
        recording.notes.append(
            "Some units were unobserved for part of the time. The model gets random draws at their training means "
            "there, and their counts are written as NaN."
        )
    # The trials come first, so that a trial's number doesn't depend on the pauses before it.
    samples = np.argsort(np.argsort(rows.origins == BETWEEN_TRIALS, kind="stable"))
    layout = Layout(rows, window, trials is not None, trials is not None)
    design = Design(recording, layout, every, recording.notes, {}, fill_means)
    return design, timed, {f"{CARRIED}sample": samples}


def used_units(recording: Recording, trained: Mapping[str, Any]) -> np.ndarray:
    """The places of the model's units, in its order. A file that lacks any is refused later."""
    if "unit_ids" not in trained:
        return np.flatnonzero(recording.units.kept)
    places = recording.units.index.get_indexer(trained["unit_ids"])
    return places if (places >= 0).all() else np.arange(len(recording.units))


def _usable_time(recording: Recording, units: np.ndarray, *, fill: bool) -> np.ndarray:
    """A unit that wasn't observed mustn't pass for a silent one, so without `fill` the model needs all its units."""
    observed = unobserved.time_with(recording, units, len(units) * (unobserved.LEAST_SHARE if fill else 1))
    if len(recording.observed) and not len(observed):
        lacking = recording.units.index[[unit for unit in units.tolist() if unit in recording.unit_observed]]
        raise InputError(
            f"has no time in which {'enough' if fill else 'all'} of the model's units were observed ({len(lacking)} "
            f"have gaps: {', '.join(lacking[:5])}). Fit the model to the others with `train --init-from`."
        )
    unobserved.note_lost_time(recording, observed, recording.notes)
    return observed


def _rows(pieces: np.ndarray, origins: np.ndarray, between: np.ndarray, bin_size: float) -> Segments:
    every = np.concatenate([pieces, between])
    origins = np.r_[origins, np.full(len(between), BETWEEN_TRIALS)]
    rows = Segments(
        every[:, 0], intervals.whole_bins(every, bin_size), origins, np.full(len(every), SPLITS.index("test"))
    )
    if not rows.bins.any():
        raise InputError(f"has less than one bin of {bin_size:g} s. Leave it out of --data.")
    return Segments.join([rows[rows.bins > 0]]).cut(ROW_BINS, 1, bin_size)


def _holder(edges: np.ndarray, labels: np.ndarray, bin_size: float, starts: np.ndarray) -> np.ndarray:
    """The label of the latest interval that has begun at each bin's centre, or -1 if it has ended."""
    real = np.flatnonzero(edges[:, 1] > edges[:, 0])
    order, centres = real[np.argsort(edges[real, 0], kind="stable")], starts + bin_size / 2
    places = np.searchsorted(edges[order, 0], centres)
    return np.where(centres < np.r_[-np.inf, edges[order, 1]][places], np.r_[-1, labels[order]][places], -1)


def _trial_finder(recording: Recording) -> Callable[[np.ndarray], np.ndarray]:
    edges = spans(recording.trials) if recording.windows is None else recording.windows
    return partial(_holder, edges, np.arange(len(edges)), recording.bin_size)


def _split_finder(
    source: Source, config: SpikeDataConfig, writer: SessionWriter, bin_size: float
) -> Callable[[np.ndarray], np.ndarray]:
    """Only the recording that the model was trained on has splits."""
    known = writer.trained if writer.trained and writer.trained.digest == writer.digest else None
    stored = (known.intervals or _reproduced_splits(source, config, known)) if known else {}
    parts = [np.reshape(stored.get(split, ()), (-1, 2)) for split in SPLITS]
    return partial(_holder, np.concatenate(parts), np.repeat(range(len(SPLITS)), list(map(len, parts))), bin_size)


def _reproduced_splits(source: Source, config: SpikeDataConfig, known: Session) -> Mapping[Split, Any]:
    """For a session that has no stored intervals. No label is better than a wrong one.

    A decoder's splits also depend on its targets, and other ones can have the same sizes.
    """
    if config.supervised:
        return {}
    with suppress(InputError):  # The tables beside it, with its labels, may be gone.
        design = design_session(source, config.model_copy(update={"min_rate": 0}), fill=False)
        rows, window = design.layout.rows, design.layout.window
        lengths = {split: rows.bins[rows.splits == number].tolist() for number, split in enumerate(SPLITS)}
        same = window == known.window and known.rows == {split: len(one) for split, one in lengths.items()}
        if same and known.windows == window_counts(lengths, window):
            return rows.split_intervals(design.recording.bin_size)
    return {}


def _signals(recording: Recording, config: SpikeDataConfig) -> dict[str, Callable[[np.ndarray], np.ndarray]]:
    named = {*(config.signals or ()), *(name.removeprefix("signals/") for name in config.targets or ())}
    found: dict[str, Callable[[np.ndarray], np.ndarray]] = {}
    for name, signal in recording.signals.items():
        small = math.prod(signal.shape[1:]) <= CARRIED_COLUMNS and math.prod(signal.shape) <= CARRIED_VALUES
        try:
            if name in named or small:
                signal.resample(np.zeros(1), recording.bin_size)  # Any fault shows now, and not while writing.
                found[f"signals/{name}"] = partial(signal.resample, bin_size=recording.bin_size)
        except InputError as error:
            if (note := f"Not all its signals are written with the predictions: {error}") not in recording.notes:
                recording.notes.append(note)
    return found
