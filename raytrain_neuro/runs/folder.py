"""Where everything is in a run folder, and the manifest that keeps a damaged copy from passing for another run."""

import hashlib
import json
import math
import re
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from raytrain_neuro.data.storage import Storage
from raytrain_neuro.messages import DamagedRunError, InputError, warn
from raytrain_neuro.runs.migration import earlier_manifest, inferred_manifest, migrated
from raytrain_neuro.runs.records import FORMAT_VERSION, RunManifest, RunRecord, TrialRecord
from raytrain_neuro.training.plugins import FILES

_LOCKS: defaultdict[Storage, threading.Lock] = defaultdict(threading.Lock)


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def verified(file: Storage, expected: str | None) -> bytes:
    """A file's content, which must have the expected checksum if there is one."""
    try:
        content = file.read_bytes()
    except FileNotFoundError:
        raise DamagedRunError(f"{file} is missing. Copy it again.") from None
    if expected and checksum(content) != expected:
        raise DamagedRunError(f"{file} is damaged: it isn't what the run stored. Copy it again.")
    return content


class ManifestFile:
    """Reads and replaces the files that the manifest lists.

    New files are first put in `staged`, under their checksums. Writing the manifest then replaces them all at once,
    so whenever a command dies, a reader finds either the old ones or the new.
    """

    def __init__(self, folder: Storage) -> None:
        self._folder = folder
        self.file = folder / "run-manifest.json"
        self.staged = folder / ".staged"

    def read(self) -> RunManifest:
        try:
            return RunManifest.model_validate_json(self.file.read_bytes())
        except FileNotFoundError:
            if earlier := earlier_manifest(self._folder):
                return earlier
            if self.file.exists():  # It was written meanwhile.
                return self.read()
            problem = "missing. Copy it again, or resume the run to go on with the files that are there"
        except ValueError:
            problem = "damaged. Copy it again, or delete it and resume the run to go on with the files that are there"
        raise DamagedRunError(f"{self.file} is {problem}.")

    def write(self, manifest: RunManifest) -> None:
        self.file.write_bytes(f"{manifest.model_dump_json()}\n".encode())

    @contextmanager
    def changed(self) -> Iterator[RunManifest]:
        """For the command that has locked the folder, from any thread."""
        with _LOCKS[self.file]:
            yield (manifest := self.read())
            self.write(manifest)

    def content(self, name: str) -> bytes | None:
        """None if the run has no such file, whatever else lies there under that name."""
        while (expected := self.read().checksums.get(name)) is not None:
            try:
                return verified(self._folder / name, expected)
            except DamagedRunError:
                for file in (self.staged / expected, self._folder / name) if expected else ():
                    with suppress(DamagedRunError):
                        return verified(file, expected)
                if self.read().checksums.get(name) == expected:
                    raise
        return None

    def foreign(self, *files: Storage) -> list[Storage]:
        """Those of these files that exist, and that the run didn't write."""
        manifest = self.read()
        unlisted = [file for file in files if file.name not in manifest.checksums and file.exists()]
        return [file for file in unlisted if file.is_dir() or checksum(file.read_bytes()) not in manifest.replaced]

    def store(self, files: Mapping[Storage, bytes]) -> None:
        checksums = {file.name: checksum(content) for file, content in files.items()}
        for file, content in files.items():
            (self.staged / checksums[file.name]).write_bytes(content)
        with self.changed() as manifest:
            manifest.replaced |= {manifest.checksums[name] for name in checksums if name in manifest.checksums}
            manifest.checksums |= checksums
        self._place_staged()

    def remove(self, *files: Storage) -> None:
        """Take files out of the run, and delete those that are as it wrote them."""
        if any(file.name in self.read().checksums for file in files):
            with self.changed() as manifest:
                manifest.replaced |= {manifest.checksums.pop(f.name) for f in files if f.name in manifest.checksums}
        for file in set(files) - set(self.foreign(*files)):
            file.delete()
        self._place_staged()

    def _place_staged(self) -> None:
        """This includes what a command that died has left there."""
        if staged := self.staged.entries():
            for name, expected in self.read().checksums.items():
                if expected in staged:
                    (self._folder / name).write_bytes(verified(self.staged / expected, expected))
            self.staged.delete()


