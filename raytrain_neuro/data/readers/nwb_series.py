"""An NWB file's time series, wherever they lie."""

import math
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from raytrain_neuro.data.readers import hdf5
from raytrain_neuro.data.spikes.signals import MAX_VALUES, Signal
from raytrain_neuro.data.spikes.spelling import labels

NOT_SEARCHED = ("specifications", "general", "units", "intervals")
MAX_DEPTH = 6
# Anything wider is a film.
MAX_COLUMNS = 2000


def signals(path: Path) -> list[Signal]:
    """Each is named by as much of the end of its path as tells it from the others."""
    found = {}
    with hdf5.open_file(path) as file:
        for name, group in hdf5.groups(file, MAX_DEPTH, NOT_SEARCHED):
            data: Any = group.get("data") if "external_file" not in group else None
            timed = "timestamps" in group or "starting_time" in group
            numeric = getattr(data, "shape", None) and data.size and data.dtype.kind in "biuf"
            if timed and numeric and math.prod(data.shape[1:]) <= MAX_COLUMNS:
                found[name] = data.shape, "".join(labels(data.attrs.get("unit", "")))
    endings = {name: [name.split("/", cut)[-1] for cut in range(name.count("/"), -1, -1)] for name in found}
    uses = Counter(ending for own in endings.values() for ending in own)
    short = {name: next((ending for ending in own if uses[ending] == 1), name) for name, own in endings.items()}
    return [Signal(short[name], shape, partial(_load, path, name), unit) for name, (shape, unit) in found.items()]


def _load(path: Path, name: str) -> tuple[np.ndarray, np.ndarray]:
    with hdf5.open_file(path) as file:
        series = file[name]
        values, attributes = hdf5.load(series, "data", rows=MAX_VALUES), series["data"].attrs
        scale, offset = np.float64(attributes.get("conversion", 1)), np.float64(attributes.get("offset", 0))
        if "channel_conversion" in series:
            scale = scale * hdf5.load(series, "channel_conversion")
        if np.isfinite(scale).all() and (np.any(scale != 1) or offset):
            values = values * scale + offset
        if "timestamps" in series:
            return hdf5.load(series, "timestamps", rows=MAX_VALUES), values
        rate = np.float64(series["starting_time"].attrs["rate"])
        return hdf5.load(series, "starting_time")[0] + np.arange(len(values)) / rate, values
