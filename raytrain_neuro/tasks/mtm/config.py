"""MtM's settings. The defaults are the published recipe; docs/mtm.md explains each key."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from raytrain_neuro.data.config import Section
from raytrain_neuro.models.mtm import MtmModelConfig
from raytrain_neuro.training.config import ExamConfig, TrainConfig
from raytrain_neuro.training.plugins import NamedPlugin
from raytrain_neuro.training.task import SpikeTaskConfig


class ModeWeights(Section):
    neuron: NonNegativeFloat = 1.0
    causal: NonNegativeFloat = 1.0
    inter_region: NonNegativeFloat = 1.0
    intra_region: NonNegativeFloat = 1.0


class MaskingConfig(Section):
    ratio: float = Field(default=0.3, gt=0, lt=1)
    causal_ratio: float = Field(default=0.1, gt=0, lt=1)
    weights: ModeWeights = ModeWeights()
    per_window: bool = True
    equal_entries: bool = False
    masker: NamedPlugin | None = None


class MtmExamConfig(ExamConfig):
    ratio: float = Field(default=0.25, gt=0, le=0.5)
    causal_ratio: float = Field(default=0.1, gt=0, lt=1)
    masks_per_mode: PositiveInt | None = 2
    non_target_regions: list[str] = Field(default_factory=lambda: ["root", "void"])


class MtmTrainConfig(TrainConfig):
    epochs: PositiveInt = 200
    base_lr: PositiveFloat = 1e-4
    weight_decay: NonNegativeFloat = 1e-4
    clip_norm: PositiveFloat | None = 1.0
    lr_schedule: Literal["constant", "onecycle"] = "onecycle"
    stitcher_lr_scale: NonNegativeFloat = 1.0
    readout_lr_scale: PositiveFloat = 1.0
    history_lr_scale: PositiveFloat | None = None
    readout_l2: NonNegativeFloat = 0.0


class MtmConfig(SpikeTaskConfig):
    exam: MtmExamConfig = MtmExamConfig()
    masking: MaskingConfig = MaskingConfig()
    model: MtmModelConfig = MtmModelConfig()
    train: MtmTrainConfig = MtmTrainConfig()
