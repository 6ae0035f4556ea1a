"""A lab's task that can predict gets all that a built-in one does."""

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.metrics import roc_auc_score

from raytrain_neuro import InputError, evaluate, load_run, plots, predict, report
from raytrain_neuro.commands.ensembling import choose_ensemble
from raytrain_neuro.commands.scoring import seed_run
from raytrain_neuro.inference.predictor import Predictor
from raytrain_neuro.training import checkpoint
from tests.local_run import local_evaluation, local_run, new_run, open_trial, trained
from tests.loops import TESTS, make_loop, same_weights
from tests.training.labs_tasks import DATA, SCHEDULERS, labelled

SPACE, VAL = TESTS / "training/labs_tasks.yaml", slice(120, 160)
EXAMPLE = TESTS.parent / "examples/own_task.yaml"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    trials = [{"model.width": width, "train.seed": seed} for seed in (0, 1) for width in (4, 6, 8)]
    settings = {"search.objective": "pearson", "train.base_lr": 0.2}  # Noisy members gain much from averaging.
    run = local_run(tmp_path_factory.mktemp("run"), SPACE, trials, data=DATA, overrides=settings)
    assert "The ensemble of" in choose_ensemble(run, None)
    return load_run(run.folder, trusted=True)


@pytest.mark.parametrize("ensemble", [False, True])
def test_what_is_scored_is_what_is_delivered(run, ensemble, tmp_path):
    scores = run.ensemble["by_session"] if ensemble else run.winner().by_session
    written = np.load(predict(run, data=DATA, out=tmp_path, ensemble=ensemble)[0])["label"]
    guesses, truths = run.predictor(ensemble=ensemble).apply("a", x=DATA["a"]["x"])["label"], DATA["a"]["label"][VAL]
    np.testing.assert_allclose(written, guesses, rtol=1e-5)
    oracles = {
        "auroc": roc_auc_score(truths, guesses[VAL]),
        "pearson": stats.pearsonr(truths, guesses[VAL])[0],
        "spearman": stats.spearmanr(truths, guesses[VAL])[0],
    }
    assert scores["a"] == pytest.approx(oracles, abs=1e-4)


def test_an_ensemble_is_the_mean_of_its_members_predictions(run):
    records = {record.number: record for record in run.ranking()}
    each = [Predictor(*trained(run, records[number])).apply("b", x=DATA["b"]["x"]) for number in run.ensemble["trials"]]
    together = run.predictor().apply("b", x=DATA["b"]["x"])
    np.testing.assert_allclose(
        together["label"], np.average([one["label"] for one in each], 0, run.ensemble["weights"]), rtol=1e-5
    )
    np.testing.assert_array_equal(together["embedding"], each[0]["embedding"])
    with pytest.raises(InputError, match="no column y"):
        run.predictor().apply("b", y=DATA["b"]["x"])


def test_folds_test_each_row_once_and_never_those_that_chose_the_settings(run):
    child, result = local_evaluation(run, run.winner(), 2, folds=4, data=DATA)
    tested = [data.read("test")["x"][:, 0] for data in child.store() if data.session.id == "a"]
    assert sorted(np.concatenate(tested)) == sorted(np.delete(DATA["a"]["x"][:, 0], VAL))
    for data in child.store():
        assert not set(data.read("train")["x"][:, 0]) & set(data.read("test")["x"][:, 0])
        np.testing.assert_array_equal(data.read("val")["x"], DATA[data.session.id]["x"][VAL])
    assert result.document["valid"] and result.document["ensemble"]["scores"]["auroc"]["mean"] > 0.8
    assert "cross-validated in 4 folds" in report(run).read_text(encoding="utf-8")


def test_noise_scores_as_noise_in_folds(tmp_path):
    noise = {name: labelled(seed, 12, strength=0) for seed, name in enumerate("abc")}
    run = local_run(tmp_path, SPACE, data=noise, overrides={"train.epochs": 6})
    scores = local_evaluation(run, run.winner(), 1, folds=4, data=noise)[1].scores.set_index("score")["mean"]
    assert abs(scores["auroc"] - 0.5) < 0.08


def test_transfer_finds_each_sessions_own_layers(run, tmp_path):
    data = {"new": labelled(5, 7), "b": DATA["b"], "other": labelled(6, 3)}
    old = run.best_model(ensemble=False)
    new = open_trial(new_run(tmp_path, None, kind="train", init_from=run.folder, trusted=True, data=data)).loop.model
    assert same_weights(new.shared.state_dict(), old.shared.state_dict())
    assert same_weights(new.inputs["b"].state_dict(), old.inputs["b"].state_dict())


