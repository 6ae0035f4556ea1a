"""`predict` on files whose units, bins or disk aren't what they should be."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from raytrain_neuro import InputError, predict
from raytrain_neuro.commands.predict import PredictCommand
from raytrain_neuro.data.spikes import Profiler, are_names, are_other_units
from tests.local_run import local_run

TINY = Path(__file__).parents[1] / "tiny"
UNITS, BINS = 24, 3000


def recording(units_seed=0, seed=0, spread=0.7, bins=BINS):
    """Units that are tuned to a velocity. `spread` is that of their log-rates."""
    units, random = np.random.default_rng(units_seed), np.random.default_rng([seed, 1])
    velocity = pd.DataFrame(random.normal(size=(bins, 2))).ewm(span=30).mean().to_numpy() * 30**0.5
    tuning = np.exp(1j * units.uniform(0, 2 * np.pi, UNITS))
    log_rates = spread * units.normal(size=UNITS) + 0.5 * velocity.clip(-3, 3) @ [tuning.real, tuning.imag]
    return {"counts": random.poisson(0.4 * np.exp(log_rates)), "bin_size": 0.02, "velocity": velocity}


def profile(counts):
    profiler = Profiler(UNITS, len(counts), 0.02, 50)
    profiler.add(counts)
    return profiler.profile()


def predicted(run, data, out, overrides=None):
    """From the run as it is in memory, which some tests make look like an earlier release's."""
    with np.load(PredictCommand(run, {"day": data}, overrides or {}, "npz").write(out, ensemble=True)[0]) as stored:
        return dict(stored)


@pytest.fixture(scope="module", params=["mtm", "decode"])
def run(request, tmp_path_factory):
    overrides = {"train.epochs": 1} | ({"data.targets": "velocity"} if request.param == "decode" else {})
    folder = tmp_path_factory.mktemp(request.param) / "run"
    return local_run(folder, TINY / f"{request.param}.yaml", data={"day": recording()}, overrides=overrides)


@pytest.mark.parametrize("spread", [0.7, 0], ids=["varied rates", "equal rates"])
def test_other_units_are_told_from_new_data_of_the_same_ones(spread):
    found = []
    for number in range(10):
        trained, new = (recording(number, seed, spread)["counts"] for seed in (0, 1))
        random, trained = np.random.default_rng(number), profile(trained)
        asleep = random.binomial(new, random.uniform(0.1, 0.5, UNITS))
        for same in (new, new[:500], new[:50], new[:1], asleep, new * (np.arange(UNITS) > 8), 0 * new):
            assert not are_other_units(trained, profile(same))
        for other in (new[:, random.permutation(UNITS)], recording(number + 100, 1, spread)["counts"]):
            found.append(are_other_units(trained, profile(other)))
    assert sum(found) >= 18


def test_ids_that_only_count_are_no_names():
    for ids in (["0", "1", "2"], ["3", "1", "2"], ["unit_1", "unit_2"], ["a/0", "a/1", "b/0"]):
        assert not are_names(ids)
    assert are_names(["3", "17", "18"]) and are_names(["a", "b"])


def test_other_units_under_the_same_name_are_refused(run, tmp_path):
    new, model = recording(seed=1), run.best_model()
    in_memory = getattr(model, "outputs", model.predict)
    assert len(predicted(run, new, tmp_path / "same")["time"]) == BINS
    assert in_memory(new["counts"], session="day")
    for other in (new | {"counts": new["counts"][:, ::-1]}, recording(units_seed=1)):
        with pytest.raises(InputError, match="other units than it was trained with"):
            predicted(run, other, tmp_path / "other")
        with pytest.raises(InputError, match="other units than day was trained with"):
            in_memory(other["counts"], session="day")
    assert not (tmp_path / "other").exists()
    assert len(predicted(run, other, tmp_path / "other", overrides={"data.same_units": True})["time"]) == BINS


def test_a_run_that_stored_no_profile_goes_by_its_mean_counts(run, tmp_path, monkeypatch):
    monkeypatch.delitem(run.record.sessions[0].info, "unit_profile")
    new = recording(seed=1)
    assert len(predicted(run, new, tmp_path / "same")["time"]) == BINS
    order = np.argsort(new["counts"].sum(axis=0))
    new["counts"][:, order] = new["counts"][:, order[::-1]]
    with pytest.raises(InputError, match="other units than it was trained with"):
        predicted(run, new, tmp_path / "other")


