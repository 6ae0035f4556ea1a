import random
import sys
import threading

import numpy as np
import optuna
import pytest
import torch
from ray import tune
from torch import nn

import raytrain_neuro as rn
from raytrain_neuro import InputError, load_run
from raytrain_neuro.commands.resolution import resolve
from raytrain_neuro.config.load import load_space
from raytrain_neuro.config.own_code import own_files
from raytrain_neuro.training.device import kept_precision
from tests.adapters.labs import SCORED, Net, datasets, fit, started, tuned
from tests.local_run import finish, open_trial, request_for

LR = {"lr": tune.loguniform(1e-3, 1e-1)}


def space_of(space, trainer=fit, **overrides):
    return load_space(space, overrides, given={"trainer": trainer, **SCORED})


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return tuned(tmp_path_factory.mktemp("run"), LR, [{"lr": 0.01}, {"lr": 0.03}], trainer=fit, seed=3, **SCORED)


def test_the_losses_are_those_without_us(run):
    torch.manual_seed(3)
    alone = [scores["val_loss"].item() for scores in fit({"lr": 0.03})]
    assert run.history.query("trial == 1").val_loss.tolist() == alone
    assert run.trials.status.tolist() == ["completed"] * 2 and run.best_config["lr"] == 0.03


def test_the_best_model_is_the_labs_class_with_its_best_weights(run):
    model, (inputs, targets) = run.best_model(), datasets()[1].tensors
    assert type(model) is Net and not model.training
    assert nn.functional.mse_loss(model(inputs), targets).item() == run.trials.objective.min()


def test_an_untrusted_run_opens_and_reports_without_unpickling(run, monkeypatch):
    monkeypatch.setattr("raytrain_neuro.training.pickles.loads", None)
    monkeypatch.setattr("cloudpickle.loads", None)
    other = load_run(run.folder)
    page = rn.report(other).read_text()
    assert "our own loop (fit)" in page and "It couldn" not in page and other.best_config["lr"] == 0.03
    with pytest.raises(InputError, match=r"uses its own code \(fit\)"):
        other.best_model()


def test_what_needs_our_readers_is_refused(run):
    for call in (rn.evaluate, rn.predict, type(run).predictor):
        with pytest.raises(InputError, match="fit reads its own data"):
            call(run)


def test_an_interrupted_trial_goes_on_exactly(run, tmp_path):
    again = started(tmp_path, LR, trainer=fit, seed=3, **SCORED)
    trial = open_trial(again, {"lr": 0.03})
    trial.advance()
    trial.advance(lambda: True)
    assert (trial.record.status, trial.record.epochs) == ("interrupted", 2)
    resumed = open_trial(again, number=0)
    assert resumed.loop.epoch == 2 and finish(again, resumed).epochs == 4
    assert again.history.val_loss.tolist() == run.history.query("trial == 1").val_loss.tolist()


def test_a_loop_that_hands_over_nothing_starts_again_and_has_no_model(tmp_path):
    def bare(config):
        yield from ({"val_loss": 1 / epoch, "epoch": epoch, "note": "text"} for epoch in (1, 2, 3, 4))

    run = started(tmp_path, LR, trainer=bare, **SCORED)
    open_trial(run).advance(lambda: True)
    finish(run, open_trial(run, number=0))
    assert run.history["reported/epoch"].tolist() == run.history.epoch.tolist() == [1, 2, 3, 4]
    with pytest.raises(InputError, match="register_for_checkpointing"):
        run.best_model()


def test_no_trial_sees_what_another_changed(tmp_path):
    data = np.ones(2000)

    def careless(config):
        data[:] *= 2
        config["weights"][:] += 1
        seen = data[0] + config["weights"][0] + torch.ones(1).element_size() + random.random() + np.random.random()
        torch.set_default_dtype(torch.float64)
        torch.set_grad_enabled(False)
        yield {"val_loss": seen + torch.rand(1)}

    run = tuned(tmp_path, LR | {"weights": np.zeros(3)}, [{}, {}], trainer=careless, epochs=1, **SCORED)
    assert run.trials.objective[0] == run.trials.objective[1] and torch.is_grad_enabled() and data[0] == 1


@pytest.mark.parametrize(
    ("yields", "epochs", "done", "ended"), [(4, 4, 4, True), (2, 4, 2, True), (9, 4, 4, False), (30, None, 30, True)]
)
def test_the_number_of_yields(tmp_path, yields, epochs, done, ended):
    def loop(config):
        yield from ({"val_loss": -epoch} for epoch in range(yields))
        (tmp_path / "after").touch()

    run = tuned(tmp_path / "run", LR, trainer=loop, epochs=epochs, **SCORED)
    assert (run.trials.epochs[0], run.trials.objective[0], (tmp_path / "after").exists()) == (done, 1 - done, ended)


