"""Ids and names as text, however a file stores or a person types them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping

import numpy as np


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
