"""A user's mistake exits 2 with one message, before Ray starts, and leaves nothing behind."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

from raytrain_neuro.cli.main import main
from raytrain_neuro.cluster.connection import connected
from tests.cluster.live import free_port
from tests.local_run import local_run
from tests.loops import TOY


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("raytrain_neuro.commands.tune.connected", lambda *_: pytest.fail("Ray was started"))
    (tmp_path / "broken.npz").write_bytes(b"PK\x03\x04 cut short")
    (tmp_path / "bad.yaml").write_text("task: mtm\ntrain: {epoch: 3}")


def everything(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("tune --space mtm --data nowhere", "nowhere"),
        ("tune --space mtm --data broken.npz", "broken.npz"),
        ("tune --space bad.yaml", "Did you mean train.epochs?"),
        ("tune --space mtn", "mtm"),
        ("tune --space mtm --set epochs", "KEY=VALUE"),
        ("tune --space mtm --trials 0", "trials"),
        ("tune --space mtm --time-budget -5", "time_budget"),
        ("tune --space mtm --workers 0", "--workers"),
        ("tune --space mtm --resume", "--out"),
        ("tune --space mtm --out bad.yaml", "can't be written"),
        ("tune --space mtm --threads 0", "--threads"),
        ("tune --space mtm --log-to comet", "wandb"),
        ("tune --space mtm --out ftp://host/run", "ftp:// isn't a known kind of storage"),
        ("tune --space mtm --cache-dir hdfs://cache", "hdfs://"),
        ("tune --space mtm --data https://host/a.nwb", "https://"),
        ("tune --space mtm --out s3://key:secret@bucket/run", "come from the environment"),
        ("report azure://run", "azure://"),
        ("tune --space mtm --trails 3", "--trails"),
        ("tune", "--space"),
        ("tune --space mtm --set data.quality=good", "data.quality would have no effect"),
        ("train --space decode --set data.sample_rate=30000", "data.sample_rate would have no effect"),
        ("train --space mtm --set train.freeze_shared=true", "--init-from"),
        ("tune --space mtm --set model.network={choices:[a.py:A,b.py:B]}", "own code"),
        ("train --from-run nowhere", "nowhere"),
        ("evaluate .", "holds no run"),
        ("inspect broken.npz", "broken.npz"),
    ],
)
def test_mistakes(arguments, message, tmp_path, capsys):
    before = everything(tmp_path)
    assert main(arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert everything(tmp_path) == before


def test_a_wrong_address_or_temporary_folder_is_refused_at_once(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("raytrain_neuro.commands.tune.connected", connected)
    before = everything(tmp_path)
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as dashboard:
        threading.Thread(target=dashboard.handle_request, daemon=True).start()
        for option, message in {
            f"--address=127.0.0.1:{free_port()}": "No Ray cluster answers at 127.0.0.1:",
            f"--address=127.0.0.1:{dashboard.server_port}": "isn't a Ray head",
            "--address=head": "HOST:PORT",
            "--temp-dir=bad.yaml": "Choose another --temp-dir",
        }.items():
            assert main(["tune", "--space", "mtm", option]) == 2
            assert message in capsys.readouterr().err
    assert everything(tmp_path) == before


def test_an_unforeseen_failure_ends_with_the_command_that_resumes(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("raytrain_neuro.commands.tune.connected", lambda *_: {}["raylet"])
    assert main(["tune", "--space", "mtm", "--out", "my run"]) == 1
    assert capsys.readouterr().err == (
        f"error: KeyError: 'raylet'. To go on: raytrain-neuro tune --space mtm --out '{tmp_path}/my run' --resume\n"
    )


@pytest.mark.parametrize("name", ["report.html", "trials.csv"])
def test_an_out_that_holds_a_run_or_other_results_is_left_alone(tmp_path, capsys, name):
    local_run(tmp_path / "run", TOY)
    (tmp_path / name).write_text("mine")
    before = everything(tmp_path)
    assert main(["tune", "--space", "mtm", "--out", "run"]) == main(["tune", "--space", "mtm", "--out", "."]) == 2
    assert "--resume" in capsys.readouterr().err
    assert everything(tmp_path) == before


def test_inspect_prints_json(capsys):
    np.savez("s.npz", counts=np.ones((10, 20, 3)), bin_size=0.01)
    assert main(["inspect", "s.npz", "--json", "--set", "data.bin_size=0.04", "train.epochs=1"]) == 0
    (session,) = json.loads(capsys.readouterr().out)["sessions"]
    assert (session["id"], session["units"], session["spikes"], session["trials"]) == ("s", 3, 600, 10)
