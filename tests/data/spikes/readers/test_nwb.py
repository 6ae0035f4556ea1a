import h5py
import numpy as np
import pynwb
import pytest

from raytrain_neuro.data.spikes.readers import hdf5
from tests.spike_files import make_spikes, new_nwb, save_nwb, write_nwb
from tests.spike_sessions import inspect, prepare, refusal, sources

TIMES, UNITS = make_spikes(units=4)
TRIALS = [(start + 0.0137, start + 1.6) for start in range(0, 40, 2)]


@pytest.fixture
def nwb(tmp_path):
    return lambda times=TIMES, **options: write_nwb(tmp_path / "s.nwb", times, UNITS, **options)


def with_electrodes(locations):
    file = new_nwb()
    group = file.create_electrode_group("shank", "shank", "M1", file.create_device("probe"))
    file.add_electrode_column("layer", "layer")
    for number, location in enumerate(locations):
        file.add_electrode(id=100 + number, group=group, location=location, layer=f"L{number}")
    return file


def test_trials_that_start_off_the_bin_grid(nwb, monkeypatch):
    monkeypatch.setattr(hdf5.pieces, "__defaults__", (500,))
    session = prepare(nwb(trials=TRIALS))
    session.assert_holds(TIMES, UNITS)
    assert session.spans()[1] == (2.0137, 3.5937) and session.info["trials"] and len(session.rows) == 20


def test_repeated_ids_and_units_with_no_spikes(nwb):
    path = nwb(id=[3, 4, 5, 6, 7], location=["CA1", "CA1", "", "unknown", "DG"])
    with h5py.File(path, "r+") as file:
        file["units/id"][1] = 3
    session = prepare(path)
    session.assert_holds(TIMES, UNITS)
    assert session.info["unit_ids"] == ["3", "3#2", "5", "6", "7"]
    assert session.info["regions"] == ["CA1", "CA1", "", "", "DG"] and "1 of 5 units never fire" in session.notes


def test_regions_through_indexed_electrodes(nwb):
    path = nwb(file=with_electrodes(["CA1", "DG", "DG"]), electrodes=[[0], [0, 1, 2], [2], [0]], location=[""] * 4)
    assert prepare(path).info["regions"] == ["CA1", "DG", "DG", "CA1"]
    assert prepare(path, region_column="layer").info["regions"] == ["L0", "L0", "L2", "L0"]
    assert "Did you mean layer?" in refusal(path, region_column="layers")


def test_regions_through_electrodes_with_no_index(nwb):
    path = nwb(file=with_electrodes(["CA1", "DG"]), electrodes=[[1], [0], [1], [1]])
    with h5py.File(path, "r+") as file:
        del file["units/electrodes_index"]
    assert prepare(path).info["regions"] == ["DG", "CA1", "DG", "DG"]


def test_regions_through_a_peak_channel_or_a_group_or_not_at_all(nwb):
    path = nwb(file=with_electrodes(["CA1", "DG"]), peak_channel_id=[101, 100, 101, 5])
    assert prepare(path).info["regions"] == ["DG", "CA1", "DG", ""]
    file = with_electrodes(["unknown"])
    assert prepare(nwb(file=file, electrode_group=[file.electrode_groups["shank"]] * 4)).info["regions"] == ["M1"] * 4
    assert "no regions" in prepare(nwb(file=with_electrodes(["none"]), electrodes=[[0]] * 4)).notes


def test_other_interval_tables_are_offered_and_picked(nwb):
    file = new_nwb()
    table = file.create_time_intervals("stimuli")
    for start, stop in TRIALS:
        table.add_interval(start, stop)
    path = nwb(file=file)
    assert "data.intervals can pick: stimuli" in prepare(path).notes
    assert len(prepare(path, intervals="stimuli").rows) == 20
    assert "Did you mean stimuli?" in refusal(path, intervals="stimulus")
    assert prepare(nwb(trials=TRIALS), intervals="all", whole=True).spans() == [(0, 40)]


