"""Tables in CSV, TSV, Excel and Parquet files, as people and spreadsheets save them, read a block at a time.

Titles, totals, blank rows, comments, repeated headers and a row of units are skipped.
"""

import csv
import io
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from raytrain_neuro.data.files.text import MAX_LINE, MISSING, NumberColumn, labels, open_text
from raytrain_neuro.messages import InputError

SEPARATORS = ("\t", ";", ",", "|", " ")
EXCEL_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
BLOCK_CHARACTERS = 1 << 23
ASIDE = r"(?i)\s*(#($|\s)|(grand )?totals?:?\s*$|```)"
# What a row under the header may say of each column.
OTHER_TIME_UNIT = r"[(\[]?(([mnu\u00b5\u03bc]|milli|micro)s(ec(ond)?s?)?|samples?|frames?|min|h)[)\]]?"
UNIT = re.compile(
    rf"(?i)|-+|[(\[]\D*[)\]]|s(ec(ond)?s?)?|([cmu\u00b5\u03bc]?[mv]|px|deg|rad)(/s)?|hz|%|{OTHER_TIME_UNIT}"
)
NUMBER_LIKE = r"(?i)[\d\s.,'e+(\-\u2212]*\d[.)-]?|nan"
MAX_TITLE_LINES = 200
SUSPECT_ROWS, MAX_ROWS_A_BYTE = 10**7, 20
PLAIN_TYPES = (pa.float64(), pa.int64(), pa.string(), pa.null())
IsHeader = Callable[[Sequence[str]], object]


def relabelled(column: pd.Series, change: Callable[[Any], Sequence[str]]) -> pd.Series:
    """A categorical column with `change` applied to its few distinct values. A missing cell counts as ""."""
    column = column.astype("category")
    codes, names = pd.factorize(np.array(change([*column.cat.categories, ""]), object))
    if np.array_equal(codes, np.arange(len(codes))) and not column.hasnans:
        return column.cat.rename_categories(names[:-1])
    return pd.Series(pd.Categorical.from_codes(codes[column.array.codes], names, validate=False), column.index)


