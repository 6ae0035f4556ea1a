"""Files that could be read wrongly without a word, or refused although they are ordinary."""

import shutil

import h5py
import hdf5plugin
import numpy as np
import pandas as pd
import pynwb
import pytest

from tests.spike_files import make_spikes, new_nwb, reference_counts, save_nwb, write_alf, write_nwb, write_phy
from tests.spike_sessions import inspect, prepare, refusal, sources

TIMES, UNITS = make_spikes(units=6)
OTHER = make_spikes(units=9, seed=1)
TRIALS = np.arange(0.5, 38, 2)[:, None] + [0, 1.2]
COUNTS = reference_counts(TIMES, UNITS, 0, 2000, 6)


def only(data, **settings):
    (session,) = inspect(data, **settings)["sessions"]
    return session | {"said": " ".join(session["warnings"])}


def csv(folder, name="s.csv", **columns):
    pd.DataFrame(columns).to_csv(folder / name, index=False)
    return folder / name


def with_units_tables(path, **tables):
    file = new_nwb()
    module = file.create_processing_module("ecephys", "sorted")
    for name, units in tables.items():
        module.add(table := pynwb.misc.Units(name=name, description=name))
        for unit in units:
            table.add_unit(spike_times=TIMES[unit == UNITS])
    return save_nwb(path, file)


def test_a_units_table_for_each_probe_makes_one_session(tmp_path):
    path = with_units_tables(tmp_path / "s.nwb", units_probe0=range(2), units_probe1=range(2, 6))
    session = prepare(path)
    session.assert_holds(TIMES, UNITS)
    assert session.info["unit_ids"][1:3] == ["units_probe0/1", "units_probe1/0"]
    assert only(path, spikes="units_probe1")["units"] == 4


def test_two_sortings_in_one_nwb_file_need_a_choice(tmp_path):
    path = with_units_tables(tmp_path / "s.nwb", curated=range(2), kilosort=range(6))
    assert "data.spikes to one of: curated, kilosort" in refusal(path)
    assert only(path, spikes="curated")["units"] == 2
    assert "has no 'raw'" in refusal(path, spikes="raw")


@pytest.mark.parametrize("compression", [hdf5plugin.Zstd(), hdf5plugin.Blosc()])
def test_hdf5_with_a_compression_plugin(tmp_path, compression):
    with h5py.File(path := write_nwb(tmp_path / "s.nwb", TIMES, UNITS), "r+") as file:
        values = file["units"].pop("spike_times")[()]
        file.create_dataset("units/spike_times", data=values, **compression)
    prepare(path).assert_holds(TIMES, UNITS)


def test_spikes_behind_an_external_link_are_in_the_digest(tmp_path):
    with h5py.File(path := write_nwb(tmp_path / "s.nwb", TIMES, UNITS), "r+") as file:
        values = file["units"].pop("spike_times")[()]
        file["units/spike_times"] = h5py.ExternalLink("sorted.bin", "/times")
    assert "sorted.bin, which can't be opened" in refusal(path)
    digests = set()
    for shift in (1, 0):
        with h5py.File(tmp_path / "sorted.bin", "w") as file:
            file["times"] = values + shift
        digests.add(sources(path)[0].digest())
    assert len(digests) == 2
    prepare(path).assert_holds(TIMES, UNITS)


@pytest.mark.parametrize("older_units", [4, 9])
def test_alf_takes_nothing_from_another_sorting(tmp_path, older_units):
    older = {"clusters_acronym": ["CA1"] * older_units, "clusters_depths": np.arange(older_units)}
    write_alf(tmp_path / "alf/probe00", *make_spikes(units=older_units, seed=1), **older)
    write_alf(tmp_path / "alf/probe00/pykilosort", TIMES, UNITS)
    session = only(tmp_path)
    assert (session["units"], session["spikes"], session["regions"]) == (6, len(TIMES), {})
    assert "clusters.acronym" in session["said"]
    assert only(tmp_path, spikes=".")["regions"] == {"CA1": older_units}


def test_alf_takes_no_clusters_from_the_sorting_that_a_revision_replaced(tmp_path):
    write_alf(tmp_path / "alf/probe00", *OTHER, clusters_acronym=["CA1"] * 9)
    write_alf(tmp_path / "alf/probe00/#2024-05-06#", TIMES, UNITS)
    assert (only(tmp_path)["units"], only(tmp_path)["regions"]) == (6, {})


def test_alf_trials_of_each_task_and_regions_of_electrode_sites(tmp_path):
    pytest.importorskip("iblatlas")
    write_alf(
        tmp_path / "alf/probe00/pykilosort", TIMES, UNITS, clusters_channels=range(6), channels_rawInd=range(2, 8)
    )
    np.save(tmp_path / "alf/probe00/electrodeSites.brainLocationIds_ccf_2017.npy", np.repeat([0, 385, 218], [2, 3, 3]))
    for number, trials in enumerate(np.split(TRIALS, [12])):
        (task := tmp_path / f"alf/task_0{number}").mkdir()
        np.save(task / "_ibl_trials.intervals.npy", trials)
    session = only(tmp_path)
    assert (session["trials"], session["regions"]) == (19, {"LP": 3, "VISp": 3})
    assert len(prepare(tmp_path, trial_filter="task=task_00").rows) == 12


