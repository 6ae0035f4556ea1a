"""The sampler and its surrogate, in plain Optuna studies of known functions."""

import math

import numpy as np
import optuna
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from optuna.trial import TrialState
from scipy.spatial.distance import pdist
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern

from raytrain_neuro.search import sampler, surrogate
from raytrain_neuro.search.sampler import CurveSampler
from raytrain_neuro.search.surrogate import Observations, Surrogate, closeness_to_best
from raytrain_neuro.spaces.dimension import Dimension

RANGES = {key: Dimension(low=0, high=1) for key in "abc"}
MIXED = {
    "rate": Dimension(low=1e-5, high=0.3, log=True),
    "share": Dimension(low=-0.3, high=0.7, step=0.1),
    "width": Dimension(low=16, high=256, integer=True, step=16),
    "depth": Dimension(low=1, high=12, integer=True, log=True),
    "style": Dimension(choices=["a", None, 3, True]),
    "only": Dimension(choices=["one"]),
}


def search(space, score, trials, *, seed=0, direction="minimize", rungs=(), chooser=None, prune=False):
    """`score` gives None for a trial that fails."""
    chooser = chooser or CurveSampler(rungs, seed=seed, random_trials=3)
    study = optuna.create_study(direction=direction, sampler=chooser)
    for _ in range(trials):
        trial = study.ask()
        value = score({key: dimension.suggest(trial, key) for key, dimension in space.items()})
        if value is None:
            study.tell(trial, state=TrialState.FAIL)
        elif prune:
            trial.report(value, 100)
            study.tell(trial, state=TrialState.PRUNED)
        else:
            study.tell(trial, value)
    return study.trials


def miss(params, goal=(0.2, 0.7, 0.55)):
    return math.dist(params.values(), goal)


@pytest.mark.parametrize("goal", [(0.2, 0.7, 0.55), (0, 1, 0.5)], ids=["inside", "at the edges"])
def test_a_short_search_ends_nearer_the_best_values_than_tpe(goal):
    def mean_miss(make):
        searches = [search(RANGES, lambda params: miss(params, goal), 20, chooser=make(seed)) for seed in range(4)]
        return np.mean([min(trial.value for trial in trials) for trials in searches])

    ours = mean_miss(lambda seed: CurveSampler([], seed=seed, random_trials=3))
    assert ours < mean_miss(lambda seed: optuna.samplers.TPESampler(seed=seed, n_startup_trials=3)) / 2


def test_pruned_trials_alone_lead_to_the_best_values():
    trials = search(RANGES, miss, 25, rungs=[0.1, 0.3], prune=True)
    assert min(miss(trial.params) for trial in trials) < 0.08


def test_the_direction_and_the_scale_of_the_score_change_nothing():
    down = search(RANGES, miss, 8)
    up = search(RANGES, lambda params: 7 - 1000 * miss(params), 8, direction="maximize")
    assert [trial.params for trial in up] == [pytest.approx(trial.params) for trial in down]


def test_values_that_fail_are_avoided():
    def score(params):
        return None if params["a"] > 0.5 else miss(params, (0.4, 0.5, 0.5))

    later = [trial for seed in range(3) for trial in search(RANGES, score, 25, seed=seed)[10:]]
    assert sum(trial.state == TrialState.FAIL for trial in later) < len(later) / 4


def test_a_small_grid_is_covered_before_any_point_is_repeated():
    grid = {"size": Dimension(low=1, high=4, integer=True), "style": Dimension(choices=["a", "b", "c"])}
    seen = [tuple(trial.params.values()) for trial in search(grid, lambda params: params["size"], 16)]
    left = 12 - len(set(seen[:3]))
    assert len(set(seen[: 3 + left])) == 12


def test_trials_that_run_together_are_spread_out(monkeypatch):
    def least_distance():
        study = optuna.create_study(sampler=CurveSampler([], seed=0, random_trials=3))
        study.add_trials(search(RANGES, miss, 6))
        running = [study.ask() for _ in range(4)]
        return pdist([[one.suggest(trial, key) for key, one in RANGES.items()] for trial in running]).min()

    aware = least_distance()
    monkeypatch.setattr(sampler, "Surrogate", lambda seen, ordered, running: Surrogate(seen, ordered, running[:0]))
    assert aware > 2 * least_distance()


def test_tpe_takes_over_a_long_search(monkeypatch):
    monkeypatch.setattr(sampler, "MOST_MODELLED", 5)
    fitted = []
    monkeypatch.setattr(sampler, "Surrogate", lambda seen, *rest: fitted.append(seen) or Surrogate(seen, *rest))
    assert len(search(RANGES, miss, 9)) == 9
    assert [len(seen.scores) for seen in fitted] == [3, 4, 5]


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.lists(st.none() | st.sampled_from([0.0, 1.0]) | st.floats(-1e30, 1e30), min_size=8, max_size=8))
@pytest.mark.filterwarnings("error")
def test_any_scores_give_values_that_the_space_holds(scores):
    for trial in search(MIXED, lambda params: scores.pop(), 8, rungs=[0.1, 0.3]):
        assert all(MIXED[key].holds(value) for key, value in trial.params.items())
        assert type(trial.params["width"]) is type(trial.params["depth"]) is int


def test_the_surrogate_agrees_with_scikit_learn_on_its_length_scales_and_predictions(monkeypatch):
    monkeypatch.setattr(surrogate, "EDGE_PENALTY", 0.0)
    random = np.random.default_rng(0)
    places, asked, stages = random.random((30, 3)), random.random((5, 3)), np.ones(30)
    scores = np.sin(5 * places[:, 0]) + 0.5 * places[:, 1]
    model = Surrogate(Observations(places, stages, scores), np.ones(3, bool), places[:0])
    assert model._lengths.argsort().tolist() == [0, 1, 2]

    kernel = Matern(model._lengths, nu=2.5) + ConstantKernel(1 + surrogate.STAGE_OFFSET)
    oracle = GaussianProcessRegressor(kernel, alpha=surrogate.NOISE, optimizer=None)
    mean, deviation = oracle.fit(places, closeness_to_best(stages, scores)).predict(asked, return_std=True)
    assert model.predict(asked)[0] == pytest.approx(mean)
    assert model.predict(asked)[1] == pytest.approx(deviation * model._variance**0.5)
