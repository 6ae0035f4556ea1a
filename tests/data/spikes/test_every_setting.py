"""Every `data.` key, against every kind of recording: it takes effect, or it is refused."""

import shutil
from functools import cache
from itertools import product

import numpy as np
import pandas as pd
import pytest
import scipy.io

from raytrain_neuro import InputError
from raytrain_neuro.data.session_writer import SessionWriter
from raytrain_neuro.data.spikes import SpikeDataConfig, find_sources, inspect_sessions, refuse_unused, write_session
from raytrain_neuro.tasks.decode.config import DecodeDataConfig
from tests.spike_files import make_spikes, new_nwb, reference_counts, write_hdf5, write_nwb, write_phy
from tests.spike_sessions import inspect, refusal

TRIALS = 30
TIMES, UNITS = make_spikes(2 * TRIALS, units=4, rate=10)
TIMES, UNITS = (one[(UNITS > 0) | (np.arange(len(UNITS)) % 5 == 0)] for one in (TIMES, UNITS))
COUNTS = reference_counts(TIMES, UNITS, 0, 100 * TRIALS, 4)
RANDOM = np.random.default_rng(0)
EDGES = 2.0 * np.arange(TRIALS)[:, None] + [0, 1.5]
COLUMNS = {name: RANDOM.integers(0, 2, TRIALS) for name in ("left", "right")}
SPEED = RANDOM.normal(size=len(COUNTS))
OF_UNITS = {"quality": ["good", "mua"] * 2, "area": list("aabb"), "layer": list("cdcd")}

