"""Writes one set of spikes in each format, with the format's own library where it has one."""

import datetime
from pathlib import Path

import h5py
import numpy as np
import pandas as pd

SAMPLE_RATE = 30_000


def make_spikes(seconds=40.0, units=8, rate=20.0, seed=0):
    """(times, units) in time order, on a sample clock. All units follow one slow wave, which a model can learn."""
    random = np.random.default_rng(seed)
    samples = np.sort(random.integers(0, int(seconds * SAMPLE_RATE), int(2 * rate * seconds * units)))
    unit = random.integers(0, units, len(samples))
    wave = np.sin(2 * np.pi * 0.7 * samples / SAMPLE_RATE + unit)
    kept = random.random(len(samples)) < 0.5 + 0.45 * wave
    return samples[kept] / SAMPLE_RATE, unit[kept]


def reference_counts(times, units, start, bins, unit_count, bin_size=0.02):
    """(bins, units) counts in whole samples, so that no rounding can put a spike in the wrong bin."""
    samples = np.rint(np.asarray(times) * SAMPLE_RATE).astype(np.int64) - round(start * SAMPLE_RATE)
    place = samples // round(bin_size * SAMPLE_RATE)
    inside = (place >= 0) & (place < bins)
    counts = np.zeros((bins, unit_count), np.int64)
    np.add.at(counts, (place[inside], np.asarray(units)[inside]), 1)
    return counts


def two_regions(units):
    return ["CA1" if unit < units // 2 else "VISp" for unit in range(units)]


def new_nwb():
    import pynwb

    return pynwb.NWBFile("test", "test", datetime.datetime(2024, 1, 1, tzinfo=datetime.UTC))


def save_nwb(path, file):
    import pynwb

    with pynwb.NWBHDF5IO(path, "w") as io:
        io.write(file)
    return path


def write_nwb(path, times, units, *, trials=(), file=None, **columns):
    """`columns` have a value for each unit."""
    file = file or new_nwb()
    for name in set(columns) - {"id", "obs_intervals", "electrodes", "electrode_group"}:
        file.add_unit_column(name, name)
    for unit in range(max([units.max() + 1, *map(len, columns.values())])):
        file.add_unit(spike_times=times[units == unit], **{name: values[unit] for name, values in columns.items()})
    for start, stop in trials:
        file.add_trial(float(start), float(stop))
    return save_nwb(path, file)


def write_phy(folder, times, clusters, *, params=f"sample_rate = {SAMPLE_RATE}.\n", **tables):
    folder.mkdir(parents=True)
    np.save(folder / "spike_times.npy", np.rint(times * SAMPLE_RATE).astype(np.uint64)[:, None])
    np.save(folder / "spike_clusters.npy", clusters.astype(np.int32))
    if params:
        (folder / "params.py").write_text(params)
    for name, text in tables.items():
        (folder / f"{name}.tsv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


def write_alf(folder, times, clusters, **datasets):
    """`clusters_channels=...` is saved as clusters.channels.npy."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, values in {"spikes_times": times, "spikes_clusters": clusters, **datasets}.items():
        np.save(folder / f"{name.replace('_', '.', 1)}.npy", values)
    return folder


def write_brainset(path, times, units, *, domain, unit_columns=None, **tables):
    """`tables` are (intervals, 2) arrays. `task_aligned_intervals` is nested, as BrainWideBench has it."""
    from torch_brain.data import ArrayDict, Data, Interval, IrregularTimeSeries

    def interval(spans):
        return Interval(*np.array(spans, float).reshape(-1, 2).T.copy())

    extra = {name: interval(spans) for name, spans in tables.items()}
    if "task_aligned_intervals" in extra:
        extra["task_aligned_intervals"] = Data(domain=extra["task_aligned_intervals"])
    columns = {"id": [f"unit_{unit}" for unit in range(units.max() + 1)]} | (unit_columns or {})
    data = Data(
        session=Data(id=f"{path.stem}_session"),
        spikes=IrregularTimeSeries(timestamps=times, unit_index=units, domain=interval(domain)),
        units=ArrayDict(**{name: np.array(values) for name, values in columns.items()}),
        domain=interval(domain),
        **extra,
    )
    with h5py.File(path, "w") as file:
        data.to_hdf5(file)
    return path


def write_hdf5(path, **datasets):
    with h5py.File(path, "w") as file:
        for name, values in datasets.items():
            file[name] = values
    return path


def write_every_format(folder):
    """One small session in each format. The Neural Latents file states no bin size: set data.file_bin_size=0.02."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    times, units = make_spikes()
    regions = two_regions(8)
    counts = reference_counts(times, units, 0, 2000, 8).reshape(40, 50, 8)
    np.savez(folder / "arrays.npz", counts=counts, bin_size=0.02, regions=regions)
    table = pd.DataFrame({"time": times, "unit": units, "region": np.array(regions)[units]})
    table.to_csv(folder / "commas.csv", index=False)
    table.to_csv(folder / "tabs.tsv", index=False, sep="\t")
    table.to_parquet(folder / "columns.parquet")
    tensors = {
        f"{part}_spikes_{name}": counts[trials, :, columns].astype(np.float16)
        for part, trials in (("train", slice(32)), ("eval", slice(32, None)))
        for name, columns in (("heldin", slice(6)), ("heldout", slice(6, None)))
    }
    trials = [(start, start + 1.5) for start in range(0, 40, 2)]
    return [
        *(folder / name for name in ("arrays.npz", "commas.csv", "tabs.tsv", "columns.parquet")),
        write_nwb(folder / "units.nwb", times, units, trials=trials, location=regions),
        write_phy(folder / "curated", times, units),
        write_alf(folder / "ibl" / "alf", times, units, clusters_acronym=regions),
        write_brainset(folder / "brainset.h5", times, units, domain=[0, 40]),
        write_brainset(
            folder / "bench.h5",
            times,
            units,
            domain=[0, 40],
            unit_columns={"region_cosmos": regions},
            task_aligned_intervals=trials,
            pretrain_train_domain=[0, 32],
            pretrain_val_domain=[32, 40],
        ),
        write_hdf5(folder / "latents.h5", **tensors),
    ]
