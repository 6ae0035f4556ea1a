"""Finds the columns of a spike table by their names, and reads them from text or Parquet."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from raytrain_neuro.data.readers.text_numbers import NumberColumn
from raytrain_neuro.data.readers.text_table import TextTable, open_table, plain_name
from raytrain_neuro.data.spikes import choices
from raytrain_neuro.data.spikes.config import TimeUnit
from raytrain_neuro.data.spikes.sources import NotSpikesError
from raytrain_neuro.data.spikes.spelling import cell_label, labels
from raytrain_neuro.data.spikes.times import CHUNK_SPIKES
from raytrain_neuro.errors import InputError

MAX_PARQUET_ROWS = 10**10
SUSPECT_ROWS, MAX_ROWS_A_BYTE = 10**7, 20
TIME_UNITS: dict[TimeUnit, str] = {
    "s": "s|secs?|seconds?",
    "ms": "ms|msecs?|milliseconds?",
    "us": "[u\u03bc]s|[u\u03bc]secs?|microseconds?",
    "samples": "samples?(_index|_number)?|frames?",
}
TIME = r"(spikes?_?)?(times?|time_?stamps?|ts?)"
NUMBERED = r"s?(_?(ids?|index|idx|number|num|no|name))?"
# For each role, patterns from the most to the least telling.
ROLES = {
    "time": [
        rf"{TIME}(_?(in_)?({'|'.join(TIME_UNITS.values())}))?",
        rf"(spikes?_)?({TIME_UNITS['samples']}|seconds|ms)",
        rf"{TIME}_(min|minutes|h|hours|ns)",
    ],
    "unit": [rf"(spikes?_)?{name}{NUMBERED}" for name in ("unit", "cluster", "neuron", "cell")]
    + ["senders?|node_ids?"],
    "session": [f"session{NUMBERED}", f"recording{NUMBERED}|eid"],
    "subject": [f"(subject|animal|mouse|rat|monkey){NUMBERED}"],
    "trial": [f"trial{NUMBERED}"],
    "site": [f"{name}{NUMBERED}" for name in ("probe", "tetrode", "shank", "electrode", "(channel|chan|ch)")],
    "quality": ["quality|unit_quality|ks_?label"],
}


def _matches(names: Sequence[str], role: str) -> list[int]:
    plain = [plain_name(name[:100]) for name in names]
    for pattern in ROLES[role]:
        if found := [number for number, name in enumerate(plain) if re.fullmatch(pattern, name)]:
            return found
    return []


def _is_header(cells: Sequence[str]) -> bool:
    return bool(len(cells) < 1000 and _matches(cells, "time") and _matches(cells, "unit"))


@dataclass(frozen=True)
class SpikeColumns:
    """A table with a row a spike. `roles` has the number of its "time" and "unit" columns, and of any others."""

    path: Path
    text: TextTable | None
    names: Sequence[str]
    roles: dict[str, int]

    @property
    def time_unit(self) -> TimeUnit | None:
        """The unit that the time column's name gives, as "time_ms" does."""
        name = plain_name(self.names[self.roles["time"]])
        rest = re.sub(rf"^{TIME}(_|$)(in_)?|^spikes?_|^time(?=ms$)", "", name)
        return next((unit for unit, pattern in TIME_UNITS.items() if re.fullmatch(pattern, rest)), None)

    def batches(self, roles: Sequence[str]) -> Iterator[tuple[np.ndarray, np.ndarray, list[tuple[str, ...]]]]:
        """For some rows at a time: their times, their indices into a list of distinct labels in `roles`, and it."""
        numbers = NumberColumn(self.text, self.roles["time"]) if self.text else None
        for columns in self._columns(["time", *roles]):
            times = numbers.parse(columns["time"]) if numbers else _parquet_times(columns["time"])
            index, keys = np.zeros(len(times), np.int64), [tuple[str, ...]()]
            for role in roles:
                if role not in columns:
                    keys = [(*key, "") for key in keys]
                    continue
                coded = pc.dictionary_encode(columns[role], null_encoding="encode")
                values = [cell_label(value) for value in labels(np.array(coded.dictionary.to_pylist(), object))]
                pairs = pc.dictionary_encode(pa.array(index * len(values) + coded.indices.to_numpy()))
                index = pairs.indices.to_numpy().astype(np.int64)
                keys = [
                    (*keys[pair // len(values)], values[pair % len(values)]) for pair in pairs.dictionary.to_pylist()
                ]
            yield times, index, keys

    def _columns(self, roles: list[str]) -> Iterator[dict[str, pa.Array]]:
        present = {role: self.roles[role] for role in roles if role in self.roles}
        if self.text:
            for cells in self.text.batches():
                yield {role: cells[number] for role, number in present.items()}
            return
        with pyarrow.parquet.ParquetFile(self.path, pre_buffer=False, buffer_size=1 << 20) as file:
            names = {role: self.names[number] for role, number in present.items()}
            for batch in file.iter_batches(CHUNK_SPIKES, columns=list(set(names.values())), use_threads=False):
                plain = {role: batch[name] for role, name in names.items()}
                yield {
                    role: column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
                    for role, column in plain.items()
                }


def _parquet_times(column: pa.Array) -> np.ndarray:
    if pa.types.is_duration(column.type):
        return column.to_numpy(zero_copy_only=False) / np.timedelta64(1, "s")
    try:
        return np.asarray(column.cast(pa.float64(), safe=False))
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise InputError(f"its times are of type {column.type}. Save one number a row, in seconds.") from error


def open_columns(path: Path, region_column: str | None) -> SpikeColumns:
    with path.open("rb") as file:
        start = file.read(4)
    if not start:
        raise InputError("is empty. Copy or save it again.")
    text = None
    if start == b"PAR1" or path.suffix.lower() in (".parquet", ".pqt"):
        metadata = pyarrow.parquet.read_metadata(path)
        if metadata.num_rows > min(MAX_PARQUET_ROWS, max(SUSPECT_ROWS, MAX_ROWS_A_BYTE * path.stat().st_size)):
            raise InputError(f"claims {metadata.num_rows:,} rows, too many for its size. Check that it is right.")
        names = metadata.schema.to_arrow_schema().names
    else:
        text = open_table(path, _is_header)
        names = text.names if text else []
    if not _is_header(names):
        raise NotSpikesError("has no header with a time and a unit column. Name them `time` (in seconds) and `unit`.")
    roles = {}
    for role in ROLES:
        found = _matches(names, role)
        if role == "time" and len(found) > 1:
            found = [
                number for number in found if re.search(f"_({TIME_UNITS['s']})$", plain_name(names[number]))
            ] or found
        if len(found) > 1 and (role == "time" or len({plain_name(names[number]) for number in found}) == 1):
            raise InputError(f"{' and '.join(repr(names[n]) for n in found)} could each be the {role}. Rename one.")
        if found:
            roles[role] = found[0]
    if re.fullmatch(ROLES["time"][-1], plain_name(names[roles["time"]])):
        raise InputError(f"the unit of {names[roles['time']]!r} isn't read. Give times in s, ms, us or samples.")
    if region := choices.region_column(names, region_column):
        roles["region"] = list(names).index(region)
    return SpikeColumns(path, text, names, roles)
