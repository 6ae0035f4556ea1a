"""The decoding task with a scikit-learn estimator for each session and target, on the ridge baseline's features."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import PositiveFloat, PositiveInt
from scipy.special import softmax
from torch import nn

from raytrain_neuro.data.config import Section
from raytrain_neuro.data.session import Session
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.decoding.estimates import Estimates, targets_of
from raytrain_neuro.decoding.linear import (
    LAGS,
    MOST_FEATURES,
    DecodingProblem,
    best_scale,
    features_of,
    scaling_of,
    spike_examples,
    standardised,
)
from raytrain_neuro.inference.ensemble import members_of
from raytrain_neuro.messages import InputError
from raytrain_neuro.models.estimators import (
    Estimators,
    fit_columns,
    new_estimator,
    only_or_all,
    predict_columns,
    settings_of,
    tags_of,
)
from raytrain_neuro.tasks.decode.config import DecodeConfig
from raytrain_neuro.tasks.decode.own_network import OwnModelTask
from raytrain_neuro.training.outputs import Methods
from raytrain_neuro.training.plugins import Plugin

# A forest or a few neighbours can rule a class out, and one such mistake would make the log loss infinite.
LEAST_PROBABILITY = 1e-3
# The ridge's choices, by a session's first block, the target and causality. They are the same for every trial.
_CHOSEN: dict[tuple[str, str, bool], float] = {}


class FeaturesConfig(Section):
    """`smoothing` is in seconds, and `parts` is for a trial's value. None is what suits the ridge best."""

    smoothing: PositiveFloat | None = None
    lags: PositiveInt = LAGS
    components: PositiveInt = MOST_FEATURES
    parts: PositiveInt | None = None
    max_rows: PositiveInt | None = None


class EstimatorConfig(DecodeConfig):
    used: ClassVar[tuple[str, ...]] = (
        "data.*",
        "exam.*",
        "features.*",
        "model.causal",
        "train.seed",
        "train.tensorboard",
    )
    features: FeaturesConfig = FeaturesConfig()
    own: Plugin = Plugin(use="")


def _features(fit: Mapping[str, Any], roots: torch.Tensor, recorded: torch.Tensor) -> np.ndarray:
    return features_of(standardised(roots, recorded, **fit["scaling"]), recorded, **fit["design"]).numpy()


def _estimates(fit: Mapping[str, Any], features: np.ndarray) -> np.ndarray:
    if "weights" not in fit:
        return predict_columns(fit["estimators"], features)
    (estimator,), present = fit["estimators"], fit["weights"] > 0
    if hasattr(estimator, "predict_proba"):
        shares = estimator.predict_proba(features)
    elif hasattr(estimator, "decision_function"):
        logits = estimator.decision_function(features)
        shares = softmax(logits if logits.ndim > 1 else np.column_stack([0 * logits, logits]), axis=1)
    else:
        shares = np.eye(present.sum())[np.asarray(estimator.predict(features), int)]
    found = np.full((len(features), len(present)), LEAST_PROBABILITY / len(present))
    found[:, present] += (shares := shares * fit["weights"][present]) / shares.sum(1, keepdims=True)
    return np.asarray(found / found.sum(1, keepdims=True))


class DecodingEstimators(Estimators):
    def forward(self, counts: torch.Tensor, recorded: torch.Tensor, session: Session) -> Estimates:
        found = {}
        for name, fit in self.fits[session.index].items():
            features = _features(fit, counts.cpu().float().sqrt(), recorded.cpu().float())
            # A window at a time, since an estimator such as CEBRA takes neighbouring rows for neighbouring bins.
            made = _estimates(fit, features) if features.ndim == 2 else [_estimates(fit, one) for one in features]
            found[name] = torch.from_numpy(np.array(made)).to(counts)
        return found


class EstimatorTask(OwnModelTask):
    Config = EstimatorConfig
    config: EstimatorConfig

    def __init__(self, config: EstimatorConfig, sessions: Sequence[Session]) -> None:
        super().__init__(config, sessions)
        given, by_trial = (
            config.features.model_dump(exclude_defaults=True),
            [t.per_trial for t in self.targets.values()],
        )
        idle = {"smoothing", "lags", "components"} if all(by_trial) else set() if any(by_trial) else {"parts"}
        if keys := sorted(given.keys() & idle):
            raise InputError(f"features.{keys[0]} is for a target {'in time' if all(by_trial) else 'of each trial'}.")

    def build_model(self) -> Any:
        return DecodingEstimators()

    def fit(self, model: Estimators, data: SessionData) -> None:
        own, seed, session = self.config.own, self.config.train.seed, data.session
        train, fits = spike_examples(data, "train"), model.fits.setdefault(session.index, {})
        val = spike_examples(data, "val") or train
        for name, target in targets_of(session).items():
            tags = tags_of(estimator := new_estimator(own, seed))
            if (kind := tags and tags.estimator_type) == ("regressor" if target.classes else "classifier"):
                raise InputError(f"{name} is {target}, and {type(estimator).__name__} is a {kind}.")
            problem = DecodingProblem(target, train[name], val[name], session.bin_size, self.config.model.causal)
            fit = fits[name] = self._design(problem, (data.block_paths["train"][0], name, problem.causal))
            features = _features(fit, problem.train.activity, problem.train.recorded)
            features, truths = features.reshape(-1, features.shape[-1]), problem.train.truths.flatten(0, -2).numpy()
            rows = np.flatnonzero(np.isfinite(truths).any(1))
            rows = rows[:: -(-len(rows) // (self.config.features.max_rows or len(rows)))]
            features, truths = features[rows], truths[rows]
            if not target.classes:
                fit["estimators"] = fit_columns(own, seed, features, truths)
                continue
            estimator.fit(features, np.unique(truths.argmax(1), return_inverse=True)[1])
            # Classes weigh the same in the scores, so their shares of the training data are divided out.
            shares, balanced = (
                truths.mean(0),
                any(one for key, one in settings_of(estimator).items() if key.endswith("class_weight")),
            )
            fit |= {"estimators": [estimator], "weights": (shares > 0) / (1 if balanced else shares.clip(1e-9))}

    def _design(self, problem: DecodingProblem, key: tuple[str, str, bool]) -> dict[str, Any]:
        config, per_trial = self.config.features, problem.target.per_trial
        if not (scale := config.parts if per_trial else config.smoothing and config.smoothing / problem.bin_size):
            scale = _CHOSEN[key] = _CHOSEN.get(key) or best_scale(problem)
        design = {"parts": int(scale)} if per_trial else {"scale": scale, "lags": config.lags, "causal": problem.causal}
        most = np.inf if per_trial else config.components
        return {"scaling": scaling_of(problem.train, most, problem.bin_size), "design": design}

    def session_modules(self, model: Any, session: Session) -> list[nn.Module]:
        return []

    def methods(self) -> Methods:
        seen = "in parts of a trial" if all(one.per_trial for one in self.targets.values()) else "at several lags"
        return self._methods(f"with an estimator for each session, from smoothed square roots of the counts {seen}.")

    def fitted(self, model: nn.Module) -> Any:
        fits = members_of(model)[0].fits
        return only_or_all(
            {
                session.id: only_or_all({n: _alone(one["estimators"]) for n, one in fits[session.index].items()})
                for session in self.sessions
            }
        )


def _alone(estimators: list[Any]) -> Any:
    return estimators[0] if len(estimators) == 1 else estimators
