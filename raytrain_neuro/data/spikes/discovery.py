"""Finds the sessions in what the user pointed at."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from raytrain_neuro.data.readers import spike_arrays
from raytrain_neuro.data.source import Source, check_unique_ids
from raytrain_neuro.data.spikes import simulation
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.sources import reading
from raytrain_neuro.errors import InputError


def find_sources(data: Sequence[Path] | Mapping[str, Any], config: SpikeDataConfig) -> list[Source]:
    """The sessions in files and folders, or in arrays by session id. With no paths, the simulator's."""
    if isinstance(data, Mapping):
        return [spike_arrays.from_memory(str(name), value, config) for name, value in data.items()]
    sources = [] if data else simulation.sources()
    for path in data:
        if not path.exists():
            raise InputError(f"{path}: no such file or folder.")
        for file in sorted(path.glob("*.npz")) if path.is_dir() else [path]:
            with reading(file):
                sources += spike_arrays.find(file, config)
    check_unique_ids(sources)
    return sources
