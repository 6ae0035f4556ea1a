"""Carries out `score`: a model that was trained anywhere is scored as `evaluate` scores ours. This needs no Ray."""

import math
import os
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from raytrain_neuro.cluster.sessions import as_in_a_task, checked_sources, try_to_prepare, without_duplicates
from raytrain_neuro.commands.comparison import Comparison, Results
from raytrain_neuro.commands.scoring import baselines_on_both_splits, model_results
from raytrain_neuro.config.load import load_space
from raytrain_neuro.config.own_code import relocated
from raytrain_neuro.config.space import Space
from raytrain_neuro.data.config import SKIP_KEY
from raytrain_neuro.data.folders import normalised_data
from raytrain_neuro.data.source import Source, reading
from raytrain_neuro.data.spikes import Recording, refuse_unused
from raytrain_neuro.data.spikes.readers import SpikeSource
from raytrain_neuro.data.spikes.recording import load_recording
from raytrain_neuro.data.storage import PathLike, Storage, naming_urls
from raytrain_neuro.data.store import Store
from raytrain_neuro.decoding.estimates import mean_scores
from raytrain_neuro.decoding.held_out import predicted_result
from raytrain_neuro.decoding.outside import FunctionDecoder, Predictions, UncoveredError
from raytrain_neuro.decoding.timeline import TargetRows
from raytrain_neuro.inference.predictor import Predictor
from raytrain_neuro.messages import InputError, RunError, listed, suggest, warn
from raytrain_neuro.metrics.confidence import block_count
from raytrain_neuro.models.mtm import MtmModelConfig, OwnMtmNetwork
from raytrain_neuro.reports import write_report
from raytrain_neuro.runs.evaluation import Evaluation, made_by_score
from raytrain_neuro.runs.exam_identity import CAUSAL_KEY, decides_exam, exam_identity
from raytrain_neuro.runs.folder import RunFolder, write_json
from raytrain_neuro.runs.leaderboard import files_of
from raytrain_neuro.runs.run import Run, opened
from raytrain_neuro.search.progress import Progress, progress_for
from raytrain_neuro.training.exam import Exam
from raytrain_neuro.training.task import Task

TRAINED_ELSEWHERE = "It was trained elsewhere, so we can't check that it kept clear of the test split"
NO_SHIFTED_SPIKES = (
    "Predictions can't be made again from shifted spikes, and a model may follow the times of trials or pauses "
    "instead. A function of counts gets the full test against chance."
)
USUAL_COURSE = (
    "the mean prediction of the other trials or stretches at the same time from their start, if they were many"
)


def score(
    predictions: Any,
    *,
    data: Any = None,
    space: PathLike = "decode",
    overrides: Mapping[str, Any] | None = None,
    out: Run | PathLike | None = None,
    seconds: float | None = None,
    progress: bool | Progress = True,
) -> Evaluation:
    """Score a model that was trained anywhere on the test split that `tune` holds out for this data and these settings.

    Args:
        predictions: One of these, or a list of them for several seeds.

            - By session, `{"timestamps": (samples,) seconds, TARGET: (samples, ...) values in its own units}`. A
              trial's target has a row for each of `Recording.trials`, or of the places there that `"trials"` lists.
              Classes are labels, or probabilities in the labels' sorted order.
            - A SESSION.npz file with those arrays, or a folder of them.
            - A function from a (windows, bins, units) tensor of counts to such values for each bin or window, in a
              dict if there are several targets. For masked modelling it takes `(counts, hidden, session, mode)` and
              gives log-rates, as `model.network` does. A dict gives each session a function of its own.
        overrides: The `data.` and `exam.` keys, `model.causal` and `search.objective`.
        out: A folder, or a run of your own loop or LightningModule. By default, runs/score-<time>.
        seconds: What training took, for `compare`.
    """
    files = files_of(out or f"runs/score-{time.strftime('%Y%m%d-%H%M%S')}")
    run = _checked_destination(files, out)
    trial = run.winner().number if run else 0
    if seconds is not None and not (isinstance(seconds, int | float) and 0 < seconds < math.inf):
        raise InputError(f"--seconds must be a positive number, not {seconds!r}.")
    if not (seeds := list(predictions) if isinstance(predictions, list | tuple) else [predictions]):
        raise InputError("predictions is empty. Give one model's, or a list with one for each seed.")
    with (
        progress_for(progress) as reporter,
        naming_urls(),
        tempfile.TemporaryDirectory(prefix="raytrain-neuro-") as cache,
    ):
        seeds = [_from_files(Storage.of(one)) if isinstance(one, str | os.PathLike) else one for one in seeds]
        scorer = _Scorer(_exam_space(space, overrides or {}), data, overrides or {}, Path(cache), reporter)
        document = scorer.document(seeds, trial) | {"seconds": seconds}
    _checked_destination(files, out)
    write_json(files.test_scores, document)
    if run:
        write_report(run)
    return Evaluation(files.test_scores)