def test_patience_and_divergence(tmp_path):
    def loop(config):
        yield from ({"val_loss": config["values"][epoch]} for epoch in range(6))

    choices = tune.choice([(3, 1, 2, 2, 0, 0), (3, float("nan"), 0, 0, 0, 0)])
    run = started(tmp_path, {"values": choices}, trainer=loop, epochs=6, overrides={"train.patience": 2}, **SCORED)
    for choice in run.stored_space.searched["values"].choices:
        finish(run, open_trial(run, {"values": choice}))
    assert run.trials[["status", "epochs"]].to_numpy().tolist() == [["completed", 4], ["diverged", 2]]
    assert run.best_config["values"] == (3, 1, 2, 2, 0, 0)


@pytest.mark.parametrize(
    ("scores", "message"),
    [
        ({"loss": 1, "r2": 0}, "val_loss was never reported. These were: loss, r2"),
        ({"val_loss": [1, 2]}, "must be one number"),
        (0.5, "not its scores"),
    ],
)
def test_wrong_reports_are_named(tmp_path, scores, message):
    with pytest.raises(InputError, match=message):
        tuned(tmp_path, LR, trainer=lambda config: iter([scores]), **SCORED)


def test_an_exit_is_an_error_and_one_configuration_is_a_search_of_one(tmp_path):
    with pytest.raises(RuntimeError, match=r"sys.exit\(2\)"):
        options = {"trainer": lambda config: sys.exit(2 + len(config["data"])), "trials": 1}
        finish(run := started(tmp_path, {"lr": 0.1, "data": {}}, **options, **SCORED), open_trial(run))


def test_a_loop_gets_its_config_as_it_was_written(tmp_path):
    def loop(config, data):
        assert config["model"] == {"act": nn.GELU, "sizes": [8, 8], "width": 3} and data == "here"
        assert config["data"] == {"path": "x", "folds": (1, 2)} and config["train"] == {"lr": 0.5, "epochs": 1}
        yield {"val_loss": config["epochs"]}

    space = {
        "model": {"act": tune.choice([nn.GELU, nn.ReLU]), "sizes": [8, 8], "width": tune.randint(2, 5)},
        "data": {"path": "x", "folds": (1, 2)},
        "train": {"lr": optuna.distributions.FloatDistribution(0, 1), "epochs": 1},
        "epochs": tune.choice([7, 8]),
    }
    run = tuned(tmp_path, space, trainer=loop, data="here", epochs=None, **SCORED)
    assert run.trials[["epochs", "config/epochs", "model.act"]].to_numpy().tolist() == [[1, 7, "GELU"]]
    assert run.best_config["model.act"] is nn.GELU and load_run(tmp_path).best_config["model.act"] == "GELU"


@pytest.mark.parametrize(
    "domain",
    [
        tune.uniform(-1, 1),
        tune.loguniform(1e-4, 1),
        tune.quniform(0.2, 1, 0.2),
        tune.randint(1, 4),
        tune.lograndint(1, 9),
        tune.qrandint(3, 12, 3),
        tune.qrandint(1, 4),
        tune.qlograndint(16, 64, 16),
        tune.randint(2, 3),
    ],
)
def test_a_distribution_has_the_values_that_ray_draws(domain):
    dimension, drawn = space_of({"x": domain}).searched["x"], domain.sample(size=500, random_state=0)
    assert all(dimension.holds(np.asarray(one).item()) for one in drawn)
    ends = dimension.extremes()
    assert (min(drawn), max(drawn)) == pytest.approx((ends[0], ends[-1]), abs=0.05)


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        ({"x": tune.grid_search([1, 2])}, {}, r"x: Optuna searches no grids"),
        ({"x": tune.randn()}, {}, "x: Optuna needs a range"),
        ({"x": tune.sample_from(lambda _: 1)}, {}, "x: Optuna needs a range"),
        ({"x": [tune.uniform(0, 1)]}, {}, "x: a list can't hold"),
        ({"x": {"low": 0, "high": 1, "log": False}}, {}, "x: add `integer: true`"),
        ({"band": {"low": 1.0, "high": 30.0}}, {}, "band: for a range, use tune.uniform"),
        (LR, {"train.epoch": 3}, "Did you mean train.epochs"),
        (LR, {"train.base_lr": 3}, "there is no key train.base_lr"),
        (LR, {"trainer": lambda: None}, r"calls <lambda>\(config\)"),
    ],
)
def test_mistakes_are_refused_at_once(space, options, message):
    with pytest.raises(InputError, match=message):
        space_of(space, **options)


