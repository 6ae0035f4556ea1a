import json
import re
import shutil
import zipfile

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from raytrain_neuro import InputError
from raytrain_neuro.data.images.experanto import Device
from raytrain_neuro.data.images.image_folders import FileTree, in_number_order
from raytrain_neuro.tasks.vision.task import VisionTask
from tests.tasks.vision import recordings as make
from tests.tasks.vision.recordings import by_trial, store, trials_of

TIERS = ["train"] * 8 + ["validation"] * 2 + ["test"] * 2 + ["final_test"]


def sensorium(folder, tiers=TIERS, **changes):
    arrays = make.stills(13) | changes
    behaviour = arrays["behaviour"]
    variables = {"behavior": behaviour[:, :1], "pupil_center": behaviour[:, 1:]}
    return make.write_sensorium(folder, tiers, images=arrays["images"], responses=arrays["responses"], **variables)


def listing(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.parametrize("pack", [lambda folder: folder, make.zipped])
def test_sensorium_trials_go_by_number_into_their_tiers(tmp_path, pack):
    path = pack(sensorium(tmp_path / "data/static1-2-3"))
    before = listing(tmp_path / "data")
    (data,) = store(tmp_path / "cache", [path])
    for column, values in make.stills(13).items():
        np.testing.assert_allclose(by_trial(data, column), values[:12], rtol=1e-6)
    assert (trials_of(data, "val"), trials_of(data, "test")) == ([8, 9], [10, 11])
    assert (data.session.id, data.session.info["unit_ids"]) == ("static1-2-3", ["101", "102", "103"])
    assert "Left out the tier 'final_test' (1 trial)." in data.session.notes
    assert listing(tmp_path / "data") == before


def test_withheld_test_responses_are_replaced_by_training_trials(tmp_path):
    responses = make.stills(13)["responses"]
    responses[10:] = 0
    (data,) = store(tmp_path / "cache", [sensorium(tmp_path / "s", responses=responses)])
    assert trials_of(data, "val") == [8, 9]
    assert len(trials_of(data, "test")) == 1
    assert sorted(trials_of(data, "train") + trials_of(data, "test")) == list(range(8))
    assert any("withheld" in note for note in data.session.notes)


def test_dynamic_sensorium_has_frames_last_and_nan_padding(tmp_path):
    arrays = make.clips(frames=10)
    videos = np.moveaxis(arrays["videos"][:, 0], 1, -1)
    videos[..., 7:] = np.nan
    signals = {"responses": arrays["responses"].swapaxes(1, 2), "behavior": arrays["behaviour"].swapaxes(1, 2)}
    (data,) = store(tmp_path / "cache", [make.write_sensorium(tmp_path / "s", videos=videos, **signals)])
    assert data.session.window == 7
    np.testing.assert_allclose(by_trial(data, "images")[:, :, 0], arrays["videos"][:, 0, :7], rtol=1e-6)
    np.testing.assert_allclose(by_trial(data, "responses"), arrays["responses"][:, :7], rtol=1e-6)


def test_a_folder_of_mixed_formats_gives_each_session_once(tmp_path):
    folder = tmp_path / "data"
    shutil.make_archive(str(sensorium(folder / "a")), "zip", folder, "a")
    with zipfile.ZipFile(make.zipped(sensorium(folder / "b")), "a") as archive:
        archive.writestr("__MACOSX/b/data/responses/._0.npy", "litter")
    make.write_experanto(folder / "mouse/c", make.stills(4)["images"][:, 0])
    np.savez(folder / "d.npz", **make.stills())
    (folder / "._d.npz").write_text("litter")
    assert sorted(source.id for source in VisionTask.sources([folder, folder / "*.npz"], make.config())) == list("abcd")


@pytest.mark.parametrize("pack", [lambda folder: folder, make.zipped])
def test_experanto_stills_average_the_response_window(tmp_path, pack):
    images = make.stills(13)["images"]
    path = pack(make.write_experanto(tmp_path / "data/e", images[:, 0], TIERS))
    before = listing(tmp_path / "data")
    (data,) = store(tmp_path / "cache", [path])
    onsets = 2 * np.arange(12)[:, None]
    np.testing.assert_array_equal(by_trial(data, "images"), images[:12])
    # The samples at 0.05, 0.10, ... 0.50 s, and at 0.06, 0.08, ... 0.54 s.
    np.testing.assert_allclose(by_trial(data, "responses"), (onsets + 0.275) * [1, 2], rtol=1e-6)
    np.testing.assert_allclose(by_trial(data, "behaviour"), onsets + 0.3, rtol=1e-6)
    assert trials_of(data, "test") == [10, 11]
    assert listing(tmp_path / "data") == before


def test_experanto_clips_get_a_response_a_frame(tmp_path):
    videos = make.clips(5)["videos"][:, 0]
    folder = make.write_experanto(tmp_path / "e", [*videos, *make.stills(4)["images"][:, 0]])
    (data,) = store(tmp_path / "cache", [folder])
    frames = 2 * np.arange(5)[:, None] + np.arange(10) / 10
    np.testing.assert_allclose(by_trial(data, "images")[:, :, 0], videos, rtol=1e-6)
    np.testing.assert_allclose(by_trial(data, "responses")[..., 0], frames + 0.025, rtol=1e-6)
    assert "left out the other stimuli (4)" in data.session.notes[0]
    assert len(by_trial(store(tmp_path / "cache", [folder], stimuli="images")[0], "images")) == 4


def test_experanto_stimuli_of_an_unknown_modality_are_noted(tmp_path):
    folder = make.write_experanto(tmp_path / "e", make.stills(6)["images"][:, 0])
    make.save(folder / "screen/meta/00002.yml", {"modality": "imgae", "first_frame_idx": 2})
    (data,) = store(tmp_path / "cache", [folder])
    assert len(by_trial(data, "images")) == 5 and "'imgae'" in data.session.notes[0]


def test_experanto_combined_metadata_stands_in_for_the_files(tmp_path):
    images = make.stills(6)["images"]
    screen = make.write_experanto(tmp_path / "e", images[:, 0]) / "screen"
    combined = {path.stem: yaml.safe_load(path.read_text()) for path in (screen / "meta").iterdir()}
    (screen / "combined_meta.json").write_text(json.dumps(combined))
    shutil.rmtree(screen / "meta")
    np.testing.assert_array_equal(by_trial(store(tmp_path / "cache", [screen.parent])[0], "images"), images)


@pytest.fixture(scope="module")
def device(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("device"), np.random.default_rng(0)
    samples = np.where(random.random((40, 2)) < 0.2, np.nan, random.random((40, 2)))
    make.write_device(folder / "responses", samples, 10, start=3, shifts=[0, 0.03])
    return Device(FileTree(folder), "responses"), samples


@given(start=st.integers(200, 800), length=st.integers(10, 200))
def test_interval_means_agree_with_picking_the_samples(device, start, length):
    sequence, samples = device
    means = sequence.means(np.array([start / 100]), np.array([(start + length) / 100]))[0]
    for signal, first in enumerate([300, 303]):
        hundredths = first + 10 * np.arange(40)
        inside = samples[(hundredths >= start) & (hundredths < start + length), signal]
        inside = inside[~np.isnan(inside)]
        np.testing.assert_allclose(means[signal], inside.mean() if len(inside) else np.nan, atol=1e-12)


def test_an_interval_between_samples_takes_the_nearer(tmp_path):
    make.write_device(tmp_path / "eye", np.array([[1.0], [2.0]]), 1)
    means = Device(FileTree(tmp_path), "eye").means(np.array([0.1, 0.7, 5.1]), np.array([0.3, 0.9, 5.3]))
    np.testing.assert_array_equal(means[:, 0], [1, 2, np.nan])


@pytest.mark.parametrize("pack", [lambda folder: folder, make.zipped])
def test_pictures_pair_with_responses_in_number_order(tmp_path, pack):
    arrays = make.stills(12, channels=3)
    pack(make.write_pictures(tmp_path / "v4", "day1", arrays["images"], arrays["responses"]))
    (data,) = store(tmp_path / "cache", [tmp_path / "v4"])
    assert data.session.id == "day1"
    np.testing.assert_array_equal(by_trial(data, "images"), arrays["images"])
    np.testing.assert_array_equal(by_trial(data, "responses"), arrays["responses"])


def test_the_v4_recordings_are_read_as_they_are(tmp_path, real_data):
    sources = VisionTask.sources([real_data / "v4-cowley2023"], make.config())
    assert [source.id for source in sources] == ["190923", "210224", "210225", "210325"]
    for kind, name in (("images", "images_210325.zip"), ("responses", "responses_210325.npy")):
        (tmp_path / "one" / kind).mkdir(parents=True)
        (tmp_path / "one" / kind / name).symlink_to(real_data / "v4-cowley2023" / kind / name)
    (data,) = store(tmp_path / "cache", [tmp_path / "one"], image_height=28)
    assert (data.session.info["image_shape"], data.session.info["counts"]) == ([3, 28, 28], False)
    np.testing.assert_allclose(by_trial(data, "responses").T, np.load(sources[3].files[-1]), rtol=1e-6)


def rewrite(text):
    return lambda path: path.write_text(text)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-8])


