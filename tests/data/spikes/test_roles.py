"""What each variable is taken for, and what its values mean."""

import h5py
import hdf5storage
import numpy as np
import pandas as pd
import pytest
import scipy.io

from raytrain_neuro import InputError, read
from tests.behaviour_files import FORMATS, STARTS, TIMES, TRIALS, UNITS, Saved, assert_follows, assert_trials, walk
from tests.spike_files import reference_counts, write_alf
from tests.spike_sessions import inspect, prepare, refusal

CLOCK = np.arange(3600) / 30
X, Y = walk(CLOCK).T
START, END = TRIALS.T
SPIKES = {"spike_times": TIMES, "spike_units": UNITS}
TRAINS = [TIMES[unit == UNITS] for unit in range(3)]


@pytest.fixture
def beside(tmp_path):
    def write(**tables):
        for name, columns in ({"spikes": {"time": TIMES, "unit": UNITS}} | tables).items():
            pd.DataFrame(columns).to_csv(tmp_path / f"day1_{name}.csv", index=False)
        return tmp_path

    return write


def cells(*items):
    array = np.empty((1, len(items)), object)
    for place, item in enumerate(items):
        array[0, place] = item
    return array


def structs(**fields):
    return np.array(list(zip(*fields.values(), strict=True)), [(name, "O") for name in fields])


@pytest.fixture
def matlab(tmp_path):
    return lambda **variables: scipy.io.savemat(tmp_path / "s.mat", variables) or tmp_path / "s.mat"


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("length", [6.0, 300.0])
def test_a_track_that_starts_again_is_no_angle(tmp_path, format, length):
    saved = Saved(format, values=lambda times: np.tile(times[:, None] / 12 % 1 * length, 2))
    signal = read(saved.write(tmp_path))[0].signals[saved.signal]
    assert signal.period is None and np.nanmax(signal.resample(STARTS, 0.02)) <= length


def test_a_track_as_long_as_a_turn_is_asked_about_unless_its_unit_tells(beside):
    data = beside(a={"time": CLOCK, "position": CLOCK * 30 % 360}, b={"time": CLOCK, "position_cm": CLOCK * 30 % 360})
    assert "period: 360" in refusal(data, targets="a") and read(data)[0].signals["b"].period is None
    assert [read(data, variables={"a": {"period": one}})[0].signals["a"].period for one in (0, 360)] == [None, 360]


def test_a_resting_value_or_a_label_is_no_code_for_missing(beside):
    speed, side = np.maximum(np.sin(CLOCK), 0), np.sign(np.sin(CLOCK + 0.1))
    signals = read(beside(run={"time": CLOCK, "speed": speed, "side": side}))[0].signals
    np.testing.assert_allclose(signals["run/speed"].values, speed)
    np.testing.assert_array_equal(signals["run/side"].values, side)


@pytest.mark.parametrize("in_blocks", [False, True])
@pytest.mark.parametrize(("column", "ids", "name"), [("who", ["b", "a"], "a"), ("animal_id", [2, 1], "animal_id_1")])
def test_the_rows_of_two_animals_are_kept_apart(beside, in_blocks, column, ids, name):
    both = [
        pd.DataFrame({"time": CLOCK, column: one, "x": X + more, "y": Y})
        for one, more in zip(ids, (99, 0), strict=True)
    ]
    rows = pd.concat(both) if in_blocks else pd.concat(both).sort_values("time", kind="stable")
    assert_follows(read(beside(pose=rows))[0].signals[f"pose/{name}"])


def test_mixed_rows_with_nothing_to_tell_them_apart_are_asked_about():
    mixed = {"x": np.column_stack([X, X + 99]).ravel(), "x_timestamps": np.repeat(CLOCK, 2)}
    assert "several values for the same time" in refusal({"s": SPIKES | mixed}, signals="x")


