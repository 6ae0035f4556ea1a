import base64
import html
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import raytrain_neuro
from raytrain_neuro.cli.main import main
from raytrain_neuro.config.space import Dimension
from raytrain_neuro.reports import write_report
from raytrain_neuro.runs.records import TrialRecord
from tests.browser import visit
from tests.local_run import end_at_once, local_evaluation, local_run, new_run, open_trial

TESTS = Path(__file__).parents[1]
TOY = TESTS / "toy.yaml"
PLOTS = set(raytrain_neuro.plots.__all__) - {"compare"}
SESSIONS = ["<img src=x onerror=alert(1)>", "=1+1 $\\frac{a$ {{7*7}}", "_神経\x1b[31m"]
REGIONS = ["</svg><script>", "$^$ & =A1"]


def report(run, **options):
    text = raytrain_neuro.report(run, **options).read_text(encoding="utf-8")
    assert "be drawn" not in text
    return text


def figures(text):
    """By id, the texts in each figure that was drawn."""
    found = re.findall(r'<figure id="(\w+)"[^>]*>\s*<h3>[^<]*</h3>\s*<img [^>]*base64,([^"]*)"', text)
    return {name: list(ElementTree.fromstring(base64.b64decode(svg)).itertext()) for name, svg in found}


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    random = np.random.default_rng(0)
    data = {name: {"counts": random.poisson(1, (20, 10, 6)), "regions": REGIONS * 3} for name in SESSIONS}
    out = tmp_path_factory.mktemp("report") / "<b>my run's"
    trials = [{"train.base_lr": rate} for rate in (1e-4, 3e-4, 5e-4, 1e-3, 3e-3)]
    run = local_run(out, TESTS / "tiny" / "mtm.yaml", trials, data=data, baselines=True)
    return run, report(run)


def test_a_search_has_every_figure_and_a_command_that_a_shell_reads_back(hostile):
    run, text = hostile
    assert set(figures(text)) >= PLOTS
    command = shlex.split(html.unescape(re.search(r'<pre id="command">(.*?)</pre>', text)[1]))
    first = [word for word in run.record.command if word not in ("--out", str(run.folder))]
    assert command == [*first, "--trials", str(run.stored_space.search.trials)]
    assert f"torch&nbsp;{run.record.versions['torch']}" in text
    assert f"{run.winner().objective:.4f}" in text


def test_names_stay_text_in_the_page_and_its_figures(hostile):
    _, text = hostile
    assert not re.search("<script|<img src=x|<b>|\x1b", text)
    drawn = figures(text)
    assert {SESSIONS[0], SESSIONS[1], "_神経\\x1b[31m"} <= set(drawn["scores_by_session"])
    assert set(REGIONS) <= set(drawn["predictions"])


@pytest.mark.skipif(not shutil.which("chromium"), reason="there is no chromium on PATH")
def test_a_browser_shows_it_with_no_error_or_outside_request(hostile, tmp_path):
    run, _ = hostile
    probe = "[[...document.images].map(image => image.naturalWidth), document.body.textContent]"
    seen = visit(run.files.report.local, probe, tmp_path / "profile")
    widths, text = seen.value
    assert len(widths) == len(PLOTS) + 3 and all(widths)
    assert all(name in text for name in (*SESSIONS[:2], *REGIONS, run.folder.name))
    assert seen.messages == []
    assert [address for address in seen.requests if not address.startswith("data:")] == [
        run.files.report.local.as_uri()
    ]

    (tmp_path / "faulty.html").write_text('<!doctype html><img src="absent.png">')
    control = visit(tmp_path / "faulty.html", "1", tmp_path / "other-profile")
    assert control.messages and control.requests[-1].endswith("absent.png")


@pytest.mark.parametrize("task", ["vision", "cells", "snn"])
def test_every_task_shows_its_predictions(task, tmp_path):
    run = local_run(tmp_path / "run", TESTS / "tiny" / f"{task}.yaml", kind="train")
    assert set(figures(report(run))) >= {"best_score", "learning_curves", "scores_by_session", "predictions"}


def test_it_warns_of_an_edge_and_a_better_baseline_but_not_of_the_ceiling(tmp_path):
    run = local_run(tmp_path / "run", TOY, [{"train.base_lr": 1e-4}, {"train.base_lr": 0.1}])
    errors = {"ceiling": 0.0, "oracle": 0.001, "poor": 99.0}
    run.files.baselines.local.write_text(
        json.dumps({n: {"scores": {"error": e}, "by_session": {}} for n, e in errors.items()})
    )
    listed = re.search(r'<ul id="cautions">(.*?)</ul>', html.unescape(report(run)))[1]
    assert "loses to the baseline “oracle”" in listed and "train.base_lr (0.1) is at the high edge" in listed
    assert listed.count("<li>") == 2


