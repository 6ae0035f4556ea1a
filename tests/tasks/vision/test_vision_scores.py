from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.linear_model import Ridge

from raytrain_neuro.data.session import Session
from raytrain_neuro.metrics.per_unit import Correlation
from raytrain_neuro.tasks.vision import baselines
from raytrain_neuro.tasks.vision.model import Responses, Scales
from raytrain_neuro.tasks.vision.task import VisionTask
from raytrain_neuro.training.exam import Exam
from tests.tasks.vision import recordings as make

INFO = {"video": False, "image_shape": [1, 16, 16], "behaviour_shape": []}
TASK = VisionTask(make.config(), [Session(id="a", info=INFO)])


def example(units=3):
    random = np.random.default_rng(units)
    rates, std, shape = random.uniform(0.5, 3, (40, units)), *random.uniform(0.5, 3, (2, units))
    return rates, std, shape, random.poisson(rates * std) + 1.0


def examined(rates, std, shape, responses):
    metrics = TASK.metrics(Session(id="a", info={"unit_ids": list(std), "counts": True}))
    for part in (slice(7), slice(7, None)):
        predicted = Responses(*map(torch.tensor, (rates[part], std, shape)))
        model = SimpleNamespace(respond=lambda batch, predicted=predicted: predicted)
        TASK.examine(model, {"responses": torch.tensor(responses[part])}, metrics)
    return metrics


def test_every_measure_agrees_with_scipy_over_the_observed_entries():
    rates, std, shape, responses = example()
    responses[::3, 1] = np.nan
    metrics, scaled = examined(rates, std, shape, responses), responses / std
    expected = {
        "poisson_loss": rates - scaled * np.log(rates),
        "gamma_loss": -stats.gamma.logpdf(scaled, shape, scale=rates / shape),
        "exponential_loss": -stats.expon.logpdf(scaled, scale=rates),
    }
    for name, values in expected.items():
        np.testing.assert_allclose(metrics[name].per_unit(), np.nanmean(values, 0), rtol=1e-6)
    seen = ~np.isnan(responses)
    correlations = [stats.pearsonr(rates[seen[:, u], u], responses[seen[:, u], u])[0] for u in range(3)]
    np.testing.assert_allclose(metrics["correlation"].per_unit(), correlations)
    gain = stats.poisson.logpmf(responses, rates * std) - stats.poisson.logpmf(responses, np.nanmean(responses, 0))
    assert TASK.summarise({"a": metrics})["bps"] == pytest.approx(np.nansum(gain) / np.nansum(responses) / np.log(2))


def test_the_mean_pools_the_units_of_all_sessions():
    sessions = [examined(*example(units)) for units in (1, 5)]
    values = torch.cat([metrics["correlation"].per_unit() for metrics in sessions])
    assert TASK.summarise(dict(enumerate(sessions)))["correlation"] == pytest.approx(float(values.mean()))


@pytest.mark.parametrize("name", ["poisson", "gamma", "exponential"])
def test_losses_and_gradients_are_finite_at_zero_and_nan(name):
    rates = torch.tensor([[0.0, 0.0, 1.0, 1.0]], requires_grad=True)
    losses = Responses(rates, torch.ones(4), torch.ones(4)).losses(name, torch.tensor([[0, 2, 0, np.nan]]))
    losses.sum().backward()
    assert losses.isfinite().all()
    assert rates.grad.isfinite().all()
    assert losses[0, 3] == rates.grad[0, 3] == 0


def test_a_diverged_prediction_is_not_mistaken_for_a_constant():
    metric = Correlation(3)
    metric.update(torch.tensor([[0.1, np.nan, np.inf]] * 3), torch.tensor([[1.0] * 3, [2.0] * 3, [4.0] * 3]))
    np.testing.assert_array_equal(metric.per_unit(), [0, np.nan, np.nan])


def test_a_constant_unit_scores_zero_with_a_warning_and_training_goes_on(tmp_path):
    arrays = make.stills()
    arrays["responses"][:, :2] = [0, 0.3]
    loop = make.loop(tmp_path, {"a": arrays}).run()
    table = loop.task.fitted(loop.model).unit_scores(make.store(tmp_path, {"a": arrays}))
    assert table.correlation.tolist()[:2] == [0, 0]
    assert np.isfinite(list(loop.history[-1].values())).all()
    assert "Warning: 2 of 3 units never vary in the val split, and score 0." in loop.task.sessions[0].notes


@pytest.mark.parametrize("samples", [10, 60])
def test_the_ridge_agrees_with_scikit_learn(samples):
    random = np.random.default_rng(0)
    x, y = random.normal(2, 3, (samples, 20)), random.normal(9, 1, (samples, 2))
    scales = Scales(Session(id="a", info={"unit_ids": "ab", "behaviour_shape": []})).double()
    scales.responses_mean.copy_(torch.tensor(y.mean(0)))
    ridges = list(baselines._ridges(torch.tensor(x), torch.tensor(y), scales, None))
    standard = (x - x.mean(0)) / x.std(0)
    expected = Ridge(baselines.PENALTIES[7] * 20).fit(standard, y).predict(standard)
    np.testing.assert_allclose(ridges[7].from_features(torch.tensor(x)), expected)


@pytest.mark.parametrize("arrays", [make.stills(400), make.clips(40)], ids=["stills", "video"])
def test_baselines_take_the_exam_and_the_ridge_finds_a_linear_unit(tmp_path, arrays):
    task = make.loop(tmp_path, {"a": arrays}, data={"skip_frames": 1}).task
    store = make.store(tmp_path, {"a": arrays}, skip_frames=1)
    exam = Exam(task, store, "test")
    found = {name: exam.score(model).overall["correlation"] for name, model in task.baselines(store[0]).items()}
    assert list(found) == ["mean response", "ridge on pixels", "ridge on edges", "ridge on Gabor energy"]
    assert found["mean response"] == 0
    assert found["ridge on pixels"] > 0.6


def test_the_ridge_on_gabor_energy_finds_a_unit_that_ignores_a_gratings_phase(tmp_path):
    random = np.random.default_rng(0)
    angles, phases = random.uniform(0, 2 * np.pi, (2, 300, 1, 1, 1))
    rows, columns = np.mgrid[:16, :16]
    images = np.cos(1.4 * (rows * np.sin(angles) + columns * np.cos(angles)) + phases)
    data = {"a": {"images": images, "responses": np.exp(2 * np.cos(2 * angles[:, 0, 0] - [0.5, 2]))}}
    task, store = make.loop(tmp_path, data).task, make.store(tmp_path, data)
    exam = Exam(task, store, "test")
    found = {name: exam.score(model).overall["correlation"] for name, model in task.baselines(store[0]).items()}
    assert found["ridge on Gabor energy"] > 0.95 and found["ridge on pixels"] < 0.5
