"""MATLAB, Zarr, Excel, and other libraries' objects."""

import zipfile

import hdf5storage
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse

from raytrain_neuro import InputError, read
from tests.loops import TESTS
from tests.spike_files import SAMPLE_RATE, make_spikes, reference_counts, write_nwb
from tests.spike_sessions import inspect, prepare, refusal

TIMES, UNITS = make_spikes(units=4)
TRAINS = [TIMES[unit == UNITS] for unit in range(4)]
COUNTS = reference_counts(TIMES, UNITS, 0, 2000, 4)
TRIALS = np.arange(0.5, 38, 2)[:, None] + [0, 1.2]


def cells(items, shape=(1, -1)):
    array = np.empty(len(items), object)
    for place, item in enumerate(items):
        array[place] = item[:, None] if isinstance(item, np.ndarray) else item
    return array.reshape(shape)


@pytest.fixture(params=["5", "7.3"])
def mat(request, tmp_path):
    def save(name="s.mat", **variables):
        (path := tmp_path / name).unlink(missing_ok=True)
        if request.param == "5":
            scipy.io.savemat(path, variables)
        else:
            hdf5storage.savemat(str(path), variables, format="7.3", store_python_metadata=False)
        return path

    return save


def test_a_cell_array_with_trials_and_a_signal(mat):
    speed = {"timestamps": np.arange(400) / 10, "cm": np.arange(400.0)}
    trials = {"start": TRIALS[:, 0], "stop": TRIALS[:, 1], "rewarded": np.arange(19) % 2}
    path = mat(data=cells(TRAINS), speed=speed, trials=trials)
    session = prepare(path, signals="speed/cm", trial_filter="rewarded")
    session.assert_holds(TIMES, UNITS)
    assert session.info["unit_ids"] == ["1", "2", "3", "4"] and len(session.rows) == 9


def test_a_struct_for_each_unit(mat):
    units = np.zeros((1, 4), [("times", object), ("area", object), ("id", object)])
    for unit, train in enumerate(TRAINS):
        units[0, unit] = train[None], "CA1" if unit else "DG", np.array([[10.0 + unit]])
    (session := prepare(mat(units=units))).assert_holds(TIMES, UNITS)
    assert (session.info["unit_ids"][0], session.info["regions"]) == ("10", ["DG", "CA1", "CA1", "CA1"])


def test_cellexplorer(mat):
    spikes = {"times": cells(TRAINS), "ts": cells([np.rint(one * SAMPLE_RATE) for one in TRAINS]), "UID": np.r_[5:9]}
    (session := prepare(mat("day1.spikes.cellinfo.mat", spikes=spikes))).assert_holds(TIMES, UNITS)
    assert (session.session.id, session.info["unit_ids"]) == ("day1", list("5678"))


def test_count_matrices_in_any_order(mat):
    prepare(mat(binned=COUNTS.T, bin_size=0.02)).assert_holds(TIMES, UNITS)
    path = mat(raster=COUNTS.reshape(40, 50, 4).transpose(2, 1, 0))
    assert "data.axes=[units, bins, trials]" in refusal(path)
    assert "data.file_bin_size" in refusal(path, axes=["units", "bins", "trials"])
    prepare(path, axes=["units", "bins", "trials"], file_bin_size=0.02).assert_holds(TIMES, UNITS)


def test_a_sparse_count_matrix(tmp_path):
    scipy.io.savemat(tmp_path / "s.mat", {"spikes": scipy.sparse.csc_matrix(COUNTS.T * 1.0)})
    prepare(tmp_path / "s.mat", file_bin_size=0.02).assert_holds(TIMES, UNITS)


def test_ambiguous_matlab_files_list_their_candidates(mat):
    path = mat(spikes_m1=cells(TRAINS), spikes_pmd=cells(TRAINS[:2]))
    assert "data.spikes to one of: spikes_m1, spikes_pmd" in refusal(path)
    assert inspect(path, spikes="spikes_pmd")["sessions"][0]["units"] == 2
    assert "a cell" in refusal(mat(spikes=cells(TRAINS, (2, 2))))
    path.write_bytes(path.read_bytes()[:700])
    assert "truncated" in refusal(path)


