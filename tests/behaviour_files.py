"""One recording with trials and a position, saved in each format in the many ways that labs do."""

from dataclasses import dataclass

import h5py
import numpy as np
import pandas as pd
import pynwb
import scipy.io

from tests.spike_files import SAMPLE_RATE, make_spikes, new_nwb, write_alf, write_brainset, write_nwb, write_phy

TIMES, UNITS = make_spikes(120, units=3, rate=5)
TRIALS = np.arange(0.5, 118, 3)[:, None] + [0, 2]
STARTS = np.arange(5, 115, 0.02)
TICKS = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9, "min": 1 / 60, "samples": SAMPLE_RATE}
# These define their times as seconds, and have no names for a signal's columns.
STANDARDS = ("nwb", "brainsets", "alf")
FORMATS = ("dict", "npz", "mat", "csv", "parquet", "phy", *STANDARDS)


def walk(times):
    """(samples, 2) smooth values between 10 and 90."""
    return 50 + 40 * np.sin((np.asarray(times)[:, None] + [0, 4]) / 3)


@dataclass
class Saved:
    """`named` puts the time unit in the names. `code` is saved for a tenth of the time."""

    format: str
    unit: str = "s"
    named: bool = False
    offset: float = 0
    rate: float = 30
    seconds: float = 120
    turned: bool = False
    y_first: bool = False
    code: float | None = None
    values: object = walk

    def ticks(self, seconds):
        return (seconds - self.offset) * TICKS[self.unit]

    def write(self, folder):
        """Gives what to read."""
        clock, suffix = np.arange(int(self.seconds * self.rate)) / self.rate, f"_{self.unit}" * self.named
        xy, stamps, edges = self.values(clock), self.ticks(clock), self.ticks(TRIALS)
        xy = xy if self.code is None else np.where(clock[:, None] % 10 > 9, self.code, xy)
        if self.format in STANDARDS:
            return getattr(self, f"_{self.format}")(folder, stamps, xy.T if self.turned else xy, edges)
        names, xy = (["y", "x"], xy[:, ::-1]) if self.y_first else (["x", "y"], xy)
        trials = {f"start{suffix}": edges[:, 0], f"end{suffix}": edges[:, 1]}
        if self.format in ("dict", "npz", "mat"):
            arrays = {"spike_times": TIMES, "spike_units": UNITS, f"position_times{suffix}": stamps}
            arrays |= {"position": xy.T if self.turned else xy, "position_columns": np.array(names)}
            if self.format == "mat":
                arrays["position_columns"] = np.array(names, object)
                scipy.io.savemat(folder / "s.mat", arrays | {"trials": trials})
                return folder / "s.mat"
            arrays[f"trials{suffix}"] = edges.T if self.turned else edges
            np.savez(folder / "s.npz", **arrays)
            return {"s": arrays} if self.format == "dict" else folder / "s.npz"
        tables = {"trials": trials, "position": {f"time{suffix}": stamps} | dict(zip(names, xy.T, strict=True))}
        if self.format == "phy":
            write_phy(folder / "s", TIMES, UNITS)
        else:
            tables["spikes"] = {"time": TIMES, "unit": UNITS}
        for name, columns in tables.items():
            kind = "parquet" if self.format == "parquet" else "csv"
            getattr(pd.DataFrame(columns), f"to_{kind}")(folder / f"s_{name}.{kind}", index=False)
        return folder

    @staticmethod
    def _nwb(folder, stamps, xy, edges):
        (file := new_nwb()).add_acquisition(
            pynwb.TimeSeries(name="position", data=stamps, timestamps=stamps, unit="cm")
        )
        with h5py.File(path := write_nwb(folder / "s.nwb", TIMES, UNITS, trials=edges, file=file), "r+") as opened:
            del opened["acquisition/position/data"]
            opened["acquisition/position/data"] = xy
        return path

    @staticmethod
    def _brainsets(folder, stamps, xy, edges):
        path = write_brainset(folder / "s.h5", TIMES, UNITS, domain=np.array([[0, 120.0]]), trials=edges)
        with h5py.File(path, "r+") as opened:
            opened["body/timestamps"], opened["body/position"] = stamps, xy
        return path

    @staticmethod
    def _alf(folder, stamps, xy, edges):
        return write_alf(folder / "alf", TIMES, UNITS, body_times=stamps, body_position=xy, trials_intervals=edges)

    @property
    def signal(self):
        return {"brainsets": "body/position", "alf": "body.position"}.get(self.format, "position")


def assert_follows(signal, truth=walk, starts=STARTS, known=0.85):
    values = signal.resample(starts, 0.02)
    assert np.isfinite(values).mean() >= known
    np.testing.assert_allclose(values[kept := np.isfinite(values)], truth(starts + 0.01)[kept], atol=0.2)


def assert_trials(recording, edges=TRIALS):
    np.testing.assert_allclose(recording.trials[["start", "end"]], edges, atol=1e-4)
