"""Turns a source into cached Arrow blocks, once for any content and settings."""

import hashlib
import inspect
import json
import shutil
import uuid
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import filelock
import numpy as np
import safetensors.numpy

from raytrain_neuro.data.config import DataConfig
from raytrain_neuro.data.lineage import SEEN, Lineage
from raytrain_neuro.data.session import Manifest, Session
from raytrain_neuro.data.session_writer import SessionWriter
from raytrain_neuro.data.source import Source, check_unique_ids
from raytrain_neuro.data.splits import (
    UNSEEN,
    earlier_places,
    fold_places,
    inherited_places,
    leaks,
    move_rows,
    seen_rows,
)
from raytrain_neuro.data.storage import Storage
from raytrain_neuro.data.store import MANIFEST, STATISTICS, Store
from raytrain_neuro.training.config import TaskConfig
from raytrain_neuro.training.task import Data, Task


def cache_key(
    task: type[Task], config: TaskConfig, source: Source, digests: tuple[str, str], *, whole: bool = False
) -> str:
    settings = config.data.model_dump(mode="json", exclude={"skip_bad_files", "sessions"})
    identity = [_reader_identity(task), source.id, digests, settings, whole, source.lineage and source.lineage.digest]
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:24]


def prepare(
    task: type[Task],
    config: TaskConfig,
    source: Source,
    cache: Path,
    *,
    whole: bool = False,
    trained: Session | None = None,
) -> Path:
    """The folder in `cache` that holds the prepared session, made now unless it is there already.

    `trained` is no part of the cache's key, so it needs a cache of its own.
    """
    digest, extra = source.digest(), source.extra_digest()
    folder = cache / cache_key(task, config, source, (digest, extra), whole=whole)
    if is_whole(folder):
        return folder
    scratch = cache / f".{uuid.uuid4().hex}.partial"
    scratch.mkdir(parents=True)
    try:
        writer = SessionWriter(scratch, whole=whole)
        writer.trained, writer.digest = trained, digest
        task.read(source, config, writer)
        manifest = writer.close(source.id, digest)
        manifest.session.extra_digest = extra
        if not whole:
            _store_splits(source, config.data, scratch, manifest)
        (scratch / MANIFEST).write_text(manifest.model_dump_json(), encoding="utf-8")
        data = Store([scratch], capacity=64 << 20)[0]
        estimates = task.statistics(data, config) if data.session.rows["train"] and not whole else {}
        manifest.session = data.session
        Storage.of(scratch / MANIFEST).write_bytes(manifest.model_dump_json().encode())
        arrays = {name: np.ascontiguousarray(array) for name, array in estimates.items()}
        Storage.of(scratch / STATISTICS).write_bytes(safetensors.numpy.save(arrays))
        _publish(scratch, folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return folder


def _store_splits(source: Source, config: DataConfig, folder: Path, manifest: Manifest) -> None:
    """Record what each split has. Spikes were laid out with the earlier runs in mind, and other rows are moved now."""
    session, lineage = manifest.session, source.lineage
    if (folder / SEEN).exists():
        (seen,) = Lineage((folder / SEEN).read_bytes()).sessions
        splits = {name: np.reshape(part, (-1, 2)) for name, part in session.intervals.items()}
        seen, session.same_as = replace(seen, digest=session.digest, splits=splits, same_as=[]), seen.same_as
    else:
        seen = seen_rows(folder, manifest)
        earlier = np.full(sum(session.rows.values()), UNSEEN)
        if lineage:
            real = bool(source.files or source.arrays)
            earlier, session.same_as = earlier_places(seen, session, lineage, real=real)
        folds = isinstance(config, DataConfig) and config.folds  # A lab may have a `data` section of its own.
        if folds or leaks(session, earlier):
            places = inherited_places(session, earlier)
            move_rows(folder, manifest, fold_places(places, earlier, config.fold, folds) if folds else places)
            seen = seen_rows(folder, manifest)
    session.lineage = lineage.digest if lineage else ""
    Storage.of(folder / SEEN).write_bytes(Lineage.of([seen]).stored)


def _publish(scratch: Path, folder: Path) -> None:
    """Another search may make the same session meanwhile, and be reading it: only a damaged entry is replaced."""
    try:
        scratch.rename(folder)
    except OSError:
        with filelock.FileLock(folder.with_name(".lock"), timeout=60):
            if not is_whole(folder):
                with suppress(FileNotFoundError):
                    folder.rename(scratch.with_suffix(".damaged"))
                shutil.rmtree(scratch.with_suffix(".damaged"), ignore_errors=True)
                try:
                    scratch.rename(folder)
                except OSError:
                    if not is_whole(folder):
                        raise


def is_whole(folder: Path) -> bool:
    """False also for an entry that a scratch-disk purge or a power cut has damaged."""
    try:
        manifest = Manifest.model_validate_json((folder / MANIFEST).read_bytes())
        for blocks in manifest.blocks.values():
            for block in blocks:
                with (folder / block.file).open("rb") as file:
                    file.seek(-6, 2)
                    if file.read() != b"ARROW1":
                        return False
    except (OSError, ValueError):
        return False
    return (folder / STATISTICS).is_file()


def local_entry(entry: Storage) -> Path | None:
    """A cache entry on this machine, downloaded if need be. None unless it is whole."""
    return entry.local if is_whole(entry.local) or (entry.scheme and is_whole(entry.download())) else None


def _reader_identity(task: type[Task]) -> list[object]:
    identity: list[object] = [task.__qualname__, task.data_version]
    for method in (task.read, task.statistics):
        if not method.__module__.startswith("raytrain_neuro."):
            # A lab edits its own reader often, and won't think of the cache each time.
            identity.append(Path(inspect.getfile(method)).read_text(encoding="utf-8"))
    return identity


def local_store(
    task: type[Task],
    config: TaskConfig,
    data: Data,
    cache: Path,
    *,
    whole: bool = False,
    lineage: Lineage | None = None,
) -> Store:
    sources = [source.inheriting(lineage) for source in task.sources(data, config)]
    check_unique_ids(sources)
    return Store([prepare(task, config, source, cache, whole=whole) for source in sources])
