"""A session as named arrays, in an .npz file or in memory."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from raytrain_neuro.data.images.pixels import MAX_CHANNELS, channels_first
from raytrain_neuro.data.images.recording import Recording, as_texts, check_numeric
from raytrain_neuro.messages import InputError

BEHAVIOUR = ("behaviour", "behavior", "behaviour_map", "behavior_map", "eye_position")
NAMES = ("images", "videos", "responses", "tiers", "unit_ids", *BEHAVIOUR)


def check(arrays: Mapping[str, Any]) -> None:
    """Check the names, shapes and types of arrays, or of their headers."""
    if "responses" not in arrays or ("images" in arrays) == ("videos" in arrays):
        raise InputError(f"needs `responses`, and either `images` or `videos`, but has {sorted(arrays)}.")
    video = "videos" in arrays
    stimulus = "videos" if video else "images"
    shape = arrays[stimulus].shape
    if len(shape) - video not in (3, 4) or 0 in shape:
        axes = "frames, height, width" if video else "height, width"
        raise InputError(f"{stimulus} has shape {shape}. Give (trials, channels, {axes}), or leave out the channels.")
    for name in (stimulus, "responses", *BEHAVIOUR):
        if name in arrays:
            check_numeric(name, arrays[name].dtype)
    leading = _frames_second(np.broadcast_to(0, shape)).shape[:2] if video else shape[:1]
    axes = ", ".join(map(str, leading))
    responses = arrays["responses"].shape
    if responses[:-1] != leading and (video or responses[1:] != leading):
        raise InputError(f"responses has shape {responses}, but {stimulus} of shape {shape} need ({axes}, units).")
    for name in arrays.keys() & set(BEHAVIOUR):
        found = arrays[name].shape
        if found[: len(leading)] != leading or len(found) > len(leading) + 2:
            raise InputError(f"{name} has shape {found}. Give ({axes}, values) or ({axes}, height, width).")
        if name.endswith("_map") and len(found) != len(leading) + 2:
            raise InputError(f"{name} has shape {found}. Give ({axes}, height, width).")
    if "tiers" in arrays and arrays["tiers"].size != shape[0]:
        raise InputError(f"tiers has {arrays['tiers'].size} entries, and there are {shape[0]} trials.")


def _frames_second(videos: np.ndarray) -> np.ndarray:
    """(trials, frames, channels, height, width), from channels before the frames, last or absent."""
    if videos.ndim == 5 and videos.shape[-1] > MAX_CHANNELS:
        return videos.swapaxes(1, 2) if videos.shape[1] <= MAX_CHANNELS else videos
    return channels_first(videos, 2)


def stimulus_layout(stimuli: np.ndarray, *, video: bool) -> np.ndarray:
    """(trials, channels, height, width), with frames before the channels for video."""
    return _frames_second(stimuli) if video else channels_first(stimuli, 1)


def read(arrays: Mapping[str, np.ndarray]) -> Recording:
    check(arrays)
    video = "videos" in arrays
    stimuli = stimulus_layout(arrays["videos" if video else "images"], video=video)
    responses = arrays["responses"] if len(arrays["responses"]) == len(stimuli) else arrays["responses"].T
    behaviour = arrays.get("behaviour", arrays.get("behavior"))
    if behaviour is not None and behaviour.ndim == 1 + video:
        behaviour = behaviour[..., None]
    maps, eye = arrays.get("behaviour_map", arrays.get("behavior_map")), arrays.get("eye_position")
    return Recording(
        len(stimuli),
        video,
        stimuli.__getitem__,
        responses.__getitem__,
        behaviour=None if behaviour is None else behaviour.__getitem__,
        behaviour_map=None if maps is None else maps.__getitem__,
        eye_position=None if eye is None else eye.__getitem__,
        tiers=as_texts(arrays["tiers"]) if "tiers" in arrays else None,
        unit_ids=as_texts(arrays["unit_ids"]) if "unit_ids" in arrays else None,
    )
