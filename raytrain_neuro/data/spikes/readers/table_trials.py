"""The trials of a spike table with a `trial` column, whose ends are known only from their spikes."""

import re
from contextlib import suppress

import numpy as np
import pandas as pd

from raytrain_neuro.data.spikes import choices
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.observation import EDGE_SPIKES, on_grid
from raytrain_neuro.messages import InputError

CONDITIONS = re.compile(
    r"(?i)#.*(cond|stim|block|run|task|orient|direction|angle|contrast|freq|odou?r|image|target|protocol|type)"
)


def _extents(groups: pd.DataFrame, key: list[str]) -> pd.DataFrame:
    return groups.groupby(key).agg(first=("first", "min"), last=("last", "max"))


def _length(extents: pd.DataFrame) -> float:
    return float(np.sum(extents["last"] - extents["first"]))


def _on_one_clock(extents: pd.DataFrame) -> bool:
    return _length(extents) <= extents["last"].max() - extents["first"].min()


def _identity(groups: pd.DataFrame, trial_name: str, config: SpikeDataConfig, notes: list[str]) -> list[str]:
    """The columns that tell trials apart. Their numbers may start again in each condition."""
    others = [name for name in groups if name.startswith("#")]
    if config.trial_id:
        return [choices.first_of(others, [name]) or "trial" for name in config.trial_id]
    key = ["trial"]
    for name in sorted(others, key=lambda name: not CONDITIONS.match(name)):
        if _on_one_clock(before := _extents(groups, key)) or groups.groupby("unit")[name].nunique().max() < 2:
            continue
        after = _extents(groups, [name, *key])
        piled = _length(after) > 1.2 * _length(before)
        if piled and not CONDITIONS.match(name):
            raise InputError(
                f"one trial number has spikes at the same times under several values of {name[1:]!r}. If those are "
                f"different trials, set data.trial_id=[{name[1:]}, {trial_name}]. "
                f"If not, set data.trial_id={trial_name}."
            )
        if piled or _on_one_clock(after):
            key.insert(-1, name)
            notes.append(f"Trial numbers start again for each {name[1:]}, so the two together name a trial.")
    return key


def on_one_clock(
    groups: pd.DataFrame, trial_name: str, ticks: float, config: SpikeDataConfig, notes: list[str]
) -> tuple[np.ndarray, pd.DataFrame | None]:
    """What to add to each group's times, and the trials in seconds, if the table has any.

    Trials that all cover the same times have a clock each, and are laid end to end.
    """
    shifts, names = np.zeros(len(groups)), ["trial", *groups.filter(regex="^#")]
    if not (trial_name or config.trial_id):
        return shifts, None
    groups = groups.astype(dict.fromkeys(names, str)).replace({"first": {-np.inf: np.nan}, "last": {np.inf: np.nan}})
    key = _identity(groups, trial_name, config, notes)
    numbered = groups[groups[key[-1]] != ""]
    extents = _extents(numbered, key).dropna().sort_index(key=lambda labels: labels.str.zfill(20))
    if len(extents) < 2:
        return shifts, None
    by_trial = numbered.groupby(key)[[name for name in names if name not in key]]
    trials = by_trial.first().loc[extents.index, by_trial.nunique().max() == 1].reset_index()
    trials = trials.loc[:, (trials != "").any()].rename(columns=lambda name: name.removeprefix("#"))
    trials = trials.loc[:, ~trials.columns.duplicated()].copy()
    for name, cells in trials.items():
        with suppress(ValueError):
            trials[name] = pd.to_numeric(cells)
    exact, seconds = extents.to_numpy() / ticks, _length(extents) / ticks
    edges = on_grid(exact, config.bin_size)
    start, end = edges[:, 0].min(), edges[:, 1].max()
    if seconds <= end - start:
        notes.append("Each trial is taken to run from its first spike to its last.")
        trials = trials.assign(start=edges[:, 0], end=edges[:, 1]).sort_values("start", ignore_index=True)
        return shifts, trials.assign(end=np.fmin(trials.end, trials.start.shift(-1)))
    if len(numbered) < len(groups):
        raise InputError("its times start again in each trial, but some rows have no trial. Fill those in.")
    # A trial runs to the ends that all share, unless its spikes stop too early for that to be chance.
    margin = EDGE_SPIKES * seconds / groups.rows.sum() + config.bin_size
    edges = np.where(np.abs(edges - [start, end]) <= margin, [start, end], edges)
    zeros = np.arange(len(edges)) * (end - start) - start
    notes.append(f"Times start again in each trial. Trials are taken to run from {start:g} s to at most {end:g} s.")
    shifts = zeros[extents.index.get_indexer(groups.set_index(key).index)] * ticks
    return shifts, trials.assign(start=edges[:, 0] + zeros, end=edges[:, 1] + zeros, clock_zero=zeros)
