"""A mean that is also kept for each unit."""

import torch

from raytrain_neuro.metrics.sums import SumMetric


class UnitMean(SumMetric):
    """The mean of (..., units) values over the observed entries."""

    totals: torch.Tensor
    entries: torch.Tensor

    def __init__(self, units: int) -> None:
        super().__init__(totals=(units,), entries=(units,))

    def update(self, values: torch.Tensor, observed: torch.Tensor) -> None:
        units = len(self.totals)
        self.totals += values.detach().double().where(observed, 0).reshape(-1, units).sum(0)
        self.entries += observed.reshape(-1, units).sum(0)

    def per_unit(self) -> torch.Tensor:
        """(units,) means, with NaN for a unit that was never observed."""
        return self.totals / self.entries

    def compute(self) -> torch.Tensor:
        return self.per_unit()[self.entries > 0].mean()
