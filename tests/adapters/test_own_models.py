"""A lab's estimator or network on our readers, splits and exam."""

import json
import shutil

import numpy as np
import pytest
import torch
from ray import tune
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC, LinearSVR
from torch import nn
from xgboost import XGBClassifier, XGBRegressor

import raytrain_neuro as rn
from raytrain_neuro import InputError, load_run
from raytrain_neuro.commands.ensembling import choose_ensemble
from raytrain_neuro.config.load import load_space
from tests.local_run import local_evaluation, local_run
from tests.tasks.decode.behaviour import choosing, running, spikes_alone

ALPHA = {"alpha": tune.loguniform(1, 1e4)}
SHORT = {"train.max_steps": 60, "train.validate_every_steps": 30, "train.base_lr": 0.02, "data.window": 2}


def decoded(out, space, model, target="position", data=None, trials=({},), **overrides):
    data, overrides = data or {"day": running()}, {"data.targets": target, **overrides}
    return local_run(out, space, trials, model=model, task="decode", data=data, overrides=overrides)


class Gru(nn.Module):
    def __init__(self, units, outputs, width=8, both=True):
        super().__init__()
        self.gru = nn.GRU(units, width, batch_first=True, bidirectional=both)
        self.readout = nn.Linear(width * (1 + both), outputs)

    def forward(self, activity):
        return self.readout(self.gru(activity)[0])


@pytest.fixture(scope="module")
def ridge(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ridge")
    np.savez(file := folder / "day.npz", **running())
    trials, options = [{"alpha": 1.0}, {"alpha": 100.0}, {"alpha": 300.0}], {"search.ensemble": True}
    return decoded(folder / "run", ALPHA, Ridge, data=[file], trials=trials, **options)


def test_ridge_scores_as_our_ridge_and_gets_the_null_folds_ensembles_and_predict(ridge):
    document = local_evaluation(ridge, ridge.winner(), 1)[1].document
    ours, theirs = document["baselines"]["ridge"]["scores"]["d2"], document["trials"][0]["scores"]["d2"]["mean"]
    assert theirs == pytest.approx(ours, abs=0.02) and "position is decoded better than chance" in document["result"]
    files = [ridge.folder.parent / "day.npz"]
    assert (
        local_evaluation(ridge, ridge.winner(), 1, folds=2, data=files)[1].scores.query("score == 'd2'")["mean"].item()
        > 0.7
    )
    assert "ensemble" in choose_ensemble(ridge, None).lower()
    written = np.load(rn.predict(ridge)[0])["decoded/position"]
    np.testing.assert_allclose(
        written, ridge.predictor().apply(counts=running()["counts"])["decoded/position"], atol=0.01
    )
    page = rn.report(ridge).read_text()
    assert "The model was Ridge" in page and "It couldn" not in page


def test_the_best_model_is_the_estimator_and_needs_trust(ridge):
    model = ridge.best_model()
    assert type(model) is Ridge and model.alpha == ridge.best_config["alpha"] and model.coef_.shape == (2, 7 * 12)
    with pytest.raises(InputError, match=r"uses its own code \(Ridge\)"):
        load_run(ridge.folder).best_model()


def test_it_shares_our_decoders_exam():
    ours, theirs = load_space("decode"), load_space(ALPHA, given={"model": Ridge, "task": "decode"})
    exam = [{k: one for k, one in space.values.items() if k.startswith(("data.", "exam."))} for space in (ours, theirs)]
    assert exam[0] == exam[1] and ours.objective == theirs.objective and list(theirs.searched) == ["alpha"]


@pytest.mark.parametrize("model", [Ridge, Gru])
def test_noise_scores_as_noise(tmp_path, model):
    data = {"day": running() | {"counts": running(1)["counts"]}}
    space, more = (ALPHA, {}) if model is Ridge else ({"width": tune.choice([8, 16])}, SHORT)
    run = decoded(tmp_path, space, model, data=data, **more)
    evaluation = local_evaluation(run, run.winner(), 1)[1]
    assert "not decoded better" in evaluation.result and evaluation.scores.query("score == 'd2'")["mean"].item() < 0.05


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("model", "space", "target"),
    [
        (XGBRegressor, {"n_estimators": tune.choice([20, 30]), "max_depth": 3, "features.lags": 1}, "position"),
        (
            XGBClassifier,
            {"n_estimators": tune.choice([10, 20]), "features.smoothing": 0.1, "features.lags": 1},
            "state",
        ),
        (make_pipeline(StandardScaler(), LinearSVR()), {"linearsvr__C": tune.choice([0.1, 1])}, "heading"),
        (lambda alpha: Ridge(alpha), ALPHA, "reward"),
        (LogisticRegression, {"C": tune.loguniform(0.1, 10)}, "side"),
        (LinearSVC, {"features.parts": tune.choice([1, 2])}, "side"),
        (RandomForestClassifier(20), {"max_depth": tune.choice([None, 3])}, "side"),
    ],
)
def test_other_estimators_and_targets(tmp_path, model, space, target):
    data = {"a": choosing(), "b": choosing(1)} if target in ("side", "reward") else None
    more = {"data.target_kinds": "angle"} if target == "heading" else {}
    run = decoded(tmp_path, space, model, target, data, [{}, {}], **more)
    assert run.trials.objective[0] == run.trials.objective[1] > 0.4
    assert list(run.best_model()) == ["a", "b"] if data else run.best_model()