def remove(path):
    path.unlink()


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("s/data/responses/3.npy", remove, "data/responses/3.npy is missing"),
        ("s/data/images/3.npy", truncate, "data/images/3.npy is truncated"),
        ("s/data/images/3.npy", lambda path: np.save(path, np.ones((1, 5, 5))), "trial 3 has images of shape"),
        ("s/meta/trials/tiers.npy", lambda path: np.save(path, np.array(TIERS, object)), "never unpickled"),
        ("s/meta/trials/tiers.npy", lambda path: np.save(path, TIERS[:5]), "has 5 trials, and data/ has 13"),
        ("e/responses/data.mem", truncate, "data.mem has 1,272 bytes"),
        ("e/responses/meta.yml", rewrite("start_time: 0"), "meta.yml: sampling_rate: Field required"),
        ("e/responses/meta.yml", rewrite("modality: spikes"), "Only a 'sequence'"),
        ("e/screen/meta/00002.yml", rewrite("!!python/name:os.getcwd ''"), "00002.yml isn't plain YAML"),
        ("e/screen/meta/00002.yml", rewrite(""), "00002.yml: must hold"),
        ("e/screen/data/00002.npy", remove, "00002.npy is missing"),
        ("e/screen/timestamps.npy", lambda path: np.save(path, [1.0, 2.0]), "runs past the 2 frames"),
        ("e/screen/timestamps.npy", lambda path: np.save(path, np.arange(8.0)), "no training trial with a response"),
        ("p/images/images_a/image2.png", remove, "has 4 pictures, but"),
        ("p/images/images_a/image2.png", rewrite("text"), "image2.png is damaged"),
        ("p/images/images_a", shutil.rmtree, "has no pictures"),
    ],
)
def test_damage_is_named(tmp_path, name, damage, message):
    arrays = make.stills(5, channels=3)
    sensorium(tmp_path / "s")
    make.write_experanto(tmp_path / "e", arrays["images"][:4, 0])
    make.write_pictures(tmp_path / "p", "a", arrays["images"], arrays["responses"])
    damage(tmp_path / name)
    with pytest.raises(InputError, match=message) as caught:
        store(tmp_path / "cache", [tmp_path / name[0]])
    assert str(caught.value).startswith(str(tmp_path / name[0]))


