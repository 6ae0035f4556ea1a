import numpy as np
import pytest
import snntorch
import torch
from hypothesis import given
from hypothesis import strategies as st
from snntorch import surrogate

from benchmarks.snn_memory import peak_saved_bytes
from raytrain_neuro.messages import InputError
from raytrain_neuro.tasks.snn.config import SnnConfig, SnnModelConfig
from raytrain_neuro.tasks.snn.network import SpikingClassifier, SpikingNetwork, count_loss, log_probabilities
from raytrain_neuro.tasks.snn.stimulus import Feed, keyed_uniform, shifted

STEPS = 23
STORED = torch.rand(STEPS, 5, 7, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
STORED[8:12] = STORED[8].clone()
CLASSES = torch.tensor([0, 1, 2, 0, 1])


def network(**settings):
    torch.manual_seed(0)
    built = SpikingNetwork(SnnModelConfig(width=9, layers=2, decay=0.8, **settings), 7, 3).double()
    built.wake(STORED[0])
    return built


def outcome(built, counts):
    built.zero_grad()
    count_loss(counts, CLASSES).sum().backward()
    return counts.detach(), [parameter.grad.clone() for parameter in built.parameters()]


def simulated(built, make):
    return outcome(built, built(Feed(make, STEPS, STORED[0])))


@pytest.mark.parametrize("slope", [2.0, 5.0])
def test_counts_and_gradients_agree_with_snntorch(slope):
    built = network(surrogate_slope=slope)
    beta = torch.tensor(0.8, dtype=torch.float64)
    layers = [snntorch.Leaky(beta=beta, spike_grad=surrogate.atan(slope)) for _ in built.synapses]
    potentials, counts = [torch.zeros(5, size, dtype=torch.float64) for size in built.sizes[1:]], 0
    for spikes in STORED:
        for depth, (synapse, neurons) in enumerate(zip(built.synapses, layers, strict=True)):
            spikes, potentials[depth] = neurons(synapse(spikes.double()), potentials[depth])
        counts = counts + spikes.double()
    expected = outcome(built, counts)
    assert expected[0].min() > 0 and all(gradient.any() for gradient in expected[1])
    # snnTorch's spikes are float32.
    torch.testing.assert_close(simulated(built, lambda: STORED), expected, rtol=1e-5, atol=1e-6)


def generated():
    yield from STORED


def refilled():
    buffer = np.empty((5, 7))
    for frame in STORED:
        buffer[:] = frame.numpy()
        yield buffer


@pytest.mark.parametrize(
    "make",
    [lambda: lambda step: STORED[step], lambda: list(STORED), STORED.numpy, generated, lambda: generated, refilled],
    ids=["function", "list", "array", "iterable", "factory", "refilled array"],
)
def test_generated_input_with_checkpointing_gives_the_gradients_of_stored_input(make):
    expected = simulated(network(checkpointing=False), lambda: STORED)
    torch.testing.assert_close(simulated(network(), make), expected, rtol=0, atol=1e-12)


def test_input_that_cannot_be_replayed_is_refused():
    once, random = generated(), np.random.default_rng(0)
    for make, cause in [
        (lambda: once, "new iterable at each call"),
        (lambda: lambda step: random.random((5, 7)), "replayed"),
        (lambda: STORED[:4], "has 4 steps"),
        (lambda: STORED[:, :2], "a row for each"),
        (lambda: STORED[..., :2], "gave 2 values"),
        (lambda: None, "gave NoneType"),
    ]:
        with pytest.raises(InputError, match=cause):
            simulated(network(), make)


def test_compiled_and_eager_runs_agree():
    eager, compiled = network(), network()
    compiled.step = torch.compile(compiled.step, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(simulated(compiled, generated), simulated(eager, generated), rtol=0, atol=1e-12)


def test_counts_are_summed_over_time_for_each_class():
    built = SpikingNetwork(SnnModelConfig(layers=0, decay=0), 3, 3)
    built.synapses[0].weight.data, built.synapses[0].bias.data = 3 * torch.eye(3), torch.zeros(3)
    frames = torch.eye(3)[[0, 0, 0, 2, 0], None]
    assert built(Feed(lambda: frames, 5, frames[0])).tolist() == [[4, 0, 1]]


def test_every_sample_starts_from_rest():
    built = network()
    together = built(Feed(lambda: STORED, STEPS, STORED[0]))
    assert torch.equal(built(Feed(lambda: STORED[:, 3:4], STEPS, STORED[0, :1])), together[3:4])


def test_the_loss_is_the_nll_of_the_normalised_counts_and_its_gradient_is_bounded():
    counts = torch.tensor([[3, 1, 0], [5, 0, 0], [0, 0, 0]], dtype=torch.float64, requires_grad=True)
    loss = count_loss(counts, torch.tensor([0, 1, 2]))
    assert loss.tolist() == pytest.approx(-np.log([(3 + 1e-6) / (4 + 3e-6), 1e-6 / (5 + 3e-6), 1 / 3]))
    assert log_probabilities(counts).exp().sum(1).tolist() == pytest.approx([1, 1, 1])
    (gradient,) = torch.autograd.grad(loss.sum(), counts)
    assert (gradient.diagonal() < 0).all() and gradient.abs().max() <= 1


@given(st.integers(0, 5), st.integers(1, 5), st.integers(0, 5), st.sampled_from(["constant", "poisson"]))
def test_the_image_is_shown_from_start_to_just_before_end(start, shown, after, coding):
    timing = {"steps": start + shown + after, "start": start, "end": start + shown, "coding": coding}
    model = SpikingClassifier(SnnConfig(stimulus=timing, model={"width": 2}), [4], 2)
    feed = model.feed(torch.ones(3, 4), keyed_uniform(3))
    assert [float(feed.frame(step).mean()) for step in range(feed.steps)] == [0] * start + [1] * shown + [0] * after


def test_poisson_coding_fires_at_each_pixels_rate():
    model = SpikingClassifier(SnnConfig(stimulus={"coding": "poisson"}), [3], 2)
    feed = model.feed(torch.tensor([0, 0.3, -0.8]).expand(500, 3), keyed_uniform(500))
    frames = torch.stack([feed.frame(step) for step in range(20)])
    assert frames.mean((0, 1)).tolist() == pytest.approx([0, 0.3, -0.8], abs=0.02)
    assert not torch.equal(frames[0], frames[1])


def test_shifts_move_every_channel_alike_and_fill_with_blank():
    images = torch.arange(1.0, 49).reshape(2, 2, 3, 4)
    moved = shifted(images, np.array([[0.5, 0.5], [0.0, 0.99]]), 1)
    assert torch.equal(moved[0], images[0]) and torch.equal(moved[1, :, 1:, :3], images[1, :, :2, 1:])
    assert not moved[1, :, 0].any() and not moved[1, :, :, 3].any()


def test_backpropagation_does_not_store_every_step():
    def growth(**options):
        short, long = (peak_saved_bytes(steps, samples=4, pixels=16, width=32, **options) for steps in (16, 160))
        return long / short

    assert growth() <= 4 < 9 < growth(checkpointing=False)
