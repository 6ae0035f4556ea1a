"""Carries out `evaluate`: retrains on fresh seeds, and only then opens the test split."""

from pathlib import Path
from typing import Any

from raytrain_neuro.cluster.connection import connected
from raytrain_neuro.cluster.stopping import Stop
from raytrain_neuro.data.store import Store
from raytrain_neuro.errors import InputError, RunError
from raytrain_neuro.results import evaluation
from raytrain_neuro.results.changes import in_run_order
from raytrain_neuro.results.claim import locked
from raytrain_neuro.results.folder import RunFolder
from raytrain_neuro.results.intent import earlier_data
from raytrain_neuro.results.progress import Progress
from raytrain_neuro.results.report import write_report
from raytrain_neuro.results.request import Compute, normalised_data
from raytrain_neuro.results.run import Run
from raytrain_neuro.wording import count


def evaluate_run(
    run: Run, data: Any, seeds: int, runner_up: bool, compute: Compute, progress: Progress
) -> evaluation.Evaluation:
    space, stop = run.space, Stop()
    run.winner()
    chosen = run.ranking()[: 1 + runner_up]
    if not any(session.rows["test"] for session in run.record.sessions):
        raise InputError(f"{run.folder} has no test split: it was run with data.test_fraction=0.")
    prepared = run.prepared() if data is None else None
    sources = []
    if prepared is None:
        sources = space.task_class.sources(
            (earlier_data(run, space) or []) if data is None else normalised_data(data), space.config()
        )
    # Its own lock, so that a search which is still running can be evaluated.
    with locked(RunFolder(run.files.evaluation)), connected(run.files.logs / "evaluate.log", compute, stop):
        from raytrain_neuro.cluster import datasets, nodes, search, side_work

        plan = nodes.plan_for(compute, seeds, progress, independent=True)
        if prepared is None:
            prepared = in_run_order(
                run, datasets.prepare_sessions(run.stored_space, sources, run.files, compute, stop, progress)
            )
        nodes.check_shared([run.folder], prepared)
        blocks = datasets.SharedBlocks(Store(prepared))
        seeded = [evaluation.seed_run(run, trial, seeds, prepared) for trial in chosen]
        baselines = side_work.submit(evaluation.score_baselines_on_test, seeded[0], cpus=0)
        for trial, child in zip(chosen, seeded, strict=True):
            if search.remaining_trials(child, seeds):
                progress.notice(f"Retraining trial {trial.number} on {count(seeds, 'fresh seed')}.")
                starts = evaluation.fresh_seeds(run, trial, seeds)
                search.run_trials(child, starts, seeds, blocks, plan, stop, progress, thin=False)
            _check_not_stopped(stop, run.folder)
        comparison = evaluation.Comparison(seeded[0], side_work.result(baselines, stop))
        for trial, child in zip(chosen, seeded, strict=True):
            child.winner()
            records = child.files.trial_records()[:seeds]
            numbers = [record.number for record in records if record.status == "completed"]
            tasks = [side_work.submit(side_work.score_on_test, child, number, gpus=plan.gpus) for number in numbers]
            comparison.add(trial, records, [side_work.result(task, stop) for task in tasks])
        result = comparison.write(run)
    write_report(run)
    return result


def _check_not_stopped(stop: Stop, folder: Path) -> None:
    if stop.error:
        raise RunError(f"{stop.error} Evaluating {folder} again continues from here.")
    if stop.signal:
        raise KeyboardInterrupt
