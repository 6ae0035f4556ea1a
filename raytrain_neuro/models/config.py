"""The settings of MtM's network. The defaults are the published recipe; docs/mtm.md explains each key."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from raytrain_neuro.data.config import Section
from raytrain_neuro.training.plugins import NamedPlugin

MODES = ("neuron", "causal", "inter_region", "intra_region")


class MtmModelConfig(Section):
    body: Literal["transformer", "feedforward"] = "transformer"
    width: PositiveInt = 256
    layers: NonNegativeInt = 12
    heads: PositiveInt = 8
    feedforward: PositiveInt = 4
    dropout: float = Field(default=0.2, ge=0, lt=1)
    dropout_style: Literal["token", "window"] = "token"
    stitcher_width: PositiveInt | None = 668
    final_norm: bool = True
    start: Literal["random", "data"] = "random"
    scale_inputs: bool = False
    smoothing: list[PositiveFloat] = Field(default_factory=list)
    smoothing_scale: PositiveFloat = 1.0
    extend_smoothing: bool = False
    correct_for_mask: bool = False
    session_positions: bool = False
    prefix_tokens: bool = True
    autoregressive: bool = False
    spike_history: list[PositiveFloat] = Field(default_factory=list)
    network: NamedPlugin | None = None

    @property
    def smoothing_widths(self) -> list[float]:
        """In bins."""
        given = self.smoothing
        extended = self.extend_smoothing and given and (self.stitcher_width or self.width) % (len(given) + 2) == 0
        widths = [min(given) / 3, *given, 3 * max(given)] if extended else given
        return [one * self.smoothing_scale for one in widths]

    @property
    def channels(self) -> int:
        """The stitcher's outputs. Each smoothing width makes a copy of them."""
        return (self.stitcher_width or self.width) // (len(self.smoothing_widths) or 1)

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if self.body == "transformer" and self.width % self.heads:
            raise ValueError(f"width {self.width} must be a multiple of heads, {self.heads}")
        if (self.stitcher_width or self.width) % (len(self.smoothing_widths) or 1):
            raise ValueError(
                f"the stitcher's width must be a multiple of the {len(self.smoothing_widths)} smoothing widths"
            )
        return self


MTM = (
    'Zhang Y, et al. (2024). Towards a "universal translator" for neural dynamics at single-cell, single-spike '
    "resolution. NeurIPS 37."
)
