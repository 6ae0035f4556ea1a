"""The speed of an MtM step on one core, against a plain PyTorch loop with stock layers of the same sizes.

    python benchmarks/step.py DATA [--gpu]

Targets: three times the plain loop's windows a second; at most 130 operations a step; under 3% of the time on data;
a validation under 20% of an epoch.
"""

import argparse
import itertools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from plain_loop import PlainLoop
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from raytrain_neuro.config.load import load_space
from raytrain_neuro.data.batch import Batch
from raytrain_neuro.data.plan import Planner
from raytrain_neuro.data.store import Store
from raytrain_neuro.models.mtm import MODES
from raytrain_neuro.tasks.mtm.config import MtmConfig
from raytrain_neuro.tasks.mtm.task import MtmTask
from raytrain_neuro.training.device import keep_freed_memory
from raytrain_neuro.training.loop import Loop
from raytrain_neuro.training.preparation import local_store


class PlainMtm(nn.Module):
    """MtM as one would first write it, with our layer sizes and none of our extra input stages."""

    def __init__(self, config: MtmConfig, units: list[int], bins: int) -> None:
        super().__init__()
        size = config.model
        self.stitchers = nn.ModuleList(nn.Linear(count, size.channels) for count in units)
        self.readouts = nn.ModuleList(nn.Linear(size.width, count) for count in units)
        self.positions, self.tokens = nn.Embedding(bins, size.width), nn.Embedding(len(units) + 4, size.width)
        layer = nn.TransformerEncoderLayer(
            size.width,
            size.heads,
            size.feedforward * size.width,
            size.dropout,
            "gelu",
            batch_first=True,
            norm_first=True,
        )
        self.encoder = nn.TransformerEncoder(layer, size.layers, enable_nested_tensor=False)
        self.dropout = nn.Dropout(size.dropout)

    def forward(self, counts: torch.Tensor, hidden: torch.Tensor, session: int, mode: str) -> torch.Tensor:
        channels = self.stitchers[session](counts * ~hidden)
        tokens = self.dropout(channels.repeat(1, 1, self.positions.embedding_dim // channels.shape[2]))
        prefix = self.tokens.weight[[MODES.index(mode), 4 + session]].expand(len(counts), -1, -1)
        tokens = torch.cat([prefix, tokens + self.positions.weight[: counts.shape[1]]], dim=1)
        return self.readouts[session](self.encoder(tokens)[:, 2:])


def plain_epoch(config: MtmConfig, store: Store, device: torch.device) -> Callable[[], None]:
    units = [len(session.info["regions"]) for session in store.sessions]
    model = PlainMtm(config, units, max(session.window or 1 for session in store.sessions)).to(device)
    return PlainLoop(config, store, model, torch.optim.AdamW(model.parameters()), device=device).epoch


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


class Operations(TorchDispatchMode):
    """Counts those that do work, which views don't."""

    count = 0

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        self.count += operation.namespace == "aten" and not operation.is_view and "view" not in operation.name()
        return operation(*arguments, **(options or {}))


def steps(loop: Loop, count: int) -> None:
    for _ in range(count):
        loop.advance(pause=lambda: True)


def share_of_matmul_rate(loop: Loop, count: int) -> float:
    square = torch.randn(1024, 1024, device=loop.device)
    steps(loop, 1)
    start, multiplies, took = loop.step, [], 0.0
    for _ in range(5):
        multiplies.append(min(seconds(lambda: square @ square) for _ in range(5)))
        took += seconds(lambda: steps(loop, count // 5))
    peak = 2 * 1024**3 / np.median(multiplies)
    loop.step = start  # The same batches and masks again.
    with FlopCounterMode(display=False) as counter:
        steps(loop, count)
    print(f"  {1000 * took / count:.1f} ms a step; matrix multiply reaches {peak / 1e9:.0f} GFLOP/s")
    return counter.get_total_flops() / took / peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--gpu", action="store_true")
    options = parser.parse_args()
    device = torch.device("cuda" if options.gpu else "cpu")
    torch.set_num_threads(1)
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as cache:
        interval = load_space("mtm").values["train.validate_every"]
        settings = {"train.validate_every": 999, "model.body": "transformer"}  # As the plain loop has.
        config, published = (load_space(name, settings).config() for name in ("mtm", "mtm_10m"))
        store = local_store(MtmTask, config, [options.data.absolute()], Path(cache))
        loop, plain = Loop(MtmTask(config, store.sessions), store, device=device), plain_epoch(config, store, device)
        # Turn about, so that all meet the same load on the machine. The first turn is a warm-up.
        turns = [[seconds(work) for work in (loop.advance, loop.validate, plain)] for _ in range(10)]
        ours, validation, theirs = np.median(turns[1:], axis=0)
        windows = sum(int(one.extent("train").training_windows().sum()) for one in store)
        print(f"mtm: {windows / ours:.0f} windows/s against {windows / theirs:.0f}: {theirs / ours:.2f} times")
        with Operations() as operations:
            loop.advance()
        print(f"  operations a step: {operations.count / loop.steps_per_epoch:.0f}")
        pieces = list(
            itertools.chain(*Planner([one.extent("train") for one in store], config.train.batch_size).epoch(0))
        )
        data = seconds(lambda: [len(Batch.gather(store[p.session], "train", p, device, torch.float32)) for p in pieces])
        print(f"  data: {data / ours:.1%} of the training time")
        print(
            f"  validation: {validation / ours:.1%} of an epoch, or {validation / ours / interval:.1%} every {interval}"
        )
        print(f"  share of the matrix-multiply rate: {share_of_matmul_rate(loop, 100):.0%}")
        print("mtm_10m:", flush=True)
        large = Loop(MtmTask(published, store.sessions), store, device=device)
        print(f"  share of the matrix-multiply rate: {share_of_matmul_rate(large, 10):.0%}")


if __name__ == "__main__":
    main()
