"""What a run had in each split of each recording, in a form by which the recording is known again."""

import hashlib
import io
import json
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from raytrain_neuro.data.seeds import keyed_seed
from raytrain_neuro.data.session import Split
from raytrain_neuro.data.storage import Storage
from raytrain_neuro.messages import InputError

# The files with the `Seen` of a cache entry or a run, and with those of a run's ancestors.
SEEN, INHERITED = "splits.npz", "inherited-splits.npz"
DAMAGE = (FileNotFoundError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error)


def units_digest(session: str, unit_ids: Sequence[object]) -> str:
    return str(keyed_seed(session, *map(str, unit_ids))) if len(unit_ids) else ""


@dataclass(frozen=True, eq=False)
class Seen:
    """One session of one run.

    Attributes:
        run, session, digest: The run's name, the session's id, and the hash of its raw data.
        content: Arrays from `spikes.anchors` or `seen_rows`, which don't depend on the file's name or format.
        splits: Of spikes, each split's intervals. Of other data, the numbers of its rows. None if they are lost.
        weights: False where only settings are inherited from the run.
        units: A hash of the session's id and its units' ids.
        same_as: As in `Session`.
    """

    run: str = ""
    session: str = ""
    digest: str = ""
    content: Mapping[str, np.ndarray] = field(default_factory=dict)
    splits: Mapping[Split, np.ndarray] | None = None
    weights: bool = True
    units: str = ""
    same_as: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return f"session {self.session} of the run {self.run}"

    def may_be(self, other: "Seen") -> bool:
        """Whether it is the same file, or has the same name and units where its content is lost."""
        return self.digest == other.digest or (not self.content and bool(self.units) and self.units == other.units)

    def for_settings(self) -> "Seen":
        """Settings are chosen on the validation split alone."""
        splits = {name: part if name == "val" else part[:0] for name, part in (self.splits or {}).items()}
        return replace(self, splits=splits or None, weights=False)


@dataclass(frozen=True)
class Lineage:
    """The `Seen` of some runs, compressed. It is hashed once, and cheap to send to another process."""

    stored: bytes = field(repr=False)

    @classmethod
    def of(cls, sessions: Iterable[Seen], lost: Iterable[str] = ()) -> "Lineage":
        """`lost` names the runs of which nothing is known."""
        about, arrays = [], dict[str, Any]()
        for number, one in enumerate(sessions):
            splits = None if one.splits is None else list(one.splits)
            about.append(vars(one) | {"content": list(one.content), "splits": splits})
            arrays |= {f"{number}/{name}": array for name, array in [*one.content.items(), *(one.splits or {}).items()]}
        index = json.dumps({"sessions": about, "lost": list(lost)}).encode()
        np.savez_compressed(file := io.BytesIO(), index=np.frombuffer(index, np.uint8), **arrays)
        return cls(file.getvalue())

    @classmethod
    def read(cls, file: Storage, digest: str = "") -> "Lineage":
        """Without the `digest` to expect, it is checked by unpacking it."""
        with suppress(*DAMAGE):
            lineage = cls(file.read_bytes())
            if lineage.digest == digest if digest else lineage.sessions:
                return lineage
        problem = "damaged" if file.exists() else "missing"
        raise InputError(f"{file} is {problem}. It says which data has been trained on. Copy it again from the run.")

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.stored).hexdigest()[:24]

    @property
    def sessions(self) -> tuple[Seen, ...]:
        return _unpacked(self)[0]

    @property
    def lost(self) -> list[str]:
        return _unpacked(self)[1]


@lru_cache(maxsize=2)
def _unpacked(lineage: Lineage) -> tuple[tuple[Seen, ...], list[str]]:
    with np.load(io.BytesIO(lineage.stored)) as arrays:
        index = json.loads(arrays["index"].tobytes())
        for number, one in enumerate(index["sessions"]):
            for part in ("content", "splits"):
                one[part] = None if one[part] is None else {name: arrays[f"{number}/{name}"] for name in one[part]}
    return tuple(Seen(**one) for one in index["sessions"]), index["lost"]


class RowIndex:
    """Finds the sessions that share rows with a new one, by one kind of hash. A hash of 0 stands for an empty row."""

    def __init__(self, sessions: Iterable[Seen], kind: str) -> None:
        self._sessions, self._kind = [one for one in sessions if kind in one.content], kind
        hashes = [np.unique(one.content[kind]) for one in self._sessions]
        joined = np.concatenate([np.zeros(0, np.uint64), *hashes])
        order = np.argsort(joined)
        self._hashes, self._owners = joined[order], np.repeat(np.arange(len(hashes)), list(map(len, hashes)))[order]

    def sharing(self, hashes: np.ndarray) -> list[Seen]:
        hashes = hashes[hashes != 0]
        counts = np.bincount(self._owners[equal_places(self._hashes, np.unique(hashes))[1]])
        found = [(self._sessions[owner], counts[owner]) for owner in np.flatnonzero(counts >= 3)]
        return [one for one, count in found if _beyond_chance(count, hashes, one.content[self._kind])]


row_index = lru_cache(maxsize=4)(RowIndex)


def equal_places(ordered: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every pair of a place in `values` and one in `ordered` that hold the same."""
    first = np.searchsorted(ordered, values)
    counts = np.searchsorted(ordered, values, side="right") - first
    own = np.repeat(np.arange(len(values)), counts)
    return own, np.arange(len(own)) + np.repeat(first - np.cumsum(counts) + counts, counts)


def _beyond_chance(shared: int, new: np.ndarray, old: np.ndarray) -> bool:
    """Small rows can be equal by chance, which shows in how often each side repeats its own."""
    sizes = np.array([len(new), np.count_nonzero(old)], float)
    distinct = np.array([len(np.unique(new)), len(np.unique(old[old != 0]))])
    chance = 2 * (np.sum(sizes - distinct) + 1) * sizes.prod() / np.sum(sizes**2)
    return bool((2 * distinct >= sizes).all() and shared >= min(3 + 6 * chance, 0.9 * distinct.min()))
