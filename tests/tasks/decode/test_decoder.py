import numpy as np
import pytest
import torch

from raytrain_neuro import InputError
from raytrain_neuro.config.load import load_space
from raytrain_neuro.data.batch import Batch
from raytrain_neuro.tasks.decode.baselines import kalman_means
from raytrain_neuro.training.exam import CPU, Exam
from tests.loops import make_loop
from tests.tasks.decode.behaviour import LEARNING, SPACE, choosing, running

BODIES = ["recurrent", "residual", "convolutional", "transformer"]


@pytest.mark.parametrize(
    ("body", "head", "target", "score", "bound"),
    [
        ("recurrent", "regression", "position", "distance", 10),
        ("residual", "classification", "position", "distance", 11),
        ("convolutional", "classification", "position", "distance", 11),
        ("transformer", "regression", "heading", "circular_error", 25),
        ("convolutional", "regression", "state", "balanced_accuracy", 0.85),
    ],
)
def test_each_body_and_head_learns(cache, body, head, target, score, bound):
    settings = LEARNING | {"model.body": body, "model.head": head, "data.targets": target}
    loop = make_loop(cache, SPACE, settings, {"a": running(), "b": running(1, units=9)}).run()
    value = loop.best_row[f"val/{score}"]
    assert value > bound if target == "state" else value < bound


def test_several_targets_and_sessions_with_other_classes_share_a_model(cache):
    data = {"a": choosing(), "b": choosing(1, classes=("up", "left"))}
    row = make_loop(cache, SPACE, LEARNING | {"data.targets": ["side", "reward"]}, data).run().best_row
    assert row["val/balanced_accuracy"] > 0.85 and row["val/r2_reward"] > 0.5
    assert row["val/d2"] == pytest.approx((row["val/d2_side"] + row["val/d2_reward"]) / 2)
    assert row["val/pooled_balanced_accuracy_side"] > 0.85


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize("stride", [0.05, 0.15])
def test_a_causal_decoder_uses_no_later_bin(cache, body, stride, causal):
    settings = {"model.body": body, "model.layers": 2, "model.causal": causal, "model.stride": stride}
    loop = make_loop(cache, SPACE, settings | {"model.smoothing": 0.2, "data.targets": "position"}, {"a": running()})
    model, counts = loop.task.fitted(loop.run().model.eval()), running()["counts"][:300]
    before = model.predict(counts, session="a")["decoded/position"]
    for first in (1, 79, 80, 122, 290):
        changed = np.where(np.arange(300)[:, None] >= first, counts + 9, counts)
        after = model.predict(changed, session="a")["decoded/position"]
        assert np.array_equal(after[:first], before[:first]) == causal
        assert not np.array_equal(after[first:], before[first:])


@pytest.mark.parametrize("head", ["regression", "classification"])
def test_a_missing_value_adds_nothing_to_the_loss(cache, head):
    loop = make_loop(cache, SPACE, {"data.targets": "position", "model.head": head}, {"a": running()})
    data, (phase,) = loop._data[0], loop.task.phases(loop.model.eval())
    piece = Exam(loop.task, [data], "val").samples("a")

    def loss(missing):
        batch = Batch.gather(data, "val", piece, CPU, torch.float32)
        batch["position"][:, missing] = torch.nan
        return phase.loss(batch).sum

    assert loss(slice(None)) == 0
    assert (loss(slice(30)) + loss(slice(30, None))).item() == pytest.approx(loss(slice(0)).item())
    loss(slice(30)).backward()
    assert all(parameter.grad.isfinite().all() for parameter in loop.model.parameters())


@pytest.mark.parametrize(
    ("session", "target", "names"),
    [
        (running, "position", ["ridge", "Kalman filter", "Bayesian decoder"]),
        (running, "heading", ["ridge", "Kalman filter", "Bayesian decoder"]),
        (running, "state", ["logistic regression"]),
        (choosing, ["side", "reward"], ["logistic regression and ridge"]),
    ],
)
def test_every_baseline_is_far_above_chance_on_the_test_split(cache, session, target, names):
    loop = make_loop(cache, SPACE, {"data.targets": target, "data.test_fraction": 0.3}, {"a": session(1)})
    exam = Exam(loop.task, loop._data, "test")
    scores = {name: exam.score(one).overall["d2"] for name, one in loop.task.baselines(loop._data[0]).items()}
    assert list(scores) == [*names, "chance"] and scores.pop("chance") < 0.2 and min(scores.values()) > 0.5


def test_causal_baselines_use_no_later_bin(cache):
    loop = make_loop(cache, SPACE, {"data.targets": "position", "model.causal": True}, {"a": running()})
    counts = torch.from_numpy(running()["counts"][None, :80])
    changed, recorded = counts + 5 * (torch.arange(80) >= 40)[:, None], torch.ones(1, 80)
    baselines = loop.task.baselines(loop._data[0])
    del baselines["chance"]  # It sees no spike at all.
    for baseline in baselines.values():
        before, after = (baseline(one, recorded, None)["position"] for one in (counts, changed))
        assert torch.equal(before[:, :40], after[:, :40])


def test_the_kalman_smoother_gives_the_exact_posterior_mean():
    random, bins = np.random.default_rng(0), 6
    transition, noise, start, information = (
        np.array([[0.9, 0.3], [-0.2, 0.7]]),
        np.diag([0.2, 0.5]),
        np.eye(2),
        np.diag([2.0, 0.4]),
    )
    evidence = random.normal(size=(bins, 2))
    differences = np.eye(2 * bins) - np.kron(np.eye(bins, k=-1), transition)
    precisions = np.diag(1 / np.r_[start.diagonal(), np.tile(noise.diagonal(), bins - 1)])
    exact = np.linalg.solve(
        differences.T @ precisions @ differences + np.kron(np.eye(bins), information), evidence.ravel()
    )
    evidence, information, *dynamics = map(torch.from_numpy, (evidence[None], information, transition, noise, start))
    np.testing.assert_allclose(kalman_means(evidence, information, dynamics, causal=False).ravel(), exact)


def test_what_cannot_be_compared_or_scored_is_refused(cache):
    with pytest.raises(InputError, match=r"model\.causal can't be searched"):
        load_space("decode", {"model.causal": {"choices": [True, False]}})
    assert "class" in make_loop(cache, SPACE).task.cannot_score("balanced_accuracy")


def test_offset_noise_shifts_each_unit_for_a_whole_training_window(cache):
    quiet = {"model.unit_dropout": 0, "model.bin_dropout": 0, "model.offset_noise": 0.5, "data.targets": "position"}
    loop = make_loop(cache, SPACE, quiet, {"a": running()})
    model, seen, counts = loop.model, [], torch.ones(400, 80, 12)
    model.parts(0).linear.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    for training in (True, False):
        model.train(training)(counts, counts[..., 0], loop.task.sessions[0])
    offsets = seen[0] - seen[1]
    assert offsets.std(1).max() < 1e-5 and offsets[:, 0].std(0).numpy() == pytest.approx(0.5, rel=0.2)
