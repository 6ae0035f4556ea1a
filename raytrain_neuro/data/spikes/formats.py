"""Recognises the spike formats. Each one's module is imported when a file needs it, to keep start-up quick."""

import importlib
from pathlib import Path
from typing import Protocol, cast

from raytrain_neuro.data.files.tables import EXCEL_SUFFIXES
from raytrain_neuro.data.source import Source
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.contents import Contents
from raytrain_neuro.data.spikes.readers import alf_folder
from raytrain_neuro.data.spikes.readers.zarr_folder import is_zarr
from raytrain_neuro.data.spikes.sources import NotSpikesError
from raytrain_neuro.messages import InputError

HDF5_SUFFIXES = (".nwb", ".h5", ".hdf5", ".hdf")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".pqt", ".csv.gz", ".tsv.gz", ".txt.gz", *EXCEL_SUFFIXES)
SUFFIXES = (".npz", ".mat", *HDF5_SUFFIXES, *TABLE_SUFFIXES)
PHY_FILES = ("spike_times.npy", "spike_clusters.npy", "spike_templates.npy")
FORMATS = "NWB, Kilosort/Phy or ALF folders, brainsets or Neural Latents HDF5, MATLAB, spike tables, and .npz"


class Reader(Protocol):
    """A module of `data.readers`. Its sources name it in `options["format"]`."""

    def find(self, path: Path, config: SpikeDataConfig) -> list[Source]:
        """The sessions at `path`, after the checks that are quick."""

    def read(self, source: Source, config: SpikeDataConfig) -> Contents: ...


def reader(name: str) -> Reader:
    package = "spikes" if name == "simulation" else "spikes.readers"
    return cast(Reader, importlib.import_module(f"raytrain_neuro.data.{package}.{name}"))


def folder_format(folder: Path) -> str | None:
    """The format of a folder that is itself one session."""
    if is_zarr(folder) and (folder.name.lower().endswith((".nwb", ".nwb.zarr")) or (folder / "identifier").is_dir()):
        return "nwb"
    if alf_folder.probes(folder):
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
        if neural_latents.groups(file):
            return "neural_latents"
        if "nwb_version" in file.attrs or path.suffix.lower() == ".nwb":
            return "nwb"
        raise NotSpikesError(
            f"is HDF5 with no spikes in the NWB, brainsets or Neural Latents layout (it has "
            f"{', '.join(list(file)[:10]) or 'nothing'}). Save the spikes as a table or as .npz, and "
            "DeepLabCut's points as CSV."
        )
