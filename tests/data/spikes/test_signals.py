"""Signals and trial columns: as each format stores them, and on the spikes' bins."""

import warnings

import h5py
import numpy as np
import pandas as pd
import pynwb
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytrain_neuro import InputError, read
from raytrain_neuro.data.spikes import Signal
from raytrain_neuro.data.spikes.contents import Series, Times
from raytrain_neuro.data.spikes.readers import spike_table
from tests.spike_files import make_spikes, new_nwb, write_alf, write_hdf5, write_nwb, write_phy
from tests.spike_sessions import inspect, prepare, refusal, sources

TIMES, UNITS = make_spikes(units=4)
TRIALS = pd.DataFrame({"start": np.arange(0.5, 38, 2), "end": np.arange(0.5, 38, 2) + 1.2, "side": [*"LR" * 9, "L"]})
CLOCK = np.arange(4000) / 100


def signal(times, values):
    return Signal(Series("s", np.asarray(values), {"": Times(times)}))


@given(
    offset=st.sampled_from([0.0, 0.0137, 1234.5678, 1.7e9]),
    lag=st.floats(0, 3),
    rate=st.floats(4, 2000),
    gap=st.tuples(st.floats(5, 10), st.floats(0.8, 4)),
    bin_size=st.sampled_from([0.005, 0.02, 0.1]),
    as_nan=st.booleans(),
)
def test_a_signal_stays_aligned_with_the_spikes(offset, lag, rate, gap, bin_size, as_nan):
    """The signal is the time itself, so each spike's bin must hold that spike's time."""
    times = lag + np.arange(int(15 * rate)) / rate
    lost = (times > gap[0]) & (times < sum(gap))
    stamps, values = (times, np.where(lost, np.nan, times)) if as_nan else (times[~lost], times[~lost])
    spikes = np.sort(np.random.default_rng(0).uniform(0, 20, 300))
    arrays = {"spike_times": offset + spikes, "spike_units": np.zeros(300, int)}
    (row, *rest) = prepare(
        {"s": arrays | {"clock": values, "clock_timestamps": offset + stamps}},
        signals="clock",
        bin_size=bin_size,
        whole=True,
    ).rows
    counts, clock = (np.concatenate([one.columns[name] for one in [row, *rest]]) for name in ("counts", "clock"))
    seen = np.repeat(clock, counts[:, 0])
    assert np.nanmax(np.abs(seen - spikes)) <= bin_size + 1e-5
    before, after = times[times <= gap[0]][-1], times[times >= sum(gap)][0]
    spans = np.array([[times[0], before], [after, times[-1]]])
    inside, near = (
        (np.abs(spikes[:, None] - spans.mean(1)) < np.diff(spans)[:, 0] / 2 + s).any(1) for s in (-bin_size, bin_size)
    )
    assert np.isfinite(seen[inside]).all() and np.isnan(seen[~near]).all()


@pytest.mark.parametrize(("period", "lowest"), [(2 * np.pi, 0), (2 * np.pi, -np.pi), (360, 0)])
@pytest.mark.parametrize("rate", [30, 500])
def test_an_angle_is_averaged_round_the_circle(period, lowest, rate):
    times, starts = np.arange(10 * rate) / rate, np.arange(490) * 0.02
    found = signal(times, (times / 3 * period) % period + lowest).resample(starts, 0.02)
    error = (found - lowest - (starts + 0.01) / 3 * period + period / 2) % period - period / 2
    assert np.abs(error).max() < period / 1000 and lowest <= found.min() < found.max() < lowest + period


