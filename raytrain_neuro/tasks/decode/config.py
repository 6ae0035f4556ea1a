"""The decoder's settings. docs/decode.md explains each key."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from raytrain_neuro.data.config import Section
from raytrain_neuro.data.spikes import DEFAULT_BIN_SIZE, Label, SpikeDataConfig
from raytrain_neuro.training.config import TrainConfig
from raytrain_neuro.training.task import SpikeTaskConfig


class DecodeDataConfig(SpikeDataConfig):
    supervised: ClassVar[bool] = True

    # None keeps the bins of a file of counts, and gives spike times the usual ones.
    bin_size: float | None = Field(default=None, ge=1e-4, le=60)  # type: ignore[assignment]
    # A file's own splits often interleave short stretches, across which behaviour leaks.
    use_file_splits: bool = False
    gap: NonNegativeFloat | None = 2.0

    def for_readers(self, **changes: Any) -> SpikeDataConfig:
        values = self.model_dump() | changes
        if values["bin_size"]:
            return DecodeDataConfig.model_validate(values)
        return _FileBins.model_validate(values | {"bin_size": min(DEFAULT_BIN_SIZE, self.window or 1)})


class _FileBins(DecodeDataConfig):
    use_file_bins: ClassVar[bool] = True


class DecoderConfig(Section):
    """`stride`, `smoothing` and `context` are in seconds."""

    body: Literal["recurrent", "residual", "convolutional", "transformer"] = "recurrent"
    head: Literal["regression", "classification"] = "regression"
    width: PositiveInt = 64
    layers: NonNegativeInt = 1
    heads: PositiveInt = 4
    causal: bool = False
    stride: PositiveFloat = 0.08
    smoothing: NonNegativeFloat = 0.02
    context: PositiveFloat = 4.0
    unit_dropout: float = Field(default=0.3, ge=0, lt=1)
    bin_dropout: float = Field(default=0.0, ge=0, lt=1)
    gain_noise: NonNegativeFloat = 0.0
    offset_noise: NonNegativeFloat = 0.0
    dropout: float = Field(default=0.1, ge=0, lt=1)
    classes: list[list[Label]] = Field(default_factory=list)

    @property
    def has_lstm(self) -> bool:
        return self.body in ("recurrent", "residual")

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.body == "transformer" and self.width % self.heads:
            raise ValueError(f"width {self.width} must be a multiple of heads, {self.heads}")
        return self


class EncoderConfig(Section):
    """`--init-from` an mtm run fills in `model` and `window` (in bins) with that run's."""

    model: dict[str, Any] | None = None
    window: PositiveInt = 1
    tuning: Literal["frozen", "full", "gradual"] = "full"
    lr_scale: PositiveFloat = 0.1


class DecodeTrainConfig(TrainConfig):
    epochs: PositiveInt = 1000
    max_steps: PositiveInt | None = 1000
    base_lr: PositiveFloat = 5e-3
    weight_decay: NonNegativeFloat = 0.1
    clip_norm: PositiveFloat | None = 1.0
    lr_schedule: Literal["constant", "onecycle"] = "onecycle"
    warmup: float = Field(default=0.1, ge=0, lt=1)
    even_batches: bool = True
    reverse_time: bool = False
    input_lr_scale: PositiveFloat = 1.0
    input_l2: NonNegativeFloat = 0.0


class DecodeConfig(SpikeTaskConfig):
    data: DecodeDataConfig = DecodeDataConfig()
    model: DecoderConfig = DecoderConfig()
    encoder: EncoderConfig = EncoderConfig()
    train: DecodeTrainConfig = DecodeTrainConfig()

    @model_validator(mode="after")
    def _can_be_causal(self) -> Self:
        if self.model.causal and self.encoder.model is not None:
            raise ValueError("an mtm encoder looks at later bins, so model.causal needs a decoder without --init-from")
        return self
