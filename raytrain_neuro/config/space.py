"""A checked search space: a task, its fixed settings and its searched ones."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from raytrain_neuro.adapters.base import OwnLoopConfig
from raytrain_neuro.adapters.lightning import LightningConfig
from raytrain_neuro.config.keys import annotations, validated
from raytrain_neuro.data.config import Section
from raytrain_neuro.messages import InputError
from raytrain_neuro.tasks import task_class
from raytrain_neuro.training.config import Objective, TaskConfig
from raytrain_neuro.training.task import Task, can_ensemble

# Stopping a trial after this share of its steps saves little, and loses its final score.
LAST_RUNG = 0.8
# The share of a range, at each end, in which a winning value is said to be at its edge.
EDGE_MARGIN = 0.05
Kind = Literal["loop", "lightning", "estimator", "network"]
# The settings of the kinds that read their own data and score themselves. Each is its space's `task`.
OWN_LOOPS: dict[str, type[TaskConfig]] = {"loop": OwnLoopConfig, "lightning": LightningConfig}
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

    def edge(self, value: Any) -> str | None:
        """The end, "low" or "high", that a value is at. Zero is no edge, since a range rarely goes lower."""
        ends, step = self.extremes(), self.step or self.integer
        if self.choices is not None:
            if len(ends) < 3 or any(type(one) not in (int, float) for one in ends):  # Of two, either is an end.
                return None
            at_low, at_high = value == min(ends), value == max(ends)
        elif ends[1] - ends[0] < 2 * step:
            return None
        else:
            at_low, at_high = self.share(value) <= EDGE_MARGIN, self.share(value) >= 1 - EDGE_MARGIN
        return "high" if at_high else "low" if at_low and min(ends) != 0 else None

    def suggest(self, trial: Any, key: str) -> Any:
        """Ask an Optuna trial for a value."""
        if self.choices is not None:
            return trial.suggest_categorical(key, self.choices)
        if self.integer:
            return trial.suggest_int(key, *self.extremes(), log=self.log, step=int(self.step or 1))
        return trial.suggest_float(key, *self.extremes(), log=self.log, step=self.step)


class SearchConfig(Section):
    """The search's own settings. docs/spaces.md explains each."""

    objective: str | None = None
    trials: PositiveInt = 20
    time_budget: PositiveFloat | None = None
    random_trials: PositiveInt = 3
    prune: bool = True
    first_rung: float = Field(default=0.1, gt=0, lt=1)
    reduction_factor: float = Field(default=3.0, gt=1)
    baselines: bool = True
    sampler: Literal["tpe", "gp", "random"] = "tpe"
    starts: list[dict[str, Any]] = Field(default_factory=list)
    retrain_share: float = Field(default=0.0, ge=0, lt=1)
    ensemble: bool | Literal["auto"] = False
    ensemble_size: PositiveInt = 12
    family: list[str] = Field(default_factory=list)
    stall_seconds: PositiveFloat | None = None

    @property
    def ensembling(self) -> bool:
        return self.time_budget is not None if self.ensemble == "auto" else self.ensemble


def rewritten(value: Any, change: Callable[[str], str]) -> Any:
    """Apply `change` to the `use` of every plugin in JSON settings."""
    if isinstance(value, Mapping):
        return {k: change(v) if k == "use" and isinstance(v, str) else rewritten(v, change) for k, v in value.items()}
    return [rewritten(item, change) for item in value] if isinstance(value, list) else value


