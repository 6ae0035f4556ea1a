import itertools

import pytest
import torch

from raytrain_neuro.training import checkpoint
from raytrain_neuro.training.checkpoint import copy_weights
from raytrain_neuro.training.loop import DivergedError
from tests.loops import TESTS, TOY, make_loop, same_weights

EXACT = {"train.precision": "float64"}


def test_training_lowers_the_error_and_ends_on_the_best_weights(cache):
    loop = make_loop(cache, TOY, {"train.epochs": 30, "train.base_lr": 0.1}).run()
    errors = [row["val/error"] for row in loop.history]
    assert min(errors) < errors[0] / 2 and min(errors) < errors[-1]
    assert loop.best_row["val/error"] == min(errors) == loop.validate().overall["error"]


def test_the_direction_comes_from_the_metric(cache):
    loop = make_loop(cache, TOY, {"search.objective": "fit"}).run()
    assert loop.best_row["val/fit"] == max(row["val/fit"] for row in loop.history)


@pytest.mark.parametrize("per_step", [1, "round"])
def test_micro_batches_give_the_weights_of_whole_batches(cache, per_step):
    settings = EXACT | {"train.batches_per_step": per_step, "train.clip_norm": 0.5}
    whole, parts = (make_loop(cache, TOY, settings | {"train.micro_batch": size}).run() for size in (None, 3))
    torch.testing.assert_close(whole.model.state_dict(), parts.model.state_dict(), atol=1e-12, rtol=0)


def test_a_round_is_one_step_whose_penalty_counts_once(cache):
    settings = EXACT | {
        "train.batches_per_step": "round",
        "train.batch_size": 64,
        "train.epochs": 1,
        "model.penalty": 1,
    }
    loop = make_loop(cache, TOY, settings)
    penalty = float(loop.model.core[0].weight.detach().square().sum())
    assert loop.advance()["train/size"] == pytest.approx(penalty)
    assert loop.step == 1


def test_a_session_that_a_step_did_not_use_keeps_its_weights(cache):
    loop = make_loop(cache, TOY, {"train.session_schedule": "sequential"})
    before = copy_weights(loop.model)
    loop.advance(pause=lambda: True)
    moved = {name for name, value in loop.model.state_dict().items() if not torch.equal(value, before[name])}
    assert moved == {"core.0.weight", "core.0.bias", "heads.0.weight", "heads.0.bias"}


@pytest.mark.parametrize("schedule", ["shuffled", "round_robin", "longest", "shortest", "sequential"])
def test_resuming_mid_epoch_is_exact_with_dropout(cache, tmp_path, schedule):
    settings = {
        "model.dropout": 0.3,
        "model.batch_norm": True,
        "data.train_rows": [22, 14, 4],
        "train.lr_schedule": "onecycle",
        "train.session_schedule": schedule,
        "train.restore_best": False,
    }
    unbroken = make_loop(cache, TOY, settings).run()
    broken = make_loop(cache, TOY, settings)
    while broken.step < 7:
        broken.advance(pause=lambda: True)
    (tmp_path / "state").write_bytes(checkpoint.dumps(broken.state_dict()))
    torch.rand(5)
    resumed = make_loop(cache, TOY, settings)
    resumed.load_state_dict(checkpoint.load(tmp_path / "state"))
    resumed.run()
    assert same_weights(resumed.model.state_dict(), unbroken.model.state_dict())
    assert resumed.history == unbroken.history


def test_a_trial_does_not_depend_on_those_before_it(cache):
    first = make_loop(cache, TOY, {"model.dropout": 0.2}).run()
    other = make_loop(cache, TOY, {"model.dropout": 0.2, "train.seed": 1}).run()
    again = make_loop(cache, TOY, {"model.dropout": 0.2}).run()
    assert first.history == again.history != other.history


def test_divergence_stops_at_the_step_where_it_happens(cache):
    loop = make_loop(cache, TOY, {"model.fault": "nan", "model.fault_epoch": 2})
    with pytest.raises(DivergedError, match="not finite"):
        loop.run()
    assert loop.step == 2 * loop.steps_per_epoch + 1


def test_validation_by_steps_and_of_the_untrained_model(cache):
    loop = make_loop(cache, TOY, {"train.validate_every_steps": 8, "train.validate_untrained": True}).run()
    assert [row["step"] for row in loop.history if "val/error" in row] == [0, 8, 16, 24, 32, 36]


def test_patience_counts_validations(cache):
    loop = make_loop(
        cache, TOY, {"train.epochs": 50, "train.validate_every": 3, "train.patience": 2, "train.tolerance": 99}
    )
    assert loop.run().epoch == 9


def test_a_restore_and_its_rate_cut_come_together(cache):
    settings = {
        "train.epochs": 50,
        "train.patience": 2,
        "train.lr_decay_steps": 3,
        "train.base_lr": 0.9,
        "train.min_lr": 0.1,
    }
    loop = make_loop(cache, TOY, settings | {"train.tolerance": 99})
    for _ in range(3):
        loop.advance()
    assert same_weights(loop.model.state_dict(), loop.best_weights)
    assert [row["train/lr"] for row in loop.run().history] == pytest.approx([0.9] * 3 + [0.27] * 2 + [0.1] * 2)


def test_without_validation_data_the_training_loss_is_watched(cache):
    loop = make_loop(cache, TOY, {"data.val_rows": [0, 0, 0]}).run()
    assert loop.best_row["train/loss"] == min(row["train/loss"] for row in loop.history)


def test_running_statistics_can_be_frozen(cache):
    settings = {"model.batch_norm": True, "data.train_rows": [16, 16, 16]}
    for frozen in (True, False):
        loop = make_loop(cache, TOY, settings | {"train.freeze_running_statistics": frozen}).run()
        assert bool(loop.model.core[1].running_mean.any()) != frozen


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_trains_about_as_well(cache, precision):
    full, half = (make_loop(cache, TOY, {"train.precision": name}).run() for name in ("float32", precision))
    assert half.best_row["val/error"] != full.best_row["val/error"]
    assert half.best_row["val/error"] == pytest.approx(full.best_row["val/error"], rel=0.1)


def test_own_callbacks_and_transforms_run_and_keep_their_state(cache):
    plugins = TESTS / "training/plugins.py"
    settings = {
        "train.callbacks": [{"use": f"{plugins}:StopAfter", "options": {"steps": 8}}],
        "train.transforms": f"{plugins}:Silence",
    }
    loop = make_loop(cache, TOY, settings).run()
    assert (loop.step, loop.history[-1]["seen"]) == (8, 8)
    assert "val/error" in loop.history[-1]
    assert loop.state_dict()["callbacks"] == [{"seen": 8}]
    assert loop.history[0]["train/loss"] < make_loop(cache).advance()["train/loss"] / 4


def test_no_step_is_taken_on_nothing(cache):
    loop = make_loop(cache, TOY, {"train.batch_size": 1, "train.epochs": 1})
    states = [copy_weights(loop.model)]
    while not loop.finished:
        loop.advance(pause=lambda: True)
        states.append(copy_weights(loop.model))
    assert 0 < sum(same_weights(*pair) for pair in itertools.pairwise(states)) < loop.step / 2