@pytest.mark.parametrize(("status", "said"), [("running", "isn't finished"), ("interrupted", "cut 1 trial short")])
def test_a_trial_that_was_cut_short_is_told_from_a_running_one(tmp_path, status, said):
    run = new_run(tmp_path / "run", TOY)
    run.files.trial(0).write(TrialRecord(number=0, params={}, status=status))
    assert said in re.search(r'<ul id="cautions"><li>(.*?)</li>', html.unescape(report(run)))[1]


@pytest.mark.parametrize(
    ("dimension", "value", "side"),
    [
        ({"low": 1e-4, "high": 1, "log": True}, 1.2e-4, "low"),
        ({"low": 1e-4, "high": 1, "log": True}, 1e-2, None),
        ({"low": 0, "high": 0.3}, 0.001, None),
        ({"low": 2, "high": 8, "integer": True}, 8, "high"),
        ({"low": 1, "high": 2, "integer": True}, 2, None),
        ({"choices": [64, 16, 32]}, 64, "high"),
        ({"choices": [16, 32]}, 32, None),
        ({"choices": ["a", None, 3]}, 3, None),
    ],
)
def test_edges(dimension, value, side):
    assert Dimension(**dimension).edge(value) == side


def test_a_run_from_its_start_through_failures_to_a_trial_in_progress(tmp_path):
    run = new_run(tmp_path / "run", TOY)
    assert "No trial has started" in report(run)
    for status, cause in (("failed", "<i>it broke"), ("failed", "<i>it broke"), ("diverged", "the loss is NaN")):
        end_at_once(run, status, cause)
    text = report(run)
    assert "No trial has given a model" in text and not figures(text)
    assert "<td>0, 1</td><td>failed</td><td>&lt;i&gt;it broke</td>" in text and "the loss is NaN" in text
    open_trial(run).advance()
    with run.files.trial(3).history_file.local.open("a") as history:
        history.write('{"epoch": 2, "val/err')
    text = report(run)
    assert "1 trial running" in text and "running" not in figures(text)["learning_curves"]
    assert "predictions" in figures(text)


def test_no_validation_data(tmp_path):
    text = report(local_run(tmp_path / "run", TOY, kind="train", overrides={"data.val_rows": [0, 0, 0]}))
    assert "the score is the training loss" in text
    assert set(figures(text)) == {"best_score", "learning_curves"}


def test_a_moved_run_needs_trust_and_its_prepared_data_only_for_predictions(tmp_path, capsys):
    local_run(tmp_path / "run", TOY, kind="train")
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    assert "predictions" in figures(report(moved, trusted=True))
    assert main(["report", str(moved)]) == 0
    assert "pass --trust" in Path(capsys.readouterr().out.strip()).read_text(encoding="utf-8")
    shutil.rmtree(moved / "cache")
    text = report(moved, trusted=True)
    assert "prepared data is gone" in text and "scores_by_session" in figures(text)


def test_test_results_appear_once_they_exist(tmp_path):
    run = local_run(tmp_path / "run", TOY, kind="train")
    _, result = local_evaluation(run, run.winner(), 2)
    error, gain, text = result.scores.iloc[0], result.gains.iloc[0], report(run)
    assert f"{error['mean']:.4f} ± {error['sd']:.4f}" in text
    assert f"{gain['low']:.4f} to {gain['high']:.4f}" in text
    result.path.write_text("{")
    assert "is damaged" in report(run)


def test_many_sessions_are_drawn_by_rank_and_all_listed(tmp_path):
    run = local_run(tmp_path / "run", TOY, kind="train")
    winner, first = run.winner(), run.record.sessions[0]
    more = [first.model_copy(update={"id": f"day{number}"}) for number in range(398)]
    winner.by_session |= {session.id: {"error": number / 100} for number, session in enumerate(more)}
    run.files.trial(0).write(winner)
    run.files.write(run.record.model_copy(update={"sessions": run.record.sessions + more}))
    text = report(run.folder)
    assert "400 sessions, best first" in figures(text)["scores_by_session"]
    assert "<td>day397</td>" in text


def test_a_failure_never_ends_a_search_but_the_command_raises_it(tmp_path, caplog):
    run = new_run(tmp_path / "run", TOY)
    run.files.report.local.mkdir()
    write_report(run)
    assert "The report is incomplete" in caplog.text
    with pytest.raises(OSError):
        raytrain_neuro.report(run)


def test_nothing_is_written_in_the_home_folder(hostile, tmp_path):
    kept = {key: value for key, value in os.environ.items() if not key.startswith(("MPL", "XDG_"))}
    command = [sys.executable, "-m", "raytrain_neuro", "report", hostile[0].folder]
    done = subprocess.run(command, env=kept | {"HOME": str(tmp_path)}, capture_output=True, text=True, check=True)
    assert (done.stderr, list(tmp_path.iterdir())) == ("", [])


@pytest.mark.parametrize(("fraction", "offered"), [(0, False), (0.1, True)])
def test_evaluation_is_offered_only_with_a_test_split(tmp_path, fraction, offered):
    run = new_run(tmp_path, Path(__file__).parents[1] / "tiny/mtm.yaml", overrides={"data.test_fraction": fraction})
    assert ("raytrain-neuro evaluate" in report(run)) == offered
