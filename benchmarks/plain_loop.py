"""MtM's training loop as one would first write it in PyTorch. The benchmarks' baselines use it."""

from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from raytrain_neuro.data.store import Store
from raytrain_neuro.models.mtm import MODES
from raytrain_neuro.tasks.mtm.config import MtmConfig
from raytrain_neuro.tasks.mtm.likelihood import TYPICAL_SHARE

# (counts, hidden, session, mode) -> log-rates for every bin and unit
Forward = Callable[[torch.Tensor, torch.Tensor, int, str], torch.Tensor]


class PlainLoop:
    """All data is in memory as floats. Every output is computed, and the loss is torch's own."""

    def __init__(
        self,
        config: MtmConfig,
        store: Store,
        forward: Forward,
        optimiser: torch.optim.Optimizer,
        penalty: Callable[[int], torch.Tensor | float] = lambda session: 0.0,
        device: torch.device | str = "cpu",
    ) -> None:
        self._config, self._forward, self._optimiser, self._penalty = config, forward, optimiser, penalty
        self._data = [torch.from_numpy(one.read("train")["counts"].astype(np.float32)).to(device) for one in store]
        self._regions = [
            torch.from_numpy(np.unique(session.info["regions"], return_inverse=True)[1]).to(device)
            for session in store.sessions
        ]
        self._parameters = [parameter for group in optimiser.param_groups for parameter in group["params"]]
        self._weights = torch.tensor([getattr(config.masking.weights, mode) for mode in MODES])
        self._schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimiser,
            [group["lr"] for group in optimiser.param_groups],
            total_steps=config.train.epochs * len(self._batches()),
            pct_start=config.train.warmup,
            div_factor=config.train.div_factor,
        )

    def _batches(self) -> list[tuple[int, torch.Tensor]]:
        train, batches = self._config.train, []
        for session, data in enumerate(self._data):
            order = torch.randperm(len(data))
            split = order.split(train.batch_size)
            batches += [(session, rows) for rows in (order.tensor_split(len(split)) if train.even_batches else split)]
        return [batches[place] for place in torch.randperm(len(batches)).tolist()]

    def _mask(self, counts: torch.Tensor, session: int, mode: str) -> tuple[torch.Tensor, torch.Tensor]:
        """(hidden, scored), each with three axes."""
        (windows, bins, units), masking, regions = counts.shape, self._config.masking, self._regions[session]
        if mode == "causal":
            late = torch.arange(bins, device=counts.device) >= bins - max(1, int(masking.causal_ratio * bins))
            return (late[None, :, None].expand(1, bins, units),) * 2
        inside = regions[None, None] == torch.randint(int(regions.max()) + 1, ())
        if mode == "inter_region":
            return inside, inside
        drawn = torch.rand(windows if masking.per_window else 1, 1, units, device=counts.device) < masking.ratio
        return (drawn, drawn) if mode == "neuron" else (drawn | ~inside, drawn & inside)

    def epoch(self) -> None:
        for session, rows in self._batches():
            counts, mode = self._data[session][rows], MODES[int(torch.multinomial(self._weights, 1))]
            hidden, scored = self._mask(counts, session, mode)
            if scored.any():
                log_rates = self._forward(counts, hidden, session, mode)
                losses = nn.functional.poisson_nll_loss(log_rates, counts, full=True, reduction="none")
                equal = self._config.masking.equal_entries
                divisor = TYPICAL_SHARE * counts.numel() if equal else scored.expand_as(counts).sum()
                self._optimiser.zero_grad()
                ((losses * scored).sum() / divisor + self._penalty(session)).backward()
                nn.utils.clip_grad_norm_(self._parameters, 1.0)
                self._optimiser.step()
            self._schedule.step()
