import numpy as np
import pytest

from raytrain_neuro import InputError, predict, report
from raytrain_neuro.commands.ensembling import choose_ensemble
from raytrain_neuro.config.load import load_space
from raytrain_neuro.training.exam import Exam
from tests.local_run import ensemble_of_all, local_run, trained
from tests.loops import tiny
from tests.tasks.decode.behaviour import LEARNING, running

SEEDS = [{"train.seed": seed} for seed in range(4)]


def test_an_ensemble_is_chosen_on_validation_and_delivered_beside_the_single_model(tmp_path):
    data, settings = {"a": running()}, LEARNING | {"data.targets": "position", "train.epochs": 40}
    run = local_run(tmp_path / "run", tiny("decode"), SEEDS, data=data, overrides=settings)
    assert "The ensemble of the best" in choose_ensemble(run, None)
    members = [trained(run, one) for one in run.ranking()[: len(run.ensemble["trials"])]]
    each = [task.fitted(model).predict(data["a"]["counts"], session="a")["decoded/position"] for task, model in members]
    task, model = (best := run.predictor()).task, best.module
    assert (
        Exam(task, run.store(), "val").score(model).overall["d2"]
        == run.ensemble["scores"]["d2"]
        > run.winner().objective
    )
    for ensemble, expected in ((True, np.mean(each, axis=0)), (False, each[0])):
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


def test_no_ensemble_is_delivered_that_loses_or_that_there_is_no_time_for(tmp_path):
    trials = [{}, {"train.base_lr": 1e-6}, {"train.base_lr": 2e-6}]
    settings = {key: value for key, value in LEARNING.items() if key != "train.base_lr"} | {"data.targets": "position"}
    run = local_run(tmp_path, tiny("decode"), trials, data={"a": running()}, overrides=settings)
    assert "No ensemble beat" in choose_ensemble(run, None) and run.ensemble is None
    assert "no time" in choose_ensemble(run, 1e-9)
    with pytest.raises(InputError, match="that can be averaged"):
        load_space("cells", {"search.ensemble": True})
