from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from raytrain_neuro import load_run, predict
from raytrain_neuro.config.load import load_space
from raytrain_neuro.data.images import simulated_bars
from raytrain_neuro.messages import InputError
from raytrain_neuro.tasks.snn import baselines
from raytrain_neuro.tasks.snn.task import SnnTask
from raytrain_neuro.training import checkpoint
from raytrain_neuro.training.exam import Exam
from raytrain_neuro.training.loop import DivergedError, local_loop
from raytrain_neuro.training.preparation import local_store
from tests.local_run import local_run

TINY = str(Path(__file__).parents[2] / "tiny" / "snn.yaml")
BARS = simulated_bars()
LONGER = {"train.epochs": 8, "train.batch_size": 64, "model.width": 64, "stimulus.steps": 8, "stimulus.end": 8}
OWN_STIMULUS = """
import torch

class OnOff:
    def __init__(self, level):
        self.level = level

    def __call__(self, showing):
        on = showing.images > self.level
        for step in range(showing.steps):
            yield torch.stack([on, ~on], 1) * (showing.uniform(step)[:, None] < 0.9) * (step >= showing.start)
"""


@pytest.fixture
def loop(tmp_path):
    def build(overrides=None, data=()):
        return local_loop(SnnTask, load_space(TINY, overrides=overrides or {}).config(), data, tmp_path / "cache")

    return build


@pytest.mark.parametrize("coding", ["constant", "poisson"])
def test_micro_batches_give_the_same_gradients_as_one_batch(loop, coding):
    settings = {"train.precision": "float64", "stimulus.coding": coding, "train.clip_norm": None}
    whole, parts = loop(settings).run(), loop(settings | {"train.micro_batch": 209, "exam.batch_size": 77}).run()
    torch.testing.assert_close(whole.model.state_dict(), parts.model.state_dict(), rtol=0, atol=1e-9)
    # Adam would hide gradients that were summed instead of averaged, but their logged norm doesn't.
    assert whole.history[0]["train/grad_norm"] > 0
    assert whole.history[0] == pytest.approx(parts.history[0], abs=1e-9)


def test_single_samples_accumulate_to_one_update(loop):
    data, settings = {"few": (BARS.images[:30], BARS.labels[:30])}, {"train.precision": "float64"}
    whole, singles = loop(settings, data).run(), loop(settings | {"train.micro_batch": 1}, data).run()
    assert singles.step == 2 and whole.history[1] == pytest.approx(singles.history[1], abs=1e-9)


@pytest.mark.parametrize("scale", [1e-6, 1e4])
@pytest.mark.parametrize("decay", [0, 0.95])
def test_the_network_starts_awake_whatever_the_units_and_decay(loop, scale, decay):
    built = loop({"model.decay": decay, "model.layers": 3, **LONGER}, {"bars": (BARS.images * scale, BARS.labels)})
    counts = built.task.fitted(built.model).spike_counts(BARS.images * scale)
    assert (counts > 0).mean() > 0.95 and (counts < 8).mean() > 0.95


def test_a_silenced_network_recovers_and_learns(loop):
    built = loop(LONGER | {"train.base_lr": 1e-2})
    built.model.network.synapses[-1].bias.data -= 1
    assert not built.task.fitted(built.model).spike_counts(BARS.images).any()
    assert built.run().best_row["val/accuracy"] > 0.5


def test_a_nan_is_divergence_and_not_silence(loop):
    built = loop()
    built.model.network.synapses[0].weight.data[0, 0] = np.nan
    assert np.isnan(built.validate().overall["accuracy"])
    with pytest.raises(DivergedError):
        built.run()


def test_a_labs_own_stimulus_may_be_a_generator_of_another_width(loop, tmp_path):
    (tmp_path / "own.py").write_text(OWN_STIMULUS)
    custom = {"use": f"{tmp_path}/own.py:OnOff", "options": {"level": 0.6}}
    trained = loop(LONGER | {"stimulus.custom": custom}).run()
    assert trained.model.network.sizes[0] == 2 * 144 and trained.best_row["val/accuracy"] > 0.4
    with pytest.raises(InputError, match="can't be built from its options"):
        loop({"stimulus.custom": custom["use"]})


def test_half_precision_trains(loop):
    first, last = loop({"train.precision": "bf16"}).run().history
    assert last["train/loss"] < first["train/loss"]


