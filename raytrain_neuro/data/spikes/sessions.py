"""Turns one source into rows of counts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from raytrain_neuro.data.duplicates import Fingerprint, originals
from raytrain_neuro.data.keys import keyed_seed
from raytrain_neuro.data.session import SPLITS
from raytrain_neuro.data.source import Source
from raytrain_neuro.data.spikes import selection, trials
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.discovery import LOGGER, each_session
from raytrain_neuro.data.spikes.layout import Layout, lay_out
from raytrain_neuro.data.spikes.loading import load
from raytrain_neuro.data.spikes.recording import Activity, Recording
from raytrain_neuro.data.spikes.segments import Segments
from raytrain_neuro.data.spikes.signals import Signal
from raytrain_neuro.data.spikes.slabs import SLAB_COUNTS, narrow
from raytrain_neuro.data.spikes.sources import reading
from raytrain_neuro.data.spikes.spelling import labels
from raytrain_neuro.data.spikes.splits import TRAIN
from raytrain_neuro.data.writer import SessionWriter
from raytrain_neuro.errors import InputError, suggest

WINDOW_KEYS = ("window", "min_rate", "val_fraction", "test_fraction", "split_seed", "signals", "trial_columns")
OWN_COLUMNS = ("counts", "start", "true_rates")
# Units with fewer spikes match by chance.
MARKED_SPIKES = 20


@dataclass(frozen=True)
class Design:
    """What will be made of a recording. `units` indexes the kept ones."""

    recording: Recording
    layout: Layout
    units: np.ndarray
    notes: list[str]


def design_session(
    source: Source, config: SpikeDataConfig, *, whole: bool = False, scratch: Path | None = None
) -> Design:
    """Read and check a session, and choose its units and rows."""
    recording = load(source, config)
    with reading(source):
        notes, table = recording.notes, recording.units
        if not whole and not table.spikes.any():
            raise InputError("has no spikes. Leave it out of --data.")
        for name in config.signals or []:
            signal(recording, name)
        for name in config.trial_columns or []:
            trials.column(recording.trials, name, "data.trial_columns")
        units, observed = selection.by_observation(recording, np.flatnonzero(table.kept), notes)
        layout = lay_out(recording, observed, config, notes, whole=whole)
        if whole:
            return Design(recording, layout, np.arange(len(table)), notes)
        if config.min_rate:
            train = layout.rows[layout.rows.splits == TRAIN]
            rows = recording.activity.rows(train.starts, train.bins, config.bin_size, scratch)
            rates = sum(row.sum(axis=0) for row in rows) / (train.bins.sum() * config.bin_size)
            units = selection.by_rate(units, rates, config.min_rate, notes)
    if silent := np.sum(table.spikes.iloc[units] == 0):
        notes.append(f"{silent} of {len(units)} units never fire. data.min_rate can leave them out.")
    if unplaced := np.sum(table.region.iloc[units] == ""):
        placed = (table.region != "").any()
        notes.append(f"{unplaced} of {len(units)} units have no region." if placed else "It has no regions.")
    return Design(recording, layout, units, notes)


def read_recordings(data: Sequence[Path] | Mapping[str, Any], config: SpikeDataConfig) -> list[Recording]:
    if unused := sorted(config.model_fields_set & set(WINDOW_KEYS)):
        raise InputError(f"{unused[0]} applies to a task's windows, and a Recording has none. Leave it out.")
    found = list(each_session(data, config, load))
    kept = originals([one.id for one in found], [fingerprint(one, config) for one in found], LOGGER.warning)
    return [found[index] for index in kept]


def signal(recording: Recording, name: str) -> Signal:
    if name not in recording.signals:
        offer = suggest(name, recording.signals) if recording.signals else "It has none."
        raise InputError(f"has no signal {name!r}. {offer}")
    return recording.signals[name]


def fingerprint(recording: Recording, config: SpikeDataConfig) -> Fingerprint:
    """A copy that has trials or labels outranks one that hasn't, and any outranks a sorter's raw output."""
    if config.keep_duplicates or config.read_as_format_1:
        return Fingerprint()
    pairs = zip(recording.activity.unit_spikes.tolist(), recording.activity.unit_marks.tolist(), strict=True)
    extras = [recording.file_trials, (recording.units.region != "").any(), not recording.units.kept.all()]
    rank = 2 * sum(map(bool, extras)) - ("sorter_output" in recording.id)
    return Fingerprint(marks=[keyed_seed(*pair) for pair in pairs if pair[0] >= MARKED_SPIKES], rank=rank)


def write_session(source: Source, config: SpikeDataConfig, writer: SessionWriter) -> None:
    """Write rows with `counts` (bins, units), `start` (seconds), and the signals and trial columns that were named."""
    design = design_session(source, config, whole=writer.whole, scratch=writer.folder)
    recording, rows, kept = design.recording, design.layout.rows, design.recording.units.iloc[design.units]
    writer.window, writer.fingerprint = design.layout.window, fingerprint(recording, config)
    writer.notes += design.notes
    writer.info.update(
        unit_ids=kept.index.tolist(),
        regions=kept.region.tolist(),
        file_unit_ids=recording.units.index.tolist(),
        bin_size=config.bin_size,
        trials=design.layout.trials,
    )

    def binned(activity: Activity) -> Iterator[np.ndarray]:
        for row in activity.rows(rows.starts, rows.bins, config.bin_size, writer.folder):
            yield row if len(design.units) == row.shape[1] else row.take(design.units, axis=1)

    def resampled(values: Signal) -> Iterator[np.ndarray]:
        missing = 0
        for number, (start, bins) in enumerate(zip(rows.starts, rows.bins, strict=True), 1):
            row = values.resample(start + np.arange(bins) * config.bin_size, config.bin_size)
            missing += np.isnan(row).reshape(bins, -1).any(axis=1).sum()
            if number == len(rows) and missing:
                writer.notes.append(f"{values.name} is missing in {missing / rows.bins.sum():.1%} of the bins.")
            yield row.astype(np.float32)

    timed: dict[str, Iterator[np.ndarray]] = {"counts": map(narrow, binned(recording.activity))}
    if recording.true_rates is not None:
        timed["true_rates"] = binned(recording.true_rates)
    with reading(source):
        if taken := {*(config.signals or ()), *(config.trial_columns or ())} & set(OWN_COLUMNS):
            raise InputError(f"{taken.pop()!r} is the name of one of a batch's own columns. Rename it in the file.")
        timed |= {name: resampled(signal(recording, name)) for name in config.signals or []}
        fixed = {name: _by_row(recording, name, rows) for name in config.trial_columns or []}
        _write_rows(rows, timed, fixed | {"start": rows.starts}, SLAB_COUNTS // len(recording.units) or 1, writer)


def _by_row(recording: Recording, name: str, rows: Segments) -> np.ndarray:
    """A trial column's value for each row: float64 with NaN for a missing one, or else text."""
    if recording.windows is None:
        raise InputError(f"its trials have no times, so {name} can't be placed. Set data.align_to.")
    column = trials.column(recording.trials, name, "data.trial_columns")
    order = np.lexsort(recording.windows.T[::-1])
    order = order[recording.windows[order, 1] > recording.windows[order, 0]]
    cells = column.iloc[order[np.searchsorted(recording.windows[order, 0], rows.starts + recording.bin_size / 100) - 1]]
    if pd.api.types.is_numeric_dtype(column):
        return cells.to_numpy(np.float64, na_value=np.nan)
    values = np.array(cells.tolist(), object)
    return values.astype(np.float64) if values.ndim > 1 else np.array(labels(values))


def _write_rows(
    rows: Segments,
    columns: dict[str, Iterator[np.ndarray]],
    fixed: dict[str, np.ndarray],
    bins: int,
    writer: SessionWriter,
) -> None:
    """Hand rows over about `bins` at a time, because each call has a fixed cost that short trials would multiply."""
    for group in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(np.cumsum(rows.bins) // bins)) + 1):
        values = {name: [next(column) for _ in group] for name, column in columns.items()}
        for number, split in enumerate(SPLITS):
            chosen = np.flatnonzero(rows.splits[group] == number)
            timed = {name: [arrays[row] for row in chosen] for name, arrays in values.items()}
            writer.add(split, **timed, **{name: cells[group[chosen]] for name, cells in fixed.items()})
