"""Columns of numbers as text, with a decimal point or comma and any grouping of thousands."""

from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raytrain_neuro.data.readers.text_table import TextTable
from raytrain_neuro.errors import InputError

MISSING = pa.array(["", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None"])
NUMBER = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|nan|inf|infinity)$"


def _first(cells: pa.Array, chosen: pa.Array) -> str | None:
    index = pc.index(chosen, True).as_py()
    return None if index < 0 else str(cells[index].as_py())


def _grouped(group: str, decimal: str) -> str:
    return rf"^[+-]?[1-9]\d{{0,2}}([{group}]\d{{3}})+([{decimal}]\d*)?$"


class NumberColumn:
    """Parses one column's batches in turn. It remembers the decimal mark, which can't change part-way."""

    def __init__(self, table: TextTable, column: int) -> None:
        self._table = table
        self._name = table.names[column]
        self._mark: str | None = None

    def parse(self, cells: pa.Array) -> np.ndarray:
        """float64 values, with NaN for a missing one."""
        if self._mark == ".":
            try:
                return np.asarray(cells.cast(pa.float64()))
            except pa.ArrowInvalid:
                pass
        plain = pc.if_else(pc.is_in(cells, MISSING), "nan", pc.replace_substring(cells, "\u2212", "-"))
        plain = pc.replace_substring_regex(plain, "(\\d)[ '\u00a0\u202f\u2009\u2019](\\d{3})", r"\1\2")
        plain = pc.replace_substring_regex(plain, "(\\d{4})[ '\u00a0\u202f\u2009\u2019](\\d{3})", r"\1\2")
        self._mark = self._mark or self._decimal_mark(plain)
        if self._mark:
            group = "," if self._mark == "." else "."
            has_group = pc.match_substring(plain, group)
            if pc.any(has_group).as_py():
                stray = pc.and_not(has_group, pc.match_substring_regex(plain, _grouped(group, self._mark)))
                if (cell := _first(cells, stray)) is not None:
                    self._refuse(cell, f"but other cells use {self._mark!r} as the decimal mark. Use one throughout")
            plain = pc.replace_substring(pc.replace_substring(plain, group, ""), self._mark, ".")
        try:
            return np.asarray(plain.cast(pa.float64()))
        except pa.ArrowInvalid:
            odd = _first(cells, pc.invert(pc.match_substring_regex(plain, NUMBER)))
            self._refuse(odd or "", "which isn't a number. Correct it, or delete the row")

    def _decimal_mark(self, cells: pa.Array) -> str | None:
        """The mark that some cell proves, as 0,5 or 1.234.567 do and 1,234 doesn't. None if no cell has either."""
        unsure = pc.match_substring_regex(cells, r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$")
        marked = pc.match_substring_regex(cells, r"^[+-]?[\d.,]*[.,]\d*([eE][+-]?\d+)?$")
        if proof := _first(cells, pc.and_not(marked, unsure)):
            last = proof[max(proof.rfind("."), proof.rfind(","))]
            return last if proof.count(last) == 1 else {".": ",", ",": "."}[last]
        cell = _first(cells, pc.and_(unsure, pc.match_substring(cells, ",")))
        if cell is None and self._table.separator == ";":  # Semicolons come from places where points group thousands.
            cell = _first(cells, unsure)
        if cell is not None:
            self._refuse(
                cell, "which may be thousands or decimals. Save it with decimal points and no grouping, as CSV"
            )
        return "." if pc.any(unsure).as_py() else None

    def _refuse(self, cell: str, problem: str) -> NoReturn:
        raise InputError(f"{self._table.place(cell)}: the column {self._name!r} has {cell[:60]!r}, {problem}.")
