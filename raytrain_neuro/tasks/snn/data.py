"""Finds files of labelled images, and writes each as a session."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from raytrain_neuro.data.files.archive import npz_arrays
from raytrain_neuro.data.folders import is_litter, search
from raytrain_neuro.data.images import labelled_arrays, labelled_table
from raytrain_neuro.data.images.labelled_arrays import LabelledImages
from raytrain_neuro.data.keys import keyed_generator
from raytrain_neuro.data.session import SPLITS, Split
from raytrain_neuro.data.source import CheckedSource, Source, idle_keys, idle_split_keys, reading
from raytrain_neuro.data.splits import TRAIN, assign_splits
from raytrain_neuro.data.spool import chunk_rows
from raytrain_neuro.data.writer import SessionWriter
from raytrain_neuro.messages import InputError
from raytrain_neuro.tasks.snn.config import SnnDataConfig
from raytrain_neuro.training.task import Data

SUFFIX = re.compile(r"\.(npz|[ct]sv(\.gz)?)$", re.IGNORECASE)
FORMATS = "Give an .npz file with images and labels, or a CSV file with a row an image."


class LabelledSource(CheckedSource):
    def idle_settings(self) -> Collection[str]:
        assert self.config
        names = self.arrays or (npz_arrays(self.files[0]) if self.files and not _is_table(self) else ["images"])
        own = [SPLITS[split] for split in labelled_arrays.array_names(names) if split is not None]
        return idle_split_keys(self.config, own) | idle_keys(keep_duplicates=True, label_column=not _is_table(self))


def _is_table(source: Source) -> bool:
    return bool(source.files) and source.files[0].suffix.lower() != ".npz"


def find_sources(data: Data, config: SnnDataConfig) -> list[Source]:
    if isinstance(data, Mapping):
        return [_from_memory(str(name), given, config) for name, given in data.items()]
    if not data:
        return [LabelledSource("simulated", config=config)]
    files = list(dict.fromkeys(file for path in data for file in _files(path)))
    for file in [] if config.skip_bad_files else files:
        if file.suffix.lower() == ".npz":
            with reading(file):
                labelled_arrays.array_names(npz_arrays(file))
        else:
            labelled_table.find_table(file)
    return [LabelledSource(SUFFIX.sub("", file.name), (file,), config=config) for file in files]


def _files(path: Path) -> list[Path]:
    if files := [file for _, file in search(path, 1) if SUFFIX.search(file.name) and not is_litter(file.name)]:
        return files
    raise InputError(f"{path}: has no images. {FORMATS}")


def _from_memory(name: str, given: Any, config: SnnDataConfig) -> Source:
    if isinstance(given, tuple) and len(given) == 2:
        given = {"images": given[0], "labels": given[1]}
    arrays = given if isinstance(given, Mapping) else {"images": given}
    source = LabelledSource(name, arrays={str(key): np.asarray(one) for key, one in arrays.items()}, config=config)
    with reading(source):
        labelled_arrays.array_names(source.arrays)
    return source


def simulated_bars(samples: int = 1200, size: int = 12, orientations: int = 10) -> LabelledImages:
    """Noisy bars near the centre, labelled by their orientation in degrees."""
    random = keyed_generator("bars")
    degrees = np.arange(samples) % orientations * (180 // orientations)
    angles = np.radians(degrees + random.normal(0, 3, samples))[:, None, None]
    rows, columns = np.mgrid[:size, :size] - (size - 1) / 2
    across = rows * np.cos(angles) + columns * np.sin(angles) - random.uniform(-3, 3, (samples, 1, 1))
    images = np.exp(-(across**2) / 2) + random.normal(0, 0.45, across.shape)
    notes = ["These images are simulated. Use --data for your own."]
    return LabelledImages((images.clip(0, 1) * 255).astype(np.uint8), degrees.astype(str), notes=notes)


def _load(source: Source, config: SnnDataConfig, writer: SessionWriter) -> LabelledImages:
    if not source.arrays and not source.files:
        return simulated_bars()
    if _is_table(source):
        return labelled_table.read_table(
            source.files[0], config.label_column, writer.folder, labels_optional=writer.whole
        )
    with reading(source):
        return labelled_arrays.from_arrays(source.arrays or npz_arrays(source.files[0]), writer.folder)


def as_pictures(images: np.ndarray) -> np.ndarray:
    """Height and width last: a square number of pixels becomes a square, and trailing colours come first."""
    side = math.isqrt(images.shape[1])
    if images.ndim == 2 and side > 1 and side**2 == images.shape[1]:
        return images.reshape(-1, side, side)
    if images.ndim == 4 and images.shape[3] <= 4 < images.shape[1]:
        images = np.moveaxis(images, 3, 1)
    return images[:, 0] if images.ndim == 4 and images.shape[1] == 1 else images


def _slabs(labelled: LabelledImages, rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Some of the rows at a time, with their images as they are written."""
    step = chunk_rows(math.prod(labelled.images.shape[1:]))
    for start in range(0, len(rows), step):
        some = rows[start : start + step]
        images = as_pictures(labelled.images[some])
        yield some, images.astype(np.float32, copy=False) if images.dtype.kind == "f" else images


