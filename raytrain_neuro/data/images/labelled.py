"""Finds files of labelled images, or simulates some, and writes each as a session."""

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from raytrain_neuro.data.files.archive import StoredArray, npz_arrays
from raytrain_neuro.data.folders import is_litter, search
from raytrain_neuro.data.images.config import LabelledDataConfig, LabelledInfo
from raytrain_neuro.data.images.labelled_files import (
    LabelledImages,
    find_image_table,
    labelled_array_names,
    read_image_table,
    read_labelled_arrays,
)
from raytrain_neuro.data.seeds import keyed_generator
from raytrain_neuro.data.session import SPLITS, Split
from raytrain_neuro.data.session_writer import SessionWriter
from raytrain_neuro.data.source import CheckedSource, Source, idle_keys, idle_split_keys, reading
from raytrain_neuro.data.splits import TEST, TRAIN, stratified_splits
from raytrain_neuro.data.spool import chunk_rows
from raytrain_neuro.messages import InputError

SUFFIX = re.compile(r"\.(npz|[ct]sv(\.gz)?)$", re.IGNORECASE)
FORMATS = "Give an .npz file with images and labels, or a CSV file with a row an image."


class LabelledSource(CheckedSource):
    """With no files and no arrays, the simulated bars."""

    @property
    def table(self) -> Path | None:
        return self.files[0] if self.files and self.files[0].suffix.lower() != ".npz" else None

    def named_arrays(self) -> Mapping[str, np.ndarray | StoredArray]:
        return npz_arrays(self.files[0]) if self.files else self.arrays

    def check(self) -> None:
        with reading(self):
            if self.table:
                find_image_table(self.table)
            else:
                labelled_array_names(self.named_arrays())

    def idle_settings(self) -> Collection[str]:
        assert self.config
        own = labelled_array_names(arrays) if not self.table and (arrays := self.named_arrays()) else ()
        return idle_split_keys(self.config, own) | idle_keys(keep_duplicates=True, label_column=not self.table)


def find_labelled_sources(data: Sequence[Path] | Mapping[str, Any], config: LabelledDataConfig) -> list[Source]:
    """A session for each file, or for each entry of a mapping. With no paths, the simulated one."""
    if isinstance(data, Mapping):
        sources = [LabelledSource(str(name), arrays=_named(given), config=config) for name, given in data.items()]
    elif data:
        files = dict.fromkeys(file for path in data for file in _files(path))
        sources = [LabelledSource(SUFFIX.sub("", file.name), (file,), config=config) for file in files]
    else:
        return [LabelledSource("simulated", config=config)]
    for source in sources:
        if not (source.files and config.skip_bad_files):
            source.check()
    return list(sources)


def _files(path: Path) -> list[Path]:
    if files := [file for _, file in search(path, 1) if SUFFIX.search(file.name) and not is_litter(file.name)]:
        return files
    raise InputError(f"{path}: has no images. {FORMATS}")


def _named(given: Any) -> dict[str, np.ndarray]:
    if isinstance(given, tuple) and len(given) == 2:
        given = {"images": given[0], "labels": given[1]}
    arrays = given if isinstance(given, Mapping) else {"images": given}
    return {str(name): np.asarray(values) for name, values in arrays.items()}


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


def as_pictures(images: np.ndarray) -> np.ndarray:
    """Height and width last: a square number of pixels becomes a square, and trailing colours come first."""
    side = math.isqrt(images.shape[1])
    if images.ndim == 2 and side > 1 and side**2 == images.shape[1]:
        return images.reshape(-1, side, side)
    if images.ndim == 4 and images.shape[3] <= 4 < images.shape[1]:
        images = np.moveaxis(images, 3, 1)
    return images[:, 0] if images.ndim == 4 and images.shape[1] == 1 else images


def in_class_order(labels: Iterable[str]) -> list[str]:
    """The distinct labels: numbers by size, then names."""
    return sorted(
        set(labels), key=lambda label: (0, int(label), label) if re.fullmatch(r"-?\d+", label) else (1, 0, label)
    )


def write_labelled_session(source: Source, config: LabelledDataConfig, writer: SessionWriter) -> None:
    """Write `image`, and the texts `label` and `id`, which is the image's place in the file, from 0."""
    assert isinstance(source, LabelledSource)
    with reading(source):
        if source.table:
            labelled = read_image_table(source.table, config.label_column, writer.folder, labels_optional=writer.whole)
        elif source.files or source.arrays:
            labelled = read_labelled_arrays(source.named_arrays(), writer.folder)
        else:
            labelled = simulated_bars()
        _write_images(labelled, config, writer)


def _write_images(labelled: LabelledImages, config: LabelledDataConfig, writer: SessionWriter) -> None:
    if not math.prod(labelled.images.shape):
        raise InputError(f"has no images. {FORMATS}")
    info, step = LabelledInfo(writer.info), chunk_rows(math.prod(labelled.images.shape[1:]))
    labels = np.full(len(labelled.images), "") if labelled.labels is None else labelled.labels
    info.shape, info.classes = list(as_pictures(labelled.images[:1]).shape[1:]), in_class_order(labels.tolist())
    writer.notes += labelled.notes
    splits = {SPLITS[TEST]: np.arange(len(labels))} if writer.whole else _rows_by_split(labelled, config, writer.notes)
    for split, rows in splits.items():
        for start in range(0, len(rows), step):
            chunk = rows[start : start + step]
            images = as_pictures(labelled.images[chunk])
            if images.dtype.kind == "f":
                images = images.astype(np.float32, copy=False)
                if len(broken := chunk[~np.isfinite(images.reshape(len(images), -1)).all(axis=1)]):
                    raise InputError(
                        f"image {broken[0] + 1:,} has a missing or infinite pixel. Fill it in, or remove it."
                    )
            writer.add(split, id=chunk.astype(str), image=images, label=labels[chunk])


def _rows_by_split(labelled: LabelledImages, config: LabelledDataConfig, notes: list[str]) -> dict[Split, np.ndarray]:
    """The file's own splits, and those that it lacks taken from its training images, evenly over the classes."""
    if (labels := labelled.labels) is None:
        raise InputError("has no labels. Save them beside the images, as `labels`.")
    if (classes := len(np.unique(labels))) > max(2, len(labels) // 2):
        raise InputError(f"has {classes:,} classes for {len(labels):,} images. Check that these are the labels.")
    splits = np.full(len(labels), TRAIN)
    if labelled.splits is not None:
        splits[:] = labelled.splits
        notes.append("The file's own splits are kept. Any that it lacks are taken from its training images.")
    wanted: dict[Split, float] = {"val": config.val_fraction, "test": config.test_fraction}
    shares = {split: share for split, share in wanted.items() if SPLITS.index(split) not in splits}
    free = splits == TRAIN
    splits[free] = stratified_splits(labels[free], shares, ("images", config.split_seed))
    rows = {split: np.flatnonzero(splits == number) for number, split in enumerate(SPLITS)}
    # Error bars resample runs of held-out rows, which mustn't each hold one class of a sorted file.
    return rows | {split: keyed_generator("order", split).permutation(rows[split]) for split in wanted}
