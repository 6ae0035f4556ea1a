"""The base of every block of settings, and the data settings that every task shares."""

from typing import ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, model_validator


class Section(BaseModel):
    """A typed, immutable block of a space file that refuses unknown keys and non-finite numbers."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


SKIP_KEY = "data.skip_bad_files"
SKIP_HINT = f" To go on without it, add --set {SKIP_KEY}=true."


class DataConfig(Section):
    """How files become rows. Nothing here can be searched, because it decides the exam."""

    # The keys that decide what a model sees, or the splits, and not how a file is read.
    fixed_by_training: ClassVar[tuple[str, ...]] = ("bin_size", "window", "val_fraction", "test_fraction", "split_seed")
    # Why a key is refused where it is idle in every session. Spike recordings have rules of their own.
    idle_causes: ClassVar[dict[str, str]] = {
        "val_fraction": "every session has its own validation split, which is kept",
        "test_fraction": "every session has its own test split, which is kept",
        "split_seed": "no split is drawn, since each is the files' own or has a fraction of 0",
        "keep_duplicates": "sessions of this kind aren't compared, so each one is read",
    }

    # False where rows belong together, as the repeats of an image do, so that folds of rows would leak.
    has_folds: ClassVar[bool] = True

    val_fraction: float = Field(default=0.15, ge=0, lt=1)
    test_fraction: float = Field(default=0.15, ge=0, lt=1)
    split_seed: NonNegativeInt = 0
    skip_bad_files: bool = False
    keep_duplicates: bool = False
    # `evaluate --folds` sets these.
    folds: int | None = Field(default=None, ge=2)
    fold: NonNegativeInt = 0

    @model_validator(mode="after")
    def _leave_training_data(self) -> Self:
        if self.val_fraction + self.test_fraction >= 1:
            raise ValueError("val_fraction and test_fraction leave nothing to train on")
        if self.fold >= (self.folds or 1):
            raise ValueError("fold counts from 0, and must be less than folds")
        if self.folds and not self.has_folds:
            raise ValueError("this kind of data can't be split into folds")
        return self
