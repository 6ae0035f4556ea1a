"""Which number ranks trials, and which picks a trial's best checkpoint."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from raytrain_neuro.errors import InputError, suggest

if TYPE_CHECKING:
    from raytrain_neuro.training.task import Task

Direction = Literal["max", "min"]


@dataclass(frozen=True)
class Objective:
    """A column of the history and its direction, which always comes from the task."""

    name: str
    direction: Direction

    @classmethod
    def of(cls, task: "type[Task]", name: str | None = None, *, key: str = "search.objective") -> "Objective":
        """The task's objective of that name, with or without `val/`, or its default one."""
        short = (name or next(iter(task.objectives))).removeprefix("val/")
        if short not in task.objectives:
            raise InputError(f"{key}: {task.__name__} has no score {name!r}. {suggest(short, task.objectives)}")
        return cls(f"val/{short}", task.objectives[short])

    @property
    def score_name(self) -> str:
        """The name among a task's scores, which don't say their split."""
        return self.name.partition("/")[2]

    def merit(self, value: float) -> float:
        """The value, signed so that higher is better."""
        return value if self.direction == "max" else -value


# What a training run watches when it has no validation data.
TRAINING_LOSS = Objective("train/loss", "min")
