"""Where one session's raw data is."""

import errno
import hashlib
import json
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from raytrain_neuro.data.config import DataConfig
from raytrain_neuro.data.lineage import Lineage
from raytrain_neuro.messages import InputError

# What the readers' libraries raise for a damaged file.
READ_ERRORS = (OSError, EOFError, ValueError, LookupError, TypeError, RuntimeError, zipfile.BadZipFile, zlib.error)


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


@dataclass(frozen=True)
class CheckedSource(Source):
    """`config` has the settings that it was found with, and `idle` is what finding it has shown of them."""

    config: DataConfig | None = field(default=None, kw_only=True)
    idle: frozenset[str] = field(default=frozenset(), kw_only=True)

    def idle_settings(self) -> Collection[str]:
        """Keys of `config.idle_causes`. Override this where the session must be opened to tell."""
        return self.idle


def idle_keys(**is_idle: object) -> frozenset[str]:
    return frozenset(key for key, idle in is_idle.items() if idle)


def idle_split_keys(config: DataConfig, own: Collection[str | None] = ()) -> frozenset[str]:
    """For a session that keeps its `own` splits, and draws only those that it lacks."""
    drawn = (config.val_fraction and "val" not in own) or (config.test_fraction and "test" not in own)
    return idle_keys(val_fraction="val" in own, test_fraction="test" in own, split_seed=not drawn)


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Turn a failure into an InputError that starts with `name`."""
    try:
        yield
    except InputError as error:
        if str(error).startswith(str(name)):
            raise
        raise type(error)(f"{name}: {error}") from error
    except PermissionError as error:
        raise InputError(f"{name}: can't be read ({error}). Check its permissions.") from error
    except READ_ERRORS as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise InputError(
            f"{name}: can't be read ({error}). It may be truncated or damaged: copy or save it again."
        ) from error