def test_unobserved_counts_are_neither_shown_nor_written_as_zeros(run, tmp_path, caplog):
    new = recording(seed=1, bins=600)
    new["counts"] = new["counts"].astype(float)
    new["counts"][:, 3] = new["counts"][100:200, 5] = np.nan
    stored = predicted(run, new, tmp_path / "gaps")
    np.testing.assert_array_equal(stored["counts"], new["counts"])
    assert "left out" not in caplog.text and "written as NaN" in caplog.text
    silent = predicted(run, new | {"counts": np.nan_to_num(new["counts"])}, tmp_path / "zeros")
    output = "rates" if "rates" in stored else "decoded/velocity"
    assert np.isfinite(stored[output]).all() and not np.array_equal(stored[output], silent[output])


def test_a_model_that_takes_no_filled_counts_skips_the_time_that_lacks_a_unit(run, tmp_path, monkeypatch):
    monkeypatch.delitem(run.record.sessions[0].info, "unit_profile")
    new = recording(seed=1, bins=600)
    new["counts"] = new["counts"].astype(float)
    new["counts"][100:200, 5] = np.nan
    np.testing.assert_array_equal(predicted(run, new, tmp_path)["counts"], np.delete(new["counts"], np.s_[100:200], 0))
    new["counts"][:, 3] = np.nan
    with pytest.raises(InputError, match="no time in which all of the model's units were observed"):
        predicted(run, new, tmp_path)


@pytest.mark.parametrize("bin_size", [0.1, 0.015, 20])
@pytest.mark.parametrize("suffix", ["npz", "csv"])
def test_every_setting_that_is_advised_is_one_that_predict_takes(run, tmp_path, bin_size, suffix):
    counts, path = recording(bins=200)["counts"], tmp_path / f"day.{suffix}"
    if suffix == "npz":
        np.savez(path, counts=counts, bin_size=bin_size)
    else:
        pd.DataFrame(counts).add_prefix("unit_").assign(time=np.arange(200) * bin_size).to_csv(path, index=False)
    with pytest.raises(InputError, match="bins of") as caught:
        predict(run, data=path, out=tmp_path / "out")
    assert not set(re.findall(r"data\.(\w+)", str(caught.value))) & set(run.space.config().data.fixed_by_training)


def test_predict_skips_bad_files_if_told_to_and_refuses_an_idle_setting(tmp_path):
    run = local_run(tmp_path / "run", TINY / "mtm.yaml", data={"a": recording(bins=200), "b": recording(1, bins=200)})
    data = {"a": {"counts": -recording(bins=200)["counts"]}, "b": recording(1, bins=200)}
    paths = predict(run, data=data, out=tmp_path, overrides={"data.skip_bad_files": True})
    assert [path.name for path in paths] == ["b.npz", "b.parquet"]
    with pytest.raises(InputError, match=r"data\.sample_rate would have no effect"):
        predict(run, data=data, out=tmp_path, overrides={"data.sample_rate": 30_000})


def test_bins_get_the_stored_splits_and_else_none_that_may_be_wrong(run, tmp_path, monkeypatch):
    session = run.record.sessions[0]
    stored = predicted(run, recording(), tmp_path)
    for split, spans in session.intervals.items():
        inside = np.any([(stored["time"] + 0.01 > start) & (stored["time"] + 0.01 < end) for start, end in spans], 0)
        np.testing.assert_array_equal(stored["split"] == split, inside)
    monkeypatch.setattr(session, "intervals", {})
    np.testing.assert_array_equal(predicted(run, recording(), tmp_path)["split"], stored["split"])
    monkeypatch.setattr(type(run), "prepared", lambda self: None)
    monkeypatch.setitem(session.rows, "val", session.rows["val"] + 1)
    assert set(predicted(run, recording(), tmp_path)["split"]) == {"none"}


FULL_DISK = """
import resource, sys
from pathlib import Path
import numpy as np
from raytrain_neuro.data.session import Session
from raytrain_neuro.data.source import Source
from raytrain_neuro.inference.nwb_output import write_nwb
from raytrain_neuro.inference.files import Outputs
from raytrain_neuro.data.storage import Storage
from raytrain_neuro.training.outputs import OutputLayout

folder, session = Path(sys.argv[1]), Session(id="day", info={"bin_size": 0.02})
bins = Outputs([{"time": np.arange(2000) * 0.02, "rates": np.random.rand(2000, 20)}], folder)
arrays = [one.mapped() for one in bins.arrays.values()]
for limit in (0, 3000, 100_000, 400_000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    try:
        with (Storage.of(folder) / "out" / "day.nwb").writing() as path:
            write_nwb(path, bins, {}, OutputLayout(about={"unit_ids": np.arange(20)}), Source("day"), session, b"{}")
    except OSError as error:
        print(error)
"""


def test_a_full_disk_is_an_error_and_leaves_no_nwb_file(tmp_path):
    done = subprocess.run([sys.executable, "-c", FULL_DISK, tmp_path], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("day.nwb can't be written: File too large") == 4
    assert not list((tmp_path / "out").iterdir())
