"""HDF5 files, and Zarr folders laid out like them, read without trusting the sizes that they claim."""

import hashlib
import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import h5py
import hdf5plugin  # noqa: F401  (it adds Zstandard, Blosc and LZ4 to h5py)
import numpy as np
import pandas as pd

from raytrain_neuro.data.files.archive import MAX_RATIO, SUSPECT_BYTES
from raytrain_neuro.data.files.text import labels
from raytrain_neuro.data.source import reading
from raytrain_neuro.data.spikes.contents import MAX_INTERVALS, Lazy, frame
from raytrain_neuro.data.spikes.readers import SpikeSource, is_zarr
from raytrain_neuro.messages import InputError

PIECE = 1 << 19
# A column with more values a row is waveforms, or a value for each spike.
MOST_VALUES_A_ROW = 400


def open_file(path: Path) -> Any:
    if path.is_dir():
        return nullcontext(ZarrGroup(path, path))
    try:
        # Network and read-only disks often refuse HDF5's lock.
        return h5py.File(path, "r", locking=False, rdcc_nbytes=1 << 26)
    except OSError as error:
        if "locking" not in str(error):
            raise
        return h5py.File(path, "r")  # This process has it open already, with the lock.


def checked_dataset(group: Any, name: str) -> Any:
    """A dataset that exists, and that the file really has the bytes for."""
    found, place = group.get(name), f"{group.name.rstrip('/')}/{name}"
    if getattr(found, "shape", None) is None:
        link = group.get(name, getlink=True) if isinstance(group, h5py.Group) else None
        if isinstance(link, h5py.ExternalLink):
            raise InputError(f"{place} is a link to {link.filename}, which can't be opened. Copy that file too.")
        raise InputError(f"has no {place}. Write the file again with it.")
    if found.nbytes > SUSPECT_BYTES // 8:
        stored = found.id.get_storage_size() if isinstance(found, h5py.Dataset) else found.nbytes_stored()
        if found.nbytes > MAX_RATIO * stored:
            raise InputError(
                f"{place} claims {found.nbytes / 1e9:,.1f} GB, but the file holds only {stored:,} bytes of it. "
                "Write it again, in full and without compression."
            )
    return found


def read_all(group: Any, name: str, *, rows: int = MAX_INTERVALS) -> np.ndarray:
    """All of a dataset of at most `rows` rows. A reference to a group becomes that group's `location`."""
    found = checked_dataset(group, name)
    if max(found.shape, default=0) > rows:
        raise InputError(f"{name} has shape {found.shape}, and the limit is {rows:,} rows. Split the file up.")
    values = np.atleast_1d(found[()])
    if h5py.check_ref_dtype(found.dtype):
        places = [group.file[link].attrs.get("location", "") if link else "" for link in values.reshape(-1)]
        return np.array(["".join(labels(place)) for place in places], object)
    return values


def lazy(path: Path, place: str, found: Any) -> Lazy:
    """The dataset `found`, which is at `place` in the file, for after that is closed."""

    @cache
    def check() -> None:
        with open_file(path) as file:
            checked_dataset(file, place)

    def read(rows: slice) -> np.ndarray:
        check()
        with open_file(path) as file:
            return np.asarray(file[place][rows])

    return Lazy(tuple(found.shape), found.dtype, read)


def pieces(found: Any, size: int = PIECE) -> Iterator[np.ndarray]:
    """About `size` values at a time, in whole rows."""
    step = max(1, size // max(1, math.prod(found.shape[1:])))
    return (found[start : start + step] for start in range(0, found.shape[0], step))


def groups(top: Any, depth: int, skipped: Collection[str] = (), prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The groups down to `depth`, with their paths."""
    for name in top if depth else ():
        if name not in skipped and isinstance(group := top.get(name), Mapping):
            yield prefix + name, group
            yield from groups(group, depth - 1, skipped, f"{prefix}{name}/")


def columns(group: Any) -> list[str]:
    """The names of a table's one-dimensional datasets."""
    return [name for name in group or () if len(getattr(group.get(name), "shape", None) or ()) == 1]


def table(group: Any, rows: int, skipped: Collection[str] = ()) -> pd.DataFrame:
    """The datasets that have a value, or a few, for each of `rows`. One with a `_index` beside it is ragged."""
    cells: dict[str, Any] = {}
    for name in group:
        found = group.get(name)
        if name in skipped or name.removesuffix("_index") in set(group) - {name} or not getattr(found, "shape", None):
            continue
        if found.dtype.names or len(found.shape) > 2 or found.size > MOST_VALUES_A_ROW * rows:
            continue
        values: Any = read_all(group, name)
        if values.dtype.kind not in "biuf":
            values = np.array(labels(values), object).reshape(values.shape)
        if f"{name}_index" in group:
            values = np.split(values, read_all(group, f"{name}_index").reshape(-1)[:-1].astype(np.int64))
        elif values.shape[1:] == (1,):
            values = values[:, 0]
        if len(values) == rows:
            cells[name] = values
    return frame(cells, range(rows))


@dataclass(frozen=True)
class PartialSource(SpikeSource):
    """A file of which only the datasets in `options["parts"]` are read, so its raw traces needn't be hashed."""

    def file_digest(self, path: Path) -> bytes:
        digest = hashlib.sha256()
        with reading(path), open_file(path) as file:
            for name in self.options["parts"]:
                found = checked_dataset(file, name)
                digest.update(f"{name} {found.shape} {found.dtype.kind}".encode())
                if found.dtype.kind in "biuf":
                    for piece in pieces(found):
                        digest.update(piece.tobytes())
                else:
                    digest.update(repr(read_all(file, name).tolist()).encode())
        return digest.digest()


def _open_zarr(path: Path) -> Any:
    import zarr

    if (path / ".zgroup").exists():
        return zarr.open_group(path, mode="r", use_consolidated=False)
    return zarr.open(path, mode="r")


class ZarrGroup(Mapping[str, Any]):
    """A Zarr folder, seen as h5py shows an HDF5 file.

    hdmf-zarr, which writes NWB in Zarr, unpickles the references in it. The zarr library refuses those arrays, and then
    can't list their group, so the folder is listed here.
    """

    def __init__(self, path: Path, root: Path) -> None:
        self._path, self._root, self.name = path, root, "/" + path.relative_to(root).as_posix()
        self.attrs = dict(_open_zarr(path).attrs)

    @cached_property
    def _children(self) -> dict[str, Path]:
        links = [link for link in self.attrs.get("zarr_link", []) if link["source"] == "." and ".." not in link["path"]]
        own = {child.name: child for child in sorted(self._path.iterdir()) if is_zarr(child)}
        return own | {link["name"]: self._root / link["path"].lstrip("/") for link in links}

    def __getitem__(self, name: str) -> Any:
        first, _, rest = name.partition("/")
        try:
            child = _open_zarr(path := self._children[first])
        except (ValueError, TypeError) as error:  # It is pickled, or one of the dates that hdmf-zarr saves oddly.
            raise KeyError(name) from error
        child = child if hasattr(child, "shape") else ZarrGroup(path, self._root)
        return child[rest] if rest else child

    def __iter__(self) -> Iterator[str]:
        return iter(self._children)

    def __len__(self) -> int:
        return len(self._children)
