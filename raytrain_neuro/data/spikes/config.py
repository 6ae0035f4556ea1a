"""The settings that turn spike recordings into rows of counts."""

import re
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from raytrain_neuro.data.config import DataConfig
from raytrain_neuro.data.spikes.declaration import Declaration, Listed, TimeUnit, Variable

DEFAULT_BIN_SIZE, DEFAULT_WINDOW = 0.02, 1.0
Names = Annotated[list[str], Listed, Field(min_length=1)]
Subjects = str | Annotated[dict[str, Names], Field(min_length=1)]
TargetKind = Literal["auto", "continuous", "angle", "class"]
Span = Annotated[list[float], Field(min_length=2, max_length=2)]


class SpikeDataConfig(DataConfig):
    """Times are in seconds and rates in Hz. docs/data.md explains each key."""

    fixed_by_training: ClassVar[tuple[str, ...]] = (
        *DataConfig.fixed_by_training,
        *("min_rate", "targets", "target_kinds", "gap", "train_fraction", "folds", "fold"),
        *("quality", "use_file_splits", "subjects"),
    )
    # True where rows are for decoding: only labelled data is kept, and short rows are padded to a window.
    supervised: ClassVar[bool] = False
    # True where a file of counts keeps its own bins, whatever `bin_size` is.
    use_file_bins: ClassVar[bool] = False

    bin_size: float = Field(default=DEFAULT_BIN_SIZE, ge=1e-4, le=60)
    keep_wider_bins: bool = False
    window: float | None = Field(default=None, gt=0, le=3600)

    sessions: Names | None = None
    subjects: Subjects | None = None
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
    gap: NonNegativeFloat | None = None
    train_fraction: float = Field(default=1.0, gt=0, le=1)

    signals: Names | None = None
    trial_columns: Names | None = None
    targets: Names | None = None
    target_kinds: Annotated[list[TargetKind], Listed, Field(min_length=1)] | None = None

    variables: dict[str, Variable] | None = None
    spikes: str | None = None
    axes: Names | None = None
    tables: Names | None = None
    trial_id: Names | None = None
    one_clock: bool = False
    sample_rate: PositiveFloat | None = None
    time_unit: TimeUnit | None = None
    file_bin_size: PositiveFloat | None = None
    drop_invalid_times: bool = False
    same_units: bool = False

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.window is not None and self.window < (self.bin_size or 0):
            raise ValueError(f"a window of {self.window:g} s is shorter than one bin of {self.bin_size:g} s")
        for name, span in (("time_range", self.time_range), ("align_window", self.align_window)):
            if span and span[1] - span[0] < (self.window or self.bin_size or 0) - 1e-9:
                raise ValueError(f"{name} is [start, end] in seconds, and must hold a window")
        if self.align_window and not self.align_to:
            raise ValueError("align_window needs align_to, the trial column with the event's times")
        if self.target_kinds and len(self.target_kinds) not in (1, len(self.targets or ())):
            raise ValueError("target_kinds needs one kind for all the targets, or one for each")
        try:
            re.compile(self.subjects if isinstance(self.subjects, str) else "")
        except re.error as error:
            raise ValueError(f"subjects must be a mapping or a regular expression, such as ^[a-z]+: {error}") from None
        return self

    def keeps_bins(self, file_bin_size: float) -> bool:
        """Whether a file of counts keeps its bins. One of a second or more has probably stated milliseconds."""
        return self.use_file_bins or (self.keep_wider_bins and 1.001 * self.bin_size < file_bin_size < 1)

    @property
    def spikes_name(self) -> str | None:
        """The part of a file that is to be read as the spikes."""
        declared = Declaration(self.variables).spikes[0]
        return self.spikes or (declared if declared != "spikes" and ":" not in (declared or "") else None)

    @property
    def aligned_span(self) -> list[float]:
        """Seconds from the event."""
        return self.align_window or [0.0, self.window or DEFAULT_WINDOW]

    @property
    def needs_trials(self) -> bool:
        return bool(self.intervals or self.trial_filter or self.align_to or self.trial_columns)
