"""The settings that turn spike recordings into rows of counts."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, model_validator

from raytrain_neuro.data.config import DataConfig

DEFAULT_WINDOW = 1.0
Names = Annotated[
    list[str], BeforeValidator(lambda value: [value] if isinstance(value, str | int) else value), Field(min_length=1)
]
Span = Annotated[list[float], Field(min_length=2, max_length=2)]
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

    trial_filter: Names | None = None
    epochs: Names | None = None
    time_range: Span | None = None
    align_to: str | None = None
    align_window: Span | None = None
    use_file_splits: bool = True

    signals: Names | None = None
    trial_columns: Names | None = None

    spikes: str | None = None
    axes: Names | None = None
    tables: Names | None = None
    trial_id: Names | None = None
    one_clock: bool = False
    sample_rate: PositiveFloat | None = None
    time_unit: TimeUnit | None = None
    file_bin_size: PositiveFloat | None = None
    drop_invalid_times: bool = False

    @model_validator(mode="after")
    def _hold_a_bin(self) -> Self:
        if self.window is not None and self.window < self.bin_size:
            raise ValueError(f"a window of {self.window:g} s is shorter than one bin of {self.bin_size:g} s")
        for name, span in (("time_range", self.time_range), ("align_window", self.align_window)):
            if span and span[1] - span[0] < (self.window or self.bin_size) - 1e-9:
                raise ValueError(f"{name} is [start, end] in seconds, and must hold a window")
        if self.align_window and not self.align_to:
            raise ValueError("align_window needs align_to, the trial column with the event's times")
        return self

    @property
    def aligned_span(self) -> list[float]:
        """Seconds from the event."""
        return self.align_window or [0.0, self.window or DEFAULT_WINDOW]

    @property
    def needs_trials(self) -> bool:
        return bool(self.intervals or self.trial_filter or self.align_to or self.trial_columns)
