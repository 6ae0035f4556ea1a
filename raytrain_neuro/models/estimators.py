"""A lab's scikit-learn estimators as a module, so that they are stored, averaged and scored as a network is."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from raytrain_neuro.training import pickles
from raytrain_neuro.training.plugins import Plugin, import_named, resolved


class Estimators(nn.Module):
    """`fits` has, by session index, plain containers of tensors and estimators. It names no class of ours."""

    def __init__(self) -> None:
        super().__init__()
        self.fits: dict[int, dict[Any, dict[str, Any]]] = {}

    def get_extra_state(self) -> torch.Tensor:
        return pickles.as_tensor(pickles.ModelPickler().dumps(self.fits))

    def set_extra_state(self, state: torch.Tensor) -> None:
        self.fits = pickles.loads(pickles.as_bytes(state))


def only_or_all(things: Mapping[Any, Any]) -> Any:
    return next(iter(things.values())) if len(things) == 1 else dict(things)


def new_estimator(own: Plugin, seed: int) -> Any:
    """From a class, a function or an instance. Any `random_state` that was left open gets the trial's seed."""
    from sklearn.base import clone  # It takes a second to import.

    given = import_named(own.use)
    estimator = given(**resolved(own.options)) if callable(given) else clone(given, safe=False)
    if own.options and not callable(given):
        estimator.set_params(**resolved(own.options))
    if unseeded := [
        name for name, one in settings_of(estimator).items() if name.endswith("random_state") and one is None
    ]:
        estimator.set_params(**dict.fromkeys(unseeded, seed))
    return estimator


def settings_of(estimator: Any) -> dict[str, Any]:
    return dict(estimator.get_params()) if hasattr(estimator, "get_params") else {}


def tags_of(estimator: Any) -> Any:
    """None for one that only has `fit` and `predict`."""
    from sklearn.utils import get_tags

    return get_tags(estimator) if hasattr(estimator, "__sklearn_tags__") else None


def fit_columns(own: Plugin, seed: int, features: np.ndarray, truths: np.ndarray) -> list[Any]:
    """One estimator for all of (rows, columns), or else one for each. Rows without a value are left out."""
    known, tags = np.isfinite(truths), tags_of(new_estimator(own, seed))
    together = (known == known[:, :1]).all() and (not tags or tags.target_tags.multi_output)
    fitted = []
    for columns in [slice(None)] if together and truths.shape[1] > 1 else range(truths.shape[1]):
        rows = known[:, 0 if together else columns]
        fitted.append(new_estimator(own, seed))
        fitted[-1].fit(features if rows.all() else features[rows], truths[rows][:, columns])
    return fitted


def predict_columns(estimators: list[Any], features: np.ndarray) -> np.ndarray:
    return np.hstack([np.reshape(one.predict(features), (len(features), -1)) for one in estimators])
