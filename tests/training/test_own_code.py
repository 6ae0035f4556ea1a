"""A lab's callbacks, masker and spiking network, and what a run keeps when it burns in or diverges."""

import numpy as np
import pytest

from raytrain_neuro import InputError, RunError, report
from raytrain_neuro.training.loop import DivergedError
from tests.local_run import local_run
from tests.loops import TESTS, TOY, make_loop, tiny

PLUGINS = TESTS / "training/plugins.py"
LATE_NAN = {"model.fault": "nan", "model.fault_epoch": 3}


def test_callbacks_hear_of_the_start_and_then_of_the_end_or_an_exception(cache):
    whole, pruned, broken = (
        make_loop(cache, TOY, {"train.callbacks": f"{PLUGINS}:Diary"} | more) for more in ({}, {}, LATE_NAN)
    )
    whole.run()
    pruned.advance()
    with pytest.raises(DivergedError):
        broken.run()
    for loop, last in ((whole, "end"), (pruned, "end"), (broken, "DivergedError")):
        loop.end()
        assert loop._callbacks[0].events == [("start", 0), (last, loop.step)]


def test_logged_steps_have_the_mean_of_their_own_steps_and_change_nothing(cache):
    plain, each, fourth = (make_loop(cache, TOY, {"train.log_every_steps": every}).run() for every in (None, 1, 4))
    norms = [[row["step/grad_norm"] for row in loop.history if "step/grad_norm" in row] for loop in (each, fourth)]
    assert len(norms[0]) == plain.step and plain.steps_per_epoch % 4
    assert norms[1] == pytest.approx(np.reshape(norms[0], (-1, 4)).mean(1))
    epochs = [{key: row[key] for key in plain.history[0]} for row in fourth.history if "train/loss" in row]
    assert epochs == plain.history and fourth.history[0]["step/lr"] > 0


def test_a_checkpoint_from_the_burn_in_is_not_the_best(tmp_path):
    settings = {"train.epochs": 30, "train.base_lr": 0.1}
    best = (
        local_run(tmp_path / "plain", TOY, kind="train", overrides=settings)
        .history.set_index("epoch")["val/error"]
        .idxmin()
    )
    run = local_run(tmp_path / "burn-in", TOY, kind="train", overrides=settings | {"train.burn_in": int(best)})
    later = run.history.query(f"epoch > {best}").set_index("step")["val/error"]
    assert run.winner().objective == later.min() and run.winner().checkpoints[0].step == later.idxmin()


def test_a_train_run_that_diverges_late_keeps_its_best_weights_and_a_search_does_not(tmp_path):
    run = local_run(tmp_path / "train", TOY, kind="train", overrides=LATE_NAN, keep_all=False)
    assert run.winner().status == "diverged" and all(one.isfinite().all() for one in run.best_model().parameters())
    assert "Training diverged" in report(run).read_text(encoding="utf-8")
    with pytest.raises(RunError, match="diverged"):
        local_run(tmp_path / "tune", TOY, overrides=LATE_NAN).best_model()


def test_a_labs_masker_trains_mtm(cache):
    def trained(mode):
        masker = {"use": f"{PLUGINS}:RandomEntries", "options": {"mode": mode}}
        return make_loop(cache, tiny("mtm"), {"masking.masker": masker, "train.batch_size": 16}).run().history

    first, last = trained("causal")
    assert last["train/loss_causal"] < first["train/loss_causal"] and "train/loss_neuron" not in last
    with pytest.raises(InputError, match=r"masking\.masker must return"):
        trained("spatial")


def test_a_labs_network_learns_from_our_stimulus_and_loss(cache):
    settings = {
        "model.network": f"{PLUGINS}:RateNeurons",
        "train.epochs": 6,
        "train.base_lr": 0.03,
        "train.batch_size": 32,
    }
    assert make_loop(cache, tiny("snn"), settings).run().best_row["val/accuracy"] > 0.3