@pytest.mark.parametrize(
    "columns",
    [
        {"group": ["good", "noise", "noise", "mua", "good", "good"], "KSLabel": ["good"] * 6},
        {"quality": ["good"] * 6, "decoder_label": ["sua", "noise", "Noise", "mua", "sua", "sua"]},
        {"is_noise": [False, True, True, False, False, False], "group": [0, 0, 0, 1, 1, 1]},
    ],
)
def test_units_that_any_column_marks_as_noise_are_left_out(tmp_path, columns):
    path = write_nwb(tmp_path / "s.nwb", TIMES, UNITS, **columns)
    assert prepare(path).info["unit_ids"] == ["0", "3", "4", "5"]


def test_a_curator_outranks_another_tools_label(tmp_path):
    tables = {"cluster_group": "cluster_id\tgroup\n1\tgood\n", "cluster_bc": "cluster_id\ttype\n1\tNOISE\n2\tNOISE\n"}
    assert prepare(write_phy(tmp_path / "ks", TIMES, UNITS, **tables)).info["unit_ids"] == ["0", "1", "3", "4", "5"]


def test_a_row_of_cluster_info_with_no_id_is_passed_over_by_its_line(tmp_path):
    info = "cluster_id\tKSLabel\tgroup\n" + "".join(f"{unit}\tgood\t\n" for unit in range(5)) + "\t\tgood\n"
    session = only(write_phy(tmp_path / "ks", TIMES, UNITS, cluster_group="id\tgroup\n2\tnoise\n", cluster_info=info))
    assert session["kept_units"] == 5 and "Line 7 of cluster_info.tsv" in session["said"]


def test_an_interval_table_that_is_not_there_is_refused_by_every_format(tmp_path):
    np.savez(tmp_path / "s.npz", counts=COUNTS.reshape(40, 50, 6), bin_size=0.02)
    paths = [write_phy(tmp_path / "ks", TIMES, UNITS), write_alf(tmp_path / "alf", TIMES, UNITS), tmp_path / "s.npz"]
    for path in [*paths, csv(tmp_path, time=TIMES, unit=UNITS), write_nwb(tmp_path / "s.nwb", TIMES, UNITS)]:
        assert "has no interval table 'stimuli'" in refusal(path, intervals="stimuli")
        assert path.suffix == ".npz" or only(path, intervals="all")["spikes"] == len(TIMES)


@pytest.mark.parametrize("kind", [np.int64, np.uint64])
def test_kilosort_s_slightly_negative_first_times_are_left_out(tmp_path, kind):
    samples = np.load((folder := write_phy(tmp_path / "ks", TIMES, UNITS)) / "spike_times.npy")[:, 0].astype(int)
    np.save(folder / "spike_times.npy", np.r_[-12, -12, -7, -3, samples[4:]].astype(kind))
    session = prepare(folder, whole=True)
    assert session.counts.sum() == len(TIMES) - 4 and "4 spikes" in session.notes


def test_phy_times_in_seconds(tmp_path):
    np.save((folder := write_phy(tmp_path / "ks", TIMES, UNITS)) / "spike_times.npy", TIMES)
    (session := prepare(folder)).assert_holds(TIMES, UNITS)
    assert "look like seconds" in session.notes


def test_a_wrong_rate_in_params_is_blamed_on_the_file_and_not_on_keys_that_it_ignores(tmp_path):
    message = refusal(write_phy(tmp_path / "ks", TIMES, UNITS, params="sample_rate = 30000000"))
    assert "sample rate that it states" in message and "data." not in message


def test_many_negative_times_are_not_offered_to_be_dropped():
    message = refusal({"s": {"spike_times": TIMES - 10, "spike_units": UNITS}})
    assert "Add a constant" in message and "drop_invalid_times" not in message


def test_one_recording_is_read_once_whatever_its_name_format_or_curation(tmp_path):
    write_phy(tmp_path / "rec/kilosort4_output/sorter_output", TIMES, UNITS)
    write_phy(tmp_path / "rec/phy", TIMES[UNITS > 0], np.minimum(UNITS[UNITS > 0], 4) + 7)
    write_nwb(tmp_path / "another_day.nwb", *OTHER)
    summary = inspect(tmp_path)
    assert [session["id"] for session in summary["sessions"]] == ["another_day", "rec_phy"]
    assert "the same recording as rec_phy" in summary["warnings"][0]
    assert only(tmp_path, sessions="*sorter_output")["units"] == 6
    assert len(inspect(tmp_path, keep_duplicates=True)["sessions"]) == 3
    csv(tmp_path, "export.csv", time=OTHER[0].round(4), unit=OTHER[1])
    np.savez(tmp_path / "binned.npz", counts=COUNTS, bin_size=0.02)
    shutil.copy(tmp_path / "binned.npz", tmp_path / "binned (1).npz")
    assert len(inspect(tmp_path)["sessions"]) == 3


