"""Entries in which a unit wasn't observed are never fitted or scored."""

from copy import copy

import numpy as np
import pytest
import torch

from raytrain_neuro.metrics.poisson import BitsPerSpike
from raytrain_neuro.models.masked_batch import MaskedBatch
from raytrain_neuro.models.mtm import MODES
from raytrain_neuro.models.statistics import ObservedCounts, even_sample, input_statistics
from raytrain_neuro.tasks.mtm.baselines import trial_average
from raytrain_neuro.tasks.mtm.config import MaskingConfig
from raytrain_neuro.tasks.mtm.likelihood import masked_loss
from raytrain_neuro.tasks.mtm.masks import Masker
from raytrain_neuro.training.exam import Exam
from raytrain_neuro.training.preparation import local_store
from tests.loops import make_loop, tiny


@pytest.fixture(scope="module")
def arrays():
    random = np.random.default_rng(0)
    counts = random.poisson(random.gamma(2, 0.5, (100, 1, 1)), (100, 10, 8)).astype(float)
    counts[random.random(counts.shape) < 0.2] = np.nan
    return {"counts": counts, "bin_size": 0.02, "regions": np.resize(["a", "b"], 8)}


@pytest.fixture(scope="module")
def loop(cache, arrays):
    return make_loop(cache, tiny("mtm"), data={"s": arrays}).run()


@pytest.fixture(scope="module")
def data(cache, arrays, loop):
    return local_store(type(loop.task), loop.config, {"s": arrays}, cache)[0]


def refilled(data, units=slice(None)):
    """The same session, with other counts in the gaps of some units."""

    def gather(*arguments):
        columns = data.gather(*arguments)
        columns["counts"][..., units][columns["observed"][..., units] == 0] = 50
        return columns

    other = copy(data)
    other.gather = gather
    return other


def test_the_exam_scores_the_observed_entries_alone(loop, data, arrays):
    exam, mean = Exam(loop.task, [data], "test"), torch.from_numpy(data.statistics()["mean"])
    scores = exam.score(loop.task.baselines(data)["mean rate"]).overall
    counts, metric = arrays["counts"][np.round(data.read("test")["start"] / 0.2).astype(int)], BitsPerSpike(8)
    for unit in range(8):
        real = torch.from_numpy(counts[..., unit][np.isfinite(counts[..., unit])])[:, None]
        metric.update(mean[unit].log().expand_as(real), real, torch.tensor([unit]))
    assert scores["bps_neuron"] == pytest.approx(float(metric.compute()), abs=1e-6)
    assert scores["loss_neuron"] == pytest.approx(float(metric.loss()), abs=1e-6)
    assert np.isfinite(list(loop.scores.overall.values())).all()


@pytest.mark.parametrize("per_window", [True, False])
@pytest.mark.parametrize("mode", MODES)
def test_the_loss_is_torchs_over_the_hidden_entries_that_were_observed(loop, data, mode, per_window):
    exam = Exam(loop.task, [data], "train")
    batch = next(exam.batches("s", exam.samples("s")))
    config = MaskingConfig(weights={name: float(name == mode) for name in MODES}, per_window=per_window, ratio=0.8)
    mask = Masker(data.session, loop.config.exam, config).draw(batch)
    log_rates, counts = torch.randn(batch["counts"].shape, requires_grad=True), batch["counts"].float()
    loss = masked_loss(lambda masked: masked.wanted(log_rates), batch, mask)
    wanted = MaskedBatch(0, counts, mask).wanted
    scored = wanted(torch.from_numpy(mask.hidden) & batch["observed"].bool())
    pairs = wanted(log_rates)[scored], wanted(counts)[scored]
    reference = torch.nn.functional.poisson_nll_loss(*pairs, full=True, reduction="sum")
    torch.testing.assert_close(loss.sum, reference)
    torch.testing.assert_close(torch.autograd.grad(loss.sum, log_rates), torch.autograd.grad(reference, log_rates))
    assert loss.count == pytest.approx(int(scored.sum()), rel=0.1)


def test_no_statistic_depends_on_what_fills_the_gaps(data):
    np.testing.assert_equal(input_statistics(refilled(data)), input_statistics(data))
    averages = [
        trial_average(ObservedCounts.of(even_sample(one, "train")), torch.ones(8), (2, 5))
        for one in (data, refilled(data))
    ]
    torch.testing.assert_close(*averages)


def test_the_glm_isnt_fitted_to_what_fills_the_gaps(loop, data):
    mask = loop.task.exam_masks(data.session, complete=True)[0]
    masked, unit = MaskedBatch(0, ObservedCounts.of(even_sample(data, "test")).counts, mask), mask.units[0]
    glms = [loop.task.baselines(one)["smoothing + GLM"] for one in (data, refilled(data, slice(unit, unit + 1)))]
    glms[1].settings = glms[0].settings
    torch.testing.assert_close(glms[0](masked), glms[1](masked))


def test_a_mode_with_nothing_observed_has_no_score(loop):
    metrics = loop.task.metrics(loop.task.sessions[0])
    counts = torch.arange(16.0).view(2, 8)
    for mode, metric in metrics.items():
        metric.update(torch.zeros(2, 8), counts, observed=torch.full((2, 8), mode != "causal"))
    scores = loop.task.summarise({"s": metrics})
    assert "loss_causal" not in scores and np.isfinite(list(scores.values())).all()
