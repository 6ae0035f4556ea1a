"""Carries out a `tune` or `train` request, from its checks to its report."""

import shlex
import signal
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from raytrain_neuro.cluster.connection import Connection, connected
from raytrain_neuro.cluster.private_ray import PrivateRay
from raytrain_neuro.data.source import Source
from raytrain_neuro.data.store import Store
from raytrain_neuro.errors import InterruptedRun, RunError
from raytrain_neuro.results.claim import Claim, claimed
from raytrain_neuro.results.folder import RunFolder
from raytrain_neuro.results.overview import data_lines, divergence_notes
from raytrain_neuro.results.report import write_report
from raytrain_neuro.results.run import Run
from raytrain_neuro.results.source_copy import own_files
from raytrain_neuro.runner import sizing
from raytrain_neuro.runner.changes import in_run_order, keeps_prepared_data
from raytrain_neuro.runner.creation import new_spec, resumed_spec, write_run
from raytrain_neuro.runner.ensembling import choose_ensemble
from raytrain_neuro.runner.failures import explained
from raytrain_neuro.runner.progress import Progress
from raytrain_neuro.runner.request import Request, as_list
from raytrain_neuro.runner.resolution import ResolvedRequest, resolve
from raytrain_neuro.runner.run_location import run_location
from raytrain_neuro.runner.sessions import find_sources
from raytrain_neuro.runner.stopping import OutOfTime, Stop
from raytrain_neuro.runner.storing import uploaded_afterwards, writing
from raytrain_neuro.storage import Storage
from raytrain_neuro.training.task import Task

# Of a time budget, this is kept for choosing the ensemble.
ENSEMBLE_SHARE = 0.02


def launch(request: Request, progress: Progress, private: PrivateRay | None = None) -> Run:
    folder = RunFolder(run_location(request, progress))
    resume, log = shlex.join([*request.command(folder.path), "--resume"]), folder.logs / "ray.log"
    with explained(resume, log):
        progress.doing(f"opening {folder.path}")
        resumed = Run(folder.path, trusted=request.trusted) if request.resume and folder.record_file.exists() else None
        resolved = resolve(request, resumed)
        if resumed and keeps_prepared_data(resumed, resolved.data):
            progress.notice("An earlier release started this run. It goes on with the data that was prepared then.")
            resolved = replace(resolved, data=None)
        search, task = resolved.space.search, resolved.space.task_class
        wanted = search.ensembling or (search.ensemble and folder.ensemble.exists())
        ensembling = wanted and request.kind == "tune" and task.ensemble is not Task.ensemble
        stop = Stop(request.started, search.time_budget, resume, ENSEMBLE_SHARE if ensembling else 0)
        try:
            with stop.catching_signals(patiently=False), claimed(folder, resume=request.resume) as claim:
                if not resumed and folder.record_file.exists():
                    raise RunError(f"Another command has meanwhile started a run in {folder.path}")
                sources = None if resolved.data is None else find_sources(resolved.space, resolved.data, progress)
                with (
                    uploaded_afterwards(folder.logs, stop),
                    connected(log, request.compute, stop, progress, private) as connection,
                ):
                    _train(request, resolved, resumed, sources, folder, claim, connection)
        except OutOfTime:
            if not folder.record_file.exists():
                raise RunError("The time budget was spent before any training. Prepared sessions are kept") from None
        except (KeyboardInterrupt, SystemExit) as ending:  # Ray's own handler of SIGTERM raises the second.
            stop.signal = stop.signal or (signal.SIGTERM if isinstance(ending, SystemExit) else signal.SIGINT)
        if stop.error:
            raise RunError(stop.error)
        run = Run(folder.path, trusted=True) if folder.record_file.exists() else None
        if run and ensembling and not stop.signal:
            progress.doing("choosing the ensemble")
            end = stop.deadline and stop.deadline + ENSEMBLE_SHARE * (search.time_budget or 0)
            progress.notice(choose_ensemble(run, end))
        elif run and not search.ensemble:
            folder.ensemble.delete()
            folder.ensemble_weights.delete()
        if run:
            progress.doing("writing the report")
            write_report(run)
        if stop.signal or not run:
            raise InterruptedRun(run, resume, stop.signal or signal.SIGINT)
    for note in divergence_notes(run.winner()):
        progress.notice(note)
    if run.remaining_trials(run.stored_space.search.trials):
        progress.notice(f"The time budget is spent. To go on: {resume}")
    return run


def _train(
    request: Request,
    resolved: ResolvedRequest,
    resumed: Run | None,
    sources: Sequence[Source] | None,
    folder: RunFolder,
    claim: Claim,
    connection: Connection,
) -> None:
    # These import Ray, which must wait until its environment is set.
    import ray

    from raytrain_neuro.cluster import datasets, loggers, nodes, remote_tasks, search
    from raytrain_neuro.cluster.groups import WorkerGroups

    compute, stop, progress, space = request.compute, connection.stop, connection.progress, resolved.space
    callbacks = [*request.callbacks, *(loggers.logger_for(name, folder) for name in as_list(request.log_to))]
    trials = resumed.remaining_trials(resolved.trials) if resumed else resolved.trials or sys.maxsize
    plan_with = partial(nodes.plan_for, compute, trials, connection)
    plan = plan_with()
    packing = remote_tasks.could_pack(plan, plan_with)
    if sources is None:
        assert resolved.earlier is not None
        nodes.check_nodes()
        entries, unstored = resolved.earlier.cache_entries(), list[Storage]()
    else:
        cache = Storage.of(compute.cache_dir) if compute.cache_dir else resumed.cache() if resumed else folder.cache
        entries, unstored = datasets.prepare_sessions(space, own_files(space), sources, cache, connection)
    entries = in_run_order(resumed, entries) if resumed else entries
    spec = resumed_spec(resumed, resolved, entries) if resumed else new_spec(folder, request, resolved, entries)
    shared_spec, folders = ray.put(spec), [entry.local for entry in entries]

    with ExitStack() as stack:
        # The workers take long to start, so they do that meanwhile.
        groups = stack.enter_context(WorkerGroups(plan, connection)) if trials and not packing else None
        size = sizing.measure(spec)
        size.check_fits(nodes.largest_memory(plan))
        data = stack.enter_context(datasets.shared_data(Store(folders), folder.path, plan, connection))
        if packing:
            plan = remote_tasks.packed_plan(plan_with, shared_spec, data, connection)
            groups = stack.enter_context(WorkerGroups(plan, connection))
        if not compute.threads:
            plan = remote_tasks.with_useful_threads(plan, size, shared_spec, folders, connection)
        claim.check()
        run = write_run(folder, spec)
        for line in (nodes.describe_plan(plan), *data_lines(run), size.line(run, plan.concurrent)):
            progress.notice(line)
        progress.notice(f"Run folder: {run.folder}")
        with writing(run, claim, stop, progress) as writer:
            for entry in unstored:
                writer.submit(entry.upload)
            baselines = remote_tasks.Baselines(run, shared_spec, folders, writer, connection)
            if groups:
                starts, total = run.stored_space.first_trials(), resolved.trials
                work = search.Search(run, shared_spec, data, plan.threads, starts, total, callbacks, baselines.poll)
                search.run_trials(work, groups, writer, connection)
            if not stop.error:
                baselines.finish()
