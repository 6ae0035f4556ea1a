"""Nothing but spikes may carry a label to a score. benchmarks/calibration.py is the large version."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import calibration
from raytrain_neuro import predict, report
from raytrain_neuro.commands.evaluate import probe
from raytrain_neuro.data.seeds import keyed_generator
from raytrain_neuro.data.session import SPLITS
from raytrain_neuro.data.spikes import Target, correlation_time, holding_out, layout, unobserved
from raytrain_neuro.data.spikes.holding_out import Stretches
from raytrain_neuro.decoding.estimates import decoding_scores
from raytrain_neuro.decoding.null_test import shift_p_value, shifted_correlations
from raytrain_neuro.metrics.decoding import BalancedAccuracy, Regression
from raytrain_neuro.training.exam import Exam
from tests import simulated
from tests.local_run import local_evaluation, local_run
from tests.loops import tiny
from tests.tasks.decode.behaviour import LEARNING, SPACE, running
from tests.tasks.decode.test_decode_data import prepared

SHARES = {"val": 0.1, "test": 0.15}


def evaluated(folder, *sessions, folds=None, **overrides):
    data = calibration.named(list(sessions))
    run = local_run(folder, calibration.SPACE, data=data, kind="train", overrides=overrides, baselines=True)
    return run, local_evaluation(run, run.winner(), 1, folds, data)[1]


def tuned(seed, labels, effect=0.5):
    return simulated.trials(np.random.default_rng(seed), labels, simulated.tuned(labels, effect))


def test_every_kind_of_null_seldom_gives_a_claim(tmp_path):
    results = [
        case(keyed_generator("test", name), tmp_path / str(n))
        for n, (name, case) in enumerate(calibration.NULLS.items())
    ]
    assert sum(one["claimed"] for one in results) <= 2 and sum(one["abstained"] for one in results) <= 4
    assert np.mean([one["accuracy"] for one in results if one["accuracy"] is not None]) < 0.57


@pytest.mark.parametrize("labels", [simulated.coins, simulated.blocks, lambda random: simulated.slow(random, 600)])
def test_the_shift_test_holds_its_level_where_a_linear_decoder_reads_drift(labels):
    p_values = []
    for seed in range(100):
        random = np.random.default_rng(seed)
        truths = labels(random)
        classes = truths if truths.dtype.kind == "i" else np.zeros(len(truths), int)
        splits = Stretches(classes, 10, targets=[truths[:, None] * 1.0]).assign(SHARES, (seed,))
        activity, train, test = simulated.drift(random, len(truths)), splits == 0, np.flatnonzero(splits == 2)
        weights = np.linalg.lstsq(activity[train] - activity[train].mean(0), truths[train])[0]
        known = np.where(splits >= 0, truths, np.nan)[:, None]
        p_values.append(shift_p_value([[shifted_correlations(known, test, activity[test] @ weights[:, None])]]))
    assert np.mean(np.array(p_values) < 0.05) <= 0.11 and 0.4 < np.mean(p_values) < 0.65


def test_a_real_effect_is_found_in_blocks_and_the_report_says_so(tmp_path):
    run, result = evaluated(tmp_path, tuned(0, simulated.blocks(np.random.default_rng(0), 600, 10, 40)))
    assert result.null.p_value.item() < 0.01 and "label is decoded better than chance (p = " in result.result
    assert result.gains.query("baseline == 'chance' and score == 'balanced_accuracy'").gain.item() > 0.3
    page = report(run).read_text(encoding="utf-8")
    assert result.result in page and "95% interval for more data from this session" in page and "Harris" in page


@pytest.mark.parametrize("make", [simulated.trial_length, simulated.padded_with_nan])
@pytest.mark.parametrize("data", [{}, {"window": 0.3}, {"align_to": "start", "align_window": [0, 0.3]}])
def test_every_trial_that_a_model_sees_has_one_length(cache, make, data):
    session = prepared(cache, make(np.random.default_rng(0)), targets="label", **data)
    for split in SPLITS:
        assert session.read(split)["recorded"].all() and set(session.extent(split).lengths) == {session.session.window}


def test_predict_reads_no_more_of_a_trial_than_training_did(tmp_path):
    session = simulated.padded_with_nan(np.random.default_rng(0))
    run = local_run(tmp_path, calibration.SPACE, data={"a": session}, kind="train")
    whole = np.load(predict(run, data={"a": session}, out=tmp_path / "out")[0])["probabilities/label"]
    first = run.best_model().predict(session["counts"][:, :2], session="a")["probabilities/label"]
    longer = run.best_model().predict(np.nan_to_num(session["counts"]), session="a")["probabilities/label"]
    np.testing.assert_allclose(whole, first, atol=1e-5)
    np.testing.assert_allclose(longer, first, atol=1e-5)


@settings(max_examples=30)
@given(st.integers(0, 10**6), st.integers(500, 1500))
def test_no_block_is_on_both_sides_of_the_test_split(seed, trials):
    labels = simulated.blocks(np.random.default_rng(seed), trials)
    stretches = Stretches(labels, 10, targets=[labels[:, None] * 1.0])
    splits, numbers = stretches.assign(SHARES, (seed,)), np.cumsum(np.diff(labels, prepend=0) != 0)
    assert set(labels[splits == 0]) == set(labels[splits == 2]) == {0, 1}
    for one in (splits, *(stretches.fold(splits == 1, fold, 10) for fold in range(10))):
        assert not set(numbers[one == 0]) & set(numbers[one == 2])
        distance = np.abs(np.flatnonzero(one == 0)[:, None] - np.flatnonzero(one == 2)).min()
        assert distance > 0.45 * correlation_time(labels[:, None] * 1.0)


@pytest.mark.parametrize("labels", [np.arange(200) // 100, np.arange(200) // 25, np.linspace(0, 1, 200)])
def test_too_few_blocks_is_the_result(tmp_path, labels):
    run, result = evaluated(tmp_path, tuned(0, labels))
    assert result.result.startswith("No claim can be made") and "too few independent blocks" in result.result
    assert result.scores.empty and result.gains.empty and result.null.empty
    assert "no claim" in report(run).read_text(encoding="utf-8")


def test_chance_knows_what_the_order_of_the_trials_gives_away(tmp_path):
    run, _ = evaluated(tmp_path, simulated.NULLS["trials sorted by class"](np.random.default_rng(0)))
    assert run.baselines["chance"]["scores"]["balanced_accuracy"] > 0.9


def test_chance_knows_a_signals_course_through_a_trial(tmp_path):
    _, result = evaluated(tmp_path, simulated.share_of_the_trial(np.random.default_rng(0)))
    assert result.document["baselines"]["chance"]["scores"]["r2"] > 0.75


@pytest.mark.parametrize(("labels", "level"), [(np.arange(300) % 2, 0.01), (np.arange(400) // 10 % 2, 0.05)])
def test_an_effect_is_found_in_a_fixed_cycle(tmp_path, labels, level):
    assert evaluated(tmp_path, tuned(0, labels))[1].null.p_value.item() < level


@pytest.mark.parametrize("null", simulated.NULLS_FOR_AN_LSTM.values())
def test_what_a_network_gets_from_a_windows_edges_counts_as_chance(tmp_path, null):
    _, result = evaluated(tmp_path, null(np.random.default_rng(0)), **calibration.LSTM)
    score = result.scores.set_index("score")["mean"]["r2"]
    assert score > 0 and result.document["baselines"]["chance"]["scores"]["r2"] > score - 0.02
    assert result.null.p_value.item() > 0.05


def test_gaps_are_not_filled_where_they_follow_the_label(cache):
    session = simulated.units_missing_by_label(random := np.random.default_rng(0))
    kept = prepared(cache, session, targets="label").session
    assert unobserved.FILL_NOTE not in kept.notes and sum(kept.rows.values()) < 150
    session["trials/label"] = random.permutation(session["trials/label"])
    assert unobserved.FILL_NOTE in prepared(cache, session, targets="label").session.notes


def test_copies_of_one_session_are_no_more_evidence_than_one(tmp_path):
    session = tuned(3, simulated.coins(np.random.default_rng(0), 120), 0.1)
    probes = [session | {"counts": np.roll(session["counts"], n, 2)} for n in range(4)]
    one, four = (
        evaluated(tmp_path / str(n), *probes[:n], folds=2, **{"data.keep_duplicates": True, "data.val_fraction": 0})[1]
        for n in (1, 4)
    )
    assert four.null.p_value.item() > one.null.p_value.item() / 5


def test_a_class_that_lies_in_one_fold_is_not_scored_there(tmp_path):
    labels = np.r_[np.full(60, 2), simulated.blocks(np.random.default_rng(0), 600, 10, 40)]
    _, result = evaluated(tmp_path, tuned(0, labels, 1), folds=3)
    assert result.null.p_value.item() < 0.01 and result.scores.set_index("score")["mean"]["balanced_accuracy"] > 0.9


def test_a_tiny_session_takes_no_baseline_from_the_others(tmp_path):
    sessions = tuned(0, simulated.coins(np.random.default_rng(0))), tuned(1, np.array([0, 1, 1, 0]))
    data, overrides = calibration.named(list(sessions)), {"data.target_kinds": "class"}
    assert set(calibration.evaluated(tmp_path, data, overrides=overrides)[1]["baselines"]) == {
        "logistic regression",
        "chance",
    }


def test_a_session_that_cannot_tell_is_left_out_of_the_others_scores(tmp_path):
    _, result = evaluated(
        tmp_path, tuned(0, simulated.coins(np.random.default_rng(0))), tuned(1, np.arange(200) // 100)
    )
    assert set(result.by_session.session) == {"day0"} and "Left out: day1" in result.result


def test_splits_that_leak_support_no_claim_whatever_made_them(tmp_path, monkeypatch):
    """As those of stored runs do."""
    random = np.random.default_rng(0)
    monkeypatch.setattr(holding_out.Stretches, "assign", lambda *_: None)
    assert (
        "splits interleave" in evaluated(tmp_path / "a", simulated.trials(random, simulated.blocks(random)))[1].result
    )
    monkeypatch.undo()
    monkeypatch.setattr(layout, "_first_bins", lambda rows, *_: rows)
    assert "differ in length" in evaluated(tmp_path / "b", simulated.padded_with_nan(random))[1].result


def test_a_pooled_score_gains_nothing_from_which_session_it_is():
    truths = [offset + torch.randn(500, 1, generator=torch.Generator().manual_seed(0)) for offset in (0, 100)]
    metrics = [Regression(1) for _ in truths]
    for metric, values in zip(metrics, truths, strict=True):
        metric.update(values.mean().expand_as(values), values)
    targets = [{"x": Target(kind="continuous", per_trial=True)}] * 2
    assert decoding_scores(targets, [{"x": one} for one in metrics])["pooled_r2"] == pytest.approx(0, abs=1e-6)
    guess = BalancedAccuracy(2)
    guess.update(torch.full((2, 2), 0.5), torch.eye(2))
    targets = [{"x": Target(kind="class", per_trial=True, classes=list(one))} for one in ("ab", "cd")]
    assert decoding_scores(targets, [{"x": guess}] * 2)["pooled_d2"] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("causal", [True, False])
def test_the_test_score_is_that_of_what_predict_gives(tmp_path, causal):
    data, settings = {"a": running()}, LEARNING | {"data.targets": "position", "model.causal": causal}
    run = local_run(tmp_path, SPACE, data=data, overrides=settings | {"model.smoothing": 0.3, "train.epochs": 20})
    child, result = local_evaluation(run, run.winner(), 1)
    stored = np.load(predict(child, data=data, out=tmp_path / "out")[0])
    errors = np.linalg.norm(stored["decoded/position"] - stored["signals/position"], axis=1)
    distance = result.scores.set_index("score")["mean"]["distance"]
    assert distance == pytest.approx(errors[stored["split"] == "test"].mean(), rel=0.03)
    task, model = (best := child.predictor()).task, best.module
    validation = Exam(task, child.store(), "val").score(model).overall["distance"]
    assert validation == pytest.approx(errors[stored["split"] == "val"].mean(), rel=0.03 if causal else 0.1)


@pytest.mark.parametrize("null", ["trials padded with NaN", "blocks of 20 to 100 trials"])
def test_decoding_from_an_mtm_runs_outputs_is_not_fooled_either(tmp_path, null):
    data = {"a": simulated.NULLS[null](np.random.default_rng(0))}
    settings = {"data.bin_size": 0.1, "data.targets": "label", "data.test_fraction": 0.3, "train.epochs": 1}
    run = local_run(tmp_path, tiny("mtm"), data=data, overrides=settings)
    found = probe(run, run.prepared())
    if null.startswith("blocks"):
        assert "decoding" not in found and "aren't independent" in found["decoding_result"]
    else:
        assert all(one["scores"]["balanced_accuracy"] < 0.68 for one in found["decoding"].values())
        assert found["decoding"]["smoothed spikes"]["null"]["label"]["p_value"] > 0.05


@pytest.mark.parametrize(
    ("path", "target"),
    [
        ("head-direction/A2929-200711.nwb", "ry"),
        ("perich2018/c_20131023_center_out_reaching.h5", "cursor/vel"),
        ("ratgps/R2192.npz", "position"),
    ],
)
def test_real_effects_beat_the_null_even_with_a_small_model(real_data, tmp_path, path, target):
    data, overrides = [real_data / path], {"data.targets": target, "train.batch_size": 16, "train.input_l2": 0}
    run = local_run(tmp_path, calibration.SPACE, data=data, kind="train", overrides=overrides)
    (first,) = local_evaluation(run, run.winner(), 1, None, data)[1].document["trials"]
    assert first["null"][target]["p_value"] < 0.01
