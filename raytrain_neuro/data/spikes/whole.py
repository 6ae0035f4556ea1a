"""Lays out all of a recording to be predicted, with the columns that are carried through to the predictions."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np
import pandas as pd

from raytrain_neuro.data.plan import window_counts
from raytrain_neuro.data.session import CARRIED, SPLITS, Session, SpikeInfo, Split
from raytrain_neuro.data.session_writer import SessionWriter
from raytrain_neuro.data.source import Source, reading
from raytrain_neuro.data.spikes import intervals, unobserved
from raytrain_neuro.data.spikes.config import DEFAULT_WINDOW, SpikeDataConfig
from raytrain_neuro.data.spikes.contents import edges_of
from raytrain_neuro.data.spikes.intervals import Segments
from raytrain_neuro.data.spikes.layout import ROW_BINS, Layout, lay_out, observed_pieces
from raytrain_neuro.data.spikes.recording import Recording, load_recording
from raytrain_neuro.data.spikes.signals import Signal
from raytrain_neuro.data.spikes.targets import derive
from raytrain_neuro.messages import InputError

# A larger signal, such as raw voltage or video, is carried only if a setting names it.
CARRIED_COLUMNS, CARRIED_VALUES = 16, 2e7
BETWEEN_TRIALS = -1
Timed = dict[str, Iterator[np.ndarray]]


def lay_out_whole(recording: Recording, config: SpikeDataConfig, writer: SessionWriter, *, fill: bool) -> Layout:
    """With nothing held out or left out. `writer.info` gets the session's `stretches` and `trial_count`."""
    trained = writer.trained.spikes if writer.trained else SpikeInfo({})
    config = config.model_copy(update={"bin_size": (size := recording.bin_size)})
    per_trial = [name for name, target in trained.targets.items() if target["per_trial"] and config.supervised]
    if per_trial and recording.windows is None:
        raise InputError(f"has no trials, and {per_trial[0]} is decoded for each trial. data.tables adds them.")
    used, fill = used_units(recording, trained), fill and bool(trained.unit_profile)
    if trained.unit_ids:
        observed = unobserved.time_for_model(recording, used, fill=fill)
    else:
        _, observed = unobserved.choose(recording, used, fill=False)
    trials = recording.windows if recording.own_clocks or trained.within_trials is not False else None
    if trials is not None and trained.trial_bins:
        trials = np.column_stack([trials[:, 0], np.minimum(trials[:, 1], trials[:, 0] + trained.trial_bins * size)])
    _, pieces, origins = observed_pieces(recording, trials, observed, config, [])
    only_trials = recording.own_clocks or config.needs_trials or bool(per_trial)
    rows = _rows(pieces, origins, intervals.NONE if only_trials else intervals.subtract(observed, pieces), size)

    usual = int(np.median(intervals.whole_bins(pieces, size)))
    default = int(config.window / size + 1e-6) if config.window else min(round(DEFAULT_WINDOW / size), usual)
    window = (writer.trained and writer.trained.window) or max(1, default)
    # A model of short trials has learnt their time course, so its windows start where they do.
    aligned = trials is not None and (only_trials or usual < 2 * window)
    touching = rows.starts[1:] - (rows.starts + rows.bins * size)[:-1] < size
    continues = touching & ((np.diff(rows.origins) == 0) | (not aligned))
    info = SpikeInfo(writer.info)
    info.stretches, info.trial_count = np.flatnonzero(np.r_[True, ~continues]).tolist(), len(recording.trials)

    layout = Layout(recording, np.arange(len(recording.units)), rows, window, trials is not None, trials is not None)
    if fill and unobserved.has_gaps(recording, used, rows):
        means = pd.Series(trained.unit_profile["means"], trained.unit_ids)
        layout.fill_means = means.reindex(recording.units.index, fill_value=0.0).to_numpy()
        recording.notes.append(
            "Some units were unobserved for part of the time. The model gets random draws at their training means "
            "there, and their counts are written as NaN."
        )
    return layout


def used_units(recording: Recording, trained: SpikeInfo) -> np.ndarray:
    """The places of the model's units, in its order. A file that lacks any is refused later."""
    if not trained.unit_ids:
        return np.flatnonzero(recording.units.kept)
    places = recording.units.index.get_indexer(trained.unit_ids)
    return places if (places >= 0).all() else np.arange(len(recording.units))


