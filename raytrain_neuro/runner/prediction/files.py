"""Streams a session's outputs into an .npz file and a Parquet table."""

import itertools
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from raytrain_neuro.data.session import Session
from raytrain_neuro.runner.prediction.destination import MARK_KEY, Destination
from raytrain_neuro.runner.prediction.outputs import Rows
from raytrain_neuro.training.task import Task

GROUP_BYTES = 32 << 20
# These have an axis of their own, however long it happens to be.
LATENT_OUTPUTS = ("latents", "embedding")


def write_files(batches: Iterator[Rows], task: Task, session: Session, destination: Destination, scratch: Path) -> None:
    """Neither file appears unless all the outputs were made. `scratch` is a folder for temporary files."""
    units, classes = session.info.get("unit_ids", []), list(getattr(task, "classes", []))
    about = {"session": np.array(session.id)}
    lists = {"unit_ids": units, "regions": session.info.get("regions"), "classes": classes}
    about |= {name: np.array(values, str) for name, values in lists.items() if values}
    groups = (_with_class_names(rows, classes) for rows in _grouped(batches))
    first = next(groups)
    schema = _table(first, units or classes).schema.with_metadata({MARK_KEY: destination.mark})
    spool = _Spool(scratch)
    with destination.table.writing() as table, destination.arrays.writing() as arrays:
        with pyarrow.parquet.ParquetWriter(table, schema, use_dictionary=False, write_statistics=False) as writer:
            for rows in itertools.chain([first], groups):
                writer.write_table(_table(rows, units or classes))
                spool.add(rows)
        with zipfile.ZipFile(arrays, "w") as archive:
            archive.comment = destination.mark
            spool.copy_to(archive)
            for name, array in about.items():
                with archive.open(f"{name}.npy", "w") as member:
                    np.save(member, array, allow_pickle=False)


def _grouped(batches: Iterator[Rows]) -> Iterator[Rows]:
    """Batches joined to a good size for a Parquet row group."""
    while True:
        held, size = [], 0
        for rows in batches:
            held.append(rows)
            size += sum(array.nbytes for array in rows.values())
            if size >= GROUP_BYTES:
                break
        if not held:
            return
        joined = {name: np.concatenate([rows[name] for rows in held]) for name in held[0]}
        yield {name: array.astype(str) if array.dtype == object else array for name, array in joined.items()}


def _with_class_names(rows: Rows, classes: Sequence[str]) -> Rows:
    return rows | {"class_name": np.array(classes, str)[rows["class"]]} if classes and "class" in rows else rows


def _table(rows: Rows, names: Sequence[str]) -> pa.Table:
    """An array with more axes becomes the columns `output/name`, by unit or class, or else `output/0` and so on."""
    columns = {}
    for output, array in rows.items():
        if array.ndim == 1:
            columns[output] = array
            continue
        flat = np.ascontiguousarray(array.reshape(len(array), -1).T)
        named = array.shape[1:] == (len(names),) and output not in LATENT_OUTPUTS
        columns |= {f"{output}/{names[place] if named else place}": values for place, values in enumerate(flat)}
    return pa.table(columns)


class _Spool:
    """Holds arrays on disk until their lengths, which an .npy header needs, are known."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._pieces: dict[str, list[Path]] = {}
        self._types: dict[str, np.dtype] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._numbers = itertools.count()

    def add(self, rows: Rows) -> None:
        for name, array in rows.items():
            np.save(path := self._folder / f"output-{next(self._numbers)}.npy", array, allow_pickle=False)
            self._pieces.setdefault(name, []).append(path)
            self._types[name] = np.promote_types(self._types.get(name, array.dtype), array.dtype)
            self._shapes[name] = (self._shapes.get(name, (0,))[0] + len(array), *array.shape[1:])

    def copy_to(self, archive: zipfile.ZipFile) -> None:
        for name, pieces in self._pieces.items():
            header = {"descr": self._types[name].str, "fortran_order": False, "shape": self._shapes[name]}
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(member, header)
                for path in pieces:
                    member.write(np.load(path).astype(self._types[name], copy=False).tobytes())
                    path.unlink()