def test_paths_without_sessions_are_refused(tmp_path):
    with pytest.raises(InputError, match="no such file"):
        VisionTask.sources([tmp_path / "absent"], make.config())
    with pytest.raises(InputError, match="holds no images with responses"):
        VisionTask.sources([tmp_path], make.config())


def test_a_bad_file_waits_to_be_skipped_if_asked(tmp_path):
    (tmp_path / "bad.npz").write_text("not a zip")
    with pytest.raises(InputError, match=r"bad\.npz: is truncated"):
        VisionTask.sources([tmp_path], make.config())
    assert len(VisionTask.sources([tmp_path], make.config(data={"skip_bad_files": True}))) == 1
    with pytest.raises(InputError, match=r"bad\.npz: is truncated"):
        store(tmp_path / "cache", [tmp_path], skip_bad_files=True)


@given(st.lists(st.text("ab_- ./0129", max_size=6)))
def test_number_order_is_the_order_of_names_with_padded_numbers(names):
    padded = {name: re.sub(r"\d+", lambda digits: digits[0].zfill(6), name) for name in names}
    assert in_number_order(names) == sorted(names, key=lambda name: (padded[name], name))


def test_sessions_are_found_three_levels_down_but_not_in_earlier_runs(tmp_path):
    for name in ("a", "1/2/b", "1/2/3/c", "runs/old/d"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        np.savez(tmp_path / name, **make.stills())
    (tmp_path / "runs/old/run.json").touch()

    def found(path, **data):
        return sorted(source.id for source in VisionTask.sources([path], make.config(data=data)))

    assert found(tmp_path) == ["a", "b"] and found(tmp_path / "1/**/*.npz") == ["b", "c"]
