"""HDF5 files, read without trusting the sizes that they claim."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import h5py
import hdf5plugin  # noqa: F401  (it adds Zstandard, Blosc and LZ4 to h5py)
import numpy as np

from raytrain_neuro.data.readers.archive import MAX_RATIO, SUSPECT_BYTES
from raytrain_neuro.data.source import Source
from raytrain_neuro.data.spikes import limits
from raytrain_neuro.data.spikes.sources import reading
from raytrain_neuro.data.spikes.spelling import labels
from raytrain_neuro.errors import InputError

PIECE = 1 << 19


def open_file(path: Path) -> h5py.File:
    try:
        # Network and read-only disks often refuse HDF5's lock.
        return h5py.File(path, "r", locking=False, rdcc_nbytes=1 << 26)
    except OSError as error:
        if "locking" not in str(error):
            raise
        return h5py.File(path, "r")  # This process has it open already, with the lock.


def dataset(group: h5py.Group, name: str) -> h5py.Dataset:
    """A dataset that exists, and that the file really has the bytes for."""
    found = group.get(name)
    if not isinstance(found, h5py.Dataset) or found.shape is None:
        raise InputError(f"has no {group.name.rstrip('/')}/{name}. Write the file again with it.")
    stored = found.id.get_storage_size()
    if found.nbytes > max(SUSPECT_BYTES // 8, MAX_RATIO * stored):
        raise InputError(
            f"{found.name} claims {found.nbytes / 1e9:,.1f} GB, but the file holds only {stored:,} bytes of it. "
            "Write it again, in full and without compression."
        )
    return found


def load(group: h5py.Group, name: str, *, rows: int = limits.MAX_INTERVALS) -> np.ndarray:
    """All of a dataset of at most `rows` rows. A reference to a group becomes that group's `location`."""
    found = dataset(group, name)
    if max(found.shape, default=0) > rows or found.nbytes > SUSPECT_BYTES:
        raise InputError(f"{found.name} has shape {found.shape}, and the limit is {rows:,} rows. Split the file up.")
    values = np.atleast_1d(found[()])
    if h5py.check_ref_dtype(found.dtype):
        return np.array([_location(group.file[link]) if link else "" for link in values.reshape(-1)], object)
    return values


def _location(target: h5py.Group) -> str:
    return "".join(labels(target.attrs.get("location", "")))


def pieces(found: h5py.Dataset, size: int = PIECE) -> Iterator[np.ndarray]:
    """About `size` values at a time, in whole rows."""
    step = max(1, size // max(1, math.prod(found.shape[1:])))
    return (found[start : start + step] for start in range(0, len(found), step))


def columns(group: h5py.Group | None) -> list[str]:
    """The names of a table's one-dimensional datasets."""
    return [name for name, item in (group or {}).items() if isinstance(item, h5py.Dataset) and item.ndim == 1]


@dataclass(frozen=True)
class PartialSource(Source):
    """A file of which only the datasets in `options["parts"]` are read, so its raw traces needn't be hashed."""

    def file_digest(self, path: Path) -> bytes:
        digest = hashlib.sha256()
        with reading(path), open_file(path) as file:
            for name in self.options["parts"]:
                found = dataset(file, name)
                digest.update(f"{name} {found.shape} {found.dtype.kind}".encode())
                if found.dtype.kind in "biuf":
                    for piece in pieces(found):
                        digest.update(piece.tobytes())
                else:
                    digest.update(repr(load(file, name).tolist()).encode())
        return digest.digest()
