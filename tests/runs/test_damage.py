"""A copy of a run that lacks a file, or has a damaged one, delivers the same model or names the file."""

import shutil

import pytest

from raytrain_neuro import InputError, evaluate, load_run, predict, report
from raytrain_neuro.commands.ensembling import choose_ensemble
from raytrain_neuro.runs.folder import json_bytes
from raytrain_neuro.runs.records import TrialRecord
from raytrain_neuro.runs.run import last_checkpoint
from tests.local_run import local_run, new_run, open_trial
from tests.loops import TESTS, TOY

AVERAGED = TESTS / "averaged_toy.yaml"
RATES = [{"train.base_lr": rate} for rate in (1e-3, 0.05, 0.02)]
DAMAGE = {
    "missing": lambda file, content: file.delete(),
    "empty": lambda file, content: file.write_bytes(b""),
    "cut": lambda file, content: file.write_bytes(content[: len(content) // 2]),
    "zeroed": lambda file, content: file.write_bytes(content[:-8] + bytes(8)),
}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    first = local_run(folder / "first", AVERAGED)
    run = local_run(folder / "run", AVERAGED, RATES, init_from=first.folder, trusted=True)
    run.files.manifest.store({run.files.baselines: json_bytes({"zero": {"scores": {"error": 9}, "by_session": {}}})})
    choose_ensemble(run, None)
    assert run.ensemble and run.winner().number == 1
    return run


@pytest.fixture
def run(whole, tmp_path):
    return load_run(shutil.copytree(whole.folder, tmp_path / "copy"), trusted=True)


def weights_file(run):
    return f"trials/0001/{run.winner().checkpoints[0].file}"


@pytest.mark.parametrize("damage", DAMAGE)
def test_any_file_either_changes_nothing_or_is_named(whole, run, damage):
    uses = [
        lambda run: [one.tolist() for one in run.best_model().state_dict().values()],
        lambda run: [one.tolist() for one in run.best_model(ensemble=False).state_dict().values()],
        lambda run: (run.best_config, run.trials.to_json(), run.history.to_json(), run.baselines, run.ensemble),
    ]
    expected, named = [use(whole) for use in uses], set()
    for name in [name for name in run.files.path.files() if not name.startswith("cache/")]:
        content = (file := run.files.path / name).read_bytes()
        DAMAGE[damage](file, content)
        for use, right in zip(uses, expected, strict=True):
            try:
                found = use(load_run(run.folder, trusted=True))
            except InputError as error:
                assert str(file) in str(error) or "there is no run.json" in str(error)
                named.add(name)
            else:
                assert found == right, name
        file.write_bytes(content)
    needed = {"ensemble.json", "ensemble.safetensors", "start.safetensors", "baselines.json", "run-manifest.json"}
    assert named >= {*needed, "trials/0001/trial.json", "trials/0002/history.jsonl", weights_file(whole)}


@pytest.mark.parametrize("name", ["trials/0001/trial.json", "weights", "ensemble.safetensors", "start.safetensors"])
def test_each_command_names_a_file_that_it_needs(run, name, tmp_path):
    file = run.files.path / (weights_file(run) if name == "weights" else name)
    DAMAGE["missing" if name.endswith("json") else "zeroed"](file, file.read_bytes())
    commands = [lambda: evaluate(run), lambda: predict(run, ensemble=name.startswith("ensemble"))]
    if name != "ensemble.safetensors":
        commands.append(lambda: new_run(tmp_path / "tuned", AVERAGED, init_from=run.folder, trusted=True))
    if name.endswith("json"):
        commands += [lambda: report(run), lambda: new_run(tmp_path / "b", None, from_run=run.folder, trusted=True)]
    for command in commands:
        with pytest.raises(InputError, match=str(file)):
            command()


def test_a_report_names_damaged_weights(run, caplog):
    DAMAGE["zeroed"](run.files.ensemble_weights, run.files.ensemble_weights.read_bytes())
    for text in (report(run).read_text(encoding="utf-8"), caplog.text):
        assert f"{run.files.ensemble_weights} is damaged" in text


def test_a_record_that_was_copied_while_its_trial_ran_is_named(run):
    run.files.trial(1).write(TrialRecord(number=1, params=RATES[1]))
    with pytest.raises(InputError, match=r"0001/trial\.json is older than the rest"):
        run.best_model(ensemble=False)


def test_a_killed_run_knows_its_trials(place):
    run = new_run(str(place), TOY)
    open_trial(run).advance()
    assert run.winner().status == "running" and run.best_model()
    run.files.trial(0).record_file.delete()
    with pytest.raises(InputError, match=r"0000/trial\.json is missing"):
        run.best_model()


def test_resuming_replaces_a_trial_whose_folder_was_deleted(run, caplog):
    run.files.trial(1).path.delete()
    with pytest.raises(InputError, match=r"0001/trial\.json is missing"):
        run.winner()
    run.files.open_for_writing()
    assert "trials/0001 is missing" in caplog.text and run.winner().number == 2


def test_resuming_makes_a_lost_manifest_again(whole, run):
    run.files.manifest.file.delete()
    run.files.open_for_writing()
    assert run.files.manifest.read().checksums == whole.files.manifest.read().checksums
    assert run.ensemble == whole.ensemble


def test_a_checkpoint_with_a_zeroed_end_is_not_resumed_from(tmp_path):
    run = new_run(tmp_path, TOY, overrides={"train.checkpoint_every_steps": 2})
    open_trial(run).advance()
    newest, older = run.files.trial(0).states()
    newest.write_bytes(newest.read_bytes()[:-200] + bytes(200))
    assert last_checkpoint(run.files.trial(0)) == older.read_bytes()


def test_the_second_best_checkpoint_never_stands_in_for_a_damaged_one(tmp_path):
    run = local_run(tmp_path, TOY, overrides={"train.keep_best": 2})
    best, second = (run.files.trial(0).path / kept.file for kept in run.winner().checkpoints)
    best.write_bytes(second.read_bytes())
    with pytest.raises(InputError, match=f"{best} is damaged"):
        run.best_model()
