"""Targets as the models see them, and back.

A model's estimate of a target has a last axis: a continuous value's columns, the cosine and sine of each angle, or
the probability of each of the session's classes.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F

from raytrain_neuro.data.session import Session
from raytrain_neuro.data.spikes import Label, Target
from raytrain_neuro.metrics.decoding import BalancedAccuracy, CircularError, DecodingMetric, Regression
from raytrain_neuro.training.outputs import Rows

Estimates = dict[str, torch.Tensor]
# The kind of target that has each score. All have `d2`.
SCORE_KINDS = {"r2": "continuous", "distance": "continuous", "circular_error": "angle", "balanced_accuracy": "class"}


def targets_of(session: Session) -> dict[str, Target]:
    return {name: Target(**fields) for name, fields in session.spikes.targets.items()}


def encoded(target: Target, stored: torch.Tensor) -> torch.Tensor:
    """Stored values as a perfect model would estimate them, with NaN where they are missing."""
    values = stored.reshape(*stored.shape[: 1 if target.per_trial else 2], -1)
    if target.kind == "angle":
        radians = values * (2 * math.pi / target.period)
        return torch.stack([radians.cos(), radians.sin()], -1).flatten(-2)
    if target.kind == "class":
        return F.one_hot(values[..., 0].nan_to_num().long(), len(target.classes)) + 0 * values
    return values


def output_name(name: str, target: Target) -> str:
    return f"{'probabilities' if target.kind == 'class' else 'decoded'}/{name}"


def decoded(targets: Mapping[str, Target], rows: Rows) -> Rows:
    """Estimates as values of the recording's own kind. A class gets its label beside its probabilities."""
    rows = dict(rows)
    for name, target in targets.items():
        if (values := rows.get(output_name(name, target))) is None:
            continue
        if target.kind == "class":
            labels, missing = np.array(target.classes)[values.argmax(-1)], np.isnan(values).any(-1)
            if missing.any():
                labels = np.where(missing, "" if labels.dtype.kind == "U" else np.nan, labels)
            rows[f"decoded/{name}"] = labels
            continue
        if target.kind == "angle":
            turns = np.arctan2(values[..., 1::2], values[..., ::2]) / (2 * math.pi)
            values = (turns * target.period - target.lowest) % target.period + target.lowest
        rows[f"decoded/{name}"] = values.reshape(*values.shape[:-1], *target.shape)
    return rows


def new_metric(target: Target) -> DecodingMetric:
    if target.kind == "class":
        return BalancedAccuracy(len(target.classes))
    return CircularError(target.columns) if target.kind == "angle" else Regression(target.columns)


def scores_of(target: Target, estimates: torch.Tensor, truths: torch.Tensor) -> dict[str, float]:
    metric = new_metric(target)
    metric.update(estimates, truths)
    return metric.scores()


def mean_scores(scores: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Each score's mean over those that have it."""
    names = dict.fromkeys(name for one in scores for name in one)
    return {name: float(np.mean([one[name] for one in scores if name in one])) for name in names}


def over_targets(by_target: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    """Each score's mean over the targets that have it. With several targets, also each one's own as `score_TARGET`."""
    own = {f"{score}_{name}": value for name, scores in by_target.items() for score, value in scores.items()}
    return mean_scores(list(by_target.values())) | (own if len(by_target) > 1 else {})


def _pooled(targets: Sequence[Target], metrics: Sequence[DecodingMetric]) -> DecodingMetric:
    classes: list[Label] = list(dict.fromkeys(one for target in targets for one in target.classes))
    pooled = new_metric(targets[0].model_copy(update={"classes": classes}))
    for target, metric in zip(targets, metrics, strict=True):
        columns = [classes.index(one) for one in target.classes] or slice(None)
        for name, state in metric.for_pooling(len(classes)).items():
            getattr(pooled, name)[..., columns] += state.cpu()
    return pooled


def decoding_scores(
    targets: Sequence[Mapping[str, Target]], metrics: Sequence[Mapping[str, DecodingMetric]]
) -> dict[str, float]:
    """Both have an entry for each session."""
    summary = over_targets({name: mean_scores([one[name].scores() for one in metrics]) for name in targets[0]})
    if len(metrics) == 1:
        return summary
    pooled = {
        name: _pooled([one[name] for one in targets], [one[name] for one in metrics]).scores() for name in targets[0]
    }
    return summary | {f"pooled_{name}": value for name, value in over_targets(pooled).items()}
