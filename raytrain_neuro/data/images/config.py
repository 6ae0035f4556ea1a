"""The settings with which images are read, and what is then known of a session."""

from typing import ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from raytrain_neuro.data.config import DataConfig
from raytrain_neuro.data.session import InfoFields


class ImageDataConfig(DataConfig):
    """For images with responses. docs/vision.md explains each."""

    has_folds: ClassVar[bool] = False
    fixed_by_training: ClassVar[tuple[str, ...]] = (
        *DataConfig.fixed_by_training,
        *("image_height", "behaviour", "eye_position"),
        *("window_frames", "skip_frames", "response_start", "response_end"),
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


class ImageInfo(InfoFields):
    """Of a session of images with responses."""

    unit_ids: list[str]
    video: bool
    image_shape: list[int]  # (channels, height, width)
    behaviour_shape: list[int]  # (values,), a map's (height, width), or () without behaviour.
    counts: bool  # Every response is a whole number.


class LabelledDataConfig(DataConfig):
    """`label_column` is "first", "last" or a name in a CSV file's header. By default it is worked out."""

    has_folds: ClassVar[bool] = False
    idle_causes: ClassVar[dict[str, str]] = DataConfig.idle_causes | {"label_column": "no file is a CSV or TSV table"}

    label_column: str | None = None


class LabelledInfo(InfoFields):
    """Of a session of labelled images."""

    shape: list[int]  # Of one image, with any height and width last.
    classes: list[str]
