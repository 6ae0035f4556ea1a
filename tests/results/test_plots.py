import io
import sys
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

import raytrain_neuro
from raytrain_neuro import InputError, plots
from tests.local_run import finish, local_run, open_trial

TOY = Path(__file__).parents[1] / "toy.yaml"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The rate decides the score, and train.tensorboard does nothing to it."""
    folder = tmp_path_factory.mktemp("plots")
    space = folder / "space.yaml"
    space.write_text(f"extends: {TOY}\ntrain: {{tensorboard: {{choices: [true, false]}}}}")
    rates = np.geomspace(1e-4, 0.05, 12).tolist()
    trials = [{"train.base_lr": rate, "train.tensorboard": bool(place % 2)} for place, rate in enumerate(rates)]
    made = local_run(folder / "run", space, trials, baselines=True)
    finish(made, open_trial(made, {"train.base_lr": 1e-4}), prune_after=2)
    return made


def lines(figure):
    return {line.get_label(): line.get_xydata() for line in figure.axes[0].lines}


def test_every_plot_draws_and_leaves_the_callers_state_alone(run):
    with matplotlib.rc_context({"font.size": 31, "text.usetex": True}):
        settings, random = dict(matplotlib.rcParams.items()), torch.get_rng_state()
        for name in set(plots.__all__) - {"compare"}:
            figure = getattr(plots, name)(run)
            assert isinstance(figure, Figure)
            figure.savefig(io.BytesIO(), format="svg")
        assert dict(matplotlib.rcParams.items()) == settings
    assert torch.equal(random, torch.get_rng_state())
    assert not ((pyplot := sys.modules.get("matplotlib.pyplot")) and pyplot.get_fignums())
    assert raytrain_neuro.plots is plots


def test_the_best_score_only_improves_and_ends_at_the_winner(run):
    drawn = lines(plots.best_score(run.folder))
    compute, errors = drawn["best so far"].T
    assert (np.diff(errors) <= 0).all() and (np.diff(compute) > 0).all()
    assert errors[-1] == run.winner().objective
    assert compute[-1] == pytest.approx(run.history.groupby("trial").seconds.max().sum())
    assert drawn["zero"][0, 1] == run.baselines["zero"]["scores"]["error"]


def test_a_pruned_curve_is_marked(run):
    expected = run.history.query("trial == 12")[["epoch", "val/error"]]
    np.testing.assert_array_equal(lines(plots.learning_curves(run))["pruned"][:-1], expected)


def test_importances_find_the_setting_that_matters(run):
    axes = plots.importances(run).axes[0]
    assert axes.get_yticklabels()[0].get_text() == "train.base_lr"
    assert axes.patches[0].get_width() > 0.8


def test_no_trial_is_both_quicker_and_better_than_one_on_the_front(run):
    trials = run.trials
    for seconds, error in lines(plots.score_against_cost(run))["best for its cost"]:
        assert not ((trials.seconds < seconds) & (trials.objective < error)).any()


def test_predictions_are_of_the_validation_split(run):
    observed = plots.predictions(run, session="s0").axes[0].lines[0].get_ydata()
    np.testing.assert_allclose(observed, run.store()[0].read("val")["y"])
    with pytest.raises(InputError, match="No session 's2' has validation data"):
        plots.predictions(run, session="s2")


def test_a_plot_with_nothing_to_show_says_why(tmp_path):
    with pytest.raises(InputError, match="no setting was searched"):
        plots.slices(local_run(tmp_path / "run", TOY, kind="train"))
