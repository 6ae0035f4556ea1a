"""Classical decoders of one session, which are scored on the same data as the network."""

from collections.abc import Callable, Mapping
from functools import partial

import torch

from raytrain_neuro.data.session import Session
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.decoding.linear import Examples, Fit, Problem, fit_linear
from raytrain_neuro.decoding.results import CHANCE
from raytrain_neuro.decoding.targets import Estimates, targets_of
from raytrain_neuro.tasks.decode.chance import Chance
from raytrain_neuro.tasks.decode.classical import fit_bayesian, fit_kalman
from raytrain_neuro.tasks.decode.statistics import sample_of

MOST_KALMAN_COLUMNS, MOST_BAYESIAN_COLUMNS = 24, 3
FEWEST_EXAMPLES = 3


def _estimates(fits: Mapping[str, Fit], counts: torch.Tensor, recorded: torch.Tensor, _: Session) -> Estimates:
    return {name: fit(counts.float().sqrt(), recorded.float()) for name, fit in fits.items()}


def session_baselines(data: SessionData, *, causal: bool) -> dict[str, Callable[..., Estimates]]:
    """Each is one that suits every target. Without validation data, the settings are chosen on the training data."""
    targets, train = targets_of(data.session), sample_of(data)
    if any(train[name].isfinite().all(-1).sum() < FEWEST_EXAMPLES for name in targets):
        return {CHANCE: Chance(data)}
    splits = [(one["counts"].sqrt(), one) for one in (train, sample_of(data, "val") or train)]
    problems = {}
    for name, target in targets.items():
        examples, chosen_on = (Examples(roots, one["recorded"], one[name]) for roots, one in splits)
        problems[name] = Problem(target, examples, chosen_on, data.session.bin_size, causal)
    linear = sorted({"logistic regression" if target.classes else "ridge" for target in targets.values()})
    methods: dict[str, Callable[[Problem], Fit]] = {" and ".join(linear): fit_linear}
    if not any(target.per_trial or target.classes for target in targets.values()):
        widest = max(target.width for target in targets.values())
        if widest <= MOST_KALMAN_COLUMNS and (data.session.window or 1) > 2:
            methods["Kalman filter"] = fit_kalman
        if widest <= MOST_BAYESIAN_COLUMNS:
            methods["Bayesian decoder"] = fit_bayesian
    fitted: dict[str, Callable[..., Estimates]] = {
        method: partial(_estimates, {name: fit(problem) for name, problem in problems.items()})
        for method, fit in methods.items()
    }
    return fitted | {CHANCE: Chance(data)}
