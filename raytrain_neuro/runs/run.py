"""Reads a run folder: finished, moved, or still being written. This needs no Ray and unpickles nothing."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raytrain_neuro.adapters.base import PICKLE, trained_model
from raytrain_neuro.adapters.lightning import trained_module
from raytrain_neuro.config.own_code import importable, possible_references, references
from raytrain_neuro.config.space import Space
from raytrain_neuro.data.storage import PathLike, Storage
from raytrain_neuro.data.store import Store
from raytrain_neuro.decoding.uncertainty import with_intervals
from raytrain_neuro.inference.baselines import baseline_predictor
from raytrain_neuro.inference.predictor import Predictor
from raytrain_neuro.messages import DamagedRunError, InputError, RunError, warn
from raytrain_neuro.runs.folder import RunFolder, TrialFolder, checksum, parsed, verified
from raytrain_neuro.runs.migration import warn_if_zeroed
from raytrain_neuro.runs.ranking import ranked, widened
from raytrain_neuro.runs.records import CEILING, TrialRecord
from raytrain_neuro.training import checkpoint
from raytrain_neuro.training.checkpoint import Weights, has_nan
from raytrain_neuro.training.config import TRAINING_LOSS
from raytrain_neuro.training.plugins import import_named, is_reference, resolved
from raytrain_neuro.training.preparation import local_entry
from raytrain_neuro.training.task import Task

if TYPE_CHECKING:
    import pandas as pd


def load_run(folder: PathLike, *, trusted: bool = False) -> "Run":
    """Open a folder that `tune` or `train` wrote: a path, or an s3:// or gs:// URL.

    Args:
        trusted: Allow importing the lab's own code that the run names. Tables and reports never need this.
    """
    place = Storage.of(folder)
    return Run(place if place.scheme else place.local.resolve(), trusted=trusted)


def opened(run: "Run | PathLike", *, trusted: bool = False) -> "Run":
    return Run(run.folder, trusted=trusted or run.trusted) if isinstance(run, Run) else load_run(run, trusted=trusted)


def _loaded(file: Storage, content: bytes, *, has_checksum: bool) -> Any:
    try:
        stored = checkpoint.loads(content, file)
    except checkpoint.DamagedCheckpointError as error:
        raise DamagedRunError(f"{error}. Copy it again.") from None
    if not has_checksum:
        warn_if_zeroed(file, content)
    return stored


@contextmanager
def _offering_the_single_model() -> Iterator[None]:
    try:
        yield
    except DamagedRunError as error:
        raise DamagedRunError(
            f"{error} Resuming the run chooses the ensemble again, and the best single model may still work: "
            "--no-ensemble, or ensemble=False."
        ) from None


class Run:
    """A search or a training run. Each property reads the folder anew."""

    def __init__(self, folder: PathLike | Storage, *, trusted: bool = False) -> None:
        self.files = RunFolder(Storage.of(folder))
        self.folder = self.files.path.public
        self.record = self.files.read()
        self.objective = self.record.objective
        self.stored_space = Space.from_json(self.record.space)
        self.trusted = trusted

    def __repr__(self) -> str:
        return f"load_run({str(self.folder)!r})"

    @property
    def trials(self) -> "pd.DataFrame":
        """A row a search trial: trial, status, objective, epochs, seconds, the searched keys, and cause."""
        import pandas as pd

        own = ["trial", "status", "objective", "epochs", "seconds", "cause", "repeats"]
        names = {key: f"config/{key}" if key in own else key for key in self.stored_space.searched}  # As Tune has them.
        rows = [
            {
                "trial": r.number,
                **r.model_dump(include=set(own)),
                **{names.get(key, key): value for key, value in r.params.items()},
            }
            for r in self.files.trial_records()
        ]
        columns = [*own[:5], *names.values(), "cause"]
        columns += ["repeats"] if any(row["repeats"] is not None for row in rows) else []
        return pd.DataFrame(rows, columns=columns).astype({"objective": float})

    @property
    def history(self) -> "pd.DataFrame":
        """A row for each epoch and each validation of every trial: trial, epoch, and a column a metric."""
        import pandas as pd

        histories = self.files.histories(self.files.trial_records())
        rows = [{"trial": number, **row} for number, history in histories.items() for row in history]
        return pd.DataFrame(rows, columns=None if rows else ["trial", "epoch"])

    @property
    def baselines(self) -> dict[str, dict[str, Any]]:
        """By name, the `scores` and `by_session` of each baseline on this run's validation exam."""
        file = self.files.baselines
        content = self.files.manifest.content(file.name)
        if content is None and file.exists():
            content = file.read_bytes()
        return {} if content is None else parsed(file, content)

    @property
    def best_config(self) -> dict[str, Any]:
        """Every setting of the winner, by dotted key. A choice that is an object is only named, unless trusted."""
        space, params = (
            self.space if self.trusted and self.stored_space.own else self.stored_space,
            self.winner().params,
        )
        own = {key: one for key, one in space.arguments(params).items() if not is_reference(one) or key in params}
        return self.best_settings | (
            resolved(own) if self.trusted else {k: v for k, v in own.items() if not is_reference(v)}
        )

    @property
    def ensemble(self) -> dict[str, Any] | None:
        """The ensemble's `trials`, their `weights` and `seconds`, its `scores` and `by_session`, and its `checksum`."""
        files = self.files
        if not self.has_ensemble:
            return None
        with _offering_the_single_model():
            about = parsed(files.ensemble, files.manifest.content(files.ensemble.name) or b"")
            stored = files.manifest.read().checksums.get(files.ensemble_weights.name)
            about.setdefault("weights", [1] * len(about["trials"]))
            return about | {"checksum": stored or checksum(verified(files.ensemble_weights, None))}

    def best_model(self, *, ensemble: bool = True) -> Any:
        """The run's ensemble, or else its winner, on the CPU. It needs neither Ray nor the training data.

        For a lab's own model it is the winner, as an object of the lab's class.
        """
        if (own := self.stored_space.own) and not self.stored_space.has_task:
            own, winner = (space := self.space).own or own, self.winner()
            if own.kind == "loop" and not winner.checkpoints:
                raise InputError(
                    f"{own.name} handed over no model. Add this before its loop over the epochs: "
                    "raytrain_neuro.register_for_checkpointing(model, optimizer)"
                )
            build, arguments = import_named(own.use), own.nested(space.arguments(winner.params))
            if PICKLE in (weights := self.weights(winner)):
                return trained_model(weights)
            return trained_module(build, arguments, self.best_settings["train.batch_size"], weights)
        predictor = self.predictor(ensemble=ensemble and not own)
        return predictor.task.fitted(predictor.module)

    def predictor(self, *, ensemble: bool = True, baseline: str | None = None, intervals: bool = False) -> Predictor:
        """The same model with its task, which gives the outputs of the `predict` command for arrays.

        Args:
            baseline: The name of one to use instead. It is fitted to the prepared data.
            intervals: Adds a decoder's, which are calibrated on the prepared data.
        """
        if intervals:
            return with_intervals(self.predictor(ensemble=ensemble, baseline=baseline), self.store())
        if baseline is not None:
            return baseline_predictor(self.task({"train.precision": "float32"}), self.store(), baseline)
        members, averages, weights = self.members(ensemble=ensemble)
        return Predictor.of([(self.task(params), own) for params, own in members], averages, weights)

    def store(self) -> Store:
        """The prepared sessions, for a model's methods that score a split."""
        if (folders := self.prepared()) is None:
            raise InputError(f"The prepared data of {self.folder} is gone. Give its recordings again with --data.")
        return Store(folders)

    # What follows serves the package itself, and isn't part of the public surface.

    def members(self, *, ensemble: bool) -> tuple[list[tuple[dict[str, Any], Weights]], Any, list[int]]:
        """The delivered model's networks as their values and weights, what is averaged of them, and by how much."""
        if ensemble and (about := self.ensemble):
            return self.ensemble_members(), about.get("averages", "outputs"), about["weights"]
        return [(self.winner().params, self.weights(self.winner()))], "outputs", [1]

    @property
    def best_settings(self) -> dict[str, Any]:
        """`best_config` as JSON values."""
        return {**self.stored_space.values, **self.winner().params}

    def inputs(self) -> bytes:
        """The space's, for a trusted run."""
        if not ((own := self.space.own) and own.has_inputs):
            return b""
        if not self.files.inputs.exists():
            raise InputError(
                f"{self.folder} doesn't have {own.name} with its data, which was too large to keep. "
                "Give them again, as in the call that started it."
            )
        return self.files.inputs.read_bytes()

    @property
    def has_ensemble(self) -> bool:
        """True also if its files are missing or damaged."""
        return self.files.ensemble.name in self.files.manifest.read().checksums

    def damage(self) -> list[str]:
        """What is missing or damaged of the files that the run's models and scores depend on."""
        checks: list[Callable[[], object]] = [self.files.check_starting_point, self.ensemble_members]
        checks += [lambda: self.baselines, lambda: [self.weights(one) for one in self.ranking()[:1] if one.checkpoints]]
        found = []
        for check in checks:
            try:
                check()
            except DamagedRunError as error:
                found.append(str(error))
        return list(dict.fromkeys(found))

    def ranking(self) -> list[TrialRecord]:
        """With nothing to be compared with, a `train` run that diverged keeps its best finite weights."""
        records = self.files.trial_records()
        salvaged = [one for one in records if one.status == "diverged" and one.checkpoints]
        return ranked(records, self.objective) or (salvaged if self.record.kind == "train" else [])

    def winner(self) -> TrialRecord:
        if ranking := self.ranking():
            return ranking[0]
        if broken := [record for record in self.files.trial_records() if record.cause]:
            first = broken[0]
            raise RunError(f"No trial gave a model. Trial {first.number} {first.status}: {first.cause}")
        raise RunError(f"No trial in {self.folder} has reached its first validation. Give it longer, with --resume.")

    def better_baselines(self) -> list[str]:
        """The baselines that beat the delivered model on the validation exam."""
        name, signed = self.objective.score_name, self.objective.signed
        best = ensemble["scores"][name] if (ensemble := self.ensemble) else self.winner().objective or 0
        scores = {baseline: entry["scores"].get(name) for baseline, entry in self.baselines.items()}
        return [b for b, score in scores.items() if b != CEILING and score is not None and signed(score) > signed(best)]

    @property
    def space(self) -> Space:
        """The space, ready to import its task."""
        if not self.trusted and (own := self._own_code()):
            raise InputError(
                f"{self.folder} uses its own code ({own[0]}). If you trust it, pass --trust, or trusted=True in Python."
            )
        if references(self.stored_space):
            self.files.check_starting_point()
        return importable(self.stored_space, self.files.source.download())

    def _own_code(self) -> list[str]:
        stored = self.stored_space
        if stored.own:  # Whatever it says of itself, since its weights may hold pickles.
            return [stored.own.name]
        return possible_references(stored, (record.params for record in self.files.present_records()))

    def task(self, params: Mapping[str, Any]) -> Task:
        """With a trial's values."""
        space = self.space
        return space.task_class(space.config(params), self.record.sessions_of(params))

    def weights(self, trial: TrialRecord) -> Weights:
        """The trial's best checkpoint that is free of NaN. A missing or damaged one is never passed over."""
        folder, problem = self.files.trial(trial.number), "only the best few trials keep theirs"
        record = folder.read()
        for kept in record.checkpoints:
            file, expected = folder.path / Path(kept.file).name, record.checksums.get(kept.file)
            try:
                weights = _loaded(file, verified(file, expected), has_checksum=bool(expected))
            except DamagedRunError:
                if folder.read() != record:  # The trial is running, and has replaced it meanwhile.
                    return self.weights(trial)
                raise
            if not has_nan(weights):
                return weights
            warn(f"{file} holds NaN, so it is passed over.")
            problem = f"{file} holds NaN"
        raise InputError(f"Trial {trial.number} of {self.folder} has no usable weights: {problem}.")

    def ensemble_members(self) -> list[tuple[dict[str, Any], Weights]]:
        """Each one's values and weights."""
        file, manifest = self.files.ensemble_weights, self.files.manifest
        if not self.ensemble:
            return []
        with _offering_the_single_model():
            has_checksum = bool(manifest.read().checksums.get(file.name))
            stored = _loaded(file, manifest.content(file.name) or b"", has_checksum=has_checksum)
            if any(has_nan(member["weights"]) for member in stored):
                raise DamagedRunError(f"{file} is damaged: it holds NaN. Copy it again.")
        return [(member["params"], member["weights"]) for member in stored]

    def searched_space(self) -> Space:
        """The stored space, with its ranges as the search has widened them."""
        return widened(self.stored_space, self.files.trial_records(), self.objective)

    def remaining_trials(self, total: int | None) -> int:
        records = self.files.trial_records()
        return max(total or sys.maxsize, len(records)) - sum(record.finished for record in records)

    def cache(self) -> Storage:
        """Where the run's sessions were prepared, if that is still there."""
        earlier = self.cache_entries()[0]
        return earlier.parent if earlier.exists() else self.files.cache

    def cache_entries(self) -> list[Storage]:
        return [self.files.cache_entry(name) for name in self.record.prepared]

    def prepared(self) -> list[Path] | None:
        """The sessions' cache folders on this machine, if they are all still there."""
        entries = self.cache_entries()
        folders = entries[0].map(local_entry, entries) if entries else []
        return list(filter(None, folders)) if all(folders) else None


