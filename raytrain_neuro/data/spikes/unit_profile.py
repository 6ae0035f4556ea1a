"""Tells whether counts are from the units that a model was trained on, where no ids say so."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from raytrain_neuro.data.session import SpikeInfo

Profile = Mapping[str, Any]
PAIRED_UNITS, PAIR_SECONDS, MOST_SAMPLES = 24, 0.2, 100_000
# How well a noise-free feature of the same units repeats in new data, with the prior of each. The low end is sleep.
AGREEMENTS = {0.97: 0.45, 0.85: 0.3, 0.65: 0.15, 0.4: 0.1}
# The spread of Fisher's z beyond that of sampling: units that are sorted by depth are a little alike in any session.
SPREAD = 0.1
# Other units must explain the counts this many times better.
ODDS = 20
# A snippet may show one state of the animal. With this many samples, it is expected to agree half as well.
FEW_SAMPLES = 30


class Profiler:
    """Gathers each unit's mean count, and the correlations between some units, from rows of `bins` bins in all."""

    def __init__(self, units: int, bins: int, bin_size: float, window: int) -> None:
        self._paired = np.unique(np.linspace(0, units - 1, PAIRED_UNITS).astype(np.int64))
        self._width, self._middle = max(1, min(round(PAIR_SECONDS / bin_size), window)), bins // 2
        self._sums, self._bins = np.zeros((2, units)), np.zeros(2, np.int64)
        self._samples, self._room = [np.zeros((0, len(self._paired)), np.float32)], MOST_SAMPLES

    def add(self, row: np.ndarray) -> None:
        for half, part in enumerate(np.split(row, [max(0, self._middle - int(self._bins.sum()))])):
            self._sums[half] += part.sum(axis=0, dtype=np.float64)
            self._bins[half] += len(part)
        if count := min(len(row) // self._width, self._room):
            wide = row[: count * self._width, self._paired].reshape(count, self._width, -1)
            self._samples.append(np.sqrt(wide.sum(axis=1, dtype=np.float32)))
            self._room -= count

    def watching(self, rows: Iterable[np.ndarray], chosen: Iterable[bool], units: Any) -> Iterator[np.ndarray]:
        """Passes the rows on, and adds these units of the chosen ones."""
        for row, wanted in zip(rows, chosen, strict=True):
            if wanted:
                self.add(row[:, units])
            yield row

    def profile(self) -> Profile:
        """JSON values. A feature's reliability says how much of it is not noise, going by the data's two halves."""
        samples = np.concatenate(self._samples)
        trust = (len(samples) / (len(samples) + FEW_SAMPLES)) ** 2
        return {
            "means": [float(f"{mean:.4g}") for mean in self._sums.sum(axis=0) / max(1, self._bins.sum())],
            "pairs": _correlations(samples).round(3).tolist(),
            "reliability": {
                "means": round(trust * _reliability(*map(_ranks, self._sums)), 3),
                "pairs": round(trust * _reliability(*map(_correlations, np.array_split(samples, 2))), 3),
            },
        }


def _ranks(values: np.ndarray) -> np.ndarray:
    return pd.Series(values).rank().to_numpy()


def _correlations(samples: np.ndarray) -> np.ndarray:
    """Of each pair of columns. It is 0 where one is constant."""
    centred = samples - samples.sum(axis=0, dtype=np.float64) / max(1, len(samples))
    scaled = centred / np.maximum(np.linalg.norm(centred, axis=0), 1e-6)
    return np.asarray((scaled.T @ scaled)[np.triu_indices(samples.shape[1], 1)])


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    return float(_correlations(np.column_stack([first, second]))[0])


def _reliability(first: np.ndarray, second: np.ndarray) -> float:
    """Spearman and Brown's, from a correlation that is lowered by its standard error."""
    if len(first) < 4:
        return 0.0
    halves = np.tanh(np.arctanh(np.clip(_correlation(first, second), 0, 0.9999)) - (len(first) - 3) ** -0.5).clip(0)
    return float(2 * halves / (1 + halves))


def _log_odds(trained: np.ndarray, new: np.ndarray, ceiling: float) -> float:
    """That one feature's values are of the same units. With the same units, noise keeps them under `ceiling`."""
    if len(new) < 4:
        return 0.0
    seen = np.arctanh(np.clip(_correlation(trained, new), 0, 0.9999))
    expected = np.arctanh(ceiling * np.array([0, *AGREEMENTS]))
    logs = -0.5 * (seen - expected) ** 2 / (1 / (len(new) - 3) + SPREAD**2)
    return float(np.logaddexp.reduce(logs[1:] + np.log(list(AGREEMENTS.values()))) - logs[0])


def log_odds(trained: Profile, new: Profile) -> float:
    """That two profiles are of the same units. Little data, or units that are all alike, give about 0."""
    total = 0.0
    for feature in ("means", "pairs"):
        if feature in trained:
            before, now = np.array(trained[feature]), np.array(new[feature])
            own = new["reliability"][feature]
            ceiling = np.sqrt(own * trained.get("reliability", {}).get(feature, own))
            if feature == "means":
                # A unit that was lost, or silenced on purpose, says nothing against the others.
                before, now = before[now > 0], now[now > 0]
                # Units that were alike in training can't foretell differences that came later.
                if len(now) and (spread := np.std(now) / np.mean(now) * np.mean(before)):
                    ceiling = min(ceiling, 2 * np.std(before) / spread)
                before, now = _ranks(before), _ranks(now)
            total += _log_odds(before, now, ceiling)
    return total


def stored_profile(info: dict[str, Any]) -> Profile:
    """All that a session's `info` says of its units' firing in training."""
    spikes = SpikeInfo(info)
    return dict(spikes.unit_profile or ({"means": spikes.mean_counts} if spikes.mean_counts else {}))


def are_other_units(trained: Profile, new: Profile) -> bool:
    return log_odds(trained, new) < -np.log(ODDS)


def are_names(ids: Sequence[str]) -> bool:
    """Ids that only count, as 0, 1, 2 or probe_a/unit_1 do, are the same in any session with as many units."""
    parts = pd.Series(ids, dtype=str).str.extract(r"(?s)^(.*?)(\d{1,15})$")
    numbers = parts[1].astype(float).groupby(parts[0])
    return bool(parts[1].isna().any() or (numbers.max() - numbers.min() >= numbers.size()).any())
