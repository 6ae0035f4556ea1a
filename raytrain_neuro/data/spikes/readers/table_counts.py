"""Spike tables whose rows are counts in bins. Each count becomes that many spikes at its bin's centre."""

import math

import numpy as np
import pandas as pd

from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.readers.spike_columns import SpikeColumns
from raytrain_neuro.messages import InputError

Block = tuple[pd.DataFrame, np.ndarray, np.ndarray, np.ndarray | None]
MAX_COUNT = 10**5


def bin_length(
    groups: pd.DataFrame, block: Block, columns: SpikeColumns, ticks: float, config: SpikeDataConfig, notes: list[str]
) -> float:
    """In the table's unit, or 0 if each row is a spike. A count that never varies within a unit is the unit's total."""
    part, _, times, counts = block
    distinct = np.unique(times[np.isfinite(times)])
    steps = np.diff(distinct)
    if counts is None or not (groups.groupby("unit").most.max() > groups.groupby("unit").least.min()).any():
        spare = set(columns.table.names) - {""} - {columns.name(role) for role in columns.roles if role[0] != "#"}
        every_bin = len(times) >= max(100, 0.99 * len(distinct) * max(2, part.unit.nunique()))
        if every_bin and spare and len(steps) and np.ptp(steps) < steps.min() / 10:
            raise InputError(
                f"has a row for every unit at every time, so its rows aren't spikes. If one of {', '.join(spare)} "
                "has spike counts, name it `count`. Rates can't be used."
            )
        return 0.0
    name, steps = columns.name("count") or "its units' columns", steps[steps > 1e-6 * ticks]
    step = float(np.mean(steps[steps < 1.5 * steps.min()])) if len(steps) else config.bin_size * ticks
    factor = max(1, round(config.bin_size * ticks / step))
    if not math.isclose(factor * step, config.bin_size * ticks, rel_tol=1e-3):
        raise InputError(
            f"has counts in {name}, at times {step / ticks:.4g} s apart, which can't make bins of "
            f"{config.bin_size:g} s. Set data.bin_size to a multiple of that. If the times aren't seconds, set "
            "data.time_unit. If each row is one spike, rename that column."
        )
    notes.append(f"Its rows are bins of {config.bin_size / factor:g} s, with the counts in {name}.")
    return config.bin_size * ticks / factor


def centres(times: np.ndarray, step: float) -> np.ndarray:
    """Of the bins that begin at these times or have them as centres."""
    return (np.floor(times / step + 0.25) + 0.5) * step if step else times


def as_spikes(
    times: np.ndarray, index: np.ndarray, counts: np.ndarray | None, step: float
) -> tuple[np.ndarray, np.ndarray]:
    assert counts is not None
    if len(odd := counts[~((counts >= 0) & (counts <= MAX_COUNT) & (counts == np.rint(counts)))]):
        raise InputError(
            f"its counts hold {odd[0]:g}, which isn't a number of spikes. Save raw counts, not rates or smoothed "
            "values. For bins that weren't observed, save an .npz file with NaN."
        )
    return np.repeat(centres(times, step), counts.astype(np.int64)), np.repeat(index, counts.astype(np.int64))
