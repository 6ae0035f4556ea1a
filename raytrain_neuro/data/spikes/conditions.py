"""Finds some training trials and their conditions, for the report's PSTHs."""

import re
from typing import Any

import numpy as np

from raytrain_neuro.data.files.spelling import labels
from raytrain_neuro.data.spikes import choices, trials
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.layout import Layout
from raytrain_neuro.data.spikes.recording import Recording
from raytrain_neuro.data.splits import TRAIN

MOST_TRIALS, MOST_WINDOWS, MOST_CONDITIONS = 120, 3, 10
USUAL_NAME = re.compile("condition|target|stim|choice|direction|contrast|type", re.IGNORECASE)


def conditions(recording: Recording, layout: Layout, config: SpikeDataConfig) -> dict[str, Any] | None:
    """The `column`, and each trial's label and first bin in the training rows laid end to end. All have `bins`."""
    if recording.windows is None:
        return None
    rows, size = layout.rows[layout.rows.splits == TRAIN], recording.bin_size
    starts, ends = np.nan_to_num(recording.windows).T
    row = (np.searchsorted(rows.starts, starts + size / 2) - 1).clip(0)
    offsets = np.rint((starts - rows.starts[row]) / size).astype(np.int64)
    room = np.where(offsets >= 0, np.minimum(rows.bins[row] - offsets, np.rint((ends - starts) / size)), 0)
    if not (room > 1).any():
        return None
    bins = int(min(np.quantile(room[room > 1], 0.25, method="lower"), MOST_WINDOWS * layout.window))
    firsts = (np.cumsum(rows.bins) - rows.bins)[row] + offsets
    chosen = np.flatnonzero(room >= bins)
    chosen = chosen[np.argsort(firsts[chosen], kind="stable")]
    chosen = chosen[np.r_[True, np.diff(firsts[chosen]) >= bins]]
    chosen = chosen[np.unique(np.arange(MOST_TRIALS) * len(chosen) // MOST_TRIALS)]
    name, values = _column(recording, chosen, config)
    return {"column": name, "bins": bins, "firsts": firsts[chosen].tolist(), "labels": values}


def _column(recording: Recording, chosen: np.ndarray, config: SpikeDataConfig) -> tuple[str, list[str]]:
    """The first with a few values: of those that a setting names, then of those named like a condition, then any."""
    every = trials.trial_columns(recording.trials)
    named = [choices.first_of(every, [name]) for name in [*(config.trial_columns or ()), *(config.targets or ())]]
    for name in filter(None, [*named, *filter(USUAL_NAME.search, every), *every]):
        cells = recording.trials[name].iloc[chosen]
        if name != "split" and not any(np.ndim(cell) for cell in cells):
            cells = cells.map(lambda cell: float(f"{cell:.4g}")) if cells.dtype.kind == "f" else cells
            values = labels(cells.astype(object).where(cells.notna(), None))
            if 2 <= len(set(values) - {""}) <= min(MOST_CONDITIONS, len(values) / 3):
                return name, list(values)
    return "", [""] * len(chosen)
