"""The intervals' coverage, on gains that are simulated block by block."""

import numpy as np
import pytest

from raytrain_neuro.metrics import confidence


def coverage(subjects, between_sessions, between_subjects=0.0, *, within=False, runs=1000):
    """A session's mean has an error of 1. The truth is 0, or for `within` the mean of these sessions' true gains."""
    random, hits = np.random.default_rng(0), 0
    subjects = {str(number): subject for number, subject in enumerate(subjects)}
    for _ in range(runs):
        own = {subject: between_subjects * random.normal() for subject in set(subjects.values())}
        gains = {name: own[subject] + between_sessions * random.normal() for name, subject in subjects.items()}
        found = confidence.estimate(
            {name: gain + 20**0.5 * random.normal(size=20) for name, gain in gains.items()}, subjects
        )
        low, high = found.within if within else found.interval
        hits += low < (np.mean(list(gains.values())) if within or len(gains) == 1 else 0) < high
    return hits / runs


@pytest.mark.parametrize("sessions", [1, 2, 3, 5, 10])
def test_it_covers_the_mean_gain_of_sessions_like_these(sessions):
    assert 0.935 < coverage([""] * sessions, 2) < 0.985


def test_the_second_interval_covers_these_sessions_own_mean_gain():
    assert 0.935 < coverage([""] * 3, 3, within=True) < 0.97


def test_sessions_of_one_subject_are_not_independent():
    assert 0.935 < coverage("aaaaabbbc", 0.5, 3) < 0.985


@pytest.mark.parametrize(
    ("subjects", "over", "groups"),
    [
        ("aab", "subjects", 2),
        (["a", "a", ""], "subjects", 2),
        ("aaa", "sessions", 3),
        ([""] * 2, "sessions", 2),
        ("a", "blocks", 1),
    ],
)
def test_it_says_what_it_is_over(subjects, over, groups):
    found = confidence.independent_groups({str(number): subject for number, subject in enumerate(subjects)})
    assert (found[0], len(found[1])) == (over, groups)


def test_pseudo_values_of_a_mean_are_the_values_and_equal_values_have_no_interval():
    values = np.array([1.0, 4.0, 10.0])
    np.testing.assert_allclose(confidence.pseudo_values(5.0, (values.sum() - values) / 2), values)
    assert confidence.interval([1.0]) is None and confidence.interval([0.5] * 9) is None


def test_a_score_near_its_ceiling_is_not_taken_for_a_precise_one():
    random = np.random.default_rng(0)
    found = [confidence.estimate({"a": random.binomial(2, 0.88, 20) / 2}, {"a": ""}).interval for _ in range(600)]
    assert np.mean([low <= 0.88 <= high for low, high in filter(None, found)]) > 0.94
