"""Retrains a winner's settings on fresh seeds or folds, and scores the models on the test split."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from raytrain_neuro.data.store import Store, prefetch
from raytrain_neuro.results.folder import RunFolder
from raytrain_neuro.results.records import TrialRecord
from raytrain_neuro.results.run import Run, built_model
from raytrain_neuro.runner.baselines import Sums, baseline_sums
from raytrain_neuro.runner.bootstrap import BLOCKS, FEW_SESSIONS
from raytrain_neuro.runner.creation import write_run
from raytrain_neuro.runner.spec import RunSpec
from raytrain_neuro.spaces.dimension import Dimension
from raytrain_neuro.storage import Storage
from raytrain_neuro.training import checkpoint
from raytrain_neuro.training.exam import Exam
from raytrain_neuro.training.precision import weight_type

# A trial's values, and its weights as a checkpoint.
Member = tuple[Mapping[str, Any], bytes]


def seed_run(run: Run, trial: TrialRecord, seeds: int, entries: Sequence[Storage], folds: int | None = None) -> Run:
    """A run inside `evaluation/` whose trials are one search trial's settings on fresh seeds.

    With `folds`, `entries` has all the sessions for each fold in turn, and each trial trains on one fold's.
    """
    folder = RunFolder(run.files.evaluation / (f"trial-{trial.number:04}" + (f"-folds-{folds}" if folds else "")))
    space = run.stored_space.pinned({**trial.params, **({"data.folds": folds, "data.fold": 0} if folds else {})})
    search = space.search.model_copy(update={"trials": seeds * (folds or 1), "prune": False, "time_budget": None})
    searched = {key: Dimension(low=0, high=2**62, integer=True) for key in fresh_seeds(run, trial, 1, folds)[0]}
    paths = [f"../../{inner}" if (inner := entry.relative_to(run.files.path)) else str(entry) for entry in entries]
    changes: dict[str, Any] = {
        "space": replace(space, searched=searched, search=search).to_json(),
        "prepared": paths,
        "folds": folds,
    }
    if folds:
        changes["sessions"] = Store([entry.local for entry in entries]).sessions
    return write_run(folder, replace(RunSpec.of(run), record=run.record.model_copy(update=changes)))


def fresh_seeds(run: Run, trial: TrialRecord, seeds: int, folds: int | None = None) -> list[dict[str, int]]:
    used = (run.stored_space.values | trial.params)["train.seed"]
    each = [{"data.fold": fold} for fold in range(folds)] if folds else [{}]
    return [{"train.seed": used + 1 + number, **fold} for number in range(seeds) for fold in each]


def _blocks(spec: RunSpec, store: Store) -> int:
    tested = len({session.id for session in store.sessions if session.rows["test"]})
    return -(-BLOCKS // (spec.record.folds or 1)) if tested < FEW_SESSIONS else 1


def score_on_test(spec: RunSpec, store: Store, members: Sequence[Member], device: torch.device) -> Sums:
    """Of one model, or of the ensemble of several."""
    task, model = built_model([(spec.task(params), checkpoint.loads(weights)) for params, weights in members])
    data = spec.data_for(members[0][0], store)
    exam = Exam(task, data, "test", device=device, dtype=weight_type(task.config.train.precision))
    prefetch((one, "test") for one in data)
    model, blocks = model.to(device), _blocks(spec, store)
    return {session: exam.sums(model, session, blocks) for session in exam.data}


def score_baselines_on_test(spec: RunSpec, store: Store) -> dict[str, Sums]:
    each = [{"data.fold": fold} for fold in range(spec.record.folds)] if spec.record.folds else [{}]
    found = [baseline_sums(spec.task(fold), spec.data_for(fold, store), "test", _blocks(spec, store)) for fold in each]
    return {name: over_folds([one[name] for one in found]) for name in found[0] if all(name in one for one in found)}


def seeds_by_fold(run: Run, records: Sequence[TrialRecord], folds: int) -> list[list[Member]]:
    """Each fold's completed seeds, to be averaged. Empty unless every fold has several."""
    done = [one for one in records if one.status == "completed"]
    members = [[member(run, one) for one in done if one.params["data.fold"] == fold] for fold in range(folds)]
    return members if min(map(len, members)) > 1 else []


def member(run: Run, record: TrialRecord) -> Member:
    return record.params, checkpoint.dumps(run.weights(record))


def over_folds(folds: Sequence[Sums]) -> Sums:
    """Each session's blocks from every fold, which together cover its data once."""
    sessions = dict.fromkeys(session for fold in folds for session in fold)
    return {session: torch.cat([fold[session] for fold in folds if session in fold]) for session in sessions}
