"""CSV and TSV files as people and spreadsheets save them, read a block at a time.

The encoding, separator and line ends are worked out.
Titles, totals, blank rows, comments and repeated headers are skipped.
"""

import codecs
import csv
import gzip
import io
import itertools
import os
import re
import unicodedata
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from raytrain_neuro.errors import InputError

SEPARATORS = ("\t", ";", ",", "|", " ")
BLOCK_CHARACTERS = 1 << 22
MAX_LINE = 1 << 22
ASIDE = r"(?i)^(#($|\s)|(grand )?totals?:?$)"
MAX_TITLE_LINES = 200
MAX_GZIP_RATIO = 150


def _as_windows_text(error: UnicodeError) -> tuple[str, int]:
    """Bytes that aren't UTF-8 are most likely in Excel's default encoding on Windows."""
    if not isinstance(error, UnicodeDecodeError):
        raise error
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("raytrain-neuro-windows", _as_windows_text)


def plain_name(text: str) -> str:
    """A column name without case, spaces or punctuation: " Spike Time (s)" is "spike_time_s"."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z][a-z]|ID)", " ", unicodedata.normalize("NFKC", text))
    return "_".join(re.findall(r"[^\W_]+", words.lower()))


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """A text file, gzipped or not, in UTF-8, UTF-16, UTF-32 or Windows-1252, with every line end as a newline."""
    try:
        with path.open("rb") as file:
            zipped = file.peek(2)[:2] == b"\x1f\x8b"
            stream = gzip.GzipFile(fileobj=file) if zipped else file
            with io.TextIOWrapper(stream, _encoding(stream.peek(4)[:4]), errors="raytrain-neuro-windows") as text:
                yield text
    except (OSError, EOFError, zlib.error, csv.Error) as error:
        raise InputError(f"{path}: can't be read ({getattr(error, 'strerror', None) or error}).") from error


def _encoding(start: bytes) -> str:
    if start in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        return "utf-32"
    if start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return "utf-16"
    return "utf-16-le" if start[1::2] == b"\0\0" else "utf-16-be" if start[::2] == b"\0\0" else "utf-8-sig"


def _rows(text: str, separator: str) -> Iterator[list[str]]:
    lines = map(str.strip, text.replace("\t", " ").split("\n")) if separator == " " else io.StringIO(text)
    for row in csv.reader(lines, delimiter=separator, skipinitialspace=True):
        yield [cell.strip() for cell in row]


@dataclass(frozen=True)
class TextTable:
    """A table whose rows begin after `skipped` lines. Without a header, `names` are "1", "2" and so on."""

    path: Path
    separator: str
    names: tuple[str, ...]
    skipped: int
    header: bool = True

    def batches(self) -> Iterator[list[pa.Array]]:
        """Every column as trimmed text, some thousands of rows at a time. A missing cell is ""."""
        for block in self._blocks():
            columns = [pc.utf8_trim_whitespace(column) for column in self._parse(block)]
            skip = reduce(pc.and_, [pc.equal(column, "") for column in columns])
            skip = pc.or_(skip, pc.match_substring_regex(columns[0], ASIDE))
            if self.header:
                repeats = [pc.equal(column, name) for column, name in zip(columns, self.names, strict=True) if name]
                skip = pc.or_(skip, reduce(pc.and_, repeats))
            if not pc.all(skip).as_py() and len(skip):
                yield [column.filter(pc.invert(skip)) for column in columns] if pc.any(skip).as_py() else columns

    def read(self, *, limit: int = 1_000_000) -> list[list[str]]:
        """Every column of a small table, of at most `limit` rows."""
        columns: list[list[str]] = [[] for _ in self.names]
        for batch in self.batches():
            if len(columns[0]) + len(batch[0]) > limit:
                raise InputError(f"{self.path}: has more rows than the limit of {limit:,}. Check that it is right.")
            for column, cells in zip(columns, batch, strict=True):
                column += cells.to_pylist()
        return columns

    def place(self, cell: str) -> str:
        """The file and the first line with this cell, to begin a message."""
        with open_text(self.path) as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE), ""), 1):
                if number > self.skipped and cell in line and cell in next(_rows(line, self.separator), []):
                    return f"{self.path}, line {number}"
        return str(self.path)

    def _blocks(self) -> Iterator[str]:
        characters = 0
        with open_text(self.path) as file:
            for _ in range(self.skipped):
                file.readline(MAX_LINE)
            while block := file.read(BLOCK_CHARACTERS):
                rest = file.readline(MAX_LINE)
                if len(rest) == MAX_LINE:
                    raise InputError(f"{self.path}: has a line of over {MAX_LINE:,} characters. Check that it is text.")
                block += rest
                if block.count('"') % 2:  # A quoted cell may run on over the next lines.
                    for line in itertools.islice(iter(lambda: file.readline(1 << 16), ""), 100):
                        block += line
                        if line.count('"') % 2:
                            break
                characters += len(block)
                if characters > BLOCK_CHARACTERS * 2 + MAX_GZIP_RATIO * os.lseek(file.fileno(), 0, os.SEEK_CUR):
                    raise InputError(f"{self.path}: unpacks to over {MAX_GZIP_RATIO} times its size. Unpack it first.")
                yield block.replace("\x1a", "").replace("\ufeff", "")

    def _parse(self, block: str) -> list[pa.Array]:
        if self.separator != " " and f'{self.separator} "' not in block:
            names = [str(number) for number in range(len(self.names))]
            try:
                table = pyarrow.csv.read_csv(
                    pa.py_buffer(block.encode()),
                    pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=8 * BLOCK_CHARACTERS),
                    pyarrow.csv.ParseOptions(delimiter=self.separator, newlines_in_values=True),
                    pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
                )
                return [column.combine_chunks() for column in table.columns]
            except pa.ArrowInvalid:
                pass  # Its rows are uneven, which only the slower parser can mend.
        try:
            rows = [self._fit(row) for row in _rows(block, self.separator) if row and row[0][:2] not in ("#", "# ")]
        except csv.Error as error:
            raise InputError(f"{self.path}: can't be read ({error}). Look for a quote that isn't closed.") from error
        return [pa.array([row[column] for row in rows], pa.string()) for column in range(len(self.names))]

    def _fit(self, row: list[str]) -> list[str]:
        if any(row[len(self.names) :]):
            raise InputError(
                f"{self.path}: the row {self.separator.join(row)[:80]!r} has {len(row)} cells, but the table has "
                f"{len(self.names)} columns. If commas are both separators and decimal marks, save it with semicolons."
            )
        return row + [""] * (len(self.names) - len(row))


def open_table(path: Path, is_first_row: Callable[[Sequence[str]], bool], *, header: bool = True) -> TextTable | None:
    """The table from the first row that `is_first_row` accepts, or None. That row is its `header`, or else data."""
    with open_text(path) as file:
        text = file.read(MAX_LINE)
    lines = text.replace("\ufeff", "").split("\n", MAX_TITLE_LINES + 1)[: MAX_TITLE_LINES + 1]
    for number, line in enumerate(lines):
        present = [separator for separator in SEPARATORS[:-1] if separator in line]
        for separator in present or [" "]:
            cells, following = (_first_row(lines[start:], separator) for start in (number, number + 1))
            if not line.strip() or not is_first_row(cells):
                continue
            if not header:
                return TextTable(path, separator, tuple(str(n + 1) for n in range(len(cells))), number, header=False)
            if separator == " " and cells[0] == "#":  # numpy.savetxt comments its header out.
                cells = cells[1:]
            if separator != "," and len(following) == len(cells) + 1 and following[0] == "1" and following[-1]:
                cells = ["", *cells]  # R's write.table gives its row numbers no name.
            return TextTable(path, separator, tuple(cells), number + 1)
    return None


def _first_row(lines: list[str], separator: str) -> list[str]:
    try:
        return next(_rows(lines[0], separator), []) if lines else []
    except csv.Error:
        return []
