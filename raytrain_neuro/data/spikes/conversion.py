"""A recording as torch_brain's and pynapple's objects, with the units and splits that a run would have."""

import importlib
import re
from collections import defaultdict
from collections.abc import Container
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from raytrain_neuro.data.spikes import intervals, selection
from raytrain_neuro.data.spikes.recording import Recording
from raytrain_neuro.data.spikes.signals import Signal
from raytrain_neuro.data.spikes.spike_times import SpikeTimes
from raytrain_neuro.data.spikes.whole import carried_signals
from raytrain_neuro.messages import InputError, warn

# pynapple's intervals hold their ends, so it wants them this many seconds apart.
APART = 1e-6
# A signal's times and values.
Samples = tuple[np.ndarray, np.ndarray]


def to_torch_brain(recording: Recording) -> Any:
    if not isinstance(recording.activity, SpikeTimes):
        raise InputError(
            f"Session {recording.id} was saved as counts, and torch_brain needs spike times. Use `datasets`."
        )
    brain = _imported("torch_brain.data", "torch-brain")

    def interval(spans: np.ndarray, **columns: Any) -> Any:
        return brain.Interval(*spans.T.astype(np.float64, order="C"), **columns)

    def series(times: np.ndarray, **columns: np.ndarray) -> Any:
        return brain.IrregularTimeSeries(times, domain=interval(recording.observed), **columns)

    def attributes(table: pd.DataFrame, kind: type) -> dict[str, np.ndarray]:
        found: dict[str, np.ndarray] = {}
        for name, column in _columns(table).items():
            found[_attribute(name, {*found, *dir(kind), "id", "start", "end"})] = column
        return found

    units, trains = _units(recording)
    times, index = np.concatenate(trains), np.repeat(np.arange(len(trains)), list(map(len, trains)))
    order, splits = np.argsort(times, kind="stable"), recording.split_intervals()
    data = brain.Data(
        session=brain.Data(id=recording.id),
        spikes=series(times[order], unit_index=index[order]),
        units=brain.ArrayDict(id=units.index.to_numpy(str), **attributes(units, brain.ArrayDict)),
        train_domain=interval(splits["train"]),
        valid_domain=interval(splits["val"]),
        test_domain=interval(splits["test"]),
        domain=interval(recording.observed),
    )
    if recording.subject:
        data.subject = brain.Data(id=recording.subject)
    spans, trials = _trials(recording, 0)
    if len(spans):
        columns = attributes(trials, brain.Interval)
        # A slice moves these to its own clock.
        events = [name for name, one in columns.items() if name.endswith(("_time", "_times")) and one.dtype.kind == "f"]
        events = [name for name in events if intervals.holds(spans, columns[name]).mean() > 0.5]
        data.trials = interval(spans, timekeys=events, **columns)
    if target := _binned_target(recording):
        data.target = series(target[0], values=target[1])
    for name, (times, columns) in _grouped(_signals(recording)).items():
        named = {_attribute(key, {*dir(brain.IrregularTimeSeries), "timestamps"}): one for key, one in columns.items()}
        setattr(data, _attribute(name, dir(data)), series(times, **named))
    return data


def to_pynapple(recording: Recording) -> dict[str, Any]:
    nap = _imported("pynapple", "pynapple")
    support = nap.IntervalSet(_apart(recording.observed, APART))
    found: dict[str, Any] = {}

    def metadata(table: pd.DataFrame, kind: type) -> dict[str, np.ndarray] | None:
        taken = {*dir(kind), "rate", "index", "start", "end"}
        return {_attribute(name, taken): one for name, one in _columns(table).items() if one.ndim == 1} or None

    if isinstance(recording.activity, SpikeTimes):
        units, trains = _units(recording)
        spikes = {place: nap.Ts(times, time_support=support) for place, times in enumerate(trains)}
        columns = metadata(units.assign(id=units.index), nap.TsGroup)
        found["units"] = nap.TsGroup(spikes, time_support=support, metadata=columns)
    else:
        (starts, counts), kept = recording.bin(), recording.layout.units
        ids = recording.units.index[kept].tolist()
        found["counts"] = nap.TsdFrame(
            starts + recording.bin_size / 2, counts[:, kept], columns=ids, time_support=support
        )
    spans, trials = _trials(recording, APART)
    if len(spans):
        found["trials"] = nap.IntervalSet(spans, metadata=metadata(trials, nap.IntervalSet))
    found |= {name: nap.IntervalSet(*_apart(spans, APART).T) for name, spans in recording.split_intervals().items()}
    for name, (times, values) in _signals(recording).items():
        if values.ndim == 2:
            one = nap.TsdFrame(times, values, columns=recording.signals[name].columns or None)
        else:
            one = (nap.Tsd if values.ndim == 1 else nap.TsdTensor)(times, values)
        found[f"signals/{name}" if name in found else name] = one
    return found


