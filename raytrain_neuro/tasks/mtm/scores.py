"""MtM's scores: averaged over sessions for each mode, then over modes."""

from collections.abc import Mapping

import numpy as np
import torch

from raytrain_neuro.metrics.poisson import BitsPerSpike
from raytrain_neuro.tasks.mtm.config import MODES


def summarise_modes(
    metrics: Mapping[str, Mapping[str, BitsPerSpike]], training_means: Mapping[str, list[float]]
) -> dict[str, float]:
    values: dict[str, dict[str, list[float]]] = {name: {} for name in ("bps", "d2", "loss", "bps_all_units")}
    silent = 0
    for session, by_mode in metrics.items():
        means = torch.tensor(training_means[session], dtype=torch.float64)
        for mode, metric in by_mode.items():
            scores = {"loss": metric.loss()}
            # Whether a score exists depends on the counts alone, so this never hides a model's NaN.
            if metric.spikes.any():
                scores["bps"] = metric.bits_per_spike()
                scores["bps_all_units"] = metric.bits_per_spike_against(means.to(metric.device))
            if metric.varied().any():
                scores["d2"] = metric.d2()
            for name, score in scores.items():
                values[name].setdefault(mode, []).append(float(score))
        silent += int(torch.stack([metric.silent() for metric in by_mode.values()]).any(0).sum())
    summary = {}
    for name, by_mode_values in values.items():
        modes = {f"{name}_{mode}": float(np.mean(by_mode_values[mode])) for mode in MODES if mode in by_mode_values}
        if modes:
            summary[name] = float(np.mean(list(modes.values())))
        if name != "bps_all_units":
            summary |= modes
    return summary | {"silent_units": silent}
