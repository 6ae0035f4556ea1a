"""Streams a session's outputs into an .npz file and a Parquet table."""

import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from raytrain_neuro.runner.prediction.destination import MARK_KEY
from raytrain_neuro.runner.prediction.spool import Spool
from raytrain_neuro.training.outputs import OutputLayout, Rows


def write_arrays(path: Path, spool: Spool, others: Rows, mark: bytes) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        archive.comment = mark
        for name in spool.shapes:
            header = {"descr": spool.types[name].str, "fortran_order": False, "shape": spool.shapes[name]}
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(member, header)
                for piece in spool.pieces(name):
                    member.write(piece.tobytes())
        for name, array in others.items():
            if name not in spool.shapes:
                with archive.open(f"{name}.npy", "w") as member:
                    np.save(member, array, allow_pickle=False)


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
