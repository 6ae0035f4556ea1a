"""The data settings that every task shares."""

from typing import ClassVar, Self

from pydantic import Field, NonNegativeInt, model_validator

from raytrain_neuro.section import Section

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

    val_fraction: float = Field(default=0.15, ge=0, lt=1)
    test_fraction: float = Field(default=0.15, ge=0, lt=1)
    split_seed: NonNegativeInt = 0
    skip_bad_files: bool = False
    keep_duplicates: bool = False

    @model_validator(mode="after")
    def _leave_training_data(self) -> Self:
        if self.val_fraction + self.test_fraction >= 1:
            raise ValueError("val_fraction and test_fraction leave nothing to train on")
        return self
