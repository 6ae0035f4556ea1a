from functools import partial

import numpy as np
import pytest
import torch
import torchmetrics

from raytrain_neuro import BitsPerSpike, Mean, PoissonD2
from raytrain_neuro.metrics.sums import MetricState, SessionMetrics


def scored(metric, log_rates, counts):
    for rows in torch.arange(len(counts)).split(37):
        metric.update(log_rates[rows], counts[rows])
    return float(metric.compute())


@pytest.fixture(params=["simulated", "recorded"])
def spikes(request):
    generator = torch.Generator().manual_seed(0)
    if request.param == "recorded":
        file = request.getfixturevalue("real_data") / "steinmetz2019/cori_2016-12-14.npz"
        counts = torch.from_numpy(np.load(file)["counts"][:20].astype(np.float32)).flatten(0, 1)
    else:
        counts = torch.poisson(torch.rand(300, 12, generator=generator) * 3, generator)
        counts[:, 4] = 0
    noise = torch.randn(counts.shape, generator=generator)
    return (0.8 * counts.mean(0) + 0.2 * counts + 1e-3).log() + 0.2 * noise, counts


def test_scores_agree_with_brainwidebench(spikes):
    reference = pytest.importorskip("ibl_bwb_eval.metrics")
    units = spikes[1].shape[1]
    assert scored(BitsPerSpike(units), *spikes) == pytest.approx(scored(reference.BPS(), *spikes), abs=1e-5)
    assert scored(PoissonD2(units), *spikes) == pytest.approx(scored(reference.PoissonD2Score(), *spikes), abs=1e-5)


@pytest.mark.parametrize("missing", [False, True])
def test_the_neural_latents_score_agrees_with_nlb_tools(spikes, missing):
    reference = pytest.importorskip("nlb_tools.evaluation")
    log_rates, counts = spikes[0].double(), spikes[1].double()
    log_rates[::3][counts[::3] == 0] = -torch.inf
    metric = BitsPerSpike(counts.shape[1])
    metric.update(log_rates[:100], counts[:100])
    scored = torch.arange(2 * missing, counts.shape[1])
    metric.update(log_rates[100:, scored], counts[100:, scored], scored)
    counts[100:, : 2 * missing] = torch.nan
    expected = reference.bits_per_spike(log_rates.exp().numpy()[None], counts.numpy()[None])
    assert float(metric.bits_per_spike_nlb()) == pytest.approx(expected, abs=1e-6)
    assert metric.silent().any() and metric.bits_per_spike_nlb() < metric.bits_per_spike() - 1e-5


def test_the_loss_is_torchs_with_stirlings_term(spikes):
    metric = BitsPerSpike(spikes[1].shape[1])
    metric.update(*spikes)
    assert float(metric.loss()) == pytest.approx(float(torch.nn.functional.poisson_nll_loss(*spikes, full=True)), 1e-5)


def test_false_spikes_for_a_silent_unit_cost_only_in_the_all_units_score():
    counts, means = torch.tensor([[1.0, 0], [3, 0]]), torch.tensor([2.0, 0.01], dtype=torch.float64)
    quiet, loud = BitsPerSpike(2), BitsPerSpike(2)
    quiet.update(torch.tensor([[1.0, 0.01], [3, 0.01]]).log(), counts)
    loud.update(torch.tensor([[1.0, 5], [3, 5]]).log(), counts)
    assert quiet.compute() == loud.compute()
    assert loud.silent().tolist() == [False, True]
    assert loud.bits_per_spike_against(means) < 0 < quiet.bits_per_spike_against(means)


def test_packed_sums_add_up_and_an_unused_metric_has_the_same_shape(spikes):
    halves = [BitsPerSpike(spikes[1].shape[1]) for _ in range(3)]
    halves[0].update(spikes[0][:50], spikes[1][:50])
    halves[1].update(spikes[0][50:], spikes[1][50:])
    each = [SessionMetrics({"bps": metric}) for metric in halves]
    each[2].holding(MetricState.total([one.state() for one in each]))
    assert float(halves[2].compute()) == pytest.approx(scored(BitsPerSpike(spikes[1].shape[1]), *spikes), abs=1e-12)


def test_a_non_finite_value_is_not_averaged_away():
    mean = Mean()
    mean.update(torch.tensor([1.0, float("nan")]))
    assert mean.compute().isnan()


@pytest.mark.parametrize(
    "make",
    [
        torchmetrics.MeanSquaredError,
        partial(torchmetrics.R2Score, multioutput="raw_values"),
        partial(torchmetrics.PearsonCorrCoef, num_outputs=2),
        partial(torchmetrics.SpearmanCorrCoef, num_outputs=2),
        partial(torchmetrics.AUROC, "binary"),
        lambda: torchmetrics.MultioutputWrapper(torchmetrics.MeanAbsoluteError(), 2),
        lambda: torchmetrics.MeanSquaredError() ** 0.5,
    ],
)
def test_any_torchmetrics_metric_gives_its_own_score_from_the_states_of_parts(make):
    generator = torch.Generator().manual_seed(0)
    guesses, truths = torch.rand(30, 2, generator=generator), torch.rand(30, 2, generator=generator)
    truths = (truths > 0.5).long() if "AUROC" in repr(make()) else truths
    whole, parts = make(), [SessionMetrics({"score": make()}) for _ in range(4)]
    whole.update(guesses, truths)
    for place, part in enumerate(parts[:3]):  # The last sees no data.
        part.begin_batch(place)
        part.updated["score"].update(guesses[10 * place :][:10], truths[10 * place :][:10])
    states = [part.state() for part in reversed(parts)]
    parts[0].holding(states[-1])["score"].compute()  # This mustn't stay cached.
    torch.testing.assert_close(parts[0].holding(MetricState.total(states))["score"].compute(), whole.compute())
