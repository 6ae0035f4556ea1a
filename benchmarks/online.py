"""The time that a causal decoder takes for a bin, as a share of the bin. Target: 5% at the 99th percentile.

    python benchmarks/online.py

It is the `decode` space's default network, with 200 units, bins of 20 ms and one thread.
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from raytrain_neuro.config.load import load_space
from raytrain_neuro.training.loop import local_loop

BINS, UNITS, BIN_SIZE = 10_000, 200, 0.02


def main() -> None:
    torch.set_num_threads(1)
    random = np.random.default_rng(0)
    session = {"counts": random.poisson(0.2, (BINS, UNITS)), "bin_size": BIN_SIZE, "vel": random.normal(size=(BINS, 2))}
    space = load_space("decode", {"data.targets": "vel", "model.causal": True})
    with tempfile.TemporaryDirectory() as folder:
        loop = local_loop(space.task_class, space.config(), {"s": session}, Path(folder))
        (ours := loop.task.fitted(loop.model).online()).export(file := Path(folder, "decoder.pt2"))
        exported = torch.export.load(file).module()
    for name, decoder in (("in this package", ours), ("exported", exported)):
        shares = []
        for counts in torch.tensor(session["counts"]).float():
            start = time.perf_counter()
            decoder(counts)
            shares.append((time.perf_counter() - start) / BIN_SIZE)
        print(f"{name}: median {np.median(shares):.1%} of a bin; 99th percentile {np.quantile(shares, 0.99):.1%}")


if __name__ == "__main__":
    main()
