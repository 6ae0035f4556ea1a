"""Turns one source into rows of counts."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from raytrain_neuro.data.session import SPLITS
from raytrain_neuro.data.source import Source
from raytrain_neuro.data.spikes import selection
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.formats import reader
from raytrain_neuro.data.spikes.layout import Layout, lay_out
from raytrain_neuro.data.spikes.recording import Activity, Recording
from raytrain_neuro.data.spikes.segments import Segments
from raytrain_neuro.data.spikes.slabs import SLAB_COUNTS, narrow
from raytrain_neuro.data.spikes.sources import reading
from raytrain_neuro.data.spikes.splits import TRAIN
from raytrain_neuro.data.writer import SessionWriter
from raytrain_neuro.errors import InputError


@dataclass(frozen=True)
class Design:
    """What will be made of a recording. `units` indexes the kept ones; `unit_ids` and `regions` have all the file's."""

    recording: Recording
    layout: Layout
    units: np.ndarray
    unit_ids: list[str]
    regions: list[str]
    notes: list[str]


def design_session(
    source: Source, config: SpikeDataConfig, *, whole: bool = False, scratch: Path | None = None
) -> Design:
    """Read and check a session, and choose its units and rows."""
    with reading(source):
        recording = reader(source.options["format"]).read(source, config)
        notes = list(recording.notes)
        spikes = recording.activity.unit_spikes
        if not whole and not spikes.any():
            raise InputError("has no spikes. Leave it out of --data.")
        unit_ids, regions = selection.unique_ids(recording.unit_ids, notes), selection.region_names(recording)
        units = selection.by_quality(recording, config.quality, [] if whole else notes)
        units, observed = selection.by_observation(recording, units, notes)
        layout = lay_out(source.id, recording, observed, config, notes, whole=whole)
        if whole:
            return Design(recording, layout, np.arange(len(unit_ids)), unit_ids, regions, notes)
        if config.min_rate:
            train = layout.rows[layout.rows.splits == TRAIN]
            rows = recording.activity.rows(train.starts, train.bins, config.bin_size, scratch)
            rates = sum(row.sum(axis=0) for row in rows) / (train.bins.sum() * config.bin_size)
            units = selection.by_rate(units, rates, config.min_rate, notes)
    if silent := np.sum(spikes[units] == 0):
        notes.append(f"{silent} of {len(units)} units never fire. data.min_rate can leave them out.")
    if unplaced := sum(not regions[unit] for unit in units):
        notes.append(f"{unplaced} of {len(units)} units have no region." if any(regions) else "It has no regions.")
    return Design(recording, layout, units, unit_ids, regions, notes)


def write_session(source: Source, config: SpikeDataConfig, writer: SessionWriter) -> None:
    """Write rows with `counts` (bins, units) and `start` (seconds), and for the simulator `true_rates`."""
    design = design_session(source, config, whole=writer.whole, scratch=writer.folder)
    recording, rows = design.recording, design.layout.rows
    writer.window = design.layout.window
    writer.notes += design.notes
    writer.info.update(
        unit_ids=[design.unit_ids[unit] for unit in design.units],
        regions=[design.regions[unit] for unit in design.units],
        file_unit_ids=design.unit_ids,
        bin_size=config.bin_size,
        trials=design.layout.trials,
    )

    def column(activity: Activity) -> Iterator[np.ndarray]:
        with reading(source):
            for row in activity.rows(rows.starts, rows.bins, config.bin_size, writer.folder):
                yield row if len(design.units) == row.shape[1] else row.take(design.units, axis=1)

    columns: dict[str, Iterator[np.ndarray]] = {"counts": map(narrow, column(recording.activity))}
    if recording.true_rates is not None:
        columns["true_rates"] = column(recording.true_rates)
    _write_rows(rows, columns, max(1, SLAB_COUNTS // len(design.unit_ids)), writer)


def _write_rows(rows: Segments, columns: dict[str, Iterator[np.ndarray]], bins: int, writer: SessionWriter) -> None:
    """Hand rows over about `bins` at a time, because each call has a fixed cost that short trials would multiply."""
    for group in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(np.cumsum(rows.bins) // bins)) + 1):
        values = {name: [next(column) for _ in group] for name, column in columns.items()}
        for number, split in enumerate(SPLITS):
            chosen = np.flatnonzero(rows.splits[group] == number)
            timed = {name: [arrays[row] for row in chosen] for name, arrays in values.items()}
            writer.add(split, **timed, start=rows.starts[group[chosen]])
