"""Carries out `evaluate`: retrains on fresh seeds, and only then opens the test split."""

import shlex
from collections.abc import Sequence
from typing import Any

from raytrain_neuro.cluster.connection import Connection, connected
from raytrain_neuro.data.source import Source
from raytrain_neuro.data.store import Store
from raytrain_neuro.errors import InputError, InterruptedRun, RunError
from raytrain_neuro.results.claim import Claim
from raytrain_neuro.results.evaluation import Evaluation
from raytrain_neuro.results.records import TrialRecord
from raytrain_neuro.results.report import write_report
from raytrain_neuro.results.run import Run
from raytrain_neuro.runner import evaluation, sizing
from raytrain_neuro.runner.changes import in_run_order
from raytrain_neuro.runner.failures import explained
from raytrain_neuro.runner.progress import Progress
from raytrain_neuro.runner.request import Compute, data_flags, normalised_data
from raytrain_neuro.runner.resolution import earlier_data
from raytrain_neuro.runner.sessions import find_sources
from raytrain_neuro.runner.spec import RunSpec
from raytrain_neuro.runner.stopping import Stop
from raytrain_neuro.runner.storing import uploaded_afterwards, writing
from raytrain_neuro.storage import Storage
from raytrain_neuro.training import checkpoint
from raytrain_neuro.wording import count


def evaluate_run(run: Run, data: Any, seeds: int, runner_up: bool, compute: Compute, progress: Progress) -> Evaluation:
    space, log = run.space, run.files.logs / "evaluate.log"
    run.winner()
    chosen = run.ranking()[: 1 + runner_up]
    if not any(session.rows["test"] for session in run.record.sessions):
        raise InputError(f"{run.folder} has no test split: it was run with data.test_fraction=0.")
    words = ["raytrain-neuro", "evaluate", str(run.folder), "--seeds", str(seeds), *compute.flags(), *data_flags(data)]
    again = shlex.join([*words, *["--runner-up"] * runner_up, *["--trust"] * run.trusted])
    stop = Stop(resume=again)
    with explained(again, log):
        progress.doing("fetching and checking the data")
        sources = None
        if data is not None or not run.prepared():
            given = (earlier_data(run, space) or []) if data is None else normalised_data(data)
            sources = find_sources(space, given, progress)
        try:
            # Its own claim, so that a search which is still running can be evaluated.
            with (
                Claim(run.files.evaluation) as claim,
                uploaded_afterwards(log, stop),
                connected(log, compute, stop, progress) as connection,
            ):
                result = _evaluate(run, chosen, seeds, sources, compute, claim, connection)
        except KeyboardInterrupt:
            raise InterruptedRun(None, again, stop.signal or 2) from None
    write_report(run)
    return result


def _evaluate(
    run: Run,
    chosen: Sequence[TrialRecord],
    seeds: int,
    sources: Sequence[Source] | None,
    compute: Compute,
    claim: Claim,
    connection: Connection,
) -> Evaluation:
    import ray

    from raytrain_neuro.cluster import datasets, nodes, remote_tasks, search
    from raytrain_neuro.cluster.groups import WorkerGroups

    stop, progress = connection.stop, connection.progress
    plan = nodes.plan_for(compute, seeds, connection, independent=True)
    entries, unstored = run.cache_entries(), list[Storage]()
    if sources is None:
        nodes.check_nodes()
    else:
        cache = Storage.of(compute.cache_dir or run.files.cache)
        entries, unstored = datasets.prepare_sessions(run.space, run.files.source_files(), sources, cache, connection)
        entries = in_run_order(run, entries)
    folders = [entry.local for entry in entries]
    seeded = [evaluation.seed_run(run, trial, seeds, entries) for trial in chosen]
    specs = [ray.put(RunSpec.of(child)) for child in seeded]
    if not compute.threads:
        plan = remote_tasks.with_useful_threads(
            plan, sizing.measure(RunSpec.of(seeded[0])), specs[0], folders, connection
        )
    progress.notice(nodes.describe_plan(plan))
    with datasets.shared_data(Store(folders), run.files.evaluation, plan, connection) as data:
        baselines = remote_tasks.beside_the_driver(connection, evaluation.score_baselines_on_test, specs[0], folders)
        for trial, child, spec in zip(chosen, seeded, specs, strict=True):
            with writing(child, claim, stop, progress, keep_all=True) as writer:
                while unstored:
                    writer.submit(unstored.pop().upload)
                if child.remaining_trials(seeds):
                    progress.notice(f"Retraining trial {trial.number} on {count(seeds, 'fresh seed')}.")
                    starts = evaluation.fresh_seeds(run, trial, seeds)
                    work = search.Search(child, spec, data, plan.threads, starts, seeds)
                    search.run_trials(work, WorkerGroups(plan, connection), writer, connection)
            if stop():
                raise RunError(stop.error) if stop.error else KeyboardInterrupt
        progress.doing("scoring the test split")
        comparison = evaluation.Comparison(seeded[0], remote_tasks.result(baselines, stop))
        scoring = remote_tasks.score_on_test.options(num_gpus=plan.gpus, runtime_env=connection.runtime_env)
        for trial, child, spec in zip(chosen, seeded, specs, strict=True):
            child.winner()
            records = child.files.trial_records()[:seeds]
            completed = [record for record in records if record.status == "completed"]
            tasks = [scoring.remote(spec, data, one, checkpoint.dumps(child.weights(one))) for one in completed]
            comparison.add(trial, records, [remote_tasks.result(task, stop) for task in tasks])
    claim.check()
    return comparison.write(run)
