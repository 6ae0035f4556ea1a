"""The settings of the snn task. docs/snn.md explains each."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from raytrain_neuro.data.config import Section
from raytrain_neuro.data.images import LabelledDataConfig
from raytrain_neuro.training.config import ExamConfig, TaskConfig
from raytrain_neuro.training.plugins import NamedPlugin


class StimulusConfig(Section):
    """How an image becomes input: it is shown for `start <= step < end` of `steps`.

    Attributes:
        end: By default, `steps`.
        custom: A lab's own stimulus, which replaces `coding`.
        shift: Each training image is moved by up to this many pixels each way.
    """

    steps: PositiveInt = 20
    start: NonNegativeInt = 0
    end: PositiveInt | None = None
    coding: Literal["constant", "poisson"] = "constant"
    custom: NamedPlugin | None = None
    shift: NonNegativeInt = 0

    @model_validator(mode="after")
    def _image_is_shown(self) -> Self:
        if not self.start < (self.end or self.steps) <= self.steps:
            raise ValueError(f"needs start < end <= steps, but they are {self.start}, {self.end} and {self.steps}")
        return self


class SnnModelConfig(Section):
    """`decay` is the share of a membrane's potential that is left after a step. The threshold is 1."""

    width: PositiveInt = 256
    layers: NonNegativeInt = 1
    decay: float = Field(default=0.9, ge=0, le=1)
    surrogate_slope: PositiveFloat = 2.0
    checkpointing: bool = True
    network: NamedPlugin | None = None


class SnnExamConfig(ExamConfig):
    batch_size: PositiveInt = 256


class SnnConfig(TaskConfig):
    data: LabelledDataConfig = LabelledDataConfig()
    exam: SnnExamConfig = SnnExamConfig()
    stimulus: StimulusConfig = StimulusConfig()
    model: SnnModelConfig = SnnModelConfig()
