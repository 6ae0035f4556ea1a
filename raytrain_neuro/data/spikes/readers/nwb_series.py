"""An NWB file's time series, wherever they lie."""

import math
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from raytrain_neuro.data.files.spelling import labels
from raytrain_neuro.data.spikes.contents import Series, Times
from raytrain_neuro.data.spikes.readers import hdf5

NOT_SEARCHED = ("specifications", "general", "units", "intervals")
MAX_DEPTH = 6
# Anything wider is a film.
MAX_COLUMNS = 2000


def series(path: Path, unused: dict[str, str]) -> list[Series]:
    """Each is named by as much of the end of its path as tells it from the others."""
    found = {}
    with hdf5.open_file(path) as file:
        for name, group in hdf5.groups(file, MAX_DEPTH, NOT_SEARCHED):
            data: Any = group.get("data") if "external_file" not in group else None
            stamps = getattr(group.get("timestamps"), "shape", None)
            if not (stamps or "starting_time" in group):
                if "colnames" in group.attrs and "spike_times" not in group:
                    unused[name] = "is a table outside the file's `intervals`"
            elif not (getattr(data, "shape", None) and data.size and data.dtype.kind in "biuf"):
                unused[name] = "has no numbers in this file"
            elif math.prod(data.shape[1:]) > MAX_COLUMNS and data.shape[1:] != stamps:
                unused[name] = f"has over {MAX_COLUMNS:,} values a sample"
            else:
                found[name] = _series(path, name, group)
    endings = {name: [name.split("/", cut)[-1] for cut in range(name.count("/"), -1, -1)] for name in found}
    uses = Counter(ending for own in endings.values() for ending in own)
    short = {name: next((ending for ending in own if uses[ending] == 1), name) for name, own in endings.items()}
    return [replace(one, name=short[name]) for name, one in found.items()]


def _series(path: Path, name: str, group: Any) -> Series:
    attributes = group["data"].attrs
    scale = np.float64(attributes.get("conversion", 1))
    if getattr(group.get("timestamps"), "shape", None):
        times = Times(hdf5.lazy(path, f"{name}/timestamps", group["timestamps"]), "s")
    else:
        rate = float(group["starting_time"].attrs.get("rate", math.nan))
        times = Times(rate=rate, start=float(hdf5.load(group, "starting_time")[0]))
    return Series(
        name,
        hdf5.lazy(path, f"{name}/data", group["data"]),
        {"": times},
        "".join(labels(attributes.get("unit", ""))),
        scale=scale * hdf5.load(group, "channel_conversion") if "channel_conversion" in group else scale,
        shift=np.float64(attributes.get("offset", 0)),
    )
