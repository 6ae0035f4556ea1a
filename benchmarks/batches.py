"""Training batches a second, against a DataLoader that slices and bins each window with torch_brain.

    python benchmarks/batches.py [--units 500]

Both give float32 tensors (16 windows, 50 bins, units) from the same brainsets file of 20 minutes at 10 Hz, in one
process, timed in its CPU seconds. torch_brain is timed with the file opened lazily, as its Dataset does, and with all
of it in memory. The target is 20 times the faster of those.
"""

import argparse
import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np
import torch
from torch_brain.data import ArrayDict, Data, Interval, IrregularTimeSeries
from torch_brain.utils.binning import bin_spikes

from raytrain_neuro.data.plan import Planner
from raytrain_neuro.data.session_writer import SessionWriter
from raytrain_neuro.data.spikes import SpikeDataConfig, find_sources, write_session
from raytrain_neuro.data.store import MANIFEST, Store

SECONDS, RATE, BATCH, ROUNDS = 1200, 10, 16, 7


def write_brainset(path: Path, units: int) -> None:
    random, spikes, domain = np.random.default_rng(0), SECONDS * RATE * units, Interval(0.0, float(SECONDS))
    times, unit_index = np.sort(random.uniform(0, SECONDS, spikes)), random.integers(0, units, spikes)
    data = Data(
        spikes=IrregularTimeSeries(timestamps=times, unit_index=unit_index, domain=domain),
        units=ArrayDict(id=np.arange(units).astype(str)),
        domain=domain,
    )
    with h5py.File(path, "w") as file:
        data.to_hdf5(file)


class SlicedWindows(torch.utils.data.Dataset):
    def __init__(self, data: Data, units: int) -> None:
        self.data, self.units = data, units
        self.starts = np.arange(SECONDS - 1) + 0.37

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> np.ndarray:
        window = self.data.slice(self.starts[index], self.starts[index] + 1.0)
        return bin_spikes(window.spikes, self.units, 0.02, dtype=np.float32)


def sliced_batches(data: Data, units: int) -> Iterator[torch.Tensor]:
    loader = torch.utils.data.DataLoader(SlicedWindows(data, units), BATCH, shuffle=True, drop_last=True)
    while True:
        yield from loader


def planned_batches(path: Path) -> Iterator[torch.Tensor]:
    config, writer = SpikeDataConfig(), SessionWriter(path.parent)
    write_session(find_sources([path], config)[0], config, writer)
    (path.parent / MANIFEST).write_text(writer.close("session", "").model_dump_json())
    data = Store([path.parent])[0]
    planner = Planner([data.extent("train")], BATCH, drop_last=True)
    for epoch in itertools.count():
        for (piece,) in planner.epoch(epoch):
            yield torch.from_numpy(data.gather("train", piece.rows, piece.offsets)["counts"]).float()


def batches_a_second(batches: Iterator[torch.Tensor], units: int) -> float:
    count, start = 0, time.process_time()
    while (spent := time.process_time() - start) < 0.5:
        assert next(batches).shape == (BATCH, 50, units)
        count += 1
    return count / spent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--units", type=int, default=500)
    units = parser.parse_args().units
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        write_brainset(path := Path(folder) / "session.h5", units)
        with h5py.File(path, "r") as file:
            streams = {
                "raytrain-neuro": planned_batches(path),
                "torch_brain, lazy": sliced_batches(Data.from_hdf5(file), units),
                "torch_brain, in memory": sliced_batches(Data.from_hdf5(file, lazy=False), units),
            }
            for stream in streams.values():
                next(stream)
            rounds = [[batches_a_second(stream, units) for stream in streams.values()] for _ in range(ROUNDS)]
    ours, *theirs = rates = [statistics.median(column) for column in zip(*rounds, strict=True)]
    for name, rate in zip(streams, rates, strict=True):
        print(
            f"{name:23} {rate:6.0f} batches a second" + (f"  (ours is {ours / rate:.1f} times that)" * (rate != ours))
        )
    print("met" if (met := ours >= 20 * max(theirs)) else "MISSED")
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