def test_samples_in_packets_have_no_gaps_but_a_dropout_is_one():
    times = (np.arange(2400)[:, None] / 20 + np.arange(4) / 1000).ravel()
    times = times[(times < 50) | (times > 52)]
    signal = read({"s": SPIKES | {"p": walk(times), "p_timestamps": times}})[0].signals["p"]
    assert_follows(signal, known=0.97)
    assert np.isnan(signal.resample([51.0], 0.02)).all()


def test_a_tables_signal_has_only_its_measurements(beside):
    others = {"frame": np.arange(3600), "n": 7 + np.arange(3600), "valid": X // 50, "date": "2024-03-05", "gain": 2}
    data = beside(position={"y": Y, "video_time_s": CLOCK, "x": X} | others)
    (recording,), (session,) = read(data), inspect(data)["sessions"]
    assert_follows(recording.signals["position"])
    assert "position/frame" in recording.signals and list(session["unused"]) == ["position/date"]
    assert read(data, variables={"position": {"columns": ["y", "n"]}})[0].signals["position"].columns == ["y", "n"]


@pytest.mark.parametrize(
    "columns",
    [
        {"onset": START, "duration": 2.0},
        {"onset": START, "duration_ms": 2000},
        {"onset": START + 0.5, "offset": START + 0.7, "start_time": START, "stop_time": END},
        {"tStart": START, "stim_start": START + 1, "tEnd": END},
        {"start_frame": START * 30, "end_frame": END * 30, "trial_start_s": START, "trial_end_s": END},
    ],
)
def test_the_edges_of_trials(beside, matlab, columns):
    table = pd.DataFrame(columns)
    for data in (beside(trials=table) / "day1_spikes.csv", {"s": SPIKES | {"trials": table}}):
        assert_trials(read(data)[0])
    assert_trials(read(matlab(spikes=cells(*TRAINS), trials=structs(**table)))[0])


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({"start": START, "trial_start": START - 0.4}, "several columns could be its start"),
        ({"start": START, "end": 2.0}, "duration: end"),
        ({"start": 0 * START, "end": 2.0}, "every start is the same"),
        ({"start": START, "duration": 2000}, "doesn't fit starts 3 s apart"),
    ],
)
def test_edges_in_doubt(beside, columns, words):
    assert words in refusal(beside(trials=columns) / "day1_spikes.csv")


def test_which_table_has_the_trials(beside):
    licks, trials = ({"trial": np.arange(40), "start": START + late, "end": END} for late in (0.4, 0))
    assert read(beside(licks=licks))[0].trials.empty
    assert_trials(read(beside(task=trials))[0])
    data = beside(sounds=licks)
    assert "several tables could be the trials" in refusal(data / "day1_spikes.csv")
    assert_trials(read(data, variables={"task": {"role": "trials"}})[0])
    assert_trials(read(beside(trial_info=trials))[0])


def test_a_table_with_no_known_column_can_be_declared(beside):
    data = beside(runs={"a": START, "b": END}, camera={"x": X, "y": Y})
    variables = {"runs": {"role": "trials", "start": "a", "end": "b"}, "camera": {"rate": 30}}
    assert_trials(recording := read(data, variables=variables)[0])
    assert_follows(recording.signals["camera"])


def test_matlab_behaviour_in_its_usual_layouts(matlab):
    path = matlab(
        spikes=cells(*TRAINS),
        pos={"t": CLOCK, "xy": walk(CLOCK).T},
        tracking=np.column_stack([CLOCK[::2], walk(CLOCK[::2])]),
        trial_start=START,
        trial_end=END,
        choice=np.arange(40) % 2,
        lick_times=cells(*START[:, None] + np.arange(5) / 9),
    )
    assert_trials(recording := read(path, variables={"tracking": {"times": 0}})[0])
    assert_follows(recording.signals["pos/xy"]), assert_follows(recording.signals["tracking"])
    assert "choice" in recording.trials and set(inspect(path)["sessions"][0]["unused"]) == {"lick_times", "tracking"}


