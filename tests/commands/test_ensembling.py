import numpy as np
import pytest

from raytrain_neuro import InputError, predict, report
from raytrain_neuro.commands.ensembling import choose_ensemble
from raytrain_neuro.config.load import load_space
from raytrain_neuro.inference import selection
from raytrain_neuro.inference.predictor import Predictor
from raytrain_neuro.training.exam import Exam
from tests.local_run import ensemble_of_all, local_run, trained
from tests.loops import tiny
from tests.tasks.decode.behaviour import LEARNING, NOISY, running

SEEDS = [{"train.seed": seed} for seed in range(4)]


def test_an_ensemble_is_chosen_on_validation_and_delivered_beside_the_single_model(tmp_path):
    data, settings = {"a": running()}, LEARNING | {"data.targets": "position", "train.epochs": 40}
    settings |= NOISY | {"train.weight_average": None}  # Noisy members gain much from averaging.
    run = local_run(tmp_path / "run", tiny("decode"), SEEDS, data=data, overrides=settings)
    assert "The ensemble of" in choose_ensemble(run, None)
    members = [trained(run, one) for one in run.ranking() if one.number in run.ensemble["trials"]]
    each = [task.fitted(model).predict(data["a"]["counts"], session="a")["decoded/position"] for task, model in members]
    task, model = (best := run.predictor()).task, best.module
    assert (
        Exam(task, run.store(), "val").score(model).overall["d2"]
        == run.ensemble["scores"]["d2"]
        > run.winner().objective
    )
    for ensemble, expected in ((True, np.average(each, 0, run.ensemble["weights"])), (False, each[0])):
        stored = np.load(predict(run, data=data, ensemble=ensemble)[0])
        np.testing.assert_allclose(stored["decoded/position"], expected, rtol=1e-5)
        in_memory = run.best_model(ensemble=ensemble).predict(data["a"]["counts"], session="a")
        np.testing.assert_allclose(in_memory["decoded/position"], expected, rtol=1e-5)
    text = report(run).read_text(encoding="utf-8")
    assert "What the search bought" in text and f"ensemble of {len(members)}" in text


def test_an_mtm_ensemble_averages_the_rates_of_networks_of_any_shape(tmp_path):
    run = local_run(tmp_path, tiny("mtm"), [{}, {"model.width": 8}])
    (task, first), (_, second) = (trained(run, one) for one in run.ranking())
    counts, options = run.store()[0].read("val")["counts"], {"session": "simulated-1", "hidden": np.arange(48) < 9}
    *each, both = (
        one.predict(counts, **options) for one in (task.fitted(first), task.fitted(second), ensemble_of_all(run)[1])
    )
    np.testing.assert_allclose(np.exp(both), np.exp(each).mean(0), rtol=1e-5)


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    trials = [{"model.body": body, "train.seed": seed} for body in ("recurrent", "transformer") for seed in range(3)]
    settings = {"model.body": {"choices": ["recurrent", "transformer"]}, "train.weight_average": None}
    settings |= {"train.base_lr": 4e-3, "train.warmup_steps": 0, "train.epochs": 8}
    run = local_run(tmp_path_factory.mktemp("run"), tiny("mtm"), trials, overrides=settings)
    choose_ensemble(run, None)
    return run


@pytest.mark.parametrize("most_values", [10**9, 2000])
def test_stored_predictions_score_an_ensemble_as_its_networks_do(families, monkeypatch, most_values):
    monkeypatch.setattr(selection, "MOST_VALUES", most_values)
    networks = [(families.task(one.params), families.weights(one)) for one in families.ranking()[:3]]
    stored = selection.StoredPredictions(networks[0][0], families.store(), "outputs")
    for network in networks:
        stored.add(*network)
    both = Predictor.of(networks[::2], "outputs", [1, 3])
    whole = both.exam(families.store(), "val").score(both.module).overall["bps"]
    assert (stored.scores({0: 2, 2: 6})["bps"] == pytest.approx(whole, abs=1e-5)) == (most_values > 2000)


def test_the_report_says_what_each_family_added(families):
    ensemble, records = families.ensemble, {one.number: one for one in families.ranking()}
    members = zip(map(records.get, ensemble["trials"]), ensemble["weights"], strict=True)
    others, weights = zip(*(pair for pair in members if pair[0].params["model.body"] != "recurrent"), strict=True)
    without = Predictor.of([(families.task(one.params), families.weights(one)) for one in others], "outputs", weights)
    score = without.exam(families.store(), "val").score(without.module).overall["bps"]
    assert ensemble["without"]["model.body=recurrent"] == pytest.approx(score, abs=1e-5)
    assert ensemble["growth"][-1]["score"] == pytest.approx(ensemble["scores"]["bps"])
    text = report(families).read_text(encoding="utf-8")
    assert "model.body=recurrent" in text and f"{ensemble['scores']['bps'] - score:.4f}" in text


@pytest.mark.parametrize("seed", range(20))
def test_selection_finds_members_whose_errors_cancel_and_keeps_to_its_size(seed):
    random = np.random.default_rng(seed)
    shared = random.normal(size=500)
    errors = [shared + 0.1 * random.normal(size=500) for _ in range(8)] + [-1.5 * shared, 30 + shared]

    def score(weights):
        return 2 - np.mean(np.average([errors[one] for one in weights], 0, list(weights.values())) ** 2)

    chosen = selection.select(score, len(errors), 12)
    assert 8 in chosen and 9 not in chosen and score(chosen) > 1.9
    assert len(selection.select(score, len(errors), 3)) <= 3


def test_no_ensemble_is_delivered_that_loses_or_that_there_is_no_time_for(tmp_path):
    trials = [{}, {"train.base_lr": 1e-6}, {"train.base_lr": 2e-6}]
    settings = {key: value for key, value in LEARNING.items() if key != "train.base_lr"} | {"data.targets": "position"}
    run = local_run(tmp_path, tiny("decode"), trials, data={"a": running()}, overrides=settings)
    assert "No ensemble beat" in choose_ensemble(run, None) and run.ensemble is None
    assert "no time" in choose_ensemble(run, 1e-9)
    with pytest.raises(InputError, match="that can be averaged"):
        load_space("cells", {"search.ensemble": True})
