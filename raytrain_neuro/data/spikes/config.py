"""The settings that turn spike recordings into rows of counts."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, model_validator

from raytrain_neuro.data.config import DataConfig

Names = Annotated[
    list[str], BeforeValidator(lambda value: [value] if isinstance(value, str | int) else value), Field(min_length=1)
]
TimeUnit = Literal["s", "ms", "us", "samples"]


class SpikeDataConfig(DataConfig):
    """Times are in seconds and rates in Hz. docs/data.md explains each key."""

    bin_size: float = Field(default=0.02, ge=1e-4, le=60)
    window: float | None = Field(default=None, gt=0, le=3600)

    sessions: Names | None = None
    intervals: str | None = None
    region_column: str | None = None
    quality: Names | None = None
    min_rate: NonNegativeFloat = 0.0

    sample_rate: PositiveFloat | None = None
    time_unit: TimeUnit | None = None
    file_bin_size: PositiveFloat | None = None
    drop_invalid_times: bool = False

    @model_validator(mode="after")
    def _hold_a_bin(self) -> Self:
        if self.window is not None and self.window < self.bin_size:
            raise ValueError(f"a window of {self.window:g} s is shorter than one bin of {self.bin_size:g} s")
        return self
