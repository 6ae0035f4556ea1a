import errno
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from raytrain_neuro import InputError, RunError, load_run
from raytrain_neuro.runs.folder import checksum
from raytrain_neuro.training import checkpoint
from tests.local_run import finish, local_run, new_run, open_trial
from tests.loops import TESTS, TOY, same_weights, tiny

RATES = [{"train.base_lr": rate} for rate in (1e-4, 0.05, 1e-3)]
EVERY_FOUR = {"train.checkpoint_every_steps": 4, "model.dropout": 0.2}


def test_a_moved_run_gives_its_tables_and_model_without_its_data(tmp_path):
    local_run(tmp_path / "a", TOY, RATES)
    shutil.rmtree(tmp_path / "a/cache")
    run = load_run((tmp_path / "a").rename(tmp_path / "b"), trusted=True)
    assert list(run.trials.columns) == ["trial", "status", "objective", "epochs", "seconds", "train.base_lr", "cause"]
    assert run.trials.objective.tolist() == run.history.groupby("trial")["val/error"].min().tolist()
    assert run.history.epoch.tolist() == [1, 2, 3, 4, 5, 6] * 3
    assert run.best_config["train.base_lr"] == 0.05
    assert not run.best_model().training


def test_own_code_is_kept_but_imported_only_when_trusted(tmp_path):
    run = load_run(local_run(tmp_path / "run", TOY).folder)
    assert (run.folder / "source/toy.py").read_text() == (TESTS / "toy.py").read_text()
    assert len(run.trials) == 1
    with pytest.raises(InputError, match="--trust"):
        run.best_model()


def test_modules_beside_a_labs_file_are_kept_too(tmp_path):
    (tmp_path / "lab_layers.py").write_text("from raytrain_neuro import Callback\n")
    (tmp_path / "hooks.py").write_text("from lab_layers import Callback\nclass Hook(Callback): pass\n")
    run = new_run(tmp_path / "run", TOY, overrides={"train.callbacks": f"{tmp_path}/hooks.py:Hook"})
    assert {"hooks.py", "lab_layers.py"} <= {path.name for path in run.files.source.local.iterdir()}


def test_reading_a_run_loads_no_ray(tmp_path):
    run = local_run(tmp_path / "run", tiny("mtm"))
    code = (
        "import sys, raytrain_neuro; assert 'torch' not in sys.modules;"
        "run = raytrain_neuro.load_run(sys.argv[1]); run.trials; run.best_model(); print('ray' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code, run.folder], capture_output=True, text=True).stdout == "False\n"


def test_a_newer_format_gets_a_clear_message(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match=r"format 99.*Upgrade"):
        load_run(tmp_path)


def test_a_diverged_trial_never_wins(tmp_path):
    run = local_run(tmp_path / "run", TOY, overrides={"model.fault": "nan", "model.fault_epoch": 2})
    assert run.trials.status.tolist() == ["diverged"] and run.trials.objective.notna().all()
    with pytest.raises(RunError, match="Trial 0 diverged"):
        run.best_model()


def test_a_tie_goes_to_the_cheaper_trial(tmp_path):
    settings = {"train.patience": {"low": 1, "high": 9}, "train.epochs": 40, "train.base_lr": 0.1}
    run = local_run(tmp_path / "run", TOY, [{"train.patience": 9}, {"train.patience": 8}], overrides=settings)
    assert run.trials.objective.nunique() == 1 and run.winner().number == 1


def test_the_best_few_are_kept_and_one_that_was_stored_with_nan_is_passed_over(tmp_path, caplog):
    run = local_run(
        tmp_path / "run",
        TOY,
        overrides={"train.keep_best": 3, "train.epochs": 20, "train.base_lr": 0.1, "train.seed": {"choices": [0]}},
    )
    winner, folder = run.winner(), run.files.trial(0).path.local
    assert [kept.objective for kept in winner.checkpoints] == sorted(run.history["val/error"])[:3]
    assert len(list(folder.glob("*.safetensors"))) == 3
    first, second, _ = (folder / kept.file for kept in winner.checkpoints)
    first.write_bytes(checkpoint.dumps({name: value * torch.nan for name, value in checkpoint.load(first).items()}))
    winner.checksums[first.name] = checksum(first.read_bytes())
    run.files.trial(0).write(winner)
    assert same_weights(run.weights(winner), checkpoint.load(second)) and f"{first} holds NaN" in caplog.text


def test_only_the_best_few_trials_keep_their_weights(tmp_path):
    run = local_run(tmp_path / "run", TOY, [{"train.base_lr": 0.05}] + [RATES[0]] * 6, keep_all=False)
    assert len(list(run.files.trials.local.glob("*/weights-*"))) == 5
    assert sum(bool(record.checkpoints) for record in run.files.trial_records()) == 5
    assert run.weights(run.winner())


@pytest.mark.parametrize("damage", ["none", "half-written", "full disk"])
def test_a_killed_trial_goes_on_from_its_last_good_checkpoint(tmp_path, monkeypatch, damage):
    run = local_run(tmp_path / "run", TOY, overrides=EVERY_FOUR)
    trial, folder = open_trial(run), run.files.trial(1)
    for _ in range(3):
        trial.advance()
    if damage == "half-written":
        folder.states()[0].write_bytes(folder.states()[0].read_bytes()[:500])
        with folder.history_file.local.open("a") as file:
            file.write('{"epoch": 4, "st')
    elif damage == "full disk":

        def fill_up(path, content):
            path.write_text("half")
            raise OSError(errno.ENOSPC, "No space left on device")

        with monkeypatch.context() as patch:
            patch.setattr(Path, "write_bytes", fill_up)
            trial.advance()
        assert "can't be written: No space left" in trial.writer.error
        trial.writer.close()
        assert folder.read().status == "interrupted"
    resumed = open_trial(run, number=1)
    assert resumed.loop.step == (12 if damage == "half-written" else 16)
    finish(run, resumed)
    unbroken, mended = run.files.trial_records()
    assert same_weights(run.weights(unbroken), run.weights(mended))
    assert [rows["val/error"].tolist() for _, rows in run.history.groupby("trial")] == [
        run.history["val/error"].tolist()[:6]
    ] * 2
    assert not folder.states()


def test_an_interrupted_trial_saves_its_place_and_can_win(tmp_path):
    run = new_run(tmp_path / "run", TOY)
    trial = open_trial(run)
    trial.advance()
    trial.advance(interrupted=lambda: True)
    assert (run.winner().status, open_trial(run, number=0).loop.step) == ("interrupted", 7)


def test_tensorboard_reads_the_history_and_the_settings(tmp_path):
    metadata = pytest.importorskip("tensorboard.plugins.hparams.metadata")
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run = local_run(tmp_path / "run", TOY)
    read = events.EventAccumulator(str(run.files.trial(0).path)).Reload()
    scalars = read.Scalars("val/error")
    start = read.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    assert metadata.parse_session_start_info_plugin_data(start).hparams["train.base_lr"].number_value == 0.02
    assert [scalar.value for scalar in scalars] == pytest.approx(run.history["val/error"].tolist())


@pytest.mark.parametrize("file", ["run.json", "trials/0000/trial.json"])
def test_code_named_anywhere_in_a_folder_needs_trust(tmp_path, file):
    local_run(tmp_path, tiny("mtm"))
    document = json.loads((tmp_path / file).read_text())
    (document["space"]["values"] if file == "run.json" else document["params"])["model.network"] = "lab:Network"
    (tmp_path / file).write_text(json.dumps(document))
    with pytest.raises(InputError, match=r"lab:Network.*--trust"):
        load_run(tmp_path).best_model()
