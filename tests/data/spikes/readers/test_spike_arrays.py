import io
import struct
import zipfile

import numpy as np
import pytest
import torch

from raytrain_neuro import InputError, read
from raytrain_neuro.data.files import archive
from raytrain_neuro.data.spikes import contents
from raytrain_neuro.data.spikes.readers import spike_arrays
from tests.spike_files import make_spikes, write_hdf5
from tests.spike_sessions import inspect, prepare, refusal

COUNTS = np.random.default_rng(0).poisson(1.0, (12, 20, 4))


@pytest.fixture
def npz(tmp_path):
    def save(**arrays):
        arrays = {"counts": COUNTS, "bin_size": 0.02} | arrays
        np.savez_compressed(tmp_path / "s.npz", **{key: value for key, value in arrays.items() if value is not None})
        return tmp_path / "s.npz"

    return save


@pytest.mark.parametrize("counts", [COUNTS.astype("f2"), COUNTS.astype(">i4"), np.asfortranarray(COUNTS * 1.0)])
def test_counts_of_any_type_and_order_are_streamed(npz, counts, monkeypatch):
    monkeypatch.setattr(spike_arrays, "CHUNK_COUNTS", 28)
    session = prepare(npz(counts=counts, bin_size=np.float32([0.01])))
    np.testing.assert_array_equal(session.counts, COUNTS.reshape(120, 2, 4).sum(axis=1))
    assert session.counts.dtype == np.uint8


def test_ids_and_regions_become_unique_text(npz):
    info = prepare(npz(unit_ids=[7.0, 7.0, 8.0, 7.0], regions=[b"CA1", b"CA1", b"", b"nan"])).info
    assert (info["unit_ids"], info["regions"]) == (["7", "7#2", "8", "7#3"], ["CA1", "CA1", "", ""])


def test_nan_costs_the_unit_or_the_time_whichever_is_less(npz):
    counts = COUNTS.astype(float)
    counts[3:, :, 1] = counts[0, :, 2] = np.nan
    session = prepare(npz(counts=counts))
    np.testing.assert_array_equal(session.counts, COUNTS[1:, :, [0, 2, 3]].reshape(-1, 3))
    assert "1 of 4 units are left out" in session.notes and "0.4 s are left out" in session.notes


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"counts": COUNTS / 3}, "normalised"),
        ({"counts": COUNTS - 1}, "hold -1"),
        ({"counts": COUNTS + np.inf}, "hold inf"),
        ({"counts": COUNTS * 0}, "no spikes"),
        ({"counts": COUNTS[0, 0]}, "(trials, bins, units)"),
        ({"counts": COUNTS.astype(str)}, "as numbers"),
        ({"counts": None, "spikes": COUNTS}, "has no `counts` (it has bin_size, spikes)"),
        ({"bin_size": None}, "data.file_bin_size"),
        ({"bin_size": 0.015}, "Set data.bin_size to a multiple"),
        ({"bin_size": 0.05}, "such as 0.05"),
        ({"bin_size": 20}, "milliseconds"),
        ({"bin_size": np.nan}, "positive"),
        ({"regions": ["a"]}, "1 regions for 4 units"),
    ],
)
def test_bad_arrays_name_the_cause(npz, arrays, words):
    assert words in refusal(npz(**arrays))


def test_pickled_arrays_are_never_loaded(npz, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    assert "never unpickled" in refusal(npz(regions=np.array([Trap()] * 4)))
    assert prepare(npz(notes=np.array([Trap()]))).counts.sum() == COUNTS.sum()
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("listed", "words"), [(None, "truncated"), (10**11, "100.0 GB, and the limit"), (10**10, "times its own size")]
)
def test_an_archive_that_claims_a_huge_size_is_refused(tmp_path, listed, words):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "|u1", "fortran_order": False, "shape": (10**8, 1000)})
    with zipfile.ZipFile(tmp_path / "s.npz", "w") as file:
        file.writestr("counts.npy", header.getvalue())
        file.filelist[0].file_size = listed or file.filelist[0].file_size
    assert words in refusal(tmp_path / "s.npz")


@pytest.mark.parametrize("timed", [False, True])
@pytest.mark.parametrize("rows", [COUNTS.shape[0], COUNTS.shape[2]], ids=["trials", "units"])
def test_a_huge_column_of_trials_or_units_is_refused_unread(npz, monkeypatch, rows, timed):
    times, units = make_spikes(units=COUNTS.shape[2])
    trials = np.arange(len(COUNTS))[:, None] * 3.0 + [0, 2]
    spikes = {"counts": None, "spike_times": times, "spike_units": units, "trials": trials} if timed else {}
    path = npz(wide=np.zeros((rows, 999)), **spikes)
    assert read(path)
    monkeypatch.setattr(contents, "SMALL_BYTES", 10_000)
    assert "wide: has" in refusal(path)