@dataclass(frozen=True)
class Table:
    """Its rows begin after `skipped` lines. Without a header, `names` are "1", "2" and so on.

    Attributes:
        separator: Empty for Parquet.
        sheet, text: A workbook's sheet, and its cells as CSV.
    """

    path: Path
    names: tuple[str, ...] = ()
    separator: str = ""
    skipped: int = 0
    header: bool = True
    sheet: str = ""
    text: str | None = None

    def place(self, line: int) -> str:
        sheet = f", sheet {self.sheet}" if self.sheet else ""
        return f"{self.path}{sheet}, {'line' if self.separator and not sheet else 'row'} {line}"

    def frames(self, numeric: Collection[int] = (), texts: Collection[int] | None = None) -> Iterator[pd.DataFrame]:
        """Blocks of rows, by line and column number: floats for `numeric`, and categorical text for `texts` or all."""
        parsers = {number: self.parser(number) for number in numeric}
        texts = [number for number in range(len(self.names)) if number not in numeric] if texts is None else texts
        for rows in self._text_frames(parsers, texts) if self.separator else self._parquet_frames([*numeric, *texts]):
            columns = {number: parser.parse(rows[number]) for number, parser in parsers.items()}
            if len(rows):
                yield pd.DataFrame(columns | {n: relabelled(rows[n], labels) for n in texts}, rows.index, copy=False)

    def parser(self, column: int) -> NumberColumn:
        return NumberColumn(self.names[column], self.place, semicolons=self.separator == ";")

    def read(self, *, numbers: bool = True) -> pd.DataFrame:
        """The whole table by its names: text, but with `numbers`, floats in each column that has nothing else."""
        if not self.separator and numbers:
            rows = pd.read_parquet(self.path)
            return rows.reset_index(drop=not {*rows.index.names} <= {*self.names} - {*rows}).rename(columns=str)
        rows = pd.concat([*self.frames()] or [pd.DataFrame(columns=range(len(self.names)))]).astype(object)
        for number, cells in rows.items() if numbers else ():
            if (cells.isin(MISSING) | cells.str.fullmatch(NUMBER_LIKE)).all():
                with suppress(InputError):  # Whoever needs numbers from it parses it again, and gets the message.
                    rows[number] = self.parser(number).parse(cells)
        rows.columns = self.names
        return rows.loc[:, ~rows.columns.duplicated() & (rows.columns != "")]

    def count_rows(self, most: int) -> int:
        """Without parsing them, and only until there are more than `most`."""
        if not self.separator:
            return int(pyarrow.parquet.read_metadata(self.path).num_rows)
        lines = -self.skipped
        with self.open() as file:
            while lines <= most and (block := file.read(BLOCK_CHARACTERS)):
                lines += block.count("\n")
        return lines

    def open(self, *, head: bool = False) -> Any:
        return open_text(self.path, head=head) if self.text is None else nullcontext(io.StringIO(self.text))

    def _parquet_frames(self, wanted: list[int]) -> Iterator[pd.DataFrame]:
        first, names = 1, list({self.names[number] for number in wanted})
        with pyarrow.parquet.ParquetFile(self.path, pre_buffer=False, buffer_size=1 << 20) as file:
            for batch in file.iter_batches(1 << 19, columns=names, use_threads=False):
                rows = pd.DataFrame({number: batch[self.names[number]].to_pandas() for number in wanted})
                yield rows.set_axis(rows.index + first)
                first += len(rows)

    def _text_frames(self, parsers: dict[int, NumberColumn], texts: Collection[int]) -> Iterator[pd.DataFrame]:
        line, width = self.skipped + 1, len(self.names)
        with self.open() as file:
            for _ in range(self.skipped):
                file.readline()
            while block := file.read(BLOCK_CHARACTERS) + file.readline():
                if '"' in block and block.count('"') % 2:  # A quoted cell runs on over the next lines.
                    for more in itertools.islice(file, 100):
                        block += more
                        if more.count('"') % 2:
                            break
                as_text = [*texts, *(number for number, parser in parsers.items() if not parser.plain), width]
                rows = self._parse_tidy(block, as_text, parsers) if self.separator != " " else None
                rows = self._parse(block, as_text) if rows is None else rows
                breaks = sum(rows[n].str.count("\n").fillna(0) for n in _worded(rows)) if '"' in block else 0
                rows.index = line + np.arange(len(rows)) + np.asarray(np.cumsum(breaks) - breaks, int)
                line += block.count("\n")
                rows = rows[keep] if not (keep := ~self._skipped_rows(rows)).all() else rows
                if width in rows and len(long := rows.index[~_matching(rows[width], r"\s*$")]):
                    raise InputError(
                        f"{self.place(long[0])}: has more cells than the table's {width} columns. "
                        "If commas are both separators and decimal marks, save it with semicolons."
                    )
                yield rows

    def _parse_tidy(self, block: str, texts: Collection[int], numeric: Collection[int]) -> pd.DataFrame | None:
        """Arrow is three times as quick as pandas, but takes only full rows with nothing between them."""
        if any(mark in block for mark in "\x1a\ufeff") or ('"' in block and ' "' in block):
            return None
        names = [str(number) for number in range(len(self.names))]
        types = {str(n): pa.float64() for n in numeric} | {
            str(n): pa.dictionary(pa.int32(), pa.string()) for n in texts
        }
        try:
            table = pyarrow.csv.read_csv(
                pa.py_buffer(block.encode()),
                pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=5 * len(block)),
                pyarrow.csv.ParseOptions(delimiter=self.separator, newlines_in_values=True, ignore_empty_lines=False),
                pyarrow.csv.ConvertOptions(column_types=types, null_values=MISSING),
            )
        except pa.ArrowInvalid:
            return None
        plain = all(pa.types.is_dictionary(kind) or kind in PLAIN_TYPES for kind in table.schema.types)
        return table.to_pandas(use_threads=False).rename(columns=int) if plain else None

    def _parse(self, block: str, texts: Collection[int]) -> pd.DataFrame:
        """With one spare column. pandas pads short rows to the width of the first, which is ours."""
        columns = range(len(self.names) + 1)
        block = self.separator.join(['""'] * len(columns)) + "\n" + block.replace("\x1a", "").replace("\ufeff", "")
        try:
            return pd.read_csv(
                io.BytesIO(block.encode()),
                sep=r"\s+" if self.separator == " " else self.separator,
                header=None,
                usecols=columns,
                dtype=dict.fromkeys(texts, "category"),
                na_values=dict.fromkeys(set(columns) - set(texts), MISSING),
                keep_default_na=False,
                skipinitialspace=True,
                skip_blank_lines=False,
                low_memory=False,
            ).iloc[1:]
        except pd.errors.ParserError as error:
            raise InputError(f"{self.path}: can't be read ({error}). Look for a quote that isn't closed.") from error

    def _skipped_rows(self, rows: pd.DataFrame) -> np.ndarray:
        skipped = np.ones(len(rows), bool)
        for number in rows:
            skipped &= skipped.any() and _matching(rows[number], r"\s*$")
        if 0 in _worded(rows):
            skipped |= _matching(rows[0], ASIDE, missing=False)
        named = {number: rf"\s*{re.escape(name)}\s*$" for number, name in enumerate(self.names) if name}
        if self.header and set(named) <= set(_worded(rows)):
            skipped |= np.logical_and.reduce([_matching(rows[n], name, missing=False) for n, name in named.items()])
        return skipped


