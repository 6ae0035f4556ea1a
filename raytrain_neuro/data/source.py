"""Where one session's raw data is."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from raytrain_neuro.data.seen import Lineage
from raytrain_neuro.errors import InputError


@dataclass(frozen=True)
class Source:
    """A cheap, picklable pointer to one session, which a task's `read` turns into rows.

    Attributes:
        id: The session's name, unique in a run.
        files: Absolute paths of every file that is read. Their content keys the cache.
        options: JSON values that say what to read, or what to simulate.
        arrays: Data that came from memory instead of files.
        lineage: The splits of earlier runs, whose held-out data must stay held out.
    """

    id: str
    files: tuple[Path, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    arrays: Mapping[str, np.ndarray] = field(default_factory=dict)
    lineage: Lineage | None = field(default=None, kw_only=True)

    def __str__(self) -> str:
        return str(self.files[0]) if self.files else f"session {self.id}"

    def inheriting(self, lineage: Lineage | None) -> Self:
        return self if lineage is self.lineage else replace(self, lineage=lineage)

    def digest(self) -> str:
        """A hash of the content, which stays the same when the files are moved."""
        digest = hashlib.sha256(json.dumps(dict(self.options), sort_keys=True).encode())
        for path in self.files:
            digest.update(self.file_digest(path))
        for name, array in sorted(self.arrays.items()):
            values = np.ascontiguousarray(array.astype(str) if array.dtype == object else array)
            digest.update(f"{name} {values.dtype} {values.shape}".encode())
            digest.update(values.reshape(-1).view(np.uint8).data)
        return digest.hexdigest()

    def extra_digest(self) -> str:
        """A hash of what is read beside the recording itself, such as the behaviour that a setting names."""
        return ""

    def file_digest(self, path: Path) -> bytes:
        """Override this where only a small part of a large file is read."""
        try:
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").digest()
        except OSError as error:
            raise InputError(f"{path}: can't be read ({error.strerror}).") from error


def check_unique_ids(sources: list[Source]) -> None:
    first: dict[str, Source] = {}
    for source in sources:
        if first.setdefault(source.id, source) is not source:
            raise InputError(
                f"Two sessions have the id {source.id!r}: {first[source.id]} and {source}. "
                "Rename one, or leave it out of --data."
            )