def test_a_header_that_claims_to_be_huge_is_refused(tmp_path):
    (tmp_path / "a.npy").write_bytes(b"\x93NUMPY\x02\x00" + struct.pack("<I", 2**32 - 1))
    with pytest.raises(InputError, match="damaged"):
        archive.npy_array(tmp_path / "a.npy")


def test_arrays_in_memory():
    np.testing.assert_array_equal(prepare({"s": torch.tensor(COUNTS)}).counts, COUNTS.reshape(-1, 4))
    times, units = make_spikes(units=3)
    session = prepare(
        {"s": {"spike_times": times, "spike_units": np.array(["b", "a", "c"])[units], "unit_ids": list("bacd")}}
    )
    session.assert_holds(times, units)
    assert session.info["unit_ids"] == list("bacd")
    assert inspect({"s": {"counts": COUNTS, "region": []}})["sessions"][0]["unused"] == {"region": "is empty"}
    assert "has binWidth but no bin_size" in refusal({"s": {"counts": COUNTS, "binWidth": 0.01}})
    assert "Pad uneven trials" in refusal({"s": [COUNTS[0], COUNTS[1, 1:]]})
    assert "unit 2" in refusal({"s": {"spike_times": times, "spike_units": units, "unit_ids": [0, 1]}})


@pytest.mark.parametrize(
    ("time", "words"), [(-0.5, "negative"), (np.nan, "NaN"), (np.inf, "infinite"), (1e12, "can't be seconds")]
)
def test_invalid_times_are_refused_or_dropped_on_request(npz, time, words):
    times, units = make_spikes()
    path = npz(counts=None, spike_times=np.r_[times, time], spike_units=np.r_[units, 0])
    message = refusal(path)
    assert words in message and "data.drop_invalid_times" in message
    session = prepare(path, drop_invalid_times=True)
    session.assert_holds(times, units)
    assert "leaves out 1 of" in session.notes


@pytest.mark.parametrize(("unit", "ticks"), [("ms", 1e3), ("us", 1e6), ("samples", 3e4)])
def test_times_that_cannot_be_seconds_ask_for_their_unit(npz, unit, ticks):
    times, units = make_spikes()
    path = npz(counts=None, spike_times=times * ticks, spike_units=units)
    assert "data.time_unit" in refusal(path)
    prepare(path, time_unit=unit, sample_rate=30_000).assert_holds(times, units)


def test_milliseconds_are_noticed_beside_one_very_busy_unit(npz):
    times, units = make_spikes(100)
    hash_times = np.linspace(0, 100, 30_000)
    path = npz(counts=None, spike_times=np.r_[times, hash_times] * 1000, spike_units=np.r_[units, np.full(30_000, 9)])
    assert "data.time_unit" in refusal(path)


def test_a_time_unit_wrongly_set_is_noticed(npz):
    times, units = make_spikes()
    path = npz(counts=None, spike_times=times, spike_units=units)
    assert "too fast for neurons" in refusal(path, time_unit="ms")
    assert "data.sample_rate" in refusal(path, time_unit="samples")


def test_neural_latents_keeps_its_eval_trials_for_validation(tmp_path):
    counts = COUNTS.astype("f2")
    counts[0, :4] = np.nan
    tensors = {"train_spikes_heldin": counts[:9, :, :3], "train_spikes_heldout": counts[:9, :, 3:]}
    tensors["eval_spikes_heldin"] = counts[9:, :, :3]
    path = write_hdf5(tmp_path / "maze.h5", **tensors, eval_spikes_heldout=counts[9:, :, 3:])
    assert "data.file_bin_size" in refusal(path)
    session = prepare(path, file_bin_size=0.005, window=0.08)
    np.testing.assert_array_equal(session.counts, COUNTS.reshape(60, 4, 4).sum(axis=1)[1:])
    assert session.spans("val") == [(0.9, 1.0), (1.0, 1.1), (1.1, 1.2)] and session.session.rows["test"] == 2

    path = write_hdf5(tmp_path / "blind.h5", **tensors)
    session = prepare(path, file_bin_size=0.005, window=0.08)
    assert session.counts.shape == (44, 4) and "3 eval trials lack the held-out units" in session.notes
    assert inspect(path, file_bin_size=0.005)["sessions"][0]["trials"] == 12

    path = write_hdf5(tmp_path / "odd.h5", **tensors, eval_spikes_heldout=counts[10:, :, 3:])
    assert "don't fit together" in refusal(path, file_bin_size=0.005)
