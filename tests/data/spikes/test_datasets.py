"""A Recording's Datasets and conversions have what a run's exam has."""

import pickle
import sys

import cloudpickle
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from raytrain_neuro import InputError, read
from raytrain_neuro.config.load import load_space
from raytrain_neuro.data.session import SPLITS
from raytrain_neuro.training.preparation import local_store
from tests.spike_files import make_spikes

PERICH, HEAD = "perich2018/c_20131003_center_out_reaching.h5", "head-direction/A2929-200711.nwb"
STEINMETZ = "steinmetz2019/cori_2016-12-14.npz"


def session(**more):
    times, units = make_spikes(seconds=120)
    clock = np.arange(0, 120, 0.01)
    speed = np.where((clock > 30) & (clock < 33), np.nan, np.sin(5 * clock))
    return {"day": {"spike_times": times, "spike_units": units, "speed": speed, "speed_timestamps": clock, **more}}


def assert_same_as_run(data, cache, **settings):
    (recording,), target = read(data, **settings), settings.get("targets")
    space = load_space("decode" if target else "mtm", {f"data.{key}": value for key, value in settings.items()})
    (run,) = local_store(space.task_class, space.config(), data, cache)
    size = run.session.bin_size
    for split, dataset in zip(SPLITS, recording.datasets(fill=not target), strict=True):
        np.testing.assert_array_equal(recording.split_intervals()[split], run.session.intervals[split])
        assert (dataset.unit_ids, dataset.bin_size) == (run.session.unit_ids, size)
        items = next(iter(DataLoader(dataset, len(dataset))))
        if not target or run.session.spikes.targets[target]["per_trial"]:
            exam = run.read(split)
            np.testing.assert_array_equal(items[0] if target else items, exam["counts"])
            assert not target or np.array_equal(items[1], exam[target])
            continue
        exam = run.columns(split)
        rows = zip(exam["start"], run.extent(split).lengths, strict=True)
        centres = np.concatenate([start + (np.arange(bins) + 0.5) * size for start, bins in rows])
        (times, counts), (_, values) = (dataset.stitch(one).values() for one in items)
        ours, theirs = (np.isfinite(one).reshape(len(one), -1).all(1) for one in (values, exam[target]))
        np.testing.assert_allclose(times[ours], centres[theirs], rtol=0, atol=1e-6)
        np.testing.assert_array_equal(values[ours], exam[target][theirs])
        np.testing.assert_array_equal(counts[ours], exam["counts"][theirs])
        if split == "train":
            spans = np.array(run.session.intervals[split])
            assert (np.searchsorted(spans.ravel(), times) % 2 == 1).all()


@pytest.mark.parametrize("decoding", [True, False])
@pytest.mark.parametrize(
    ("file", "target"),
    [(PERICH, "cursor/vel"), ("ratgps/R2192.npz", "position"), (STEINMETZ, "feedback_type"), (HEAD, "ry")],
)
def test_real_files_have_the_splits_units_bins_and_targets_of_a_run(real_data, cache, file, target, decoding):
    assert_same_as_run([real_data / file], cache, **({"targets": target} if decoding else {}))


@pytest.mark.parametrize("settings", [{}, {"targets": "speed", "window": 1, "split_seed": 3, "min_rate": 19}])
def test_settings_act_as_they_do_in_a_run(cache, settings):
    assert_same_as_run(session(), cache, **settings)


def test_a_new_id_moves_no_split():
    (first,), (second,) = read(session()), read(session())
    second.id = "other"
    np.testing.assert_equal(second.split_intervals(), first.split_intervals())


def test_a_plain_loop_meets_no_nan_and_needs_no_file(tmp_path):
    arrays = session()["day"]
    arrays["speed"][np.arange(12000) % 300 < 5] = np.nan
    np.savez(path := tmp_path / "day.npz", **arrays)
    (recording,) = read(path, targets="speed")
    (train, *_), (unfilled, *_) = recording.datasets(stride=1), recording.datasets(stride=1, fill=False)
    assert len(train) > 2 * len(recording.datasets()[0])
    path.unlink()
    counts, speed = next(iter(DataLoader(pickle.loads(cloudpickle.dumps(train)), len(train), num_workers=1)))
    assert (counts.dtype, speed.dtype, counts.shape[1:]) == (torch.float32, torch.float32, (200, 8))
    np.testing.assert_allclose(speed[train.known], np.sin(5 * train.times[train.known]), atol=0.05)
    assert speed.isfinite().all()
    np.testing.assert_array_equal(torch.stack([one for _, one in unfilled]).isfinite(), train.known)
    assert not train.known.all()


