"""DeepLabCut's CSV and SLEAP's analysis HDF5 as plain tables, with a row a frame. SLEAP's CSV is one already."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

from raytrain_neuro.data.files.spelling import labels
from raytrain_neuro.data.files.tables import Table, open_tables
from raytrain_neuro.data.spikes import limits
from raytrain_neuro.data.spikes.contents import Columns
from raytrain_neuro.data.spikes.readers import hdf5


def deeplabcut(path: Path) -> list[Table]:
    """Its header has a row for the animals, if there are several, one for the body parts and one for x and y."""

    def header(name: str) -> list[Table]:
        return open_tables(path, lambda cells: cells[0].lower() == name)

    headers = [header(name) for name in ("individuals", "bodyparts", "coords")]
    if not all(headers[1:]):
        return []
    levels = [found[0].names[1:] for found in headers if found]
    return [replace(headers[2][0], names=("frame", *map("_".join, zip(*levels, strict=False))))]


def sleap(path: Path) -> Columns | None:
    def read() -> pd.DataFrame:
        with hdf5.open_file(path) as file:
            points = hdf5.load(file, "tracks", rows=limits.MAX_LOADED_VALUES)  # (animals, 2, nodes, frames)
        columns = points.transpose(3, 0, 2, 1).reshape(points.shape[3], -1)
        return pd.DataFrame(np.column_stack([np.arange(len(columns)), columns]), columns=names)

    with hdf5.open_file(path) as file:
        if "node_names" not in file or getattr(file.get("tracks"), "ndim", 0) != 4:
            return None
        shape = file["tracks"].shape
        tracks = labels(hdf5.load(file, "track_names")) if "track_names" in file else []
        animals = [f"{name}_" for name in tracks or range(shape[0])] if shape[0] > 1 else [""]
        nodes = labels(hdf5.load(file, "node_names"))
    names = ["frame", *(f"{animal}{node}_{axis}" for animal in animals for node in nodes for axis in "xyz"[: shape[1]])]
    return Columns(names, cache(read), path.name)
