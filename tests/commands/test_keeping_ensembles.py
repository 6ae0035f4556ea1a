"""Nothing that a run delivers goes until its replacement is stored, and only the run's own files are touched."""

import itertools
import shutil
import time
from collections import Counter

import pytest

from raytrain_neuro import InputError, load_run
from raytrain_neuro.commands.ensembling import choose_ensemble, remove_ensemble
from raytrain_neuro.commands.resolution import resolve
from raytrain_neuro.data.storage import Storage
from raytrain_neuro.runs.folder import RunFolder
from raytrain_neuro.runs.lock import locked
from tests.local_run import finish, local_run, new_run, open_trial, request_for
from tests.loops import TESTS

AVERAGED = TESTS / "averaged_toy.yaml"
BEST = {"train.base_lr": 0.1}


def seeds(count):
    return [{"train.base_lr": 0.01 + 0.001 * number} for number in range(count)]


@pytest.fixture(scope="module")
def outgrown(tmp_path_factory):
    """A run whose ensemble is of its first two trials, and that has a third."""
    run = local_run(tmp_path_factory.mktemp("run"), AVERAGED, seeds(2))
    choose_ensemble(run, None)
    finish(run, open_trial(run, BEST))
    return run


@pytest.fixture
def run(outgrown, tmp_path):
    return load_run(shutil.copytree(outgrown.folder, tmp_path / "run"), trusted=True)


def test_more_trials_without_a_budget_keep_the_members_weights(tmp_path):
    run = local_run(tmp_path, AVERAGED, seeds(12))
    choose_ensemble(run, None)
    before = run.ensemble
    finish(run, open_trial(run, BEST, keep_all=False))
    assert len(before["trials"]) == 12 and all(run.weights(one) for one in run.files.trial_records())
    choose_ensemble(run, None)
    assert len(run.ensemble["trials"]) == 12 and run.ensemble["trials"][0] == 12
    assert run.ensemble["checksum"] != before["checksum"]


def test_resuming_goes_on_with_an_ensemble_until_it_is_declined(run, tmp_path):
    def wants(run, **options):
        request = request_for(space=AVERAGED, **options)
        return resolve(request, run).space.search.ensembling

    assert wants(run) and not wants(run, overrides={"search.ensemble": False})
    assert wants(new_run(tmp_path / "stopped", AVERAGED, time_budget=60))
    assert not wants(new_run(tmp_path / "plain", AVERAGED))


def test_the_checksum_follows_the_members(run):
    choose_ensemble(run, None)
    first = run.ensemble
    choose_ensemble(run, None)
    assert run.ensemble == first


@pytest.mark.parametrize("change", [lambda run: choose_ensemble(run, None), remove_ensemble])
def test_a_command_that_dies_at_any_write_leaves_the_old_ensemble_or_the_new(outgrown, tmp_path, monkeypatch, change):
    def dying(method):
        def call(*arguments):
            if next(calls) >= fatal:
                raise KeyboardInterrupt
            method(*arguments)

        return call

    sizes = []
    for fatal in itertools.count():
        run, calls = load_run(shutil.copytree(outgrown.folder, tmp_path / str(fatal)), trusted=True), itertools.count()
        with monkeypatch.context() as patch:
            patch.setattr(Storage, "write_bytes", dying(Storage.write_bytes))
            patch.setattr(Storage, "delete", dying(Storage.delete))
            try:
                change(run)
                break
            except KeyboardInterrupt:
                sizes.append(len(run.ensemble_members()))
        assert len((run.ensemble or {"trials": []})["trials"]) == sizes[-1]
        choose_ensemble(run, None)
        assert len(run.ensemble_members()) == 3 and not run.files.manifest.staged.exists()
    assert set(sizes) == {2, len(run.ensemble_members())} and len(set(sizes)) == 2


def test_an_ensemble_stays_when_there_is_no_time_for_another(outgrown, run):
    assert "no time" in choose_ensemble(run, 1e-9) and run.ensemble == outgrown.ensemble


def test_a_damaged_ensemble_is_chosen_again(run, caplog):
    run.files.ensemble.write_bytes(b"{")
    choose_ensemble(run, None)
    assert len(run.ensemble_members()) == 3 and "ensemble.json is damaged" in caplog.text


def test_an_ensemble_is_replaced_in_an_object_store(s3):
    run = local_run(f"{s3.url}/ensemble", AVERAGED, seeds(2))
    choose_ensemble(run, None)
    finish(run, open_trial(run, BEST))
    choose_ensemble(run, None)
    assert len(run.ensemble_members()) == 3 and not run.files.manifest.staged.files()


def test_a_folder_that_holds_any_name_that_a_run_writes_is_refused(run, tmp_path):
    written = set(run.files.path.entries()) - {"run.json", "cache"}
    for name in written | {"baselines.json", "report.html", "trials.csv", "optuna.log", "start.safetensors"}:
        folder = Storage.of(tmp_path / f"out-{name}")
        (folder / name).write_bytes(b"mine")
        with pytest.raises(InputError, match=f"holds {name}"), locked(RunFolder(folder), resume=False):
            pass
        assert folder.files() == [name] and (folder / name).read_bytes() == b"mine"


@pytest.mark.parametrize("name", ["ensemble.json", "ensemble.safetensors", "trials/0000/weights-best.safetensors"])
def test_a_users_file_in_a_run_is_neither_read_nor_deleted(tmp_path, name):
    run = new_run(tmp_path, AVERAGED)
    (file := run.files.path / name).write_bytes(b"mine")
    for params in seeds(2):
        finish(run, open_trial(run, params))
    assert ("isn't this run's file" in choose_ensemble(run, None)) == name.startswith("ensemble")
    assert run.best_model()
    remove_ensemble(run)
    assert file.read_bytes() == b"mine" and run.ensemble is None


def test_a_hurried_choice_replaces_no_better_ensemble(run, monkeypatch):
    choose_ensemble(run, None)
    best = run.ensemble
    monkeypatch.setattr("raytrain_neuro.commands.ensembling.select", lambda *_: Counter([0]))
    assert "that one stays" in choose_ensemble(run, time.monotonic() + 500) and run.ensemble == best
