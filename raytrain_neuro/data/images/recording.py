"""What every image format's reader gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from raytrain_neuro.messages import InputError


@dataclass
class Recording:
    """One session's trials, each loaded when it is asked for by number.

    Attributes:
        images: (channels, height, width) pixels. For video, this and the next two have a first axis of frames.
        responses: (units,), with NaN where unobserved.
        behaviour: (values,) or (height, width), with NaN where missing.
        behaviour_map: (height, width), for a session whose `behaviour` is values.
        eye_position: (2,).
        tiers: Each trial's split as the files name it, if they do.
    """

    trials: int
    video: bool
    images: Callable[[int], np.ndarray]
    responses: Callable[[int], np.ndarray]
    behaviour: Callable[[int], np.ndarray] | None = None
    tiers: Sequence[str] | None = None
    unit_ids: Sequence[str] | None = None
    behaviour_map: Callable[[int], np.ndarray] | None = None
    eye_position: Callable[[int], np.ndarray] | None = None
    notes: list[str] = field(default_factory=list)


def as_texts(array: np.ndarray) -> list[str]:
    """Labels saved as text, bytes or numbers."""
    values = array.reshape(-1).tolist()
    return [value.decode(errors="replace") if isinstance(value, bytes) else str(value) for value in values]


def check_numeric(name: str, dtype: np.dtype) -> None:
    if dtype.kind not in "biuf":
        raise InputError(f"{name} holds {dtype} values. Save it as an array of numbers.")