def _rows(pieces: np.ndarray, origins: np.ndarray, between: np.ndarray, bin_size: float) -> Segments:
    every = np.concatenate([pieces, between])
    origins = np.r_[origins, np.full(len(between), BETWEEN_TRIALS)]
    rows = Segments(
        every[:, 0], intervals.whole_bins(every, bin_size), origins, np.full(len(every), SPLITS.index("test"))
    )
    if not rows.bins.any():
        raise InputError(f"has less than one bin of {bin_size:g} s. Leave it out of --data.")
    return Segments.join([rows[rows.bins > 0]]).cut(ROW_BINS, 1, bin_size)


def carried_columns(
    layout: Layout, source: Source, config: SpikeDataConfig, writer: SessionWriter
) -> tuple[Timed, dict[str, np.ndarray]]:
    """The timed and the fixed columns that go to the predictions, and not to the model."""
    recording, rows, size = layout.recording, layout.rows, layout.recording.bin_size
    # Only the recording that the model was trained on has splits.
    known = writer.trained if writer.trained and writer.trained.digest == writer.digest else None
    stored = (known.intervals or _reproduced_splits(source, config, known)) if known else {}
    splits = [np.reshape(stored.get(split, ()), (-1, 2)) for split in SPLITS]
    trials = edges_of(recording.trials) if recording.windows is None else recording.windows
    of_bins: dict[str, Callable[[np.ndarray, float], np.ndarray]] = {
        "trial": partial(_holder, trials, np.arange(len(trials))),
        "split": partial(_holder, np.concatenate(splits), np.repeat(range(len(SPLITS)), list(map(len, splits)))),
        **{f"signals/{signal.name}": signal.resample for signal in carried_signals(recording, config)},
    }
    timed: Timed = {
        CARRIED + name: map(values, rows.bin_starts(size), repeat(size)) for name, values in of_bins.items()
    }
    if layout.fill_means is not None:
        timed[f"{CARRIED}observed"] = unobserved.masks(recording, layout.units, rows)
    # The trials come first, so that a trial's number doesn't depend on the pauses before it.
    return timed, {f"{CARRIED}sample": np.argsort(np.argsort(rows.origins == BETWEEN_TRIALS, kind="stable"))}


def _holder(edges: np.ndarray, labels: np.ndarray, starts: np.ndarray, bin_size: float) -> np.ndarray:
    """The label of the latest interval that has begun at each bin's centre, or -1 if it has ended."""
    real = np.flatnonzero(edges[:, 1] > edges[:, 0])
    order, centres = real[np.argsort(edges[real, 0], kind="stable")], starts + bin_size / 2
    places = np.searchsorted(edges[order, 0], centres)
    return np.where(centres < np.r_[-np.inf, edges[order, 1]][places], np.r_[-1, labels[order]][places], -1)


def _reproduced_splits(source: Source, config: SpikeDataConfig, known: Session) -> Mapping[Split, Any]:
    """For a session that has no stored intervals. No label is better than a wrong one.

    A decoder's splits also depend on its targets, and other ones can have the same sizes.
    """
    if config.supervised:
        return {}
    with suppress(InputError), reading(source):  # The tables beside it, with its labels, may be gone.
        layout = lay_out(load_recording(source, config), config.model_copy(update={"min_rate": 0}), fill=False)
        lengths = layout.rows.lengths()
        same = layout.window == known.window and known.rows == {split: len(one) for split, one in lengths.items()}
        if same and known.windows == window_counts(lengths, layout.window):
            return layout.rows.split_intervals(layout.recording.bin_size)
    return {}


def carried_signals(
    recording: Recording, config: SpikeDataConfig, how: str = "written with the predictions"
) -> list[Signal]:
    """A prediction needs none of them, so a fault in one, or in listing them, costs only a note."""
    found, faults = [], []
    try:
        signals = list(recording.signals.values())
    except InputError as error:
        signals, faults = [], [error]
    for name in config.targets or ():
        with suppress(InputError):  # New data needn't have what was decoded.
            signals += [one] if isinstance(one := derive(recording, name), Signal) else []
    for signal in signals:
        if signal.name in config.named_signals or (signal.width <= CARRIED_COLUMNS and signal.size <= CARRIED_VALUES):
            try:
                signal.resample(np.zeros(1), recording.bin_size)  # Any fault shows now, and not while writing.
                found.append(signal)
            except InputError as error:
                faults.append(error)
    recording.notes += dict.fromkeys(f"Not all its signals are {how}: {one}" for one in faults)
    return found
