"""Nothing that a run's ancestors trained or validated on is ever in its held-out data."""

import json
import shutil

import numpy as np
import pytest

from raytrain_neuro import InputError, load_run
from raytrain_neuro.cluster.sessions import checked_sources
from raytrain_neuro.commands.evaluate import with_targets
from raytrain_neuro.commands.resolution import resolve
from raytrain_neuro.commands.resuming import in_run_order
from raytrain_neuro.config.load import with_overrides
from raytrain_neuro.data.spikes import intervals
from raytrain_neuro.runs.ancestors import inherited_leak, stored_lineage
from raytrain_neuro.runs.spec import RunSpec
from raytrain_neuro.search.progress import Progress
from tests.local_run import local_evaluation, local_run, new_run, prepare_entries, request_for, trained
from tests.loops import TESTS, tiny
from tests.tasks.vision.recordings import clips, stills

RANDOM = np.random.default_rng(0)
# The spikes are noise and the labels are coin flips, so a decoder can only learn them by heart.
COIN = {
    "counts": RANDOM.poisson(0.5, (240, 4, 300)),
    "bin_size": 0.05,
    "trials/label": RANDOM.permutation(np.arange(240) % 2),
}
OTHER = COIN | {"counts": RANDOM.poisson(0.5, (240, 4, 300))}
RUNNING = {"counts": RANDOM.poisson(0.5, (6000, 8)), "bin_size": 0.05, "speed": RANDOM.normal(size=6000)}
LABEL = {"data.targets": "label"}
BINS = {"data.bin_size": 0.05}


def spans(session, *splits):
    return intervals.merge(np.reshape([span for split in splits for span in session.intervals[split]], (-1, 2)))


def overlap(new, split, old, *splits):
    return round(intervals.duration(intervals.intersect(spans(new, split), spans(old, *splits))), 6)


def assert_held_out(new, *ancestors):
    assert new.rows["val"] and new.rows["test"]
    for old in ancestors:
        assert overlap(new, "val", old, "train") == overlap(new, "test", old, "train", "val") == 0


def fine_tune(out, pretrained_run, data, settings=None, make=new_run, space=None):
    return make(out, space, kind="train", init_from=pretrained_run.folder, data=data, overrides=settings or {})


def as_released(run, *, prepared=True):
    """The run as the last release would have stored it."""
    document = json.loads(run.files.record_file.read_bytes()) | {"format_version": 2}
    for session in document["sessions"]:
        del session["intervals"], session["lineage"]
    run.files.record_file.write_bytes(json.dumps(document).encode())
    for file in run.folder.rglob("*splits.npz"):
        file.unlink()
    if not prepared:
        run.files.cache.delete()
    return load_run(run.folder)


def copy_of(run, folder):
    return load_run(shutil.copytree(run.folder, folder))


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    return local_run(tmp_path_factory.mktemp("first"), tiny("decode"), data={"a": COIN}, overrides=LABEL)


@pytest.fixture(scope="module")
def masked(tmp_path_factory):
    np.savez(path := tmp_path_factory.mktemp("data") / "a.npz", **RUNNING)
    return local_run(tmp_path_factory.mktemp("masked"), tiny("mtm"), data=path, overrides=BINS)


@pytest.mark.parametrize(("name", "settings"), [("renamed", {}), ("a", {"data.split_seed": 5})])
def test_another_name_or_seed_holds_out_only_what_was_held_out(first, tmp_path, name, settings):
    data = {name: COIN | {"counts": COIN["counts"].astype(np.float32)}}
    assert_held_out(*fine_tune(tmp_path, first, data, settings).record.sessions, *first.record.sessions)


def test_a_recording_is_remembered_through_runs_that_never_used_it_and_are_gone(first, tmp_path):
    second = fine_tune(tmp_path / "second", copy_of(first, tmp_path / "first"), {"b": OTHER}, make=local_run)
    shutil.rmtree(tmp_path / "first")
    third = fine_tune(tmp_path / "third", second, {"c": COIN}, make=local_run)
    shutil.rmtree(second.folder)
    third.files.cache.delete()
    coin, other = fine_tune(tmp_path / "fourth", third, {"d": COIN, "e": OTHER}).record.sessions
    assert_held_out(coin, *first.record.sessions, *third.record.sessions)
    assert_held_out(other, *second.record.sessions)
    assert inherited_leak(third) is None and inherited_leak(first) is None


def test_a_decoder_is_not_tested_on_what_its_encoder_trained_on(masked, tmp_path):
    run = fine_tune(tmp_path, masked, {"a": RUNNING}, {"data.targets": "speed"}, space=tiny("decode"))
    assert_held_out(*run.record.sessions, *masked.record.sessions)


