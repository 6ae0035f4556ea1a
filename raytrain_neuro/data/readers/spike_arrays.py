"""Spike counts as NumPy arrays, in an .npz file or in memory."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from raytrain_neuro.data.readers.archive import npz_arrays
from raytrain_neuro.data.source import Source
from raytrain_neuro.data.spikes import counts
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.recording import Recording, labels


def find(path: Path, config: SpikeDataConfig) -> list[Source]:
    npz_arrays(path)
    return [Source(path.stem, (path,), {"format": "spike_arrays"})]


def from_memory(name: str, value: Any, config: SpikeDataConfig) -> Source:
    given = value if isinstance(value, Mapping) else {"counts": value}
    arrays = {"bin_size": np.asarray(config.bin_size)} | {key: np.asarray(array) for key, array in given.items()}
    return Source(name, options={"format": "spike_arrays"}, arrays=arrays)


def read(source: Source, config: SpikeDataConfig) -> Recording:
    stored = npz_arrays(source.files[0]) if source.files else {}
    arrays = {key: array.load() for key, array in stored.items()} or source.arrays
    values = arrays["counts"]
    size = counts.fitted_bin_size(float(arrays["bin_size"]), config.bin_size)
    recording = counts.binned_recording(lambda: [values.reshape(-1, values.shape[-1])], values.shape, size)
    recording.regions = labels(arrays.get("regions", []))
    recording.unit_ids = labels(arrays.get("unit_ids", recording.unit_ids))
    return recording
