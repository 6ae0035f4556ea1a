"""Ranking by stored test scores."""

import json
import shutil

import numpy as np
import pytest

from raytrain_neuro import compare_runs, load_run, score
from raytrain_neuro.cli.main import main
from raytrain_neuro.commands.ensembling import choose_ensemble, remove_ensemble
from raytrain_neuro.tasks.decode import baselines
from raytrain_neuro.training.config import Objective
from tests.local_run import local_evaluation, local_run
from tests.loops import TESTS
from tests.tasks.decode.behaviour import SPACE, running

SESSION = running(bins=1600, units=6)
EXAM = {"data": {"day": SESSION}, "overrides": {"data.targets": "position"}}


def scored(out, noise, **overrides):
    values = SESSION["position"] + np.random.default_rng(noise).normal(0, noise, (1600, 2))
    given = {"day": {"timestamps": (np.arange(1600) + 0.5) * 0.05, "position": values}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(baselines, "MOST_KALMAN_COLUMNS", 0)
        patch.setattr(baselines, "MOST_BAYESIAN_COLUMNS", 0)
        return score(given, data=EXAM["data"], overrides=EXAM["overrides"] | overrides, out=out, seconds=60 / noise)


def edit(folder, change):
    file = folder / "evaluation" / "summary.json"
    change(document := json.loads(file.read_text()))
    file.write_text(json.dumps(document))


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("leaderboard")
    for name, noise in (("good", 2), ("<b>poor", 12)):
        scored(folder / name, noise)
    return folder


def test_rows_keep_their_order_and_are_paired_as_gains_are(made, tmp_path):
    def become_the_ridge(document):
        ridge, first = document["baselines"]["ridge"], document["trials"][0]
        first["blocks"], first["scores"]["d2"]["mean"] = ridge["blocks"], ridge["scores"]["d2"]

    edit(shutil.copytree(made / "good", tmp_path / "copy"), become_the_ridge)
    table = compare_runs([made / "<b>poor", made / "good", tmp_path / "copy"], baselines=True).set_index("run")
    assert table.index.tolist() == ["<b>poor", "good", "copy", "ridge", "chance"]
    poor, good, copy, ridge, _ = (row for _, row in table.iterrows())
    assert good["rank"] == 1 and good.difference == 0 and good.seconds == 30 and table["rank"].count() == 3
    assert poor.low < poor.difference == pytest.approx(poor.test - good.test) and poor.high < 0
    paired = ["difference", "low", "high"]
    assert copy[paired].tolist() == pytest.approx(ridge[paired].tolist()) and 0 < ridge.validation < 1


def test_lower_can_be_better_and_other_exams_are_ranked_apart(made, tmp_path):
    for name, noise in (("far", 9), ("near", 3)):
        scored(tmp_path / name, noise, **{"search.objective": "distance", "model.causal": True})
    with pytest.warns(UserWarning, match="model.causal is false and true"):
        table = compare_runs([made / "good", tmp_path / "far", tmp_path / "near"])
    assert table.exam.tolist() == [1, 2, 2] and table["rank"].tolist() == [1, 2, 1] and table.high[1] < 0

    edit(tmp_path / "far", lambda document: document["exam"]["sessions"]["day"].update(splits="other"))
    with pytest.warns(UserWarning, match="session day has other splits"):
        assert compare_runs([tmp_path / "far", tmp_path / "near"])["rank"].tolist() == [1, 1]


def test_a_run_without_a_current_test_score_has_a_note_and_no_rank(tmp_path):
    run = local_run(tmp_path / "run", TESTS / "toy.yaml")

    def row():
        return compare_runs([run.folder]).iloc[0]

    assert "no test score. Run `evaluate`" in row().note and row().validation == run.winner().objective
    evaluation = local_evaluation(run, run.winner(), 2)[1]
    assert row()["rank"] == 1 and row().model == "trial 0, 2 seeds" and row().test == evaluation.scores["mean"][0]
    stored = run.files.test_scores.read_bytes()
    for change, note in [
        (lambda document: document["trials"][0].update(trial=3), "trial 3, which no longer leads"),
        (lambda document: document.update(valid=False, result="No claim can be made."), "No claim"),
        (lambda document: document.pop("exam"), "An earlier release"),
        (lambda document: document["trials"][0].pop("blocks"), "is damaged"),
    ]:
        run.files.test_scores.write_bytes(stored)
        edit(run.folder, change)
        assert note in row().note and row()[["rank", "test"]].isna().all()


def test_the_ensemble_is_ranked_until_it_changes(tmp_path, monkeypatch):
    monkeypatch.setattr("raytrain_neuro.commands.ensembling.mean_objectives", lambda _: dict.fromkeys(range(2), 1e9))
    run = local_run(tmp_path / "run", TESTS / "averaged_toy.yaml", [{}, {}])
    choose_ensemble(run, None)
    document = local_evaluation(run, run.winner(), 1)[1].document
    row = compare_runs([run.folder]).iloc[0]
    assert row.model == "ensemble of 2" and row.test == document["ensemble"]["scores"][row.metric]["mean"]
    remove_ensemble(run)
    assert "ensemble has changed" in compare_runs([run.folder]).note[0]


def test_a_labs_loop_joins_an_exam_once_it_is_scored(made, tmp_path):
    run = local_run(tmp_path / "loop", SPACE, **EXAM)
    space = run.record.space | {"task": "loop", "values": run.record.space["values"] | {"rank": 4}}
    changes = {"sessions": [], "space": space, "objective": Objective("val_loss", "min")}
    run.files.write(run.record.model_copy(update=changes))
    with pytest.warns(UserWarning, match="data of loop is unknown"):
        assert "with `score`" in compare_runs([made / "good", run.folder]).note[1]
    scored(load_run(run.folder), 1)
    row = compare_runs([made / "good", run.folder]).iloc[1]
    assert (row.task, row.exam, row.objective, row.metric, row["rank"]) == ("loop", 1, "val_loss", "d2", 1)
    assert row.score == run.winner().objective and row.validation > 0.99 and row.seconds == run.winner().seconds


def test_the_command_writes_a_page_and_replaces_no_other_file(made, tmp_path, capsys):
    page, old = tmp_path / "page.html", TESTS / "fixtures" / "format-1" / "mtm"
    words = ["compare", str(made / "<b>poor"), str(made / "good"), str(old), "--out", str(page)]
    assert main(words) == main(words) == 0
    printed, text = capsys.readouterr().out, page.read_text(encoding="utf-8")
    assert printed.index("good") < printed.index("<b>poor") and "ridge" in printed and "Exam 2: mtm" in printed
    assert "&lt;b&gt;poor" in text and "<b>" not in text and text.count("<img") == 2 and "made on test data" in text
    page.write_text("mine")
    assert main(words) == 2 and page.read_text() == "mine"
