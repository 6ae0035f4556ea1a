import math
from pathlib import Path

import numpy as np
import pytest
import torch

from raytrain_neuro import InputError, load_run, predict
from raytrain_neuro.config.load import load_space
from raytrain_neuro.data.batch import Batch
from raytrain_neuro.tasks.vision.task import VisionTask
from raytrain_neuro.training.exam import Exam
from raytrain_neuro.training.loop import local_loop
from raytrain_neuro.training.preparation import local_store
from tests.local_run import local_run
from tests.loops import tiny
from tests.tasks.vision import recordings as make

TWO = {"a": make.stills(), "b": make.stills(20, units=2, seed=1)}
MAPPED = make.clips() | {"behaviour": np.random.default_rng(0).normal(size=(12, 10, 12, 16))}


def weights(loop):
    return torch.cat([parameter.detach().flatten() for parameter in loop.model.parameters()])


@pytest.mark.parametrize(
    ("sessions", "model", "loss"),
    [
        (TWO, {}, {"scaling": "session"}),
        (TWO, make.GABOR, {"scaling": "mean", "likelihood": "gamma"}),
        ({"a": make.clips()}, {}, {"scaling": "mean"}),
        ({"a": MAPPED}, make.GABOR, {"scaling": "session"}),
    ],
)
def test_dividing_a_batch_changes_nothing(tmp_path, sessions, model, loss):
    settings = {"model": model | {"batch_norm": False}, "loss": loss, "data": {"window_frames": 6}}
    train = {"precision": "float64", "batches_per_step": "round", "shift": 0.2}
    whole, divided = (make.loop(tmp_path, sessions, train=train | {"micro_batch": n}, **settings) for n in (None, 1))
    start = weights(whole)
    assert (weights(whole.run()) - start).abs().max() > 1e-3
    torch.testing.assert_close(weights(divided.run()), weights(whole), rtol=0, atol=1e-9)
    assert divided.history[-1] == pytest.approx(whole.history[-1])


@pytest.mark.parametrize("scaling", ["session", "mean"])
def test_the_loss_is_scaled_as_asked(tmp_path, scaling):
    loop = make.loop(tmp_path, TWO, loss={"scaling": scaling})
    store = make.store(tmp_path, TWO)
    batch = Batch.gather(store[0], "val", Exam(loop.task, store, "val").samples("a"), loop.device, torch.float32)
    train = store[0].read("train")["responses"]
    rates, responses = train.mean(0) / train.std(0), batch["responses"].numpy() / train.std(0)
    terms = rates - responses * np.log(rates)
    loss = loop.task.phases(loop.model)[0].loss(batch)
    expected = terms.mean() if scaling == "mean" else terms.sum() * math.sqrt(len(train) / len(batch))
    assert loss.sum.item() / loss.count == pytest.approx(expected, rel=1e-4)


def test_the_core_penalty_counts_once_however_many_sessions_a_step_has(tmp_path):
    loop = make.loop(tmp_path, TWO, train={"batches_per_step": "round", "batch_size": 64, "epochs": 1})
    with torch.no_grad():
        loop.model.heads[0].readout.weight.fill_(1)
        loop.model.heads[1].readout.weight.fill_(-2)
    roughness = loop.model.core.roughness().item()
    row = loop.advance()
    assert row["train/smoothness"] == pytest.approx(6.3831 * roughness)
    assert row["train/readout_l1"] == pytest.approx(0.0076 * (3 * 4 * 1 + 2 * 4 * 2))


def test_no_step_falls_between_a_forward_pass_and_its_backward(tmp_path):
    loop = make.loop(tmp_path, TWO, train={"batches_per_step": "round", "batch_size": 64}, data={"val_fraction": 0})
    events = []

    def forward(module, inputs, features):
        events.append("forward")
        features.register_hook(lambda gradient: events.append("backward"))

    loop.model.core.register_forward_hook(forward)
    loop._optimisers[0].register_step_pre_hook(lambda *_: events.append("step"))
    loop.run()
    assert events == ["forward", "backward", "forward", "backward", "step"] * 2


def test_one_validation_pass_gives_every_measure(tmp_path):
    loop = make.loop(tmp_path, TWO)
    seen = []
    loop.model.register_forward_hook(lambda module, inputs, output: seen.append(len(output.rates)))
    assert set(loop.validate().overall) == {*VisionTask.objectives, "bps"}
    assert sum(seen) == sum(session.rows["val"] for session in loop.task.sessions)


def test_test_data_reaches_neither_the_training_nor_the_search(tmp_path):
    arrays = make.stills() | {"tiers": np.array(["train", "val", "test"] * 10)}
    changed = {name: values.copy() for name, values in arrays.items()}
    for name in ("images", "responses", "behaviour"):
        changed[name][2::3] = changed[name][2::3] // 2 + 9
    first, second = (make.loop(tmp_path, {"a": one}).run() for one in (arrays, changed))
    assert first.history == second.history
    assert first.objective.name == "val/correlation"
    ridges = [first.task.baselines(make.store(tmp_path, {"a": one})[0])["ridge on pixels"] for one in (arrays, changed)]
    assert torch.equal(ridges[0].weights, ridges[1].weights)


