"""Writes a session's rows: its counts, and the signals, trial columns and targets that were named."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from raytrain_neuro.data.files.text import labels
from raytrain_neuro.data.seeds import keyed_generator, keyed_seed
from raytrain_neuro.data.session import SPLITS, SpikeInfo
from raytrain_neuro.data.session_writer import SessionWriter
from raytrain_neuro.data.source import Source, reading
from raytrain_neuro.data.spikes import intervals, selection, unobserved
from raytrain_neuro.data.spikes.binning import CHUNK_COUNTS, narrow
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.earlier import remember
from raytrain_neuro.data.spikes.intervals import Segments
from raytrain_neuro.data.spikes.layout import Layout, lay_out
from raytrain_neuro.data.spikes.names import first_of
from raytrain_neuro.data.spikes.recording import Activity, Recording, fingerprint, load_recording
from raytrain_neuro.data.spikes.unit_profile import Profiler
from raytrain_neuro.data.spikes.whole import Timed, carried_columns, lay_out_whole, used_units
from raytrain_neuro.data.splits import TRAIN
from raytrain_neuro.messages import InputError

OWN_COLUMNS = ("counts", "start", "true_rates", "recorded")
# The report's PSTHs have at most so many trials, windows and conditions.
MOST_TRIALS, MOST_WINDOWS, MOST_CONDITIONS = 120, 3, 10
USUAL_NAME = re.compile("condition|target|stim|choice|direction|contrast|type", re.IGNORECASE)


def write_session(source: Source, config: SpikeDataConfig, writer: SessionWriter, *, masked: bool = False) -> None:
    """Rows have `counts` (bins, units) and `start` (seconds).

    A decoder's rows are padded to whole windows, and `recorded` is False there. Its signals are NaN in the bins that
    are only context. Rows that are only to be predicted have whichever of the named columns the file has.

    Args:
        masked: Whether the task heeds `observed` (bins, units). That is written only if a unit has gaps, which are
            then filled in `counts`. A decoder scores no counts, so its gaps are filled too, and it gets no mask.
    """
    fill = masked or config.supervised
    with reading(source):
        if writer.whole:
            recording = load_recording(
                source, config.model_copy(update=dict.fromkeys(["quality", "unit_filter", "subjects"]))
            )
            layout = lay_out_whole(recording, config, writer, fill=fill)
            carried, fixed = carried_columns(layout, source, config, writer)
        else:
            remember(recording := load_recording(source, config), source, writer.folder)
            layout, carried, fixed = lay_out(recording, config, writer.folder, fill=fill), {}, {}
        recording, rows = layout.recording, layout.with_context or layout.rows
        own = {*OWN_COLUMNS, "observed"} if masked else set(OWN_COLUMNS)
        if taken := {*(config.signals or ()), *(config.trial_columns or ()), *layout.targets} & own:
            raise InputError(f"{taken.pop()!r} is the name of one of a batch's own columns. Rename it in the file.")
        _describe(layout, config, writer)

        counts = filled_counts(layout, writer.folder)
        profiled = np.full(len(rows), writer.whole) | (rows.splits == TRAIN)
        units = used_units(recording, writer.trained.spikes) if writer.trained else np.arange(len(layout.units))
        profiler = Profiler(len(units), rows.bins[profiled].sum(), recording.bin_size, layout.window)
        timed: Timed = {"counts": map(narrow, profiler.watching(counts, profiled, units)), **carried}
        if layout.fill_means is not None and masked and not writer.whole:
            timed["observed"] = unobserved.masks(recording, layout.units, rows)
        if recording.true_rates is not None and not config.supervised:
            timed["true_rates"] = _binned(recording.true_rates, layout, writer.folder)
        fixed = {"start": rows.starts, **fixed}
        add_named(timed, fixed, layout, config, writer.notes)

        if config.supervised and not writer.whole:
            timed["recorded"] = map(partial(np.ones, dtype=bool), rows.bins)
            # Held-out rows fill whole windows, so that every bin is scored. A trial's value needs no more than it has.
            filled = (rows.splits != TRAIN) & (not any(one.target.per_trial for one in layout.targets.values()))
            windows = -(-rows.bins // layout.window)
            lengths = np.where(filled, windows * layout.window, np.maximum(rows.bins, layout.window))
            timed = {name: map(padded, column, lengths) for name, column in timed.items()}
        _write_rows(rows, timed, fixed, CHUNK_COUNTS // len(recording.units) or 1, writer)
        SpikeInfo(writer.info).unit_profile = profiler.profile()


def _describe(layout: Layout, config: SpikeDataConfig, writer: SessionWriter) -> None:
    recording, info = layout.recording, SpikeInfo(writer.info)
    kept = recording.units.iloc[layout.units]
    writer.window, writer.fingerprint = layout.window, fingerprint(recording, config)
    writer.subject = recording.subject
    writer.notes += recording.notes
    info.unit_ids, info.regions = kept.index.tolist(), kept.region.tolist()
    info.file_unit_ids, info.bin_size = recording.units.index.tolist(), recording.bin_size
    info.trials, info.within_trials = layout.trials, layout.within_trials
    if layout.trial_bins:
        info.trial_bins = layout.trial_bins
    if layout.targets:
        info.targets_digest = keyed_seed(*(one.digest() for one in layout.targets.values()))
        info.targets = {name: one.target.model_dump(mode="json") for name, one in layout.targets.items()}
    if not writer.whole:
        writer.intervals = layout.rows.split_intervals(recording.bin_size)
        if not config.supervised:
            info.conditions = _conditions(recording, layout, config)


def filled_counts(layout: Layout, scratch: Path | None = None) -> Iterator[np.ndarray]:
    """Each row's (bins, units), with random draws where a unit wasn't observed."""
    recording, counts = layout.recording, _binned(layout.recording.activity, layout, scratch)
    if layout.fill_means is None:
        return counts
    masks = unobserved.masks(recording, layout.units, layout.with_context or layout.rows)
    return unobserved.filled(counts, masks, layout.fill_means, keyed_generator("fill", recording.id))


def _binned(activity: Activity, layout: Layout, scratch: Path | None) -> Iterator[np.ndarray]:
    rows = layout.with_context or layout.rows
    for row in activity.rows(rows.starts, rows.bins, layout.recording.bin_size, scratch):
        yield row if len(layout.units) == row.shape[1] else row.take(layout.units, axis=1)


def add_named(
    timed: Timed, fixed: dict[str, np.ndarray], layout: Layout, config: SpikeDataConfig, notes: list[str]
) -> None:
    """The signals, trial columns and targets that the settings name."""
    recording, rows, size = layout.recording, layout.with_context or layout.rows, layout.recording.bin_size
    scored = intervals.merge(layout.rows.spans(size))

    def resampled(name: str, resample: Callable[[np.ndarray, float], np.ndarray]) -> Iterator[np.ndarray]:
        missing = 0
        for number, starts in enumerate(rows.bin_starts(size), 1):
            row, own = resample(starts, size), intervals.holds(scored, starts + size / 2)
            missing += np.isnan(row[own]).any(axis=tuple(range(1, row.ndim))).sum()
            row[~own] = np.nan
            if number == len(rows) and missing:
                notes.append(f"{name} is missing in {missing / layout.rows.bins.sum():.1%} of the bins.")
            yield row.astype(np.float32)

    for name in config.signals or []:
        if name in recording.signals and name not in layout.targets:
            timed[name] = resampled(name, recording.signals[name].resample)
    for name in config.trial_columns or []:
        if first_of(recording.trials, [name]) and name not in layout.targets:
            fixed[name] = _by_row(recording, name, rows)
    for name, one in layout.targets.items():
        if one.target.per_trial:
            fixed[name] = one.of_rows(rows, recording)
        else:
            timed[name] = resampled(name, one.of_bins)


def padded(row: np.ndarray, bins: int) -> np.ndarray:
    filler = np.full((bins - len(row), *row.shape[1:]), np.nan if row.dtype.kind == "f" else 0, row.dtype)
    return np.concatenate([row, filler])


def _by_row(recording: Recording, name: str, rows: Segments) -> np.ndarray:
    """A trial column's value for each row: float64 with NaN for a missing one, or else text."""
    if recording.windows is None:
        raise InputError(f"its trials have no times, so {name} can't be placed. Set data.align_to.")
    column = selection.column(recording.trials, name, "data.trial_columns")
    cells = column.iloc[recording.trials_at(rows.starts)]
    if pd.api.types.is_numeric_dtype(column):
        return cells.to_numpy(np.float64, na_value=np.nan)
    values = np.array(cells.tolist(), object)
    return values.astype(np.float64) if values.ndim > 1 else np.array(labels(values))


