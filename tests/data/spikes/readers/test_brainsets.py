import h5py
import numpy as np
import pytest

from tests.spike_files import make_spikes, write_brainset
from tests.spike_sessions import prepare, refusal

Data = pytest.importorskip("torch_brain.data").Data
bin_spikes = pytest.importorskip("torch_brain.utils.binning").bin_spikes

TIMES, UNITS = make_spikes(units=4)
TRIALS = [(start, start + 1.5) for start in range(0, 40, 2)]


@pytest.fixture
def brainset(tmp_path):
    return lambda times=TIMES, domain=(0, 40), **more: write_brainset(
        tmp_path / "s.h5", times, UNITS, domain=domain, **more
    )


@pytest.mark.parametrize("bin_size", [0.005, 0.02, 0.05])
def test_counts_equal_torch_brain_s_own_binning(brainset, bin_size):
    times = np.sort(np.random.default_rng(0).uniform(3.3331, 43, len(UNITS)))
    path = brainset(times, [(3.3331, 20.7), (22.11, 43)], unit_columns={"id": list("abcdef")})
    session = prepare(path, bin_size=bin_size)
    assert (session.session.id, session.info["unit_ids"]) == ("s_session", list("abcdef"))
    assert session.rows[0].start == 3.3331 and not any(start < 22.11 and end > 20.7 for start, end in session.spans())
    with h5py.File(path) as file:
        data = Data.from_hdf5(file, lazy=False)
    for row in session.rows:
        np.testing.assert_array_equal(row.counts, bin_spikes(data.slice(row.start, row.end).spikes, 6, bin_size))


def test_the_file_s_three_splits_are_kept_as_they_are(brainset):
    session = prepare(brainset(train_domain=[(0, 10), (20, 40)], valid_domain=(10, 15), test_domain=(15, 21)))
    assert [(row.split, row.start) for row in session.rows] == [("train", 0), ("val", 10), ("test", 15), ("train", 21)]
    assert "1 s of the file's train split are also in another" in session.notes


def test_brainwidebench_pretraining_sets_a_test_split_aside(brainset):
    columns = {"region_allen": list("abcd"), "region_beryl": list("aabc"), "region_cosmos": list("aaab")}
    domains = {"pretrain_train_domain": (0, 30.3), "pretrain_val_domain": (30.3, 40)}
    path = brainset(unit_columns=columns, task_aligned_intervals=TRIALS, **domains)
    session = prepare(path)
    session.assert_holds(TIMES, UNITS)
    assert session.spans("val") == [(30.3, 31.5), *TRIALS[16:]] and not session.info["trials"]
    assert sorted(session.spans("train") + session.spans("test")) == TRIALS[:15] and len(session.spans("test")) == 3
    assert session.info["regions"] == list("aaab")
    assert prepare(path, region_column="region_beryl").info["regions"] == list("aabc")


def test_brainwidebench_evaluation_uses_the_spike_suite_s_splits(brainset):
    domains = {"ts1_train_domain": (0, 5), "ts1_test_domain": (5, 40)}
    domains |= {"ts2_train_domain": (0, 20), "ts2_val_domain": (20, 30), "ts2_test_domain": (30, 40)}
    session = prepare(brainset(task_aligned_intervals=TRIALS, **domains))
    assert [row.split for row in session.rows] == ["train"] * 10 + ["val"] * 5 + ["test"] * 5


def test_an_automatic_domain_keeps_the_first_trial_whole(brainset):
    with h5py.File(path := brainset(trials=TRIALS), "r+") as file:
        file["spikes/domain/start"][0], file["spikes/domain/end"][0] = TIMES[0], TIMES[-1]
    assert prepare(path).spans() == TRIALS


def test_a_spike_of_no_listed_unit_is_refused(brainset):
    assert "outside its 2 units" in refusal(brainset(unit_columns={"id": ["a", "b"]}))
