"""The settings that turn spike recordings into rows of counts, and what `data.variables` declares."""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, model_validator

from raytrain_neuro.data.config import DataConfig, Section
from raytrain_neuro.messages import InputError, suggest

Listed = BeforeValidator(lambda value: [value] if isinstance(value, str | int | float) else value)
TimeUnit = Literal["s", "ms", "us", "ns", "min", "h", "samples"]
# How many of each unit make a second.
TICKS: dict[str, float] = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9, "min": 1 / 60, "h": 1 / 3600}
Role = Literal["spikes", "trials", "intervals", "signal", "unused"]
_CLOCK, _EDGES = ("time_unit", "rate", "offset"), ("start", "end", "duration")
KEYS: dict[str, tuple[str, ...]] = {
    "spikes": ("time_unit", "units"),
    "trials": (*_EDGES, *_CLOCK),
    "intervals": (*_EDGES, *_CLOCK),
    "signal": ("times", *_CLOCK, "columns", "by", "missing", "min_likelihood", "period", "max_gap"),
}


class Variable(Section):
    """None leaves a key to the file and the evidence.

    Attributes:
        units: The variable with each spike's unit.
        start, end, duration: A table's columns.
        times: The variable or column with a signal's times.
        rate: Hz, where the times, or else the rows, count samples or frames.
        offset: Seconds that are added to its times, to put them on the spikes' clock.
        columns: A signal's, by name or by number from 0, in the order wanted.
        by: The columns that tell apart the things whose rows are mixed, such as animals.
        missing: The values that stand for no measurement, as the file stores them.
        period: Of an angle, or 0 for anything else.
        max_gap: The most seconds between two samples that are interpolated across.
    """

    role: Role | None = None
    units: str | None = None
    start: str | None = None
    end: str | None = None
    duration: str | None = None
    times: str | None = None
    time_unit: TimeUnit | None = None
    rate: PositiveFloat | None = None
    offset: float | None = None
    columns: Annotated[list[str], Listed, Field(min_length=1)] | None = None
    by: Annotated[list[str], Listed] | None = None
    missing: Annotated[list[float], Listed] | None = None
    min_likelihood: NonNegativeFloat | None = None
    period: NonNegativeFloat | None = None
    max_gap: PositiveFloat | None = None

    @property
    def given(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)

    def over(self, other: "Variable") -> "Variable":
        return other.model_copy(update=self.given)

    def check_fits(self, name: str, role: str) -> None:
        if self.role not in (None, role):
            raise InputError(f"data.variables gives {name} the role {self.role}, but it can only be {role} or unused.")
        if idle := sorted(self.given.keys() - {"role", *KEYS[role]}):
            raise InputError(f"data.variables gives {name} a {idle[0]}, which the role {role} doesn't have. Remove it.")


class Declaration(dict[str, Variable]):
    """One session's variables, by name. They outrank whatever its files state.

    A key such as `day*:position` is for some sessions, and outranks a plain one.
    """

    def __init__(self, variables: Mapping[str, Variable] | None = None, session: str = "") -> None:
        super().__init__({key: one for key, one in (variables or {}).items() if not name_in(key, session)})
        for key, variable in (variables or {}).items():
            if name := name_in(key, session):
                self[name] = variable.over(self[name])

    def __missing__(self, name: str) -> Variable:
        return Variable()

    @property
    def spikes(self) -> tuple[str | None, Variable]:
        """The name of the variable that has them, if one is declared. The key `spikes` fits any format's."""
        return next(((name, one) for name, one in self.items() if one.role == "spikes"), (None, self["spikes"]))


def fits_any(session: str, patterns: Iterable[str]) -> bool:
    return any(session == pattern or fnmatchcase(session, pattern) for pattern in patterns)


def name_in(key: str, session: str) -> str | None:
    """The variable that a key with a colon names in this session."""
    pattern, colon, name = key.partition(":")
    if key.startswith(f"{session}:"):
        return key.removeprefix(f"{session}:")
    return name if colon and fnmatchcase(session, pattern) else None


class DoubtError(InputError):
    """A variable that can be read in several ways, or in none that fits. Any of `keys` may settle it."""

    keys: Collection[str] = ()


def asking(name: str, problem: str, *settings: str) -> DoubtError:
    """With a setting for each reading that it could have, such as "time_unit: s, offset: SECONDS"."""
    key = name if re.fullmatch(r"[\w/.-]+", name) else json.dumps(name)
    each = " or ".join(f"{{{key}: {{{setting}}}}}" for setting in settings)
    doubt = DoubtError(f"{name}: {problem}. Settle it in data.variables, as with {each}.")
    doubt.keys = {pair.partition(":")[0] for setting in settings for pair in setting.split(", ")}
    return doubt


def check_declared_columns(name: str, declared: Iterable[str | None], columns: Collection[str]) -> None:
    if absent := [column for column in declared if column and column not in columns]:
        raise InputError(f"{name} has no column {absent[0]!r} for data.variables. {suggest(absent[0], columns)}")


DEFAULT_BIN_SIZE, DEFAULT_WINDOW = 0.02, 1.0
Names = Annotated[list[str], Listed, Field(min_length=1)]
TargetKind = Literal["auto", "continuous", "angle", "class"]
Span = Annotated[list[float], Field(min_length=2, max_length=2)]


class SpikeDataConfig(DataConfig):
    """Times are in seconds and rates in Hz. docs/data.md explains each key."""

    fixed_by_training: ClassVar[tuple[str, ...]] = (
        *DataConfig.fixed_by_training,
        *("min_rate", "targets", "target_kinds", "gap", "train_fraction", "folds", "fold"),
        *("quality", "unit_filter", "use_file_splits", "subjects"),
    )
    # True where rows are for decoding: only labelled data is kept, and short rows are padded to a window.
    supervised: ClassVar[bool] = False
    # True where a file of counts keeps its own bins, whatever `bin_size` is.
    use_file_bins: ClassVar[bool] = False

    bin_size: float = Field(default=DEFAULT_BIN_SIZE, ge=1e-4, le=60)
    keep_wider_bins: bool = False
    window: float | None = Field(default=None, gt=0, le=3600)

    sessions: Names | None = None
    subjects: str | Annotated[dict[str, Names], Field(min_length=1)] | None = None
    intervals: str | None = None
    region_column: str | None = None
    quality: Names | None = None
    unit_filter: Names | None = None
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

    def ticks_a_second(self, unit: TimeUnit | None) -> float:
        if unit != "samples":
            return TICKS[unit or "s"]
        if self.sample_rate is None:
            raise InputError("its times are in samples, but the sample rate is unknown. Set data.sample_rate, in Hz.")
        return self.sample_rate

    def subjects_of(self, session: str) -> list[str]:
        if isinstance(self.subjects, dict):
            return [name for name, ids in self.subjects.items() if fits_any(session, ids)]
        found = re.search(self.subjects or "", session)
        return [name] if found and (name := found[min(1, len(found.groups()))]) else []

    @property
    def named_signals(self) -> list[str]:
        """Some of the targets may be trial columns instead."""
        return [*(self.signals or ()), *(name.removeprefix("signals/") for name in self.targets or ())]

    @property
    def spikes_name(self) -> str | None:
        """The part of a file that is to be read as the spikes."""
        declared = Declaration(self.variables).spikes[0]
        return self.spikes or (declared if declared != "spikes" and ":" not in (declared or "") else None)

    @property
    def needs_trials(self) -> bool:
        return bool(self.intervals or self.trial_filter or self.align_to or self.trial_columns)