def test_a_rebuilt_model_predicts_the_validation_accuracy(loop, tmp_path):
    trained = loop().run()
    (tmp_path / "weights").write_bytes(checkpoint.dumps(trained.best_weights))
    assert (tmp_path / "weights").stat().st_size < 50_000
    task = SnnTask(trained.config, trained.task.sessions)
    model = task.build_model()
    model.load_state_dict(checkpoint.load(tmp_path / "weights"))
    fitted, rows = task.fitted(model), local_store(SnnTask, trained.config, [], tmp_path / "cache")[0].read("val")
    guesses = np.array(fitted.classes)[fitted.predict(rows["image"].reshape(-1, 144)).argmax(1)]
    assert np.mean(guesses == rows["label"]) == pytest.approx(trained.best_row["val/accuracy"])
    assert fitted.classes[:3] == ["0", "18", "36"]
    with pytest.raises(InputError, match=r"takes \(12, 12\)"):
        fitted.predict(np.zeros((2, 5, 5)))


def test_sessions_share_their_classes_but_must_share_a_shape(loop):
    first, second = (BARS.images[:40], ["cat", "dog"] * 20), (BARS.images[40:60], ["dog", "eel"] * 10)
    assert loop(data={"a": first, "b": second}).run().task.classes == ["cat", "dog", "eel"]
    with pytest.raises(InputError, match="one size"):
        loop(data={"a": first, "b": (second[0][:, :5], second[1])})
    with pytest.raises(InputError, match="two classes"):
        loop(data={"a": (first[0], ["cat"] * 40)})


def test_an_image_that_is_never_shown_is_refused():
    with pytest.raises(InputError, match="start < end <= steps"):
        load_space("snn", overrides={"stimulus.steps": 1})


def test_the_linear_baseline_is_logistic_regression(loop, tmp_path, monkeypatch):
    monkeypatch.setattr(baselines, "PENALTIES", (1e-2,))
    built = loop()
    (data,) = local_store(SnnTask, built.config, [], tmp_path / "cache")
    rows = data.read("train")
    pixels, classes = rows["image"].reshape(-1, 144) / 255, rows["label"].astype(int)
    oracle = LogisticRegression(C=1 / (1e-2 * len(pixels)), tol=1e-8, max_iter=500).fit(pixels, classes)
    ours = built.task.baselines(data)["linear"].log_probabilities(torch.from_numpy(rows["image"])).exp()
    np.testing.assert_allclose(ours, oracle.predict_proba(pixels), atol=5e-3)


def test_the_non_spiking_baseline_learns_what_no_linear_one_can(tmp_path):
    values = np.random.default_rng(0).normal(size=(600, 2))
    config = load_space(TINY).config()
    store = local_store(SnnTask, config, {"a": (values, (values.prod(1) > 0).astype(int))}, tmp_path)
    task, state = SnnTask(config, store.sessions), torch.get_rng_state()
    fitted = task.baselines(store[0])
    scores = {name: Exam(task, store, "test").score(one).overall["accuracy"] for name, one in fitted.items()}
    assert scores["linear"] < 0.75 and scores["non-spiking"] > 0.9 and torch.equal(state, torch.get_rng_state())


def test_the_linear_baseline_gives_a_session_only_its_own_classes(tmp_path):
    values, config = np.random.default_rng(0).normal(size=(80, 3)), load_space(TINY).config()
    data = {"a": (values, np.where(values[:, 0] > 0, "cat", "eel")), "b": (values, ["dog"] * 80)}
    store = local_store(SnnTask, config, data, tmp_path)
    task = SnnTask(config, store.sessions)
    for one in store:
        scores = Exam(task, [one], "test").score(task.baselines(one)["linear"]).overall
        assert scores["accuracy"] > 0.9 and scores["nll"] < 0.7


def test_the_best_model_draws_the_same_input_spikes_as_the_predict_command(tmp_path):
    np.savez(tmp_path / "bars.npz", images=BARS.images[:40], labels=BARS.labels[:40])
    local_run(tmp_path / "run", TINY, data=[tmp_path / "bars.npz"], overrides={"stimulus.coding": "poisson"})
    run = load_run(tmp_path / "run")
    with np.load(predict(run)[0]) as written:
        np.testing.assert_array_equal(run.best_model().spike_counts(BARS.images[:40]), written["spike_counts"])
