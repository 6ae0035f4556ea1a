import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytrain_neuro import InputError, predict
from raytrain_neuro.cli.main import main
from raytrain_neuro.inference import files as spool
from raytrain_neuro.inference.files import file_stems
from tests.local_run import local_run
from tests.spike_files import write_every_format

TESTS = Path(__file__).parents[1]
TINY = TESTS / "tiny"
UNITS = np.array(["a", "time", "quiet", "c", "=d"])


def recording(bins=333, seed=0):
    counts = np.random.default_rng(seed).poisson([1, 2, 0, 1, 3], (bins, 5))
    return {"counts": counts, "bin_size": 0.02, "unit_ids": UNITS}


def arrays(paths):
    with np.load(paths[0], allow_pickle=False) as stored:
        return dict(stored)


@pytest.fixture(scope="module")
def spikes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spikes")
    for seed, name in enumerate(("day1", "day2")):
        np.savez(folder / f"{name}.npz", **recording(seed=seed))
    overrides = {"data.min_rate": 0.1, "data.sessions": "day?"}
    return local_run(folder / "run", TINY / "mtm.yaml", data=folder, overrides=overrides)


@given(st.lists(st.text(max_size=300) | st.sampled_from(["A", "a", "..", "NUL", "../x", "x/y", "x_y"]), unique=True))
def test_file_names_are_safe_and_distinct(ids):
    stems = file_stems(ids)
    assert len({stem.casefold() for stem in stems}) == len(ids)
    for stem in stems:
        assert not set(stem) & set('/\\:*?"<>|\0\n') and stem[0] not in ".-" and stem != "NUL"
        assert len(f"{stem}.parquet".encode()) <= 255


def test_a_session_in_other_bins_than_it_was_trained_in_is_refused(spikes, tmp_path):
    np.savez(tmp_path / "day1.npz", **recording() | {"bin_size": 0.1})
    with pytest.raises(InputError, match=r"day1 has bins of 0\.1 s, but was trained with bins of 0\.02 s"):
        predict(spikes, data=tmp_path / "day1.npz", out=tmp_path / "out")


def test_the_command_writes_every_bin_once_for_numpy_and_pandas(spikes, capsys):
    assert main(["predict", str(spikes.folder)]) == 0
    paths = [Path(line) for line in capsys.readouterr().out.splitlines()]
    assert [path.name for path in paths] == ["day1.npz", "day1.parquet", "day2.npz", "day2.parquet"]
    stored, table = arrays(paths), pd.read_parquet(paths[1])
    np.testing.assert_allclose(stored["time"], np.arange(333) * 0.02)
    assert stored["unit_ids"].tolist() == ["a", "time", "c", "=d"] and stored["session"] == "day1"
    np.testing.assert_array_equal(table[[f"rates/{unit}" for unit in stored["unit_ids"]]], stored["rates"])
    np.testing.assert_array_equal(table.time, stored["time"])
    # With four units, each pass hides one. The first and last bins are in one window alone.
    for start, alone in ((0, slice(5)), (323, slice(7, 10))):
        window = recording()["counts"][None, start : start + 10]
        direct = spikes.best_model().predict(window, session="day1", hidden=UNITS == "c")[0, alone, 3]
        np.testing.assert_allclose(stored["rates"][start:][alone, 2], np.exp(direct) / 0.02, rtol=1e-4)
    in_memory = spikes.best_model().outputs(recording()["counts"], session="day1")
    for name in ("rates", "denoised"):
        np.testing.assert_allclose(in_memory[name][:, UNITS != "quiet"], stored[name], rtol=1e-4)
    np.testing.assert_allclose(in_memory["latents"], stored["latents"], atol=1e-4)
    np.testing.assert_array_equal(stored["counts"], recording()["counts"][:, UNITS != "quiet"])
    trained = spikes.store()[0]
    for split in ("train", "val", "test"):
        assert np.sum(stored["split"] == split) == trained.extent(split).lengths.sum()


def test_units_are_matched_by_id_and_row_groups_change_nothing(spikes, tmp_path, monkeypatch):
    data, order = recording(1500), [4, 0, 3, 1]
    plain = arrays(predict(spikes, data={"day2": data}, out=tmp_path / "plain"))
    monkeypatch.setattr(spool, "GROUP_BYTES", 1)
    shuffled = data | {"counts": data["counts"][:, order], "unit_ids": UNITS[order]}
    paths = predict(spikes, data={"day2": shuffled}, out=tmp_path / "shuffled")
    np.testing.assert_array_equal(arrays(paths)["rates"], plain["rates"])
    np.testing.assert_array_equal(pd.read_parquet(paths[1])["rates/a"], plain["rates"][:, 0])


