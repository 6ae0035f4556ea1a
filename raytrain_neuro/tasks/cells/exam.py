"""Scores the entries of held-out cells that the encoder didn't see."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torchmetrics import Metric

from raytrain_neuro.data.session import Session
from raytrain_neuro.metrics.poisson import HiddenBitsPerSpike
from raytrain_neuro.metrics.sums import Mean
from raytrain_neuro.tasks.cells.cells import Cells
from raytrain_neuro.tasks.cells.config import COUNT_LIKELIHOODS, ERRORS, Likelihood
from raytrain_neuro.tasks.cells.head import Reconstruction, entry_costs

Reconstructor = Callable[[Cells], Mapping[str, Reconstruction]]


def score_names(likelihood: Likelihood) -> tuple[str, ...]:
    """What can be scored, the most fitting first. An error is never called a likelihood."""
    if likelihood in ERRORS:
        return ("mse",)
    return ("log_likelihood", "bps" if likelihood in COUNT_LIKELIHOODS else "mse")


def fresh_metrics(likelihood: Likelihood, session: Session) -> dict[str, Metric]:
    """Metrics named `score/modality`."""
    return {
        f"{score}/{name}": HiddenBitsPerSpike(len(about["features"])) if score == "bps" else Mean()
        for name, about in session.info["modalities"].items()
        for score in score_names(likelihood)
    }


def update(likelihood: Likelihood, model: Reconstructor, cells: Cells, metrics: Mapping[str, Any]) -> None:
    # In float32, the log-gamma of a count in the thousands is off in its third decimal.
    exact = {
        name: replace(one, values=one.values.double(), visible=one.visible.double())
        for name, one in cells.modalities.items()
    }
    for name, output in model(replace(cells, modalities=exact)).items():
        measured = exact[name]
        hidden = 1 - measured.visible
        if likelihood not in ERRORS:
            metrics[f"log_likelihood/{name}"].update(-entry_costs(likelihood, output, measured) * hidden, hidden.sum())
        mean = output if isinstance(output, torch.Tensor) else output.mean
        if likelihood in COUNT_LIKELIHOODS:
            metrics[f"bps/{name}"].update(mean.clamp_min(1e-300).log(), measured.values, hidden)
        else:
            metrics[f"mse/{name}"].update((mean - measured.levels()).square() * hidden, hidden.sum())


def summarise(sessions: Mapping[str, Mapping[str, Any]]) -> dict[str, float]:
    """Means over all hidden entries, overall and by modality. `bps` is the mean over sessions' modalities."""
    groups: dict[str, list[Any]] = {}
    for metrics in sessions.values():
        for key, metric in metrics.items():
            score, _, modality = key.partition("/")
            if metric.spikes.sum() if score == "bps" else metric.count:
                for name in (score, f"{score}_{modality}"):
                    groups.setdefault(name, []).append(metric)
    scores = {}
    for name, group in groups.items():
        if name.startswith("bps"):
            scores[name] = sum(float(metric.compute()) for metric in group) / len(group)
        else:
            scores[name] = float(sum(metric.total for metric in group) / sum(metric.count for metric in group))
    if "mse" in scores:
        scores["rmse"] = scores["mse"] ** 0.5
    return scores