def last_checkpoint(folder: TrialFolder) -> bytes | None:
    """A trial's newest checkpoint that is whole and free of NaN."""
    for file in folder.states():
        with suppress(checkpoint.DamagedCheckpointError, DamagedRunError):
            content = folder.content(file.name)
            if not has_nan(checkpoint.loads(content)["loop"]["model"]):
                return content
    return None


if TYPE_CHECKING:
    import pandas as pd


class _ReadOnce(RunFolder):
    def __init__(self, path: Storage) -> None:
        super().__init__(path)
        self._records = RunFolder(path).trial_records()

    def trial_records(self) -> list[TrialRecord]:
        return self._records

    present_records = trial_records


class Snapshot(Run):
    """Reads each file at most once. Its `stored_space` has the ranges as the search has widened them."""

    @classmethod
    def of(cls, run: Run | PathLike) -> "Snapshot":
        if isinstance(run, Snapshot):
            return run
        live = run if isinstance(run, Run) else opened(run)
        snapshot = cls(live.folder, trusted=live.trusted)
        snapshot.files = _ReadOnce(live.files.path)
        snapshot.stored_space = snapshot.searched_space()
        return snapshot

    @cached_property
    def history(self) -> "pd.DataFrame":
        return super().history

    @cached_property
    def baselines(self) -> dict[str, dict[str, Any]]:
        return super().baselines

    @cached_property
    def ensemble(self) -> dict[str, Any] | None:
        return super().ensemble

    @property
    def validated(self) -> bool:
        return self.objective != TRAINING_LOSS

    def baseline_objectives(self) -> dict[str, float]:
        scores = {name: entry["scores"].get(self.objective.score_name) for name, entry in self.baselines.items()}
        return {name: score for name, score in scores.items() if score is not None}

    def best_baseline(self) -> tuple[str, float] | None:
        rivals = [(name, score) for name, score in self.baseline_objectives().items() if name != CEILING]
        return max(rivals, key=lambda rival: self.objective.signed(rival[1]), default=None)

    def edges(self) -> dict[str, str]:
        """The keys whose winning value is at the "low" or "high" end of its range."""
        if len(self.ranking()) < 2:  # A lone trial has the defaults, which no score chose.
            return {}
        best, searched = self.best_settings, self.stored_space.searched
        return {key: side for key, one in searched.items() if one.applies(best) and (side := one.edge(best[key]))}


def score_family(name: str, scores: Iterable[str]) -> list[str]:
    """The objective, then the scores that are kinds of it, such as its modes."""
    stem = name if any(other.startswith(f"{name}_") for other in scores) else name.partition("_")[0]
    return [name, *(other for other in scores if other != name and f"{other}_".startswith(f"{stem}_"))]