def test_labels_are_never_blended_and_a_clock_that_restarts_is_refused():
    assert set(signal(CLOCK, np.arange(4000) // 7 % 2 * 5).resample(np.arange(100) * 0.05, 0.05)) == {0, 5}
    with pytest.raises(InputError, match=r"go back after 19\.99 s"):
        signal(CLOCK % 20, CLOCK).resample([0.0], 0.02)


def assert_same_table(ours, theirs):
    assert set(ours) == set(theirs)
    for name, values in theirs.items():
        values = np.array([value.decode() if isinstance(value, bytes) else value for value in values])
        np.testing.assert_array_equal(np.array(ours[name].tolist()), values, err_msg=name)


def test_real_nwb_files_equal_pynwb(real_data):
    for path in real_data.glob("*/*.nwb"):
        with warnings.catch_warnings(action="ignore"), pynwb.NWBHDF5IO(path, "r") as io:
            file, (recording,) = io.read(), read(path)
            series = [one for one in file.objects.values() if isinstance(one, pynwb.TimeSeries)]
            series = [one for one in series if getattr(one, "external_file", None) is None]
            assert set(recording.signals) == {one.name for one in series}
            for one in series:
                np.testing.assert_array_equal(recording.signals[one.name].values, one.get_data_in_units())
                np.testing.assert_array_equal(recording.signals[one.name].timestamps, one.get_timestamps())
            for ours, theirs in zip(recording.spike_times().values(), file.units["spike_times"][:], strict=True):
                np.testing.assert_array_equal(ours, np.sort(theirs))
            for name, table in file.intervals.items():
                theirs = table.to_dataframe().rename(columns={"start_time": "start", "stop_time": "end"})
                ours = read(path, intervals=name)[0].trials
                # pynwb passes over a column that the table's `colnames` forgot.
                group = table["start_time"].data.parent
                assert_same_table(ours, theirs.assign(**{key: group[key][:] for key in set(ours) - set(theirs)}))


def test_real_head_direction_equals_pynapple(real_data):
    import pynapple as nap

    file = nap.load_file(str(path := next(real_data.glob("head-direction/*.nwb"))))
    (recording,), (in_memory,) = read(path, epochs="wake"), read(file, epochs="wake")
    np.testing.assert_array_equal(recording.signals["ry"].values, file["ry"].values)
    np.testing.assert_array_equal(in_memory.signals["ry"].values, file["ry"].values)
    starts, counts = recording.bin(700, 800)
    np.testing.assert_array_equal(counts, in_memory.bin(700, 800)[1])
    assert np.abs(counts - file["units"].count(0.02, nap.IntervalSet(700, 800)).values).sum() < counts.sum() / 100
    assert (
        recording.signals["ry"].period == 2 * np.pi
        and np.isfinite(recording.signals["ry"].resample(starts, 0.02)).all()
    )
    assert np.isnan(recording.signals["ry"].resample(starts - 600, 0.02)).all()


def test_real_brainsets_equal_h5py(real_data):
    for path in real_data.glob("perich2018/*.h5"):
        (recording,) = read(path)
        with h5py.File(path) as file:
            assert set(recording.signals) == {"cursor/pos", "cursor/vel", "cursor/acc"}
            for name, one in recording.signals.items():
                np.testing.assert_array_equal(one.values, file[name])
                np.testing.assert_array_equal(one.timestamps, file["cursor/timestamps"])
            columns = {name: one for name, one in file["trials"].items() if not name.endswith("_mask")}
            assert_same_table(recording.trials, columns | {"result": columns["result"].asstr()[()]})
            start, end = (file[f"cursor_outlier_segments/{edge}"][()] for edge in ("start", "end"))
        badly_tracked = start[end - start > 0.05] + 0.02
        assert len(badly_tracked) and np.isnan(recording.signals["cursor/vel"].resample(badly_tracked, 0.02)).all()


def test_real_npz_files_equal_numpy(real_data):
    for path in real_data.glob("ratgps/*.npz"):
        (recording,) = read(path, bin_size=0.2)
        starts, counts = recording.bin()
        np.testing.assert_array_equal(counts, np.load(path)["counts"])
        np.testing.assert_allclose(recording.signals["position"].resample(starts, 0.2), np.load(path)["position"])
    for path in real_data.glob("steinmetz2019/*.npz"):
        theirs = {name: np.load(path)[name] for name in ("contrast_left", "contrast_right", "feedback_type")}
        assert_same_table(read(path)[0].trials.drop(columns=["start", "end", "clock_zero"]), theirs)


@pytest.fixture
def nwb(tmp_path):
    def save(scale=1):
        file, options = new_nwb(), {"name": "speed", "unit": "m/s"}
        raw = np.arange(800, dtype=np.int16).reshape(400, 2) * scale
        file.add_acquisition(
            pynwb.TimeSeries(data=raw, rate=10.0, starting_time=2.5, conversion=0.1, offset=-3.0, **options)
        )
        behaviour = pynwb.behavior.BehavioralTimeSeries(pynwb.TimeSeries(data=CLOCK, timestamps=CLOCK, **options))
        file.create_processing_module("behavior", "").add(behaviour)
        return write_nwb(tmp_path / "s.nwb", TIMES, UNITS, file=file)

    return save


def test_nwb_series_with_a_rate_a_conversion_and_one_name(nwb):
    signals = read(path := nwb())[0].signals
    assert set(signals) == {"acquisition/speed", "BehavioralTimeSeries/speed"}
    with pynwb.NWBHDF5IO(path) as io:
        theirs = io.read().acquisition["speed"]
        np.testing.assert_allclose(signals["acquisition/speed"].values, theirs.get_data_in_units())
        np.testing.assert_allclose(signals["acquisition/speed"].timestamps, theirs.get_timestamps())
    assert inspect(path)["sessions"][0]["signals"]["acquisition/speed"] == {"shape": [400, 2], "unit": "m/s"}
    assert "has no signal 'sped'" in refusal(path, signals="sped")


def test_a_file_that_pynwb_refuses_for_a_fault_elsewhere_is_read(nwb):
    with h5py.File(path := nwb(), "r+") as file:
        del file["session_start_time"]
    with pytest.raises(AttributeError), pynwb.NWBHDF5IO(path) as io:
        io.read()
    prepare(path).assert_holds(TIMES, UNITS)


def test_a_fault_in_listing_the_signals_costs_a_prediction_only_a_note(nwb):
    with h5py.File(path := nwb(), "r+") as file:
        file["acquisition/speed/data"].attrs["conversion"] = "tenths"
    session = prepare(path, whole=True, targets="acquisition/speed")
    session.assert_holds(TIMES, UNITS)
    assert "Not all its signals are written" in session.notes and "tenths" in session.notes
    sources(path, targets="acquisition/speed")[0].extra_digest()
    assert "tenths" in refusal(path, targets="acquisition/speed")


def test_a_named_signal_is_in_the_caches_key_but_not_in_the_recordings_identity(nwb):
    digests = [[s.digest(), s.extra_digest()] for n in (1, 2) for s in sources(nwb(n), signals="acquisition/speed")]
    assert digests[0][0] == digests[1][0] == sources(nwb())[0].digest() and digests[0][1] != digests[1][1]


def test_ibl_wheel_cameras_and_trial_columns(tmp_path):
    alf = write_alf(tmp_path / "alf/probe00", TIMES, UNITS).parent
    moving = CLOCK[(CLOCK < 10) | (CLOCK > 15)]
    np.save(alf / "_ibl_wheel.timestamps.npy", moving), np.save(alf / "_ibl_wheel.position.npy", moving * 2)
    np.save(alf / "_ibl_leftCamera.times.npy", CLOCK), np.save(alf / "_ibl_trials.goCue_times.npy", TRIALS.start + 0.1)
    pd.DataFrame({"pupilDiameter_raw": CLOCK * 3}).to_parquet(alf / "_ibl_leftCamera.features.pqt")
    TRIALS.set_axis(["intervals_0", "intervals_1", "side"], axis=1).to_parquet(alf / "_ibl_trials.table.pqt")
    (recording,) = read(tmp_path)
    assert_same_table(recording.trials, TRIALS.assign(goCue_times=TRIALS.start + 0.1))
    np.testing.assert_array_equal(recording.signals["leftCamera.pupilDiameter_raw"].values, CLOCK * 3)
    assert recording.signals["wheel.position"].resample([12.0], 0.02) == pytest.approx(24.02)


def test_neural_latents_behaviour(tmp_path):
    counts, velocity = np.ones((10, 20, 3)), np.arange(320.0).reshape(8, 20, 2)
    tensors = {"train_spikes_heldin": counts[:8], "eval_spikes_heldin": counts[8:], "train_behavior": velocity}
    rows = prepare(write_hdf5(tmp_path / "s.h5", **tensors), file_bin_size=0.02, signals="behavior").rows
    np.testing.assert_allclose([row.columns["behavior"] for row in rows[:8]], velocity, atol=1e-6)
    assert np.isnan(rows[8].columns["behavior"]).all()


@pytest.mark.parametrize("layout", ["in phy", "beside phy", "beside a table", "prefixed"])
def test_tables_beside_the_spikes(tmp_path, layout):
    prefix, folder = "day1_" * (layout == "prefixed"), tmp_path / ("day1" if layout == "in phy" else "")
    if "phy" in layout:
        path = write_phy(tmp_path / "day1", TIMES, UNITS)
    else:
        pd.DataFrame({"time": TIMES, "unit": UNITS}).to_csv(path := tmp_path / f"{prefix}spikes.csv")
    TRIALS.to_csv(folder / f"{prefix}trials.csv", sep=";", decimal=",")
    pd.DataFrame({"Time (ms)": CLOCK * 1000, "x": CLOCK, "y": -CLOCK}).to_csv(folder / f"{prefix}position.csv")
    assert not inspect(tmp_path)["warnings"]
    if prefix:
        pd.DataFrame({"time": TIMES[:900] + 1, "unit": UNITS[:900]}).to_csv(tmp_path / "day2_spikes.csv")
        assert not read(tmp_path)[1].signals
    (recording,) = read(path)
    assert_same_table(recording.trials, TRIALS)
    assert set(recording.signals) == {"position", "position/x", "position/y"}
    row = prepare(path, signals="position", trial_columns="side").rows[1]
    assert row.columns["side"] == "R" and row.columns["position"][0] == pytest.approx([2.505, -2.505])
    before = sources(path)[0].extra_digest()
    TRIALS[1:].to_csv(folder / f"{prefix}trials.csv")
    assert sources(path)[0].extra_digest() != before


def test_a_table_that_could_be_either_sessions_is_named_or_has_a_session_column(tmp_path):
    for day in (1, 2):
        write_phy(tmp_path / f"day{day}", *make_spikes(seed=day))
    TRIALS.to_csv(tmp_path / "trials.csv")
    assert all("name it in data.tables" in " ".join(one.notes) and one.trials.empty for one in read(tmp_path))
    assert [len(one.trials) for one in read(tmp_path, tables="../trials.csv")] == [19, 19]
    TRIALS.assign(session=np.where(TRIALS.start < 10, "day1", "Day2")).to_csv(tmp_path / "trials.csv")
    assert [len(one.trials) for one in read(tmp_path)] == [5, 14]


def test_tables_beside_spikes_whose_clock_restarts_are_matched_by_trial(tmp_path):
    pd.DataFrame({"trial": TIMES // 2, "time": TIMES % 2, "unit": UNITS}).to_csv(tmp_path / "spikes.csv")
    pd.DataFrame({"trial": np.arange(20)[::-1], "cue": np.arange(20)[::-1] / 50}).to_csv(tmp_path / "trials.csv")
    pd.DataFrame({"trial": CLOCK // 2, "time": CLOCK % 2, "x": CLOCK}).to_csv(tmp_path / "hand.csv")
    session = prepare(tmp_path, align_to="cue", signals="hand")
    session.assert_holds(TIMES, UNITS)
    assert session.spans()[3] == (6.06, 7.06) and session.rows[3].columns["hand"][0] == pytest.approx(6.065)


def test_a_table_of_many_sessions_is_parsed_once(tmp_path, monkeypatch):
    passes, frames = [], spike_table.SpikeColumns.frames
    monkeypatch.setattr(spike_table.SpikeColumns, "frames", lambda self: passes.append(1) or frames(self))
    sessions = np.arange(len(TIMES)) % 50
    pd.DataFrame({"session": sessions, "time": TIMES, "unit": UNITS}).to_csv(tmp_path / "s.csv")
    assert [one["spikes"] for one in inspect(tmp_path)["sessions"]] == np.bincount(sessions).tolist()
    assert len(passes) == 1
