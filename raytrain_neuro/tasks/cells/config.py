"""The settings of the cells task."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from raytrain_neuro.data.cells import CellDataConfig
from raytrain_neuro.data.config import Section
from raytrain_neuro.training.config import ExamConfig, TaskConfig

Likelihood = Literal["nb", "zinb", "zin", "ziln", "mse", "rmse"]
COUNT_LIKELIHOODS = ("nb", "zinb")
DENSITIES = ("zin", "ziln")
ERRORS = ("mse", "rmse")


class CellsModelConfig(Section):
    """The autoencoder and its losses. docs/cells.md explains each key."""

    likelihood: Likelihood = "nb"
    latent: PositiveInt = 50
    width: PositiveInt = 256
    layers: NonNegativeInt = 2
    dropout: float = Field(default=0.2, ge=0, lt=1)
    batch_norm: bool = True
    kl_weight: NonNegativeFloat = 1.0
    discriminator_weight: NonNegativeFloat = 0.05
    discriminator_noise: NonNegativeFloat = 1.5


class CellsMaskingConfig(Section):
    """`ratio` is the share of a training cell's entries that the encoder doesn't see."""

    ratio: float = Field(default=0.2, ge=0, lt=1)


class CellsExamConfig(ExamConfig):
    """`ratio` is the share of a held-out cell's entries that are hidden from the encoder, and scored."""

    batch_size: PositiveInt = 256
    ratio: float = Field(default=0.2, gt=0, lt=1)


class CellsConfig(TaskConfig):
    data: CellDataConfig = CellDataConfig()
    exam: CellsExamConfig = CellsExamConfig()
    masking: CellsMaskingConfig = CellsMaskingConfig()
    model: CellsModelConfig = CellsModelConfig()
