import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raytrain_neuro.data.images.labelled_files import read_image_table
from raytrain_neuro.messages import InputError
from raytrain_neuro.tasks.snn.config import SnnConfig
from raytrain_neuro.tasks.snn.task import SnnTask
from raytrain_neuro.training.preparation import local_store

PIXELS = np.random.default_rng(0).integers(0, 256, (40, 9))
PIXELS[:, [0, -1]] = 0
LABELS = np.arange(40) // 10


def rows_of(path, cache, *, whole=False, **data):
    (session,) = local_store(SnnTask, SnnConfig(data=data), [path], cache / "cache", whole=whole)
    return {split: rows for split in ("train", "val", "test") if (rows := session.read(split))}


def assert_read_back(path, cache, labels=LABELS, **data):
    splits = rows_of(path, cache, **data).values()
    rows = {name: np.concatenate([split[name] for split in splits]) for name in ("id", "image", "label")}
    order = rows["id"].astype(int).argsort()
    np.testing.assert_array_equal(rows["image"][order], PIXELS.reshape(40, 3, 3))
    assert rows["label"][order].tolist() == list(map(str, labels))


@settings(max_examples=30)
@given(
    st.sampled_from(["none", "numbered", "named"]),
    st.booleans(),
    st.booleans(),
    st.sampled_from([",", ";", "\t"]),
    st.sampled_from([".csv", ".csv.gz"]),
    st.sampled_from([LABELS, LABELS * 1.0, np.array(["cat", "sea lion", "=1+1", "émeu"])[LABELS]]),
)
def test_tables_as_pandas_saves_them(header, label_first, index, separator, suffix, labels):
    frame = pd.DataFrame(PIXELS).add_prefix("pixel" if header == "named" else "")
    frame.insert(0 if label_first else 9, "Label", labels)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"digits{suffix}")
        frame.to_csv(path, sep=separator, header=header != "none", index=index and header != "none")
        assert_read_back(path, Path(folder), LABELS if labels.dtype == float else labels)


def test_a_table_from_savetxt(tmp_path):
    np.savetxt(tmp_path / "a.csv", np.c_[PIXELS, LABELS], delimiter=",")
    assert_read_back(tmp_path / "a.csv", tmp_path)


def test_a_column_of_text_beside_the_pixels_is_left_out(tmp_path):
    frame = pd.DataFrame(PIXELS).assign(label=LABELS, file=[f"{row}.png" for row in range(40)])
    frame.to_csv(path := tmp_path / "a.csv", index=False)
    assert_read_back(path, tmp_path)
    assert "'file' is left out" in read_image_table(path, None, tmp_path).notes[0]


def test_an_ambiguous_label_column_must_be_named(tmp_path):
    np.savetxt(path := tmp_path / "a.csv", np.c_[LABELS[::-1], PIXELS, LABELS], "%d", ",")
    with pytest.raises(InputError, match=r"data\.label_column=first"):
        read_image_table(path, None, tmp_path)
    assert read_image_table(path, "last", tmp_path).labels.tolist() == list(map(str, LABELS))
    with pytest.raises(InputError, match="no column 'digit'"):
        read_image_table(path, "digit", tmp_path)


@pytest.mark.parametrize(
    "arrays",
    [
        {"images": PIXELS.reshape(40, 3, 3), "labels": LABELS},
        {"X": PIXELS.astype(np.float16), "y": LABELS[:, None] * 1.0},
        {"data": PIXELS.reshape(40, 1, 3, 3), "target": np.eye(4)[LABELS]},
        {"x_train": PIXELS[:30], "y_train": LABELS[:30].astype("S"), "x_test": PIXELS[30:], "y_test": LABELS[30:]},
    ],
)
def test_npz_layouts(tmp_path, arrays):
    np.savez(tmp_path / "a.npz", **arrays)
    assert_read_back(tmp_path, tmp_path)
    if "x_test" in arrays:
        assert rows_of(tmp_path, tmp_path)["test"]["label"].tolist() == ["3"] * 10


def test_images_without_labels_can_be_predicted_in_the_files_order(tmp_path):
    np.savetxt(tmp_path / "a.csv", PIXELS, "%d", ",")
    np.savez(tmp_path / "b.npz", images=PIXELS)
    for name in ("a.csv", "b.npz"):
        np.testing.assert_array_equal(
            rows_of(tmp_path / name, tmp_path, whole=True)["test"]["image"].reshape(40, 9), PIXELS
        )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"pictures": PIXELS}, "no array named images"),
        ({"images": PIXELS}, "no labels"),
        ({"images": PIXELS, "labels": LABELS[1:]}, "40 images but 39 labels"),
        ({"images": PIXELS, "labels": LABELS / 2}, "label 0.5"),
        ({"images": PIXELS, "labels": LABELS.astype(object)}, "never unpickled"),
        ({"images": PIXELS, "labels": np.arange(40)}, "40 classes"),
        ("", "no rows of numbers"),
        ("label,a,b,c\n1,2,3,4\n0,2,,4\n", "image 2 has a missing"),
        ("label,a,b,c\n1,2,3,4\n,2,3,4\n", "image 2 has no label"),
        ("label,a,b,c\n1,2,3,4\n0,2,x,4\n", "line 3.*isn't a number"),
    ],
)
def test_bad_files_are_named_with_their_cause(tmp_path, content, cause):
    path = tmp_path / ("bad.csv" if isinstance(content, str) else "bad.npz")
    path.write_text(content) if isinstance(content, str) else np.savez(path, **content)
    with pytest.raises(InputError, match=f"{path.name}.*{cause}"):
        rows_of(path, tmp_path)


def test_real_digits_sorted_by_label_split_evenly(real_data, tmp_path):
    splits = rows_of(real_data / "mnist5k", tmp_path)
    assert splits["train"]["image"].shape == (3500, 28, 28) and splits["train"]["image"].dtype == np.uint8
    for split in ("val", "test"):
        assert np.abs(np.bincount(splits[split]["label"].astype(int)) - 75).max() <= 1
