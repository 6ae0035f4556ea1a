"""Prepares spike sessions as a run does, and reads their rows back."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from raytrain_neuro import InputError
from raytrain_neuro.data.blocks import BlockView, read_block
from raytrain_neuro.data.session import Session
from raytrain_neuro.data.session_writer import SessionWriter
from raytrain_neuro.data.spikes import SpikeDataConfig, find_sources, inspect_sessions, write_session
from tests.spike_files import reference_counts


@dataclass
class Row:
    split: str
    start: float
    end: float
    columns: dict[str, np.ndarray]

    @property
    def counts(self):
        return self.columns["counts"]


@dataclass
class Prepared:
    session: Session
    rows: list[Row]

    @property
    def info(self):
        return self.session.info

    @property
    def notes(self):
        return " ".join(self.session.notes)

    @property
    def counts(self):
        return np.concatenate([row.counts for row in self.rows])

    def spans(self, split=None):
        return [(round(row.start, 6), round(row.end, 6)) for row in self.rows if split in (None, row.split)]

    def assert_holds(self, times, units):
        """Every row has exactly these spikes' counts."""
        assert self.rows
        for row in self.rows:
            expected = reference_counts(times, units, row.start, *row.counts.shape, self.info["bin_size"])
            np.testing.assert_array_equal(row.counts, expected)


def _data(data):
    return [data] if isinstance(data, Path) else data


def sources(data, **settings):
    return find_sources(_data(data), SpikeDataConfig(**settings))


def prepare(data, *, whole=False, masked=False, **settings):
    """The one session of a path, or of arrays by id, with its rows in time order."""
    config = SpikeDataConfig(**settings)
    (source,) = sources(data, **settings)
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        writer = SessionWriter(Path(folder), whole=whole)
        write_session(source, config, writer, masked=masked)
        manifest = writer.close(source.id, source.digest())
        for split, blocks in manifest.blocks.items():
            for block in blocks:
                view = BlockView(read_block(Path(folder) / block.file))
                for number in range(block.rows):
                    columns = manifest.session.columns.items()
                    values = {name: view.row(name, column, number, slice(None)).copy() for name, column in columns}
                    start = float(values.pop("start"))
                    rows.append(Row(split, start, start + len(values["counts"]) * config.bin_size, values))
    return Prepared(manifest.session, sorted(rows, key=lambda row: row.start))


def inspect(data, **settings):
    return inspect_sessions(_data(data), SpikeDataConfig(**settings))


def refusal(data, **settings):
    """The message for data that can't be used, after checking that it names the file."""
    with pytest.raises(InputError) as caught:
        inspect(data, **settings)
        prepare(data, **settings)  # Inspecting only warns of a doubt about the trials.
    assert not isinstance(data, Path) or str(data) in str(caught.value)
    return str(caught.value)
