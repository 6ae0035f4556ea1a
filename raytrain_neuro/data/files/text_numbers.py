"""Columns of numbers as text, with a decimal point or comma and any grouping of thousands."""

from collections.abc import Callable
from typing import NoReturn

import numpy as np
import pandas as pd

from raytrain_neuro.messages import InputError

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
