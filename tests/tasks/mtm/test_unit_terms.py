"""Coupling, nearest neighbours and bounded rates."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from torch import nn

from raytrain_neuro.models.masked_batch import Mask, MaskedBatch
from tests.loops import make_loop, tiny

BINS, UNITS = 10, 40
# The network itself learns next to nothing, so what is gained is the terms'.
TERMS_ALONE = {"train.readout_lr_scale": 1e-6, "train.base_lr": 2e-3, "train.warmup_steps": 0, "train.epochs": 12}


def trained(cache, counts, settings):
    data = {"s": {"counts": counts, "bin_size": 0.02}}
    return make_loop(cache, tiny("mtm"), {"train.batch_size": 16, "exam.masks_per_mode": None} | settings, data).run()


def noise(rates=0.3):
    return np.random.default_rng(0).poisson(rates, (200, BINS, UNITS))


def test_coupling_finds_and_uses_units_that_fire_together(cache):
    counts = noise()
    counts[..., 20:] = counts[..., :20]
    loop = trained(cache, counts, TERMS_ALONE | {"model.nearest_neighbours": False})
    strongest = loop.model.parts(0).coupling.pairs[:, :40].numpy()
    assert (np.abs(strongest[0] - strongest[1]) == 20).all() and loop.best_row["val/bps_neuron"] > 0.2


def test_nearest_neighbours_follow_drift(cache):
    phases = np.linspace(0, 6, 200)[:, None, None] + np.arange(UNITS)
    counts = noise(0.4 * np.exp(np.sin(phases)))
    scores = [
        trained(cache, counts, TERMS_ALONE | {"model.nearest_neighbours": on}).best_row["val/bps_neuron"]
        for on in (False, True)
    ]
    assert scores[0] < 0.1 and scores[1] > 0.2


def test_neither_finds_anything_in_noise(cache):
    assert trained(cache, noise(), TERMS_ALONE).best_row["val/bps_neuron"] < 0


@pytest.fixture(scope="module", params=["softplus", "sigmoid"])
def scrambled(cache, request):
    counts = noise()
    counts[..., 20:] = counts[..., :20]
    settings = {"train.epochs": 1, "model.nonlinearity": request.param, "model.body": "recurrent"}
    model = trained(cache, counts, settings).model.eval()
    torch.manual_seed(0)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    return model


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(st.sampled_from([(1, 1, UNITS), (3, 1, UNITS), (1, BINS, UNITS)]).flatmap(lambda shape: arrays(bool, shape)))
def test_hidden_entries_change_no_output(scrambled, hidden):
    counts = torch.from_numpy(noise()[:3]).float()
    with torch.no_grad():
        first, second = (
            scrambled(MaskedBatch(0, counts + added * torch.from_numpy(hidden), Mask("neuron", hidden)))
            for added in (0, 7)
        )
    assert first.isfinite().all() and torch.equal(first, second)


def test_an_unusual_window_gives_no_enormous_rate(cache, scrambled):
    hidden, parts = (np.arange(UNITS) % 20 == 0)[None, None], scrambled.parts(0)
    with torch.no_grad():
        masked = MaskedBatch(0, torch.full((1, BINS, UNITS), 1e4), Mask("neuron", hidden, np.array([0, 20])))
        assert (scrambled.latents(masked) @ parts.readout.weight.T).max() > 30 and scrambled(masked).max() < 10
