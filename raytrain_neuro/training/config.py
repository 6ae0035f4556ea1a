"""The settings that every task shares, and the objective that they name."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from raytrain_neuro.data.config import DataConfig, Section
from raytrain_neuro.data.plan import Schedule
from raytrain_neuro.messages import InputError, suggest
from raytrain_neuro.training.plugins import NamedPlugin


class ExamConfig(Section):
    """How a model is scored. Nothing here can be searched."""

    seed: NonNegativeInt = 0
    batch_size: PositiveInt = 64
    transforms: list[NamedPlugin] = Field(default_factory=list)


class TrainConfig(Section):
    """The loop's settings. docs/training.md explains each."""

    seed: NonNegativeInt = 0
    epochs: PositiveInt = 20
    max_steps: PositiveInt | None = None
    batch_size: PositiveInt = 16
    base_lr: PositiveFloat = 1e-3
    weight_decay: NonNegativeFloat = 0.0
    clip_norm: PositiveFloat | None = None
    precision: Literal["auto", "float64", "float32", "bf16", "fp16"] = "auto"
    compile: bool | Literal["inductor", "cudagraphs", "aot_eager"] = False
    freeze_running_statistics: bool = False
    freeze_shared: bool = False

    session_schedule: Schedule = "shuffled"
    batches_per_step: PositiveInt | Literal["round"] = 1
    micro_batch: PositiveInt | None = None
    drop_last: bool = False
    even_batches: bool = False

    lr_schedule: Literal["constant", "onecycle"] = "constant"
    warmup: float = Field(default=0.15, ge=0, lt=1)
    warmup_steps: NonNegativeInt = 0
    weight_average: float | None = Field(default=None, gt=0, le=1)
    div_factor: float = Field(default=10.0, ge=1)
    final_div_factor: float = Field(default=1e4, ge=1)
    cycle_momentum: bool = True
    plateau_patience: PositiveInt | None = None
    lr_decay: float = Field(default=0.3, gt=0, lt=1)
    min_lr: NonNegativeFloat = 0.0

    validate_every: PositiveInt = 1
    validate_every_steps: PositiveInt | None = None
    validate_untrained: bool = False
    monitor: str | None = None
    patience: PositiveInt | None = None
    tolerance: NonNegativeFloat = 0.0
    burn_in: NonNegativeInt = 0
    wait_n_lrs: NonNegativeInt = 0
    lr_decay_steps: PositiveInt = 1
    restore_best: bool = True

    keep_best: PositiveInt = 1
    checkpoint_every_seconds: NonNegativeFloat = 30.0
    checkpoint_every_steps: PositiveInt | None = None
    log_every_steps: PositiveInt | None = None
    tensorboard: bool = True
    callbacks: list[NamedPlugin] = Field(default_factory=list)
    transforms: list[NamedPlugin] = Field(default_factory=list)

    @model_validator(mode="after")
    def _cuts_can_happen(self) -> Self:
        if self.wait_n_lrs and not self.plateau_patience:
            raise ValueError("wait_n_lrs waits for rate cuts, which need plateau_patience")
        return self


class TaskConfig(Section):
    """All of one trial's settings. A task subclasses this to add sections, or keys to these.

    Attributes:
        used, unused: Patterns of the keys that take effect, and of exceptions to those. A space can set no other.
    """

    used: ClassVar[tuple[str, ...]] = ("*",)
    unused: ClassVar[tuple[str, ...]] = ()

    data: DataConfig = DataConfig()
    exam: ExamConfig = ExamConfig()
    train: TrainConfig = TrainConfig()

    @classmethod
    def uses(cls, key: str) -> bool:
        return any(fnmatchcase(key, one) for one in cls.used) and not any(fnmatchcase(key, one) for one in cls.unused)


if TYPE_CHECKING:
    from raytrain_neuro.training.task import Task

Direction = Literal["max", "min"]
# The names in a history's rows, and in Tune's results, that are no scores.
BOOKKEEPING = ("trial", "epoch", "step", "progress", "seconds", "time", "best", "status", "cause", "done")


@dataclass(frozen=True)
class Objective:
    """A column of the history and its direction."""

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
        return "loss" if self == TRAINING_LOSS else self.name.removeprefix("val/")

    def signed(self, value: float) -> float:
        """The value, signed so that higher is better."""
        return value if self.direction == "max" else -value


# What a training run watches when it has no validation data.
TRAINING_LOSS = Objective("train/loss", "min")