def test_coin_flips_that_were_learnt_by_heart_score_at_chance_in_folds(tmp_path):
    settings = LABEL | {"data.val_fraction": 0, "data.test_fraction": 0.5, "train.epochs": 30, "model.width": 32}
    pretrained_run = local_run(tmp_path / "first", tiny("decode"), kind="train", data={"a": COIN}, overrides=settings)
    data = {"renamed": COIN}
    run = fine_tune(tmp_path / "second", pretrained_run, data, {"train.epochs": 2}, local_run)
    folds, _ = local_evaluation(run, run.winner(), 1, folds=2, data=data)
    assert all(one.rows["test"] for one in folds.record.sessions)
    assert not any(overlap(one, "test", *pretrained_run.record.sessions, "train") for one in folds.record.sessions)

    def accuracy(run, trial, session):
        """On the session's test trials."""
        task, model = trained(run, trial)
        tested = intervals.holds(spans(session, "test"), np.arange(240) * 0.2 + 0.1)
        decoded = task.fitted(model).predict(COIN["counts"], session=task.sessions[0].id)["decoded/label"]
        right = np.asarray(decoded).astype(float).reshape(240, -1)[:, -1] == COIN["trials/label"]
        return right[tested].mean(), right[~tested].mean()

    assert accuracy(pretrained_run, pretrained_run.winner(), *pretrained_run.record.sessions)[1] > 0.9
    pairs = zip(folds.files.trial_records(), folds.record.sessions, strict=True)
    assert np.mean([accuracy(folds, trial, session)[0] for trial, session in pairs]) < 0.62


@pytest.mark.parametrize("flag", ["from_run", "warm_start"])
def test_the_time_that_chose_the_settings_is_not_tested_on(first, tmp_path, flag):
    space, settings = None if flag == "from_run" else tiny("decode"), LABEL | {"data.test_fraction": 0.4}
    run = new_run(tmp_path, space, data={"renamed": COIN}, overrides=settings, **{flag: first.folder})
    (new,), (old,) = run.record.sessions, first.record.sessions
    assert overlap(new, "test", old, "val") == 0 < overlap(new, "test", old, "train")


def test_the_same_splits_are_prepared_again_to_resume_or_to_probe(masked, tmp_path):
    np.savez(path := tmp_path / "renamed.npz", **RUNNING)
    run = fine_tune(tmp_path / "run", copy_of(masked, tmp_path / "first"), path, make=local_run)
    assert_held_out(*run.record.sessions, *masked.record.sessions)
    shutil.rmtree(tmp_path / "first")
    run.files.cache.delete()
    resolved = resolve(request_for(kind="train"), run)
    assert list(map(str, in_run_order(run, prepare_entries(resolved, run.files.cache)))) == list(
        map(str, run.cache_entries())
    )
    space = with_overrides(run.space, {"data.targets": "speed"})
    (folder,) = with_targets(
        run, space, checked_sources(space, resolved.data, stored_lineage(run), Progress()), tmp_path
    )
    stored = json.loads((folder / "manifest.json").read_bytes())["session"]["intervals"]
    np.testing.assert_allclose(stored["test"], run.record.sessions[0].intervals["test"])


@pytest.mark.parametrize("problem", ["missing", "damaged"])
def test_a_run_that_has_lost_its_ancestors_splits_says_so(first, tmp_path, problem):
    run = fine_tune(tmp_path / "second", first, {"b": OTHER}, make=local_run)
    file = run.folder / "inherited-splits.npz"
    file.unlink() if problem == "missing" else file.write_bytes(file.read_bytes()[:-99])
    for use in (RunSpec.of, inherited_leak, lambda run: fine_tune(tmp_path / "third", run, {"c": COIN})):
        with pytest.raises(InputError, match=f"inherited-splits.npz is {problem}"):
            use(run)


def test_prepared_sessions_cannot_be_split_anew_for_other_weights(first, tmp_path):
    other = local_run(tmp_path / "other", tiny("decode"), data={"b": COIN}, overrides=LABEL)
    with pytest.raises(InputError, match="give them with --data"):
        resolve(request_for(kind="train", from_run=first.folder, init_from=other.folder), None)
    assert resolve(request_for(kind="train", from_run=first.folder, init_from=first.folder), None).data is None


@pytest.mark.parametrize("prepared", [True, False])
def test_an_old_runs_splits_come_from_its_prepared_data_or_its_files(masked, tmp_path, prepared):
    old = as_released(copy_of(masked, tmp_path / "old"), prepared=prepared)
    run = fine_tune(tmp_path / "new", old, {"renamed": RUNNING | {"counts": RUNNING["counts"][:, :5]}})
    assert_held_out(*run.record.sessions, *masked.record.sessions)


