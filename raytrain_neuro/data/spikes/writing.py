"""Writes a session's rows: its counts, and the signals, trial columns and targets that were named."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pandas as pd

from raytrain_neuro.data.files.spelling import labels
from raytrain_neuro.data.keys import keyed_generator, keyed_seed
from raytrain_neuro.data.session import SPLITS
from raytrain_neuro.data.source import Source, reading
from raytrain_neuro.data.spikes import choices, intervals, trials, unobserved
from raytrain_neuro.data.spikes.conditions import conditions
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.recording import Activity, Recording
from raytrain_neuro.data.spikes.segments import Segments
from raytrain_neuro.data.spikes.sessions import design_session, fingerprint
from raytrain_neuro.data.spikes.slabs import SLAB_COUNTS, narrow
from raytrain_neuro.data.spikes.unit_profile import Profiler
from raytrain_neuro.data.spikes.whole import Timed, used_units, whole_session
from raytrain_neuro.data.splits import TRAIN
from raytrain_neuro.data.writer import SessionWriter
from raytrain_neuro.messages import InputError

OWN_COLUMNS = ("counts", "start", "true_rates", "recorded")


def write_session(source: Source, config: SpikeDataConfig, writer: SessionWriter, *, masked: bool = False) -> None:
    """Rows have `counts` (bins, units) and `start` (seconds).

    A decoder's rows are padded to whole windows, and `recorded` is False there. Its signals are NaN in the bins that
    are only context. Rows that are only to be predicted have whichever of the named columns the file has.

    Args:
        masked: Whether the task heeds `observed` (bins, units). That is written only if a unit has gaps, which are
            then filled in `counts`. A decoder scores no counts, so its gaps are filled too, and it gets no mask.
    """
    fill = masked or config.supervised
    if writer.whole:
        design, carried_timed, carried_fixed = whole_session(source, config, writer, fill=fill)
    else:
        design, carried_timed, carried_fixed = design_session(source, config, scratch=writer.folder, fill=fill), {}, {}
    recording, layout, kept = design.recording, design.layout, design.recording.units.iloc[design.units]
    rows, bin_size = layout.with_context or layout.rows, recording.bin_size
    scored = intervals.merge(layout.rows.spans(bin_size))
    writer.window, writer.fingerprint = layout.window, fingerprint(recording, config)
    writer.notes += design.notes
    writer.subject = recording.subject
    if not writer.whole:
        writer.intervals = layout.rows.split_intervals(bin_size)
    if layout.trial_bins:
        writer.info["trial_bins"] = layout.trial_bins
    writer.info.update(
        unit_ids=kept.index.tolist(),
        regions=kept.region.tolist(),
        file_unit_ids=recording.units.index.tolist(),
        bin_size=bin_size,
        trials=layout.trials,
        within_trials=layout.within_trials,
    )

    def binned(activity: Activity) -> Iterator[np.ndarray]:
        for row in activity.rows(rows.starts, rows.bins, bin_size, writer.folder):
            yield row if len(design.units) == row.shape[1] else row.take(design.units, axis=1)

    def resampled(name: str, resample: Callable[[np.ndarray, float], np.ndarray]) -> Iterator[np.ndarray]:
        missing = 0
        for number, (start, bins) in enumerate(zip(rows.starts, rows.bins, strict=True), 1):
            row = resample(starts := start + np.arange(bins) * bin_size, bin_size)
            own = intervals.holds(scored, starts + bin_size / 2)
            missing += np.isnan(row[own]).any(axis=tuple(range(1, row.ndim))).sum()
            row[~own] = np.nan
            if number == len(rows) and missing:
                writer.notes.append(f"{name} is missing in {missing / layout.rows.bins.sum():.1%} of the bins.")
            yield row.astype(np.float32)

    counts, masks = binned(recording.activity), partial(unobserved.masks, recording, design.units, rows)
    if design.fill_means is not None:
        counts = unobserved.filled(counts, masks(), design.fill_means, keyed_generator("fill", recording.id))
    profiled = np.full(len(rows), writer.whole) | (rows.splits == TRAIN)
    units = used_units(recording, writer.trained.info) if writer.trained else np.arange(len(kept))
    profiler = Profiler(len(units), rows.bins[profiled].sum(), bin_size, layout.window)
    counts = profiler.watching(counts, profiled, units)
    timed: Timed = {"counts": map(narrow, counts), **carried_timed}
    if design.fill_means is not None and masked and not writer.whole:
        timed["observed"] = masks()
    fixed = {"start": rows.starts, **carried_fixed}
    if recording.true_rates is not None and not config.supervised:
        timed["true_rates"] = binned(recording.true_rates)
    with reading(source):
        own = {*OWN_COLUMNS, "observed"} if masked else set(OWN_COLUMNS)
        if taken := {*(config.signals or ()), *(config.trial_columns or ()), *design.targets} & own:
            raise InputError(f"{taken.pop()!r} is the name of one of a batch's own columns. Rename it in the file.")
        for name in config.signals or []:
            if name in recording.signals and name not in design.targets:
                timed[name] = resampled(name, recording.signals[name].resample)
        for name in config.trial_columns or []:
            if choices.first_of(recording.trials, [name]) and name not in design.targets:
                fixed[name] = _by_row(recording, name, rows)
        for name, one in design.targets.items():
            if one.target.per_trial:
                fixed[name] = one.of_rows(rows, recording)
            else:
                timed[name] = resampled(name, one.of_bins)
        if design.targets:
            writer.info["targets_digest"] = keyed_seed(*(one.digest() for one in design.targets.values()))
            writer.info["targets"] = {name: one.target.model_dump(mode="json") for name, one in design.targets.items()}
        if not (writer.whole or config.supervised):
            writer.info["conditions"] = conditions(recording, layout, config)
        elif not writer.whole:
            timed["recorded"] = map(partial(np.ones, dtype=bool), rows.bins)
            per_trial = any(one.target.per_trial for one in design.targets.values())
            lengths = _padded_lengths(rows, layout.window, per_trial)
            timed = {name: map(_padded, column, lengths) for name, column in timed.items()}
        _write_rows(rows, timed, fixed, SLAB_COUNTS // len(recording.units) or 1, writer)
    writer.info["unit_profile"] = profiler.profile()


def _padded_lengths(rows: Segments, window: int, per_trial: bool) -> np.ndarray:
    """Held-out rows fill whole windows, so that every bin is scored. A trial's value is scored on whole ones alone."""
    filled = (rows.splits != TRAIN) & (not per_trial)
    return np.where(filled, -(-rows.bins // window) * window, np.maximum(rows.bins, window))


def _padded(row: np.ndarray, bins: int) -> np.ndarray:
    filler = np.full((bins - len(row), *row.shape[1:]), np.nan if row.dtype.kind == "f" else 0, row.dtype)
    return np.concatenate([row, filler])


def _by_row(recording: Recording, name: str, rows: Segments) -> np.ndarray:
    """A trial column's value for each row: float64 with NaN for a missing one, or else text."""
    if recording.windows is None:
        raise InputError(f"its trials have no times, so {name} can't be placed. Set data.align_to.")
    column = trials.column(recording.trials, name, "data.trial_columns")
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
