"""Models that were trained elsewhere, on the exam that ours get."""

import json

import numpy as np
import pytest
import torch

from raytrain_neuro import InputError, compare_runs, score
from raytrain_neuro.cli.main import main
from raytrain_neuro.tasks.decode import baselines
from tests import simulated
from tests.local_run import local_evaluation, local_run
from tests.loops import tiny
from tests.tasks.decode.behaviour import SPACE, choosing, running, spikes_alone

SESSION = running(bins=1600, units=6)
TIMES = (np.arange(1600) + 0.5) * 0.05
TRUE = {"timestamps": TIMES, "position": SESSION["position"]}


@pytest.fixture(autouse=True)
def _only_the_quick_baselines(monkeypatch):
    monkeypatch.setattr(baselines, "MOST_KALMAN_COLUMNS", 0)
    monkeypatch.setattr(baselines, "MOST_BAYESIAN_COLUMNS", 0)


@pytest.fixture
def scored(tmp_path):
    def call(predictions, targets="position", session=SESSION, **options):
        options = {"out": tmp_path / "out", "overrides": {"data.targets": targets}} | options
        return score(predictions, data={"day": session}, progress=False, **options)

    return call


def mean(result, name="d2"):
    return result.scores.set_index("score")["mean"][name]


def test_a_runs_own_model_gets_the_scores_that_evaluate_gave_it(tmp_path, scored):
    run = local_run(tmp_path / "run", SPACE, data={"day": SESSION}, overrides={"data.targets": "position"})
    child, ours = local_evaluation(run, run.winner(), 1)
    model, session = child.best_model().module, run.record.sessions[0]
    theirs = scored({"day": lambda counts: model(counts, torch.ones(counts.shape[:2]), session)})

    assert theirs.document["exam"] == ours.document["exam"]
    assert mean(theirs) == pytest.approx(mean(ours), abs=0.01)
    assert theirs.validation["d2"] == pytest.approx(child.winner().objective, abs=0.01)
    assert theirs.document["baselines"]["ridge"]["blocks"] == ours.document["baselines"]["ridge"]["blocks"]
    assert compare_runs([run, tmp_path / "out"]).exam.tolist() == [1, 1]
    with pytest.raises(InputError, match="has its own data"):
        scored({"day": TRUE}, out=run)


def test_true_values_are_perfect_in_their_own_units(scored):
    names = ["position", "heading", "state"]
    turned = SESSION["heading"] - 360 * (np.arange(1600) % 2)
    result = scored({"day": TRUE | {"heading": turned, "state": SESSION["state"]}}, names)
    assert [mean(result, f"d2_{name}") for name in names] == pytest.approx([1, 1, 1], abs=1e-4)
    assert result.validation["d2"] == pytest.approx(1, abs=1e-4) and "state came as labels" in result.result
    assert "doesn't show that they come from the spikes" in result.result and "time-shifted" not in str(result.document)


def test_any_rate_and_order_will_do_and_a_list_is_seeds(scored, caplog):
    def at(times):
        return {
            "day": {
                "timestamps": times,
                "position": np.c_[*(np.interp(times, TIMES, one) for one in TRUE["position"].T)],
            }
        }

    result = scored([at(np.arange(0, 80, 0.01)[::-1]), at(np.arange(0.05, 80, 0.1))])
    values = result.document["trials"][0]["scores"]["d2"]["values"]
    assert len(values) == 2 and min(values) > 0.99 and result.null.p_value.item() < 0.05


def test_trials_take_labels_probabilities_or_only_some(scored):
    session = choosing(trials=60)
    chances = 0.1 + 0.7 * (session["side"][:, None] == np.unique(session["side"]))
    given = {"side": chances[::-1], "reward": session["reward"][::-1], "trials": np.arange(60)[::-1]}
    result = scored({"day": given}, ["side", "reward"], session)
    assert mean(result, "balanced_accuracy") == 1 and mean(result, "r2") == pytest.approx(1)
    assert mean(result, "d2_side") == pytest.approx(1 + np.log(0.8) / np.log(3))
    for wrong, message in [
        ({"side": np.arange(60) % 3}, "label 0, but this session's classes are '=no go'"),
        ({"side": 3 * chances}, "isn't probabilities"),
        ({"side": session["side"][:5], "trials": np.arange(5)}, "no finite prediction for .* trials of the test"),
    ]:
        with pytest.raises(InputError, match=message):
            scored({"day": wrong}, "side", session)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"dya": TRUE}, "there is no 'dya'"),
        ({}, "no predictions for day"),
        ({"day": TRUE | {"timestamps": TIMES * 1000 + 1e6}}, "must be seconds on the recording's clock"),
        ({"day": {key: one[TIMES % 2 < 1.5] for key, one in TRUE.items()}}, "no finite prediction"),
        ({"day": {"timestamps": TIMES.repeat(2), "position": np.tile([[1, 1], [np.nan, 1]], (1600, 1))}}, "no finite"),
        ({"day": TRUE | {"position": TRUE["position"].T}}, r"must be \(1600, 2\)"),
        ({"day": TRUE | {"speed": TIMES}}, "'speed' isn't among data.targets"),
        (lambda counts: counts[..., :2] * np.nan, "isn't finite"),
        (lambda counts: counts, r"has shape .* a value for each bin"),
    ],
)
def test_what_would_leave_bins_unscored_is_refused(scored, tmp_path, given, message):
    with pytest.raises(InputError, match=message):
        scored(given)
    assert not (tmp_path / "out").exists()


def test_the_usual_course_of_a_trial_is_seldom_taken_for_a_signal(scored):
    course, p_values = np.tile(np.exp(-((np.arange(20) - 3) ** 2) / 2), 80), []
    for random in map(np.random.default_rng, range(4)):
        session, times = simulated.bump_in_each_trial(random), (np.arange(1600) + 0.5) * simulated.BIN_SIZE
        result = scored(
            {"day": {"timestamps": times, "label": course + random.normal(0, 0.01, 1600)}}, "label", session
        )
        p_values.append(result.null.p_value.item())
        assert mean(result) > 0.8
    assert np.median(p_values) > 0.1


def test_a_masked_model_never_sees_a_hidden_count(scored):
    seen = []

    def network(counts, hidden, session, mode):
        seen.append(counts[hidden].abs().sum())
        return counts.zero_()

    options = {"session": spikes_alone(running(bins=400, units=6)), "space": tiny("mtm"), "overrides": {}}
    result = scored(network, **options)
    assert seen and not any(seen) and mean(result, "bps") < 0 and result.validation and len(result.gains)
    with pytest.raises(InputError, match="hidden counts must never"):
        scored({"day": TRUE}, **options)


def test_the_command_reads_files_and_replaces_only_its_own(tmp_path, capsys):
    np.savez(tmp_path / "day.npz", **SESSION)
    np.savez(tmp_path / "made.npz", session="day", **TRUE)
    words = ["score", str(tmp_path / "made.npz"), "--data", str(tmp_path / "day.npz"), "--out", str(tmp_path / "out")]
    assert main([*words, "--set", "data.targets=position"]) == 0
    assert "The predictions follow position" in capsys.readouterr().out
    assert main([*words, "--set", "train.epochs=3"]) == 2 and "changes no score" in capsys.readouterr().err
    (file := tmp_path / "out/evaluation/summary.json").write_text(json.dumps({"mine": 1}))
    assert main([*words, "--set", "data.targets=position"]) == 2 and json.loads(file.read_text()) == {"mine": 1}
