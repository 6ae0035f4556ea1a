"""The spike formats. Each one's module is imported when a file needs it, to keep start-up quick."""

import importlib
from pathlib import Path
from typing import Protocol, cast

from raytrain_neuro.data.source import Source
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.recording import Recording


class Reader(Protocol):
    """A module of `data.readers`. Its sources name it in `options["format"]`."""

    def find(self, path: Path, config: SpikeDataConfig) -> list[Source]:
        """The sessions at `path`, after the checks that are quick."""

    def read(self, source: Source, config: SpikeDataConfig) -> Recording: ...


def reader(name: str) -> Reader:
    package = "spikes" if name == "simulation" else "readers"
    return cast(Reader, importlib.import_module(f"raytrain_neuro.data.{package}.{name}"))