def test_a_trials_class_is_a_place_that_becomes_its_label_again():
    starts, sides = np.arange(1.0, 118), np.random.default_rng(0).choice(["left", "right"], 117)
    (recording,) = read(session(trials=np.c_[starts, starts + 0.8], side=sides), targets="side")
    test = recording.datasets()[2]
    stitched = test.stitch(places := torch.stack([side for _, side in test]))
    assert places.dtype == torch.int64
    np.testing.assert_array_equal(stitched["side"], sides[stitched["trials"]])
    np.testing.assert_allclose(test.times[:, 0], starts[test.trials] + 0.01)


def test_a_units_gaps_are_draws_or_nan():
    counts = np.random.default_rng(0).poisson(1, (3000, 6)).astype(float)
    counts[::7, 0] = np.nan
    (recording,) = read({"day": counts}, test_fraction=0)
    (filled, _, test), (unfilled, *_) = recording.datasets(), recording.datasets(fill=False)
    assert filled[0].isfinite().all() and not len(test)
    np.testing.assert_array_equal(unfilled[0], counts[(unfilled.times[0] / 0.02).astype(int)])


def test_mistakes_are_named(monkeypatch, caplog):
    with pytest.raises(InputError, match="no signal or trial column 'sped'"):
        read(session(), targets="sped")
    (recording,) = read(session())
    recording.split_intervals()
    assert "the splits are those of mtm" in caplog.text
    with pytest.raises(InputError, match="stride must be"):
        recording.datasets(stride=5)
    with pytest.raises(InputError, match="must start with the shape"):
        recording.datasets()[1].stitch(np.zeros(3))
    with pytest.raises(InputError, match="torch_brain needs spike times"):
        read({"day": np.ones((500, 3), int)})[0].to_torch_brain()
    monkeypatch.setitem(sys.modules, "pynapple", None)
    with pytest.raises(InputError, match=r"raytrain-neuro\[pynapple\]"):
        recording.to_pynapple()


def test_torch_brain_gets_the_brainset_with_the_exams_splits(real_data, tmp_path):
    brain = pytest.importorskip("torch_brain.data")
    (recording,) = read(real_data / PERICH, targets="cursor/vel")
    recording.to_torch_brain().save(tmp_path / "copy.h5")
    with brain.Data.load(tmp_path / "copy.h5") as data, brain.Data.load(real_data / PERICH) as original:
        for name, spans in zip(("train", "valid", "test"), recording.split_intervals().values(), strict=True):
            np.testing.assert_array_equal(list(getattr(data, f"{name}_domain")), spans)
        ours, theirs = data.slice(100, 110), original.slice(100, 110)
        assert data.session.id == recording.id and list(ours.units.id) == list(theirs.units.id.astype(str))
        spikes = [sorted(zip(one.spikes.timestamps, one.spikes.unit_index, strict=True)) for one in (ours, theirs)]
        assert spikes[0] == spikes[1]
        np.testing.assert_array_equal(ours.trials.target_id, theirs.trials.target_id)
        known = np.isfinite(ours.cursor.vel)
        np.testing.assert_array_equal(ours.cursor.vel[known], theirs.cursor.vel[known])
        assert known.any() and np.isnan(data.cursor.vel).any()
        expected = recording.signals["cursor/vel"].resample(data.target.timestamps - 0.01, 0.02)
        np.testing.assert_allclose(data.target.values, expected, atol=1e-4)


def test_pynapple_counts_what_the_datasets_have():
    pytest.importorskip("pynapple")
    starts = np.arange(1.0, 118)
    (recording,) = read(session(trials=np.c_[starts, starts + 1], rate=starts), targets="speed")
    objects, (counts, _) = recording.to_pynapple(), recording.datasets()[2][0]
    start = objects["test"].start[0]
    spikes = [np.sum((unit.t >= start) & (unit.t < start + len(counts) * 0.02)) for unit in objects["units"].values()]
    assert spikes == counts.sum(0).tolist()
    np.testing.assert_array_equal(objects["trials"].rate_, starts)
    np.testing.assert_array_equal(objects["speed"].values, recording.signals["speed"].values)
    assert read({"day": np.ones((500, 3), int)})[0].to_pynapple()["counts"].shape == (500, 3)
