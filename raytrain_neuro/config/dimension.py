"""One searched key: a range or a list of choices."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PositiveFloat, model_validator

from raytrain_neuro.data.config import Section

_Values = Annotated[list[Any], BeforeValidator(lambda one: one if isinstance(one, list) else [one])]


class Dimension(Section):
    """`default` is the first trial's value, and the one that `train` uses.

    Attributes:
        limits: How far the range may be widened.
        when: The key is searched only where each of these other keys has one of its values.
    """

    default: Any = None
    low: float | None = None
    high: float | None = None
    log: bool = False
    integer: bool = False
    step: PositiveFloat | None = None
    choices: list[Any] | None = None
    limits: tuple[float, float] | None = None
    when: dict[str, _Values] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _is_a_range_or_choices(self) -> Self:
        if self.choices is not None:
            if self.low is not None or self.high is not None or self.log or self.step or self.limits:
                raise ValueError("give either choices or a range, not both")
            if not self.choices or any(isinstance(choice, list | dict) for choice in self.choices):
                raise ValueError("choices must list at least one number, word, true, false or null")
        elif self.low is None or self.high is None:
            raise ValueError("a range needs both low and high")
        elif self.low >= self.high:
            raise ValueError(f"low ({self.low:g}) must be below high ({self.high:g})")
        elif self.log and (self.low <= 0 or self.step):
            raise ValueError("a log range needs low above 0, and no step")
        elif self.integer and any(value != int(value) for value in (self.low, self.high, self.step or 1)):
            raise ValueError("this key takes whole numbers, so low, high and step must be whole")
        elif self.limits and not (self.limits[0] <= self.low and self.high <= self.limits[1]):
            raise ValueError("limits must hold the range")
        elif self.limits and (self.step or (self.log and self.limits[0] <= 0)):
            raise ValueError("limits need a range with no step, and above 0 for a log range")
        return self

    def extremes(self) -> list[Any]:
        """The choices, or the range's two ends."""
        if self.low is None or self.high is None:
            return list(self.choices or [])
        return [int(self.low), int(self.high)] if self.integer else [self.low, self.high]

    def holds(self, value: Any) -> bool:
        if self.low is None or self.high is None:
            return value in self.extremes()
        if not isinstance(value, int | float) or not self.low <= value <= self.high:
            return False
        steps = (value - self.low) / self.step if self.step else 0
        return abs(steps - round(steps)) < 1e-8

    def applies(self, values: Mapping[str, Any]) -> bool:
        return all(values[key] in allowed for key, allowed in self.when.items())

    def share(self, value: float) -> float:
        """How far through the range a value is, on the range's own scale."""
        low, high = self.extremes()
        return math.log(value / low) / math.log(high / low) if self.log else (value - low) / (high - low)

    def at(self, share: float) -> float:
        low, high = self.extremes()
        return low * (high / low) ** share if self.log else low + (high - low) * share

    def nearest(self, value: float) -> Any:
        """The range's closest value, or with a step its closest one below."""
        low, high = self.extremes()
        value = min(max(value, low), high)
        if self.step:
            value = low + math.floor((value - low) / self.step + 1e-9) * self.step
        return round(value) if self.integer else value

    def middle(self) -> Any:
        if self.low is None or self.high is None:
            return self.extremes()[0]
        value = (self.low * self.high) ** 0.5 if self.log else (self.low + self.high) / 2
        if self.step:
            value = self.low + (value - self.low) // self.step * self.step
        return round(value) if self.integer else value

    def suggest(self, trial: Any, key: str) -> Any:
        """Ask an Optuna trial for a value."""
        if self.choices is not None:
            return trial.suggest_categorical(key, self.choices)
        if self.integer:
            return trial.suggest_int(key, *self.extremes(), log=self.log, step=int(self.step or 1))
        return trial.suggest_float(key, *self.extremes(), log=self.log, step=self.step)
