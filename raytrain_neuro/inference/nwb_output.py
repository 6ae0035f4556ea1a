"""Writes a session's outputs to a new NWB file."""

import io
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pynwb
from hdmf.common import DynamicTable, VectorData

from raytrain_neuro.data.session import Session
from raytrain_neuro.data.source import Source
from raytrain_neuro.data.spikes.readers import hdf5
from raytrain_neuro.inference.files import LABELS, Outputs
from raytrain_neuro.training.outputs import OutputLayout, Rows

# How NWB says that a value isn't known. The taxon is NCBI's "unidentified".
UNKNOWN_SUBJECT = {"sex": "U", "age": "P0D/", "species": "http://purl.obolibrary.org/obo/NCBITaxon_32644"}
UNKNOWN_START = datetime.fromtimestamp(0, UTC)


class _QuietFile(io.FileIO):
    """Keeps a failure to write from HDF5, which can't close a file after one and then crashes the process."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        left = whole = memoryview(data).cast("B")
        try:
            while left and not self.failure:
                left = left[super().write(left) :]
        except OSError as error:
            self.failure = error.with_traceback(None)
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.failure = self.failure or error
            return 0


@contextmanager
def _writable(path: Path) -> Iterator[_QuietFile]:
    with _QuietFile(path, "w+") as file:
        try:
            yield file
        finally:
            if file.failure:
                raise file.failure


def _about(source: Source, session: Session) -> dict[str, Any]:
    """The subject and the clock's zero, from the recording if that is an NWB file."""
    subject, zero = UNKNOWN_SUBJECT | {"subject_id": _name(session.subject or session.id)}, UNKNOWN_START
    if source.files and h5py.is_hdf5(source.files[0]):
        with hdf5.open_file(source.files[0]) as file:
            found = {key: file.get(f"general/subject/{key}") for key in subject}
            subject |= {key: text for key, cell in found.items() if cell and (text := np.ravel(cell.asstr()[()])[0])}
            if start := file.get("timestamps_reference_time", file.get("session_start_time")):
                zero = datetime.fromisoformat(np.ravel(start.asstr()[()])[0])
    zero = zero if zero.tzinfo else zero.replace(tzinfo=UTC)
    return {"subject": pynwb.file.Subject(description="The recorded subject.", **subject), "session_start_time": zero}


def _name(text: str) -> str:
    return re.sub(r"[/\\:]", "_", text)


def write_nwb(
    path: Path, bins: Outputs, trials: Rows, layout: OutputLayout, source: Source, session: Session, mark: bytes
) -> None:
    file = pynwb.NWBFile(
        session_description=f"What a raytrain-neuro model predicts for the session {session.id}.",
        identifier=str(uuid.uuid4()),
        notes=mark.decode(),
        **_about(source, session),
    )
    module = file.create_processing_module("ecephys", "A model's outputs. Each time is the centre of a bin.")
    units = [
        VectorData(name=name, description=f"The recording's {name}.", data=values.tolist())
        for name in ("unit_ids", "regions")
        if (values := layout.about.get(name)) is not None
    ]
    module.add(DynamicTable(name="model_units", description="The unit in each column of the rates.", columns=units))
    if bins.arrays:
        _add_series(module, bins, layout, session.bin_size)
    if trials:
        file.trials = _trial_table(trials, layout)
    with _writable(path) as raw, h5py.File(raw, "w") as opened, pynwb.NWBHDF5IO(file=opened, mode="w") as writer:
        writer.write(file)


def _add_series(module: pynwb.ProcessingModule, bins: Outputs, layout: OutputLayout, bin_size: float) -> None:
    times = bins.arrays["time"][:] + bin_size / 2
    regular = np.allclose(np.diff(times), bin_size, rtol=0, atol=1e-8)
    clock: dict[str, Any] = {"starting_time": times[0], "rate": 1 / bin_size} if regular else {"timestamps": times}
    for name in bins.arrays:
        if name in LABELS or name.startswith("signals/"):
            continue
        values, about = bins.arrays[name].mapped(), f"{name}, in bins of {bin_size:g} s."
        if values.dtype.kind == "U":
            labels, values = np.unique(values, return_inverse=True)
            about += f" Each value is a place in {labels.tolist()}."
        elif name in layout.own_names:
            about += f" The columns are {list(layout.own_names[name])}."
        elif (grid := layout.about.get(name.replace("posterior/", "grid/", 1))) is not None:
            about += f" For each column, its points are {grid.tolist()}."
        data = pynwb.H5DataIO(values, compression="gzip", compression_opts=1)
        unit = layout.units.get(name) or "a.u."
        module.add(series := pynwb.TimeSeries(name=_name(name), data=data, unit=unit, description=about, **clock))
        clock = clock if regular else {"timestamps": series}


def _trial_table(trials: Rows, layout: OutputLayout) -> pynwb.epoch.TimeIntervals:
    order = np.argsort(trials["time"], kind="stable")[: np.isfinite(trials["time"]).sum()]
    names = {"time": "start_time", "end": "stop_time"}
    # Rounding may put an end just past the next start, and pynapple would then join the two trials.
    ends = trials["end"].copy()
    ends[order[:-1]] = np.minimum(ends[order[:-1]], trials["time"][order[1:]])
    trials, columns = trials | {"end": ends}, []
    for name in dict.fromkeys([*names, *trials]):
        values = trials[name][order]
        parts = {names.get(name, name): values}
        if values.ndim > 1:
            flat = values.reshape(len(values), -1).T
            parts = dict(zip((f"{name}/{n}" for n in layout.column_names(name, values.shape[1:])), flat, strict=True))
        columns += [VectorData(name=_name(key), description=key, data=cells.tolist()) for key, cells in parts.items()]
    return pynwb.epoch.TimeIntervals(name="trials", description="The outputs for whole trials.", columns=columns)