STATE = re.compile(r"state-\d+\.safetensors")


def state_name(step: int) -> str:
    return f"state-{step:09}.safetensors"


class TrialFolder:
    def __init__(self, path: Storage) -> None:
        self.path = path
        self.record_file = path / "trial.json"
        self.history_file = path / "history.jsonl"
        self.events_file = path / "events.out.tfevents.history"

    @property
    def final(self) -> "TrialFolder":
        """Where an object store has a finished trial's record and history once more.

        There, a write that timed out can still land after a later one, and would make the trial unfinished again.
        """
        return TrialFolder(self.path / "final")

    @property
    def remedy(self) -> str:
        return f"Copy it again. If it is lost, delete {self.path} and resume the run."

    def read(self) -> TrialRecord:
        try:
            record = TrialRecord.model_validate_json(self.record_file.read_bytes())
        except ValueError as error:
            raise DamagedRunError(f"{self.record_file} is damaged. {self.remedy}") from error
        return self.final.read() if not record.finished and self.final.record_file.exists() else record

    def write(self, record: TrialRecord) -> None:
        self.record_file.write_bytes(f"{record.model_dump_json(indent=1)}\n".encode())

    def states(self) -> list[Storage]:
        """The checkpoints that training can go on from, newest first."""
        return [self.path / name for name in sorted(self.path.entries(), reverse=True) if STATE.fullmatch(name)]

    def content(self, name: str) -> bytes:
        """Of one of its weights or checkpoints."""
        return verified(self.path / name, self.read().checksums.get(name))

    def history(self, least_rows: int = 0) -> list[dict[str, float]]:
        text = b""
        for file in (self.final.history_file, self.history_file):
            with suppress(FileNotFoundError):
                text = text or file.read_bytes()
        # What follows the last newline was cut off.
        rows = [parsed(self.history_file, line) for line in text.split(b"\n")[:-1]]
        if len(rows) < least_rows:
            raise DamagedRunError(f"{self.history_file} is {'cut short' if text else 'missing'}. {self.remedy}")
        return [{name: math.nan if value is None else value for name, value in row.items()} for row in rows]


def history_lines(rows: Iterable[Mapping[str, float]]) -> bytes:
    return "".join(json.dumps(without_nan(row)) + "\n" for row in rows).encode()


def parsed(file: Storage, content: bytes) -> Any:
    try:
        return json.loads(content)
    except ValueError:
        raise DamagedRunError(f"{file} is damaged: it isn't whole JSON. Copy it again.") from None


def json_bytes(value: Any) -> bytes:
    return f"{json.dumps(without_nan(value), indent=1)}\n".encode()


def write_json(file: Storage, value: Any) -> None:
    file.write_bytes(json_bytes(value))


