"""A module for each spike format, and what they share. Each is imported when needed, to keep start-up quick."""

import hashlib
import importlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, cast

import numpy as np

from raytrain_neuro.data.files.tables import EXCEL_SUFFIXES
from raytrain_neuro.data.source import Source, reading
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.contents import Contents, check_units
from raytrain_neuro.messages import InputError

HDF5_SUFFIXES = (".nwb", ".h5", ".hdf5", ".hdf")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".pqt", ".csv.gz", ".tsv.gz", ".txt.gz", *EXCEL_SUFFIXES)
SUFFIXES = (".npz", ".mat", *HDF5_SUFFIXES, *TABLE_SUFFIXES)
PHY_FILES = ("spike_times.npy", "spike_clusters.npy", "spike_templates.npy")
ZARR_MARKERS = (".zgroup", ".zarray", "zarr.json")
FORMATS = "NWB, Kilosort/Phy or ALF folders, brainsets or Neural Latents HDF5, MATLAB, spike tables, and .npz"
# An ALF file's optional namespace, the object, the attribute, an optional dataset id, and the extension.
ALF_FILE = re.compile(r"(?:_([a-zA-Z0-9]+)_)?([a-zA-Z]+\.\w+)(?:\.[0-9a-f-]{36})?\.(?:npy|pqt|csv|tsv)")
# Folder names that every session of a lab may share: a sorter's, a probe's, a number or a date.
COMMON_FOLDER = re.compile(
    r"((py|ibl)?(kilosort|ks|phy|sorter|sorting|sorted|spikes?|alf|out(put)?|results?|imec|probe[a-f]?)|[\d#._ -])+",
    re.IGNORECASE,
)


class NotSpikesError(InputError):
    """A file that is sound, but holds something else."""


@dataclass(frozen=True)
class SpikeSource(Source):
    """A session of spikes.

    Attributes:
        folder: Set if the session is a folder of files.
        extra_files: Read too, but no part of the recording's identity. `tables` are those of its trials and signals.
        sure: False where only their shape suggests that the values are spikes.
        config: Set by the search for sessions.
    """

    folder: Path | None = None
    extra_files: tuple[Path, ...] = ()
    tables: tuple[Path, ...] = ()
    notes: tuple[str, ...] = ()
    sure: bool = True
    config: SpikeDataConfig | None = None

    def __str__(self) -> str:
        return str(self.folder or super().__str__())

    def extra_digest(self) -> str:
        """Of a large file, only the trials and signals that the settings name are hashed."""
        from raytrain_neuro.data.spikes.recording import named_content  # It needs the readers.

        parts = [Source.file_digest(self, path) for path in (*self.extra_files, *self.tables)]
        if self.config and self.options["format"] in ("nwb", "brainsets", "alf"):
            with reading(self):
                parts += [hashlib.sha256(part).digest() for part in named_content(self, self.config)]
        return hashlib.sha256(b"".join(parts)).hexdigest() if parts else ""


def folder_id(folder: Path) -> str:
    """The folder's name, led by its parents' where it says little: mouse/2024-05-01/001/alf is mouse_2024-05-01_001."""
    names: list[str] = []
    for name in reversed(folder.parts[1:][-6:]):
        names.insert(0, name)
        if not COMMON_FOLDER.fullmatch(name[:40]):
            break
    return "_".join(name for name in names if name != "alf") or "session"


class Reader(Protocol):
    """A module of this package. Its sources name it in `options["format"]`."""

    def find(self, path: Path, config: SpikeDataConfig) -> list[SpikeSource]:
        """The sessions at `path`, after the checks that are quick."""

    def read(self, source: SpikeSource, config: SpikeDataConfig) -> Contents: ...


def reader(name: str) -> Reader:
    return cast(Reader, importlib.import_module(f"{__name__}.{name}"))


def folder_format(folder: Path) -> str | None:
    """The format of a folder that is itself one session."""
    from raytrain_neuro.data.spikes.readers.alf import probe_folders

    if is_zarr(folder) and (folder.name.lower().endswith((".nwb", ".nwb.zarr")) or (folder / "identifier").is_dir()):
        return "nwb"
    if probe_folders(folder):
        return "alf"
    return "phy" if any((folder / name).exists() for name in PHY_FILES) else None


def file_format(path: Path) -> str:
    """The format of a file, by its first bytes where those tell and otherwise by its name."""
    if not path.is_file():
        raise InputError("is a broken link, or not an ordinary file. If git-annex or DataLad manages it, fetch it.")
    with path.open("rb") as file:
        start = file.read(64)
    name = path.name.lower()
    if start.startswith(b"version https://git-lfs"):
        raise InputError("is only a Git LFS pointer to the data. Run `git lfs pull`.")
    if start.startswith(b"MATLAB") or name.endswith(".mat"):
        return "matlab"
    if start.startswith(b"\x89HDF") or name.endswith(HDF5_SUFFIXES):
        return _hdf5_format(path)
    if name.endswith(".npz"):
        return "spike_arrays"
    if start.startswith(b"PAR1") or name.endswith(TABLE_SUFFIXES):
        return "spike_table"
    raise NotSpikesError(f"isn't in a spike format that is read. Those are {FORMATS}.")


def _hdf5_format(path: Path) -> str:
    from raytrain_neuro.data.spikes.readers import hdf5, neural_latents

    with hdf5.open_file(path) as file:
        if "spikes/timestamps" in file:
            return "brainsets"
        if neural_latents.tensor_groups(file):
            return "neural_latents"
        if "nwb_version" in file.attrs or path.suffix.lower() == ".nwb":
            return "nwb"
        raise NotSpikesError(
            f"is HDF5 with no spikes in the NWB, brainsets or Neural Latents layout (it has "
            f"{', '.join(list(file)[:10]) or 'nothing'}). Save the spikes as a table or as .npz, and "
            "DeepLabCut's points as CSV."
        )


def _are_small(ids: np.ndarray) -> bool:
    """Whether ids can index a table, which is much quicker than searching for each."""
    return bool(ids.dtype.kind in "iu" and len(ids) and ids.min() >= 0 and ids.max() < 1 << 22)


class UnitNumbers:
    """Turns the ids that spikes carry into indices of `ids`."""

    def __init__(self, ids: np.ndarray) -> None:
        self.ids = ids
        self._order = np.argsort(ids, kind="stable")
        self._sorted = ids[self._order]
        self._table = None
        if _are_small(ids):
            self._table = np.zeros(int(ids.max()) + 1, np.int64)
            self._table[ids] = np.arange(len(ids))

    @classmethod
    def found_in(cls, pieces: Iterable[np.ndarray]) -> "UnitNumbers":
        ids = None
        for piece in pieces:
            seen = np.flatnonzero(np.bincount(piece.astype(np.int64))) if _are_small(piece) else np.unique(piece)
            ids = seen.astype(piece.dtype) if ids is None else np.union1d(ids, seen.astype(piece.dtype))
            check_units(len(ids))
        if ids is None:
            raise InputError("has no spikes. Leave it out of --data.")
        return cls(ids)

    def index(self, piece: np.ndarray) -> np.ndarray:
        if self._table is not None and piece.dtype.kind in "iu":
            index = self._table.take(piece.astype(np.int64), mode="clip")
        else:
            index = self._order.take(np.searchsorted(self._sorted, piece), mode="clip")
        if (unknown := self.ids[index] != piece).any():
            raise InputError(f"a spike is of unit {piece[unknown][0]}, which isn't among its units. Save both again.")
        return index


def is_zarr(folder: Path) -> bool:
    return any((folder / marker).exists() for marker in ZARR_MARKERS)