def _checked_destination(files: RunFolder, out: Run | PathLike | None) -> Run | None:
    if files.path.exists() and not files.path.is_dir():
        raise InputError(f"--out: {files.path} is a file. Give a folder.")
    run = opened(out) if out and files.record_file.exists() else None
    if run and run.record.sessions:
        raise InputError(
            f"--out: {files.path} has its own data, so `evaluate` gives its test scores. Give a new folder."
        )
    if files.test_scores.exists() and not (out and made_by_score(files.test_scores)):
        raise InputError(
            f"{files.test_scores} exists, and isn't for `score` to replace. Move it, or give another --out."
        )
    return run


def _exam_space(space: PathLike, overrides: Mapping[str, Any]) -> Space:
    for key, value in overrides.items():
        for one in [f"{key}.{inner}" for inner in value] if "." not in key and isinstance(value, Mapping) else [key]:
            if not decides_exam(one) and one != "search.objective":
                raise InputError(
                    f"{one} changes no score. Give data. and exam. keys, {CAUSAL_KEY} or search.objective."
                )
    return load_space(space, overrides)


def _from_files(place: Storage) -> dict[str, dict[str, np.ndarray]]:
    """A file is named after its session, unless it has the array `session`."""
    if not place.exists():
        raise InputError(f"{place}: no such file or folder.")
    local, found = place.download() if place.scheme else place.local, {}
    for path in sorted(local.glob("[!.]*.npz")) if local.is_dir() else [local]:
        try:
            with np.load(path, allow_pickle=False) as file:
                arrays = dict(file)
        except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile):
            raise InputError(f"{path} isn't an .npz file of plain arrays, as numpy.savez writes.") from None
        if (session := str(arrays.pop("session", path.stem))) in found:
            raise InputError(f"{place} has two files for session {session}.")
        found[session] = arrays
    if not found:
        raise InputError(f"{place} has no .npz file. Give one for each session, as SESSION.npz.")
    return found


def _prepared(space: Space, sources: Sequence[Source], cache: Path, progress: Progress) -> Store:
    entries = []
    for done, source in enumerate(sources):
        progress.doing(f"preparing sessions, {done} of {len(sources)} done")
        with as_in_a_task():
            row = try_to_prepare(space, source, cache)
        if row["disk"]:
            raise RunError(f"{cache} can't be written: the disk is full. Make room, or set TMPDIR.")
        if row["error"] and not space.values[SKIP_KEY]:
            raise InputError(row["error"])
        if row["error"]:
            progress.notice(f"Skipped: {row['error']}")
        else:
            entries.append(Storage.of(cache / row["entry"]))
    if not entries:
        raise InputError("No session could be read.")
    return Store([entry.local for entry in without_duplicates(entries, progress.notice)])


def _recording(source: Source) -> Recording:
    assert isinstance(source, SpikeSource) and source.config
    with reading(source):
        return load_recording(source, source.config)


def _call(function: Callable[..., Any], *inputs: Any) -> Any:
    """A network gets its tensors on its own device, and in its own type."""
    if isinstance(function, torch.nn.Module) and (first := next(function.parameters(), None)) is not None:
        counts, *others = inputs
        inputs = (counts.to(first), *(one.to(first.device) if isinstance(one, torch.Tensor) else one for one in others))
    return function(*inputs)


@contextmanager
def _in_evaluation_mode(functions: Sequence[Any]) -> Iterator[None]:
    modes = {part: part.training for one in functions if isinstance(one, torch.nn.Module) for part in one.modules()}
    try:
        for part in modes:
            part.training = False
        yield
    finally:
        for part, training in modes.items():
            part.training = training


@dataclass(frozen=True)
class _Seed:
    """One model's results. `labelled` names the targets that it gave as labels."""

    test: Results
    validation: dict[str, float]
    labelled: set[str] = field(default_factory=set)


