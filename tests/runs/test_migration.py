"""Runs of earlier formats, against a release whose spaces, readers and splits have changed."""

import json
import shlex
import shutil

import numpy as np
import pytest

from raytrain_neuro import InputError, load_run, predict, report
from raytrain_neuro.cli.main import build_parser
from raytrain_neuro.commands.ensembling import choose_ensemble
from raytrain_neuro.commands.resolution import resolve
from raytrain_neuro.commands.resuming import in_run_order
from raytrain_neuro.data.storage import Storage
from raytrain_neuro.runs.evaluation import Evaluation
from raytrain_neuro.runs.folder import write_json
from raytrain_neuro.runs.migration.prepared import keeps_prepared_data
from raytrain_neuro.runs.records import FORMAT_VERSION
from tests.data.spikes.readers.test_misread_files import with_units_tables
from tests.local_run import local_run, new_run, prepare_entries, request_for
from tests.loops import TESTS, tiny
from tests.tasks.decode.behaviour import running


def stored(name, tmp_path):
    return load_run(shutil.copytree(TESTS / "fixtures" / name, tmp_path / "run"))


def as_format_2(run, **values):
    document = json.loads(run.files.record_file.read_bytes()) | {"format_version": 2}
    document["space"]["values"] |= values
    run.files.record_file.write_bytes(json.dumps(document).encode())
    run.files.manifest.file.delete()
    return load_run(run.folder, trusted=True)


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_remembers_its_first_format_when_it_is_written_again(tmp_path, version):
    run = stored(f"format-{version}/mtm", tmp_path)
    run.files.write(run.record)
    record = load_run(run.folder).record
    assert (record.format_version, record.migrated_from) == (FORMAT_VERSION, version)
    assert "baselines.json" in run.files.manifest.read().checksums and len(run.trials) == 2


def test_a_format_1_run_that_format_2_rewrote_opens(tmp_path):
    run = as_format_2(new_run(tmp_path, tiny("mtm")), **{"data.read_as_format_1": True})
    assert run.record.migrated_from == 1 and run.task({})


@pytest.mark.parametrize("name", ["format-1/mtm", "format-2/mtm", "format-2/decode", "format-1/vision"])
def test_the_original_command_resumes_whatever_its_built_in_space_has_become(tmp_path, name):
    run, task = stored(name, tmp_path), name.partition("/")[2]
    for space in (task, tiny(task)):
        resumed = resolve(request_for(space=space), run).space
        assert resumed.searched == run.stored_space.searched
        assert resumed.values | run.stored_space.values == resumed.values
    with pytest.raises(InputError, match=r"train\.epochs was 2 and is 8"):
        resolve(request_for(space=task, overrides={"train.epochs": 8}), run)
    with pytest.raises(InputError, match="space differs"):
        resolve(request_for(space="mtm_10m"), run)


@pytest.mark.parametrize(
    ("reading", "differing"),
    [({"data.val_fraction": 0.3}, "splits"), ({"data.window": 0.1}, "windows"), ({"data.min_rate": 20}, "units")],
)
def test_the_prepared_data_is_used_where_todays_reading_gives_other_data(tmp_path, reading, differing):
    counts = np.random.default_rng(0).poisson([0.1, 1, 1, 1], (40, 10, 4))
    np.savez(file := tmp_path / "a.npz", counts=counts, bin_size=0.02)
    run = as_format_2(new_run(tmp_path / "run", tiny("mtm"), data=file))
    today = resolve(request_for(space=tiny("mtm"), data=file, overrides=reading), None)
    entries = prepare_entries(today, Storage.of(tmp_path / "today"))
    assert keeps_prepared_data(run, today.data) and not keeps_prepared_data(run, [Storage.of(tmp_path)])
    assert in_run_order(run, entries) == run.cache_entries()
    assert in_run_order(run, entries, fold=True) == entries

    run.files.cache.delete()
    assert not keeps_prepared_data(run, today.data)
    with pytest.raises(InputError, match=f"session a has other.* {differing}.*prepared data is gone") as refusal:
        in_run_order(run, entries)
    options = build_parser().parse_args(shlex.split(str(refusal.value).rpartition(": ")[2])[1:])
    assert (options.command, options.from_run, options.data) == ("train", str(run.folder), [str(file)])


