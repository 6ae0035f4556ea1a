"""Measures of predicted responses that are also kept for each unit."""

import torch

from raytrain_neuro.metrics.sums import SumMetric

# A spread this far below the sum of squares is the rounding of a constant.
ROUNDING = 1e-12


class Correlation(SumMetric):
    """Pearson's correlation for each unit, and their mean. A unit scores 0 if either side is constant.

    >>> metric = Correlation(units=2)
    >>> metric.update(torch.tensor([[1.0, 1.0], [2.0, 2.0]]), torch.tensor([[0.0, 5.0], [4.0, 5.0]]))
    >>> metric.per_unit().tolist()
    [1.0, 0.0]
    """

    higher_is_better = True
    entries: torch.Tensor
    sums: torch.Tensor  # of predictions and of responses
    squares: torch.Tensor
    products: torch.Tensor

    def __init__(self, units: int) -> None:
        super().__init__(entries=(units,), sums=(2, units), squares=(2, units), products=(units,))

    def update(self, predictions: torch.Tensor, responses: torch.Tensor) -> None:
        """Add (..., units) predictions and responses. A response of NaN wasn't observed, and is left out."""
        both = torch.stack([predictions.detach().double(), responses.double()]).reshape(2, -1, len(self.entries))
        unobserved = both[1].isnan()
        both = both.masked_fill(unobserved, 0)
        self.entries += (~unobserved).sum(0)
        self.sums += both.sum(1)
        self.squares += both.square().sum(1)
        self.products += both.prod(0).sum(0)

    def per_unit(self) -> torch.Tensor:
        """(units,) correlations, which are NaN only where a prediction wasn't finite."""
        entries = self.entries.clamp_min(1)
        spreads = self.squares - self.sums.square() / entries
        correlations = (self.products - self.sums.prod(0) / entries) / spreads.prod(0).sqrt()
        constant = (spreads <= ROUNDING * self.squares).any(0) & spreads.isfinite().all(0)
        return correlations.clamp(-1, 1).masked_fill(constant, 0)

    def compute(self) -> torch.Tensor:
        return self.per_unit().mean()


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
