"""Every `data.` key of vision, cells and snn, against every kind of recording: it takes effect, or it is refused."""

import pickle
import shutil
import tempfile
from pathlib import Path

import anndata
import numpy as np
import pytest

from raytrain_neuro.config import built_in_spaces
from raytrain_neuro.config.load import load_space
from raytrain_neuro.data.session_writer import SessionWriter
from raytrain_neuro.data.spikes import refuse_unused
from raytrain_neuro.messages import InputError
from raytrain_neuro.tasks.cells.config import CellsConfig
from raytrain_neuro.tasks.cells.task import CellsTask
from raytrain_neuro.tasks.snn.config import SnnConfig
from raytrain_neuro.tasks.snn.task import SnnTask
from raytrain_neuro.tasks.vision.config import VisionConfig
from raytrain_neuro.tasks.vision.task import VisionTask
from tests.tasks.cells.matrices import droplets
from tests.tasks.vision.recordings import clips, stills, write_experanto, write_pictures, write_sensorium, zipped

TASKS = {"vision": (VisionTask, VisionConfig), "cells": (CellsTask, CellsConfig), "snn": (SnnTask, SnnConfig)}
# A value for each key that differs from what any of the recordings has or needs.
SHARED = {"val_fraction": 0.4, "test_fraction": 0.4, "split_seed": 5, "keep_duplicates": True}
CASES = {
    "vision": SHARED
    | {"image_height": 4, "behaviour": True, "eye_position": True, "window_frames": 4, "skip_frames": 2}
    | {"stimuli": "videos", "response_start": 0.2, "response_end": 0.3},
    "cells": SHARED | {"layer": "spliced", "batch_key": "donor", "matrix_rows": "cells"},
    "snn": SHARED | {"label_column": "first"},
}
# What a case is compared with, where that isn't the default.
BEFORE = {"behaviour": False}
KINDS = {
    "vision": "stills.npz clips.npz tiers.npz withheld.npz sensorium sensorium.zip timed_stills timed_clips pictures",
    "cells": "a.h5ad a.h5 mtx square stated_square anndata labelled_anndata",
    "snn": "a.npz splits.npz test_split.npz a.csv",
}


@pytest.fixture(autouse=True)
def short_simulation(monkeypatch):
    monkeypatch.setattr("raytrain_neuro.data.images.image_sources.SIMULATED", {"simulated-1": (12, 2)})


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    top, found = tmp_path_factory.mktemp("settings"), {(task, "simulated"): [] for task in TASKS}

    def place(task, name):
        (top / task / name).mkdir(parents=True)
        found[task, name] = [top / task / name]
        return top / task / name / name

    seen, tiers = stills(12), ["train"] * 8 + ["val", "val", "test", "test"]
    images, responses = seen["images"], seen["responses"]
    found["vision", "memory"] = {"a": seen | {"eye_position": seen["behaviour"]}}
    np.savez(place("vision", "stills.npz"), images=images, responses=responses)
    np.savez(place("vision", "clips.npz"), **clips())
    np.savez(place("vision", "tiers.npz"), **seen, tiers=tiers)
    np.savez(
        place("vision", "withheld.npz"), images=images, responses=responses * (np.arange(12) < 10)[:, None], tiers=tiers
    )
    write_sensorium(
        place("vision", "sensorium"), tiers, images=images, responses=responses, pupil_center=seen["behaviour"]
    )
    zipped(write_sensorium(place("vision", "sensorium.zip").with_suffix(""), images=images, responses=responses))
    write_experanto(place("vision", "timed_stills"), list(images[:6, 0]))
    write_experanto(place("vision", "timed_clips"), [*images[:6, 0], *clips(6)["videos"][:, 0]])
    write_pictures(place("vision", "pictures"), "a", stills(12, channels=3)["images"], responses)

    sample = droplets()[1]
    cells = anndata.read_h5ad(sample.h5ad(path := place("cells", "a.h5ad"), obs={"donor": ["a", "b"] * 25}))
    cells.layers["spliced"] = 2 * cells.X
    cells.write_h5ad(path)
    sample.h5(place("cells", "a.h5"))
    sample.mtx(place("cells", "mtx"))
    sample[:40].mtx(place("cells", "square"))
    stated = sample[:40].mtx(place("cells", "stated_square")) / "matrix.mtx"
    stated.write_text(stated.read_text().replace("\n", "\n%metadata_json: {}\n", 1))
    for name in ("a.h5ad", "a.h5", "mtx", "square", "stated_square"):  # For keep_duplicates to keep.
        copy = shutil.copytree(top / "cells" / name, top / "copies" / name)
        found["cells", name].append((copy / name).rename(copy / f"z{name}"))
    found["cells", "memory"], found["cells", "anndata"] = {"a": sample.counts}, {"a": cells}
    found["cells", "labelled_anndata"] = {"a": {"rna": cells, "batch": ["c"] * 25 + ["d"] * 25}}

    pixels, labels = np.random.default_rng(0).integers(0, 3, (40, 4)), np.arange(40) % 2
    parts = {
        f"{axis}_{split}": one for split in ("train", "test", "val") for axis, one in (("x", pixels), ("y", labels))
    }
    found["snn", "memory"] = {"a": (pixels, labels)}
    np.savez(place("snn", "a.npz"), images=pixels, labels=labels)
    np.savez(place("snn", "splits.npz"), **parts)
    np.savez(place("snn", "test_split.npz"), **dict(list(parts.items())[:4]))
    np.savetxt(place("snn", "a.csv"), np.c_[pixels, labels], "%d", ",", header="a,b,c,d,label", comments="")
    return found


