"""Counts under a mask. This is the one place where hidden counts are removed."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from raytrain_neuro.data.batch import to_device


@dataclass(frozen=True, eq=False)
class Mask:
    """The scored entries are the hidden ones among `units`, from `first_bin` on.

    Attributes:
        hidden: (windows or 1, bins or 1, units) bool.
        units: Indices of the units to predict, or None for all.
        first_bin: Above 0, the bins from this one on are forecast. Without `horizons`, they are all hidden.
        within: Indices of some units, if every other is hidden. The model needn't then read the others.
        empty: Nothing is scored in the whole batch, of which this mask may cover a part.
        horizons: For an autoregressive model. Each bin from `first_bin` on is then forecast from so many bins
            before it, and the model itself keeps later bins out.
    """

    mode: str
    hidden: np.ndarray
    units: np.ndarray | None = None
    first_bin: int = 0
    within: np.ndarray | None = None
    empty: bool = False
    horizons: np.ndarray | None = None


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
    def gaps(self) -> torch.Tensor | None:
        """`narrow` of `visible`, or None if nothing in that is hidden."""
        hidden = self.mask.hidden if self.mask.within is None else self.mask.hidden[..., self.mask.within]
        return self.narrow(self.visible) if hidden.any() else None

    @cached_property
    def counts(self) -> torch.Tensor:
        """(windows, bins, units), zero where hidden."""
        return self._counts * self.visible if self.mask.hidden.any() else self._counts

    def raw(self) -> torch.Tensor:
        """`narrow` of `counts`."""
        counts = self.narrow(self._counts)
        return counts if self.gaps is None else counts * self.gaps

    def standardised(self, scale: torch.Tensor, offset: torch.Tensor) -> torch.Tensor:
        """As `raw`, for a linear function of the counts' square roots. `scale` and `offset` are already narrow."""
        if self.gaps is not None:
            scale, offset = scale * self.gaps, offset * self.gaps
        if self._roots is None:
            inverse_roots = self.narrow(self._counts).rsqrt()
            return torch.addcdiv(offset, scale, inverse_roots, out=inverse_roots)
        return torch.addcmul(offset, scale, self.narrow(self._roots))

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
        """(..., units) values of the units that the mask is `within`."""
        return values if self._within is None else _take(values, self._within)

    def wanted(self, values: torch.Tensor) -> torch.Tensor:
        """The part of (windows, bins, units) values that is to be predicted."""
        values = values[:, self.mask.first_bin :]
        return values if self.units is None else _take(values, self.units)


def _take(values: torch.Tensor, units: torch.Tensor) -> torch.Tensor:
    # Picking from the last of two axes is three times as fast as from the last of three.
    return values.flatten(0, -2).index_select(1, units).view(*values.shape[:-1], len(units))
