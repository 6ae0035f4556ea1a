import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from raytrain_neuro.data.batch import Batch
from raytrain_neuro.data.plan import SessionBatch
from raytrain_neuro.data.session import Session
from raytrain_neuro.models.mtm import MODES
from raytrain_neuro.tasks.mtm.config import MaskingConfig, MtmExamConfig
from raytrain_neuro.tasks.mtm.masks import Masker, causal_bins

labels = st.lists(st.sampled_from(["CA1", "VISp", "TH", "root", ""]), min_size=1, max_size=30)


def masker(regions, **masking):
    return Masker(Session(id="s", window=20, info={"regions": regions}), MtmExamConfig(), MaskingConfig(**masking))


def batch(step, windows=4):
    piece = SessionBatch(0, np.arange(windows), np.zeros(windows, int), (step,), 0, windows)
    return Batch(Session(id="s"), "train", piece, {}, {}, torch.device("cpu"), torch.float32)


def scored(mask, bins=20):
    entries = np.broadcast_to(mask.hidden, (len(mask.hidden), bins, mask.hidden.shape[2])).copy()
    if mask.units is not None:
        entries[..., np.setdiff1d(np.arange(entries.shape[2]), mask.units)] = False
    return entries


@given(labels, st.integers(0, 999))
def test_training_masks_follow_their_mode(regions, step):
    mask, regions = masker(regions).draw(batch(step)), np.array(regions)
    if mask.mode == "causal":
        assert scored(mask)[0].all(1).tolist() == [False] * 18 + [True] * 2 and mask.first_bin == 18
    elif mask.mode == "neuron":
        assert mask.hidden.shape == (4, 1, len(regions)) and mask.units is None
    else:
        (target,) = set(regions[mask.units])
        assert target not in ("root", "") and len(set(regions)) > 1
        assert (mask.hidden[..., regions != target] == (mask.mode == "intra_region")).all()
        assert mask.mode == "intra_region" or mask.hidden[..., regions == target].all()


@given(labels, st.integers(0, 999))
def test_a_mask_for_the_whole_batch_is_its_first_windows_and_asks_only_for_what_it_scores(regions, step):
    own, shared = (masker(regions, per_window=on).draw(batch(step)) for on in (True, False))
    assert shared.mode == own.mode and np.array_equal(shared.hidden, own.hidden[:1])
    assert np.array_equal(scored(shared), scored(own)[:1])
    assert shared.empty == (not scored(shared).any())
    assert shared.units is None or shared.hidden[..., shared.units].all()


@pytest.mark.parametrize("per_window", [True, False])
def test_modes_and_units_are_drawn_at_their_rates(per_window):
    one = masker(["a"] * 20 + ["b"] * 20, ratio=0.2, weights={"neuron": 5}, per_window=per_window)
    masks = [one.draw(batch(step)) for step in range(800)]
    assert [np.mean([mask.mode == mode for mask in masks]) for mode in MODES] == pytest.approx(
        [5 / 8] + [1 / 8] * 3, abs=0.04
    )
    assert np.mean([mask.hidden for mask in masks if mask.mode == "neuron"]) == pytest.approx(0.2, abs=0.01)


@given(labels)
def test_the_complete_exam_scores_every_unit_and_target_region_once(regions):
    one = masker(regions)
    targets = ~np.isin(regions, ["root", ""])
    for mode in set(one.modes) - {"causal"}:
        times = sum(scored(mask)[0, 0].astype(int) for mask in one.exam(complete=True) if mask.mode == mode)
        assert times.tolist() == (np.ones(len(regions)) if mode == "neuron" else targets).tolist()


@pytest.mark.parametrize("regions", [["CA1"] * 3, [""] * 3, ["root", "void"]])
def test_region_modes_need_two_regions(regions):
    assert masker(regions).modes == ("neuron", "causal")


def test_causal_bins_are_not_lost_to_rounding():
    assert [causal_bins(0.29, 100), causal_bins(0.01, 20), causal_bins(0.1, 50)] == [29, 1, 5]
