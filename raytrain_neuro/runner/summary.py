"""Gathers what `evaluate` has retrained into the run's summary.json or folds.json."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from raytrain_neuro.data.session import Session, Split
from raytrain_neuro.data.spikes import intervals
from raytrain_neuro.errors import RunError
from raytrain_neuro.results.evaluation import Evaluation
from raytrain_neuro.results.folder import write_json
from raytrain_neuro.results.records import TrialRecord
from raytrain_neuro.results.run import Run
from raytrain_neuro.runner import evaluation
from raytrain_neuro.runner.comparison import Comparison, Results
from raytrain_neuro.runner.lineage import inherited_leak
from raytrain_neuro.runner.spec import RunSpec
from raytrain_neuro.training import checkpoint
from raytrain_neuro.training.task import Task

# Takes a run of seeds and some models, each one member or several to average. Gives their results on the test split.
Scorer = Callable[[Run, Sequence[Sequence[evaluation.Member]]], list[Results]]


def summarise(
    run: Run, retrained: Sequence[tuple[TrialRecord, Run]], seeds: int, baselines: Mapping[str, Results], scorer: Scorer
) -> dict[str, Any]:
    """`retrained` has the winner, and any runner-up, each with the run of its seeds."""
    winner, seeded = retrained[0]
    folds, each = seeded.record.folds, evaluation.each_fold(RunSpec.of(seeded), seeded.store())
    flaw = inherited_leak(run) or (_chosen_on_folds(run, seeded.record.sessions) if folds else None)
    comparison = Comparison(each[0][0], seeded.space.objective, [data for _, data in each], baselines, flaw)
    document: dict[str, Any] = {"trials": [], **({"folds": folds} if folds else {})}
    for trial, child in retrained:
        child.winner()
        records = child.files.trial_records()[: seeds * (folds or 1)]
        completed = [one for one in records if one.status == "completed"]
        by_seed: dict[int, list[Results]] = {}
        for one, results in zip(
            completed, scorer(child, [[evaluation.member(child, one)] for one in completed]), strict=True
        ):
            by_seed.setdefault(one.params["train.seed"], []).append(results)
        if not (whole := [evaluation.over_folds(one) for one in by_seed.values() if len(one) == (folds or 1)]):
            raise RunError(f"No seed completed on every fold: {next(one.cause for one in records if one.cause)}")
        listed = [{"seed": one.params["train.seed"], "status": one.status, "cause": one.cause} for one in records]
        document["trials"].append({"trial": trial.number, "seeds": listed, **comparison.entry(whole)})

    # The run's own ensemble has trained on most of every fold, so there the winner's seeds stand in for it.
    if folds and run.space.task_class.ensemble is not Task.ensemble:
        if models := evaluation.seeds_by_fold(seeded, seeded.files.trial_records()[: seeds * folds], folds):
            entry = comparison.entry([evaluation.over_folds(scorer(seeded, models))])
            document["ensemble"] = {"trials": [winner.number] * seeds, **entry}
    elif not folds and (ensemble := run.ensemble):
        members = [(params, checkpoint.dumps(weights)) for params, weights in run.ensemble_members()]
        document["checksum"] = ensemble["checksum"]
        document["ensemble"] = {"trials": ensemble["trials"], **comparison.entry(scorer(seeded, [members]))}
    return comparison.document(document["trials"][0]) | document


def write_summary(run: Run, document: Mapping[str, Any]) -> Evaluation:
    write_json(file := run.files.fold_scores if document.get("folds") else run.files.test_scores, document)
    return Evaluation(file)


def _chosen_on_folds(run: Run, folded: Sequence[Session]) -> str | None:
    """Says so if the folds may train or test on the data that chose the settings."""
    searched = {session.id: session for session in run.record.sessions if session.rows["val"]}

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
