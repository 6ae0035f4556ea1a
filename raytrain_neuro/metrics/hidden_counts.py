"""Bits per spike where each row has its own scored entries."""

import torch

from raytrain_neuro.metrics.poisson import BitsPerSpike


class HiddenBitsPerSpike(BitsPerSpike):
    """Bits per spike, or per counted molecule, over a mask. It keeps only the sums that `compute` needs."""

    def update(self, log_rates: torch.Tensor, counts: torch.Tensor, hidden: torch.Tensor) -> None:  # type: ignore[override]
        """All are (rows, units). `hidden` is 1 for an entry that is scored, and else 0."""
        hidden, log_rates = hidden.double(), log_rates.detach().double()
        scored = counts * hidden
        self.entries += hidden.sum(0)
        self.spikes += scored.sum(0)
        self.rates += (log_rates.exp() * hidden).sum(0)
        self.products += (scored * log_rates).sum(0)
