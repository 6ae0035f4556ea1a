"""Takes a run folder for one command."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import filelock

from raytrain_neuro.errors import InputError
from raytrain_neuro.results.folder import RunFolder

LOCK = ".lock"
# Present from the first write until run.json exists, so that a killed start can be told from the user's files.
STARTING = ".starting"


@contextmanager
def locked(folder: RunFolder) -> Iterator[None]:
    """The system frees the lock when its holder dies, however it dies."""
    lock = filelock.FileLock(folder.path / LOCK)
    try:
        folder.path.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise InputError(f"{folder.path} is being written by another command. Wait for it, or stop it.") from None
    except OSError as error:
        raise InputError(f"{folder.path} can't be written ({error.strerror}). Choose another --out.") from error
    try:
        yield
    finally:
        lock.release()


@contextmanager
def claimed(folder: RunFolder, *, resume: bool) -> Iterator[None]:
    """Lock the folder for a run. If the run never starts, take away what was put there."""
    if folder.record_file.exists() and not resume:
        raise InputError(f"{folder.path} already holds a run. Add --resume to continue it, or choose another --out.")
    made = [path for path in (folder.path, *folder.path.parents) if not path.exists()]
    ours = [
        folder.trials,
        folder.journal,
        folder.baselines,
        folder.report,
        folder.evaluation,
        folder.source,
        folder.start_weights,
        folder.scratch,
        *(path for files in folder.tables.values() for path in files),
    ]
    starting = folder.path / STARTING
    if not folder.record_file.exists() and not starting.exists() and (taken := [p for p in ours if p.exists()]):
        raise InputError(f"{folder.path} holds {taken[0].name}, which a run would overwrite. Choose another --out.")
    fresh = [path for path in (*ours, folder.cache, folder.logs, folder.path / LOCK) if not path.exists()]
    with locked(folder):
        if not folder.record_file.exists():
            starting.touch()
        try:
            yield
        except InputError:
            if not folder.record_file.exists():
                for path in [*fresh, starting]:
                    shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(missing_ok=True)
                with suppress(OSError):
                    for path in made:
                        path.rmdir()
            raise
        finally:
            if folder.record_file.exists():
                starting.unlink(missing_ok=True)