def test_other_matlab_files_beside_a_recording_are_passed_over(mat, tmp_path):
    write_nwb(tmp_path / "s.nwb", TIMES, UNITS)
    mat("s.mat", spikes=cells(TRAINS)), mat("licks.mat", licks=cells(TRAINS[:2])), mat("notes.mat", weight=21.5)
    summary = inspect(tmp_path)
    assert [session["id"] for session in summary["sessions"]] == ["s"] and len(summary["warnings"]) == 3


def test_nwb_in_zarr_as_hdmf_zarr_writes_it(tmp_path):
    """Written by hdmf-zarr 0.13, whose version of zarr can't be installed beside ours."""
    zipfile.ZipFile(TESTS / "fixtures/nwb/zarr.zip").extractall(tmp_path)
    (recording,) = read(tmp_path, epochs="wake", trial_filter="side=left")
    assert (recording.id, recording.units.region.tolist()) == ("s", ["CA1", "CA1", "DG"])
    assert recording.units.kept.tolist() == [True, False, True] and recording.trials.start.tolist() == [0, 5, 10, 15]
    np.testing.assert_allclose(recording.spike_times()["2"], np.arange(0.12, 20, 0.25))
    np.testing.assert_allclose(recording.signals["xy"].values, np.arange(400).reshape(200, 2) / 100)
    np.testing.assert_allclose(recording.signals["b"].timestamps, np.arange(20))
    assert prepare(tmp_path).counts.sum() == 8 * 8 * 2


def test_a_workbook_with_spikes_and_trials(tmp_path):
    spikes = pd.DataFrame({"Unit": UNITS, "Time (s)": TIMES})
    with pd.ExcelWriter(path := tmp_path / "s.xlsx") as book:
        pd.DataFrame({"About": ["Mouse 3"]}).to_excel(book, sheet_name="Notes")
        spikes.to_excel(book, sheet_name="Day 1", startrow=2, startcol=1, index=False)
        pd.DataFrame(TRIALS, columns=["Start", "Stop"]).to_excel(book, sheet_name="Trials", index=False)
    (session := prepare(path)).assert_holds(TIMES, UNITS)
    assert len(session.rows) == 19
    with pd.ExcelWriter(path, mode="a") as book:
        spikes[:500].to_excel(book, sheet_name="Day 2")
    assert "data.spikes to one of: Day 1, Day 2" in refusal(path)
    assert read(path, spikes="Day 2")[0].units.spikes.sum() == 500
    path.write_bytes(path.read_bytes()[:700])
    assert "damaged" in refusal(path)


def test_pynapple_objects():
    import pynapple as nap

    support = nap.IntervalSet([0, 25], [20, 40])
    units = nap.TsGroup(
        dict(zip([3, 5, 8, 9], map(nap.Ts, TRAINS), strict=True)), support, metadata={"area": list("aabb")}
    )
    (recording,) = read(units)
    assert recording.units.region.to_dict() == {"3": "a", "5": "a", "8": "b", "9": "b"}
    np.testing.assert_array_equal(recording.observed, support.values)
    np.testing.assert_array_equal(recording.bin(0, 20)[1], reference_counts(TIMES, UNITS, 0, 1000, 4))
    trials = nap.IntervalSet(TRIALS, metadata={"hit": np.arange(19) < 5})
    speed, wake = nap.Tsd(np.arange(400) / 10, np.arange(400.0)), nap.IntervalSet(0, 8)
    data = {"day1": {"units": units, "speed": speed, "trials": trials, "wake": wake}}
    assert len(prepare(data, signals="speed", trial_filter="hit").rows) == 5
    assert len(prepare(data, epochs="wake").rows) == 4


def test_spikeinterface_sortings():
    import spikeinterface.core as si

    samples = np.rint(TIMES * SAMPLE_RATE).astype(int)
    sorting = si.NumpySorting.from_samples_and_labels([samples], [UNITS + 1], SAMPLE_RATE)
    sorting.set_property("quality", ["good", "good", "good", "noise"])
    session = prepare({"s": sorting})
    session.assert_holds(TIMES[UNITS < 3], UNITS[UNITS < 3])
    assert session.info["unit_ids"] == ["1", "2", "3"]
    with pytest.raises(InputError, match="select_segment_sorting"):
        read(both := si.append_sortings([sorting, sorting]))
    assert read(si.select_segment_sorting(both, 1))[0].units.spikes.sum() == len(TIMES)
