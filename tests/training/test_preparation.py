import numpy as np

from raytrain_neuro.config.load import load_space
from raytrain_neuro.training import preparation
from raytrain_neuro.training.preparation import local_store


def prepared(path, cache, settings=None):
    space = load_space("mtm", settings)
    return local_store(space.task_class, space.config(), [path], cache).folders[0]


def save(path, seed=0):
    path.parent.mkdir(exist_ok=True)
    np.savez(path, counts=np.random.default_rng(seed).poisson(1, (20, 10, 4)), bin_size=0.02)
    return path


def test_the_cache_is_keyed_by_content_and_data_settings(tmp_path):
    cache, file = tmp_path / "cache", save(tmp_path / "a/s.npz")
    first = prepared(file, cache)
    made = (first / "train-00000.arrow").stat().st_mtime_ns
    assert prepared(save(tmp_path / "moved/s.npz"), cache, {"train.seed": 3, "masking.ratio": 0.4}) == first
    assert (first / "train-00000.arrow").stat().st_mtime_ns == made
    assert prepared(file, cache, {"data.bin_size": 0.04}) != first
    assert prepared(save(file, seed=1), cache) != first


def test_a_damaged_entry_is_made_again(tmp_path):
    block = prepared(save(tmp_path / "s.npz"), tmp_path / "cache") / "val-00000.arrow"
    whole = block.read_bytes()
    block.write_bytes(whole[:100])
    prepared(tmp_path / "s.npz", tmp_path / "cache")
    assert block.read_bytes() == whole


def test_an_entry_that_another_search_finished_meanwhile_is_left_in_place(tmp_path, monkeypatch):
    folder = prepared(save(tmp_path / "s.npz"), tmp_path / "cache")
    theirs = folder.rename(tmp_path / "theirs")
    inode, publish = theirs.stat().st_ino, preparation._publish
    monkeypatch.setattr(preparation, "_publish", lambda ours, place: publish(ours, theirs.rename(place)))
    assert prepared(tmp_path / "s.npz", tmp_path / "cache") == folder
    assert folder.stat().st_ino == inode and not theirs.exists()
    assert [path for path in folder.parent.iterdir() if path.is_dir()] == [folder]


def test_a_whole_entry_is_never_replaced(tmp_path, monkeypatch):
    folder = prepared(save(tmp_path / "s.npz"), tmp_path / "cache")
    inode, answers = folder.stat().st_ino, iter([False, True])
    monkeypatch.setattr(preparation, "is_whole", lambda _: next(answers))
    assert prepared(tmp_path / "s.npz", tmp_path / "cache").stat().st_ino == inode
