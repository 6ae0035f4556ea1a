"""How images and responses become rows."""

from typing import ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from raytrain_neuro.data.config import DataConfig


class ImageDataConfig(DataConfig):
    """docs/vision.md explains each."""

    has_folds: ClassVar[bool] = False
    fixed_by_training: ClassVar[tuple[str, ...]] = (
        *DataConfig.fixed_by_training,
        *(
            "image_height",
            "behaviour",
            "eye_position",
            "window_frames",
            "skip_frames",
            "response_start",
            "response_end",
        ),
    )

    idle_causes: ClassVar[dict[str, str]] = DataConfig.idle_causes | {
        "behaviour": "no session has behaviour",
        "eye_position": "no session has an array eye_position, or Sensorium's pupil_center",
        "stimuli": "no session is in the experanto format, where there are kinds to choose from",
        **dict.fromkeys(("window_frames", "skip_frames"), "no session is read as video"),
        **dict.fromkeys(("response_start", "response_end"), "no session is read as experanto's still images"),
    }

    image_height: int | None = Field(default=None, ge=4)
    behaviour: bool = True
    eye_position: bool = False
    window_frames: PositiveInt = 60
    skip_frames: NonNegativeInt = 0
    stimuli: Literal["auto", "images", "videos"] = "auto"
    response_start: float = 0.05
    response_end: float = 0.55

    @model_validator(mode="after")
    def _leave_something_to_score(self) -> Self:
        if self.skip_frames >= self.window_frames:
            raise ValueError("skip_frames must be less than window_frames")
        if self.response_start >= self.response_end:
            raise ValueError("response_start must be before response_end")
        return self
