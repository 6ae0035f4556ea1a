"""How the activations saved for the backward pass grow with the number of time steps.

    python benchmarks/snn_memory.py

The figure is the most bytes that autograd holds at any moment of the forward and the backward pass, so it includes
the segment that is being run again. Weights are left out, since they would flatter the ratio.
"""

import sys
from collections import Counter

import torch

from raytrain_neuro.tasks.snn.config import SnnConfig
from raytrain_neuro.tasks.snn.network import SpikingClassifier, count_loss
from raytrain_neuro.tasks.snn.stimulus import keyed_uniform

TARGET = 4


class Ledger:
    """Counts each storage once, for as long as autograd holds a tensor of it."""

    def __init__(self, ignored):
        self.ignored = {tensor.untyped_storage().data_ptr() for tensor in ignored}
        self.holders, self.bytes, self.peak = Counter(), 0, 0

    def change(self, tensor, by):
        storage = tensor.untyped_storage()
        if (address := storage.data_ptr()) not in self.ignored:
            before = self.holders[address] > 0
            self.holders[address] += by
            self.bytes += storage.nbytes() * ((self.holders[address] > 0) - before)
            self.peak = max(self.peak, self.bytes)


class Held:
    def __init__(self, ledger, tensor):
        self.ledger, self.tensor = ledger, tensor.detach()
        ledger.change(self.tensor, 1)

    def __del__(self):
        self.ledger.change(self.tensor, -1)


def peak_saved_bytes(steps, *, coding="poisson", checkpointing=True, samples=32, pixels=784, width=256):
    config = SnnConfig(
        stimulus={"steps": steps, "coding": coding}, model={"checkpointing": checkpointing, "width": width}
    )
    torch.manual_seed(0)
    model, images = SpikingClassifier(config, [pixels], 10), torch.rand(samples, pixels)
    ledger = Ledger(model.parameters())
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: Held(ledger, tensor), lambda held: held.tensor):
        counts = model(images, keyed_uniform(samples, "benchmark"))
        count_loss(counts, torch.arange(samples) % 10).sum().backward()
    return ledger.peak


def main():
    worst = 0
    print(f"{'coding':10}{'checkpointing':15}{'steps':>12}{'MB':>18}{'ratio':>8}")
    for coding in ("constant", "poisson"):
        for checkpointing, steps in ((False, 100), (True, 12), (True, 100)):
            short, long = (peak_saved_bytes(n, coding=coding, checkpointing=checkpointing) for n in (steps, 10 * steps))
            worst = max(worst, long / short * checkpointing)
            sizes = f"{short / 1e6:.2f} -> {long / 1e6:.2f}"
            print(f"{coding:10}{checkpointing!s:15}{f'{steps} -> {10 * steps}':>12}{sizes:>18}{long / short:8.2f}")
    print(f"With checkpointing the ratio is at most {worst:.2f}. The target is at most {TARGET}.")
    return int(worst > TARGET)


if __name__ == "__main__":
    sys.exit(main())
