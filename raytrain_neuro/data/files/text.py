"""Text as editors, spreadsheets and people write it: its encodings, its names and its numbers."""

import functools
import gzip
import io
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NoReturn

import chardet
import numpy as np
import pandas as pd

from raytrain_neuro.messages import InputError

ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
MAX_LINE = 1 << 22
MAX_GZIP_RATIO = 150


def open_bytes(path: Path) -> Any:
    """Unpacked by its content, because browsers unpack downloads and leave the name as it was."""
    with path.open("rb") as file:
        packed = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if packed else path.open("rb")


@functools.lru_cache(64)
def _encoding(path: Path, size: int, modified: int, head: bool) -> str:
    """Also checks the limits, since a file's only accent may be anywhere in it."""
    sample = b""
    with open_bytes(path) as file:
        while not (head and sample) and (block := file.read(MAX_LINE)):
            if file.tell() > 2 * MAX_LINE + MAX_GZIP_RATIO * size:
                raise InputError(f"{path}: unpacks to over {MAX_GZIP_RATIO} times its size. Unpack it first.")
            if len(block) == MAX_LINE and b"\n" not in block and b"\r" not in block:
                raise InputError(f"{path}: has a line of over {MAX_LINE:,} characters. Check that it is text.")
            if not sample or (sample.isascii() and not block.isascii()):
                sample = block
    return chardet.detect(sample, max_bytes=MAX_LINE, include_encodings=ENCODINGS)["encoding"] or "utf-8"


@contextmanager
def open_text(path: Path, *, head: bool = False) -> Iterator[IO[str]]:
    """Every line end reads as a newline. `head` promises to read only the start, and opens a long file sooner."""
    try:
        encoding = _encoding(path, path.stat().st_size, path.stat().st_mtime_ns, head)
        with io.TextIOWrapper(open_bytes(path), encoding, errors="replace") as text:
            yield text
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: can't be read ({getattr(error, 'strerror', None) or error}).") from error


def labels(values: object) -> list[str]:
    """An array's values as text: bytes are decoded, 3.0 is "3", and NaN is ""."""
    return [_label(value) for value in np.asarray(values).reshape(-1).tolist()]


def _label(value: object) -> str:
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if value is None or (isinstance(value, float) and value != value):
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def cell_label(cell: str) -> str:
    """An id from a table, where a spreadsheet or numpy may have written 7 as 7.0, 7,00 or 7.0e+00."""
    if re.fullmatch(r"-?\d+[.,](\d*[eE]\+?\d\d?|0{1,2}|0{4,})", cell):
        return _label(float(cell.replace(",", ".")))
    return cell


def folded(label: str) -> str:
    """What all spellings of a label share, whatever their case, spacing, Unicode form or final full stop."""
    if label.isascii() and label.isalnum():
        return label.lower()
    words = unicodedata.normalize("NFKC", label).replace("\0", "").casefold().split()
    return " ".join(words).rstrip(".")


def usual_spellings(uses: Mapping[str, int]) -> dict[str, str]:
    """The commonest spelling of each label, by its folded form."""
    return {folded(label): label for label, _ in reversed(Counter(dict(sorted(uses.items()))).most_common())}


def plain_name(text: str) -> str:
    """A column name without case, spaces or punctuation: " Spike Time (s)" is "spike_time_s"."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z][a-z]|ID|[XYZ]$)", " ", unicodedata.normalize("NFKC", text[:100]))
    return "_".join(re.findall(r"[^\W_]+", words.lower()))


MISSING = ["", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None", "nan", "NaN"]


class NumberColumn:
    """Parses one column's blocks in turn. It remembers the decimal mark, which can't change part-way.

    Args:
        place: Gives the start of a message about a line.
        semicolons: Tables with them come from places where points group thousands.
    """

    def __init__(self, name: str, place: Callable[[int], str], *, semicolons: bool = False) -> None:
        self._name, self._place, self._semicolons = name, place, semicolons
        self._mark: str | None = None

    @property
    def plain(self) -> bool:
        """Whether a cell that looks like a number to pandas is that number."""
        return self._mark == "." or not (self._mark or self._semicolons)

    def parse(self, cells: pd.Series) -> np.ndarray:
        """float64 values, with NaN for a missing one. The index has the line numbers."""
        if cells.dtype.kind == "m":
            return cells.to_numpy() / np.timedelta64(1, "s")
        if cells.dtype.kind in "iuf":
            values = cells.to_numpy(np.float64)
            self._mark = self._mark or ("." if (values > np.floor(values)).any() else None)
            return values
        cells = cells.astype("string[pyarrow]").fillna("").str.strip()
        plain = cells.mask(cells.isin(MISSING), "nan").str.replace("\u2212", "-")
        plain = plain.mask(plain.str.match("[+-]?\\d{1,3}([ '\u00a0\u202f\u2009\u2019]\\d{3})+([.,]|$)"), _ungrouped)
        self._mark = self._mark or self._decimal_mark(plain)
        if mark := self._mark:
            group = "," if mark == "." else "."
            grouped = plain.str.fullmatch(rf"[+-]?[1-9]\d{{0,2}}([{group}]\d{{3}})+([{mark}]\d*)?")
            if len(stray := cells[plain.str.contains(group, regex=False) & ~grouped]):
                self._refuse(stray, f"but other cells use {mark!r} as the decimal mark. Use one throughout")
            plain = plain.str.replace(group, "").str.replace(mark, ".")
        if len(odd := cells[~plain.str.fullmatch(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|nan|inf|infinity)", False)]):
            self._refuse(odd, "which isn't a number. Correct it, or delete the row")
        return plain.astype("float64[pyarrow]").to_numpy(np.float64, na_value=np.nan)

    def _decimal_mark(self, cells: pd.Series) -> str | None:
        """The mark that some cell proves, as 0,5 or 1.234.567 do and 1,234 doesn't. None if no cell has either."""
        unsure = cells.str.fullmatch(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
        for proof in cells[cells.str.fullmatch(r"[+-]?[\d.,]*[.,]\d*([eE][+-]?\d+)?") & ~unsure][:1]:
            last = proof[max(proof.rfind("."), proof.rfind(","))]
            return last if proof.count(last) == 1 else {".": ",", ",": "."}[last]
        if len(either := cells[unsure & (cells.str.contains(",") | self._semicolons)]):
            self._refuse(either, "which may be thousands or decimals. Save it as CSV with decimal points, ungrouped")
        return "." if unsure.any() else None

    def _refuse(self, cells: pd.Series, problem: str) -> NoReturn:
        cell = cells.iloc[0][:60]
        raise InputError(f"{self._place(cells.index[0])}: the column {self._name!r} has {cell!r}, {problem}.")


def _ungrouped(cells: pd.Series) -> pd.Series:
    return cells.str.replace("[ '\u00a0\u202f\u2009\u2019]", "", regex=True)
