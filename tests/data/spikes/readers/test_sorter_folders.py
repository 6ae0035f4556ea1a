import importlib.util

import numpy as np
import pandas as pd
import pytest

from tests.spike_files import make_spikes, write_alf, write_phy
from tests.spike_sessions import inspect, prepare, refusal, sources

TIMES, UNITS = make_spikes(units=4)
CLUSTERS = np.array([2, 7, 40, 900])[UNITS]
LABELS = "cluster_id\tgroup\n2\tgood\n7\tnoise\n40\tmua\n900\tgood\n"


@pytest.fixture
def phy(tmp_path):
    return lambda **options: write_phy(tmp_path / "day1", TIMES, CLUSTERS, **options)


def test_phy_with_gaps_in_ids_and_only_templates(phy):
    folder = phy()
    (folder / "spike_clusters.npy").rename(folder / "spike_templates.npy")
    session = prepare(folder / "params.py")
    session.assert_holds(TIMES, UNITS)
    assert (session.session.id, session.info["unit_ids"]) == ("day1", ["2", "7", "40", "900"])


@pytest.mark.parametrize(
    "text",
    [
        LABELS.upper().replace("\n", "\r\n").encode("utf-8-sig"),
        LABELS.replace("\t", ";").replace("\n", "\r").encode("utf-16"),
        "Curated on Monday\n\n" + LABELS.replace("\t", ", ").replace("2,", "2.0,") + ",\n\n",
        LABELS.replace("\t", "   ").replace("cluster_id", "id"),
    ],
)
def test_phy_labels_as_people_save_them(phy, text):
    folder = phy(cluster_group=text)
    assert prepare(folder).info["unit_ids"] == ["2", "40", "900"]
    assert prepare(folder, quality=["good"]).info["unit_ids"] == ["2", "900"]


def test_curation_outranks_kilosort_s_labels(phy):
    folder = phy(
        cluster_group="cluster_id\tgroup\n2\tnoise\n7\tunsorted\n",
        cluster_KSLabel="cluster_id\tKSLabel\n2\tgood\n7\tgood\n40\tmua\n",
        cluster_area="cluster_id\tarea\n7\tCA1\n",
    )
    info = prepare(folder, quality="good", region_column="area").info
    assert (info["unit_ids"], info["regions"]) == (["7"], ["CA1"])


@pytest.mark.parametrize(
    ("text", "words"),
    [(LABELS + "2\tnoise\n", "both good and noise"), (LABELS + "x\tgood\n", "line 6"), ("2\tgood", "header")],
)
def test_phy_labels_that_are_ambiguous(phy, text, words):
    assert words in refusal(phy(cluster_group=text))


def test_params_is_parsed_and_never_run(phy, tmp_path):
    params = f"dat_path = 'C:\\Users\\x.bin'\r\nopen({str(tmp_path / 'ran')!r}, 'w')\r\nsample_rate=3e4 # Hz\r\n"
    prepare(phy(params=params), sample_rate=25_000).assert_holds(TIMES, UNITS)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("params", [None, "offset = 0\n", "sample_rate = 30 * 1000\n", "sample_rate = 30,000\n"])
def test_a_sample_rate_is_never_assumed(phy, params):
    folder = phy(params=params)
    assert "data.sample_rate" in refusal(folder)
    prepare(folder, sample_rate=30_000).assert_holds(TIMES, UNITS)


def test_files_from_different_sortings_are_refused(phy):
    np.save((folder := phy()) / "spike_clusters.npy", CLUSTERS[1:])
    assert "same sorting" in refusal(folder)


def test_alf_with_only_its_two_spike_files(tmp_path):
    session = prepare(write_alf(tmp_path / "day1", TIMES, CLUSTERS))
    session.assert_holds(TIMES, UNITS)
    assert session.info["unit_ids"] == ["2", "7", "40", "900"]


@pytest.fixture
def ibl(tmp_path):
    """Two probes, as ONE's cache lays them out, of which one has an older revision too."""
    alf, first = tmp_path / "mouse" / "2024-05-01" / "001" / "alf", UNITS < 2
    sorter = write_alf(alf / "probe00" / "pykilosort", np.ones(3), np.zeros(3, int))
    write_alf(sorter / "#2024-05-06#", TIMES[first], UNITS[first], clusters_channels=[2, 0])
    np.save(sorter / "channels.brainLocationIds_ccf_2017.npy", [-382, 0, 721])
    pd.DataFrame({"cluster_id": [0, 1], "label": [1.0, 2 / 3]}).to_parquet(sorter / "clusters.metrics.pqt")
    write_alf(alf / "probe01", TIMES[~first], UNITS[~first] - 2, clusters_acronym=["LP", "PO", "PO"])
    starts = np.arange(0, 40, 2.0)
    pd.DataFrame({"intervals_0": starts, "intervals_1": starts + 1.2}).to_parquet(alf / "_ibl_trials.table.pqt")
    write_phy(alf.parent / "spike_sorters" / "probe00", TIMES, UNITS)
    return alf


def test_alf_probes_make_one_session(ibl, tmp_path):
    session = prepare(tmp_path)
    session.assert_holds(TIMES, UNITS)
    assert (session.session.id, len(session.rows), session.info["trials"]) == ("mouse_2024-05-01_001", 20, True)
    assert session.info["unit_ids"] == ["probe00/0", "probe00/1", "probe01/0", "probe01/1", "probe01/2"]
    assert prepare(ibl, quality="good").info["unit_ids"] == ["probe00/0"]
    (probe,) = inspect(ibl / "probe01")["sessions"]
    assert (probe["id"], probe["units"], probe["trials"]) == ("mouse_2024-05-01_001_probe01", 3, 20)


def test_atlas_ids_become_names(ibl):
    pytest.importorskip("iblatlas")
    assert prepare(ibl).info["regions"] == ["VISp4", "CA1", "LP", "PO", "PO"]
    assert prepare(ibl, region_column="cosmos").info["regions"][:2] == ["Isocortex", "HPF"]


def test_atlas_ids_stay_numbers_without_iblatlas(ibl, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "iblatlas" else find_spec(name))
    session = prepare(ibl)
    assert session.info["regions"][:2] == ["721", "382"] and "pip install iblatlas" in session.notes
    assert "pip install iblatlas" in refusal(ibl, region_column="beryl")


def test_a_probe_that_stops_early_is_not_silent(tmp_path):
    write_alf(tmp_path / "alf" / "left", TIMES, UNITS)
    write_alf(tmp_path / "alf" / "right", TIMES[TIMES < 25], UNITS[TIMES < 25])
    assert len(sources(tmp_path)) == 1
    assert prepare(tmp_path).rows[-1].end == pytest.approx(25, abs=0.1)


def test_pickled_alf_regions_are_reported_and_not_read(tmp_path):
    session = prepare(write_alf(tmp_path / "day1", TIMES, UNITS, clusters_acronym=np.array(list("abcd"), object)))
    assert session.info["regions"] == [""] * 4 and "clusters.acronym.npy isn't read" in session.notes
