"""What a user says of a session's variables, in `data.variables`. It outranks whatever a file states."""

import json
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat

from raytrain_neuro.data.config import Section
from raytrain_neuro.messages import InputError

Listed = BeforeValidator(lambda value: [value] if isinstance(value, str | int | float) else value)
TimeUnit = Literal["s", "ms", "us", "ns", "min", "h", "samples"]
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

    def over(self, other: "Variable") -> "Variable":
        return other.model_copy(update=self.model_dump(exclude_none=True))

    def check_fits(self, name: str, role: str) -> None:
        if self.role not in (None, role):
            raise InputError(f"data.variables gives {name} the role {self.role}, but it can only be {role} or unused.")
        if idle := sorted(self.model_dump(exclude_none=True).keys() - {"role", *KEYS[role]}):
            raise InputError(f"data.variables gives {name} a {idle[0]}, which the role {role} doesn't have. Remove it.")


class Declaration(dict[str, Variable]):
    """One session's, by name. A key such as `day*:position` is for some sessions, and outranks a plain one."""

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


def name_in(key: str, session: str) -> str | None:
    """The variable that a key with a colon names in this session."""
    pattern, colon, name = key.partition(":")
    if key.startswith(f"{session}:"):
        return key.removeprefix(f"{session}:")
    return name if colon and fnmatchcase(session, pattern) else None


class DoubtError(InputError):
    """A variable that can be read in several ways, or in none that fits."""


def asking(name: str, problem: str, *settings: str) -> DoubtError:
    """With a setting for each reading that it could have."""
    key = name if re.fullmatch(r"[\w/.-]+", name) else json.dumps(name)
    each = " or ".join(f"{{{key}: {{{setting}}}}}" for setting in settings)
    return DoubtError(f"{name}: {problem}. Settle it in data.variables, as with {each}.")
