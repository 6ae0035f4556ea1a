import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytrain_neuro import InputError
from tests.tasks.vision import recordings as make
from tests.tasks.vision.recordings import by_trial, store

STILLS, COLOUR, CLIPS = make.stills(), make.stills(channels=3), make.clips()


@pytest.mark.parametrize(
    ("arrays", "saved"),
    [
        (STILLS, {}),
        (STILLS, {"images": STILLS["images"][:, 0], "responses": STILLS["responses"].T.astype(">i2")}),
        (COLOUR, {"images": np.asfortranarray(np.moveaxis(COLOUR["images"], 1, -1)), "comment": np.array([{}])}),
    ],
)
def test_npz_layouts_give_the_same_rows(tmp_path, arrays, saved):
    np.savez_compressed(tmp_path / "day 1.npz", **arrays | saved)
    (data,) = store(tmp_path / "cache", [tmp_path / "day 1.npz"])
    assert data.session.id == "day 1"
    for column, values in arrays.items():
        np.testing.assert_allclose(by_trial(data, column), values, rtol=1e-6)


@pytest.mark.parametrize("layout", [lambda v: v, lambda v: v[:, 0], lambda v: np.moveaxis(v, 1, -1)])
def test_video_layouts_give_the_same_rows(tmp_path, layout):
    (data,) = store(tmp_path, {"a": CLIPS | {"videos": layout(CLIPS["videos"])}})
    np.testing.assert_allclose(by_trial(data, "images"), CLIPS["videos"].swapaxes(1, 2), rtol=1e-6)


def test_images_are_scaled_by_area_and_stay_bytes(tmp_path):
    images = by_trial(store(tmp_path, {"a": STILLS}, image_height=4)[0], "images")
    assert images.dtype == np.uint8
    np.testing.assert_allclose(images, STILLS["images"].reshape(30, 1, 4, 2, 5, 2).mean((3, 5)), atol=0.5)


def test_behaviour_takes_only_its_own_values_in_storage(tmp_path):
    with_it, without = (store(tmp_path, {"a": CLIPS}, behaviour=used)[0] for used in (True, False))
    clips = with_it.session.rows["train"]
    assert 0 < with_it.bytes["train"] - without.bytes["train"] <= clips * (10 * 2 * 4 + 16)


@given(shown=st.lists(st.integers(0, 20), min_size=1, max_size=60), seed=st.integers(0, 9))
def test_repeats_of_an_image_share_a_split(shown, seed):
    arrays = {"images": np.array(shown)[:, None, None] * np.ones((2, 2)), "responses": np.ones((len(shown), 1))}
    with tempfile.TemporaryDirectory() as folder:
        (data,) = store(Path(folder), {"a": arrays}, split_seed=seed)
        images = [set(rows["images"].ravel()) for split in ("train", "val", "test") if (rows := data.read(split))]
    assert sum(map(len, images)) == len(set(shown))
    assert len(images) == min(3, len(set(shown)))


def test_estimates_come_from_the_observed_training_values(tmp_path):
    arrays = make.stills(400)
    arrays["responses"][::7, 1] = np.nan
    arrays["behaviour"] = np.stack([1e6 + np.arange(400) % 4, np.full(400, np.nan)], 1)
    (data,) = store(tmp_path, {"a": arrays})
    train, estimates = data.read("train"), data.statistics()
    np.testing.assert_allclose(estimates["responses_std"], np.nanstd(train["responses"].astype(float), 0))
    np.testing.assert_allclose(estimates["images_mean"], train["images"].mean())
    known = train["behaviour"][:, 0].astype(float)
    np.testing.assert_allclose(estimates["behaviour_mean"], [known.mean(), 0])
    np.testing.assert_allclose(estimates["behaviour_std"], [known.std(), 1])


def test_rounding_below_zero_is_clipped_with_a_note(tmp_path):
    (data,) = store(tmp_path, {"a": STILLS | {"responses": STILLS["responses"] - 1e-6}})
    assert by_trial(data, "responses").min() == 0
    assert "Slightly negative responses were set to zero." in data.session.notes


def test_a_session_to_predict_keeps_every_trial(tmp_path):
    tiers = np.array(["train", "final_test"] * 15)
    (data,) = store(tmp_path, {"a": STILLS | {"tiers": tiers, "responses": np.full((30, 3), np.nan)}}, whole=True)
    assert make.trials_of(data, "test") == list(range(30))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": STILLS["images"]}, "needs `responses`"),
        (STILLS | {"responses": STILLS["responses"][:20]}, r"need \(30, units\)"),
        (STILLS | {"responses": STILLS["responses"] - 4}, "is negative"),
        (STILLS | {"responses": STILLS["responses"] + np.inf}, "infinite responses"),
        (STILLS | {"responses": STILLS["responses"].astype(str)}, "array of numbers"),
        (STILLS | {"images": STILLS["images"].reshape(30, -1)}, "images has shape"),
        (STILLS | {"images": STILLS["images"] * np.nan}, "NaN or infinite pixels"),
        (STILLS | {"behaviour": np.ones((29, 2))}, "behaviour has shape"),
        (STILLS | {"tiers": np.array(["test"] * 30)}, "no trial in the tier 'train'"),
        (STILLS | {"unit_ids": np.arange(2)}, "2 unit ids"),
        (CLIPS | {"responses": CLIPS["responses"][:, :5]}, r"need \(12, 10, units\)"),
    ],
)
def test_bad_arrays_are_refused(tmp_path, arrays, message):
    with pytest.raises(InputError, match=f"^session a: .*{message}"):
        store(tmp_path, {"a": arrays})


@pytest.mark.parametrize(
    ("other", "model", "message"),
    [
        (CLIPS, {}, "mix still images with video"),
        (STILLS | {"behaviour": np.ones(30)}, {}, "2 and 1 behaviour channels"),
        (STILLS, {"input_kernel": 9}, "leave the core no output"),
    ],
)
def test_sessions_that_cannot_share_a_core_are_refused(tmp_path, other, model, message):
    with pytest.raises(InputError, match=message):
        make.loop(tmp_path, {"a": STILLS, "b": other}, model=model)