@pytest.mark.parametrize("key", ["model.width", "model.activation", "loss.likelihood", "search.objective"])
def test_settings_are_never_evaluated(tmp_path, key):
    with pytest.raises(InputError, match=key):
        load_space("vision", overrides={key: f"open({str(tmp_path / 'ran')!r}, 'w') and 4"})
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", VisionTask.objectives)
def test_each_stop_measure_brings_its_own_direction(tmp_path, name):
    loop = make.loop(tmp_path, TWO, objective=name, train={"epochs": 4, "validate_untrained": True}).run()
    values = [row[f"val/{name}"] for row in loop.history]
    assert len(set(values)) == 5
    assert loop.validate().overall[name] == (max if name == "correlation" else min)(values)


def test_the_restore_and_the_rate_cut_come_on_the_same_epoch(tmp_path):
    rules = {"validate_untrained": True, "patience": 2, "tolerance": 10, "lr_decay_steps": 3, "min_lr": 1e-3}
    loop = make.loop(tmp_path, TWO, train={"epochs": 20} | rules)
    assert loop.advance()["step"] == 0
    rates = []
    while not loop.finished:
        rates.append(loop.advance()["train/lr"])
        if len(rates) % 2 == 0:
            torch.testing.assert_close(dict(loop.model.state_dict()), loop.best_weights, rtol=0, atol=0)
    assert rates == pytest.approx([0.005, 0.005, 0.0015, 0.0015, 0.001, 0.001])


def test_the_seed_is_set_before_the_model_is_built(tmp_path):
    starts = []
    for ambient, seed in enumerate([0, 0, 1]):
        torch.manual_seed(ambient)
        starts.append(weights(make.loop(tmp_path, TWO, train={"seed": seed})))
    assert torch.equal(starts[0], starts[1])
    assert not torch.equal(starts[0], starts[2])


def test_a_video_model_learns_a_delayed_response(tmp_path):
    arrays = make.clips(30)
    arrays["responses"][::2, 3, 0] = np.nan
    settings = {"loss": {"scaling": "mean", "smoothness": 0}, "data": {"skip_frames": 1}}
    loop = make.loop(tmp_path, {"a": arrays}, train={"epochs": 15, "base_lr": 0.03}, **settings).run()
    assert loop.best_row["val/correlation"] > 0.9
    assert "val/bps" not in loop.best_row
    predicted = loop.task.fitted(loop.model).predict(arrays["videos"], behaviour=arrays["behaviour"])
    assert np.abs(predicted - arrays["responses"])[:, 1:, 1].mean() < 0.3


def test_the_default_space_learns_the_complex_cells_that_a_ridge_cannot(tmp_path, monkeypatch):
    monkeypatch.setattr("raytrain_neuro.tasks.vision.baselines.GABOR_GRIDS", [(2, 0.0)])  # Unused here, and slow.
    config = load_space("vision", overrides={"train.epochs": 9}).config()
    loop = local_loop(VisionTask, config, [], tmp_path).run()
    store = local_store(VisionTask, config, [], tmp_path)
    table = loop.task.fitted(loop.model).unit_scores(store)
    assert table.correlation.mean() == pytest.approx(loop.best_row["val/correlation"])
    metrics, exam = loop.task.metrics(store[0].session), Exam(loop.task, store, "val")
    ridge = loop.task.baselines(store[0])["ridge on pixels"]
    for batch in exam.batches("simulated-1", exam.samples("simulated-1")):
        loop.task.examine(ridge, batch, metrics)
    first = table[table.session == "simulated-1"].assign(ridge=metrics["correlation"].per_unit().numpy())
    kinds = first.groupby(first.unit.str.split("-").str[0])[["correlation", "ridge"]].mean()
    assert kinds.ridge["complex"] < 0.3 < kinds.correlation["simple"]
    assert min(kinds.ridge["simple"], kinds.correlation["complex"]) > 0.5
    assert all("simulated" in session.notes[0] for session in store.sessions)


@pytest.mark.parametrize("model", [{}, make.GABOR])
def test_bf16_trains_close_to_float32(tmp_path, model):
    half, full = (make.loop(tmp_path, TWO, model=model, train={"precision": p}).run() for p in ("bf16", "float32"))
    assert half.history[-1]["val/poisson_loss"] == pytest.approx(full.history[-1]["val/poisson_loss"], abs=0.01)


def test_a_run_folder_gives_baselines_and_per_unit_scores(tmp_path):
    local_run(tmp_path / "run", Path(__file__).parents[2] / "tiny/vision.yaml", baselines=True)
    run = load_run(tmp_path / "run")
    assert {"train/smoothness", "train/readout_l1", "val/bps", "val/gamma_loss"} <= set(run.history.columns)
    assert set(run.baselines) == {"mean response", "ridge on pixels", "ridge on edges", "ridge on Gabor energy"}
    table = run.best_model().unit_scores(run.store())
    assert table.correlation.mean() == pytest.approx(run.trials.objective[0])
    assert run.best_model().predict(np.zeros((2, 28, 28)), session="simulated-2").shape == (2, 16)


def test_the_best_model_blends_windows_of_video_as_the_predict_command_does(tmp_path):
    np.savez(tmp_path / "clips.npz", **(arrays := make.clips()))
    settings = {"data.window_frames": 6, "data.skip_frames": 2}
    local_run(tmp_path / "run", tiny("vision"), data=[tmp_path / "clips.npz"], overrides=settings)
    run = load_run(tmp_path / "run")
    responses = run.best_model().predict(arrays["videos"], behaviour=arrays["behaviour"])
    with np.load(predict(run)[0]) as written:
        np.testing.assert_allclose(responses.reshape(written["responses"].shape), written["responses"], rtol=1e-5)
