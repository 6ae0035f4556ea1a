"""The causal mode of an autoregressive model."""

import numpy as np
import pytest
import torch

from raytrain_neuro.models.masked_batch import Mask, MaskedBatch
from tests.loops import make_loop, tiny

VARIANTS = [{}, {"model.layers": 2, "model.prefix_tokens": True}, {"model.body": "feedforward", "model.smoothing": []}]


@pytest.fixture(params=VARIANTS)
def model(request, cache):
    model = make_loop(cache, tiny("mtm"), {"model.width": 8, "train.precision": "float64"} | request.param).model
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(std=0.3)
    return model.eval()


def forecast(model, counts, first, horizons):
    mask = Mask("causal", np.zeros((1, 1, counts.shape[2]), bool), first_bin=first, horizons=np.array(horizons))
    return model(MaskedBatch(0, counts, mask))


def test_each_training_forecast_uses_its_origin_and_no_later_bin(model):
    counts, horizons = (torch.rand(2, 10, 48, dtype=torch.float64) + 0.1), [1, 3, 2, 1, 4]
    before = forecast(model, counts, 5, horizons)
    origins = np.arange(5, 10) - horizons
    for changed in range(10):
        other = counts.clone()
        other[:, changed] += 5
        moved = (forecast(model, other, 5, horizons) != before).any(2).any(0).numpy()
        assert not moved[origins < changed].any() and moved[origins == changed].all()


def test_the_exam_asks_what_training_taught(model):
    counts = torch.poisson(torch.ones(2, 10, 48, dtype=torch.float64))
    hidden = np.zeros((1, 10, 48), bool)
    hidden[:, 7:] = True
    examined = model(MaskedBatch(0, counts, Mask("causal", hidden, first_bin=7)))
    torch.testing.assert_close(examined, forecast(model, counts, 5, [2, 1, 1, 2, 3])[:, 2:])


def test_a_units_own_past_predicts_what_the_population_cannot(cache):
    random = np.random.default_rng(0)
    rates = random.gamma(1, 0.5, (120, 1, 40))
    data = {"a": {"counts": random.poisson(rates, (120, 10, 40)), "bin_size": 0.02}}
    settings = {"train.epochs": 30, "train.batch_size": 32, "train.validate_every": 30, "masking.weights.causal": 8}
    without, with_history = (
        make_loop(cache, tiny("mtm"), settings | {"model.spike_history": history}, data)
        .run()
        .best_row["val/bps_causal"]
        for history in ([], [3, 30])
    )
    assert with_history > without + 0.2


@pytest.mark.parametrize(("file_bins", "expected"), [(0.01, (0.02, 50)), (0.2, (0.2, 20))])
def test_the_space_keeps_a_files_bins_where_they_are_wider(cache, file_bins, expected):
    data = {"a": {"counts": np.random.default_rng(0).poisson(0.5, (4000, 6)), "bin_size": file_bins}}
    (session,) = make_loop(cache, "mtm", data=data).task.sessions
    assert (session.bin_size, session.window) == expected
    assert any("keeps them" in note for note in session.notes) == (file_bins == 0.2)
