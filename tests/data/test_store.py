import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import torch

from raytrain_neuro.data.batch import Batch
from raytrain_neuro.data.plan import SessionBatch
from raytrain_neuro.data.session_writer import SessionWriter
from raytrain_neuro.data.store import MANIFEST, Store

RANDOM = np.random.default_rng(0)
COLUMNS = {
    "image": RANDOM.normal(size=(40, 2, 3)).astype(np.float32),
    "counts": [RANDOM.integers(0, 999, (length, 5)).astype(np.uint16) for length in RANDOM.integers(6, 12, 40)],
    "genes": scipy.sparse.random(40, 30, 0.1, "csr", random_state=0),
    "name": np.array([f"céll {number}" for number in range(40)]),
}


@pytest.fixture
def folder(tmp_path):
    writer = SessionWriter(tmp_path, block_bytes=1000)
    writer.window = 4
    for part in (slice(0, 3), slice(3, 40)):
        writer.add("train", **{name: rows[part] for name, rows in COLUMNS.items()})
    (tmp_path / MANIFEST).write_text(writer.close("s", "").model_dump_json())
    return tmp_path


@pytest.mark.parametrize("capacity", [0, 3000, 1 << 30])
def test_every_kind_of_column_comes_back_across_blocks(folder, capacity):
    data = Store([folder], capacity=capacity)[0]
    rows, offsets = np.array([39, 0, 17, 3]), np.array([2, 0, 1, 2])
    batch = data.gather("train", rows, offsets)
    assert len(data.block_paths["train"]) > 5
    assert np.array_equal(batch["image"], COLUMNS["image"][rows])
    assert np.array_equal(batch["genes"], COLUMNS["genes"][rows].toarray())
    assert batch["name"].tolist() == COLUMNS["name"][rows].tolist()
    assert np.array_equal(
        batch["counts"], [COLUMNS["counts"][r][o : o + 4] for r, o in zip(rows, offsets, strict=True)]
    )


def test_the_cache_stays_within_its_bound(folder):
    store = Store([folder], capacity=3000)
    assert len(store[0].read("train")["image"]) >= 40
    assert 0 < store.cache.bytes <= 3000


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's memory maps")
def test_blocks_beyond_the_bound_stay_unmapped_and_give_the_same_rows(folder):
    unmapped = Store([folder], capacity=0)[0]
    found = unmapped.columns("train"), unmapped.gather_across("train", np.array([0, 5, 100]), 20)
    assert str(folder) not in Path("/proc/self/maps").read_text()
    mapped = Store([folder])[0]
    np.testing.assert_equal(found, (mapped.columns("train"), mapped.gather_across("train", np.array([0, 5, 100]), 20)))
    assert str(folder) in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("capacity", [0, 1 << 30])
def test_columns_with_no_values_come_back(tmp_path, capacity):
    writer = SessionWriter(tmp_path)
    writer.add("train", name=np.array(["", ""]), genes=scipy.sparse.csr_array((2, 3)))
    (tmp_path / MANIFEST).write_text(writer.close("s", "").model_dump_json())
    batch = Store([tmp_path], capacity=capacity)[0].read("train")
    assert batch["name"].tolist() == ["", ""] and np.array_equal(batch["genes"], np.zeros((2, 3)))


def test_a_wider_type_in_a_later_block_keeps_large_counts(tmp_path):
    writer = SessionWriter(tmp_path)
    writer.add("train", n=np.array([7], np.uint8))
    writer.add("train", n=np.array([300], np.uint16))
    (tmp_path / MANIFEST).write_text(writer.close("s", "").model_dump_json())
    assert Store([tmp_path])[0].read("train")["n"].tolist() == [7, 300]


def test_columns_of_unequal_length_are_refused(tmp_path):
    with pytest.raises(ValueError, match="same number of rows"):
        SessionWriter(tmp_path).add("train", x=np.zeros(3), y=np.zeros(4))


def test_a_part_of_a_batch_gets_the_same_draws_as_the_whole(folder):
    piece = SessionBatch(0, np.arange(7), np.zeros(7, int), (1, 2), 0, 7)
    whole, part = (
        Batch.gather(Store([folder])[0], "train", p, torch.device("cpu"), torch.float64)
        for p in (piece, piece.cut(3, 6))
    )
    assert np.array_equal(whole.uniform("a", 2, 5)[3:6], part.uniform("a", 2, 5))
    assert torch.equal(whole.normal("a", 3)[3:6], part.normal("a", 3))
    assert whole.shared_random("a").random() == part.shared_random("a").random()
    assert not np.array_equal(whole.uniform("a"), whole.uniform("b"))
