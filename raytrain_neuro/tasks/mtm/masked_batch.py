"""Counts under a mask. This is the one place where hidden counts are removed."""

from functools import cached_property

import numpy as np
import torch

from raytrain_neuro.data.batch import to_device
from raytrain_neuro.tasks.mtm.masks import Mask


def square_roots(counts: torch.Tensor) -> torch.Tensor:
    return counts.rsqrt().reciprocal_()  # On a CPU, sqrt is several times slower on zeros.


class MaskedBatch:
    """A model answers with log-rates for the entries that `wanted` selects.

    Attributes:
        visible: (windows or 1, bins or 1, units), 1 or 0.
        units: Indices of the units to predict, or None for all.
    """

    def __init__(self, session: int, counts: torch.Tensor, mask: Mask, roots: torch.Tensor | None = None) -> None:
        """Masks of the same counts can share their `square_roots`."""
        self.session, self.mask = session, mask
        self.visible = to_device((~mask.hidden).astype(np.float32), counts.device).to(counts.dtype)
        self.units, self._within = (
            None if units is None else to_device(units, counts.device) for units in (mask.units, mask.within)
        )
        self._counts, self._roots = counts, roots

    @cached_property
    def counts(self) -> torch.Tensor:
        """(windows, bins, units), zero where hidden."""
        return self._counts * self.visible if self.mask.hidden.any() else self._counts

    def raw(self) -> torch.Tensor:
        """`narrow` of `counts`."""
        return self.narrow(self._counts) * self.narrow(self.visible)

    def standardised(self, centre: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        """As `raw`, for the counts' centred and scaled square roots."""
        centre, factor = self.narrow(centre), self.narrow(self.visible * scale)
        if self._roots is None:
            return square_roots(self.narrow(self._counts)).sub_(centre).mul_(factor)
        return (self.narrow(self._roots) - centre).mul_(factor)

    @cached_property
    def horizons(self) -> np.ndarray:
        """For each bin of a forecast, how many bins it lies after the last one that it may see."""
        given = self.mask.horizons
        return np.arange(1, self._counts.shape[1] - self.mask.first_bin + 1) if given is None else given

    @cached_property
    def origins(self) -> np.ndarray:
        """For each bin of a forecast, the last one that it may see."""
        return np.arange(self.mask.first_bin, self._counts.shape[1]) - self.horizons

    def narrow(self, values: torch.Tensor) -> torch.Tensor:
        """(..., units) values without the regions that the mask hides from every window."""
        return values if self._within is None else _take(values, self._within)

    def wanted(self, values: torch.Tensor) -> torch.Tensor:
        """The part of (windows, bins, units) values that is to be predicted."""
        values = values[:, self.mask.first_bin :]
        return values if self.units is None else _take(values, self.units)


def _take(values: torch.Tensor, units: torch.Tensor) -> torch.Tensor:
    # Picking from the last of two axes is three times as fast as from the last of three.
    return values.reshape(-1, values.shape[-1]).index_select(1, units).view(*values.shape[:-1], len(units))