# A value for each key that differs from what any of the recordings has or needs, with the keys that it builds on.
CASES = {
    "val_fraction": {"val_fraction": 0.4},
    "test_fraction": {"test_fraction": 0.4},
    "split_seed": {"split_seed": 5},
    "bin_size": {"bin_size": 0.1},
    "window": {"window": 0.4},
    "sessions": {"sessions": "another"},
    "subjects": {"subjects": {"cori": "*"}},
    "intervals": {"intervals": "stimuli"},
    "region_column": {"region_column": "layer"},
    "quality": {"quality": "good"},
    "unit_filter": {"unit_filter": "id != 1"},
    "min_rate": {"min_rate": 8.5},
    "trial_filter": {"trial_filter": "left != right"},
    "epochs": {"epochs": "wake"},
    "time_range": {"time_range": [0, 45]},
    "align_to": {"align_to": "cue"},
    "align_window": {"align_to": "start", "align_window": [0.2, 0.8]},
    "gap": {"gap": 3.3},
    "train_fraction": {"train_fraction": 0.5},
    "folds": {"folds": 3},
    "fold": {"folds": 3, "fold": 1},
    "signals": {"signals": "pupil"},
    "trial_columns": {"trial_columns": "right"},
    "targets": {"targets": "right"},
    "target_kinds": {"target_kinds": "angle"},
    "variables": {"signals": "speed", "variables": {"speed": {"offset": 0.5}}},
    "spikes": {"spikes": "others"},
    "axes": {"axes": ["units", "bins"]},
    "tables": {"tables": "../tables/trials.csv", "trial_columns": "extra"},
    "trial_id": {"trial_id": "right"},
    "sample_rate": {"sample_rate": 20_000},
    "time_unit": {"time_unit": "ms"},
    "file_bin_size": {"file_bin_size": 0.01},
}
# These say what to do if the data has some property. Each is tested on data that has it.
CONDITIONAL = {
    *("skip_bad_files", "keep_duplicates", "keep_wider_bins", "use_file_splits", "one_clock", "drop_invalid_times"),
    "same_units",  # In tests/commands/test_predicted_units.py.
}
KINDS = (
    *("times.npz", "trials.npz", "counts.npz", "binned.npz", "own_splits.npz", "bare.npz"),
    *("own_clocks.csv", "latents.h5"),
)
FORMATS = ("untimed_trials", "units.nwb", "phy", "counts.mat", "simulated")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    top = tmp_path_factory.mktemp("settings")

    def place(name):
        (top / name).mkdir()
        return top / name / name

    clock = {"speed_timestamps": 0.02 * np.arange(len(SPEED)), "pupil_timestamps": 0.02 * np.arange(len(SPEED))}
    signals, epochs = {"speed": SPEED, "pupil": -SPEED}, {"intervals/wake": [[0, 40.0]], "intervals/stimuli": EDGES[9:]}
    timed = {"spike_times": TIMES, "spike_units": UNITS, **signals, **clock, **OF_UNITS, **epochs}
    trials, binned = {"trials": EDGES, "cue": EDGES[:, 0] + 0.3, **COLUMNS}, {"counts": COUNTS, "bin_size": 0.02}
    np.savez(place("times.npz"), **timed)
    np.savez(place("trials.npz"), **timed, **trials)
    np.savez(place("own_splits.npz"), **timed, **trials, split=np.repeat(["train", "val", "test"], [20, 5, 5]))
    np.savez(place("counts.npz"), **binned, **signals, **OF_UNITS, **epochs)
    np.savez(place("bare.npz"), **binned, speed=SPEED, regions=list("aabb"))
    by_trial = {name: one.reshape(TRIALS, 100, -1) for name, one in {"counts": COUNTS, **signals}.items()}
    np.savez(place("binned.npz"), **by_trial, bin_size=0.02, cue=np.full(TRIALS, 0.3), **COLUMNS, **OF_UNITS)
    scipy.io.savemat(place("counts.mat"), binned | {"speed": SPEED})
    write_hdf5(place("latents.h5"), train_spikes_heldin=by_trial["counts"], train_behavior=by_trial["speed"])
    trial = (TIMES // 2).astype(int)
    rows = pd.DataFrame({"time_s": TIMES, "unit": UNITS, "trial": trial} | {k: v[trial] for k, v in COLUMNS.items()})
    rows.assign(time_s=TIMES % 2).to_csv(place("own_clocks.csv"), index=False)
    for name in ("phy", "untimed_trials"):
        write_phy(place(name), TIMES, UNITS)
    untimed = pd.DataFrame({"trial": range(TRIALS), "cue": trials["cue"], **COLUMNS})
    untimed.to_csv(top / "untimed_trials" / "untimed_trials" / "trials.csv", index=False)
    (top / "tables").mkdir()
    pd.DataFrame({"start": EDGES[5:, 0], "end": EDGES[5:, 1], "extra": 1}).to_csv(
        top / "tables" / "trials.csv", index=False
    )
    file = new_nwb()
    for name in COLUMNS:
        file.add_trial_column(name, name)
    for number, (start, end) in enumerate(EDGES):
        file.add_trial(start, end, **{name: values[number] for name, values in COLUMNS.items()})
    write_nwb(place("units.nwb"), TIMES, UNITS, file=file, **OF_UNITS)
    return top


def outcome(folder, kind, task, settings, given=()):
    """All that training would get, or the error."""
    targets = {"latents.h5": "behavior", "own_clocks.csv": "left", "binned.npz": "left", "own_splits.npz": "left"}
    base = {"targets": targets.get(kind, "speed")} if task == "decode" else {}
    base |= {"file_bin_size": 0.02} if kind == "latents.h5" else {}
    values = base | settings
    config = DecodeDataConfig(**values).for_readers() if task == "decode" else SpikeDataConfig(**values)
    (scratch := folder / "scratch").mkdir()
    try:
        source = find_sources([] if kind == "simulated" else [folder / kind / kind], config)[0]
        refuse_unused([source], given, inherited=True)
        write_session(source, config, writer := SessionWriter(scratch))
        session = writer.close(source.id, "").session
        return session.model_dump(exclude={"notes"}), [path.read_bytes() for path in sorted(scratch.iterdir())]
    except InputError as error:
        return error
    finally:
        shutil.rmtree(scratch)


@cache
def plain(folder, kind, task, *settings):
    return outcome(folder, kind, task, dict(settings))


def test_every_key_has_a_case():
    assert {*CASES, *CONDITIONAL} == set(SpikeDataConfig.model_fields) == set(DecodeDataConfig.model_fields)


# The tasks share the readers, so the formats that are slow to open are tried with one.
@pytest.mark.parametrize(("kind", "task"), [*product(KINDS, ["mtm", "decode"]), *product(FORMATS, ["mtm"])])
def test_a_setting_takes_effect_or_is_refused(folder, kind, task):
    assert not isinstance(error := plain(folder, kind, task), InputError), error
    ignored = []
    for key, settings in CASES.items():
        others = [(name, value) for name, value in settings.items() if name != key]
        after = outcome(folder, kind, task, settings, [key])
        if not isinstance(after, InputError) and after == plain(folder, kind, task, *others):
            ignored.append(key)
    assert not ignored


def test_a_key_that_fits_one_file_of_a_folder_is_taken(folder, tmp_path):
    write_phy(tmp_path / "sorted", *make_spikes(20, seed=1), params=None, cluster_group="cluster_id\tgroup\n1\tgood\n")
    shutil.copy(folder / "bare.npz" / "bare.npz", tmp_path)
    sessions = inspect(tmp_path, sample_rate=30_000, quality="good")["sessions"]
    assert {session["id"].split("_")[-1]: session["kept_units"] for session in sessions} == {"bare": 4, "sorted": 1}
    assert "data.axes would have no effect" in refusal(tmp_path, sample_rate=30_000, axes=["bins", "units"])


def test_what_a_space_or_an_earlier_run_sets_may_be_idle(folder):
    path = folder / "own_splits.npz" / "own_splits.npz"
    sources = find_sources([path], SpikeDataConfig(val_fraction=0.1, sample_rate=30_000))
    refuse_unused(sources, [], inherited=True)
    with pytest.raises(InputError, match=r"data\.sample_rate would have no effect"):
        refuse_unused(sources, [])
    with pytest.raises(InputError, match=r"data\.val_fraction would have no effect"):
        refuse_unused(sources, ["data.val_fraction"], inherited=True)


@pytest.mark.parametrize("kind", ["binned.npz", "own_clocks.csv"])
def test_a_range_of_time_is_refused_where_trials_have_no_common_clock(folder, kind):
    assert "data.align_window" in refusal(folder / kind / kind, time_range=[0, 1])


def test_conditional_keys_act_on_data_that_meets_their_condition():
    timed, binned = {"spike_times": TIMES, "spike_units": UNITS}, {"counts": COUNTS}
    for key, data in {
        "skip_bad_files": {"a": timed, "b": {"counts": -COUNTS}},
        "keep_duplicates": {"a": timed, "b": timed},
        "keep_wider_bins": {"a": binned | {"bin_size": 0.1}},
        "use_file_splits": {"a": timed | {"trials": EDGES, "split": np.resize(["train", "val", "test"], TRIALS)}},
        "one_clock": {"a": timed | {"spike_times": TIMES % 30}},
        "drop_invalid_times": {"a": timed | {"spike_times": np.r_[np.nan, TIMES[1:]]}},
    }.items():
        results = []
        for value in (False, True):
            try:
                results.append(inspect_sessions(data, SpikeDataConfig(**{key: value})))
            except InputError:
                results.append(None)
        assert results[1] and results[0] != results[1], key
    for key in ("one_clock", "drop_invalid_times"):
        assert "no file has spike times" in refusal({"a": binned}, **{key: True})
