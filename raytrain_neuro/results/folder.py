"""Where everything is in a run folder, and how it is read and written."""

import json
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from raytrain_neuro.errors import InputError
from raytrain_neuro.results.migration import migrated
from raytrain_neuro.results.records import FORMAT_VERSION, RunRecord, TrialRecord
from raytrain_neuro.storage import Storage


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

    def read(self) -> TrialRecord:
        try:
            record = TrialRecord.model_validate_json(self.record_file.read_bytes())
        except ValueError as error:
            raise InputError(f"{self.record_file} is damaged: {str(error).splitlines()[0]}.") from error
        return self.final.read() if not record.finished and self.final.record_file.exists() else record

    def write(self, record: TrialRecord) -> None:
        self.record_file.write_bytes(f"{record.model_dump_json(indent=1)}\n".encode())

    def states(self) -> list[Storage]:
        """The checkpoints that training can go on from, newest first."""
        return [self.path / name for name in sorted(self.path.entries(), reverse=True) if name.startswith("state-")]

    def history(self) -> list[dict[str, float]]:
        text = ""
        for file in (self.final.history_file, self.history_file):
            with suppress(FileNotFoundError):
                text = text or file.read_bytes().decode()
        # What follows the last newline was cut off.
        rows = [json.loads(line) for line in text.split("\n")[:-1]]
        return [{name: math.nan if value is None else value for name, value in row.items()} for row in rows]


def history_lines(rows: Iterable[Mapping[str, float]]) -> bytes:
    return "".join(json.dumps(without_nan(row)) + "\n" for row in rows).encode()


def write_json(file: Storage, value: Any) -> None:
    file.write_bytes(f"{json.dumps(without_nan(value), indent=1)}\n".encode())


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
        self.start_weights = path / "start.safetensors"
        self.cache = path / "cache"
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
        self.record_file.write_bytes(f"{record.model_dump_json(indent=1)}\n".encode())

    def trial(self, number: int) -> TrialFolder:
        return TrialFolder(self.trials / f"{number:04}")

    def trial_records(self) -> list[TrialRecord]:
        def read(name: str) -> TrialRecord | None:
            with suppress(FileNotFoundError):  # The record is the last of a trial's files to be written.
                return TrialFolder(self.trials / name).read()
            return None

        names = [name for name, entry in self.trials.entries().items() if not entry.is_file]
        return sorted(filter(None, self.path.map(read, names)), key=lambda record: record.number)

    def histories(self, records: Iterable[TrialRecord]) -> dict[int, list[dict[str, float]]]:
        return dict(self.path.map(lambda record: (record.number, self.trial(record.number).history()), records))

    def source_files(self) -> dict[str, bytes]:
        return {name: (self.source / name).read_bytes() for name in self.source.files() if name.endswith(".py")}

    def write_source_files(self, files: Mapping[str, bytes]) -> None:
        for name, content in files.items():
            (self.source / name).write_bytes(content)

    def cache_entry(self, stored: str) -> Storage:
        """One of the record's `prepared`."""
        return Storage.of(stored) if stored.startswith("/") or "://" in stored else self.path / stored
