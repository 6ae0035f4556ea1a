"""The exam: every measure from one pass over the data."""

from collections.abc import Mapping
from typing import Any

import torch

from raytrain_neuro.data.session import Session
from raytrain_neuro.metrics.per_unit import Correlation, UnitMean
from raytrain_neuro.metrics.poisson import BitsPerSpike
from raytrain_neuro.tasks.vision.losses import LOSSES, MIN_RATE, entry_losses
from raytrain_neuro.tasks.vision.scales import Prediction

UNIT_MEASURES = ("correlation", *(f"{name}_loss" for name in LOSSES))


def new_metrics(session: Session) -> dict[str, Any]:
    units = len(session.unit_ids)
    metrics = {"correlation": Correlation(units), **{f"{name}_loss": UnitMean(units) for name in LOSSES}}
    return metrics | ({"bps": BitsPerSpike(units)} if session.info["counts"] else {})


def update(metrics: Mapping[str, Any], prediction: Prediction, responses: torch.Tensor) -> None:
    """Score (..., units) recorded responses, of which those that are NaN weren't observed."""
    observed = ~responses.isnan()
    metrics["correlation"].update(prediction.rates, responses)
    for name in LOSSES:
        metrics[f"{name}_loss"].update(entry_losses(name, prediction, responses), observed)
    if "bps" in metrics:
        # A rate and a count of zero add nothing to any sum but the number of entries.
        log_counts = ((prediction.rates + MIN_RATE) * prediction.std).log().where(observed, -1e4)
        metrics["bps"].update(log_counts, responses.nan_to_num(0))
        metrics["bps"].entries -= (~observed).flatten(0, -2).sum(0)


def summarise(sessions: list[Mapping[str, Any]]) -> dict[str, float]:
    """Means over the units of all the sessions together. BPS is a mean over the sessions that have counts."""
    observed = torch.cat([metrics["correlation"].entries > 0 for metrics in sessions])
    scores = {}
    for name in UNIT_MEASURES:
        values = torch.cat([metrics[name].per_unit() for metrics in sessions])[observed]
        scores[name] = float(values.sum() / max(1, len(values)))
    if bits := [metrics["bps"].compute() for metrics in sessions if "bps" in metrics and metrics["bps"].spikes.any()]:
        scores["bps"] = float(torch.stack(bits).mean())
    return scores
