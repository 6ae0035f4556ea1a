"""What a user does with a decoding run: predicts, reports, cross-validates and transfers."""

import io

import numpy as np
import pandas as pd
import pytest

from raytrain_neuro import InputError, evaluate, plots, predict, report
from raytrain_neuro.commands.evaluate import probe, with_targets
from raytrain_neuro.config.load import with_overrides
from tests.local_run import finish, local_evaluation, local_run, new_run, open_trial, shared_weights
from tests.loops import same_weights, tiny
from tests.tasks.decode.behaviour import LEARNING, NOISY, SPACE, choosing, running, spikes_alone


def trained(folder, data, targets, **settings):
    return local_run(folder / "run", SPACE, data=data, overrides=LEARNING | {"data.targets": targets} | settings)


@pytest.fixture(scope="module")
def moving(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("moving"), {"a": running()}, ["position", "heading", "state"])


@pytest.fixture(scope="module")
def sides(tmp_path_factory):
    # With these it makes a few errors, without which there is no interval.
    return trained(tmp_path_factory.mktemp("sides"), {"a": choosing()}, ["side", "reward"], **NOISY)


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    settings = {"data.bin_size": 0.05, "data.window": 1, "model.width": 16, "model.layers": 2, "train.batch_size": 16}
    return local_run(tmp_path_factory.mktemp("mtm"), tiny("mtm"), data={"a": running()}, overrides=settings)


def test_spikes_alone_give_a_row_for_each_bin_of_the_file(moving, tmp_path):
    truth = running()
    arrays, table = predict(moving, data={"a": spikes_alone(truth)}, out=tmp_path)
    stored, in_memory = np.load(arrays), moving.best_model().predict(truth["counts"], session="a")
    assert np.linalg.norm(stored["decoded/position"] - truth["position"], axis=1).mean() < 12
    assert np.abs((stored["decoded/heading"] - truth["heading"] + 180) % 360 - 180).mean() < 30
    assert np.mean(stored["decoded/state"] == truth["state"]) > 0.8 and stored["decoded/state"].dtype.kind == "i"
    for name, values in in_memory.items():
        np.testing.assert_allclose(values, stored[name], rtol=1e-3, atol=1e-3)
    assert {"decoded/position/1", "probabilities/state/7", "counts/0", "time"} <= set(pd.read_parquet(table))


def test_the_runs_own_data_carries_its_signals_and_splits(moving, tmp_path):
    stored = np.load(predict(moving, data={"a": running()}, out=tmp_path)[0])
    np.testing.assert_allclose(stored["signals/position"], running()["position"])
    assert set(stored["split"]) == {"train", "val", "test", "none"}


def test_a_trials_value_has_a_row_for_each_trial_with_the_datas_own_labels(sides, tmp_path):
    truth = choosing()
    counts = np.where(np.arange(90)[:, None, None] == 4, np.nan, truth["counts"])
    arrays, table = predict(sides, data={"a": {"counts": counts, "bin_size": 0.05}}, out=tmp_path)
    stored, table = np.load(arrays), pd.read_parquet(table)
    assert np.mean(stored["decoded/side"] == truth["side"]) > 0.9 and stored["decoded/side"][4] == ""
    assert stored["decoded/reward"].shape == (90,) and np.isnan(stored["decoded/reward"][4])
    assert table.trial.tolist() == list(range(90))
    np.testing.assert_array_equal(
        table[[f"probabilities/side/{one}" for one in stored["classes/side"]]], stored["probabilities/side"]
    )
    with pytest.raises(InputError, match="has no trials, and side is decoded for each trial"):
        predict(sides, data={"a": {"counts": counts[0], "bin_size": 0.05}}, out=tmp_path / "out")


def test_bins_and_trials_are_decoded_together(tmp_path):
    data = {"a": choosing() | {"speed": np.random.default_rng(0).normal(size=(90, 8))}}
    paths = predict(trained(tmp_path, data, ["side", "speed"], **{"train.epochs": 1}), data=data)
    assert [path.name for path in paths] == ["a.npz", "a.parquet", "a.trials.parquet"]
    assert [len(np.load(paths[0])[f"decoded/{name}"]) for name in ("side", "speed")] == [90, 720]


def test_nwb_files_open_in_pynapple_and_pass_nwbinspector(moving, sides, pretrained, tmp_path):
    import pynapple
    from nwbinspector import Importance, inspect_nwbfile

    opened = {}
    for name, run, session in (
        ("moving", moving, running()),
        ("sides", sides, choosing()),
        ("mtm", pretrained, running()),
    ):
        options = {"data": {"a": session}, "out": tmp_path / name}
        (path,) = predict(run, format="nwb", **options)
        assert predict(run, format="nwb", **options) == [path]
        assert not list(inspect_nwbfile(path, importance_threshold=Importance.BEST_PRACTICE_VIOLATION))
        opened[name] = pynapple.load_file(str(path)), np.load(predict(run, **options)[0])
    for name, key in (("moving", "decoded/position"), ("mtm", "denoised"), ("mtm", "latents")):
        series, arrays = opened[name][0][key.replace("/", "_")], opened[name][1]
        np.testing.assert_array_equal(series.values, arrays[key])
        np.testing.assert_allclose(series.t, arrays["time"] + 0.025)
    assert (
        opened["sides"][1]["decoded/side"].tolist()
        == pd.DataFrame(opened["sides"][0]["trials"].metadata)["decoded_side"].tolist()
    )


