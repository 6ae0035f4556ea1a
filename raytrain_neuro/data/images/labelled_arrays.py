"""Images and their labels as named arrays, in an .npz file or in memory."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from raytrain_neuro.data.files.archive import StoredArray
from raytrain_neuro.data.session import SPLITS, Split
from raytrain_neuro.data.spool import SpooledArray, chunk_rows
from raytrain_neuro.messages import InputError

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

    images: np.ndarray | SpooledArray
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


def _slabs(images: np.ndarray | StoredArray) -> Iterator[np.ndarray]:
    width = math.prod(images.shape[1:])
    step = chunk_rows(width)
    if not images.size:
        return iter([np.empty(images.shape, images.dtype)])
    if isinstance(images, StoredArray):
        return (piece.reshape(-1, *images.shape[1:]) for piece in images.pieces(step * width))
    return (images[start : start + step] for start in range(0, len(images), step))


def from_arrays(arrays: Mapping[str, np.ndarray | StoredArray], folder: Path) -> LabelledImages:
    """The images go to a temporary file in `folder`."""
    images = SpooledArray(folder)
    labels: list[np.ndarray] = []
    splits: list[np.ndarray] = []
    parts = array_names(arrays)
    for split, (image_name, label_name) in parts.items():
        part = arrays[image_name]
        if isinstance(part, StoredArray):
            part.refuse_objects()
        if len(part.shape) < 2 or part.dtype.kind not in "biuf":
            raise InputError(f"{image_name} is {part.dtype} of shape {part.shape}. Save numbers, an image a row.")
        if splits and part.shape[1:] != images.shape[1:]:
            raise InputError(f"has images of shapes {images.shape[1:]} and {part.shape[1:]}. Give them one size.")
        for slab in _slabs(part):
            images.append(slab)
        count = part.shape[0]
        splits.append(np.full(count, split or 0))
        if label_name:
            given = arrays[label_name]
            labels.append(label_texts(given.load() if isinstance(given, StoredArray) else given))
            if len(labels[-1]) != count:
                raise InputError(f"has {count:,} {image_name} but {len(labels[-1]):,} {label_name}. Give one each.")
    return LabelledImages(
        images,
        np.concatenate(labels) if len(labels) == len(parts) else None,
        None if None in parts else np.concatenate(splits),
    )
