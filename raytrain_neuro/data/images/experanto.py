"""experanto folders: a `screen` of timed stimuli, and devices that were sampled on their own clocks."""

import json
import re
from pathlib import PurePosixPath

import numpy as np
from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt

from raytrain_neuro.data.images.config import ImageDataConfig
from raytrain_neuro.data.images.experanto_devices import Sequence, checked, load_yaml
from raytrain_neuro.data.images.file_tree import FileTree, in_number_order
from raytrain_neuro.data.images.pixels import channels_first
from raytrain_neuro.data.images.recording import Recording, as_texts
from raytrain_neuro.data.images.tiers import split_of
from raytrain_neuro.messages import InputError

MARKER = "screen/meta.yml"
TIMES, COMBINED, UNIT_IDS = "screen/timestamps.npy", "screen/combined_meta.json", "responses/meta/unit_ids.npy"
BEHAVIOUR = ("eye_tracker", "treadmill")


class _Stimulus(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    modality: str
    first_frame_idx: NonNegativeInt
    num_frames: PositiveInt = 1
    tier: str | None = None
    stimulus_name: str | None = None


def used_files(tree: FileTree) -> list[str]:
    return [name for device in ("screen", "responses", *BEHAVIOUR) for name in tree.names(f"{device}/")]


def read(tree: FileTree, config: ImageDataConfig) -> Recording:
    """A trial for each still image or for each clip. A clip's signals are their means over each frame."""
    notes: list[str] = []
    video, stimuli = _one_kind(_stimuli(tree, notes), config, notes)
    times = tree.array(TIMES).reshape(-1).astype(np.float64)
    if not np.isfinite(times).all() or (np.diff(times) < 0).any():
        raise InputError(f"{TIMES} must hold each frame's time in seconds, in order.")
    screen = load_yaml(tree, MARKER)
    by_name = isinstance(screen, dict) and screen.get("use_stimuli_names")
    files = [f"screen/data/{PurePosixPath((by_name and one.stimulus_name) or key).name}.npy" for key, one in stimuli]
    for (key, one), file in zip(stimuli, files, strict=True):
        if one.first_frame_idx + one.num_frames > len(times):
            raise InputError(f"stimulus {key} runs past the {len(times)} frames of {TIMES}.")
        if file not in tree:
            raise InputError(f"{file} is missing. Copy the whole session again.")
    responses = Sequence(tree, "responses")
    behaviour = [Sequence(tree, name) for name in BEHAVIOUR if config.behaviour and f"{name}/meta.yml" in tree]

    def images(trial: int) -> np.ndarray:
        pixels = channels_first(tree.array(files[trial]), int(video))
        return pixels[: stimuli[trial][1].num_frames] if video else pixels

    def signals(devices: list[Sequence], trial: int) -> np.ndarray:
        one = stimuli[trial][1]
        onsets = times[one.first_frame_idx : one.first_frame_idx + (one.num_frames if video else 1)]
        if video:
            # The next timestamp may follow a pause, so the last frame lasts as long as the others.
            last = onsets[-1] + (np.median(np.diff(onsets)) if len(onsets) > 1 else 0)
            return np.hstack([device.means(onsets, np.append(onsets[1:], last)) for device in devices])
        span = onsets + config.response_start, onsets + config.response_end
        return np.hstack([device.means(*span) for device in devices])[0]

    tiers = [one.tier or "none" for _, one in stimuli]
    return Recording(
        len(stimuli),
        video,
        images,
        responses=lambda trial: signals([responses], trial),
        behaviour=(lambda trial: signals(behaviour, trial)) if behaviour else None,
        tiers=None if set(tiers) == {"none"} else tiers,
        unit_ids=as_texts(tree.array(UNIT_IDS)) if UNIT_IDS in tree else None,
        notes=notes,
    )


def _stimuli(tree: FileTree, notes: list[str]) -> list[tuple[str, _Stimulus]]:
    """Every image and clip by its key, without the blanks."""
    names = [name for name in tree.names("screen/meta/") if re.fullmatch(r"screen/meta/\d+\.ya?ml", name)]
    entries = [(PurePosixPath(name).stem, name, load_yaml(tree, name)) for name in names]
    if not names and COMBINED in tree:
        combined = dict(json.loads(tree.read(COMBINED)))
        entries = [(key, f"{COMBINED}: {key}", combined[key]) for key in in_number_order(combined)]
    stimuli = [(key, checked(_Stimulus, content, name)) for key, name, content in entries]
    if unknown := sorted({one.modality.lower() for _, one in stimuli} - {"image", "video", "blank"}):
        notes.append(f"Left out the stimuli whose modality is {' or '.join(map(repr, unknown))}, not image or video.")
    return [(key, one) for key, one in stimuli if one.modality.lower() in ("image", "video")]


def _one_kind(
    stimuli: list[tuple[str, _Stimulus]], config: ImageDataConfig, notes: list[str]
) -> tuple[bool, list[tuple[str, _Stimulus]]]:
    """Whether to use the clips or the stills, and those stimuli. By default, the kind with more to train on."""
    kinds = {
        f"{kind}s": [(key, one) for key, one in stimuli if one.modality.lower() == kind] for kind in ("image", "video")
    }

    def size(kind: str) -> tuple[int, int]:
        frames = sum(one.num_frames for _, one in kinds[kind] if split_of(one.tier or "train") == "train")
        return frames, len(kinds[kind])

    chosen = max(kinds, key=size) if config.stimuli == "auto" else config.stimuli
    if not kinds[chosen]:
        raise InputError(f"screen/meta describes no {chosen if stimuli else 'images or videos'} (see data.stimuli).")
    if others := len(stimuli) - len(kinds[chosen]):
        notes.append(f"Read the {chosen}, and left out the other stimuli ({others}). data.stimuli chooses the kind.")
    return chosen == "videos", kinds[chosen]
