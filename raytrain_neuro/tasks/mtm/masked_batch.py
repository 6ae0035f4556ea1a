"""Counts under a mask. This is the one place where hidden counts are removed."""

from functools import cached_property

import torch
import torch.nn.functional as F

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
        self.visible = to_device(~mask.hidden, counts.device).to(counts.dtype)
        self.units, self._within = (
            None if units is None else to_device(units, counts.device) for units in (mask.units, mask.within)
        )
        self._counts, self._roots = counts, roots

    @cached_property
    def counts(self) -> torch.Tensor:
        """(windows, bins, units), zero where hidden."""
        return self._counts * self.visible

    def project(self, weight: torch.Tensor, *, roots: bool = False) -> torch.Tensor:
        """`counts`, or their square roots, through a (channels, units) weight, in as few passes over them as can be."""
        weight, visible = self.narrow(weight), self.narrow(self.visible)
        if roots:
            values = square_roots(self.narrow(self._counts)) if self._roots is None else self.narrow(self._roots)
        else:
            values = self.narrow(self._counts)
        if self.mask.first_bin:
            return F.linear(values, weight) * visible[..., :1]
        if visible.shape[:2] == (1, 1):
            return F.linear(values, weight * visible[0])
        return F.linear(values * visible, weight)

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
