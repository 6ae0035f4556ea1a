"""Bits per spike and Poisson D2, from per-unit sums."""

import math

import numpy as np
import torch

from raytrain_neuro.metrics.sums import SumMetric

_CPU = torch.device("cpu")
_HALF_LOG_TAU = math.log(math.tau) / 2
# What nlb_tools puts in place of a rate of zero.
_NLB_ZERO_RATE = 1e-9


def fast_exp(values: torch.Tensor) -> torch.Tensor:
    """torch's own goes through MKL, which is three to five times slower than this on AMD processors."""
    return values.mul(math.log2(math.e)).exp2_()


def stirling(counts: torch.Tensor) -> torch.Tensor:
    """The sum of Stirling's approximation to ln y!, over the counts above 1."""
    if counts.device == _CPU:  # Few counts are above 1. On a GPU, picking them out would wait for the device.
        values = counts.numpy().reshape(-1)
        values = values[np.flatnonzero(values > 1)]
        return torch.from_numpy(np.asarray((np.log(values) * (values + 0.5) - values + _HALF_LOG_TAU).sum()))
    terms = torch.xlogy(counts + 0.5, counts).sub_(counts).add_(_HALF_LOG_TAU)
    return terms.masked_fill_(counts <= 1, 0).sum()


class PoissonMetric(SumMetric):
    """Per-unit sums over scored entries, for log-rates z and counts y, and the scores that follow from them."""

    entries: torch.Tensor
    spikes: torch.Tensor  # sum of y
    rates: torch.Tensor  # sum of exp z
    products: torch.Tensor  # sum of y z
    saturated: torch.Tensor  # sum of y ln y
    stirling: torch.Tensor  # sum of Stirling's term for ln y!

    def __init__(self, units: int) -> None:
        each = (units,)
        super().__init__(entries=each, spikes=each, rates=each, products=each, saturated=each, stirling=())

    def update(
        self,
        log_rates: torch.Tensor,
        counts: torch.Tensor,
        units: torch.Tensor | None = None,
        observed: torch.Tensor | None = None,
    ) -> None:
        """Score (..., units) log-rates against counts of the same shape, but not where `observed` is 0.

        `units` indexes the units given.
        """
        z = log_rates.detach().reshape(-1, log_rates.shape[-1]).double()
        if observed is None:
            self._add(self.entries, units, z.new_full(z.shape[1:], len(z)))
        else:
            gaps = (observed == 0).reshape(z.shape)
            z, counts = z.masked_fill(gaps, -math.inf), counts.reshape(z.shape).masked_fill(gaps, 0)
            self._add(self.entries, units, (~gaps).sum(0, dtype=z.dtype))
        self._add(self.rates, units, fast_exp(z).sum(0))
        if z.device == _CPU:
            # Most counts are zero, and add nothing to the other sums. On a GPU, finding them would wait for it.
            places = torch.from_numpy(np.flatnonzero(counts.bool().numpy()))
            y, z, columns = counts.detach().take(places).double()[None], z.take(places), places % z.shape[1]
            units = columns if units is None else units.take(columns)
        else:
            y = counts.detach().reshape(z.shape).double()
        self._add(self.spikes, units, y.sum(0))
        # A rate of zero is right where there is no spike.
        self._add(self.products, units, (y * z).masked_fill_(y == 0, 0).sum(0))
        self._add(self.saturated, units, torch.xlogy(y, y).sum(0))
        self.stirling += stirling(y)

    @staticmethod
    def _add(state: torch.Tensor, units: torch.Tensor | None, values: torch.Tensor) -> None:
        if units is None:
            state.add_(values)
        else:
            state.index_add_(0, units, values)

    def bits_per_spike(self) -> torch.Tensor:
        """BrainWideBench's: against each unit's mean over the scored entries, less the units with no spike there."""
        return self._bits_gained(self.spikes / self.entries)[self.spikes > 0].sum() / self.spikes.sum()

    def bits_per_spike_nlb(self) -> torch.Tensor:
        """Neural Latents': against the same means but over all units, so any rate for a silent unit costs."""
        means = self.spikes / self.entries.clamp_min(1)
        return self.bits_per_spike_against(means.masked_fill(means == 0, _NLB_ZERO_RATE))

    def by_unit(self) -> torch.Tensor:
        """Each unit's own bits per spike, which is NaN where it has no spike."""
        return self._bits_gained(self.spikes / self.entries).where(self.spikes > 0, math.nan) / self.spikes

    def bits_per_spike_against(self, mean_counts: torch.Tensor) -> torch.Tensor:
        """Over all units, against the given (units,) mean counts a bin, so false spikes for silent units cost."""
        return self._bits_gained(mean_counts).sum() / self.spikes.sum()

    def _bits_gained(self, mean_counts: torch.Tensor) -> torch.Tensor:
        null = self.entries * mean_counts - torch.xlogy(self.spikes, mean_counts)
        return (null - (self.rates - self.products)) / math.log(2)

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