class OwnModel(Section):
    """A lab's own loop or model.

    Attributes:
        use, data, pickle: References to it, to a LightningModule's data, and to the file of objects from Python.
        home: The folder of the file that `use` named, where what lies beside it can be found.
        objective: Of a kind that scores itself.
        arguments: By key, where each of its values goes in the nested dict that it is given.
        objects: What the label of a value stands for: JSON, in which `{use: REFERENCE}` is any other object.
        has_inputs: Its trials need the space's `inputs`.
        code_checksum, data_checksum: Of the functions and arrays that came from Python, for resuming.
    """

    kind: Kind
    name: str
    use: str
    data: str | None = None
    pickle: str | None = None
    home: str | None = None
    objective: Objective | None = None
    arguments: dict[str, list[Any]] = Field(default_factory=dict)
    objects: dict[str, Any] = Field(default_factory=dict)
    has_inputs: bool = False
    code_checksum: int = 0
    data_checksum: int = 0

    def rewritten(self, change: Callable[[str], str]) -> Self:
        named = {name: change(one) for name in ("use", "data", "pickle") if (one := getattr(self, name))}
        return self.model_copy(update=named | {"objects": rewritten(self.objects, change)})

    def stands_for(self, key: str, value: Any) -> Any:
        return self.objects.get(value, value) if key in self.arguments and isinstance(value, str) else value

    def nested(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Of values by key."""
        found: dict[str, Any] = {}
        for key, (*sections, name) in self.arguments.items():
            target = found
            for section in sections:
                target = target.setdefault(section, {})
            target[name] = values[key]
        return found


def config_class(task: str, own: OwnModel | None) -> type[TaskConfig]:
    return OWN_LOOPS[task] if own and task in OWN_LOOPS else task_class(task, own.kind if own else None).Config


@dataclass(frozen=True)
class Space:
    """`values` has every setting by dotted key, the searched ones at their defaults. A lab's arguments are among them.

    Attributes:
        inputs: The pickle of a lab's function and data. It may be large, and is no part of `to_json`.
    """

    name: str
    task: str
    values: dict[str, Any]
    searched: Mapping[str, Dimension]
    search: SearchConfig
    own: OwnModel | None = None
    inputs: bytes = field(default=b"", repr=False, compare=False)

    @property
    def has_task(self) -> bool:
        """False for a lab's own loop or LightningModule, which our readers and exam have no part in."""
        return self.task not in OWN_LOOPS

    @property
    def task_class(self) -> type[Task]:
        if self.own and not self.has_task:
            raise InputError(
                f"{self.own.name} reads its own data and scores itself, so this isn't for it. Its run has "
                "`best_model()`, and `score` scores that model's predictions on the test split."
            )
        return task_class(self.task, self.own.kind if self.own else None)

    @property
    def can_ensemble(self) -> bool:
        return self.has_task and can_ensemble(self.task_class)

    @property
    def objective(self) -> Objective:
        return (self.own and self.own.objective) or Objective.of(self.task_class, self.search.objective)

    def arguments(self, params: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """By key, the JSON values of the lab's own."""
        values, own = {**self.values, **(params or {})}, self.own
        return {key: own.stands_for(key, values[key]) for key in own.arguments} if own else {}

    def defaults(self) -> dict[str, Any]:
        """The first trial's values for the searched keys."""
        return {key: self.values[key] for key in self.searched}

    def completed(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """A value for every searched key: its default where `params` has none that fits, or the key doesn't apply."""
        found = self.defaults()
        for key, dimension in self.searched.items():
            if key in params and dimension.holds(params[key]):
                found[key] = params[key]
            elif dimension.choices is None and isinstance(params.get(key), int | float):
                found[key] = dimension.nearest(params[key])
        values = self.values | found
        return {key: found[key] if one.applies(values) else self.values[key] for key, one in self.searched.items()}

    def family(self, params: Mapping[str, Any]) -> str:
        """The kind of model that a trial is: its values of the searched keys among `search.family`."""
        return ", ".join(f"{key}={params.get(key)}" for key in self.search.family if key in self.searched)

    def first_trials(self) -> list[dict[str, Any]]:
        """The defaults, and then each of `search.starts` that is something new."""
        every = [self.completed(start) for start in [{}, *self.search.starts]]
        return [params for place, params in enumerate(every) if params not in every[:place]]

    def config(self, params: Mapping[str, Any] | None = None) -> TaskConfig:
        model, values = config_class(self.task, self.own), {**self.values, **(params or {})}
        if own := self.own:
            ours = annotations(model)
            values = {key: one for key, one in values.items() if key in ours and model.uses(key)}
            if self.has_task:
                values["own"] = {"use": own.use, "options": own.nested(self.arguments(params))}
        return validated(model, values)

    def pinned(self, params: Mapping[str, Any] | None = None) -> "Space":
        """One configuration, with nothing left to search."""
        return replace(self, values={**self.values, **(params or {})}, searched={})

    def reach(self, key: str) -> list[Any]:
        """A key's choices, two ends or one value. A space that lacks the key has 0."""
        return self.searched[key].extremes() if key in self.searched else [self.values.get(key, 0)]

    def first_rung(self) -> float:
        """The share of its planned steps before which no trial is pruned: past any trial's warm-up and burn-in."""
        if not self.has_task or "train.warmup" not in self.values:
            return self.search.first_rung
        warmup = max(self.reach("train.warmup")) if "onecycle" in self.reach("train.lr_schedule") else 0.0
        burn_in = max(self.reach("train.burn_in")) / min(self.reach("train.epochs"))
        return max(self.search.first_rung, warmup + 1e-9, burn_in + 1e-9)

    def rungs(self) -> list[float]:
        """The shares of its planned steps at which a trial may be pruned."""
        rung = self.first_rung()
        if not self.search.prune or rung >= 1:
            return []
        rungs = [rung * (1 - 1e-12)]  # Or 0.1 x 3 would lie just past a progress of 0.3.
        while (rung := rungs[-1] * self.search.reduction_factor) <= LAST_RUNG:
            rungs.append(rung)
        return rungs

    def to_json(self) -> dict[str, Any]:
        searched = {key: dimension.model_dump(exclude_defaults=True) for key, dimension in self.searched.items()}
        return {
            "name": self.name,
            "task": self.task,
            "values": dict(self.values),
            "searched": searched,
            "search": self.search.model_dump(),
        } | ({"own": self.own.model_dump(mode="json")} if self.own else {})

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Space":
        """This imports no task, so it is safe on a run folder from anywhere."""
        searched = {key: Dimension(**dimension) for key, dimension in stored["searched"].items()}
        own = OwnModel(**stored["own"]) if "own" in stored else None
        return cls(stored["name"], stored["task"], stored["values"], searched, SearchConfig(**stored["search"]), own)
