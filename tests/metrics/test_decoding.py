import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import balanced_accuracy_score, log_loss, r2_score
from sklearn.utils import compute_sample_weight

from raytrain_neuro.metrics.decoding import BalancedAccuracy, CircularError, Regression


def scores(metric, estimates, truths, cut):
    """In two batches, with a missing row of each kind between them."""
    missing = np.full((1, truths.shape[1]), np.nan)
    for part in ((estimates[:cut], truths[:cut]), (missing, missing), (estimates[cut:], truths[cut:])):
        metric.update(*map(torch.from_numpy, part))
    return metric.scores()


@given(st.integers(0, 99), st.integers(0, 40))
def test_scores_equal_scikit_learns_however_they_are_batched(seed, cut):
    random = np.random.default_rng(seed)
    truths = 1000 + random.normal(size=(40, 3))
    estimates = truths + random.normal(size=(40, 3))
    found = scores(Regression(3), estimates, truths, cut)
    assert found["r2"] == pytest.approx(r2_score(truths, estimates), abs=1e-6)
    assert found["distance"] == pytest.approx(np.linalg.norm(estimates - truths, axis=1).mean())

    labels, probabilities = np.r_[0, 1, 2, random.integers(3, size=37)], random.dirichlet([1] * 3, 40)
    found = scores(BalancedAccuracy(3), probabilities, np.eye(3)[labels], cut)
    assert found["balanced_accuracy"] == pytest.approx(balanced_accuracy_score(labels, probabilities.argmax(1)))
    loss = log_loss(labels, probabilities, sample_weight=compute_sample_weight("balanced", labels))
    assert found["d2"] == pytest.approx(1 - loss / np.log(3))

    one, other = np.exp(1j * random.uniform(-9, 9, (2, 40)))
    found = scores(CircularError(1), *(np.column_stack([z.real, z.imag]) for z in (0.3 * one, other)), cut)
    assert found["circular_error"] == pytest.approx(np.abs(np.angle(one / other, deg=True)).mean())


@pytest.mark.parametrize("metric", [Regression(2), CircularError(1), BalancedAccuracy(2)])
def test_a_nan_estimate_spoils_every_score_and_no_truth_gives_none(metric):
    metric.update(torch.zeros(2, 2), torch.full((2, 2), torch.nan))
    assert metric.scores() == {}
    metric.update(torch.tensor([[1, 0], [torch.nan, torch.nan]]), torch.eye(2))
    assert "d2" in metric.scores() and np.isnan(list(metric.scores().values())).all()