def _imported(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(f"This needs {error.name}. Install it with: pip install 'raytrain-neuro[{extra}]'") from error


def _units(recording: Recording) -> tuple[pd.DataFrame, list[np.ndarray]]:
    """Those that a run keeps, and their spike times."""
    if recording.layout.fill_means is not None:
        warn(f"{recording.id}: some units were unobserved for part of the time, where they will look silent.")
    units, times = recording.units.iloc[recording.layout.units], recording.spike_times()
    return units.drop(columns=["kept", "spikes"]), [times[unit] for unit in units.index]


def _trials(recording: Recording, gap: float) -> tuple[np.ndarray, pd.DataFrame]:
    """Their times and their other columns. Both libraries want them in order, and none overlapping the next."""
    trials, spans = recording.trials, recording.trials[["start", "end"]].to_numpy(np.float64)
    if recording.windows is not None and not np.isfinite(spans).all(axis=1).any():
        spans = recording.windows
    timed = np.flatnonzero(np.isfinite(spans).all(axis=1) & (spans[:, 1] > spans[:, 0]))
    order = timed[np.lexsort(spans[timed].T[::-1])]
    spans = _apart(spans[order], gap)
    real = spans[:, 1] > spans[:, 0]
    return spans[real], trials.iloc[order[real]].drop(columns=["start", "end"])


def _apart(spans: np.ndarray, gap: float) -> np.ndarray:
    return np.column_stack([spans[:, 0], np.minimum(spans[:, 1], np.r_[spans[1:, 0], np.inf] - gap)])


def _columns(table: pd.DataFrame) -> dict[str, np.ndarray]:
    """As plain arrays of numbers or text. A column of lists is left out."""
    found = {}
    for name, column in table.infer_objects().items():
        if pd.api.types.is_numeric_dtype(column):
            found[str(name)] = (
                column.to_numpy(np.float64, na_value=np.nan) if column.hasnans else np.array(column.tolist())
            )
        elif not any(np.ndim(cell) for cell in column):
            found[str(name)] = np.array(selection.cell_labels(column), str)
    return found


def _attribute(name: str, taken: Container[str]) -> str:
    name = re.sub(r"\W+", "_", name).strip("_")
    name = name if name.isidentifier() else f"x{name}"
    while name in taken:
        name += "_"
    return name


def _signals(recording: Recording) -> dict[str, Samples]:
    """Their times in order, and their values with NaN for one that is missing or marked as bad."""
    signals = carried_signals(replace(recording, notes=(faults := list[str]())), recording.config, "converted")
    for fault in faults:
        warn(fault)
    if large := [name for name in recording.signals if not faults and all(one.name != name for one in signals)]:
        warn(f"{recording.id}: too large to be converted unless it is a target: {', '.join(large)}.")
    found = {signal.name: signal.overview(signal.shape[0] + 1) for signal in signals}
    shapes = {signal.name: signal.shape[1:] for signal in signals}
    return {name: (times, values.reshape(-1, *shapes[name])) for name, (times, values) in found.items()}


def _grouped(signals: dict[str, Samples]) -> dict[str, tuple[np.ndarray, dict[str, np.ndarray]]]:
    """`cursor/pos` and `cursor/vel` are one series, as in a brainset, if they have the same times."""
    groups = defaultdict[str, dict[str, Samples]](dict)
    for name, samples in signals.items():
        groups[name.rpartition("/")[0] or name][name] = samples
    found = {}
    for group, members in groups.items():
        times = next(iter(members.values()))[0]
        if all(np.array_equal(times, own) for own, _ in members.values()):
            found[group] = times, {name[len(group) + 1 :] or "values": one for name, (_, one) in members.items()}
        else:
            found |= {name: (own, {"values": one}) for name, (own, one) in members.items()}
    return found


def _binned_target(recording: Recording) -> Samples | None:
    """Bin centres, and the values that the exam has there."""
    layout, size = recording.layout, recording.layout.recording.bin_size
    if len(targets := list(layout.targets.values())) != 1 or not isinstance(targets[0].values, Signal):
        return None
    starts = np.concatenate(list(layout.rows.bin_starts(size)))
    values = targets[0].of_bins(starts, size).astype(np.float32)
    known = np.isfinite(values).reshape(len(values), -1).all(axis=1)
    return starts[known] + size / 2, values[known].astype(np.int64 if targets[0].target.classes else np.float32)
