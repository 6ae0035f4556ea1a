"""MtM's scores: averaged over sessions for each mode, then over modes."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from raytrain_neuro.metrics.poisson import BitsPerSpike
from raytrain_neuro.metrics.sums import SessionMetrics
from raytrain_neuro.models.config import MODES

NAMES = ("bps", "bps_nlb", "d2", "loss", "bps_all_units")


class SessionScores:
    """One session's scores by (name, mode). An exam asks twice, for the session and for the whole, so they are kept."""

    def __init__(self, training_means: Sequence[float]) -> None:
        self._means = torch.tensor(training_means, dtype=torch.float64)
        self._sums = torch.empty(0)
        self.values: dict[tuple[str, str], float] = {}
        self.silent_units: dict[str, int] = {}

    def of(self, metrics: Mapping[str, BitsPerSpike]) -> "SessionScores":
        sums = SessionMetrics(metrics).state().sums
        if not torch.equal(sums, self._sums):
            self._sums = sums
            self.values = {
                (name, mode): float(score)
                for mode, metric in metrics.items()
                for name, score in self._scores(metric).items()
            }
            silent = {f"silent_units_{mode}": metric.silent() for mode, metric in metrics.items()}
            silent["silent_units"] = torch.stack(list(silent.values())).any(0)
            self.silent_units = {name: int(units.sum()) for name, units in silent.items()}
        return self

    def _scores(self, metric: BitsPerSpike) -> dict[str, torch.Tensor]:
        # Whether a score exists depends on the counts alone, so this never hides a model's NaN.
        scores = {"loss": metric.loss()} if metric.entries.any() else {}
        if metric.spikes.any():
            scores["bps"] = metric.bits_per_spike()
            scores["bps_nlb"] = metric.bits_per_spike_nlb()
            scores["bps_all_units"] = metric.bits_per_spike_against(self._means)
        if metric.varied().any():
            scores["d2"] = metric.d2()
        return scores


def summarise_modes(sessions: Sequence[SessionScores]) -> dict[str, float]:
    summary = {}
    for name in NAMES:
        scored = {mode: [one.values[name, mode] for one in sessions if (name, mode) in one.values] for mode in MODES}
        modes = {f"{name}_{mode}": float(np.mean(values)) for mode, values in scored.items() if values}
        if modes:
            summary[name] = float(np.mean(list(modes.values())))
        if name != "bps_all_units":
            summary |= modes
    silent: Counter[str] = Counter()
    for one in sessions:
        silent.update(one.silent_units)
    return summary | silent