class Shared(nn.Module):
    def __init__(self, units, outputs, width):
        super().__init__()
        self.inputs, self.readout = nn.ModuleList(nn.Linear(one, width) for one in units), nn.Linear(width, outputs)

    def forward(self, activity, session):
        return self.readout(self.inputs[session](activity).mean(1))


def test_networks_for_each_session_or_for_all(tmp_path):
    space = {"width": tune.choice([8, 16])}
    each = decoded(tmp_path / "each", space, Gru, trials=[{}, {"width": 16}], **SHORT, **{"search.ensemble": True})
    assert each.trials.objective.min() > 0.6 and type(each.best_model()) is Gru
    assert "ensemble" in choose_ensemble(each, None).lower()
    data = {"a": choosing(), "b": choosing(1, units=7, classes=("left", "right"))}
    shared = decoded(
        tmp_path / "all", space, Shared, "side", data, **{k: v for k, v in SHORT.items() if "data" not in k}
    )
    assert shared.trials.objective[0] > 0.6 and type(shared.best_model()) is Shared


def test_a_network_that_looks_ahead_cant_pass_for_causal(tmp_path):
    space, settings = {"width": tune.choice([8, 16])}, SHORT | {"model.causal": True, "train.max_steps": 2}
    assert decoded(tmp_path / "one", space | {"both": False}, Gru, **settings).trials.status[0] == "completed"
    with pytest.raises(InputError, match="change with later spikes"):
        decoded(tmp_path / "both", space, Gru, **settings)


class Rates(nn.Module):
    def __init__(self, units, width):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(units, width), nn.Tanh(), nn.Linear(width, units))

    def forward(self, counts):
        return self.layers(counts.sqrt())


class AsInTheManual(nn.Module):
    def __init__(self, units, config):
        super().__init__()
        self.each = nn.ModuleList(Rates(one, config.width) for one in units)

    def forward(self, counts, hidden, session, mode):
        assert not counts[hidden].any()
        return self.each[session](counts)


@pytest.mark.parametrize("model", [Rates, AsInTheManual, Ridge])
def test_masked_modelling(tmp_path, model):
    space, more = (ALPHA, {}) if model is Ridge else ({"width": tune.choice([8, 16])}, {"train.base_lr": 0.01})
    run = local_run(tmp_path, space, model=model, task="mtm", data={"day": spikes_alone(running())}, overrides=more)
    assert run.winner().scores["bps_neuron"] > 0.2
    assert isinstance(run.best_model()[0] if model is Ridge else run.best_model(), model)
    assert np.isfinite(run.predictor().apply(counts=running()["counts"][:100])["rates"]).all()
    assert local_evaluation(run, run.winner(), 1)[1].document["valid"] and "It couldn" not in rn.report(run).read_text()


