import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raytrain_neuro import InputError
from raytrain_neuro.config.load import load_space
from raytrain_neuro.data.session import SPLITS
from raytrain_neuro.decoding.estimates import targets_of
from raytrain_neuro.training.preparation import local_store
from tests.loops import make_loop
from tests.tasks.decode.behaviour import SPACE, choosing, running


def prepared(cache, session, **data):
    space = load_space(SPACE, {f"data.{key}": value for key, value in data.items()})
    return local_store(space.task_class, space.config(), {"s": session}, cache)[0]


def bins_of(data, split):
    """The file's bins that the split holds."""
    edges = data.row_edges(split)
    rows = [data.gather_across(split, edges[[row]], length) for row, length in enumerate(np.diff(edges))]
    size = data.session.info["bin_size"]
    scored = [np.isfinite(row["position"][..., 0]) if "position" in row else row["recorded"] for row in rows]
    return np.concatenate(
        [round(row["start"][0] / size) + np.flatnonzero(one) for row, one in zip(rows, scored, strict=True)]
    )


@pytest.mark.parametrize(
    ("session", "name", "kind", "per_trial"),
    [
        (running, "position", "continuous", False),
        (running, "heading", "angle", False),
        (running, "state", "class", False),
        (choosing, "side", "class", True),
        (choosing, "reward", "continuous", True),
    ],
)
def test_the_kind_is_inferred_and_a_files_bins_are_kept(cache, session, name, kind, per_trial):
    data = prepared(cache, session(), targets=name)
    target = targets_of(data.session)[name]
    assert (target.kind, target.per_trial, data.session.info["bin_size"]) == (kind, per_trial, 0.05)


def test_the_kind_and_the_bins_can_be_set(cache):
    data = prepared(cache, running(), targets="state", target_kinds="continuous", bin_size=0.1)
    assert targets_of(data.session)["state"].kind == "continuous" and data.session.info["bin_size"] == 0.1


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({}, "needs data.targets.*Its trial columns are side, reward"),
        ({"targets": "sid"}, "Did you mean side"),
        ({"targets": "side", "target_kinds": "angle"}, "side is text"),
    ],
)
def test_a_target_that_cannot_be_decoded_is_refused(cache, data, message):
    with pytest.raises(InputError, match=message):
        prepared(cache, choosing(), **data)


def test_sessions_must_agree_on_a_target(cache):
    data = {"a": running(), "b": running(1) | {"position": running(1)["position"][:, 0]}}
    with pytest.raises(InputError, match=r"of 2 columns for each bin in a, and a continuous value for each bin in b"):
        make_loop(cache, SPACE, {"data.targets": "position"}, data)


@settings(max_examples=10)
@given(st.integers(0, 1000), st.integers(1500, 5000))
def test_continuous_splits_are_long_stretches_with_gaps(cache, seed, bins):
    data = prepared(cache, running(bins=bins), targets="position", split_seed=seed)
    held = {split: bins_of(data, split) for split in SPLITS}
    for one, other in itertools.combinations(held.values(), 2):
        assert np.abs(one[:, None] - other).min() > 2 / 0.05
    assert len(held["test"]) / (1 + np.sum(np.diff(held["test"]) > 1)) >= 4 / 0.05


@settings(max_examples=10)
@given(st.integers(0, 1000))
def test_every_split_has_a_rare_class(cache, seed):
    sides = np.random.default_rng(seed).permutation(["rare"] * 10 + ["common"] * 80)
    data = prepared(cache, choosing() | {"side": sides}, targets="side", split_seed=seed)
    for split in SPLITS:
        assert set(data.read(split)["side"]) == {0, 1}


@pytest.mark.parametrize(("session", "name", "share"), [(running, "position", 0.75), (choosing, "side", 0.9)])
def test_folds_test_on_each_bin_at_most_once_and_never_train_on_it(cache, session, name, share):
    folds = [prepared(cache, session(), targets=name, folds=4, fold=fold) for fold in range(4)]
    tested = np.concatenate([bins_of(data, "test") for data in folds])
    assert len(set(tested)) == len(tested) >= share * session()["counts"][..., 0].size
    searched = bins_of(prepared(cache, session(), targets=name), "val")
    for data in folds:
        np.testing.assert_array_equal(bins_of(data, "val"), searched)
        assert not set(bins_of(data, "test")) & {*bins_of(data, "train"), *bins_of(data, "val")}


def test_a_share_of_the_labels_leaves_the_held_out_splits_alone(cache):
    whole, part = (prepared(cache, running(), targets="position", train_fraction=share) for share in (1, 0.3))
    assert len(bins_of(part, "train")) == pytest.approx(0.3 * len(bins_of(whole, "train")), rel=0.1)
    np.testing.assert_array_equal(bins_of(part, "test"), bins_of(whole, "test"))


def test_real_head_direction_is_an_angle_and_only_its_time_is_used(real_data, cache):
    space = load_space(SPACE, {"data.targets": "ry"})
    (session,) = local_store(space.task_class, space.config(), [real_data / "head-direction"], cache).sessions
    assert targets_of(session)["ry"].period == pytest.approx(2 * np.pi)
    assert "Only the time with ry is used: 529 of 1,200 s." in session.notes


def test_classes_that_differ_only_in_spelling_are_pointed_out(cache):
    notes = prepared(cache, choosing(classes=("left", "Left", "right")), targets="side").session.notes
    assert "side has classes that differ only in spelling, and are kept apart: 'Left', 'left'." in notes
