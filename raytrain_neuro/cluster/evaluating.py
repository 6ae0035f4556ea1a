"""Carries out `evaluate`: retrains on fresh seeds, and only then opens the test split."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from raytrain_neuro.cluster.connection import Connection, connected
from raytrain_neuro.data.source import Source
from raytrain_neuro.data.store import Store
from raytrain_neuro.errors import InputError, InterruptedRun, RunError
from raytrain_neuro.results.claim import Claim
from raytrain_neuro.results.evaluation import Evaluation
from raytrain_neuro.results.report import write_report
from raytrain_neuro.results.run import Run
from raytrain_neuro.runner import evaluation, probing, sizing
from raytrain_neuro.runner.changes import in_run_order
from raytrain_neuro.runner.evaluation_request import EvaluationRequest, check_request
from raytrain_neuro.runner.failures import explained
from raytrain_neuro.runner.lineage import lineage_for_folds, stored_lineage, with_lineage
from raytrain_neuro.runner.progress import Progress
from raytrain_neuro.runner.request import normalised_data
from raytrain_neuro.runner.resolution import earlier_data
from raytrain_neuro.runner.sessions import find_sources
from raytrain_neuro.runner.spec import RunSpec
from raytrain_neuro.runner.stopping import Stop
from raytrain_neuro.runner.storing import uploaded_afterwards, writing
from raytrain_neuro.runner.summary import summarise, write_summary
from raytrain_neuro.storage import Storage
from raytrain_neuro.wording import count


def evaluate_run(run: Run, request: EvaluationRequest, progress: Progress) -> Evaluation:
    check_request(run, request)
    space = probing.probing_space(run, request.overrides) if request.overrides else run.space
    again, log, data = request.command(run), run.files.logs / "evaluate.log", request.data
    stop = Stop(resume=again)
    with explained(again, log), tempfile.TemporaryDirectory(prefix="raytrain-neuro-") as scratch:
        progress.doing("fetching and checking the data")
        sources = None
        if data is not None or request.folds or request.overrides or not run.prepared():
            given = earlier_data(run, run.space) if data is None else normalised_data(data)
            if given is None:
                raise InputError(f"This needs the recordings of {run.folder} again. Give them with --data, or data=.")
            lineage = lineage_for_folds(run) if request.folds else stored_lineage(run)
            sources = find_sources(with_lineage(space, lineage), given, progress)
        probed = probing.with_targets(run, space, sources or [], Path(scratch)) if request.overrides else None
        try:
            # Its own claim, so that a search which is still running can be evaluated.
            with Claim(run.files.evaluation) as claim:
                with uploaded_afterwards(log, stop), connected(log, request.compute, stop, progress) as connection:
                    document, folders = _evaluate(run, request, sources, claim, connection)
                progress.doing("decoding the targets")
                if not request.folds and document["valid"]:
                    document |= probing.probe(run, probed or folders)
                claim.check()
                result = write_summary(run, document)
        except KeyboardInterrupt:
            raise InterruptedRun(None, again, stop.signal or 2) from None
    write_report(run)
    return result


def _prepared(
    run: Run, request: EvaluationRequest, sources: Sequence[Source] | None, connection: Connection
) -> tuple[list[Storage], list[Storage]]:
    """The sessions' cache entries, for each fold in turn, and those of them that are still to be uploaded."""
    from raytrain_neuro.cluster import datasets, nodes

    if sources is None:
        nodes.check_nodes()
        return run.cache_entries(), []
    cache, entries, unstored = Storage.of(request.compute.cache_dir or run.files.cache), [], []
    for fold in range(request.folds or 1):
        space = run.space.pinned({"data.folds": request.folds, "data.fold": fold} if request.folds else {})
        made, new = datasets.prepare_sessions(space, run.files.source_files(), sources, cache, connection)
        entries += in_run_order(run, made, fold=bool(request.folds))
        unstored += new
    return entries, unstored


def _evaluate(
    run: Run, request: EvaluationRequest, sources: Sequence[Source] | None, claim: Claim, connection: Connection
) -> tuple[dict[str, Any], list[Path]]:
    import ray

    from raytrain_neuro.cluster import datasets, nodes, remote_tasks, search
    from raytrain_neuro.cluster.groups import WorkerGroups

    stop, progress, seeds, folds = connection.stop, connection.progress, request.seeds, request.folds
    winner, *others = run.ranking()
    chosen = [winner, *(one for one in others if one.original != winner.original)][: 1 + request.runner_up]
    total = seeds * (folds or 1)
    plan_with = partial(nodes.plan_for, request.compute, total, connection, independent=True)
    plan = plan_with()
    entries, unstored = _prepared(run, request, sources, connection)
    folders = [entry.local for entry in entries]
    seeded = [evaluation.seed_run(run, trial, seeds, entries, folds) for trial in chosen]
    specs = [ray.put(RunSpec.of(child)) for child in seeded]
    if not request.compute.threads:
        plan = remote_tasks.with_useful_threads(
            plan, sizing.measure(RunSpec.of(seeded[0])), specs[0], folders, connection
        )
    unfinished = [child for child in seeded if child.remaining_trials(total)]
    with datasets.shared_data(Store(folders), run.files.evaluation, plan, connection) as data, ExitStack() as stack:
        if unfinished and remote_tasks.could_pack(plan, plan_with):
            plan = remote_tasks.packed_plan(plan_with, specs[0], data, connection)
        progress.notice(nodes.describe_plan(plan))
        groups = stack.enter_context(WorkerGroups(plan, connection)) if unfinished else None
        baselines = remote_tasks.beside_the_driver(connection, evaluation.score_baselines_on_test, specs[0], folders)
        for trial, child, spec in zip(chosen, seeded, specs, strict=True):
            with writing(child, claim, stop, progress, keep_all=True) as writer:
                while unstored:
                    writer.submit(unstored.pop().upload)
                if groups and child in unfinished:
                    each = f" for each of {folds} folds" if folds else ""
                    progress.notice(f"Retraining trial {trial.number} on {count(seeds, 'fresh seed')}{each}.")
                    starts = evaluation.fresh_seeds(run, trial, seeds, folds)
                    work = search.Search(child, spec, data, plan.threads, starts, total, last=child is unfinished[-1])
                    search.run_trials(work, groups, writer, connection)
            if stop():
                raise RunError(stop.error) if stop.error else KeyboardInterrupt
        progress.doing("scoring the test split")
        scoring = remote_tasks.score_on_test.options(num_gpus=plan.gpus, runtime_env=connection.runtime_env)

        def scored(child: Run, models: Sequence[Sequence[evaluation.Member]]) -> list[Any]:
            tasks = [scoring.remote(specs[seeded.index(child)], data, one) for one in models]
            return [remote_tasks.result(task, stop) for task in tasks]

        retrained = list(zip(chosen, seeded, strict=True))
        return summarise(run, retrained, seeds, remote_tasks.result(baselines, stop), scored), folders