@pytest.mark.parametrize("shape", [(40, 150), (60, 60)])
def test_behaviour_has_the_axes_of_matlabs_counts(matlab, shape):
    bins = shape[0] * shape[1]
    counts, xy = reference_counts(TIMES, UNITS, 0, bins, 3), walk(np.arange(bins) * 0.02 + 0.01)
    path = matlab(spikes=counts.reshape(*shape, 3).T, xy=xy.reshape(*shape, 2).T, x=xy[:, 0].reshape(shape).T)
    signals = read(path, axes=["units", "bins", "trials"], file_bin_size=0.02)[0].signals
    (
        np.testing.assert_array_equal(signals["xy"].values, xy),
        np.testing.assert_array_equal(signals["x"].values, xy[:, 0]),
    )


@pytest.mark.parametrize("padding", [np.nan, 0])
@pytest.mark.parametrize("turned", [False, True])
def test_padded_spike_times_outrank_licks(matlab, padding, turned):
    padded = np.array([np.r_[train, np.full(999 - len(train), padding)] for train in TRAINS])
    licks = cells(*START[:, None] + np.arange(8) / 9)
    prepare(matlab(spike_times=padded.T if turned else padded, lick_times=licks)).assert_holds(TIMES, UNITS)
    assert "no spikes in a layout" in refusal(matlab(lick_times=licks))


def test_two_vectors_are_spikes_by_their_names_or_as_declared(matlab):
    for variables in ({"spike_times": TIMES, "spike_clusters": UNITS}, {"sp": {"st": TIMES, "clu": UNITS}}):
        prepare(matlab(**variables)).assert_holds(TIMES, UNITS)
    declared = {"a": {"role": "spikes", "units": "b", "time_unit": "ms"}}
    for data in (matlab(a=TIMES * 1000, b=UNITS), {"s": {"a": TIMES * 1000, "b": UNITS}}):
        np.testing.assert_allclose(read(data, variables=declared)[0].spike_times()["1"], TRAINS[1])


def test_one_neurons_trials_are_not_units(matlab):
    trains = list(np.sort(np.random.default_rng(0).uniform(0, 2, (40, 30))))
    for variables in (
        {"trials": structs(spike_times=trains)},
        {"spikes": cells(*trains)},
        {"data": structs(spikes=[start + one for start, one in zip(START, trains, strict=True)])},
    ):
        assert "spikes of each trial" in refusal(path := matlab(**variables))
        assert len(read(path, axes="units")[0].units) == 40


def test_columns_beside_a_tables_counts_are_signals(tmp_path):
    times, counts = np.arange(6000) * 0.02, reference_counts(TIMES, UNITS, 0, 6000, 3)
    table = pd.DataFrame(counts).add_prefix("unit_").assign(time=times)
    table[["pos_x", "pos_y"]] = walk(times + 0.01)
    table.to_csv(tmp_path / "s.csv", index=False)
    np.testing.assert_allclose(read(tmp_path)[0].signals["behavior"].resample(times, 0.02), walk(times + 0.01))


@pytest.mark.parametrize("animals", [[], ["one", "two"]])
def test_deeplabcut(beside, animals):
    levels = {
        "scorer": ["DLC_resnet50"],
        "individuals": animals,
        "bodyparts": ["nose"],
        "coords": ["x", "y", "likelihood"],
    }
    levels, lost = {name: level for name, level in levels.items() if level}, CLOCK % 10 > 9
    points = np.tile(np.column_stack([X + 500 * lost * np.sin(99 * X), Y, 0.99 - 0.9 * lost]), len(animals) or 1)
    header = pd.MultiIndex.from_product(levels.values(), names=levels)
    pd.DataFrame(points, columns=header).to_csv((data := beside()) / "day1DLC_resnet50_mazeJan1shuffle1_1000.csv")
    name = "pose/two_nose" if animals else "pose/nose"
    assert "timed in frames" in refusal(data / "day1_spikes.csv", signals=name)
    assert_follows(read(data, variables={"pose": {"rate": 30}})[0].signals[name])


