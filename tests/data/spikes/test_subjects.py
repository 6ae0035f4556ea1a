"""Which animal each session is from, and which of two overlapping files is kept."""

import h5py
import numpy as np
import pandas as pd
import pynwb
import pytest
import scipy.io

from raytrain_neuro import read
from raytrain_neuro.cli.main import main
from tests.spike_files import make_spikes, new_nwb, write_alf, write_brainset, write_nwb, write_phy
from tests.spike_sessions import inspect, prepare, refusal

TIMES, UNITS = make_spikes(10)
NAMES = ("cori_2016-12-14", "cori_2016-12-17", "hench_2017-06-15")


def sessions(**keys):
    return {name: {"counts": np.random.default_rng(n).poisson(1, (300, 4))} | keys for n, name in enumerate(NAMES)}


def subjects(data, **settings):
    return [session["subject"] for session in inspect(data, **settings)["sessions"]]


@pytest.mark.parametrize(("stated", "found"), [("Cori", "Cori"), ("unknown", "")])
def test_every_format_that_states_a_subject_gives_it(tmp_path, stated, found):
    file = new_nwb()
    file.subject = pynwb.file.Subject(subject_id=stated)
    write_nwb(tmp_path / "a.nwb", TIMES, UNITS, file=file)
    with h5py.File(write_brainset(tmp_path / "b.h5", TIMES, UNITS, domain=[0, 10]), "a") as brainset:
        brainset.create_group("subject").attrs["id"] = stated
    write_alf(tmp_path / stated / "2024-05-01" / "001" / "alf", TIMES, UNITS)
    pd.DataFrame({"time": TIMES, "unit": UNITS, "mouse": stated}).to_csv(tmp_path / "d.csv", index=False)
    arrays = {"spike_times": TIMES, "spike_units": UNITS, "subject": stated}
    np.savez(tmp_path / "e.npz", **arrays)
    scipy.io.savemat(tmp_path / "f.mat", arrays)
    assert subjects(tmp_path, keep_duplicates=True) == [found] * 6
    assert prepare({"g": arrays}).session.subject == found


@pytest.mark.parametrize("setting", ["^[a-z]+", r"(\w+)_20", {"cori": "cori_*", "hench": ["other", NAMES[2]]}])
def test_the_setting_names_subjects_and_outranks_the_files(setting):
    assert [one.subject for one in read(sessions(subject="mouse"), subjects=setting)] == ["cori", "cori", "hench"]


def test_a_setting_that_misses_a_session_or_fits_it_twice_is_refused():
    assert "no subject for session hench" in refusal(sessions(), subjects="cori")
    assert "to both a and b" in refusal(sessions(), subjects={"a": "*", "b": "cori*"})
    assert "fits no session id" in refusal(sessions(subject="mouse"), subjects="forssmann")
    assert subjects(sessions(subject="mouse"), subjects="cori") == ["cori", "cori", "mouse"]


@pytest.mark.parametrize("setting", ["^[a-z]+", "{cori: cori_*, hench: hench_*}"])
def test_inspect_shows_the_subjects(tmp_path, capsys, setting):
    for name, arrays in sessions(bin_size=0.02).items():
        np.savez(tmp_path / f"{name}.npz", **arrays)
    assert main(["inspect", str(tmp_path), "--set", f"data.subjects={setting}"]) == 0
    assert "cori: cori_2016-12-14, cori_2016-12-17\n" in capsys.readouterr().out


@pytest.mark.parametrize("count", [1, 4, 7])
@pytest.mark.parametrize("name", ["a_part", "z_part"])
def test_a_session_is_kept_over_a_file_with_some_of_its_units(tmp_path, name, count):
    write_phy(tmp_path / "full", TIMES, UNITS)
    part = {"spike_times": TIMES[count > UNITS], "spike_units": UNITS[count > UNITS]}
    np.savez(tmp_path / f"{name}.npz", **part, regions=["CA1"] * count, trials=np.arange(10)[:, None] + [0, 1])
    summary = inspect(tmp_path)
    assert [session["id"] for session in summary["sessions"]] == ["full"]
    assert f"Left out {name}: it is a part of" in summary["warnings"][0]
