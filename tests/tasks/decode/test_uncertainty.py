"""Intervals, posteriors, and baselines in place of the network."""

import shutil

import numpy as np
import pytest

from raytrain_neuro import InputError, load_run, plots, predict
from raytrain_neuro.reports.overview import evaluation_tables
from tests.local_run import local_evaluation, local_run
from tests.loops import tiny
from tests.tasks.decode import behaviour

DATA = {"s": behaviour.running(bins=6000)}
SETTINGS = behaviour.LEARNING | {"data.targets": ["position", "heading"], "train.epochs": 30}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return local_run(tmp_path_factory.mktemp("run"), behaviour.SPACE, data=DATA, overrides=SETTINGS)


def test_intervals_hold_the_truth_nine_times_in_ten_and_widen_without_spikes(run):
    file = predict(run, data=DATA)[0]
    with np.load(file) as written:
        test = written["split"] == "test"
        low, true, high = (written[f"{kind}/position"][test] for kind in ("low", "signals", "high"))
        assert 0.83 < np.mean((low <= true) & (true <= high)) < 0.96
        usual = {name: np.mean(written[f"high/{name}"] - written[f"low/{name}"]) for name in ("position", "heading")}
    silent = run.predictor(intervals=True).apply(counts=0 * DATA["s"]["counts"][:100])
    assert all((silent[f"high/{name}"] - silent[f"low/{name}"]).mean() > 2 * width for name, width in usual.items())
    assert plots.posterior(file).legends[0].get_texts()[0].get_text() == "90% interval"


def test_evaluate_reports_their_coverage(run):
    document = local_evaluation(run, run.winner(), 1)[1].document
    assert all(0.8 < one["coverage"] < 0.97 for one in document["trials"][0]["intervals"].values())
    assert [row[1] for row in evaluation_tables(document)["intervals"].rows] == ["position", "heading"]


def test_a_trials_value_gets_an_interval_too(tmp_path):
    data = {"s": behaviour.choosing(trials=200)}
    run = local_run(tmp_path, behaviour.SPACE, data=data, overrides={"data.targets": ["reward", "side"]})
    with np.load(predict(run, data=data)[0]) as written:
        inside = (written["low/reward"] <= data["s"]["reward"]) & (data["s"]["reward"] <= written["high/reward"])
        assert inside.mean() > 0.8 and not [name for name in written if "features" in name or name == "low/side"]


def test_without_the_prepared_data_it_still_predicts_and_says_what_is_missing(run, tmp_path, caplog):
    shutil.copytree(run.folder, tmp_path / "run", ignore=shutil.ignore_patterns("cache", "predictions"))
    with np.load(predict(load_run(tmp_path / "run"), data=DATA)[0]) as written:
        assert "decoded/position" in written and "low/position" not in written and "no intervals" in caplog.text


def test_the_bayesian_decoder_gives_a_posterior_for_another_epoch(real_data, tmp_path):
    settings = {"data.targets": "ry", "data.epochs": "wake", "data.bin_size": 0.2, "data.unit_filter": "region = adn"}
    run = local_run(tmp_path, behaviour.SPACE, data=real_data / "head-direction", overrides=settings)
    file = predict(run, baseline="bayes", overrides={"data.epochs": "sleep"})[0]
    with np.load(file) as written:
        posterior, grid = written["posterior/ry"][:, 0], written["grid/ry"][0]
        assert written["time"].max() < 600 and set(written["split"]) == {"none"} and np.allclose(posterior.sum(1), 1)
        apart = np.angle(posterior @ np.exp(1j * grid) * np.exp(-1j * written["decoded/ry"]))
        assert np.median(np.abs(apart)) < 0.02 and (written["low/ry"] < written["decoded/ry"]).all()
    assert plots.posterior(file, start=100).axes[1].get_ylabel() == "posterior probability"
    with pytest.raises(InputError, match="Choose from: ridge, Kalman filter, Bayesian decoder"):
        predict(run, baseline="chance")


@pytest.mark.parametrize(("task", "baseline"), [("mtm", "GLM"), ("decode", "kalman")])
def test_a_baseline_predicts_what_it_was_scored_on(tmp_path, task, baseline):
    data, settings = {"s": behaviour.running(bins=800)}, {"data.targets": "position"} if task == "decode" else {}
    run = local_run(tmp_path, tiny(task), data=data, overrides=settings)
    predictor, own = run.predictor(baseline=baseline), run.task({})
    (model,) = (one for name, one in own.baselines(run.store()[0]).items() if baseline.lower() in name.lower())
    batch = next((exam := predictor.exam(run.store(), "val")).batches("s", exam.samples("s")))
    with pytest.raises(InputError, match="this model's prediction"):
        predict(run, data=data, baseline=baseline, out=predict(run, data=data)[0].parent)
    with np.load(predict(run, data=data, baseline=baseline)[0]) as written:
        for output, values in own.predict(model, batch).items():
            np.testing.assert_allclose(predictor.for_batch(batch)[output], values, rtol=1e-4, atol=1e-5)
            assert len(written[output]) == 800


def test_a_baseline_without_the_networks_outputs_says_so(tmp_path):
    with pytest.raises(InputError, match="can be scored, but lacks the network's outputs"):
        predict(local_run(tmp_path, tiny("snn")), baseline="linear")
