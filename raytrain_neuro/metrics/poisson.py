"""Bits per spike and Poisson D2, from per-unit sums."""

import math

import numpy as np
import torch

from raytrain_neuro.metrics.sums import SumMetric


def fast_exp(values: torch.Tensor) -> torch.Tensor:
    """torch's own goes through MKL, which is three to five times slower than this on AMD processors."""
    return values.mul(math.log2(math.e)).exp2_()


def _places(flags: torch.Tensor) -> torch.Tensor:
    """Flat indices of the true entries. On a CPU, numpy finds them several times faster."""
    return torch.from_numpy(np.flatnonzero(flags.numpy())) if flags.is_cpu else flags.reshape(-1).nonzero()[:, 0]


def stirling(counts: torch.Tensor) -> torch.Tensor:
    """The sum of Stirling's approximation to ln y!, over the counts above 1."""
    if counts.is_cpu:  # Few counts are above 1. On a GPU, picking them out would wait for the device.
        values = counts.numpy().reshape(-1)
        counts = torch.from_numpy(values[np.flatnonzero(values > 1)])
    log = counts.clamp_min(1).log_()
    return ((log * (counts + 0.5) - counts + 0.5 * math.log(2 * math.pi)) * log.sign()).sum()


class PoissonMetric(SumMetric):
    """Per-unit sums over scored entries, for log-rates z and counts y, and the scores that follow from them."""

    entries: torch.Tensor
    spikes: torch.Tensor  # sum of y
    rates: torch.Tensor  # sum of exp z
    products: torch.Tensor  # sum of y z
    saturated: torch.Tensor  # sum of y ln y
    stirling: torch.Tensor  # sum of Stirling's term for ln y!

    def __init__(self, units: int) -> None:
        super().__init__(
            **dict.fromkeys(("entries", "spikes", "rates", "products", "saturated"), (units,)), stirling=()
        )

    def update(self, log_rates: torch.Tensor, counts: torch.Tensor, units: torch.Tensor | None = None) -> None:
        """Score (..., units) log-rates against counts of the same shape. `units` indexes the units given."""
        z = log_rates.detach().reshape(-1, log_rates.shape[-1]).double()
        where = slice(None) if units is None else units
        self.entries[where] += len(z)
        self.rates[where] += fast_exp(z).sum(0)
        # Most counts are zero, and add nothing to the other sums.
        places = _places(counts.bool())
        y, columns = counts.detach().take(places).double(), places % z.shape[1]
        owners = columns if units is None else units.take(columns)
        self.spikes.index_add_(0, owners, y)
        self.products.index_add_(0, owners, y * z.take(places))
        self.saturated.index_add_(0, owners, y * y.log())
        self.stirling += stirling(y)

    def bits_per_spike(self) -> torch.Tensor:
        """Against each unit's mean over the scored entries. Units with no spike there are left out."""
        fired = self.spikes > 0
        spikes = self.spikes[fired]
        null = spikes * (1 - (spikes / self.entries[fired]).log())
        return (null - (self.rates - self.products)[fired]).sum() / (math.log(2) * spikes.sum())

    def by_unit(self) -> torch.Tensor:
        """Each unit's own bits per spike, which is NaN where it has no spike."""
        null = self.spikes * (1 - (self.spikes / self.entries).log())
        return (null - (self.rates - self.products)) / (math.log(2) * self.spikes)

    def bits_per_spike_against(self, mean_counts: torch.Tensor) -> torch.Tensor:
        """Over all units, against the given (units,) mean counts a bin, so false spikes for silent units cost."""
        null = self.entries * mean_counts - torch.xlogy(self.spikes, mean_counts)
        return (null - (self.rates - self.products)).sum() / (math.log(2) * self.spikes.sum())

    def d2(self) -> torch.Tensor:
        """The mean over units of the share of deviance explained. Units whose count never varies are left out."""
        model = self.rates - self.products - self.spikes + self.saturated
        return (1 - model / self._null_deviance())[self.varied()].mean()

    def _null_deviance(self) -> torch.Tensor:
        return self.saturated - torch.xlogy(self.spikes, self.spikes / self.entries.clamp_min(1))

    def varied(self) -> torch.Tensor:
        """Which units `d2` covers."""
        return self._null_deviance() > 1e-9

    def loss(self) -> torch.Tensor:
        """The mean negative log-likelihood of an entry, with Stirling's term."""
        return ((self.rates - self.products).sum() + self.stirling) / self.entries.sum()

    def silent(self) -> torch.Tensor:
        """Which scored units `bits_per_spike` leaves out."""
        return (self.entries > 0) & (self.spikes == 0)


class BitsPerSpike(PoissonMetric):
    """Log-likelihood gained over each unit's mean rate, in bits a spike.

    >>> metric = BitsPerSpike(units=1)
    >>> metric.update(torch.tensor([[1e-9], [2.0]]).log(), torch.tensor([[0], [2]]))
    >>> round(float(metric.compute()), 6)
    1.0
    """

    higher_is_better = True

    def compute(self) -> torch.Tensor:
        return self.bits_per_spike()


class PoissonD2(PoissonMetric):
    """The share of Poisson deviance explained, averaged over units."""

    higher_is_better = True

    def compute(self) -> torch.Tensor:
        return self.d2()