def test_an_old_run_whose_splits_are_lost_serves_only_for_other_data(first, tmp_path):
    old = as_released(copy_of(first, tmp_path / "old"), prepared=False)
    for name, data in {"renamed": COIN, "a": COIN | {"counts": COIN["counts"].astype(float)}}.items():
        with pytest.raises(InputError, match="didn't store its splits"):
            fine_tune(tmp_path / name, old, {name: data})
    assert inherited_leak(fine_tune(tmp_path / "new", old, {"b": OTHER})) is None
    assert new_run(tmp_path / "settings", None, from_run=old.folder, data={"a": COIN}).record.sessions[0].rows["test"]


@pytest.mark.parametrize("task", ["mtm", "vision", "cells", "snn"])
def test_a_released_run_can_be_fine_tuned_on_its_own_data(tmp_path, task):
    old = load_run(TESTS / "fixtures" / "format-2" / task)
    run = new_run(tmp_path, None, kind="train", init_from=old.folder, overrides={"data.split_seed": 3})
    assert all(one.splits for one in stored_lineage(run).sessions)
    assert [one.rows["test"] for one in run.record.sessions] == [one.rows["test"] for one in old.record.sessions]


def test_an_old_fine_tune_supports_no_claim_unless_it_is_shown_to_be_clean(first, tmp_path):
    parent = as_released(copy_of(first, tmp_path / "parent"))

    def old_fine_tune(name, data):
        run = new_run(tmp_path / name, tiny("decode"), data={name: data}, overrides=LABEL)
        run.files.write(run.record.model_copy(update={"init_from": str(parent.folder)}))
        return as_released(run)

    renamed = old_fine_tune("renamed", COIN | {"counts": COIN["counts"][..., ::-1]})
    assert "trained or chosen on renamed" in inherited_leak(renamed)
    same_split, other_data = old_fine_tune("a", COIN), old_fine_tune("b", OTHER)
    assert inherited_leak(same_split) is None and inherited_leak(other_data) is None
    shutil.rmtree(parent.folder)
    assert "is gone" in inherited_leak(other_data)


def rows_in(run, column, *splits):
    (data,) = run.store()
    found = [row for split in splits for row in data.read(split).get(column, ())]
    return {np.sort(row.astype(float), axis=None).tobytes() for row in found}


def pictures(order):
    images = np.random.default_rng(0).integers(0, 256, (60, 4, 4), np.uint8)
    return {"images": images[order], "labels": (np.arange(60) % 2)[order]}


def reordered(arrays, units=slice(None)):
    return {name: one[::-1][..., units if name == "responses" else slice(None)] for name, one in arrays.items()}


STILLS = stills(60) | {"responses": RANDOM.random((60, 6))}
CELLS = RANDOM.poisson(3, (80, 40))
ROWS = {
    "images, renamed": ("vision", "responses", STILLS, STILLS),
    "images, with the units reordered": ("vision", "responses", STILLS, reordered(STILLS, slice(None, None, -1))),
    "videos": ("vision", "responses", clips(20, 30), reordered(clips(20, 30))),
    "cells": ("cells", "values/counts", CELLS, CELLS[:4:-1].astype(np.float32)),
    "pictures": ("snn", "image", pictures(slice(None)), pictures(slice(50, 3, -1))),
}


@pytest.mark.parametrize("kind", ROWS)
def test_other_tasks_keep_their_held_out_rows_too(tmp_path, kind):
    task, column, old, new = ROWS[kind]
    settings = {"data.skip_frames": 2} if kind == "videos" else {}
    first = local_run(tmp_path / "first", tiny(task), data={"a": old}, overrides=settings)
    second = fine_tune(tmp_path / "second", first, {"b": new}, {"data.split_seed": 1}, local_run)
    for split, used in (("val", ["train"]), ("test", ["train", "val"])):
        assert (held := rows_in(second, column, split)) and not held & rows_in(first, column, *used)
    assert sum(second.record.sessions[0].rows.values()) == len(next(iter(new.values())) if task != "cells" else new)
    assert "split as in the earlier runs" in second.record.sessions[0].notes[-1]


def test_another_animal_may_see_the_same_images_but_some_of_the_same_units_are_refused(tmp_path):
    first = local_run(tmp_path / "first", tiny("vision"), data={"a": STILLS})
    other = fine_tune(tmp_path / "other", first, {"b": STILLS | {"responses": RANDOM.random((60, 6))}})
    assert not any("earlier runs" in note for note in other.record.sessions[0].notes)
    with pytest.raises(InputError, match="same data as session a of the run first"):
        fine_tune(tmp_path / "some", first, {"b": reordered(STILLS, slice(3))})
