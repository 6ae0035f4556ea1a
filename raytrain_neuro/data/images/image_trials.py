"""What every reader of images with responses gives, and the reader of named arrays, in an .npz file or in memory."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import torch

from raytrain_neuro.data.files.archive import StoredArray
from raytrain_neuro.data.session import Split
from raytrain_neuro.messages import InputError, count

MAX_CHANNELS = 4
BEHAVIOUR_ARRAYS = ("behavior", "behaviour", "behavior_map", "behaviour_map", "eye_position")
ARRAY_NAMES = ("images", "videos", "responses", "tiers", "unit_ids", *BEHAVIOUR_ARRAYS)
TIERS: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "oracle"), "val"),
    **dict.fromkeys(("test", "live_test_main"), "test"),
}


@dataclass
class ImageTrials:
    """One session's trials, which stay in their files until `load(column, trial)` asks for one.

    These are the columns. For video, each has a first axis of frames. NaN marks a missing response or behaviour.

    - `images`: (channels, height, width)
    - `responses`: (units,)
    - `behaviour`, if there is any: (values,) or a (height, width) map
    - `behaviour_map`, if there is a map as well as values
    - `eye_position`, if there is one: (2,)

    `tiers` has each trial's split as the files name it, if they do.
    """

    count: int
    video: bool
    columns: Sequence[str]
    load: Callable[[str, int], np.ndarray]
    tiers: Sequence[str] | None = None
    unit_ids: Sequence[str] | None = None
    notes: list[str] = field(default_factory=list)

    def own_splits(self, notes: list[str]) -> list[Split | None]:
        """Each trial's split as the files have it, or None to leave it out."""
        if self.tiers is None:
            return ["train"] * self.count
        splits = [tier_split(tier) for tier in self.tiers]
        if "train" not in splits:
            raise InputError(f"has no trial in the tier 'train', only in {sorted(set(self.tiers))[:8]}.")
        for tier, trials in sorted(Counter(tier for tier in self.tiers if not tier_split(tier)).items()):
            notes.append(f"Left out the tier {tier!r} ({count(trials, 'trial')}).")
        tests = [trial for trial, split in enumerate(splits) if split == "test"]
        if tests and not any(np.nan_to_num(self.load("responses", trial)).any() for trial in tests):
            notes.append(f"Left out the test tier ({len(tests)} trials), whose responses are withheld: all are zero.")
            return [None if split == "test" else split for split in splits]
        return splits


def tier_split(tier: str) -> Split | None:
    return TIERS.get(tier.strip().lower())


def as_texts(array: np.ndarray) -> list[str]:
    """Labels saved as text, bytes or numbers."""
    values = array.reshape(-1).tolist()
    return [value.decode(errors="replace") if isinstance(value, bytes) else str(value) for value in values]


def check_numeric(name: str, dtype: np.dtype) -> None:
    if dtype.kind not in "biuf":
        raise InputError(f"{name} holds {dtype} values. Save it as an array of numbers.")


def channels_first(image: np.ndarray, leading: int = 0) -> np.ndarray:
    """A (..., channels, height, width) view. After `leading` axes, the channels may be first, last or absent."""
    shape = image.shape[leading:]
    if len(shape) == 2:
        return np.expand_dims(image, leading)
    if len(shape) != 3:
        raise InputError(f"an image has shape {shape}. Give (height, width), with any channels first or last.")
    return np.moveaxis(image, -1, leading) if shape[2] <= MAX_CHANNELS and shape[2] < shape[0] else image


def stimulus_layout(stimuli: np.ndarray, *, video: bool) -> np.ndarray:
    """(trials, [frames,] channels, height, width). A video's channels may also come before its frames."""
    if video and stimuli.ndim == 5 and stimuli.shape[-1] > MAX_CHANNELS:
        return stimuli.swapaxes(1, 2) if stimuli.shape[1] <= MAX_CHANNELS else stimuli
    return channels_first(stimuli, 1 + video)


