"""The vision task's settings. docs/vision.md explains each, and the defaults here are the published ones."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from raytrain_neuro.data.config import Section
from raytrain_neuro.data.images import ImageDataConfig
from raytrain_neuro.training.config import TaskConfig, TrainConfig


def _odd(size: int) -> int:
    if size % 2 == 0:
        raise ValueError("a kernel needs a centre, so its size must be odd")
    return size


KernelSize = Annotated[PositiveInt, AfterValidator(_odd)]


class ModelConfig(Section):
    gabor_filters: NonNegativeInt = 0
    gabor_grid: int = Field(default=7, ge=2)

    layers: PositiveInt = 4
    width: PositiveInt = 64
    input_kernel: KernelSize = 9
    hidden_kernel: KernelSize = 7
    input_frames: PositiveInt = 11
    hidden_frames: PositiveInt = 5
    pad_input: bool = False
    separable: bool = True
    batch_norm: bool = True
    activation: Literal["elu", "relu"] = "elu"
    dropout: float = Field(default=0.0, ge=0, lt=1)

    readout: Literal["sample", "average"] = "sample"
    readout_spread: PositiveFloat = 0.1
    read_all_layers: bool = False


class LossConfig(Section):
    likelihood: Literal["poisson", "gamma"] = "poisson"
    scaling: Literal["session", "mean"] = "session"
    smoothness: NonNegativeFloat = 6.3831
    smoothness_per_session: bool = False
    readout_l1: NonNegativeFloat = 0.0076


class VisionTrainConfig(TrainConfig):
    base_lr: PositiveFloat = 0.005
    readout_lr_scale: PositiveFloat = 1.0
    shift: float = Field(default=0.0, ge=0, le=0.5)


class VisionConfig(TaskConfig):
    data: ImageDataConfig = ImageDataConfig()
    train: VisionTrainConfig = VisionTrainConfig()
    model: ModelConfig = ModelConfig()
    loss: LossConfig = LossConfig()