def test_short_trials_and_the_time_between_them_are_predicted_too(tmp_path):
    run = local_run(
        tmp_path / "run",
        TINY / "mtm.yaml",
        data={"day1": recording(600) | {"counts": recording(600)["counts"].reshape(-1, 10, 5)}},
    )
    random = np.random.default_rng(0)
    data = {"spike_times": np.sort(random.uniform(0, 5, 500)), "spike_units": random.choice(UNITS, 500)}
    data["trials"] = np.array([[1, 1.5], [2, 2.06], [3, 3.02], [4, 4.2]])
    stored = arrays(predict(run, data={"day1": data}, out=tmp_path))
    inside = stored["trial"] >= 0
    assert (
        np.bincount(stored["sample"][inside]).tolist()
        == np.bincount(stored["trial"][inside]).tolist()
        == [25, 3, 1, 10]
    )
    np.testing.assert_allclose(stored["time"][inside][25:29], [2, 2.02, 2.04, 3])
    assert len(stored["time"]) > 4.8 / 0.02 and set(stored["split"]) == {"none"}
    assert np.isfinite(stored["rates"]).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": {"other": recording()}}, "wasn't trained on session 'other'.*train --init-from"),
        ({"data": {"day1": recording() | {"unit_ids": [*UNITS[:4], "e"]}}}, "lacks units.*=d"),
        ({"data": {"day1": recording() | {"unit_ids": ["a", "time", "new", "c", "=d"]}}}, "has units.*new"),
        ({"overrides": {"data.bin_size": 0.05}}, "data.bin_size was fixed"),
        ({"overrides": {"model.width": 8}}, "model.width was fixed"),
        ({"overrides": {"data.sample_rat": 8}}, "Did you mean data.sample_rate"),
        ({"data": []}, "data is empty"),
    ],
)
def test_what_doesnt_fit_the_model_is_refused(spikes, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        predict(spikes, out=tmp_path, **options)
    assert not list(tmp_path.iterdir())


def test_every_spike_format_is_predicted_with_no_time_twice(tmp_path):
    (folder := tmp_path / "data").mkdir()
    write_every_format(folder)
    overrides = {"data.file_bin_size": 0.02, "train.epochs": 1, "data.keep_duplicates": True}
    run = local_run(tmp_path / "run", TINY / "mtm.yaml", data=folder, overrides=overrides)
    for data, path in zip(run.store(), predict(run)[1::2], strict=True):
        table = pd.read_parquet(path)
        assert len(table) >= sum(data.extent(split).lengths.sum() for split in ("train", "val", "test"))
        assert np.diff(np.sort(table.time)).min() > 0.0199 and table.notna().all(axis=None)


def test_only_the_same_prediction_is_replaced(spikes, tmp_path):
    theirs = Path(shutil.copy(spikes.folder.parent / "day1.npz", tmp_path))
    before = theirs.read_bytes()
    with pytest.raises(InputError, match="give another --out"):
        predict(spikes, data=theirs, out=tmp_path)
    assert theirs.read_bytes() == before
    out = tmp_path / "out"
    assert predict(spikes, data=theirs, out=out) == predict(spikes, data=theirs, out=out)
    with pytest.raises(InputError, match="give another --out"):
        predict(spikes, data={"day1": recording(seed=1)}, out=out)


def test_a_classifier_takes_new_images_under_any_name(tmp_path):
    run = local_run(tmp_path / "run", TINY / "snn.yaml")
    images = np.random.default_rng(0).random((7, *run.record.sessions[0].info["shape"]))
    paths = predict(run, data={"../new: images": images})
    stored, table = arrays(paths), pd.read_parquet(paths[1])
    assert paths[0].parent == run.folder / "predictions" and stored["session"] == "../new: images"
    assert table.id.tolist() == list("0123456")
    assert table.class_name.tolist() == stored["classes"][stored["probabilities"].argmax(1)].tolist()
    np.testing.assert_allclose(table[[f"probabilities/{name}" for name in stored["classes"]]].sum(axis=1), 1, rtol=1e-5)


def test_new_cells_need_only_the_same_features(tmp_path):
    counts = np.random.default_rng(0).poisson(2, (60, 8))
    run = local_run(tmp_path / "run", TINY / "cells.yaml", data={"old": counts})
    old, new = (arrays(predict(run, data=data)) for data in ({"old": counts}, {"new": counts[10:20]}))
    np.testing.assert_allclose(new["embedding"], old["embedding"][10:20], atol=1e-5)
    with pytest.raises(InputError, match="features"):
        predict(run, data={"narrow": counts[:, :5]})
    with pytest.raises(InputError, match="was given in memory"):
        predict(run)


@pytest.mark.parametrize("frames", [(), (14,)], ids=["images", "videos"])
def test_vision_agrees_with_best_model(tmp_path, frames):
    random, kind = np.random.default_rng(0), "videos" if frames else "images"
    data = {kind: random.random((20, *frames, 8, 8)), "responses": random.poisson(2, (20, *frames, 8))}
    overrides = {"data.window_frames": 9, "data.skip_frames": 2} if frames else {}
    run = local_run(tmp_path / "run", TINY / "vision.yaml", data={"v": data}, overrides=overrides)
    stored = arrays(predict(run, data={"v": data}))
    window, first = ((slice(None), slice(9)), (slice(None), slice(5))) if frames else (..., ...)
    direct = run.best_model().predict(data[kind][window], session="v")[first]  # Later frames are blended.
    np.testing.assert_allclose(stored["responses"].reshape(20, *frames, 8)[first], direct, rtol=1e-4)
    with pytest.raises(InputError, match="images of shape"):
        predict(run, data={"v": data | {kind: data[kind][..., :6]}}, out=tmp_path / "out")


def test_a_labs_own_task_needs_trust_and_its_own_sessions(tmp_path):
    run = local_run(tmp_path / "run", TESTS / "toy.yaml")
    with pytest.raises(InputError, match="--trust"):
        predict(run.folder)
    table = pd.read_parquet(predict(run.folder, trusted=True)[1])
    assert table.split.value_counts().to_dict() == {"train": 21, "val": 5, "test": 5}
    with pytest.raises(InputError, match="wasn't trained on session 's3'"):
        predict(
            run, data=tmp_path, out=tmp_path / "out", overrides={"data.train_rows": [2] * 4, "data.val_rows": [0] * 4}
        )
    assert not list((tmp_path / "out").glob("*s3*"))


def test_without_data_only_the_runs_own_sessions_are_predicted(tmp_path):
    np.savez(tmp_path / "first.npz", **recording())
    run = local_run(tmp_path / "run", TINY / "mtm.yaml", data=tmp_path)
    np.savez(tmp_path / "later.npz", **recording())
    assert [path.name for path in predict(run)] == ["first.npz", "first.parquet"]