def test_sleap(beside):
    rows = pd.DataFrame({"track": "a", "frame_idx": range(3600), "instance.score": X / 99, "nose.x": X, "nose.y": Y})
    data = beside(long=pd.concat([rows, rows.assign(track="b", **{"nose.x": Y})]).sort_values("frame_idx"))
    with h5py.File(data / "day1_wide.analysis.h5", "w") as file:
        file.update(tracks=np.array([[X, Y], [Y, X]])[:, :, None], node_names=["nose"], track_names=["a", "b"])
    signals = read(data, variables={name: {"rate": 30} for name in ("long", "wide.analysis")})[0].signals
    assert_follows(signals["long/a/nose"]), assert_follows(signals["long/a"])
    assert_follows(signals["wide.analysis/a_nose"])


@pytest.mark.parametrize("version", ["5", "7.3"])
def test_cells_nested_by_day_epoch_tetrode_and_cell(tmp_path, version):
    def cell(unit, start, end):
        times = TRAINS[unit][(TRAINS[unit] >= start) & (TRAINS[unit] < end)]
        return {
            "data": np.column_stack([times, 0 * times]),
            "fields": "time x",
            "timerange": np.array([start, end]) * 1e4,
        }

    def position(start, end):
        return {"data": np.column_stack([CLOCK, X, Y])[(start <= CLOCK) & (end > CLOCK)], "fields": "time x y"}

    none = np.zeros((0, 0))
    run = cells(none, cells(cell(0, 0, 60), none, cell(1, 0, 60)), cells(cell(2, 0, 60)))
    sleep = cells(none, cells(cell(0, 70, 120), none, cell(1, 70, 120)))
    for name, day in {
        "spikes": cells(run, none, sleep),
        "pos": cells(position(0, 60), none, position(70, 120)),
        "task": cells({"type": "run"}, none, {"type": "sleep"}),
    }.items():
        path, variables = str(tmp_path / f"bon{name}02.mat"), {name: cells(none, day)}
        hdf5storage.savemat(path, variables, format=version, store_python_metadata=False)
    (recording,), (asleep,) = read(tmp_path), read(tmp_path, epochs="sleep")
    assert list(recording.units.index) == ["2/1", "2/3", "3/1"] and not inspect(tmp_path)["warnings"]
    np.testing.assert_array_equal(recording.spike_times()["3/1"], TRAINS[2][TRAINS[2] < 60])
    assert recording.observed.tolist() == [[0, 60], [70, 120]] and asleep.observed.tolist() == [[70, 120]]
    assert np.isnan(recording.bin(80, 81)[1]).all(axis=0).tolist() == [False, False, True]
    assert_follows(recording.signals["pos"])


def test_a_curators_alf_files_are_read_only_when_named(tmp_path):
    alf = write_alf(tmp_path / "alf", TIMES, UNITS, clusters_acronym=np.array(["a", "b", "c"]))
    for curator in ("_av_", "_zz_"):
        np.save(alf / f"{curator}spikes.times.npy", TIMES[UNITS > 0])
        np.save(alf / f"{curator}spikes.clusters.npy", UNITS[UNITS > 0] - 1)
    (sorted_,), (curated,) = read(alf), read(alf, spikes="av")
    assert list(sorted_.units.region) == ["a", "b", "c"] and list(curated.units.region) == ["", ""]
    assert sorted_.units.spikes.sum() == len(TIMES) and curated.units.spikes.sum() == np.sum(UNITS > 0)


def test_a_target_that_is_unused_says_why():
    data = {"s": SPIKES | {"position": walk(CLOCK)}}
    with pytest.raises(InputError, match="position has no times of its length"):
        prepare(data, targets="position")
    assert_follows(read(data, variables={"position": {"rate": 30}})[0].signals["position"])


