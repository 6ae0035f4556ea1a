"""MtM's classical baselines."""

import numpy as np
import pytest
import torch

from raytrain_neuro.config.load import load_space
from raytrain_neuro.models.statistics import ObservedCounts
from raytrain_neuro.tasks.mtm.baselines import (
    AVERAGE_START,
    OWN_PENALTY,
    START,
    best_settings,
    fit_poisson,
    time_courses,
)
from raytrain_neuro.training.exam import Exam
from raytrain_neuro.training.preparation import local_store
from tests.loops import tiny

GLM = "smoothing + GLM"


def baselines_of(cache, counts, settings=None, **more):
    """The baselines, and their test scores."""
    space = load_space(tiny("mtm"), {"data.window": 0.4, "data.val_fraction": 0.2} | (settings or {}))
    store = local_store(space.task_class, space.config(), {"s": {"counts": counts, "bin_size": 0.02, **more}}, cache)
    task = space.task_class(space.config(), store.sessions)
    models = task.baselines(store[0])
    assert set(models) <= set(task.methods().baselines)
    return models, {name: Exam(task, store, "test").score(model).overall for name, model in models.items()}


def test_the_solver_agrees_with_scikit_learn():
    linear_model = pytest.importorskip("sklearn.linear_model")
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(500, 3, generator=generator)
    counts = torch.poisson((features @ torch.tensor([[0.5], [-0.3], [0.2]]) - 1).exp(), generator)
    observed = (torch.arange(500) < 400).float()[:, None]
    shared, targets = (
        torch.nn.functional.pad(features[:, :2], (1, 0), value=1.0),
        ObservedCounts(counts * observed, observed),
    )
    # With one unit, its own weight is two halves, which each pay the penalty.
    weights = fit_poisson(shared, [features[:, 2:]], targets, OWN_PENALTY / 2, torch.zeros(4, 1))
    reference = linear_model.PoissonRegressor(alpha=OWN_PENALTY / 2 / 400, tol=1e-8)
    reference.fit(features[:400].numpy(), counts[:400, 0].numpy())
    assert weights[:, 0].tolist() == pytest.approx([reference.intercept_, *reference.coef_], abs=3e-3)


@pytest.mark.parametrize("best", [(1 / 64, 4096.0), (128.0, 1 / 16), (1.0, 1.0)])
def test_settings_go_as_far_as_they_gain(best):
    assert best_settings(lambda *one: -np.square(np.log(np.divide(one, best))).sum(), (1.0, 1.0), (2, 4)) == best


@pytest.mark.parametrize(("bins_alike", "narrower"), [(1, True), (20, False)])
def test_the_smoothing_follows_the_data(cache, bins_alike, narrower):
    random = np.random.default_rng(0)
    gains = random.gamma(2, 0.5, (150, 20 // bins_alike, 1)).repeat(bins_alike, 1)
    models, _ = baselines_of(cache, random.poisson(0.3 * gains, (150, 20, 12)))
    smoothing = models[GLM].settings["neuron"][0]
    assert smoothing <= START[0] / 4 if narrower else smoothing >= 2 * START[0]


def test_the_glm_forecasts_from_a_units_own_past(cache):
    random = np.random.default_rng(0)
    rates = random.gamma(1, 0.5, (40, 1, 200))
    counts = random.poisson(rates, (40, 20, 200))
    _, scores = baselines_of(cache, counts)
    assert scores[GLM]["bps_causal"] > 0.3 > 0 > scores[GLM]["bps_neuron"]


def test_the_glm_knows_the_trial_average(cache):
    random = np.random.default_rng(0)
    _, scores = baselines_of(cache, random.poisson(random.gamma(1, 0.5, (20, 4)), (150, 20, 4)))
    # A smoothing of two bins would blur this average away.
    assert scores["trial average"]["bps"] > 0.3
    for mode in ("bps_neuron", "bps_causal"):
        assert scores[GLM][mode] > 0.85 * scores["trial average"][mode]


def test_a_trial_has_no_part_in_its_own_average():
    counts = torch.poisson(torch.ones(8, 20, 3), torch.Generator().manual_seed(0))
    other = counts.clone()
    other[2, 5:9] += 4
    before, after = (time_courses(ObservedCounts(one), torch.ones(3), AVERAGE_START) for one in (counts, other))
    assert ((before - after).abs().amax((1, 2)) > 1e-5).tolist() == [trial != 2 for trial in range(9)]


@pytest.mark.parametrize(("units", "window"), [(40, 0.4), (1, 0.4), (3, 0.02), (3, 0.04)])
def test_on_noise_the_baselines_score_as_the_mean_rate_does(cache, units, window):
    counts = np.random.default_rng(0).poisson(0.5, (200, round(window / 0.02), units))
    _, scores = baselines_of(cache, counts, {"data.window": window}, regions=np.resize(["a", "b"], units))
    for name in (GLM, "trial average"):
        assert scores[name]["bps"] == pytest.approx(scores["mean rate"]["bps"], abs=0.03)