def test_clocks_that_restart_are_refused_in_every_layout(tmp_path):
    second = make_spikes(15, units=6, seed=2)
    times, units = np.r_[TIMES, second[0]], np.r_[UNITS, second[1]]
    paths = [write_nwb(tmp_path / "s.nwb", times, units), write_phy(tmp_path / "ks", times, units)]
    for path in [*paths, table := csv(tmp_path, time=times, unit=units, part=np.arange(len(times)) >= len(TIMES))]:
        assert "times go back" in refusal(path)
        assert only(path, one_clock=True)["spikes"] == len(times)
    table.write_text(table.read_text().replace("part", "session"))
    assert [session["spikes"] for session in inspect(table)["sessions"]] == [len(TIMES), len(second[0])]
    message = refusal(write_nwb(tmp_path / "t.nwb", TIMES % 2 - 0.5, UNITS, trials=np.zeros((20, 2))))
    assert "start again in each trial" in message and "drop_invalid_times" not in message


def test_orders_that_only_look_like_a_restart(tmp_path):
    random = np.random.default_rng(0)
    shuffled_trials = random.permutation(20)[(TIMES // 2).astype(int)]
    for key in (UNITS // 3, shuffled_trials, UNITS * 20 + shuffled_trials, random.random(len(TIMES))):
        order = np.argsort(key, kind="stable")
        prepare(csv(tmp_path, time=TIMES[order], unit=UNITS[order])).assert_holds(TIMES, UNITS)


@pytest.mark.parametrize("own_clocks", [True, False])
def test_trial_numbers_that_restart_in_each_condition(tmp_path, own_clocks):
    stimulus, trial = np.divmod((TIMES // 2).astype(int), 5)
    time = TIMES % 2 if own_clocks else TIMES
    path = csv(tmp_path, stimulus=stimulus * 45, trial=trial + 1, unit=UNITS, time=time, depth=UNITS * 20)
    prepare(path).assert_holds(TIMES, UNITS)
    assert (only(path)["trials"], only(path)["trial_columns"]) == (20, ["stimulus", "trial"])


def test_a_column_that_may_or_may_not_name_trials_needs_a_choice(tmp_path):
    side, trial = np.divmod((TIMES // 2).astype(int), 10)
    path = csv(tmp_path, side=side, trial=trial, unit=UNITS, time=TIMES % 2)
    assert "data.trial_id=[side, trial]" in refusal(path)
    prepare(path, trial_id=["side", "trial"]).assert_holds(TIMES, UNITS)
    path = csv(tmp_path, burst=np.arange(len(TIMES)) % 2, trial=TIMES // 2, unit=UNITS, time=TIMES % 2)
    prepare(path, trial_id="trial").assert_holds(TIMES, UNITS)
    phases = csv(tmp_path, stimulus=TIMES % 2 > 1, trial=TIMES // 2, unit=UNITS, time=TIMES % 2)
    assert only(phases)["trials"] == 20


def test_a_channel_and_a_sort_code_name_a_unit(tmp_path):
    session = prepare(csv(tmp_path, channel=UNITS // 2 + 1.0, sort=UNITS % 2 + 1.0, time=TIMES))
    session.assert_holds(TIMES, UNITS)
    assert session.info["unit_ids"][:3] == ["1/1", "1/2", "2/1"]


def test_a_column_for_each_unit(tmp_path):
    columns = {f"unit_{unit}": pd.Series(TIMES[unit == UNITS]) for unit in range(6)}
    prepare(csv(tmp_path, **columns)).assert_holds(TIMES, UNITS)


@pytest.mark.parametrize("offset", [0, 0.01])
def test_tables_of_counts(tmp_path, offset):
    times = np.float32(np.arange(2000) * 0.02 + offset)
    wide = pd.DataFrame(COUNTS, pd.Index(times, name="time")).add_prefix("n")
    long = wide.rename_axis(columns="neuron").stack().rename("spike_count").reset_index()
    for table in (wide.reset_index(), long, long[long.spike_count > 0]):
        prepare(path := csv(tmp_path, **table)).assert_holds(TIMES, UNITS)
        assert only(path)["spikes"] == len(TIMES)
    assert "Set data.bin_size to a multiple" in refusal(path, bin_size=0.03)
    assert prepare(path, bin_size=0.04, whole=True).counts.sum() == len(TIMES)
    assert "name it `count`" in refusal(csv(tmp_path, **long.rename(columns={"spike_count": "value"})))
    assert "isn't a number of spikes" in refusal(csv(tmp_path, **long.assign(spike_count=long.spike_count / 3)))


def test_a_units_total_beside_each_of_its_spikes_is_no_count(tmp_path):
    prepare(csv(tmp_path, time=TIMES, unit=UNITS, n_spikes=np.bincount(UNITS)[UNITS])).assert_holds(TIMES, UNITS)


def test_a_message_gives_the_line_of_the_fault_itself(tmp_path):
    (path := tmp_path / "s.csv").write_text('Title\n\nunit,time,note\nx,0.5,"two\nlines"\n# x\n\n1,0.7,\n1,x,\n')
    assert "line 9: the column 'time' has 'x'" in refusal(path)
