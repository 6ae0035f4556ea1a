"""A MatrixMarket file beside its tables of barcodes and features, as Cell Ranger, STARsolo and GEO have them."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import dropwhile, product
from pathlib import Path
from typing import IO

import numpy as np
import scipy.io
from scipy import sparse

from raytrain_neuro.data.cells.cell_table import FEATURE_TYPES, RNA, UNTYPED, Outline, modality_names, text_array
from raytrain_neuro.data.cells.config import CellDataConfig
from raytrain_neuro.data.files.text import open_bytes, open_text
from raytrain_neuro.data.spool import spans
from raytrain_neuro.messages import InputError

Entries = list[list[str]]
ENDINGS = [f".{kind}{packed}" for kind in ("tsv", "bed", "txt", "csv") for packed in (".gz", "")]
COMMENT = re.compile(r"#|track |browser |sep=")
HEADING = re.compile(r"(?i)((cell|gene|feature|peak|ensembl|barcode|symbol|name|id|index|chr(om)?|seqname)s?[ ._]?)+")
# What R and pandas call columns that have no names.
DEFAULT_HEADING = re.compile(r"x|V\d|\d|")
NAME_HEADING = re.compile(r"(?i).*symbols?|((gene|feature)[ ._]?)?names?")


def matrix_market_outline(path: Path, config: CellDataConfig) -> Outline:
    with _open(path) as file:
        start = file.read(1 << 16)
    shape = scipy.io.mminfo(io.BytesIO(start))[:2]
    paths = _companions(path)
    all_cells, all_features = (_rows(one) for one in paths)
    # A first row is a header only if it reads like one, and the matrix has no row or column for it.
    readings = product((False, True), (all_cells, _body(all_cells)), (all_features, _body(all_features)))
    for transposed, cells, features in readings:
        if (len(features), len(cells)) == (shape[::-1] if transposed else shape):
            break
    else:
        raise InputError(
            f"has a matrix of {shape[1]} cells by {shape[0]} features, but names for {len(all_cells)} by "
            f"{len(all_features)}. Check that {paths[0].name} and {paths[1].name} are this matrix's own, and remove "
            "any title or header lines from them."
        )
    if ambiguous := shape[0] == shape[1] and b"%metadata_json" not in start:
        if not config.matrix_rows:
            raise InputError(
                "is square, so its rows could be the features, as Cell Ranger writes them, or the cells. "
                "Say which with --set data.matrix_rows=features or --set data.matrix_rows=cells."
            )
        transposed = config.matrix_rows == "cells"
    notes = [f"{path.name} is transposed: its rows are read as the cells."] if transposed else []
    cells = _without_row_numbers(cells)
    header = all_features[-len(features) - 1] if len(features) < len(all_features) else []
    ids, names, types = _features(features, header, paths[1], notes)

    def chunks(folder: Path) -> Iterator[sparse.csr_matrix]:
        """The entries may come in any order, so all are loaded first."""
        with _open(path) as file:
            matrix = scipy.io.mmread(file)
        matrix = sparse.csr_matrix(matrix if transposed else matrix.T)
        return (matrix[span] for span in spans(matrix.getnnz(axis=1)))

    barcodes = text_array(row[0] for row in cells)
    return Outline(barcodes, names, types, chunks, feature_ids=ids, companions=paths, ambiguous=ambiguous, notes=notes)


def _companions(matrix: Path) -> tuple[Path, Path]:
    """The barcodes and features beside a matrix. GEO and kallisto put a sample's name in front of all three."""
    stem = matrix.name.removesuffix(".gz").removesuffix(".mtx")
    prefixes = [stem.removesuffix("matrix")] if stem.endswith("matrix") else ["", f"{stem}.", f"{stem}_"]

    def find(*names: str) -> Path:
        paths = [matrix.with_name("".join(parts)) for parts in product(prefixes, names, ENDINGS)]
        # Cell Ranger's own ending goes before a stray features.csv.
        paths.sort(key=lambda path: ".tsv" not in path.suffixes)
        if not (present := [path for path in paths if path.is_file()]):
            raise InputError(f"has no {paths[0].name} beside it. Put the table of its {names[0]} there, by that name.")
        return present[0]

    return find("barcodes"), find("features", "genes", "peaks")


def _open(path: Path) -> IO[bytes]:
    """Decoding is slow, and only a file that an editor has saved in its own encoding or line ends needs it."""
    with open_bytes(path) as file:
        if re.match(rb"%%[\t -~]*\r?\n", file.read(200)):
            return open_bytes(path)
    with open_text(path) as text:
        return io.BytesIO(text.read().replace("\u00a0", " ").encode())


def _rows(path: Path) -> Entries:
    with open_text(path) as file:
        lines = [line for line in file if line.strip()]
    marks = "\t,; " if ".bed" in path.suffixes else "\t,;"
    separator = next((mark for mark in marks if all(mark in line for line in lines[-100:][1:] or lines)), "\t")
    rows = ([cell.strip().strip('"') for cell in row] for row in csv.reader(lines, delimiter=separator))
    return [row for row in rows if any(row)]


def _body(rows: Entries) -> Entries:
    rows = list(dropwhile(lambda row: COMMENT.match(row[0]), rows))
    headed = rows and (any(map(HEADING.fullmatch, rows[0][:2])) or all(map(DEFAULT_HEADING.fullmatch, rows[0])))
    return rows[1:] if headed else rows


def _without_row_numbers(rows: Entries) -> Entries:
    """R and pandas write them unless they are told not to."""
    numbered = any(all(row[1:] and row[0] == str(n) for n, row in enumerate(rows, first)) for first in (0, 1))
    return [row[1:] for row in rows] if numbered else rows


def _features(
    rows: Entries, header: list[str], path: Path, notes: list[str]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Their ids, names and modalities."""
    rows = _without_row_numbers(rows) if header else rows
    width = max(map(len, rows), default=1)
    if width > 2 and set(modality_names(row[0] for row in rows)) <= FEATURE_TYPES:
        rows, header = [row[::-1] for row in rows], header[::-1]
    ids, *others = columns = [text_array(row[min(place, len(row) - 1)] for row in rows) for place in range(width)]
    has_places = width > 2 and all(row[0].startswith("chr") and "".join(row[1:3])[:1].isdigit() for row in rows)
    if re.search(r"peaks\.\w+(\.gz)?$", path.name) or has_places:
        names = text_array(_peak(row, path) for row in rows)
        return names, names, np.full(len(rows), "atac")
    # From the right, because the row names may have no heading.
    named = [one for one, cell in zip(columns[::-1], header[::-1], strict=False) if NAME_HEADING.fullmatch(cell)]
    names = (named or others or columns)[0]
    for place in range(2, width):
        types = modality_names(row[place] if row[place:] else RNA if row[1:] else UNTYPED for row in rows)
        if FEATURE_TYPES & set(modality_names(columns[place])):
            return ids, names, types
    if width == 2 and set(types := modality_names(others[0])) <= FEATURE_TYPES:
        return ids, ids, types
    if width > 2:
        notes.append(f"{path.name} has no column of feature types, such as Gene Expression, so all are read as {RNA}.")
    return ids, names, text_array(RNA if row[1:] else UNTYPED for row in rows)


def _peak(row: list[str], path: Path) -> str:
    """Named as in Cell Ranger's .h5 file. R writes 100000 as 1e+05."""
    try:
        return f"{row[0]}:{float(row[1]):.0f}-{float(row[2]):.0f}" if row[2:] else row[0]
    except ValueError:
        raise InputError(f"{path.name} has the peak {' '.join(row)!r}. Give its start and end as numbers.") from None
