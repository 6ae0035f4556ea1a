"""Labels a whole session's outputs by sample, bin and trial, and streams them into files without losing anything."""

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

from raytrain_neuro.data.session import CARRIED, SPLITS, Split
from raytrain_neuro.data.spikes.readers import hdf5
from raytrain_neuro.data.spool import SpooledArray
from raytrain_neuro.data.storage import Storage
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.inference.matching import Match
from raytrain_neuro.inference.predictor import Predictor
from raytrain_neuro.messages import InputError
from raytrain_neuro.training.outputs import OutputLayout, Rows

SPLIT_NAMES = np.array([*SPLITS, "none"])
# The columns that say which sample or bin a row is.
LABELS = ("split", "sample", "id", "bin", "time", "trial")


def session_outputs(predictor: Predictor, data: SessionData, match: Match) -> Iterator[Rows]:
    # A lab's own reader may assign its rows to splits even when asked for the whole.
    splits: list[Split] = [split for split in SPLITS if data.session.rows[split]]
    for split in splits:
        for rows in (_by_bin if match.session.window else _by_sample)(predictor, data, split, match):
            yield ({"split": np.full(len(rows["sample"]), split)} if len(splits) > 1 else {}) | rows


def _by_sample(predictor: Predictor, data: SessionData, split: Split, match: Match) -> Iterator[Rows]:
    for batch, outputs in predictor.by_sample(data, split, match.session, match.apply):
        yield {"sample": batch.indices.rows} | ({"id": batch.texts["id"]} if "id" in batch.texts else {}) | outputs


def _by_bin(predictor: Predictor, data: SessionData, split: Split, match: Match) -> Iterator[Rows]:
    edges, stretches, bin_size = data.row_edges(split), data.session.spikes.stretches, data.session.bin_size
    ends = edges[[*stretches, -1]] if stretches else edges
    spans = np.column_stack([ends[:-1], ends[1:]])
    for bins, made in predictor.by_bin(data, split, spans, match.session, match.apply):
        rows = np.searchsorted(edges, bins, side="right") - 1
        distinct, places = np.unique(rows, return_inverse=True)
        fixed = data.gather_across(split, edges[distinct], 1)
        labels = {"sample": fixed.get(f"{CARRIED}sample", distinct)[places]}
        labels |= {"id": fixed["id"][places]} if "id" in fixed else {}
        labels["bin"] = bins - edges[rows]
        if "start" in fixed and bin_size:
            labels["time"] = fixed["start"][places] + labels["bin"] * bin_size
        if f"{CARRIED}split" in made:
            labels |= {"split": SPLIT_NAMES[made.pop(f"{CARRIED}split")], "trial": made.pop(f"{CARRIED}trial")}
        if (observed := made.pop(f"{CARRIED}observed", None)) is not None and f"{CARRIED}counts" in made:
            counts = made[f"{CARRIED}counts"].astype(np.float32)
            made[f"{CARRIED}counts"] = np.where(observed[:, match.units], counts, np.nan)
        carried = {name.removeprefix(CARRIED): made.pop(name) for name in list(made) if name.startswith(CARRIED)}
        yield labels | made | {name: values for name, values in carried.items() if name not in made}


class TrialMeans:
    """Takes the outputs that belong to whole trials out of the rows of bins, and averages them."""

    def __init__(self, layout: OutputLayout, trials: int, bin_size: float) -> None:
        self._layout, self._bin_size = layout, bin_size
        self._bins, self._sums = np.zeros(trials), Rows()
        self._starts, self._ends = np.full((2, trials), np.nan)
        self._splits = np.full(trials, SPLIT_NAMES[-1], SPLIT_NAMES.dtype)

    def without(self, rows: Rows) -> Rows:
        if self._layout.by_trial:
            inside = rows["trial"] >= 0
            trials, times = rows["trial"][inside], rows["time"][inside]
            np.add.at(self._bins, trials, 1)
            np.fmin.at(self._starts, trials, times)
            np.fmax.at(self._ends, trials, times + self._bin_size)
            used = rows["split"][inside] != SPLIT_NAMES[-1]
            self._splits[trials[used]] = rows["split"][inside][used]
            for name in self._layout.by_trial:
                sums = self._sums.setdefault(name, np.zeros((len(self._bins), *rows[name].shape[1:])))
                np.add.at(sums, trials, rows.pop(name)[inside])
        return rows

    def rows(self) -> Rows:
        """A row for each of the file's trials. One that wasn't observed has NaN."""
        bins = np.where(self._bins > 0, self._bins, np.nan)
        labels = {"trial": np.arange(len(bins)), "time": self._starts, "end": self._ends, "split": self._splits}
        return labels | self._layout.finish({name: (sums.T / bins).T for name, sums in self._sums.items()})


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
            f"{path} exists, and isn't this model's prediction for the same data. Move it, or give another --out."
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
