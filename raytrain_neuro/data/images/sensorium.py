"""Sensorium folders: `data/<variable>/<trial>.npy`, with tiers and unit ids under `meta/`."""

import re

import numpy as np

from raytrain_neuro.data.images.config import ImageDataConfig
from raytrain_neuro.data.images.file_tree import FileTree
from raytrain_neuro.data.images.pixels import channels_first
from raytrain_neuro.data.images.recording import Recording, as_texts
from raytrain_neuro.messages import InputError

MARKER = "data/responses/"
TIERS, UNIT_IDS = "meta/trials/tiers.npy", "meta/neurons/unit_ids.npy"
BEHAVIOUR = ("behavior", "pupil_center")


def used_files(tree: FileTree) -> list[str]:
    variables = ("responses", "images", "videos", *BEHAVIOUR)
    names = [name for variable in variables for name in _trial_files(tree, variable).values()]
    return names + [name for name in (TIERS, UNIT_IDS) if name in tree]


def _trial_files(tree: FileTree, variable: str) -> dict[int, str]:
    matches = (re.fullmatch(rf"data/{variable}/(\d+)\.npy", name) for name in tree.names(f"data/{variable}/"))
    return {int(match[1]): match[0] for match in matches if match}


def read(tree: FileTree, config: ImageDataConfig) -> Recording:
    """Still images, or the dynamic sets' `videos`, whose arrays all have frames as their last axis."""
    files = {name: _trial_files(tree, name) for name in ("responses", "images", "videos", *BEHAVIOUR)}
    if not files["images"] and not files["videos"]:
        raise InputError("has data/responses, but no numbered .npy files in data/images or data/videos.")
    video = not files["images"]
    stimulus = "videos" if video else "images"
    behaviour = [name for name in BEHAVIOUR if files[name] and config.behaviour]
    numbers = sorted(files[stimulus].keys() | files["responses"].keys())
    eye = ["pupil_center"] if files["pupil_center"] and config.eye_position else []
    for variable in (stimulus, "responses", *behaviour, *eye):
        if missing := [number for number in numbers if number not in files[variable]]:
            raise InputError(f"data/{variable}/{missing[0]}.npy is missing. Copy the whole session again.")
    tiers = as_texts(tree.array(TIERS)) if TIERS in tree else None
    if tiers is not None and len(tiers) != len(numbers):
        raise InputError(
            f"{TIERS} has {len(tiers)} trials, and data/ has {len(numbers)}. Copy the whole session again."
        )

    def images(trial: int) -> np.ndarray:
        pixels = tree.array(files[stimulus][numbers[trial]])
        return channels_first(np.moveaxis(pixels, -1, 0), 1) if video else channels_first(pixels)

    def signals(variable: str, trial: int) -> np.ndarray:
        values = tree.array(files[variable][numbers[trial]])
        return np.atleast_2d(values).T if video else values.reshape(-1)

    return Recording(
        len(numbers),
        video,
        images,
        responses=lambda trial: signals("responses", trial),
        behaviour=(lambda trial: np.hstack([signals(name, trial) for name in behaviour])) if behaviour else None,
        eye_position=(lambda trial: signals(eye[0], trial)) if eye else None,
        tiers=tiers,
        unit_ids=as_texts(tree.array(UNIT_IDS)) if UNIT_IDS in tree else None,
    )