def signal_of(values, name="a", times=CLOCK):
    return read({"s": SPIKES | {name: values, f"{name}_timestamps": times}})[0].signals[name]


@pytest.mark.parametrize("kind", ["u1", "i2", "i8"])
def test_integers_and_leaping_counts_are_read_as_they_are(kind):
    counts = np.random.default_rng(0).poisson(0.3, 3600)
    counts[99:102] = 0, 6, 0
    for values in (counts, X):
        signal = signal_of(values := values.astype(kind))
        assert signal.period is None
        np.testing.assert_array_equal(signal.resample(CLOCK - 0.01, 0.02), values)


def test_lost_samples_that_are_rare_infinite_or_near_the_real_values():
    heading, lost = np.degrees(np.cumsum(np.random.default_rng(0).normal(0, 0.2, 3600))) % 360, CLOCK % 10 > 9
    for values, code in ((heading, -1), (X, np.inf)):
        np.testing.assert_array_equal(signal_of(np.where(lost, code, values)).values, np.where(lost, np.nan, values))
    with pytest.raises(InputError, match="missing: 0"):
        signal_of(np.where(CLOCK == 40, 0, X)).resample(STARTS, 0.02)
    np.testing.assert_array_equal(signal_of(speed := np.where(lost, 0, X), "speed").values, speed)


def test_the_last_word_of_a_name_tells_a_place_from_an_angle():
    assert [signal_of(CLOCK * 25 % 300, name).period for name in ("head_x", "position_angle")] == [None, 360]


def test_timestamps_in_whole_seconds_are_asked_about():
    with pytest.raises(InputError, match="too coarse"):
        signal_of(X, times=np.floor(CLOCK)).resample(STARTS, 0.02)


@pytest.mark.parametrize(
    "position",
    [
        pd.DataFrame({"x": X, "y": Y}, CLOCK),
        pd.DataFrame({"time": pd.to_datetime(CLOCK, unit="s", utc=True), "x": X, "y": Y}),
        pd.DataFrame({"frame": np.arange(3600), "x": X, "y": Y}, CLOCK),
        pd.DataFrame({"time": CLOCK, "x": X, "y": Y, "day": "Monday"}),
        pd.DataFrame(
            np.c_[X, Y, np.ones(3600)],
            CLOCK,
            pd.MultiIndex.from_product([["DLC"], ["nose"], ["x", "y", "likelihood"]], names=["scorer", "part", "axis"]),
        ),
    ],
)
def test_data_frames_of_positions(position):
    assert_follows(read({"s": SPIKES | {"position": position}})[0].signals["position"])


def test_nested_and_structured_arrays_are_structs(tmp_path):
    np.savez(tmp_path / "s.npz", **SPIKES, trials=np.rec.fromarrays([START, END], names="start,end"))
    assert_trials(read(tmp_path / "s.npz")[0])
    (recording,) = read({"s": SPIKES | {"trials": {"start": START, "end": END}, "licks": [[1, 2], [3]]}})
    assert_trials(recording)
    assert list(recording.variables.unused) == ["licks"]