def without_nan(value: Any) -> Any:
    """Nested values with null for each non-finite number, which JSON can't hold."""
    if isinstance(value, Mapping):
        return {key: without_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class RunFolder:
    def __init__(self, path: Storage) -> None:
        self.path = path
        self.record_file = path / "run.json"
        self.manifest = ManifestFile(path)
        self.trials = path / "trials"
        self.journal = path / "optuna.log"
        self.baselines = path / "baselines.json"
        self.report = path / "report.html"
        self.tables = {name: (path / f"{name}.csv", path / f"{name}.parquet") for name in ("trials", "history")}
        self.evaluation = path / "evaluation"
        self.test_scores = self.evaluation / "summary.json"
        self.fold_scores = self.evaluation / "folds.json"
        self.ensemble = path / "ensemble.json"
        self.ensemble_weights = path / "ensemble.safetensors"
        self.source = path / "source"
        self.inputs = path / "inputs.pkl"
        self.start_weights = path / "start.safetensors"
        self.cache = path / "cache"
        self.reserve = path / ".reserve"
        self.logs = path / "logs"

    def read(self) -> RunRecord:
        if not self.record_file.exists():
            problem = "holds no run (there is no run.json)" if self.path.is_dir() else "is not a folder"
            raise InputError(f"{self.path} {problem}.")
        try:
            document = json.loads(self.record_file.read_bytes())
            version = int(document["format_version"])
            if version <= FORMAT_VERSION:
                return RunRecord.model_validate(migrated(document))
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.record_file} is damaged: {str(error).splitlines()[0]}.") from error
        raise InputError(
            f"{self.path} has run format {version}, and this raytrain-neuro reads formats up to {FORMAT_VERSION}. "
            "Upgrade raytrain-neuro to open it."
        )

    def write(self, record: RunRecord) -> None:
        """Call this once the run's own code and start weights are stored."""
        self.open_for_writing()
        self.record_file.write_bytes(f"{record.model_dump_json(indent=1)}\n".encode())

    def open_for_writing(self) -> None:
        """Give the folder a manifest if it has none. Trials whose folders are wholly gone are taken out of it."""
        started = self.record_file.exists()
        listed = started and self.manifest.file.exists()
        manifest = self.manifest.read() if listed else inferred_manifest(self.path)
        if not listed:
            if started and not earlier_manifest(self.path):
                warn(f"{self.manifest.file} is made from the files that are there now.")
            files = [name for name in manifest.checksums if (self.path / name).exists()]
            manifest.checksums |= {name: checksum((self.path / name).read_bytes()) for name in files}
        present = self.trials.entries()
        gone = {number for number in manifest.finished | manifest.unfinished if f"{number:04}" not in present}
        for number in sorted(gone):
            warn(f"{self.trial(number).path} is missing, so another trial takes its place.")
        if gone or not listed:
            manifest.finished -= gone
            manifest.unfinished -= gone
            self.manifest.write(manifest)

    def check_starting_point(self) -> None:
        """The run's own code and its start weights must be as they were stored."""
        for name in self.manifest.read().checksums:
            if name in (self.start_weights.name, self.inputs.name) or name.startswith(f"{self.source.name}/"):
                self.manifest.content(name)

    def trial(self, number: int) -> TrialFolder:
        return TrialFolder(self.trials / f"{number:04}")

    def trial_records(self) -> list[TrialRecord]:
        """All of them or an error, since with one missing another trial could win."""
        manifest = self.manifest.read()  # First, because it is written after the records.
        records = self.present_records()
        finished = {record.number: record.finished for record in records}
        for number in sorted(manifest.finished | manifest.unfinished):
            if number not in finished or (number in manifest.finished and not finished[number]):
                folder, problem = (
                    self.trial(number),
                    "older than the rest of the run" if number in finished else "missing",
                )
                raise DamagedRunError(f"{folder.record_file} is {problem}. {folder.remedy}")
        return records

    def present_records(self) -> list[TrialRecord]:
        def read(name: str) -> TrialRecord | None:
            with suppress(FileNotFoundError):  # The record is the last of a trial's files to be written.
                return TrialFolder(self.trials / name).read()
            return None

        names = [name for name, entry in self.trials.entries().items() if not entry.is_file]
        return sorted(filter(None, self.path.map(read, names)), key=lambda record: record.number)

    def histories(self, records: Iterable[TrialRecord]) -> dict[int, list[dict[str, float]]]:
        return dict(self.path.map(lambda one: (one.number, self.trial(one.number).history(one.history_rows)), records))

    def source_files(self) -> dict[str, bytes]:
        return {name: (self.source / name).read_bytes() for name in self.source.files() if name.endswith(FILES)}

    def write_source_files(self, files: Mapping[str, bytes]) -> None:
        for name, content in files.items():
            (self.source / name).write_bytes(content)

    def cache_entry(self, stored: str) -> Storage:
        """One of the record's `prepared`."""
        return Storage.of(stored) if stored.startswith("/") or "://" in stored else self.path / stored
