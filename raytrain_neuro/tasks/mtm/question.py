"""What a spike model is asked. Making it is the one place where hidden counts are removed."""

from dataclasses import dataclass

import torch

from raytrain_neuro.data.batch import to_device
from raytrain_neuro.tasks.mtm.masks import Mask


@dataclass(frozen=True)
class Question:
    """A model answers with log-rates for the entries that `wanted` selects.

    Attributes:
        counts: (windows, bins, units), zero where hidden.
        visible: (windows or 1, bins or 1, units), 1 or 0.
    """

    session: int
    mask: Mask
    counts: torch.Tensor
    visible: torch.Tensor
    units: torch.Tensor | None

    @classmethod
    def ask(cls, session: int, counts: torch.Tensor, mask: Mask) -> "Question":
        visible = to_device(~mask.hidden, counts.device).to(counts.dtype)
        units = None if mask.units is None else to_device(mask.units, counts.device)
        return cls(session, mask, counts * visible, visible, units)

    def wanted(self, values: torch.Tensor) -> torch.Tensor:
        """The part of (windows, bins, units) values that is to be predicted."""
        values = values[:, self.mask.first_bin :]
        return values if self.units is None else values.index_select(2, self.units)
