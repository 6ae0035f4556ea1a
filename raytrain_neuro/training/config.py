"""The settings that every task shares."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from raytrain_neuro.data.config import DataConfig
from raytrain_neuro.data.plan import Schedule
from raytrain_neuro.section import Section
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
    """All of one trial's settings. A task subclasses this to add sections, or keys to these."""

    data: DataConfig = DataConfig()
    exam: ExamConfig = ExamConfig()
    train: TrainConfig = TrainConfig()
