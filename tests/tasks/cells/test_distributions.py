import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from raytrain_neuro.tasks.cells.distributions import NB, ZILN, ZIN, ZINB

LOGITS = st.floats(-12, 12)
SIZES = st.floats(0.05, 500)
COUNTS = st.integers(0, 3) | st.integers(0, 20_000)


def doubles(*values):
    return [torch.tensor(value, dtype=torch.float64) for value in values]


@given(SIZES, LOGITS, COUNTS)
def test_nb_agrees_with_scipy(size, logit, count):
    expected = stats.nbinom.logpmf(count, size, special.expit(-logit))
    assert float(NB(*doubles(size, logit)).log_prob(*doubles(count))) == pytest.approx(expected, rel=1e-8, abs=1e-8)


@given(LOGITS, SIZES, LOGITS, COUNTS)
def test_zinb_agrees_with_scipy(zero, size, logit, count):
    drawn = special.log_expit(-zero) + stats.nbinom.logpmf(count, size, special.expit(-logit))
    expected = np.logaddexp(special.log_expit(zero), drawn) if count == 0 else drawn
    actual = ZINB(*doubles(zero, size, logit)).log_prob(*doubles(count))
    assert float(actual) == pytest.approx(expected, rel=1e-8, abs=1e-8)


@given(LOGITS, st.floats(-3, 3), st.floats(0.1, 4), st.just(0.0) | st.floats(1e-6, 50))
def test_zin_and_ziln_agree_with_scipy(zero, loc, scale, value):
    for family, oracle in ((ZIN, stats.norm(loc, scale)), (ZILN, stats.lognorm(scale, scale=np.exp(loc)))):
        expected = special.log_expit(-zero) + oracle.logpdf(value) if value else special.log_expit(zero)
        assert float(family(*doubles(zero, loc, scale)).log_prob(*doubles(value))) == pytest.approx(expected)


@pytest.mark.parametrize("zero", [-100.0, 0.0, 100.0])
@pytest.mark.parametrize("logit", [-100.0, 100.0])
def test_values_and_gradients_are_finite_at_logits_of_100_in_float32(zero, logit):
    zero, logit, size = (torch.tensor(value, requires_grad=True) for value in (zero, logit, 2.0))
    for family in (NB(size, logit), ZINB(zero, size, logit), ZIN(zero, logit, size), ZILN(zero, logit, size)):
        logs = family.log_prob(torch.tensor([0.0, 1.0, 5000.0]))
        gradients = torch.autograd.grad(logs.sum(), (zero, logit, size), materialize_grads=True)
        assert logs.isfinite().all() and torch.stack(gradients).isfinite().all(), family


def test_zinb_sums_to_one():
    assert float(ZINB(*doubles(0.4, 2.5, 1.0)).log_prob(torch.arange(400.0)).exp().sum()) == pytest.approx(1)


@pytest.mark.parametrize(
    ("family", "arguments", "base_mean", "base_zeros"),
    [(ZINB, (2.0, 0.0), 2.0, 0.25), (ZIN, (3.0, 0.5), 3.0, 0), (ZILN, (0.0, 0.5), np.exp(0.125), 0)],
)
def test_mean_variance_and_samples_include_the_inflation(family, arguments, base_mean, base_zeros):
    torch.manual_seed(0)
    distribution = family(*doubles(np.log(3), *arguments))
    draws = distribution.sample((100_000,))
    assert float(distribution.mean) == pytest.approx(base_mean / 4)
    assert float(draws.mean()) == pytest.approx(base_mean / 4, rel=0.03)
    assert float(draws.var()) == pytest.approx(float(distribution.variance), rel=0.05)
    assert float((draws == 0).double().mean()) == pytest.approx(0.75 + base_zeros / 4, abs=0.005)


@pytest.mark.parametrize("family", [ZINB, ZIN, ZILN, lambda zero, size, logits: NB(size + zero, logits)])
def test_they_broadcast_and_expand_as_torch_distributions_do(family):
    distribution = family(torch.zeros(3, 1), torch.ones(2), torch.ones(()))
    expanded = distribution.expand((4, 3, 2))
    assert type(expanded) is type(distribution) and expanded.sample((5,)).shape == (5, 4, 3, 2)
    joint = torch.distributions.Independent(expanded, 1).log_prob(torch.ones(2))
    torch.testing.assert_close(joint[0], distribution.log_prob(torch.ones(2)).sum(-1))


@pytest.mark.parametrize(("family", "value"), [(ZINB, 0.5), (ZINB, -1.0), (ZILN, -1.0)])
def test_values_outside_the_support_are_refused(family, value):
    with pytest.raises(ValueError, match="support"):
        family(*doubles(0.0, 1.0, 1.0), validate_args=True).log_prob(*doubles(value))
