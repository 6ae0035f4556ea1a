"""Takes a run folder for one command, on storage that may have no locks and no atomic rename."""

import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from raytrain_neuro.data.lineage import INHERITED, SEEN
from raytrain_neuro.data.storage import Storage
from raytrain_neuro.messages import InputError, RunError, StorageError, warn
from raytrain_neuro.runs.folder import RunFolder

RENEW_SECONDS = 3.0
EXPIRY_SECONDS = 30.0
LOCKS = ".claims"
# Present from the first write until run.json exists, so that a killed start can be told from the user's files.
STARTING = ".starting"


class RunLock:
    """A lease: a file that its command keeps renewing.

    A command writes its own file and then lists the others, so of two that start together at least one sees the
    other. Ages are differences between the store's own time stamps, so the machines' clocks needn't agree.
    """

    def __init__(self, folder: Storage) -> None:
        self._folder = folder
        self._file = folder / LOCKS / f"{_machine()}-{os.getpid()}-{uuid.uuid4().hex[:8]}"
        self._renewed = 0.0
        self._lock = threading.Lock()
        self._released = threading.Event()

    def __enter__(self) -> "RunLock":
        try:
            self._acquire()
        except BaseException as error:
            self.release()
            if isinstance(error, StorageError):
                cause = str(error).removeprefix(f"{self._file} can't be written: ")
                raise InputError(f"{self._folder} can't be written: {cause}. Choose another --out.") from error
            raise
        threading.Thread(target=self._keep_renewing, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def _acquire(self) -> None:
        first_seen: dict[str, int] = {}
        while True:
            self._write()
            others = self._others()
            if not others:
                return
            self._file.delete()
            if any(first_seen.get(name, stamp) != stamp for name, stamp in others.items()):
                raise InputError(f"{self._folder} is being written by another command. Wait for it, or stop it.")
            if not first_seen:
                warn(
                    f"Another command has locked {self._folder}. If it has died, that expires within "
                    f"{EXPIRY_SECONDS:.0f} s."
                )
            first_seen = others | first_seen
            time.sleep(RENEW_SECONDS * (1 + os.urandom(1)[0] / 256) / 3)  # Uneven, so that two starters part.

    def _write(self) -> None:
        started = time.time()
        self._file.write_bytes(b"")
        self._renewed = started

    def _others(self) -> dict[str, int]:
        """The time stamps of the other live locks. Dead ones are deleted, which their commands would notice."""
        entries = self._file.parent.entries()
        stamps = {name: entry.mtime_ns for name, entry in entries.items() if not name.startswith(".")}
        now = stamps.pop(self._file.name, 0)
        for name in [name for name, stamp in stamps.items() if now - stamp > EXPIRY_SECONDS * 1e9 or _has_ended(name)]:
            (self._file.parent / name).delete()
            del stamps[name]
        return stamps

    def _renew(self) -> None:
        with self._lock:
            if self._released.is_set() or not self._file.exists():
                self._released.set()
                raise RunError(f"Another command took {self._folder} over while this one was held up.")
            lapsed, before = time.time() - self._renewed > EXPIRY_SECONDS - RENEW_SECONDS, self._renewed
            self._write()
            if lapsed:
                renewed, self._renewed = self._renewed, before
                if self._others():
                    self._released.set()
                    raise RunError(f"Another command took {self._folder} over while this one was held up.")
                self._renewed = renewed

    def _keep_renewing(self) -> None:
        while not self._released.wait(RENEW_SECONDS):
            with suppress(OSError, RunError):
                self._renew()

    def check(self) -> None:
        """Call this before writing. A command that was frozen for long may no longer hold its lock."""
        if self._released.is_set() or time.time() - self._renewed > EXPIRY_SECONDS / 2:
            self._renew()

    def release(self) -> None:
        self._released.set()
        if self._renewed and self._lock.acquire(timeout=1):  # If the store doesn't answer, the lock expires.
            self._renewed = 0
            with suppress(OSError):
                self._file.delete()
                if not self._file.scheme:
                    self._file.parent.local.rmdir()
            self._lock.release()


def _machine() -> str:
    """Containers may share a host name, but not the process ids that they see."""
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()}.{namespace.stat().st_ino if namespace.exists() else 0}"


def _has_ended(name: str) -> bool:
    machine, _, pid = name.rpartition("-")[0].rpartition("-")
    try:
        return machine == _machine() and psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def locked(folder: RunFolder, *, resume: bool) -> Iterator[RunLock]:
    """Lock the folder for a run. If the run is refused before it starts, take away what was put there."""
    root, starting = folder.path, folder.path / STARTING
    made = [] if root.scheme else [path for path in (root.local, *root.local.parents) if not path.exists()]
    ours = [folder.trials, folder.journal, folder.baselines, folder.report, folder.evaluation, folder.source]
    ours += [folder.manifest.file, folder.manifest.staged, folder.ensemble, folder.ensemble_weights]
    ours += [folder.reserve, root / SEEN, root / INHERITED]
    ours += [folder.start_weights, *(path for files in folder.tables.values() for path in files)]
    try:
        with RunLock(root) as lock:
            present = root.entries()
            if folder.record_file.name not in present:
                if STARTING not in present and (taken := [path.name for path in ours if path.name in present]):
                    raise InputError(f"{root} holds {taken[0]}, which a run would overwrite. Choose another --out.")
                starting.write_bytes(b"")
            elif not resume:
                raise InputError(f"{root} already holds a run. Add --resume to continue it, or choose another --out.")
            try:
                yield lock
            except InputError:
                if not folder.record_file.exists():
                    for path in (*ours, folder.cache, folder.logs, starting):
                        if path.name not in present:
                            path.delete()
                raise
    except InputError:
        with suppress(OSError):
            for empty in made:
                empty.rmdir()
        raise
