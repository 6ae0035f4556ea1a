"""experanto folders: a `screen` of timed stimuli, and devices that were sampled on their own clocks."""

import json
import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any, TypeVar

import numpy as np
import yaml
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, NonNegativeInt, PositiveInt, ValidationError

from raytrain_neuro.data.images.config import ImageDataConfig
from raytrain_neuro.data.images.image_folders import FileTree, in_number_order
from raytrain_neuro.data.images.image_trials import ImageTrials, channels_first, check_numeric, tier_split
from raytrain_neuro.messages import InputError

TIMES, COMBINED, UNIT_IDS = "screen/timestamps.npy", "screen/combined_meta.json", "responses/meta/unit_ids.npy"
BEHAVIOUR = ("eye_tracker", "treadmill")
# A sample that is on an interval's edge, but for rounding, belongs to the interval that starts there.
EDGE_SAMPLES = 1e-4
MetaT = TypeVar("MetaT", bound=BaseModel)


class _Stimulus(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    modality: str
    first_frame_idx: NonNegativeInt
    num_frames: PositiveInt = 1
    tier: str | None = None
    stimulus_name: str | None = None


class _DeviceMeta(BaseModel):
    sampling_rate: float = Field(gt=0, allow_inf_nan=False)
    start_time: FiniteFloat
    n_signals: PositiveInt
    n_timestamps: PositiveInt | None = None
    dtype: str | None = None
    is_mem_mapped: bool = False
    phase_shift_per_signal: bool = False


def _load_yaml(tree: FileTree, name: str) -> Any:
    try:
        return yaml.load(tree.read(name), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except yaml.YAMLError as error:
        raise InputError(f"{name} isn't plain YAML: {' '.join(str(error).split())}") from error


def _checked(kind: type[MetaT], content: Any, name: str) -> MetaT:
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{first['loc'][0]}: {first['msg']}" if first["loc"] else "must hold `key: value` lines"
        raise InputError(f"{name}: {problem}.") from error


class Device:
    """A device's (time, signals) samples, left on disk."""

    def __init__(self, tree: FileTree, device: str) -> None:
        name = f"{device}/meta.yml"
        content = _load_yaml(tree, name)
        if isinstance(content, dict) and content.get("modality", "sequence") != "sequence":
            raise InputError(f"{name}: the modality is {content['modality']!r}. Only a 'sequence' device can be read.")
        self._meta = meta = _checked(_DeviceMeta, content, name)
        if f"{device}/data.mem" in tree and (meta.is_mem_mapped or f"{device}/data.npy" not in tree):
            self._samples = self._headerless(tree.raw(f"{device}/data.mem"), device)
        else:
            samples = tree.array(f"{device}/data.npy", mapped=True)
            self._samples = samples[:, None] if samples.ndim == 1 else samples
        check_numeric(f"{device}/data", self._samples.dtype)
        if self._samples.shape[1:] != (meta.n_signals,):
            raise InputError(f"{device}/data.npy has shape {self._samples.shape}, not (time, {meta.n_signals}).")
        self._starts = np.array([meta.start_time])
        if meta.phase_shift_per_signal:
            shifts = tree.array(f"{device}/meta/phase_shifts.npy").reshape(-1)
            if len(shifts) != meta.n_signals or not np.isfinite(shifts).all():
                raise InputError(f"{device}/meta/phase_shifts.npy must have {meta.n_signals} finite times.")
            self._starts = self._starts + shifts

    def _headerless(self, content: np.ndarray, device: str) -> np.ndarray:
        meta = self._meta
        if meta.dtype is None or meta.n_timestamps is None:
            raise InputError(f"{device}/meta.yml needs dtype and n_timestamps, to describe data.mem.")
        try:
            dtype = np.dtype(meta.dtype)
        except (TypeError, ValueError, SyntaxError) as error:
            raise InputError(f"{device}/meta.yml: dtype {meta.dtype!r} isn't a type such as float32.") from error
        check_numeric(f"{device}/data.mem", dtype)
        if len(content) != (expected := meta.n_timestamps * meta.n_signals * dtype.itemsize):
            raise InputError(
                f"{device}/data.mem has {len(content):,} bytes, and its meta.yml describes {expected:,}. "
                "Check dtype, n_timestamps and n_signals, or copy it again."
            )
        return content.view(dtype).reshape(meta.n_timestamps, meta.n_signals)

    def means(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """(intervals, signals) means of the samples in each [start, end), in seconds, leaving out NaN.

        An interval between two samples gets the nearer one. One outside the recording gets NaN.
        """
        first, last = ((times[:, None] - self._starts) * self._meta.sampling_rate for times in (starts, ends))
        low, high = np.ceil(first - EDGE_SAMPLES), np.ceil(last - EDGE_SAMPLES)
        nearest = np.round((first + last) / 2)
        edges = np.where(high > low, [low, high], [nearest, nearest + 1]).clip(0, len(self._samples)).astype(np.int64)
        samples = self._samples[edges.min() : edges.max()].astype(np.float64)
        seen = np.isfinite(samples)

        def sums(values: np.ndarray) -> np.ndarray:
            running = np.vstack([np.zeros(self._meta.n_signals), values.cumsum(0)])
            before, after = (np.take_along_axis(running, edge, 0) for edge in edges - edges.min())
            return after - before

        with np.errstate(invalid="ignore"):
            return sums(np.where(seen, samples, 0)) / sums(seen)


def experanto_files(tree: FileTree) -> list[str]:
    return [name for device in ("screen", "responses", *BEHAVIOUR) for name in tree.names(f"{device}/")]


def read_experanto(tree: FileTree, config: ImageDataConfig) -> ImageTrials:
    """A trial for each still image or for each clip. A clip's signals are their means over each frame."""
    notes: list[str] = []
    video, stimuli = _one_kind(_stimuli(tree), config, notes)
    times = tree.array(TIMES).reshape(-1).astype(np.float64)
    if not np.isfinite(times).all() or (np.diff(times) < 0).any():
        raise InputError(f"{TIMES} must hold each frame's time in seconds, in order.")
    screen = _load_yaml(tree, "screen/meta.yml")
    by_name = isinstance(screen, dict) and screen.get("use_stimuli_names")
    trials = []
    for key, stimulus in stimuli.items():
        frames = times[stimulus.first_frame_idx :][: stimulus.num_frames]
        if len(frames) < stimulus.num_frames:
            raise InputError(f"stimulus {key} runs past the {len(times)} frames of {TIMES}.")
        tree.require(file := f"screen/data/{PurePosixPath((by_name and stimulus.stimulus_name) or key).name}.npy")
        trials.append((file, frames))
    devices = {"responses": [Device(tree, "responses")]}
    if config.behaviour and (present := [name for name in BEHAVIOUR if f"{name}/meta.yml" in tree]):
        devices["behaviour"] = [Device(tree, name) for name in present]

    def load(column: str, trial: int) -> np.ndarray:
        file, onsets = trials[trial]
        if column == "images":
            pixels = channels_first(tree.array(file), int(video))
            return pixels[: len(onsets)] if video else pixels
        if not video:
            span = onsets[:1] + config.response_start, onsets[:1] + config.response_end
            return np.hstack([device.means(*span)[0] for device in devices[column]])
        # The next timestamp may follow a pause, so the last frame lasts as long as the others.
        last = onsets[-1] + (np.median(np.diff(onsets)) if len(onsets) > 1 else 0)
        return np.hstack([device.means(onsets, np.append(onsets[1:], last)) for device in devices[column]])

    tiers = [stimulus.tier or "none" for stimulus in stimuli.values()]
    stated = None if set(tiers) == {"none"} else tiers
    return ImageTrials(len(trials), video, ["images", *devices], load, stated, tree.texts(UNIT_IDS), notes)


def _stimuli(tree: FileTree) -> dict[str, _Stimulus]:
    """By key, from a file each or else from the combined one."""
    names = [name for name in tree.names("screen/meta/") if re.fullmatch(r"screen/meta/\d+\.ya?ml", name)]
    if names or COMBINED not in tree:
        return {PurePosixPath(name).stem: _checked(_Stimulus, _load_yaml(tree, name), name) for name in names}
    combined = dict(json.loads(tree.read(COMBINED)))
    return {key: _checked(_Stimulus, combined[key], f"{COMBINED}: {key}") for key in in_number_order(combined)}


def _one_kind(
    stimuli: Mapping[str, _Stimulus], config: ImageDataConfig, notes: list[str]
) -> tuple[bool, dict[str, _Stimulus]]:
    """Whether to use the clips or the stills, and those stimuli. By default, the kind with more to train on."""
    if unknown := sorted({one.modality.lower() for one in stimuli.values()} - {"image", "video", "blank"}):
        notes.append(f"Left out the stimuli whose modality is {' or '.join(map(repr, unknown))}, not image or video.")
    kinds = {
        f"{kind}s": {key: one for key, one in stimuli.items() if one.modality.lower() == kind}
        for kind in ("image", "video")
    }

    def amount(kind: str) -> tuple[int, int]:
        frames = sum(one.num_frames for one in kinds[kind].values() if tier_split(one.tier or "train") == "train")
        return frames, len(kinds[kind])

    chosen = max(kinds, key=amount) if config.stimuli == "auto" else config.stimuli
    others = sum(len(kinds[kind]) for kind in kinds if kind != chosen)
    if not kinds[chosen]:
        raise InputError(f"screen/meta describes no {chosen if others else 'images or videos'} (see data.stimuli).")
    if others:
        notes.append(f"Read the {chosen}, and left out the other stimuli ({others}). data.stimuli chooses the kind.")
    return chosen == "videos", kinds[chosen]