def _write_rows(rows: Segments, columns: Timed, fixed: dict[str, np.ndarray], bins: int, writer: SessionWriter) -> None:
    """Hand rows over about `bins` at a time, because each call has a fixed cost that short trials would multiply."""
    for group in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(np.cumsum(rows.bins) // bins)) + 1):
        values = {name: [next(column) for _ in group] for name, column in columns.items()}
        for number, split in enumerate(SPLITS):
            chosen = np.flatnonzero(rows.splits[group] == number)
            timed = {name: [arrays[row] for row in chosen] for name, arrays in values.items()}
            writer.add(split, **timed, **{name: cells[group[chosen]] for name, cells in fixed.items()})


def _conditions(recording: Recording, layout: Layout, config: SpikeDataConfig) -> dict[str, Any] | None:
    """Some training trials for the report's PSTHs.

    It has the `column`, and each trial's label and first bin in the training rows laid end to end. All have `bins`.
    """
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
    name, values = _condition_column(recording, chosen, config)
    return {"column": name, "bins": bins, "firsts": firsts[chosen].tolist(), "labels": values}


def _condition_column(recording: Recording, chosen: np.ndarray, config: SpikeDataConfig) -> tuple[str, list[str]]:
    """The first with a few values: of those that a setting names, then of those named like a condition, then any."""
    every = selection.trial_columns(recording.trials)
    named = [first_of(every, [name]) for name in [*(config.trial_columns or ()), *(config.targets or ())]]
    for name in filter(None, [*named, *filter(USUAL_NAME.search, every), *every]):
        cells = recording.trials[name].iloc[chosen]
        if name != "split" and not any(np.ndim(cell) for cell in cells):
            cells = cells.map(lambda cell: float(f"{cell:.4g}")) if cells.dtype.kind == "f" else cells
            values = selection.cell_labels(cells)
            if 2 <= len(set(values) - {""}) <= min(MOST_CONDITIONS, len(values) / 3):
                return name, list(values)
    return "", [""] * len(chosen)
