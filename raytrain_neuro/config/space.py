"""A checked search space: a task, its fixed settings and its searched ones."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from raytrain_neuro.config.dimension import Dimension
from raytrain_neuro.config.keys import validated
from raytrain_neuro.data.config import Section
from raytrain_neuro.tasks import task_class
from raytrain_neuro.training.config import Objective, TaskConfig
from raytrain_neuro.training.task import Task

# Stopping a trial after this share of its steps saves little, and loses its final score.
LAST_RUNG = 0.8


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

    @property
    def ensembling(self) -> bool:
        return self.time_budget is not None if self.ensemble == "auto" else self.ensemble


@dataclass(frozen=True)
class Space:
    """`values` has every setting of the task by dotted key, the searched ones at their defaults."""

    name: str
    task: str
    values: dict[str, Any]
    searched: Mapping[str, Dimension]
    search: SearchConfig

    @property
    def task_class(self) -> type[Task]:
        return task_class(self.task)

    @property
    def objective(self) -> Objective:
        return Objective.of(self.task_class, self.search.objective)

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

    def first_trials(self) -> list[dict[str, Any]]:
        """The defaults, and then each of `search.starts` that is something new."""
        every = [self.completed(start) for start in [{}, *self.search.starts]]
        return [params for place, params in enumerate(every) if params not in every[:place]]

    def config(self, params: Mapping[str, Any] | None = None) -> TaskConfig:
        return validated(self.task_class.Config, {**self.values, **(params or {})})

    def pinned(self, params: Mapping[str, Any] | None = None) -> "Space":
        """One configuration, with nothing left to search."""
        return replace(self, values={**self.values, **(params or {})}, searched={})

    def first_rung(self) -> float:
        """The share of its planned steps before which no trial is pruned: past any trial's warm-up and burn-in."""

        def reach(key: str) -> list[Any]:
            return self.searched[key].extremes() if key in self.searched else [self.values[key]]

        warmup = max(reach("train.warmup")) if "onecycle" in reach("train.lr_schedule") else 0.0
        burn_in = max(reach("train.burn_in")) / min(reach("train.epochs"))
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
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Space":
        """This imports no task, so it is safe on a run folder from anywhere."""
        searched = {key: Dimension(**dimension) for key, dimension in stored["searched"].items()}
        return cls(stored["name"], stored["task"], stored["values"], searched, SearchConfig(**stored["search"]))