def _worded(rows: pd.DataFrame) -> list[int]:
    return [number for number, kind in rows.dtypes.items() if kind.kind == "O"]


def _matching(column: pd.Series, pattern: str, *, missing: bool = True) -> np.ndarray:
    return np.asarray(column.str.match(pattern, na=missing) if column.dtype.kind == "O" else column.isna(), bool)


def open_tables(path: Path, is_first_row: IsHeader, *, header: bool = True) -> list[Table]:
    """The file's table, or each sheet's, from the first row that `is_first_row` accepts: its `header`, or else data."""
    with path.open("rb") as file:
        parquet = file.read(4) == b"PAR1" or path.suffix.lower() in (".parquet", ".pqt")
    if parquet:
        metadata = pyarrow.parquet.read_metadata(path)
        if metadata.num_rows > max(SUSPECT_ROWS, MAX_ROWS_A_BYTE * path.stat().st_size):
            raise InputError(f"{path}: claims {metadata.num_rows:,} rows, too many for its size. Check it.")
        names = tuple(metadata.schema.to_arrow_schema().names)
        return [Table(path, names)] if is_first_row(names) else []
    tables = _sheets(path) if path.suffix.lower() in EXCEL_SUFFIXES else [Table(path)]
    return [found for table in tables if (found := _from_first_row(table, is_first_row, header))]


def _sheets(path: Path) -> list[Table]:
    from python_calamine import CalamineError

    try:
        sheets = pd.read_excel(path, None, header=None, dtype=object, na_filter=False, engine="calamine")
    except CalamineError as error:
        raise InputError(f"{path}: is truncated or damaged ({error}). Copy or save it again.") from error
    options = {"sep": "\t", "header": False, "index": False, "lineterminator": "\n"}
    return [Table(path, sheet=name, text=cells.to_csv(**options)) for name, cells in sheets.items()]


def _from_first_row(table: Table, is_first_row: IsHeader, header: bool) -> Table | None:
    with table.open(head=True) as file:
        lines = file.read(MAX_LINE // 4).replace("\ufeff", "").split("\n", MAX_TITLE_LINES + 1)[: MAX_TITLE_LINES + 1]
    sniffer = csv.Sniffer()
    sniffer.preferred = list(SEPARATORS)
    for number, (line, following) in enumerate(zip(lines, [*lines[1:], ""], strict=True)):
        if header and not re.search(r"[^\W\d_]", line):  # Sniffing each row of numbers would be slow.
            continue
        with suppress(csv.Error):
            unquoted = re.sub(r'"[^"]*"|\'', "x", line[:10_000])
            separator = sniffer.sniff(unquoted, "".join(SEPARATORS)).delimiter
            cells, after = (_cells(text, separator) for text in (line, following[:100_000]))
            if not any(cells) or not is_first_row(cells):
                continue
            if not header:
                names = tuple(str(n + 1) for n in range(len(cells)))
                return replace(table, names=names, separator=separator, skipped=number, header=False)
            if separator == " " and cells[0] == "#":  # numpy.savetxt comments its header out.
                cells = cells[1:]
            if separator != "," and len(after) == len(cells) + 1 and after[0] == "1" and after[-1]:
                cells = ["", *cells]  # R's write.table gives its row numbers no name.
            if has_units := len(after) == len(cells) and any(after) and all(map(UNIT.fullmatch, after)):
                # A time's unit is read from the end of its name.
                pairs = zip(cells, after, strict=True)
                cells = [
                    f"{name} {unit}" if re.fullmatch(OTHER_TIME_UNIT, unit, re.I) else name for name, unit in pairs
                ]
            return replace(table, names=tuple(cells), separator=separator, skipped=number + 1 + has_units)
    return None


def _cells(line: str, separator: str) -> list[str]:
    line = line.strip() if separator == " " else line
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
