import io
import sys
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from sklearn.metrics import confusion_matrix

import raytrain_neuro
from raytrain_neuro import InputError, plots
from tests.local_run import finish, local_run, open_trial
from tests.training.labs_tasks import DATA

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


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    """A lab's decoder of a signal that is often unmeasured."""
    random = np.random.default_rng(0)
    velocity = np.sin(np.arange(40 * 20).reshape(40, 20, 1) / [3, 5])
    counts = random.poisson(np.exp(velocity @ random.normal(size=(2, 12))))
    velocity[:, 5:8] = np.nan
    data = {"a": {"counts": counts, "bin_size": 0.05, "velocity": velocity}}
    space, settings = TOY.parents[1] / "examples/own_task.yaml", {"train.epochs": 1, "data.bin_size": 0.05}
    return local_run(tmp_path_factory.mktemp("decoder"), space, data=data, overrides=settings)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    space = TOY.parent / "training/labs_tasks.yaml"
    return local_run(tmp_path_factory.mktemp("classifier"), space, data=DATA, overrides={"train.epochs": 1})


def drawn(run, monkeypatch, outputs):
    """The panels of a lab's task whose `predict` gives these outputs for a batch."""
    monkeypatch.setattr(run.space.task_class, "predict", lambda task, model, batch: outputs(batch))
    figure = plots.predictions(run, session="a")
    figure.savefig(io.BytesIO(), format="svg")
    return figure.axes


def test_a_labs_decoded_signal_is_drawn_over_time_and_against_the_measured_one(decoder):
    columns = decoder.store()[0].read("val")
    observed = columns["velocity"][..., 1]
    predicted = decoder.predictor().apply(counts=columns["counts"])["velocity"][..., 1]
    *_, trace, scatter = plots.predictions(decoder).axes
    for name, values in (("observed", observed), ("predicted", predicted)):
        first = next(line for line in trace.lines if line.get_label() == name)
        np.testing.assert_allclose(first.get_ydata(), values[0], atol=1e-5)
        np.testing.assert_allclose(first.get_xdata(), 0.05 * (np.arange(20) + 0.5))
    np.testing.assert_allclose(scatter.lines[0].get_xydata().T, [predicted.ravel(), observed.ravel()], atol=1e-5)
    known = ~np.isnan(observed)
    assert not known.all()
    assert scatter.get_title("left") == f"r = {np.corrcoef(observed[known], predicted[known])[0, 1]:.2f}"


@pytest.mark.parametrize(
    "outputs",
    [
        lambda batch: {"label": batch["x"][:, 0].sigmoid()},
        lambda batch: {"label": batch["x"][:, :1]},
        lambda batch: {"logits": batch["x"][:, :1] * torch.tensor([-1, 1])},
    ],
)
def test_a_labs_class_scores_give_a_confusion_matrix(classifier, monkeypatch, outputs):
    columns = classifier.store()[0].read("val")
    expected = confusion_matrix(columns["label"], columns["x"][:, 0] > 0)
    (axes,) = drawn(classifier, monkeypatch, outputs)
    assert [int(text.get_text()) for text in axes.texts] == expected[expected > 0].tolist()


def test_a_labs_outputs_that_match_no_column_are_drawn_alone(classifier, decoder, monkeypatch):
    x = classifier.store()[0].read("val")["x"]
    few, many, _ = drawn(classifier, monkeypatch, lambda batch: {"first": batch["x"][:, 0], "all": batch["x"]})
    np.testing.assert_array_equal(few.lines[0].get_ydata(), x[:, 0])
    np.testing.assert_array_equal(many.images[0].get_array(), x.T)
    (timed,) = drawn(decoder, monkeypatch, lambda batch: {"latents": batch["counts"][..., :2]})
    assert len(timed.lines[0].get_ydata()) == 4 * 20 and "over 4 separate windows" in timed.get_xlabel()
