"""Time and peak memory of binning 1,000 units at 10 Hz, for one hour and for ten.

    python benchmarks/binning.py [--format phy|nwb|signal]
    python benchmarks/binning.py --formats [--against CHECKOUT]

Each length is written to a temporary folder (ten hours need 8 GB of disk) and prepared in a process of its own, from
finding the file to the last Arrow block. Targets: one hour in 10 s; ten hours in 12 times that, and twice the memory.
`signal` is an NWB file of 20 units and a 30 kHz int16 signal, to be decoded. An hour of it may take 500 MB.
With --formats, the targets are a CSV in 3 times what Phy takes, and no format slower than in the other checkout.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.csv

from raytrain_neuro.data.session_writer import SessionWriter
from raytrain_neuro.data.spikes import SpikeDataConfig, find_sources, write_session

UNITS, RATE, SAMPLE_RATE = 1000, 10, 30_000


def write_phy(folder: Path, seconds: int) -> Path:
    """Spikes in time order."""
    random, a_minute = np.random.default_rng(0), 60 * UNITS * RATE
    folder.mkdir()
    (folder / "params.py").write_text(f"sample_rate = {SAMPLE_RATE}\n")
    with (folder / "spike_times.npy").open("wb") as times, (folder / "spike_clusters.npy").open("wb") as clusters:
        for file, kind in ((times, "<i8"), (clusters, "<i4")):
            header = {"descr": kind, "fortran_order": False, "shape": (seconds // 60 * a_minute,)}
            np.lib.format.write_array_header_1_0(file, header)
        for start in range(0, seconds * SAMPLE_RATE, 60 * SAMPLE_RATE):
            times.write(np.sort(random.integers(start, start + 60 * SAMPLE_RATE, a_minute)).data)
            clusters.write(random.integers(0, UNITS, a_minute, np.int32).data)
    return folder


def write_nwb(path: Path, seconds: int, units: int = UNITS) -> Path:
    """Spikes in unit order. Only the units table is written, since nothing else is read."""
    random, a_unit = np.random.default_rng(0), seconds * RATE
    with h5py.File(path.with_suffix(".nwb"), "w") as file:
        file["units/id"] = np.arange(units)
        file["units/spike_times_index"] = np.arange(1, units + 1) * a_unit
        times = file.create_dataset("units/spike_times", (units * a_unit,), np.float64)
        for unit in range(units):
            times[unit * a_unit : (unit + 1) * a_unit] = np.sort(random.uniform(0, seconds, a_unit))
    return path.with_suffix(".nwb")


def write_signal(path: Path, seconds: int) -> Path:
    random, a_minute = np.random.default_rng(0), 60 * SAMPLE_RATE
    wave = 3000 * np.sin(np.arange(a_minute) * 20 * np.pi / a_minute)
    with h5py.File(path := write_nwb(path.with_name("signal"), seconds, 20), "r+") as file:
        file["acquisition/force/starting_time"] = 0.0
        file["acquisition/force/starting_time"].attrs["rate"] = float(SAMPLE_RATE)
        data = file.create_dataset("acquisition/force/data", (seconds * SAMPLE_RATE,), np.int16)
        data.attrs["conversion"] = 0.001
        for start in range(0, len(data), a_minute):
            data[start : start + a_minute] = wave.astype(np.int16) + random.integers(-99, 99, a_minute, np.int16)
    return path


def write_csv(path: Path, seconds: int, sessions: int = 1) -> Path:
    """The spikes of `write_phy`, a row each. Several sessions take turns by the minute."""
    folder = write_phy(path, seconds)
    times, units = (np.load(folder / f"spike_{name}.npy", mmap_mode="r") for name in ("times", "clusters"))
    with path.with_suffix(".csv").open("wb") as file:
        for minute, rows in enumerate(np.split(np.arange(len(times), dtype=np.int32), seconds // 60)):
            columns = {"time": (times[rows] / SAMPLE_RATE).round(5), "unit": units[rows]}
            columns |= {"session": np.full(len(rows), minute % sessions)} if sessions > 1 else {}
            pyarrow.csv.write_csv(pa.table(columns), file, pyarrow.csv.WriteOptions(include_header=not minute))
    return path.with_suffix(".csv")


def peak_megabytes() -> float:
    """Linux's ru_maxrss also counts the parent process, so its own figure is read where there is one."""
    if (status := Path("/proc/self/status")).exists():
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def prepare(path: Path) -> dict[str, float]:
    config = SpikeDataConfig(targets=["force"] if path.stem == "signal" else None)
    start, hashing = time.process_time(), 0.0
    for source in find_sources([path], config):
        before = time.process_time()
        digest, _ = source.digest(), source.extra_digest()
        hashing += time.process_time() - before
        with tempfile.TemporaryDirectory() as folder:
            write_session(source, config, writer := SessionWriter(Path(folder)))
            writer.close(source.id, digest)
    return {"seconds": time.process_time() - start, "hashing": hashing, "megabytes": peak_megabytes()}


def in_a_process(path: Path, checkout: Path | None = None) -> dict[str, float]:
    variables = os.environ | ({"PYTHONPATH": str(checkout)} if checkout else {})
    return json.loads(subprocess.check_output([sys.executable, __file__, "--prepare", path], env=variables))


def compare_formats(checkout: Path | None) -> None:
    """An hour in each format: the quickest of three runs, taken in turn with those of any other checkout."""
    writers = {
        "phy": write_phy,
        "nwb": write_nwb,
        "csv": write_csv,
        "csv, 50 sessions": partial(write_csv, sessions=50),
    }
    seconds = {}
    for name, write in writers.items():
        with tempfile.TemporaryDirectory() as folder:
            path, sides = write(Path(folder) / "session", 3600), [None] + [checkout] * (name in ("phy", "nwb"))
            runs = np.min([[in_a_process(path, side)["seconds"] for side in sides] for _ in range(3)], axis=0)
        seconds[name], other = runs[0], f"; {runs[0] / runs[-1]:.2f} times {checkout}" if checkout and sides[1:] else ""
        print(f"{name}: {runs[0]:.1f} s of CPU, {runs[0] / seconds['phy']:.2f} times Phy{other}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--format", choices=("phy", "nwb", "signal"), default="phy")
    parser.add_argument("--formats", action="store_true")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    parser.add_argument("--prepare", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.prepare:
        print(json.dumps(prepare(arguments.prepare)))
        return
    if arguments.formats:
        compare_formats(arguments.against)
        return
    results = {}
    for hours in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            path = {"phy": write_phy, "nwb": write_nwb, "signal": write_signal}[arguments.format](
                Path(folder) / "session", hours * 3600
            )
            result = results[hours] = in_a_process(path)
        print(
            f"{hours:2} h: {result['seconds']:.1f} s of CPU ({result['hashing']:.1f} s of it hashing for the cache), "
            f"peak memory {result['megabytes']:.0f} MB"
        )
    slower, larger = (results[10][key] / results[1][key] for key in ("seconds", "megabytes"))
    an_hour = results[1]["megabytes"] <= 500 if arguments.format == "signal" else results[1]["seconds"] <= 10
    met = an_hour and slower <= 12 and larger <= 2
    print(f"Ten hours take {slower:.1f} times as long, in {larger:.2f} times the memory: {'met' if met else 'MISSED'}")
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