def scaled_size(size: tuple[int, ...], height: int | None) -> tuple[int, int]:
    """The (height, width) in the same proportions that is at most `height` high."""
    if height is None or size[0] <= height:
        return size[0], size[1]
    return height, max(1, round(size[1] * height / size[0]))


def resize(images: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """(..., height, width) images at a new size, by area means. Bytes stay bytes, and the rest become float32."""
    dtype = np.uint8 if images.dtype == np.uint8 else np.float32
    if images.shape[-2:] == size:
        return images.astype(dtype, copy=False)
    planes = torch.from_numpy(images.astype(np.float32, order="C").reshape(-1, *images.shape[-2:]))
    small = torch.nn.functional.adaptive_avg_pool2d(planes, size).numpy().reshape(*images.shape[:-2], *size)
    return small.round().astype(np.uint8) if dtype == np.uint8 else small


def read_array_trials(arrays: Mapping[str, np.ndarray | StoredArray]) -> ImageTrials:
    """An array in a file is loaded when its first trial is."""
    _check_arrays(arrays)
    video = "videos" in arrays
    names = {"images": "videos" if video else "images", "responses": "responses"}
    names |= {name.replace("behavior", "behaviour"): name for name in BEHAVIOUR_ARRAYS if name in arrays}
    if "behaviour_map" in names and "behaviour" not in names:
        names = {column.removesuffix("_map"): name for column, name in names.items()}
    trials = arrays[names["images"]].shape[0]

    def loaded(name: str) -> np.ndarray:
        array = arrays[name]
        return array.load() if isinstance(array, StoredArray) else array

    @cache
    def by_trial(column: str) -> np.ndarray:
        values = loaded(names[column])
        if column == "images":
            return stimulus_layout(values, video=video)
        if column == "behaviour" and values.ndim == 1 + video:
            return values[..., None]
        return values if len(values) == trials else values.T

    tiers, unit_ids = (as_texts(loaded(name)) if name in arrays else None for name in ("tiers", "unit_ids"))
    return ImageTrials(trials, video, list(names), lambda column, trial: by_trial(column)[trial], tiers, unit_ids)


def _check_arrays(arrays: Mapping[str, np.ndarray | StoredArray]) -> None:
    if "responses" not in arrays or ("images" in arrays) == ("videos" in arrays):
        raise InputError(f"needs `responses`, and either `images` or `videos`, but has {sorted(arrays)}.")
    video = "videos" in arrays
    stimulus = "videos" if video else "images"
    shape = arrays[stimulus].shape
    if len(shape) - video not in (3, 4) or 0 in shape:
        axes = "frames, height, width" if video else "height, width"
        raise InputError(f"{stimulus} has shape {shape}. Give (trials, channels, {axes}), or leave out the channels.")
    for name in (stimulus, "responses", *BEHAVIOUR_ARRAYS):
        if name in arrays:
            check_numeric(name, arrays[name].dtype)
    leading = stimulus_layout(np.broadcast_to(0, shape), video=video).shape[: 1 + video]
    axes = ", ".join(map(str, leading))
    responses = arrays["responses"].shape
    if responses[:-1] != leading and (video or responses[1:] != leading):
        raise InputError(f"responses has shape {responses}, but {stimulus} of shape {shape} need ({axes}, units).")
    for name in arrays.keys() & set(BEHAVIOUR_ARRAYS):
        found = arrays[name].shape
        if found[: len(leading)] != leading or len(found) > len(leading) + 2:
            raise InputError(f"{name} has shape {found}. Give ({axes}, values) or ({axes}, height, width).")
        if name.endswith("_map") and len(found) != len(leading) + 2:
            raise InputError(f"{name} has shape {found}. Give ({axes}, height, width).")
    if "tiers" in arrays and arrays["tiers"].size != shape[0]:
        raise InputError(f"tiers has {arrays['tiers'].size} entries, and there are {shape[0]} trials.")
