"""Layers of spiking neurons, simulated over time in segments that the backward pass runs again."""

import itertools
import math
from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from raytrain_neuro.messages import InputError
from raytrain_neuro.tasks.snn.config import SnnModelConfig
from raytrain_neuro.tasks.snn.feed import Feed
from raytrain_neuro.tasks.snn.neurons import integrate_and_fire

# The spread of a neuron's starting current over the images, and its mean in the hidden and the output layers.
START_SPREAD, HIDDEN_CURRENT, OUTPUT_CURRENT = 0.3, 0.1, 0.25


class SpikingNetwork(nn.Module):
    """Fully connected layers whose last has a neuron a class. `image_scale` is the largest training value."""

    image_scale: torch.Tensor

    def __init__(self, config: SnnModelConfig, inputs: int, classes: int) -> None:
        super().__init__()
        self.config = config
        self.sizes = [inputs, *[config.width] * config.layers, classes]
        self.synapses = nn.ModuleList(nn.Linear(*pair) for pair in itertools.pairwise(self.sizes))
        self.register_buffer("image_scale", torch.ones(()))

    @torch.no_grad()
    def wake(self, mean_input: torch.Tensor) -> None:
        """Scale each layer so that it fires for these (samples, inputs), since a silent network barely learns."""
        rates = mean_input
        for layer in self.synapses:
            assert isinstance(layer, nn.Linear)
            is_output = layer is self.synapses[-1]
            currents = rates @ layer.weight.T
            if (spread := currents.std(0, correction=0).mean()) > 0:
                # Output neurons start nearly alike, so that none is silent for its own class.
                gain = START_SPREAD / spread / (8 if is_output else 1)
                layer.weight.mul_(gain)
                currents = currents * gain
            layer.bias.copy_((OUTPUT_CURRENT if is_output else HIDDEN_CURRENT) - currents.mean(0))
            layer.bias.add_(max(0.0, 0.9 - self.config.decay))
            rates = layer(rates).clamp(0, 1)

    def forward(self, feed: Feed) -> torch.Tensor:
        """(samples, classes) output spikes, summed over the steps. Every sample starts from rest.

        With checkpointing, memory grows with the square root of the steps: the state between segments is kept, and
        the activations of one segment at a time.
        """
        replay = self.config.checkpointing and torch.is_grad_enabled()
        sizes = (self.sizes[-1], *self.sizes[1:])
        state = tuple(self.image_scale.new_zeros(len(feed), size).requires_grad_(replay) for size in sizes)
        length = math.isqrt(feed.steps) if replay else feed.steps
        for start in range(0, feed.steps, length):
            segment = partial(self._segment, feed, start, min(start + length, feed.steps))
            # The reentrant kind builds no graph on the way forward. The other would keep a node for every step.
            state = checkpoint(segment, *state, use_reentrant=True) if replay else segment(*state)
        return state[0]

    def _segment(self, feed: Feed, start: int, stop: int, *state: torch.Tensor) -> tuple[torch.Tensor, ...]:
        for frame, changed in feed.runs(start, stop):
            if changed:
                if frame.shape[1] != self.sizes[0]:
                    raise InputError(
                        f"The stimulus gave {frame.shape[1]} values an image, and the network takes {self.sizes[0]}. "
                        "Give the same number at every step."
                    )
                current = self.synapses[0](frame)
            state = self.step(current, *state)
        return state

    def step(self, current: torch.Tensor, counts: torch.Tensor, *potentials: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The output counts and each layer's potentials, one step on, given the first layer's current."""
        decay, slope = self.config.decay, self.config.surrogate_slope
        spikes, first = integrate_and_fire(current, potentials[0], decay, slope)
        updated = [first]
        for depth in range(1, len(potentials)):
            spikes, potential = integrate_and_fire(self.synapses[depth](spikes), potentials[depth], decay, slope)
            updated.append(potential)
        return (counts + spikes, *updated)


class OwnNetwork(nn.Module):
    """Gives a lab's network each step's input in turn, and takes its output spike counts."""

    image_scale: torch.Tensor

    def __init__(self, config: SnnModelConfig, inputs: int, classes: int) -> None:
        super().__init__()
        assert config.network
        self.network, self._classes = config.network.build(inputs, classes, config), classes
        self.register_buffer("image_scale", torch.ones(()))

    def wake(self, mean_input: torch.Tensor) -> None:
        """It starts as it was built."""

    def forward(self, feed: Feed) -> torch.Tensor:
        # Copies, because a stimulus may fill the same array again.
        counts = self.network(feed.frame(step).clone() for step in range(feed.steps))
        if counts.shape != (len(feed), self._classes):
            raise InputError(
                f"model.network must return {(len(feed), self._classes)} spike counts, not {tuple(counts.shape)}."
            )
        return counts