class _Scorer:
    def __init__(self, space: Space, data: Any, overrides: Mapping[str, Any], cache: Path, progress: Progress) -> None:
        self._space, self._progress = space, progress
        sources = checked_sources(space, normalised_data(data), None, progress)
        refuse_unused(sources, overrides)
        self._sources, self._store = {one.id: one for one in sources}, _prepared(space, sources, cache, progress)
        self._task: Task = space.task_class(space.config(), self._store.sessions)
        self._decodes = self._task.output_layout(self._task.sessions[0]).decodes_targets
        if not self._decodes and not isinstance(getattr(self._task.config, "model", None), MtmModelConfig):
            raise InputError(f"score is for decoding and for masked modelling, and the space {space.name} is neither.")
        self._test, self._val = (Exam(self._task, self._store, split) for split in ("test", "val"))
        if not self._test.data:
            raise InputError("The data has no test split. Raise data.test_fraction.")
        if reason := self._task.cannot_score(space.objective.score_name):
            raise InputError(f"{space.objective.score_name} can't be scored on this data: {reason}.")

    def document(self, given: Sequence[Any], trial: int) -> dict[str, Any]:
        by_session = [self._by_session(one) for one in given]
        if len(kinds := {callable(part) for one in by_session for part in one.values()}) > 1:
            raise InputError("Give either predictions or functions, and not some of each.")
        if not (functions := kinds.pop()) and not self._decodes:
            raise InputError(
                "Masked modelling needs a function of (counts, hidden, session, mode), since hidden counts must never "
                "reach the model."
            )
        self._progress.doing("scoring the test split")
        seeds = [(self._of_functions if functions else self._of_predictions)(one) for one in by_session]
        self._progress.doing("fitting the baselines")
        baselines, validated = baselines_on_both_splits(self._task, self._store)
        space, usual = self._space, None if functions else USUAL_COURSE
        comparison = Comparison(self._task, space.objective, [self._store], baselines, subtracted=usual)
        entry = comparison.entry([one.test for one in seeds])
        document, cautions = comparison.document(entry), self._cautions(seeds, functions=functions)
        for name, one in document["baselines"].items():
            one["validation"] = validated.get(name, {})
        numbered = [{"seed": number, "status": "completed", "cause": None} for number in range(len(seeds))]
        return document | {
            "made_by": "score",
            "given": "function" if functions else "predictions",
            "exam": exam_identity(relocated(space), space.objective, self._store.sessions),
            "result": " ".join(filter(None, [document["result"], *cautions * document["valid"]])),
            "cautions": cautions,
            "validation": mean_scores([one.validation for one in seeds] * all(one.validation for one in seeds)),
            "trials": [{"trial": trial, "seeds": numbered, **entry}],
        }

    def _cautions(self, seeds: Sequence[_Seed], *, functions: bool) -> list[str]:
        found = [f"{TRAINED_ELSEWHERE}{' and of later bins' * bool(self._space.values.get(CAUSAL_KEY))}."]
        found += [] if functions else [NO_SHIFTED_SPIKES]
        if labelled := sorted({name for one in seeds for name in one.labelled}):
            found.append(
                f"{', '.join(labelled)} came as labels, whose every miss costs d2 dearly: give probabilities, or go by "
                "balanced_accuracy."
            )
        return found

    def _by_session(self, given: Any) -> Mapping[str, Any]:
        known = [session.id for session in self._store.sessions]
        if callable(given):
            return dict.fromkeys(known, given)
        if not isinstance(given, Mapping):
            raise InputError(
                f"predictions must be a dict by session, a path or a function, not {type(given).__name__}."
            )
        given = {str(name): one for name, one in given.items()}
        if unknown := [name for name in given if name not in known]:
            raise InputError(
                f"The predictions are by session, and there is no {unknown[0]!r}. {suggest(unknown[0], known)}"
            )
        if lacking := [name for name in self._test.data if name not in given]:
            raise InputError(f"There are no predictions for {listed(lacking, 5)}. Add them, or set data.sessions.")
        return given

    def _of_predictions(self, given: Mapping[str, Any]) -> _Seed:
        test, validation, labelled, uncovered = {}, {}, set(), []
        for data in (one for one in self._store if one.session.id in given):
            name = data.session.id
            try:
                own = Predictions(data, given[name], cache(partial(_recording, self._sources[name])))
                if name in self._test.data:
                    estimates = own.estimates(rows := TargetRows.of(data, "test"), "test")
                    test[name] = predicted_result(data.session, rows, estimates, block_count(len(self._test.data)))
            except InputError as error:
                raise InputError(f"The predictions for {name}: {error}") from None
            labelled |= {target for target, one in own.values.items() if one.labels}
            try:
                if name in self._val.data:
                    estimates = own.estimates(rows := TargetRows.of(data, "val"), "val")
                    validation[name] = predicted_result(data.session, rows, estimates, 1).blocks[0]
            except UncoveredError as error:
                uncovered.append(f"in {name}, {error}")
        if lacking := [name for name in self._val.data if name not in validation]:
            warn(f"There is no validation score: {uncovered[0] if uncovered else f'{lacking[0]} has no predictions.'}")
        return _Seed(test, self._val.scores_from(validation).overall if validation and not lacking else {}, labelled)

    def _of_functions(self, given: Mapping[str, Any]) -> _Seed:
        def log_rates(counts: torch.Tensor, hidden: torch.Tensor, session: int, mode: str) -> torch.Tensor:
            # Copies, since the same counts are then scored.
            made = _call(given[self._store.sessions[session].id], counts.clone(), hidden.clone(), session, mode)
            if (shape := tuple(getattr(made, "shape", ()))) != counts.shape:
                raise InputError(f"The function must give log-rates of shape {tuple(counts.shape)}, not {shape}.")
            return torch.as_tensor(made).to(counts)

        decoder = FunctionDecoder(lambda counts, session: _call(given[session.id], counts))
        model = decoder if self._decodes else OwnMtmNetwork(log_rates)  # type: ignore[arg-type]
        with _in_evaluation_mode(list(given.values())):
            test = model_results(Predictor(self._task, model), self._store)
            covered = self._val.data and self._val.data.keys() <= given.keys()
            validation = self._val.score(model).overall if covered else {}
        if lost := [name for name, one in test.items() if not all(block.sums.isfinite().all() for block in one.blocks)]:
            raise InputError(f"The function's outputs, or their scores, aren't finite in session {lost[0]}.")
        return _Seed(test, validation, decoder.labelled)
