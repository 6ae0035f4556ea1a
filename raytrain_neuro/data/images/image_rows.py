"""Assigns a session's trials to the splits, checks them, and writes each as a row, with its number as `id`."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from statistics import median_low

import numpy as np

from raytrain_neuro.data.images.config import ImageDataConfig, ImageInfo
from raytrain_neuro.data.images.image_sources import ImageSource
from raytrain_neuro.data.images.image_trials import ImageTrials, check_numeric, resize, scaled_size
from raytrain_neuro.data.session import SPLITS, Split
from raytrain_neuro.data.session_writer import SessionWriter
from raytrain_neuro.data.source import Source
from raytrain_neuro.data.splits import assign_splits
from raytrain_neuro.messages import InputError

# Deconvolution leaves a few values just under zero. More than this share of the total means a signed signal.
NEGATIVE_SHARE = 0.01


def write_image_session(source: Source, config: ImageDataConfig, writer: SessionWriter) -> None:
    assert isinstance(source, ImageSource)
    with source.open(config) as trials:
        writer.notes += trials.notes
        everything: list[Split | None] = ["test"] * trials.count
        _write_trials(
            trials, everything if writer.whole else _splits(trials, source.id, config, writer.notes), config, writer
        )


def _splits(trials: ImageTrials, session: str, config: ImageDataConfig, notes: list[str]) -> list[Split | None]:
    """The files' own splits. A held-out split that they lack is taken from training."""
    splits = trials.own_splits(notes)
    wanted: dict[Split, float] = {"val": config.val_fraction, "test": config.test_fraction}
    if not (shares := {name: share for name, share in wanted.items() if share and name not in splits}):
        return splits
    if trials.tiers is not None:
        notes.append(f"The files give no {' or '.join(shares)} trials, so some training trials are held out.")
    # Repeats of a stimulus stay together, or the model would be scored on images that it was trained on.
    training = [trial for trial, split in enumerate(splits) if split == "train"]
    hashes = {trial: hashlib.sha256(trials.load("images", trial).tobytes()).digest() for trial in training}
    stimuli = dict.fromkeys(hashes.values())
    assigned = dict(
        zip(stimuli, assign_splits(len(stimuli), shares, (config.split_seed, "images", session)), strict=True)
    )
    return [SPLITS[assigned[hashes[trial]]] if trial in hashes else split for trial, split in enumerate(splits)]


def _write_trials(
    trials: ImageTrials, splits: Sequence[Split | None], config: ImageDataConfig, writer: SessionWriter
) -> None:
    survey, unobserved = _ResponseSurvey(), 0
    shapes: dict[str, tuple[int, ...]] = {}
    lengths: dict[Split, list[int]] = {}
    for trial, split in enumerate(splits):
        if split is None:
            continue
        row = _checked_row(trials, trial, config)
        for name, values in row.items():
            if (shape := values.shape[trials.video :]) != shapes.setdefault(name, shape):
                raise InputError(f"trial {trial} has {name} of shape {shape}, unlike earlier trials' {shapes[name]}.")
        if not writer.whole and np.isnan(row["responses"]).all():
            unobserved += 1
            continue
        row["responses"] = survey.clean(row["responses"], split)
        lengths.setdefault(split, []).append(len(row["images"]))
        columns = {name: [values] if trials.video else values[None] for name, values in row.items()}
        writer.add(split, id=np.array([str(trial)]), **columns)
    if ("test" if writer.whole else "train") not in lengths:
        raise InputError("has no training trial with a response.")
    if unobserved:
        writer.notes.append(f"Left out trials whose responses are all NaN ({unobserved}).")
    notes = survey.notes()
    writer.notes += [] if writer.whole else notes
    if trials.video:
        _choose_window(list(lengths.values()), config, writer)
    info = ImageInfo(writer.info)
    info.unit_ids, info.video = _unit_ids(trials, shapes["responses"][0]), trials.video
    info.image_shape, info.behaviour_shape = list(shapes["images"]), list(shapes.get("behaviour", ()))
    info.counts = survey.whole_numbers


def _checked_row(trials: ImageTrials, trial: int, config: ImageDataConfig) -> dict[str, np.ndarray]:
    """The columns that the settings ask for, with images and maps scaled down."""
    wanted = {"behaviour": config.behaviour, "behaviour_map": config.behaviour, "eye_position": config.eye_position}
    row = {name: trials.load(name, trial) for name in trials.columns if wanted.get(name, True)}
    for name, values in row.items():
        check_numeric(name, values.dtype)
        if name == "eye_position" and values.shape[trials.video :] != (2,):
            raise InputError(f"trial {trial} has an eye position of shape {values.shape}. Give x and y.")
        if not values.size:
            raise InputError(f"trial {trial} has empty {name}, of shape {values.shape}.")
        if trials.video and len(values) != len(row["images"]):
            raise InputError(f"trial {trial} has {len(row['images'])} frames, but {name} for {len(values)}.")
    if trials.video:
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
    for name in row.keys() & wanted.keys():
        behaviour = np.where(np.isinf(row[name]), np.nan, row[name])
        row[name] = resize(behaviour, size) if behaviour.ndim - trials.video == 2 else behaviour
    return row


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


def _choose_window(by_split: list[list[int]], config: ImageDataConfig, writer: SessionWriter) -> None:
    """`window_frames`, or less if that would lose most of a split's clips."""
    usual = min(min(lengths) if writer.whole else median_low(lengths) for lengths in by_split)
    writer.window = window = min(config.window_frames, usual)
    if window <= config.skip_frames and not writer.whole:
        raise InputError(f"has clips of {window} frames, and data.skip_frames is {config.skip_frames}. Lower it.")
    if window < config.window_frames:
        writer.notes.append(f"Windows are {window} frames long, to fit the clips.")
    if short := sum(frames < window for lengths in by_split for frames in lengths):
        writer.notes.append(f"Left out clips shorter than a window of {window} frames ({short}).")


def _unit_ids(trials: ImageTrials, units: int) -> list[str]:
    if trials.unit_ids is None:
        return [str(unit) for unit in range(units)]
    if len(trials.unit_ids) != units:
        raise InputError(f"has {len(trials.unit_ids)} unit ids, but responses of {units} units.")
    seen: Counter[str] = Counter()
    names = []
    for name in trials.unit_ids:
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name}#{seen[name]}")
    return names