@pytest.mark.parametrize(
    ("space", "model", "overrides", "message"),
    [
        ({"alhpa": tune.uniform(0, 1)}, Ridge, {}, "Ridge takes no `alhpa`.*Did you mean alpha"),
        (ALPHA, Ridge, {"train.epochs": 3}, "Ridge takes no `train.epochs`"),
        (ALPHA, Ridge, {"features.parts": 3}, "features.parts is for a target of each trial"),
        (ALPHA, XGBRegressor, {"data.target": "x"}, "Did you mean data.targets"),
        ({"C": tune.uniform(1, 2)}, LogisticRegression, {}, "LogisticRegression is a classifier"),
        ({"lr": tune.uniform(0, 1)}, Gru, {}, "Did you mean train.base_lr"),
        ({"model.width": tune.choice([1, 2])}, Gru, {}, "Gru takes no `model.width`"),
        ({"out_features": tune.choice([1, 2])}, nn.Linear, {}, r"__init__\(self, units, outputs"),
        ({"data.window": tune.choice([1, 2])}, Ridge, {}, "can't be searched"),
        ({"train.base_lr": tune.uniform(0.1, 1)}, Shared, {}, "Shared needs `width`"),
    ],
)
def test_mistakes_are_named(tmp_path, space, model, overrides, message):
    with pytest.raises(InputError, match=message):
        decoded(tmp_path, space, model, **overrides)


def test_a_dict_can_search_our_own_model():
    space = load_space({"train": {"base_lr": tune.loguniform(1e-3, 1e-2)}, "model.width": 32}, given={"task": "decode"})
    assert list(space.searched) == ["train.base_lr"] and not space.search.starts
    assert space.values == load_space("decode", {"model.width": 32}).values
    assert load_space("decode", {"model.dropout": tune.uniform(0, 0.5)}).searched["model.dropout"].high == 0.5


def test_the_callers_random_numbers_are_left_alone(ridge):
    torch.manual_seed(0)
    ridge.best_model()
    assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(0))


def test_a_record_that_names_no_code_still_needs_trust(ridge, tmp_path):
    shutil.copytree(ridge.folder, tmp_path / "run")
    record = json.loads((tmp_path / "run/run.json").read_text())
    record["space"]["own"] |= {"use": "", "pickle": None}
    (tmp_path / "run/run.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match="uses its own code"):
        load_run(tmp_path / "run").best_model()


def test_class_weights_count_once_in_a_pipeline_too(tmp_path):
    data, alone = {"day": choosing(classes=("a", "a", "a", "b"))}, LogisticRegression(C=0.01, class_weight="balanced")
    scores = [
        decoded(tmp_path / str(place), {"features.parts": tune.choice([1, 2])}, model, "side", data).trials.objective[0]
        for place, model in enumerate([alone, make_pipeline(alone)])
    ]
    assert scores[0] == scores[1]


def test_networks_share_no_global_part(tmp_path):
    readout = nn.Linear(16, 2)

    class Borrowing(Gru):
        def __init__(self, units, outputs):
            super().__init__(units, outputs)
            self.readout = readout

    before, space = readout.weight.clone(), {"train.weight_decay": tune.uniform(0, 1)}
    run = decoded(tmp_path, space, Borrowing, trials=[{}, {}], **SHORT | {"train.max_steps": 5})
    assert run.trials.objective[0] == run.trials.objective[1] and torch.equal(readout.weight, before)


def test_a_plugins_options_are_no_range():
    transform = {"use": "torch.nn:Identity", "options": {"low": 0.8, "high": 1.2}}
    assert load_space("mtm", {"train": {"transforms": [transform]}}).values["train.transforms"] == [transform]