def test_it_has_a_figure_and_a_methods_paragraph(run):
    assert plots.predictions(run).axes
    text = report(run).read_text(encoding="utf-8")
    assert "with Adam at a learning rate of 0.2" in text and "auroc (BinaryAUROC)" in text


@pytest.mark.parametrize("name", list(SCHEDULERS)[2:])
def test_any_scheduler_runs_as_at_home_and_resumes(cache, name):
    settings = {"model.scheduler": name, "train.log_every_steps": 1, "train.restore_best": False}
    whole, first, resumed = (make_loop(cache, SPACE, settings, DATA) for _ in range(3))
    optimiser = torch.optim.Adam([torch.zeros(1, requires_grad=True)], 0.03)
    scheduler, expected = SCHEDULERS[name](optimiser, whole.task), []
    for step in range(1, whole.total_steps + 1):
        expected.append(optimiser.param_groups[0]["lr"])
        optimiser.step()
        if name not in ("milestones", "plateau") or step % whole.steps_per_epoch == 0:
            scheduler.step(*[0.5] * (name == "plateau"))
    assert [row["step/lr"] for row in whole.run().history] == pytest.approx(expected) and len(set(expected)) > 2
    while first.step < 11:
        first.advance()
    resumed.load_state_dict(checkpoint.loads(checkpoint.dumps(first.state_dict())))
    assert same_weights(resumed.run().model.state_dict(), whole.model.state_dict())


@pytest.mark.parametrize(("key", "value"), [("train.lr_schedule", "onecycle"), ("train.warmup_steps", 5)])
def test_our_schedule_is_refused_beside_a_scheduler(cache, key, value):
    with pytest.raises(InputError, match=f"has its own scheduler, so {key}"):
        make_loop(cache, SPACE, {"model.scheduler": "cosine", key: value}, DATA)


def test_the_example_is_cross_validated_and_predicts_counts_of_any_length(tmp_path):
    run = local_run(tmp_path, EXAMPLE, overrides={"train.epochs": 1, "train.base_lr": 0.01})
    written = np.load(predict(run)[0])
    given = run.predictor().apply(run.record.sessions[0].id, counts=written["counts"][:37])
    assert given["velocity"].shape == (37, 2)
    assert local_evaluation(run, run.winner(), 1, folds=2)[1].scores.set_index("score")["mean"]["r2"] > 0.3


def with_task(folder, name):
    (folder / "space.yaml").write_text(f"extends: {SPACE}\ntask: {SPACE.with_suffix('.py')}:{name}\n")
    return folder / "space.yaml"


@pytest.mark.parametrize(("name", "averaged"), [("ThroughAHelper", True), ("ReachingIn", False)])
def test_an_ensemble_is_made_only_where_it_can_be_scored_and_delivered(tmp_path, name, averaged):
    trials, settings = (
        [{"train.seed": seed} for seed in range(4)],
        {"search.objective": "pearson", "train.base_lr": 0.2},
    )
    run = local_run(tmp_path / "run", with_task(tmp_path, name), trials, data=DATA, overrides=settings)
    assert ("The ensemble of" if averaged else "reaches into its network") in choose_ensemble(run, None)
    assert run.predictor().apply("a", x=DATA["a"]["x"])["label"].shape == (200,)
    assert ("ensemble" in local_evaluation(run, run.winner(), 2, folds=2, data=DATA)[1].document) == averaged


def test_a_text_column_is_scored_by_the_tasks_classes(tmp_path):
    run = local_run(tmp_path / "run", with_task(tmp_path, "Words"), data=DATA)
    assert run.winner().objective > 0.8
    assert "a learning rate of 0.05 or 0.02" in run.predictor().task.methods().text


def test_folds_of_rows_need_a_declaration_and_enough_rows(run):
    with pytest.raises(InputError, match="--independent-rows"):
        evaluate(run, folds=3, data=DATA)
    with pytest.raises(InputError, match="too few rows"):
        seed_run(run, run.winner(), 1, run.cache_entries()[:2], folds=2)


def test_a_plateau_scheduler_must_watch_the_monitors_direction(cache):
    with pytest.raises(InputError, match='needs mode="max"'):
        make_loop(cache, SPACE, {"model.scheduler": "wrong_way"}, DATA)