def test_the_report_has_each_targets_figures_and_the_methods(moving, sides):
    text = report(moving).read_text(encoding="utf-8") + report(sides).read_text(encoding="utf-8")
    for title in ("position: traces", "position: paths", "heading: traces", "state: confusion", "reward: scatter"):
        assert f"Decoded {title}" in text
    assert "couldn" not in text and "an LSTM (Hochreiter and Schmidhuber 1997)" in text
    figure = plots.predictions(moving, kind="traces/position")
    figure.savefig(pdf := io.BytesIO(), format="pdf")
    assert b"/Type3" not in pdf.getvalue() and figure.axes[-1].get_xlabel() == "time (s)"


def test_folds_score_every_trial_once_and_say_how_the_settings_were_chosen(sides):
    child, result = local_evaluation(sides, sides.winner(), 1, folds=3, data={"a": choosing()})
    assert child.trials["data.fold"].tolist() == [0, 1, 2]
    accuracy = result.scores.set_index("score")["mean"]["balanced_accuracy"]
    assert accuracy > 0.85 and sum(session.rows["test"] for session in child.record.sessions) == 81
    (gain,) = result.gains.query("baseline == 'chance' and score == 'balanced_accuracy'").itertuples()
    assert 0.3 < gain.low < gain.gain < gain.high
    assert "without the data on which the settings were chosen" in report(sides).read_text(encoding="utf-8")


def test_masked_modelling_is_cross_validated_too(pretrained):
    result = local_evaluation(pretrained, pretrained.winner(), 1, folds=2, data={"a": running()})[1]
    assert result.document["folds"] == 2 and "smoothing + GLM" in set(result.gains.baseline)


@pytest.mark.parametrize("tuning", ["frozen", "full", "gradual"])
def test_a_decoder_starts_from_an_mtm_encoder(pretrained, tmp_path, tuning):
    settings = LEARNING | {"data.targets": "position", "encoder.tuning": tuning, "train.validate_every": 6}
    run = new_run(tmp_path, SPACE, init_from=pretrained.folder, data={"a": running()}, overrides=settings)
    trial, source = open_trial(run), pretrained.best_model().module.state_dict()
    network = trial.loop.model.encoder.network
    assert same_weights(network.state_dict(), source)
    trial.advance()
    assert same_weights(network.state_dict(), source) == (tuning != "full")
    assert finish(run, trial).objective > 0.6
    assert same_weights(network.state_dict(), source) == (tuning == "frozen")
    assert run.best_model().predict(running()["counts"], session="a")["decoded/position"].shape == (2400, 2)
    assert "Fine-tuned" in run.record.notes[0]


def test_transfer_warns_of_other_bins_and_refuses_what_cannot_work(pretrained, moving, tmp_path):
    options = {"init_from": pretrained.folder, "data": {"a": running()}}
    run = new_run(tmp_path / "a", SPACE, overrides={"data.targets": "state", "data.bin_size": 0.1}, **options)
    assert "bins are 0.1 s long, but the starting weights were trained on bins of 0.05 s" in run.record.notes[1]
    with pytest.raises(InputError, match="looks at later bins"):
        new_run(tmp_path / "b", SPACE, overrides={"model.causal": True}, **options)
    with pytest.raises(InputError, match="is a decode run, which mtm can't use"):
        new_run(tmp_path / "c", tiny("mtm"), init_from=moving.folder)


def test_a_new_day_with_few_trials_and_a_new_class_keeps_the_old_classes_places(sides, tmp_path):
    data = {"b": choosing(2, trials=30, units=7, classes=("right", "up", "left"))}
    run = new_run(tmp_path, None, kind="train", init_from=sides.folder, data=data)
    trial, old = open_trial(run), shared_weights((best := sides.predictor()).task, best.module)["heads.0.linear.weight"]
    new = trial.loop.model.heads[0].linear.weight
    assert len(new) == 4 and (new[:3] == old).all()
    assert trial.loop.model.parts(0).targets[0].places.tolist() == [1, 2, 3]
    assert finish(run, trial).scores["balanced_accuracy"] > 0.6


def test_an_mtm_runs_outputs_are_probed_for_targets_named_afterwards(pretrained, tmp_path):
    space = with_overrides(pretrained.space, {"data.targets": "position"})
    sources = space.task_class.sources({"a": running()}, space.config())
    scores = probe(pretrained, with_targets(pretrained, space, sources, tmp_path))["decoding"]
    assert list(scores) == ["smoothed spikes", "rates", "denoised", "latents"]
    assert all(scores[source]["scores"]["r2"] > 0.7 for source in ("smoothed spikes", "denoised", "latents"))
    with pytest.raises(InputError, match="keeps the run's settings"):
        evaluate(pretrained, overrides={"data.bin_size": 0.1})
