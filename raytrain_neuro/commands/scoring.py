"""Scores baselines and trained models, and gathers the results of the seeds and folds that `evaluate` retrains."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from raytrain_neuro.commands.comparison import Comparison, Results, pooled_coverage
from raytrain_neuro.config.space import Dimension
from raytrain_neuro.data.seeds import keyed_seed
from raytrain_neuro.data.session import Session, Split
from raytrain_neuro.data.spikes import intervals
from raytrain_neuro.data.storage import Storage
from raytrain_neuro.data.store import SessionData, Store, prefetch
from raytrain_neuro.decoding.held_out import SessionResult, decoded_result
from raytrain_neuro.decoding.uncertainty import coverage_sums
from raytrain_neuro.inference.predictor import Predictor, what_to_average
from raytrain_neuro.messages import InputError, RunError
from raytrain_neuro.metrics.confidence import block_count
from raytrain_neuro.runs.ancestors import inherited_leak
from raytrain_neuro.runs.evaluation import Evaluation
from raytrain_neuro.runs.exam_identity import exam_identity
from raytrain_neuro.runs.folder import RunFolder, checksum, write_json
from raytrain_neuro.runs.migration.prepared import has_spikes, prepared_session
from raytrain_neuro.runs.records import TrialRecord
from raytrain_neuro.runs.run import Run
from raytrain_neuro.runs.spec import RunSpec, write_run
from raytrain_neuro.training import checkpoint
from raytrain_neuro.training.exam import Exam, Scores
from raytrain_neuro.training.task import Task, can_ensemble

# A trial's values, its weights as a checkpoint, and its share of an ensemble.
Member = tuple[Mapping[str, Any], bytes, int]
BASELINE_TYPE = torch.float32  # Whatever `train.precision` is.
ResultT = TypeVar("ResultT")


def _each_baseline(task: Task, exam: Exam, result: Callable[[Any, str], ResultT]) -> dict[str, dict[str, ResultT]]:
    """By baseline and session, `result(model, session)`."""
    found: dict[str, dict[str, ResultT]] = {}
    for session, data in exam.data.items():
        for name, model in task.baselines(data).items() if data.session.rows["train"] else ():
            found.setdefault(name, {})[session] = result(model, session)
    return found


def baseline_scores(task: Task, data: Sequence[SessionData], split: Split) -> dict[str, Scores]:
    """A baseline that some session lacks is left out."""
    exam = Exam(task, data, split, dtype=BASELINE_TYPE)
    states = _each_baseline(task, exam, lambda model, session: exam.blocks(model, session)[0])
    return {name: exam.scores_from(own) for name, own in states.items() if len(own) == len(exam.data)}


def validation_baselines(spec: RunSpec, store: Store) -> dict[str, Any]:
    """What baselines.json holds."""
    found = baseline_scores(spec.task(), store, "val")
    return {name: {"scores": one.overall, "by_session": one.by_session} for name, one in found.items()}


def _result(task: Task, exam: Exam, folds: int | None, model: Any, session: str) -> SessionResult:
    data, blocks = exam.data[session], block_count(len(exam.data), folds)
    if task.output_layout(data.session).decodes_targets:
        return decoded_result(Predictor(task, model), data, blocks)
    return SessionResult(exam.blocks(model, session, blocks))


def model_results(predictor: Predictor, data: Sequence[SessionData], folds: int | None = None) -> Results:
    exam = predictor.exam(data, "test")
    prefetch((one, "test") for one in data)
    return {session: _result(predictor.task, exam, folds, predictor.module, session) for session in exam.data}


def baseline_results(folds: Sequence[tuple[Task, Store]]) -> dict[str, Results]:
    """For each fold's task and sessions, or for the run's own as the only fold."""
    exams = [(task, exam) for task, data in folds if (exam := Exam(task, data, "test", dtype=BASELINE_TYPE)).data]
    found = [_each_baseline(task, exam, partial(_result, task, exam, len(folds))) for task, exam in exams]
    return {name: over_folds([one.get(name, {}) for one in found]) for name in found[0]}


def baselines_on_both_splits(task: Task, store: Store) -> tuple[dict[str, Results], dict[str, dict[str, float]]]:
    """Their test results, and the validation scores of those that every session has. Each is fitted once."""
    test, val = (Exam(task, store, split, dtype=BASELINE_TYPE) for split in ("test", "val"))
    results: dict[str, Results] = {}
    states: dict[str, dict[str, Any]] = {}
    for data in (one for one in store if one.session.rows["train"]):
        session = data.session.id
        for name, model in task.baselines(data).items():
            if session in test.data:
                results.setdefault(name, {})[session] = _result(task, test, None, model, session)
            if session in val.data:
                states.setdefault(name, {})[session] = val.blocks(model, session)[0]
    return results, {name: val.scores_from(own).overall for name, own in states.items() if len(own) == len(val.data)}


def score_on_test(spec: RunSpec, store: Store, device: torch.device, members: Sequence[Member]) -> Results:
    """Of one model, or of the ensemble of several. Empty if those can't be averaged."""
    networks = [(spec.task(params), checkpoint.loads(weights)) for params, weights, _ in members]
    data = spec.data_for(members[0][0], store)
    try:
        averages = what_to_average(networks, data, "test") if len(members) > 1 else "outputs"
    except InputError:
        return {}
    predictor = Predictor.of(networks, averages, [share for _, _, share in members])
    predictor.module.to(device)
    results = model_results(predictor, data, spec.record.folds)
    for one in data:
        if one.session.id in results and predictor.task.output_layout(one.session).decodes_targets:
            results[one.session.id] = replace(results[one.session.id], coverage=coverage_sums(predictor, one))
    return results


