import itertools

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter1d
from sklearn.linear_model import LogisticRegression, Ridge

from raytrain_neuro.data.spikes import Target
from raytrain_neuro.decoding import linear
from raytrain_neuro.decoding.estimates import scores_of
from raytrain_neuro.decoding.linear import DecodingProblem, Examples
from raytrain_neuro.models.statistics import climb
from raytrain_neuro.tasks.decode.baselines import fit_bayesian, fit_kalman, markov_posteriors

SIGNAL = Target(kind="continuous", per_trial=False, shape=(1,))


def held_out_score(fit, target, counts, truths, bin_size=0.05, causal=False):
    """Fitted on three fifths of the windows, tuned on one and scored on the last."""
    roots, truths = torch.tensor(counts).float().sqrt(), torch.tensor(truths).float()
    edges = [len(roots) * 3 // 5, len(roots) * 4 // 5]
    parts = zip(roots.tensor_split(edges), truths.tensor_split(edges), strict=True)
    train, val, test = (Examples(one, torch.ones(one.shape[:2]), values) for one, values in parts)
    estimates = fit(DecodingProblem(target, train, val, bin_size, causal))(test.activity, test.recorded)
    return scores_of(target, estimates, test.truths)


def tuned_units(smoothness, lead=0, gain=1.0, rate=1.0, units=12):
    """100 windows of 40 bins, in which the spikes come `lead` bins before the signal."""
    random = np.random.default_rng(0)
    signal = gaussian_filter1d(random.normal(size=(4000, 1)), smoothness, axis=0)
    signal /= signal.std()
    counts = random.poisson(rate * np.exp(gain * np.roll(signal, -lead, 0) * np.linspace(-1, 1, units)))
    return counts.reshape(100, 40, units), signal.reshape(100, 40, 1)


@pytest.mark.parametrize("rows", [15, 200])
def test_ridge_equals_scikit_learns(rows):
    features, truths = torch.randn(rows, 32, generator=torch.Generator().manual_seed(0)).split([30, 2], dim=1)
    unit, solve = features.var(0, correction=0).mean().item(), linear.linear_solver(features, truths, classes=False)
    for penalty in linear.PENALTIES:
        weights, bias = solve(penalty)
        oracle = Ridge(penalty * unit * rows).fit(features.double(), truths.double())
        np.testing.assert_allclose(features @ weights + bias, oracle.predict(features.double()), atol=1e-3)


@pytest.mark.parametrize("rows", [25, 200])
@pytest.mark.parametrize("penalty", [100, 1, 0.1])
def test_logistic_regression_equals_scikit_learns(rows, penalty):
    features = torch.randn(rows, 30, generator=torch.Generator().manual_seed(0)) * torch.linspace(0.1, 3, 30) + 5
    labels = torch.bucketize(features[:, -1].contiguous(), torch.tensor([3.0, 4.5]))
    weights, bias = linear.linear_solver(features, torch.eye(4)[labels], classes=True)(penalty)
    strength = linear.LOGISTIC_CURVATURE * penalty * features.var(0, correction=0).mean().item() * rows
    oracle = LogisticRegression(C=1 / strength, class_weight="balanced", tol=1e-8, max_iter=5000)
    expected = oracle.fit(features.double(), labels).predict_proba(features.double())
    # The fourth class has no example.
    np.testing.assert_allclose((features @ weights + bias).softmax(1), np.pad(expected, [(0, 0), (0, 1)]), atol=5e-3)


@pytest.mark.parametrize("peak", [(0, 0), (3, 19), (29, 7)])
def test_a_climb_finds_the_peak_of_coupled_settings_without_trying_them_all(peak):
    def scored(a, b):
        return -((a - peak[0]) ** 2) - (b - peak[1]) ** 2 - 0.9 * (a - peak[0]) * (b - peak[1])

    end, tried = climb(scored, range(30), range(20), least_gain=0)
    assert end == tried[0][1] == peak and len(tried) < 60


@pytest.mark.parametrize("fit", [fit_kalman, fit_bayesian])
@pytest.mark.parametrize("lead", [-4, 4])
def test_spikes_may_lead_or_follow_the_target(fit, lead):
    assert held_out_score(fit, SIGNAL, *tuned_units(2, lead))["r2"] > 0.75


@pytest.mark.parametrize("fit", [linear.fit_linear, fit_kalman, fit_bayesian])
def test_a_causal_decoder_gains_nothing_from_spikes_that_follow_the_target(fit):
    assert held_out_score(fit, SIGNAL, *tuned_units(1, -4), causal=True)["r2"] < 0.05


def test_logistic_regression_finds_the_few_units_and_the_moment_that_show_a_class():
    random = np.random.default_rng(0)
    sides, rates = np.arange(200) % 2, np.ones((200, 32, 300))
    rates[sides == 1, 20:22, :3] = 6
    target = Target(kind="class", per_trial=True, classes=[0, 1])
    assert held_out_score(linear.fit_linear, target, random.poisson(rates), np.eye(2)[sides])["balanced_accuracy"] > 0.9


@pytest.mark.parametrize("causal", [False, True])
def test_continuity_gives_the_exact_posterior_of_a_markov_chain(causal):
    random, bins = np.random.default_rng(0), 4
    likelihoods, prior, moves = random.random((bins, 3)), random.dirichlet([1] * 3), random.dirichlet([1] * 3, 3)
    exact = np.zeros((bins, 3))
    for bin_ in range(bins):
        seen = bin_ + 1 if causal else bins
        for path in map(np.array, itertools.product(range(3), repeat=seen)):
            chance = prior[path[0]] * moves[path[:-1], path[1:]].prod() * likelihoods[range(seen), path].prod()
            exact[bin_, path[bin_]] += chance
    found = markov_posteriors(*map(torch.from_numpy, (likelihoods[None], prior, moves)), causal=causal)
    np.testing.assert_allclose(found[0], exact / exact.sum(1, keepdims=True))


@pytest.mark.parametrize("oddity", ["no spikes", "one value", "no validation labels", "every third label", "3 bins"])
@pytest.mark.parametrize("kind", ["ridge", "Kalman", "Bayesian", "class of a bin", "class of a trial"])
def test_odd_data_gives_finite_estimates(kind, oddity):
    counts, signal = (torch.tensor(one[:12, : 3 if oddity == "3 bins" else 12]).float() for one in tuned_units(2))
    counts, signal = counts * (oddity != "no spikes"), signal * (oddity != "one value")
    if oddity == "no validation labels":
        signal[9:] = torch.nan
    if oddity == "every third label":
        signal[:, 1::3] = signal[:, 2::3] = torch.nan
    target, truths = SIGNAL, signal
    if kind.startswith("class"):
        target = Target(kind="class", per_trial=kind.endswith("trial"), classes=[0, 1])
        truths = torch.cat([signal > 0, signal <= 0], 2) + 0 * signal
        truths = truths[:, 0] if target.per_trial else truths
    recorded = torch.ones(counts.shape[:2])
    train, val = (Examples(counts[rows].sqrt(), recorded[rows], truths[rows]) for rows in (slice(9), slice(9, None)))
    fit = {"Kalman": fit_kalman, "Bayesian": fit_bayesian}.get(kind, linear.fit_linear)
    estimates = fit(DecodingProblem(target, train, val, 0.05))(val.activity, val.recorded)
    assert estimates.shape == val.truths.shape and estimates.isfinite().all()
