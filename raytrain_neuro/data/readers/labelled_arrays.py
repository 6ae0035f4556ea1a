"""Images and their labels as named arrays, in an .npz file or in memory."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import numpy as np

from raytrain_neuro.data.session import SPLITS, Split
from raytrain_neuro.errors import InputError

IMAGE_NAMES = ("images", "image", "x", "data")
LABEL_NAMES = ("labels", "label", "y", "target", "targets")
SPLIT_WORDS: dict[Split, tuple[str, ...]] = {
    "train": ("train",),
    "val": ("val", "valid", "validation"),
    "test": ("test",),
}


@dataclass(frozen=True)
class LabelledImages:
    """(samples, ...) numbers, with (samples,) text labels unless there are none.

    `splits` has each sample's index into SPLITS, where the file says.
    """

    images: np.ndarray
    labels: np.ndarray | None
    splits: np.ndarray | None = None
    notes: list[str] = field(default_factory=list)


def label_texts(labels: np.ndarray) -> np.ndarray:
    """One text a sample, from numbers, text, a column of either, or one-hot rows. 7.0 and 7 are the same class."""
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all():
        labels = labels.argmax(axis=1)
    if labels.ndim != 1:
        raise InputError(f"has labels of shape {labels.shape}. Give one label a sample, or one-hot rows.")
    if labels.dtype.kind == "f":
        if len(odd := labels[~np.isfinite(labels) | (labels != np.rint(labels))]):
            raise InputError(f"has the label {odd[0]}. A label is a whole number or a name.")
        labels = labels.astype(np.int64)
    return np.char.decode(labels, errors="replace") if labels.dtype.kind == "S" else labels.astype(str)


def array_names(names: Collection[str]) -> dict[int | None, tuple[str, str | None]]:
    """The names of the images and labels, for each split as Keras and MedMNIST save them, or else for None."""
    lower = {name.lower(): name for name in names}

    def find(kinds: tuple[str, ...], words: tuple[str, ...]) -> str | None:
        spellings = [f"{a}_{b}" for kind in kinds for word in words for a, b in ((kind, word), (word, kind))]
        return next((lower[name] for name in (spellings if words else kinds) if name in lower), None)

    if images := find(IMAGE_NAMES, ()):
        return {None: (images, find(LABEL_NAMES, ()))}
    found: dict[int | None, tuple[str, str | None]] = {
        SPLITS.index(split): (images, find(LABEL_NAMES, words))
        for split, words in SPLIT_WORDS.items()
        if (images := find(IMAGE_NAMES, words))
    }
    if not found:
        held = ", ".join(sorted(names)[:10]) or "nothing"
        raise InputError(f"has no array named images, but {held}. Use numpy.savez(file, images=..., labels=...).")
    return found


def from_arrays(names: Collection[str], load: Callable[[str], np.ndarray]) -> LabelledImages:
    images: list[np.ndarray] = []
    labels, splits = [], []
    parts = array_names(names)
    for split, (image_name, label_name) in parts.items():
        part = load(image_name)
        if part.ndim < 2 or part.dtype.kind not in "biuf":
            raise InputError(f"{image_name} is {part.dtype} of shape {part.shape}. Save numbers, an image a row.")
        if images and part.shape[1:] != images[0].shape[1:]:
            raise InputError(f"has images of shapes {images[0].shape[1:]} and {part.shape[1:]}. Give them one size.")
        images.append(part)
        splits.append(np.full(len(part), split or 0))
        if label_name:
            labels.append(label_texts(load(label_name)))
            if len(labels[-1]) != len(part):
                raise InputError(f"has {len(part):,} {image_name} but {len(labels[-1]):,} {label_name}. Give one each.")
    return LabelledImages(
        np.concatenate(images),
        np.concatenate(labels) if len(labels) == len(parts) else None,
        None if None in parts else np.concatenate(splits),
    )