def test_other_splits_of_the_same_sizes_are_refused(tmp_path):
    data = {"a": {"counts": np.random.default_rng(0).poisson(1, (40, 10, 4)), "bin_size": 0.02}}
    run = new_run(tmp_path / "run", tiny("mtm"), data=data)
    other = new_run(tmp_path / "other", tiny("mtm"), data=data, overrides={"data.split_seed": 1})
    run.record.sessions[0].intervals = {}
    run.files.cache.delete()
    assert other.record.sessions[0].rows == run.record.sessions[0].rows
    with pytest.raises(InputError, match="has other splits"):
        in_run_order(run, other.cache_entries())


@pytest.mark.parametrize("name", ["trials/0000/trial.json", "trials/0000", "trials/0001/trial.json"])
def test_a_missing_trial_is_named_without_a_manifest(tmp_path, name):
    run = stored("format-2/mtm", tmp_path)
    (run.files.path / name).delete()
    with pytest.raises(InputError, match=f"{name[:11]}/trial.json is missing"):
        run.best_model()


def test_weights_without_a_checksum_are_named_if_their_end_is_zeroed(tmp_path, caplog):
    run = stored("format-1/mtm", tmp_path)
    assert run.best_model() and not caplog.text
    file = run.files.trial(0).path / run.winner().checkpoints[0].file
    file.write_bytes(file.read_bytes()[:-512] + bytes(512))
    assert run.best_model() and f"{file} ends in zeros" in caplog.text


def test_an_ensemble_without_a_manifest_is_delivered_whole_or_not_at_all(tmp_path):
    run = local_run(tmp_path, TESTS / "averaged_toy.yaml", [{}, {"train.base_lr": 0.03}])
    choose_ensemble(run, None)
    before, run = run.ensemble, as_format_2(run)
    assert run.ensemble == before and len(run.best_model().members) == 2
    for file in (run.files.ensemble, run.files.ensemble_weights):
        content = file.read_bytes()
        file.delete()
        with pytest.raises(InputError, match=f"{file} is missing"):
            run.best_model()
        file.write_bytes(content)


def test_a_format_1_run_predicts_from_the_one_units_table_that_it_read(tmp_path):
    file = with_units_tables(tmp_path / "s.nwb", units_probe0=range(3), units_probe1=range(3, 6))
    run = local_run(tmp_path / "run", tiny("mtm"), data=file, overrides={"data.spikes": "units_probe0"})
    before = dict(np.load(predict(run, out=tmp_path / "before")[0]))
    run = as_format_2(run, **{"data.read_as_format_1": True, "data.spikes": None})
    np.testing.assert_array_equal(np.load(predict(run)[0])["rates"], before["rates"])


def test_an_old_decoders_predictions_are_labelled_with_its_own_splits(tmp_path):
    data = {"a": running()}
    run = local_run(tmp_path / "run", tiny("decode"), data=data, overrides={"data.targets": "position"})
    before = np.load(predict(run, data=data, out=tmp_path / "before")[0])["split"]
    run.record.sessions[0].intervals = {}
    run.files.write(run.record)
    after = np.load(predict(as_format_2(run), data=data)[0])["split"]
    assert {"train", "val", "test"} <= set(before) and (after == before).all()


@pytest.mark.parametrize(("task", "shown"), [("mtm", True), ("decode", False)])
def test_old_test_scores_are_shown_without_intervals_unless_they_could_have_leaked(tmp_path, task, shown):
    run = stored(f"format-2/{task}", tmp_path)
    name = run.objective.score_name
    scores = {name: {"mean": 0.4321, "sd": None, "values": [0.4321]}}
    gains = {"other": {"gain": 0.1, "low": 0.0987, "high": 0.2, "by_session": {"a": 0.1}}}
    seeds = [{"seed": 1, "status": "completed", "cause": None}]
    trial = {"trial": 0, "seeds": seeds, "scores": scores, "by_session": {"a": scores}, "gains": gains}
    baselines = {"other": {"scores": {name: 0.3}, "by_session": {"a": {name: 0.3}}}}
    document = {"score": name, "direction": "max", "resampled": "rows", "trials": [trial], "baselines": baselines}
    write_json(run.files.test_scores, document)

    evaluation, page = Evaluation(run.files.test_scores), report(run).read_text(encoding="utf-8")
    assert evaluation.scores["mean"].tolist() == [0.4321] * shown and evaluation.gains.low.isna().all()
    assert ("0.4321" in page) == shown and "0.0987" not in page and evaluation.result in page
