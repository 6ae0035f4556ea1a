"""Images and their labels in a CSV or TSV file: a row an image, with or without a header."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from raytrain_neuro.data.files.spelling import plain_name
from raytrain_neuro.data.files.tables import Table, open_tables
from raytrain_neuro.data.files.text_numbers import MISSING
from raytrain_neuro.data.images.labelled_arrays import LabelledImages
from raytrain_neuro.data.spool import SpooledArray
from raytrain_neuro.messages import InputError, suggest

LABEL_NAMES = ("label", "labels", "class", "target", "digit", "category", "y")
INDEX_NAMES = ("", "unnamed_0", "index", "id", "image_id")
NUMERIC = re.compile(r"[+\-\u2212]?[.,]?\d[\d.,' \u00a0\u202f]*([eE][+-]?\d+)?")
WHOLE = re.compile(r"([+-]?\d+)([.,]0*)?|([+-]?\d\.\d*[eE]\+?\d+)")


def _is_data(cells: Sequence[str]) -> bool:
    numbers = sum(bool(NUMERIC.fullmatch(cell)) for cell in cells)
    return numbers >= 2 and numbers > 0.6 * sum(map(bool, cells))


def _is_numbered(cells: Sequence[str]) -> bool:
    """pandas names unnamed columns 0, 1, 2 and so on."""
    numbers = [cell for cell in cells if NUMERIC.fullmatch(cell)]
    return len(numbers) > 3 and any(numbers == list(map(str, range(first, first + len(numbers)))) for first in (0, 1))


def find_table(path: Path) -> Table:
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
    if named := [names[name] for name in LABEL_NAMES if name in names]:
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


def read_table(path: Path, label_column: str | None, folder: Path, *, labels_optional: bool = False) -> LabelledImages:
    """The images go to temporary files in `folder`.

    With `labels_optional`, a table with just enough columns for a square image has no labels.
    """
    table = find_table(path)
    first = next(table.frames())
    blank = {column for column, cells in first.items() if (cells == "").all()}
    columns = [column for column in range(len(table.names)) if column not in blank]
    if table.header and plain_name(table.names[columns[0]]) in set(INDEX_NAMES) - {label_column}:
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