def in_class_order(labels: Any) -> list[str]:
    """The distinct labels: numbers by size, then names."""
    return sorted(
        set(labels), key=lambda label: (0, int(label), label) if re.fullmatch(r"-?\d+", label) else (1, 0, label)
    )


def _splits(labelled: LabelledImages, labels: np.ndarray, config: SnnDataConfig) -> np.ndarray:
    """The file's own splits, and those that it lacks taken from its training images, evenly over the classes."""
    splits = np.full(len(labels), TRAIN) if labelled.splits is None else labelled.splits.copy()
    wanted: dict[Split, float] = {"val": config.val_fraction, "test": config.test_fraction}
    shares = {split: share for split, share in wanted.items() if SPLITS.index(split) not in splits}
    free = np.flatnonzero(splits == TRAIN)
    free = free[np.argsort(labels[free], kind="stable")]
    splits[free] = assign_splits(len(free), shares, ("images", config.split_seed))
    return splits


def write_session(source: Source, config: SnnDataConfig, writer: SessionWriter) -> None:
    """Write `image`, and the texts `label` and `id`, which is the image's place in the file, from 0."""
    labelled = _load(source, config, writer)
    if not math.prod(labelled.images.shape):
        raise InputError(f"{source}: has no images. {FORMATS}")
    everything = np.arange(labelled.images.shape[0])
    if labelled.images.dtype.kind == "f":
        for rows, images in _slabs(labelled, everything):
            if len(broken := rows[~np.isfinite(images.reshape(len(images), -1)).all(axis=1)]):
                raise InputError(
                    f"{source}: image {broken[0] + 1:,} has a missing or infinite pixel. Fill it in, or remove it."
                )
    if labelled.labels is None and not writer.whole:
        raise InputError(f"{source}: has no labels. Save them beside the images, as `labels`.")
    labels = np.full(len(everything), "") if labelled.labels is None else labelled.labels
    classes = in_class_order(labels.tolist())
    if not writer.whole and len(classes) > max(2, len(labels) // 2):
        raise InputError(
            f"{source}: has {len(classes):,} classes for {len(labels):,} images. Check that these are the labels."
        )
    writer.notes += labelled.notes
    writer.info.update(shape=list(as_pictures(labelled.images[everything[:1]]).shape[1:]), classes=classes)
    if labelled.splits is not None and not writer.whole:
        writer.notes.append("The file's own splits are kept. Any that it lacks are taken from its training images.")
    splits = np.full(len(labels), SPLITS.index("test")) if writer.whole else _splits(labelled, labels, config)
    for number, split in enumerate(SPLITS):
        rows = np.flatnonzero(splits == number)
        if split != "train" and not writer.whole:
            # Error bars resample runs of held-out rows, which mustn't each hold one class of a sorted file.
            rows = keyed_generator("order", split).permutation(rows)
        for some, images in _slabs(labelled, rows):
            writer.add(split, id=some.astype(str), image=images, label=labels[some])
