"""The one writer of a run's trials. It works in the background, so a slow store never holds up training."""

import re
import struct
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import masked_crc32c
from tensorboardX.summary import hparams

from raytrain_neuro.messages import DamagedRunError, StorageError, describe, warn
from raytrain_neuro.runs.folder import STATE, checksum, history_lines, state_name
from raytrain_neuro.runs.ranking import candidates, ranked
from raytrain_neuro.runs.records import Status, TrialRecord, TrialUpdate
from raytrain_neuro.runs.run import Run
from raytrain_neuro.training.config import BOOKKEEPING

TRIALS_WITH_WEIGHTS = 5
STATES_KEPT = 2
RETRY_SECONDS = 120.0
# Freed when the disk is full, so that the trials can still be marked as interrupted.
RESERVE_BYTES = 1 << 20
# Anything else in a trial's folder is the user's.
OWN_FILE = re.compile(r"(weights|state)-\d{9,}\.safetensors|\.[0-9a-f]{8}\.partial.*")


@dataclass
class _Unwritten:
    """What a trial's folder should hold, beyond what it does. A newer checkpoint replaces one that is waiting here."""

    record: TrialRecord
    files: dict[str, bytes] = field(default_factory=dict)
    log: tuple[bytes, bytes] | None = None


class RunWriter:
    """Its methods are for one thread.

    Args:
        check: Raises if the folder is no longer ours to write.
        on_stored: Gets each trial that has ended, once its folder says so.
        keep_all: By default only the best few trials keep their weights.

    Attributes:
        records: Each trial as it is now, which its folder may not say yet. The search reads and adds to these too.
        error: Why writing has been given up.
    """

    def __init__(
        self,
        run: Run,
        *,
        check: Callable[[], None] = lambda: None,
        on_stored: Callable[[TrialRecord], None] = lambda record: None,
        keep_all: bool = False,
    ) -> None:
        self._run, self._check, self._on_stored, self._keep_all = run, check, on_stored, keep_all
        self.records = {record.number: record for record in run.files.trial_records()}
        self.error: str | None = None
        self._stored = dict(self.records)
        manifest = run.files.manifest.read()
        self._listed = dict.fromkeys(manifest.unfinished, False) | dict.fromkeys(manifest.finished, True)
        self._ensembling = run.has_ensemble or run.stored_space.search.ensembling
        self._members: list[int] = []
        with suppress(DamagedRunError):  # Such an ensemble is chosen again.
            self._members = (run.ensemble or {}).get("trials", [])
        self._with_weights = {r.number: r for r in self.records.values() if r.finished and r.checkpoints}
        self._logs: dict[int, tuple[bytes, bytes]] = {}
        self._unwritten: dict[int, _Unwritten] = {}
        self._writing: dict[int, Future[None]] = {}
        self._others: list[Future[None]] = []
        self._lock = threading.RLock()
        self._trial_threads, self._other_threads = ThreadPoolExecutor(8), ThreadPoolExecutor(2)
        self._closed = threading.Event()
        self._remote, self._warned = bool(run.files.path.scheme), -RETRY_SECONDS
        self._reserve = run.files.reserve
        if not self._remote:
            self._reserve.write_bytes(bytes(RESERVE_BYTES))

    def update(self, update: TrialUpdate) -> None:
        """Only `finish` ends a trial."""
        record = update.record.model_copy(update={"status": "running", "cause": None})
        if record.number in self.records and self.records[record.number].finished:
            return
        log = None
        if update.rows or update.restarts:
            history, events = self._logs[record.number] if not update.restarts else (b"", b"")
            if (self._run.stored_space.values | record.params)["train.tensorboard"]:
                if update.rows and not events:
                    events = settings_events(record.params, self._run.objective.name, update.rows[0]["time"])
                events += scalar_events(update.rows)
            log = self._logs[record.number] = (history + history_lines(update.rows), events)
        self._queue(record, update.files, log)

    def finish(
        self, number: int, status: Status, cause: str | None = None, traceback: str | None = None
    ) -> TrialRecord:
        log = self._logs.pop(number, None)
        ending: dict[str, object] = {"status": status, "cause": cause, "traceback": traceback}
        if log and status in ("completed", "pruned"):
            ending["history_rows"] = log[0].count(b"\n")
        self._queue(self.records[number].model_copy(update=ending), {}, log if self._remote else None)
        return self.records[number]

    def interrupt_running(self) -> None:
        """A trial that was suggested and never started leaves nothing."""
        with self._lock:
            started = self._stored.keys() | self._writing.keys()
            for number in [n for n, record in self.records.items() if record.status == "running" and n in started]:
                self.finish(number, "interrupted")

    def submit(self, write: Callable[[], None]) -> None:
        """Any other write to the run or its cache."""
        self._others.append(self._other_threads.submit(self._with_retries, write))

    def _queue(self, record: TrialRecord, files: dict[str, bytes], log: tuple[bytes, bytes] | None) -> None:
        with self._lock:
            self.records[record.number] = record
            waiting = self._unwritten.get(record.number, _Unwritten(record))
            files = waiting.files | files
            files = {name: files[name] for name in _kept_files(record, set(files), states=1)}
            self._unwritten[record.number] = _Unwritten(record, files, log or waiting.log)
            if record.number not in self._writing and not self._closed.is_set():
                self._writing[record.number] = self._trial_threads.submit(self._write_trial, record.number)

    def _write_trial(self, number: int) -> None:
        while True:
            with self._lock:
                unwritten = self._unwritten.pop(number, None)
                if unwritten is None:
                    del self._writing[number]
                    return
            self._with_retries(lambda unwritten=unwritten: self._write(unwritten))  # type: ignore[misc]

    def _with_retries(self, write: Callable[[], None]) -> None:
        """An object store may come back. A full disk won't."""
        give_up = time.monotonic() + RETRY_SECONDS
        while not self.error and not self._closed.is_set():
            try:
                self._check()
                return write()
            except Exception as error:
                passing = isinstance(error, StorageError) and "://" in str(error)
                if not passing or time.monotonic() >= give_up:
                    self.error = self.error or f"{describe(error).rstrip('.')}."
                elif time.monotonic() > self._warned + RETRY_SECONDS:
                    self._warned = time.monotonic()
                    warn(f"{error}. Training goes on while this is retried.")
            self._closed.wait(0 if self.error else 1)

    def _write(self, unwritten: _Unwritten) -> None:
        """A file is written before the record that names it, and deleted only after."""
        folder, record = self._run.files.trial(unwritten.record.number), unwritten.record
        for name, content in unwritten.files.items():
            (folder.path / name).write_bytes(content)
        for file, content in zip((folder.history_file, folder.events_file), unwritten.log or (), strict=False):
            file.write_bytes(content) if content else file.delete()
        present = set(folder.path.entries())
        # After going back to a checkpoint, a trial may name weights that later ones had replaced.
        record = record.model_copy(update={"checkpoints": [k for k in record.checkpoints if k.file in present]})
        kept, before = _kept_files(record, present, STATES_KEPT), self._stored.get(record.number)
        checksums = (before.checksums if before else {}) | {
            name: checksum(one) for name, one in unwritten.files.items()
        }
        record.checksums = {name: checksums[name] for name in sorted(kept & checksums.keys())}
        self._check()
        folder.write(record)
        if self._remote and record.finished:
            if unwritten.log:
                folder.final.history_file.write_bytes(unwritten.log[0])
            folder.final.write(record)
        if self._listed.get(record.number) != record.finished:
            with self._run.files.manifest.changed() as manifest:
                manifest.unfinished.discard(record.number)
                (manifest.finished if record.finished else manifest.unfinished).add(record.number)
            self._listed[record.number] = record.finished
        with self._lock:
            self._stored[record.number] = record
        if record.status != "running" and not (before and before.finished):
            self._on_stored(record)
        for name in present - kept:
            if OWN_FILE.fullmatch(name):
                (folder.path / name).delete()
        if record.finished and record.checkpoints and not self._keep_all and self._run.record.kind == "tune":
            self._delete_old_weights(record)

    def _delete_old_weights(self, stored: TrialRecord) -> None:
        with self._lock:
            self._with_weights[stored.number] = stored
            objective = self._run.objective
            originals = [record for record in self._with_weights.values() if record.repeats is None]
            best = [one for one in ranked(list(self.records.values()), objective) if one.number in self._with_weights]
            kept = {one.number for some in (best, ranked(originals, objective)) for one in some[:TRIALS_WITH_WEIGHTS]}
            kept |= {*self._members, *(candidates(best, self._run.stored_space) if self._ensembling else ())}
            for number in self._with_weights.keys() - kept:
                self._queue(self._with_weights.pop(number).model_copy(update={"checkpoints": []}), {}, None)

    def flush(self, seconds: float | None = None, *, trials_only: bool = False) -> bool:
        """Wait for the writes so far, and say whether they have ended."""
        end = None if seconds is None else time.monotonic() + seconds
        while True:
            with self._lock:
                pending = [*self._writing.values(), *([] if trials_only else self._others)]
            if all(future.done() for future in pending):
                return True
            if wait(pending, None if end is None else max(0, end - time.monotonic())).not_done:
                return False

    def close(self) -> None:
        """Drop what is still unwritten."""
        self._closed.set()
        for threads in (self._trial_threads, self._other_threads):
            threads.shutdown(wait=not self._remote, cancel_futures=True)
        if not self._remote:
            with suppress(Exception):
                self._reserve.delete()
                for record in self._stored.values():
                    if record.status == "running":
                        self._write(_Unwritten(record.model_copy(update={"status": "interrupted"})))


def _kept_files(record: TrialRecord, names: set[str], states: int) -> set[str]:
    """Of a trial's files, the weights that its record names, and its newest checkpoints while it is unfinished."""
    usable = sorted(name for name in names if STATE.fullmatch(name) and name <= state_name(record.steps))
    return names & {kept.file for kept in record.checkpoints} | set([] if record.finished else usable[-states:])


def settings_events(params: Mapping[str, Any], objective: str, time: float) -> bytes:
    """For the HParams tab, which finds the objective's curve in the same file."""
    values = {key: value if isinstance(value, int | float | str) else str(value) for key, value in params.items()}
    return b"".join(_record(Event(wall_time=time, summary=summary)) for summary in hparams(values, {objective: 0}))


def scalar_events(rows: Iterable[Mapping[str, float]]) -> bytes:
    records = []
    for row in rows:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in row.items() if name not in BOOKKEEPING]
        records.append(_record(Event(wall_time=row["time"], step=int(row["step"]), summary=Summary(value=values))))
    return b"".join(records)


def _record(event: Any) -> bytes:
    payload = event.SerializeToString()
    return b"".join(
        part + struct.pack("<I", masked_crc32c(part)) for part in (struct.pack("<Q", len(payload)), payload)
    )