def each_fold(spec: RunSpec, store: Store) -> list[tuple[Task, Store]]:
    each = [{"data.fold": fold} for fold in range(spec.record.folds)] if spec.record.folds else [{}]
    return [(spec.task(fold), spec.data_for(fold, store)) for fold in each]


def score_baselines_on_test(spec: RunSpec, store: Store) -> dict[str, Results]:
    return baseline_results(each_fold(spec, store))


def over_folds(folds: Sequence[Results]) -> Results:
    """Each session's blocks and estimates from every fold, which together cover its data once."""
    joined = {}
    for session in dict.fromkeys(session for fold in folds for session in fold):
        each = [fold[session] for fold in folds if session in fold]
        estimates: dict[str, Any] = {
            name: tuple(map(np.concatenate, zip(*(one.estimates[name] for one in each), strict=True)))
            for name in each[0].estimates
        }
        blocks, shifted = [b for one in each for b in one.blocks], [b for one in each for b in one.shifted]
        joined[session] = SessionResult(blocks, estimates, shifted, pooled_coverage(each))
    return joined


def seed_run(run: Run, trial: TrialRecord, seeds: int, entries: Sequence[Storage], folds: int | None = None) -> Run:
    """A run inside `evaluation/` whose trials are one search trial's settings on fresh seeds.

    With `folds`, `entries` has all the sessions for each fold in turn, and each trial trains on one fold's.
    """
    name, sessions = f"trial-{trial.number:04}", run.record.sessions
    if folds:  # Models that were trained on other folds must never be taken for these.
        sessions, count = Store([entry.local for entry in entries]).sessions, len(sessions)
        if not all(any(one.rows["test"] for one in sessions[fold * count :][:count]) for fold in range(folds)):
            raise InputError(f"--folds: the sessions have too few rows for {folds} folds. Give fewer.")
        splits = keyed_seed(*(repr(session.intervals or session.rows) for session in sessions))
        name += f"-folds-{folds}-{splits % 16**6:06x}"
    folder = RunFolder(run.files.evaluation / name)
    space = run.stored_space.pinned({**trial.params, **({"data.folds": folds, "data.fold": 0} if folds else {})})
    search = space.search.model_copy(update={"trials": seeds * (folds or 1), "prune": False, "time_budget": None})
    searched = {key: Dimension(low=0, high=2**62, integer=True) for key in fresh_seeds(run, trial, 1, folds)[0]}
    paths = [f"../../{inner}" if (inner := entry.relative_to(run.files.path)) else str(entry) for entry in entries]
    changes: dict[str, Any] = {
        "space": replace(space, searched=searched, search=search).to_json(),
        "prepared": paths,
        "folds": folds,
        "sessions": sessions,
    }
    return write_run(folder, replace(RunSpec.of(run), record=run.record.model_copy(update=changes)))


def fresh_seeds(run: Run, trial: TrialRecord, seeds: int, folds: int | None = None) -> list[dict[str, int]]:
    used = (run.stored_space.values | trial.params)["train.seed"]
    each = [{"data.fold": fold} for fold in range(folds)] if folds else [{}]
    return [{"train.seed": used + 1 + number, **fold} for number in range(seeds) for fold in each]


