"""The formats of labelled images: named arrays, in an .npz file or in memory, and tables with a row an image."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from raytrain_neuro.data.files.archive import StoredArray
from raytrain_neuro.data.files.tables import Table, open_tables
from raytrain_neuro.data.files.text import MISSING, plain_name
from raytrain_neuro.data.session import SPLITS
from raytrain_neuro.data.spool import SpooledArray, chunk_rows
from raytrain_neuro.messages import InputError, suggest

IMAGE_ARRAYS = ("images", "image", "x", "data")
LABEL_ARRAYS = ("labels", "label", "y", "target", "targets")
SPLIT_WORDS = {"train": ("train",), "val": ("val", "valid", "validation"), "test": ("test",)}
LABEL_COLUMNS = ("label", "labels", "class", "target", "digit", "category", "y")
INDEX_COLUMNS = ("", "unnamed_0", "index", "id", "image_id")
NUMERIC = re.compile(r"[+\-\u2212]?[.,]?\d[\d.,' \u00a0\u202f]*([eE][+-]?\d+)?")
WHOLE = re.compile(r"([+-]?\d+)([.,]0*)?|([+-]?\d\.\d*[eE]\+?\d+)")


@dataclass(frozen=True)
class LabelledImages:
    """(samples, ...) numbers, with (samples,) text labels unless there are none.

    `splits` has each sample's index into SPLITS, where the file says.
    """

    images: np.ndarray | SpooledArray
    labels: np.ndarray | None
    splits: np.ndarray | None = None
    notes: list[str] = field(default_factory=list)


def labelled_array_names(names: Collection[str]) -> dict[str | None, tuple[str, str | None]]:
    """The names of the images and labels, for each split as Keras and MedMNIST save them, or else for None."""
    lower = {name.lower(): name for name in names}

    def find(kinds: tuple[str, ...], words: tuple[str, ...] = ()) -> str | None:
        spellings = [f"{a}_{b}" for kind in kinds for word in words for a, b in ((kind, word), (word, kind))]
        return next((lower[name] for name in spellings or kinds if name in lower), None)

    if images := find(IMAGE_ARRAYS):
        return {None: (images, find(LABEL_ARRAYS))}
    if not any(find(IMAGE_ARRAYS, words) for words in SPLIT_WORDS.values()):
        held = ", ".join(sorted(names)[:10]) or "nothing"
        raise InputError(f"has no array named images, but {held}. Use numpy.savez(file, images=..., labels=...).")
    return {
        split: (images, find(LABEL_ARRAYS, words))
        for split, words in SPLIT_WORDS.items()
        if (images := find(IMAGE_ARRAYS, words))
    }


def read_labelled_arrays(arrays: Mapping[str, np.ndarray | StoredArray], folder: Path) -> LabelledImages:
    """The images go to a temporary file in `folder`."""
    images, parts = SpooledArray(folder), labelled_array_names(arrays)
    labels: list[np.ndarray] = []
    splits: list[np.ndarray] = []
    for split, (image_name, label_name) in parts.items():
        part = arrays[image_name]
        if isinstance(part, StoredArray):
            part.refuse_objects()
        if len(part.shape) < 2 or part.dtype.kind not in "biuf":
            raise InputError(f"{image_name} is {part.dtype} of shape {part.shape}. Save numbers, an image a row.")
        if len(images) and part.shape[1:] != images.shape[1:]:
            raise InputError(f"has images of shapes {images.shape[1:]} and {part.shape[1:]}. Give them one size.")
        rows, step = part.shape[0], chunk_rows(math.prod(part.shape[1:]))
        for start in range(0, rows, step):
            images.append(part[start : start + step])
        splits.append(np.full(rows, SPLITS.index(split or "train")))
        if label_name:
            given = arrays[label_name]
            labels.append(_label_texts(given.load() if isinstance(given, StoredArray) else given))
            if len(labels[-1]) != rows:
                raise InputError(f"has {rows:,} {image_name} but {len(labels[-1]):,} {label_name}. Give one each.")
    return LabelledImages(
        images,
        np.concatenate(labels) if len(labels) == len(parts) else None,
        None if None in parts else np.concatenate(splits),
    )


def _label_texts(labels: np.ndarray) -> np.ndarray:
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


def find_image_table(path: Path) -> Table:
    rows = next(iter(open_tables(path, lambda cells: _is_data(cells) and not _is_numbered(cells), header=False)), None)
    if rows is None:
        raise InputError(f"{path}: has no rows of numbers. Give a row an image, with its pixels and its label.")

    def is_header(cells: Sequence[str]) -> bool:
        return abs(len(cells) - len(rows.names)) <= 1 and sum(map(bool, cells)) >= max(2, len(cells) - 2)

    headed = next(iter(open_tables(path, is_header)), None)
    # A title of a few words can look like the header of a narrow table, but has another separator.
    if headed and headed.skipped <= rows.skipped and headed.separator == rows.separator:
        return replace(
            headed, names=(headed.names + ("",) * len(rows.names))[: max(len(headed.names), len(rows.names))]
        )
    return rows


def read_image_table(
    path: Path, label_column: str | None, folder: Path, *, labels_optional: bool = False
) -> LabelledImages:
    """The images go to temporary files in `folder`.

    With `labels_optional`, a table with just enough columns for a square image has no labels.
    """
    table = find_image_table(path)
    first = next(table.frames())
    blank = {column for column, cells in first.items() if (cells == "").all()}
    columns = [column for column in range(len(table.names)) if column not in blank]
    if table.header and plain_name(table.names[columns[0]]) in set(INDEX_COLUMNS) - {label_column}:
        columns = columns[1:]
    label = _label_column(table, columns, label_column, labels_optional)
    remarks = [
        column
        for column in columns
        if column != label
        and not any(NUMERIC.fullmatch(cell) or cell.lower() == "nan" for cell in first[column].iloc[:100])
    ]
    notes = [f"Column {table.names[column]!r} is left out, because it holds text." for column in remarks]
    pixels = [column for column in columns if column not in (label, *remarks)]
    images, labels = SpooledArray(folder), []
    for batch in table.frames(pixels, [] if label is None else [label]):
        images.append(_narrowed(batch[pixels].to_numpy()))
        labels += [] if label is None else [_label(cell) for cell in batch[label]]
    missing = set(MISSING) - {"None", "nan", "NaN"}
    if (row := next((row for row, text in enumerate(labels, 1) if text in missing), None)) is not None:
        raise InputError(f"{path}: image {row:,} has no label. Give it one, or delete its row.")
    if label is None:
        return LabelledImages(images, None, notes=notes)
    where = repr(table.names[label]) if table.header else f"{label + 1} of {len(columns)}"
    notes.append(f"The labels are read from column {where}.")
    return LabelledImages(images, np.array(labels), notes=notes)


def _is_data(cells: Sequence[str]) -> bool:
    numbers = sum(bool(NUMERIC.fullmatch(cell)) for cell in cells)
    return numbers >= 2 and numbers > 0.6 * sum(map(bool, cells))


def _is_numbered(cells: Sequence[str]) -> bool:
    """pandas names unnamed columns 0, 1, 2 and so on."""
    numbers = [cell for cell in cells if NUMERIC.fullmatch(cell)]
    return len(numbers) > 3 and any(numbers == list(map(str, range(first, first + len(numbers)))) for first in (0, 1))


def _narrowed(pixels: np.ndarray) -> np.ndarray:
    """Bytes, if they hold every value."""
    fits = ((pixels >= 0) & (pixels < 256) & (pixels == pixels.round())).all()
    return pixels.astype(np.uint8 if fits else np.float32, order="C")


def _label(cell: str) -> str:
    whole = WHOLE.fullmatch(cell)
    if whole and (whole[1] or float(cell).is_integer()):
        return str(int(whole[1] or float(cell)))
    return cell


def _could_be_labels(cells: Sequence[str]) -> bool:
    """Names or whole numbers, that vary and recur. A corner pixel is nearly always blank, or has many values."""
    labels, counts = np.unique([_label(cell) for cell in cells], return_counts=True)
    fractions = any(NUMERIC.fullmatch(label) and not WHOLE.fullmatch(label) for label in labels)
    return not fractions and 1 < len(labels) <= max(2, len(cells) // 2) and counts.max() < 0.95 * len(cells)


def _label_column(table: Table, columns: list[int], wanted: str | None, optional: bool) -> int | None:
    names = {plain_name(table.names[column]): column for column in columns}
    ends = {"first": columns[0], "last": columns[-1]}
    is_square = math.isqrt(len(columns)) ** 2 == len(columns)
    if wanted:
        if optional and is_square and plain_name(wanted) not in names:
            return None
        if plain_name(wanted) not in names | ends:
            known = suggest(wanted, [*ends, *(names if table.header else ())])
            raise InputError(f"{table.path}: has no column {wanted!r} (data.label_column). {known}")
        return (ends | names)[plain_name(wanted)]
    if named := [names[name] for name in LABEL_COLUMNS if name in names]:
        return named[0]
    if optional and is_square:
        return None
    cells: dict[int, list[str]] = {column: [] for column in ends.values()}
    for batch in table.frames(texts=list(cells)):
        for column, seen in cells.items():
            seen += batch[column].tolist()
    worded = [column for column, seen in cells.items() if not any(NUMERIC.fullmatch(cell) for cell in seen)]
    likely = worded or [column for column, seen in cells.items() if _could_be_labels(seen)]
    if len(likely) != 1:
        raise InputError(
            f"{table.path}: {'either' if likely else 'neither'} of the first and last columns looks like the labels. "
            "Say which with --set data.label_column=first, last or a column's name."
        )
    return likely[0]
