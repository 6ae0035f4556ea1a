"""A decoder's scores: the mean over targets and sessions, and pooled over the sessions."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from raytrain_neuro.data.spikes.targets import Label, Target
from raytrain_neuro.metrics.decoding import BalancedAccuracy, CircularError, DecodingMetric, Regression

KINDS = {"r2": "continuous", "distance": "continuous", "circular_error": "angle", "balanced_accuracy": "class"}


def new_metric(target: Target) -> DecodingMetric:
    if target.kind == "class":
        return BalancedAccuracy(len(target.classes))
    return CircularError(target.columns) if target.kind == "angle" else Regression(target.columns)


def scores_of(target: Target, estimates: torch.Tensor, truths: torch.Tensor) -> dict[str, float]:
    metric = new_metric(target)
    metric.update(estimates, truths)
    return metric.scores()


def _means(scores: Sequence[Mapping[str, float]]) -> dict[str, float]:
    names = dict.fromkeys(name for one in scores for name in one)
    return {name: float(np.mean([one[name] for one in scores if name in one])) for name in names}


def over_targets(by_target: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    """Each score's mean over the targets that have it. With several targets, also each one's own as `score_TARGET`."""
    own = {f"{score}_{name}": value for name, scores in by_target.items() for score, value in scores.items()}
    return _means(list(by_target.values())) | (own if len(by_target) > 1 else {})


def _pooled(targets: Sequence[Target], metrics: Sequence[DecodingMetric]) -> DecodingMetric:
    classes: list[Label] = list(dict.fromkeys(one for target in targets for one in target.classes))
    pooled = new_metric(targets[0].model_copy(update={"classes": classes}))
    for target, metric in zip(targets, metrics, strict=True):
        columns = [classes.index(one) for one in target.classes] or slice(None)
        for name, state in metric.for_pooling(len(classes)).items():
            getattr(pooled, name)[..., columns] += state.cpu()
    return pooled


def summarise(
    targets: Sequence[Mapping[str, Target]], metrics: Sequence[Mapping[str, DecodingMetric]]
) -> dict[str, float]:
    """Both have an entry for each session."""
    summary = over_targets({name: _means([one[name].scores() for one in metrics]) for name in targets[0]})
    if len(metrics) == 1:
        return summary
    pooled = {
        name: _pooled([one[name] for one in targets], [one[name] for one in metrics]).scores() for name in targets[0]
    }
    return summary | {f"pooled_{name}": value for name, value in over_targets(pooled).items()}