def test_what_cant_be_pickled_is_named():
    lock = threading.Lock()
    with pytest.raises(InputError, match="trainer's lock can't be sent to the workers"):
        space_of(LR, lambda config: lock)


def test_a_notebooks_class_comes_back_as_itself_and_untouched(tmp_path):
    scale = [1]

    class Local(nn.Linear):
        def forward(self, inputs):
            return scale[0] * super().forward(inputs)

    def loop(config):
        model = nn.Sequential(Local(1, 1), Local(1, 1))
        model[1].weight = model[0].weight
        rn.register_for_checkpointing(model)
        yield {"val_loss": 0}

    run = tuned(tmp_path, LR, trainer=loop, **SCORED)
    forward, model = Local.forward, run.best_model()
    assert type(model[0]) is Local and model[0].weight is model[1].weight and Local.forward is forward


def test_resuming_refuses_other_code_or_data(tmp_path):
    def made(data, edited=False):
        return (lambda config: [{"val_loss": data.sum() + 1}]) if edited else lambda config: [{"val_loss": data.sum()}]

    def resumed(trainer):
        return resolve(request_for(LR, trainer=trainer, overrides={"train.epochs": 4}, **SCORED), run)

    run = started(tmp_path, LR, trainer=made(np.ones(2000)), **SCORED)
    assert resumed(made(np.ones(2000))).space.inputs == resolve(request_for(), run).space.inputs
    with pytest.raises(InputError, match="its data has other content"):
        resumed(made(np.zeros(2000)))
    with pytest.raises(InputError, match="was edited"):
        resumed(made(np.ones(2000), edited=True))


def test_a_projects_modules_go_along_even_if_not_yet_imported(tmp_path, monkeypatch):
    files = {
        "lab_main.py": "def fit(config):\n    from lab_parts import nets\n    yield {'val_loss': nets.VALUE}\n",
        "lab_parts/nets.py": "from .deep import VALUE\n",
        "lab_parts/deep.py": "VALUE = 5\n",
        "lab_unrelated.py": "SECRET = 1\n",
        "space.yaml": "trainer: lab_main.py:fit\nmetric: val_loss\nmode: min\nparam_space: {lr: {choices: [1, 2]}}\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(sys, "path", [*sys.path])
    wanted = {"lab_main.py", "lab_parts/nets.py", "lab_parts/deep.py"}
    assert own_files(load_space(tmp_path / "space.yaml")).keys() == wanted

    def lazily(config):
        import lab_main

        yield from lab_main.fit(config)

    assert own_files(space_of(LR, lazily)).keys() >= wanted | {"model.pkl"}
    assert tuned(tmp_path / "run", tmp_path / "space.yaml").trials.objective[0] == 5


def test_an_edited_class_leaves_an_earlier_runs_model_alone(tmp_path):
    def run_with(default):
        class Scaled(nn.Module):
            def forward(self, inputs, gain=default):
                return gain * inputs

        def loop(config):
            rn.register_for_checkpointing(Scaled())
            yield {"val_loss": 0}

        return tuned(tmp_path / str(default), LR, trainer=loop, **SCORED)

    assert [run.best_model()(1) for run in (run_with(1), run_with(3))] == [1, 3]


def test_a_file_finds_what_lies_beside_it_and_keeps_its_settings(tmp_path):
    (tmp_path / "value.txt").write_text("7")
    (tmp_path / "beside.py").write_text(
        "import pathlib, torch\nVALUE = int((pathlib.Path(__file__).parent / 'value.txt').read_text())\n"
        "def fit(config):\n    yield {'train_reconstruction': 0}\n"
        "    yield {'val_reconstruction': VALUE + torch.backends.cuda.matmul.allow_tf32}\n"
    )
    space, options = LR | {"sizes": [8, 8]}, {"metric": "val_reconstruction", "mode": "min"}
    with kept_precision():
        torch.set_float32_matmul_precision("high")
        run = tuned(tmp_path / "run", space, [{}, {}], trainer=f"{tmp_path}/beside.py:fit", **options)
    assert run.trials.objective.tolist() == [8, 8]
    assert resolve(request_for(), run).space.own.name == "fit" and load_run(run.folder).best_config["sizes"] == [8, 8]
