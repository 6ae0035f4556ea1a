"""Where everything is in a run folder, and how it is read and written."""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from raytrain_neuro import atomic
from raytrain_neuro.errors import InputError
from raytrain_neuro.results.records import FORMAT_VERSION, RunRecord, Status, TrialRecord, ranked
from raytrain_neuro.training.objective import Objective

TRIALS_WITH_WEIGHTS = 5


class TrialFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._record = path / "trial.json"
        self._history = path / "history.jsonl"

    def read(self) -> TrialRecord:
        try:
            return TrialRecord.model_validate_json(self._record.read_bytes())
        except ValueError as error:
            raise InputError(f"{self._record} is damaged: {str(error).splitlines()[0]}.") from error

    def write(self, record: TrialRecord) -> None:
        atomic.write_text(self._record, record.model_dump_json(indent=1) + "\n")

    def settle(self, status: Status, cause: str | None = None) -> TrialRecord:
        """Set the trial's status. A finished one no longer needs its optimiser state."""
        record = self.read().model_copy(update={"status": status, "cause": cause})
        self.write(record)
        if record.finished:
            for path in [*self.states(), *self.path.glob(".*.partial*")]:
                path.unlink(missing_ok=True)
        return record

    def states(self) -> list[Path]:
        """The checkpoints that training can go on from, newest first."""
        return sorted(self.path.glob("state-*.safetensors"), reverse=True)

    def keep_only(self, files: Iterable[str]) -> None:
        for path in set(self.path.glob("weights-*.safetensors")) - {self.path / file for file in files}:
            path.unlink(missing_ok=True)

    def history(self) -> list[dict[str, float]]:
        text = self._history.read_text(encoding="utf-8") if self._history.exists() else ""
        # What follows the last newline is still being written, or was cut off.
        rows = [json.loads(line) for line in text.split("\n")[:-1]]
        return [{name: math.nan if value is None else value for name, value in row.items()} for row in rows]

    def append_history(self, row: Mapping[str, float]) -> None:
        with self._history.open("a", encoding="utf-8") as file:
            file.write(_line(row))

    def rewrite_history(self, rows: Iterable[Mapping[str, float]]) -> None:
        atomic.write_text(self._history, "".join(map(_line, rows)))


def _line(row: Mapping[str, float]) -> str:
    return json.dumps(without_nan(row)) + "\n"


def without_nan(value: Any) -> Any:
    """Nested values with null for each non-finite number, which JSON can't hold."""
    if isinstance(value, Mapping):
        return {key: without_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.record_file = path / "run.json"
        self.trials = path / "trials"
        self.journal = path / "optuna.log"
        self.baselines = path / "baselines.json"
        self.report = path / "report.html"
        self.tables = {name: (path / f"{name}.csv", path / f"{name}.parquet") for name in ("trials", "history")}
        self.evaluation = path / "evaluation"
        self.source = path / "source"
        self.start_weights = path / "start.safetensors"
        self.cache = path / "cache"
        self.logs = path / "logs"
        self.scratch = path / ".ray"

    def read(self) -> RunRecord:
        if not self.record_file.is_file():
            problem = "holds no run (there is no run.json)" if self.path.is_dir() else "is not a folder"
            raise InputError(f"{self.path} {problem}.")
        try:
            document = json.loads(self.record_file.read_bytes())
            version = int(document["format_version"])
            if version <= FORMAT_VERSION:
                return RunRecord.model_validate(document)
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.record_file} is damaged: {str(error).splitlines()[0]}.") from error
        raise InputError(
            f"{self.path} has run format {version}, and this raytrain-neuro reads formats up to {FORMAT_VERSION}. "
            "Upgrade raytrain-neuro to open it."
        )

    def write(self, record: RunRecord) -> None:
        atomic.write_text(self.record_file, record.model_dump_json(indent=1) + "\n")

    def trial(self, number: int) -> TrialFolder:
        return TrialFolder(self.trials / f"{number:04}")

    def trial_records(self) -> list[TrialRecord]:
        records = [TrialFolder(path.parent).read() for path in self.trials.glob("*/trial.json")]
        return sorted(records, key=lambda record: record.number)

    def thin(self, records: Iterable[TrialRecord], objective: Objective) -> None:
        """Delete the weights of finished trials that can no longer be among the best few."""
        finished = [record for record in records if record.finished]
        best = {record.number for record in ranked(finished, objective)[:TRIALS_WITH_WEIGHTS]}
        for record in finished:
            if record.number not in best and record.checkpoints:
                record.checkpoints = []
                self.trial(record.number).write(record)
                self.trial(record.number).keep_only([])