def outcome(task, data, settings, given=()):
    """All that training would get, or the error."""
    task, config = TASKS[task][0], TASKS[task][1](data=settings)
    try:
        sources = pickle.loads(pickle.dumps(task.sources(data, config)))
        refuse_unused(sources, [f"data.{key}" for key in given], inherited=True)
        with tempfile.TemporaryDirectory() as scratch:
            task.read(sources[0], config, writer := SessionWriter(Path(scratch)))
            session = writer.close(sources[0].id, "").session
            blocks = [path.read_bytes() for path in sorted(Path(scratch).iterdir())]
    except InputError as error:
        return error
    skipped = config.data.skip_frames if session.info.get("video") else 0  # The loss applies it.
    return len(sources), session.model_dump(exclude={"notes"}), blocks, skipped


@pytest.mark.parametrize("task", TASKS)
def test_every_key_has_a_case(task):
    assert {*CASES[task], "skip_bad_files", "folds", "fold"} == set(type(TASKS[task][1]().data).model_fields)


@pytest.mark.parametrize(
    ("task", "kind"), [(task, kind) for task in TASKS for kind in (*KINDS[task].split(), "memory", "simulated")]
)
def test_a_setting_is_refused_if_and_only_if_it_has_no_effect(data, task, kind):
    base = {"matrix_rows": "features"} if kind == "square" else {}
    plain = outcome(task, data[task, kind], base)
    assert not isinstance(plain, InputError), plain
    for key, value in CASES[task].items():
        if (kind, key) == ("timed_clips", "stimuli"):
            value = "images"
        before = outcome(task, data[task, kind], base | {key: BEFORE[key]}) if key in BEFORE else plain
        after = outcome(task, data[task, kind], base | {key: value}, [key])
        if isinstance(after, InputError):
            assert f"data.{key}" in str(after)
            if "would have no effect" in str(after):
                assert outcome(task, data[task, kind], base | {key: value}) == before, key
        else:
            assert after != before, key


@pytest.mark.parametrize(
    ("task", "key", "idle", "useful"),
    [
        ("vision", "window_frames", "stills.npz", "clips.npz"),
        ("cells", "layer", "mtx", "a.h5ad"),
        ("snn", "label_column", "a.npz", "a.csv"),
    ],
)
def test_one_sound_session_with_a_use_is_enough(data, tmp_path, task, key, idle, useful):
    (bad := tmp_path / ("bad.h5ad" if task == "cells" else "bad.npz")).write_bytes(b"cut short")
    settings = {key: CASES[task][key], "skip_bad_files": True} | ({"keep_duplicates": True} if task == "cells" else {})
    config, paths = TASKS[task][1](data=settings), [bad, data[task, idle][0]]
    refuse_unused(TASKS[task][0].sources([*paths, data[task, useful][0]], config), [])
    refuse_unused(sources := TASKS[task][0].sources(paths, config), [], inherited=True)
    with pytest.raises(InputError, match=rf"data\.{key} would have no effect"):
        refuse_unused(sources, [])
    assert "bad." in str(outcome(task, paths, settings | {"skip_bad_files": False}))


def test_the_built_in_spaces_suit_every_kind(data):
    spaces = [load_space(name) for name in built_in_spaces() if name.startswith(tuple(TASKS))]
    for (task, kind), given in data.items():
        for space in spaces:
            if space.task_class is TASKS[task][0] and kind != "square":
                refuse_unused(space.task_class.sources(given, space.config()), [])


def test_x_is_the_only_matrix_of_other_formats(tmp_path):
    sample = droplets()[1]
    sample.counts = sample.counts / 3
    paths = [sample.mtx(tmp_path / "scaled")]
    assert "data.layer=X" in str(outcome("cells", paths, {}))
    assert not isinstance(outcome("cells", paths, {"layer": "X"}, ["layer"]), InputError)


def test_a_seed_is_refused_where_nothing_is_held_out():
    settings = {"val_fraction": 0, "test_fraction": 0, "split_seed": 1}
    for task in TASKS:
        assert "data.split_seed would have no effect" in str(outcome(task, [], settings, settings))


def test_nested_overrides_count_as_given(data):
    overrides = {"data": {"test_fraction": 0.4}}
    with pytest.raises(InputError, match=r"data\.test_fraction would have no effect"):
        refuse_unused(SnnTask.sources(data["snn", "splits.npz"], SnnConfig(**overrides)), overrides)