def test_unobserved_and_invalid_time_is_in_no_row(nwb):
    file = new_nwb()
    file.add_invalid_time_interval(30.0, 32.0)
    common = [[0.0, 10.0], [15.0, 40.0]]
    path = nwb(file=file, obs_intervals=[common, [[1.0, 10.0], [15.0, np.inf]], common, [[0.0, 5.0]]])
    assert prepare(path, whole=True).spans() == [(1, 10), (15, 30), (32, 40)]
    session = prepare(path)
    assert session.info["unit_ids"] == ["0", "1", "2"]
    session.assert_holds(TIMES[UNITS < 3], UNITS[UNITS < 3])


@pytest.mark.parametrize("trial_ticks", [1, 1000])
def test_times_in_milliseconds_with_trials_in_either_unit(nwb, trial_ticks):
    path = nwb(TIMES * 1000, trials=np.array(TRIALS) * trial_ticks)
    assert "data.time_unit" in refusal(path)
    session = prepare(path, time_unit="ms")
    session.assert_holds(TIMES, UNITS)
    assert len(session.rows) == 20


def test_a_split_column_is_respected(nwb):
    file = new_nwb()
    file.add_trial_column("split", "split")
    for number, (start, stop) in enumerate(TRIALS):
        file.add_trial(start, stop, split="val" if number < 5 else "train")
    splits = [row.split for row in prepare(nwb(file=file)).rows]
    assert splits[:5] == ["val"] * 5 and (splits.count("val"), splits.count("test")) == (5, 3)


def test_quality_labels(nwb):
    path = nwb(quality=["good", "noise", "MUA", "Good"])
    assert prepare(path).info["unit_ids"] == ["0", "2", "3"]
    assert prepare(path, quality="good").info["unit_ids"] == ["0", "3"]
    assert "good, mua, noise" in refusal(path, quality="excellent")
    assert inspect(path, quality="good")["sessions"][0]["units"] == 4


def test_the_digest_follows_what_is_read_and_ignores_raw_traces(nwb):
    plain = sources(nwb(trials=TRIALS))[0].digest()
    file = new_nwb()
    file.add_acquisition(pynwb.TimeSeries(name="raw", data=np.ones(99), unit="V", rate=1.0))
    assert sources(nwb(trials=TRIALS, file=file))[0].digest() == plain
    for change in ({"times": TIMES + 0.001}, {"trials": TRIALS[1:]}, {"location": list("abcd")}):
        assert sources(nwb(**{"trials": TRIALS} | change))[0].digest() != plain


@pytest.mark.parametrize("target", ["wheel_speed", "abs(wheel_speed)", "abs(WheelSpeed)", "-`wheel speed`"])
def test_the_digest_follows_a_targets_signal_however_that_is_spelt(nwb, target):
    def digest(scale):
        file = new_nwb()
        file.add_acquisition(pynwb.TimeSeries(name="wheel_speed", data=scale * np.arange(400), unit="m", rate=10.0))
        return sources(nwb(file=file), targets=[target])[0].extra_digest()

    assert digest(1.0) == digest(1.0) != digest(2.0)


def test_a_file_open_in_the_user_s_notebook_can_be_read(nwb):
    with pynwb.NWBHDF5IO(path := nwb(), "r"):
        prepare(path).assert_holds(TIMES, UNITS)


def test_files_that_cannot_be_used(nwb, tmp_path):
    assert "no units table" in refusal(save_nwb(tmp_path / "behaviour.nwb", new_nwb()))
    with h5py.File(path := nwb(), "r+") as file:
        file["units/spike_times_index"][1] = 0
    assert "doesn't match" in refusal(path)
    with h5py.File(path, "r+") as file:
        del file["units/spike_times"]
        file.create_dataset("units/spike_times", (12_500_000_000,), "f8", chunks=(1000,))
    assert "claims 100.0 GB" in refusal(path)
