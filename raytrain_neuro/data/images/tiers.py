"""Decides the split of each trial."""

import hashlib
from collections import Counter

import numpy as np

from raytrain_neuro.data.images.config import ImageDataConfig
from raytrain_neuro.data.images.recording import Recording
from raytrain_neuro.data.session import SPLITS, Split
from raytrain_neuro.data.splits import assign_splits
from raytrain_neuro.messages import InputError, count

TIERS: dict[str, Split] = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "oracle": "val",
    "test": "test",
    "live_test_main": "test",
}


def split_of(tier: str) -> Split | None:
    return TIERS.get(tier.strip().lower())


def own_splits(recording: Recording, notes: list[str]) -> list[Split | None]:
    """Each trial's split as the files have it, or None to leave it out."""
    splits: list[Split | None] = ["train"] * recording.trials
    if recording.tiers is not None:
        splits = [split_of(tier) for tier in recording.tiers]
        if "train" not in splits:
            raise InputError(f"has no trial in the tier 'train', only in {sorted(set(recording.tiers))[:8]}.")
        for tier, trials in sorted(Counter(tier for tier in recording.tiers if not split_of(tier)).items()):
            notes.append(f"Left out the tier {tier!r} ({count(trials, 'trial')}).")
        tests = [trial for trial, split in enumerate(splits) if split == "test"]
        if tests and not any(np.nan_to_num(recording.responses(trial)).any() for trial in tests):
            notes.append(f"Left out the test tier ({len(tests)} trials), whose responses are withheld: all are zero.")
            splits = [None if split == "test" else split for split in splits]
    return splits


def trial_splits(recording: Recording, session: str, config: ImageDataConfig, notes: list[str]) -> list[Split | None]:
    """The files' own splits. A held-out split that they lack is taken from training."""
    splits = own_splits(recording, notes)
    wanted: dict[Split, float] = {"val": config.val_fraction, "test": config.test_fraction}
    if shares := {name: share for name, share in wanted.items() if share and name not in splits}:
        if recording.tiers is not None:
            notes.append(f"The files give no {' or '.join(shares)} trials, so some training trials are held out.")
        _hold_out(recording, splits, shares, (config.split_seed, "images", session))
    return splits


def _hold_out(
    recording: Recording, splits: list[Split | None], shares: dict[Split, float], key: tuple[int | str, ...]
) -> None:
    # Repeats of a stimulus stay together, or the model would be scored on images that it was trained on.
    repeats: dict[bytes, list[int]] = {}
    for trial, split in enumerate(splits):
        if split == "train":
            repeats.setdefault(hashlib.sha256(recording.images(trial).tobytes()).digest(), []).append(trial)
    for trials, assigned in zip(repeats.values(), assign_splits(len(repeats), shares, key), strict=True):
        for trial in trials:
            splits[trial] = SPLITS[assigned]
