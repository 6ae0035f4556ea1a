"""The interval's coverage, on gains that are simulated block by block."""

import numpy as np
import pytest

from raytrain_neuro.runner import bootstrap


@pytest.fixture(autouse=True)
def fewer_resamples(monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLES", 500)


def coverage(sessions, between, *, of_these_sessions, runs=300):
    """A session's mean has an error of 1, and the sessions' true gains a deviation of `between`."""
    random, hits = np.random.default_rng(0), 0
    blocks = bootstrap.BLOCKS if sessions < bootstrap.FEW_SESSIONS else 1
    for _ in range(runs):
        gains = between * random.normal(size=(sessions, 1))
        low, high = bootstrap.interval(list(gains + blocks**0.5 * random.normal(size=(sessions, blocks))))
        hits += low < (gains.mean() if of_these_sessions else 0) < high
    return hits / runs


@pytest.mark.parametrize(("sessions", "between"), [(1, 0), (2, 0), (2, 3), (4, 1)])
def test_with_few_sessions_it_covers_their_own_mean_gain(sessions, between):
    assert coverage(sessions, between, of_these_sessions=True) > 0.925


@pytest.mark.parametrize(("sessions", "between", "least"), [(10, 3, 0.925), (2, 1, 0.85), (5, 1, 0.9)])
def test_it_covers_the_populations_mean_gain_nearly_as_often_with_few_sessions(sessions, between, least):
    assert least < coverage(sessions, between, of_these_sessions=False) < 0.99


def test_pseudo_values_of_a_mean_are_the_values_and_one_value_has_no_interval():
    values = np.array([1.0, 4.0, 10.0])
    np.testing.assert_allclose(bootstrap.pseudo_values(5.0, (values.sum() - values) / 2), values)
    assert bootstrap.interval([np.array([1.0])]) is None