def test_positions_in_a_workbook_a_parquet_index_and_a_text_clock(beside):
    rows = pd.DataFrame({"time": CLOCK, "x": X, "y": Y})[::4]
    data = beside(c=rows.assign(time=pd.to_timedelta(rows.time, "s"), count=np.arange(900) * 4, start=rows.time // 30))
    rows.to_excel(data / "day1_a.xlsx", index=False)
    rows.set_index("time").to_parquet(data / "day1_b.parquet")
    signals = read(data)[0].signals
    for name in "abc":
        assert_follows(signals[name])


def test_an_animal_that_is_seen_briefly_is_kept_apart(beside):
    rows = [{"time": CLOCK, "track": "a", "x": X, "y": Y}, {"time": CLOCK[:50], "track": "b", "x": 200, "y": 200}]
    assert_follows(read(beside(pose=pd.concat(map(pd.DataFrame, rows))))[0].signals["pose/a"])


def test_trials_among_other_tables(beside, matlab):
    events = {"trial": np.arange(40).repeat(2), "onset": START.repeat(2) + [0, 1] * 40}
    assert_trials(read(beside(trial_events=events, task={"trial": np.arange(40) % 10, "t_on": START, "t_off": END}))[0])
    bpod = {"TrialStartTimestamp": START, "TrialEndTimestamp": END}
    assert_trials(read(matlab(spikes=cells(*TRAINS), SessionData=bpod))[0])


def test_ends_that_dont_fit_their_starts(beside):
    assert "doesn't fit starts" in refusal(beside(trials={"start": START, "end": END * 1000}))
    assert_trials(read(beside(trials={"onset": START, "duration": 0}))[0], START[:, None] + [0, 3])


def test_alf_trials_with_a_row_for_each_edge(tmp_path):
    assert_trials(read(write_alf(tmp_path / "alf", TIMES, UNITS, trials_intervals=TRIALS.T))[0])


@pytest.mark.parametrize(
    "clock",
    [
        {"bin_edges": 10 + np.arange(6001) / 50},
        {"bin_centers": 10.01 + np.arange(6000) / 50},
        {"frame": np.arange(6000), "time": 10 + np.arange(6000)[:, None] / 50},
        {"t_start": 10.0},
    ],
)
def test_the_ways_to_say_when_bins_begin(clock):
    arrays = {"counts": np.ones((6000, 2)), "reaction_time": np.ones(6000), "a": walk(CLOCK), "a_times": CLOCK + 10}
    signals = read({"s": arrays | clock})[0].signals
    assert_follows(signals["a"])
    assert "reaction_time" in signals


@pytest.mark.parametrize(("name", "ticks"), [("spikes_ms", 1000), ("neuron_spikes", 1)])
def test_a_few_short_trains_are_not_units_whatever_their_name(matlab, name, ticks):
    assert "each trial" in refusal(matlab(**{name: cells(*[np.arange(1, 20) / 10 * ticks] * 8)}))


@pytest.mark.parametrize("version", ["5", "7.3"])
def test_nested_cells_with_one_epoch_an_empty_day_and_the_time_last(tmp_path, version):
    day = cells(cells(cells(*({"data": np.c_[train + 500, train], "fields": "x time"} for train in TRAINS))))
    for name, days in {"one": [day], "two": [day, cells(cells(cells({"data": np.zeros((0, 0))})))]}.items():
        variables = {"spikes": cells(*days), "notes": np.arange(3.0)}
        path = str(tmp_path / f"{name}.mat")
        hdf5storage.savemat(path, variables, format=version, store_python_metadata=False)
        (recording,) = read(path)
        assert recording.units.spikes.sum() == len(TIMES) and recording.observed.max() < 121
        assert "notes" in recording.variables.unused


@pytest.mark.parametrize("code", [0, -1, -999])
def test_a_code_for_an_event_that_never_came_is_no_time(beside, code):
    missed = np.arange(40) % 7 == 3
    start, cue = (np.where(missed, code, times) for times in (START, START + 0.3))
    assert_trials(read(beside(trials={"start": start, "end": END}))[0], np.c_[np.where(missed, np.nan, START), END])
    windows = read(beside(trials={"start": START, "end": END, "cue": cue}), align_to="cue")[0].windows
    np.testing.assert_allclose(windows[:, 0], np.where(missed, np.nan, START + 0.3))


def test_an_alf_trial_attribute_of_another_length_is_listed(tmp_path):
    alf = write_alf(tmp_path / "alf", TIMES, UNITS, trials_intervals=TRIALS, trials_choice=np.ones(39))
    assert list(inspect(alf)["sessions"][0]["unused"]) == ["trials.choice"]