# Takes a run of seeds and some models, each one member or several to average. Gives their results on the test split.
Scorer = Callable[[Run, Sequence[Sequence[Member]]], list[Results]]


def evaluation_document(
    run: Run, retrained: Sequence[tuple[TrialRecord, Run]], seeds: int, baselines: Mapping[str, Results], scorer: Scorer
) -> dict[str, Any]:
    """`retrained` has the winner, and any runner-up, each with the run of its seeds."""
    winner, seeded = retrained[0]
    folds, each = seeded.record.folds, each_fold(RunSpec.of(seeded), seeded.store())
    flaw = inherited_leak(run) or (_chosen_on_folds(run, seeded.record.sessions) if folds else None)
    comparison = Comparison(each[0][0], seeded.space.objective, [data for _, data in each], baselines, flaw)
    document: dict[str, Any] = {"trials": [], **({"folds": folds} if folds else {"exam": _exam(run, each[0][1])})}
    for trial, child in retrained:
        child.winner()
        records = child.files.trial_records()[: seeds * (folds or 1)]
        completed = [one for one in records if one.status == "completed"]
        by_seed: dict[int, list[Results]] = {}
        for one, results in zip(completed, scorer(child, [[_member(child, one)] for one in completed]), strict=True):
            by_seed.setdefault(one.params["train.seed"], []).append(results)
        if not (whole := [over_folds(one) for one in by_seed.values() if len(one) == (folds or 1)]):
            raise RunError(f"No seed completed on every fold: {next(one.cause for one in records if one.cause)}")
        listed = [{"seed": one.params["train.seed"], "status": one.status, "cause": one.cause} for one in records]
        document["trials"].append({"trial": trial.number, "seeds": listed, **comparison.entry(whole)})

    # The run's own ensemble has trained on most of every fold, so there the winner's seeds stand in for it.
    if folds and can_ensemble(run.space.task_class):
        done = [one for one in seeded.files.trial_records()[: seeds * folds] if one.status == "completed"]
        models = [[_member(seeded, one) for one in done if one.params["data.fold"] == fold] for fold in range(folds)]
        if min(map(len, models)) > 1 and all(averaged := scorer(seeded, models)):
            entry = comparison.entry([over_folds(averaged)])
            document["ensemble"] = {"trials": [winner.number] * seeds, **entry}
    elif not folds and (ensemble := run.ensemble):
        pairs = zip(run.ensemble_members(), ensemble["weights"], strict=True)
        members = [(params, checkpoint.dumps(weights), share) for (params, weights), share in pairs]
        document["checksum"] = ensemble["checksum"]
        document["ensemble"] = {"trials": ensemble["trials"], **comparison.entry(scorer(seeded, [members]))}
    return comparison.document(document["trials"][0]) | document


def _exam(run: Run, store: Store) -> dict[str, Any]:
    """A session without intervals is told by the hashes of its rows, which are in the order of the splits."""
    exam = exam_identity(run.stored_space, run.space.objective, store.sessions)
    for session, folder in zip(store.sessions, store.folders, strict=True):
        if not has_spikes(session):
            hashes = [one.tobytes() for _, one in sorted(prepared_session(folder).content.items())]
            exam["sessions"][session.id]["rows"] = checksum(b"".join([repr(session.rows).encode(), *hashes]))[:16]
    return exam


def write_summary(run: Run, document: Mapping[str, Any]) -> Evaluation:
    write_json(file := run.files.fold_scores if document.get("folds") else run.files.test_scores, document)
    return Evaluation(file)


def _chosen_on_folds(run: Run, folded: Sequence[Session]) -> str | None:
    """Says so if the folds may train or test on the data that chose the settings."""
    searched = {session.id: session for session in run.record.sessions if session.rows["val"] and has_spikes(session)}

    def spans(session: Session, *splits: Split) -> np.ndarray:
        return intervals.merge(np.array([one for split in splits for one in session.intervals[split]]).reshape(-1, 2))

    for session in folded if run.record.kind == "tune" else ():
        if (own := searched.get(session.id)) and (
            not own.intervals
            or intervals.duration(intervals.intersect(spans(session, "train", "test"), spans(own, "val"))) > 1e-3
        ):
            return (
                f"the folds of {session.id} can't be kept clear of the data on which the settings were chosen. "
                "Search again, and then cross-validate"
            )
    return None


def _member(run: Run, record: TrialRecord) -> Member:
    return record.params, checkpoint.dumps(run.weights(record)), 1
