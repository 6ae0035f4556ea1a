"""Whether several seeds train faster in one batched pass than in turn, on one core or with --gpu.

    python benchmarks/batched_seeds.py [--gpu]

Each seed is a stitcher, the `mtm` space's default layer and a readout. Both sides do the forward and backward pass.
"""

import argparse
from functools import partial

import torch
from step import seconds
from torch import nn
from torch.func import functional_call, stack_module_state, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

from raytrain_neuro.config.load import load_space
from raytrain_neuro.models.mtm import TransformerLayer

SEEDS, WINDOWS = 4, 24


def speed_up(bins: int, units: int, device: str) -> float:
    config = load_space("mtm").config().model
    counts = torch.rand(WINDOWS, bins, units, device=device)
    models = [
        nn.Sequential(nn.Linear(units, config.width), TransformerLayer(config), nn.Linear(config.width, units))
        .to(device)
        .eval()
        for _ in range(SEEDS)
    ]
    weights, _ = stack_module_state(models)

    def in_turn() -> None:
        for model in models:
            model(counts).square().sum().backward()

    def batched() -> None:
        with sdpa_kernel(SDPBackend.MATH):  # The CPU's fused attention can't be batched.
            vmap(partial(functional_call, models[0], args=(counts,)))(weights).square().sum().backward()

    turns = torch.tensor([[seconds(work) for work in (in_turn, batched)] for _ in range(30)]).median(0).values
    return float(turns[0] / turns[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true")
    device = "cuda" if parser.parse_args().gpu else "cpu"
    torch.set_num_threads(1)
    for bins, units in ((20, 1000), (50, 60)):
        print(
            f"{bins} bins of {units} units: {SEEDS} batched seeds run {speed_up(bins, units, device):.2f} times as fast"
        )


if __name__ == "__main__":
    main()
