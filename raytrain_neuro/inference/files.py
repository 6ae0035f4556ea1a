"""Names a session's files, and streams its outputs into an .npz file and a Parquet table without losing anything."""

import hashlib
import math
import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from raytrain_neuro.data.spikes.readers import hdf5
from raytrain_neuro.data.spool import SpooledArray
from raytrain_neuro.data.storage import Storage
from raytrain_neuro.messages import InputError
from raytrain_neuro.training.outputs import OutputLayout, Rows

# A good size for a Parquet row group.
GROUP_BYTES = 32 << 20


MARK_KEY = b"raytrain-neuro"
LONGEST_STEM = 50
WINDOWS_DEVICES = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)


class Outputs:
    """A session's outputs, which stay on disk until all are made and their lengths are known."""

    def __init__(self, batches: Iterable[Rows], folder: Path) -> None:
        self.arrays: dict[str, SpooledArray] = {}
        for rows in batches:
            for name, array in rows.items():
                if name not in self.arrays:
                    self.arrays[name] = SpooledArray(folder)
                self.arrays[name].append(array.astype(str) if array.dtype == object else array)

    def groups(self) -> Iterator[Rows]:
        """Consecutive rows, about `GROUP_BYTES` at a time."""
        count = min(len(array) for array in self.arrays.values())
        step = max(
            1, GROUP_BYTES * count // sum(one.dtype.itemsize * math.prod(one.shape) for one in self.arrays.values())
        )
        return ({name: one[at : at + step] for name, one in self.arrays.items()} for at in range(0, count, step))


def file_stems(ids: Sequence[str]) -> list[str]:
    """A distinct, portable name for each session: its id where that will do, and else a plain form with a hash."""
    alike = Counter(name.casefold() for name in ids)
    stems = []
    for name in ids:
        plain = re.sub(r"[^\w.-]+", "_", name).lstrip(".-")[:LONGEST_STEM]
        if WINDOWS_DEVICES.match(plain):
            plain = f"_{plain}"
        if not plain or plain != name or alike[name.casefold()] > 1:
            plain = f"{plain or 'session'}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:8]}"
        stems.append(plain)
    return stems


def check_free(path: Storage, mark: bytes) -> None:
    """Only the same run's predictions for the same recording may be replaced."""
    if (path.exists() or path.local.is_symlink()) and _mark_in(path) != mark:
        raise InputError(
            f"{path} exists, and isn't this run's prediction for the same data. Move it, or give another --out."
        )


def _mark_in(path: Storage) -> bytes | None:
    local = path.download()
    try:
        if local.suffix == ".parquet":
            return (pyarrow.parquet.read_schema(local).metadata or {}).get(MARK_KEY)
        if local.suffix == ".nwb":
            with hdf5.open_file(local) as file:
                return bytes(file["general/notes"][()])
        with zipfile.ZipFile(local) as archive:
            return archive.comment
    except (OSError, ValueError, KeyError, TypeError, zipfile.BadZipFile):
        return None


def write_arrays(path: Path, outputs: Outputs, others: Rows, mark: bytes) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        archive.comment = mark
        for name, array in outputs.arrays.items():
            header = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(member, header)
                for chunk in array.chunks():
                    member.write(chunk.tobytes())
        for name, values in others.items():
            if name not in outputs.arrays:
                with archive.open(f"{name}.npy", "w") as member:
                    np.save(member, values, allow_pickle=False)


def write_table(path: Path, groups: Iterator[Rows], layout: OutputLayout, mark: bytes) -> None:
    first = _table(next(groups), layout)
    schema = first.schema.with_metadata({MARK_KEY: mark})
    with pyarrow.parquet.ParquetWriter(path, schema, use_dictionary=False, write_statistics=False) as writer:
        writer.write_table(first)
        for rows in groups:
            writer.write_table(_table(rows, layout))


def _table(rows: Rows, layout: OutputLayout) -> pa.Table:
    """An array with more axes becomes the columns `output/name`, by unit or class, or else `output/0` and so on."""
    columns = {}
    for output, array in rows.items():
        if array.ndim == 1:
            columns[output] = array
        else:
            flat = np.ascontiguousarray(array.reshape(len(array), -1).T)
            names = layout.column_names(output, array.shape[1:])
            columns |= {f"{output}/{name}": values for name, values in zip(names, flat, strict=True)}
    return pa.table(columns)
