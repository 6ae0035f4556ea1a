"""Checks a recording's trials and writes them as rows.

The columns are `images`, `responses` as recorded, the trial's number as `id`, and any `behaviour`, `behaviour_map` and
`eye_position`.
"""

from collections import Counter

import numpy as np

from raytrain_neuro.data.images.config import ImageDataConfig
from raytrain_neuro.data.images.pixels import resize, scaled_size
from raytrain_neuro.data.images.recording import Recording, check_numeric
from raytrain_neuro.data.images.tiers import trial_splits
from raytrain_neuro.data.session import Split
from raytrain_neuro.data.writer import SessionWriter
from raytrain_neuro.messages import InputError

# Deconvolution leaves a few values just under zero. More than this share of the total means a signed signal.
NEGATIVE_SHARE = 0.01


class _ResponseSurvey:
    """What the responses seen so far are like."""

    def __init__(self) -> None:
        self.negative = self.total = 0.0
        self.missing = 0
        self.whole_numbers = True
        self.ranges: dict[Split, tuple[np.ndarray, np.ndarray]] = {}

    def clean(self, responses: np.ndarray, split: Split) -> np.ndarray:
        """Note the responses, and return them with negative values at zero."""
        seen = responses[~np.isnan(responses)]
        self.negative -= float(seen[seen < 0].sum())
        self.total += float(np.abs(seen).sum())
        self.missing += responses.size - seen.size
        self.whole_numbers &= bool((seen == seen.round()).all())
        responses = np.maximum(responses, 0)
        flat = np.vstack([responses, *self.ranges.get(split, ())])
        self.ranges[split] = (np.fmin.reduce(flat), np.fmax.reduce(flat))
        return responses

    def notes(self) -> list[str]:
        if self.negative > NEGATIVE_SHARE * self.total:
            raise InputError(
                f"{self.negative / self.total:.0%} of the responses' magnitude is negative, which Poisson and gamma "
                "losses can't model. Give counts, rates or deconvolved events, not z-scores or dF/F."
            )
        notes = ["Slightly negative responses were set to zero."] if self.negative else []
        if self.missing:
            notes.append(f"Responses that are NaN ({self.missing:,}) are neither trained on nor scored.")
        for split, (low, high) in sorted(self.ranges.items()):
            if split != "train" and (constant := int((high == low).sum())):
                notes.append(f"Warning: {constant} of {len(low)} units never vary in the {split} split, and score 0.")
        return notes


def write_recording(recording: Recording, session: str, config: ImageDataConfig, writer: SessionWriter) -> None:
    writer.notes += recording.notes
    splits: list[Split | None] = ["test"] * recording.trials
    if not writer.whole:
        splits = trial_splits(recording, session, config, writer.notes)
    survey, lengths, unobserved = _ResponseSurvey(), [], 0
    shapes: dict[str, tuple[int, ...]] = {}
    for trial, split in enumerate(splits):
        if split is None:
            continue
        row = _load(recording, trial, config)
        found = {name: values.shape[recording.video :] for name, values in row.items()}
        shapes = shapes or found
        for name, shape in found.items():
            if shape != shapes[name]:
                raise InputError(f"trial {trial} has {name} of shape {shape}, unlike earlier trials' {shapes[name]}.")
        if not writer.whole and np.isnan(row["responses"]).all():
            unobserved += 1
            continue
        row["responses"] = survey.clean(row["responses"], split)
        if recording.video:
            lengths.append((split, len(row["images"])))
        columns = {name: [values] if recording.video else values[None] for name, values in row.items()}
        writer.add(split, id=np.array([str(trial)]), **columns)
    if not survey.ranges or not (writer.whole or "train" in survey.ranges):
        raise InputError("has no training trial with a response.")
    if unobserved:
        writer.notes.append(f"Left out trials whose responses are all NaN ({unobserved}).")
    notes = survey.notes()
    writer.notes += [] if writer.whole else notes
    if recording.video:
        _choose_window(lengths, config, writer)
    writer.info |= {
        "unit_ids": _unit_ids(recording, shapes["responses"][0]),
        "video": recording.video,
        "image_shape": list(shapes["images"]),
        "behaviour_shape": list(shapes.get("behaviour", ())),
        "counts": survey.whole_numbers,
    }


def _load(recording: Recording, trial: int, config: ImageDataConfig) -> dict[str, np.ndarray]:
    row = {"images": recording.images(trial), "responses": recording.responses(trial)}
    if recording.behaviour and config.behaviour:
        row["behaviour"] = recording.behaviour(trial)
    if recording.behaviour_map and config.behaviour:
        row["behaviour_map" if recording.behaviour else "behaviour"] = recording.behaviour_map(trial)
    if recording.eye_position and config.eye_position:
        row["eye_position"] = recording.eye_position(trial)
        if row["eye_position"].shape[recording.video :] != (2,):
            raise InputError(f"trial {trial} has an eye position of shape {row['eye_position'].shape}. Give x and y.")
    for name, values in row.items():
        check_numeric(name, values.dtype)
        if not values.size:
            raise InputError(f"trial {trial} has empty {name}, of shape {values.shape}.")
        if recording.video and len(values) != len(row["images"]):
            raise InputError(f"trial {trial} has {len(row['images'])} frames, but {name} for {len(values)}.")
    if recording.video:
        # Clips of unequal length are saved padded with frames of NaN.
        shown = np.flatnonzero(~np.isnan(row["images"]).all(axis=(1, 2, 3)))
        row = {name: values[: shown[-1] + 1 if len(shown) else None] for name, values in row.items()}
    size = scaled_size(row["images"].shape[-2:], config.image_height)
    row = {
        name: resize(values, size) if name == "images" else values.astype(np.float32) for name, values in row.items()
    }
    if not np.isfinite(row["images"]).all():
        raise InputError(f"trial {trial} has NaN or infinite pixels. Replace them with the background's value.")
    if np.isinf(row["responses"]).any():
        raise InputError(f"trial {trial} has infinite responses. Mark unobserved ones with NaN.")
    for name in row.keys() - {"images", "responses"}:
        behaviour = np.where(np.isinf(row[name]), np.nan, row[name])
        row[name] = resize(behaviour, size) if behaviour.ndim - recording.video == 2 else behaviour
    return row


def _choose_window(lengths: list[tuple[Split, int]], config: ImageDataConfig, writer: SessionWriter) -> None:
    """`window_frames`, or less if that would lose most of a split's clips."""
    by_split = [sorted(frames for split, frames in lengths if split == name) for name in dict(lengths)]
    usual = min(frames[0 if writer.whole else (len(frames) - 1) // 2] for frames in by_split)
    writer.window = window = min(config.window_frames, usual)
    if window <= config.skip_frames and not writer.whole:
        raise InputError(f"has clips of {window} frames, and data.skip_frames is {config.skip_frames}. Lower it.")
    if window < config.window_frames:
        writer.notes.append(f"Windows are {window} frames long, to fit the clips.")
    if short := sum(frames < window for _, frames in lengths):
        writer.notes.append(f"Left out clips shorter than a window of {window} frames ({short}).")


def _unit_ids(recording: Recording, units: int) -> list[str]:
    if recording.unit_ids is None:
        return [str(unit) for unit in range(units)]
    if len(recording.unit_ids) != units:
        raise InputError(f"has {len(recording.unit_ids)} unit ids, but responses of {units} units.")
    seen: Counter[str] = Counter()
    names = []
    for name in recording.unit_ids:
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name}#{seen[name]}")
    return names
