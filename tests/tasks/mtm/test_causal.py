"""`predict(mode="causal")`, for every kind of model."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from torch import nn

from raytrain_neuro.inference.ensemble import Ensemble
from raytrain_neuro.models.masked_batch import Mask, MaskedBatch
from raytrain_neuro.models.mtm import OwnMtmNetwork
from tests.loops import make_loop, tiny

BINS, UNITS = 10, 6
PLAIN = {"model.autoregressive": False, "model.prefix_tokens": True, "model.layers": 2}
KINDS = ["autoregressive", "two-way", "own", "autoregressive ensemble", "mixed ensemble"]


class SeesEverything(nn.Module):
    def forward(self, counts, hidden, session, mode):
        return counts.sum((1, 2), keepdim=True).expand_as(counts) / 100


@pytest.fixture(scope="module")
def fitted(cache):
    data = {"s": {"counts": np.random.default_rng(0).poisson(1, (30, BINS, UNITS)), "bin_size": 0.02}}
    loops = [make_loop(cache, tiny("mtm"), {"model.width": 8} | one, data) for one in ({}, {"model.layers": 2}, PLAIN)]
    torch.manual_seed(0)
    for loop in loops:
        for parameter in loop.model.parameters():
            nn.init.normal_(parameter, std=0.3)
    first, second, plain = (loop.model for loop in loops)
    own = OwnMtmNetwork(SeesEverything())
    own.scale = nn.Parameter(torch.ones(()))
    models = [first, plain, own, Ensemble([first, second], logs=True), Ensemble([first, plain, own], logs=True)]
    return {kind: loops[0].task.fitted(model.eval()) for kind, model in zip(KINDS, models, strict=True)}


@st.composite
def hidden_entries(draw):
    bins = draw(st.integers(1, BINS))
    some_bins = arrays(bool, (bins, 1)).map(lambda hidden: hidden.repeat(UNITS, 1))
    return bins, draw(arrays(bool, UNITS) | arrays(bool, (bins, UNITS)) | some_bins)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(hidden_entries())
def test_an_output_uses_the_last_visible_bin_before_it_and_nothing_later(fitted, kind, drawn):
    bins, hidden = drawn
    counts = np.random.default_rng(0).poisson(1, (bins, UNITS))
    # Window i differs from the last from bin i on.
    changed = counts + 5 * (np.arange(bins + 1)[:, None] <= np.arange(bins))[..., None]
    answers = fitted[kind].predict(changed, session="s", hidden=hidden, mode="causal")
    shown = ~np.broadcast_to(hidden, counts.shape).all(1)
    assert np.isfinite(answers).all()
    for first in range(bins):
        moved = np.abs(answers[first] - answers[-1]).max(1) > 1e-5
        assert moved.tolist() == [shown[first:later].any() for later in range(bins)]


@pytest.mark.parametrize("kind", KINDS)
def test_a_gap_is_forecast_as_if_it_were_the_exams(fitted, kind):
    counts = np.random.default_rng(1).poisson(1, (3, BINS, UNITS))
    bins = np.arange(BINS)[:, None].repeat(UNITS, 1)
    answers = fitted[kind].predict(counts, session="s", hidden=(bins >= 4) & (bins < 7), mode="causal")
    masked = MaskedBatch(0, torch.from_numpy(counts).float(), Mask("causal", bins[None] >= 4, first_bin=4))
    np.testing.assert_allclose(answers[:, 4:8], fitted[kind].module(masked).detach()[:, :4], atol=1e-4)


def test_a_hidden_unit_isnt_taken_for_a_quiet_one(fitted):
    history = fitted["autoregressive"].module.parts(0).history
    hidden = (np.arange(BINS)[:, None] >= 8) | (np.arange(UNITS) == 0)
    masked = MaskedBatch(0, torch.zeros(2, BINS, UNITS), Mask("causal", hidden[None], first_bin=8))
    added = history(torch.zeros(2, 2, UNITS), masked)
    assert not added[..., 0].any() and added[..., 1:].all()
