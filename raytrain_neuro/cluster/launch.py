"""Carries out a `tune` or `train` request, from its checks to its report."""

import shlex
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cache, partial

from raytrain_neuro.cluster.connection import Connection, connected
from raytrain_neuro.cluster.private_ray import PrivateRay
from raytrain_neuro.data.source import Source
from raytrain_neuro.data.spikes.unused_settings import refuse_unused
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
from raytrain_neuro.runner.ensembling import choose_ensemble, ensembling_space, remove_ensemble
from raytrain_neuro.runner.failures import explained
from raytrain_neuro.runner.lost_cache import PREPARING_AGAIN, LostCacheError, noticing_loss, prepare_again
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
    with explained(resume, log), ExitStack() as held:
        progress.doing(f"opening {folder.path}")
        resumed = Run(folder.path, trusted=request.trusted) if request.resume and folder.record_file.exists() else None
        if resumed and not folder.manifest.file.exists():
            with Claim(folder.path):
                folder.open_for_writing()
        resolved = resolve(request, resumed)
        resolved = replace(resolved, space=ensembling_space(resolved.space, resumed, request.settings()))
        search, task = resolved.space.search, resolved.space.task_class
        ensembling = search.ensembling and request.kind == "tune" and task.ensemble is not Task.ensemble
        stop = Stop(request.started, search.time_budget, resume, ENSEMBLE_SHARE if ensembling else 0)
        sources = (
            None if resolved.data is None else cache(partial(find_sources, resolved.space, resolved.data, progress))
        )
        with _interruptible(stop):
            claim = held.enter_context(claimed(folder, resume=request.resume))
            if resumed:
                folder.open_for_writing()
                folder.check_starting_point()
                folder.histories(folder.trial_records())
            elif folder.record_file.exists():
                raise RunError(f"Another command has meanwhile started a run in {folder.path}")
            if as_prepared := resumed and keeps_prepared_data(resumed, resolved.data):
                progress.notice("An earlier release started this run. It goes on with the data that was prepared then.")
            found = sources() if sources and not as_prepared else None
            if found and not resumed:
                refuse_unused(found, request.settings(), inherited=bool(resolved.earlier or resolved.pretrained_run))
            with (
                uploaded_afterwards(folder.logs, stop),
                connected(log, request.compute, stop, progress, private) as connection,
            ):
                while True:
                    with suppress(LostCacheError):
                        _train(request, resolved, found, folder, claim, connection)
                        break
                    stop.clear_error()
                    if not sources or stop():
                        break
                    progress.notice(PREPARING_AGAIN)
                    found = sources()
        if stop.error:
            raise RunError(stop.error)
        run = Run(folder.path, trusted=True) if folder.record_file.exists() else None
        if not run and not stop.signal:
            late = "The time budget was spent before any training. Prepared sessions are kept"
            raise RunError(late if stop() else "The prepared data was deleted before any training")
        if run and not stop.signal:
            with _interruptible(stop):
                if sources and not run.prepared():
                    progress.notice(PREPARING_AGAIN)
                    prepare_again(run, resolved.space, sources())
                if ensembling and run.prepared():
                    progress.doing("choosing the ensemble")
                    end = stop.deadline and stop.deadline + ENSEMBLE_SHARE * (search.time_budget or 0)
                    progress.notice(choose_ensemble(run, end))
                elif ensembling:
                    progress.notice("The prepared data was deleted meanwhile, so no ensemble is chosen.")
                elif not run.stored_space.search.ensemble:
                    remove_ensemble(run)
        if run:
            progress.doing("writing the report")
            write_report(run)
        if stop.signal or not run:
            raise InterruptedRun(run, resume, stop.signal or signal.SIGINT)
    for note in [*divergence_notes(run.winner()), *(run.damage() if resumed else [])]:
        progress.notice(note)
    if run.remaining_trials(run.stored_space.search.trials):
        if not stop() and not run.prepared():
            raise RunError(f"The prepared data was deleted. Give the recordings with --data, and go on: {resume}")
        progress.notice(f"The time budget is spent. To go on: {resume}")
    return run


@contextmanager
def _interruptible(stop: Stop) -> Iterator[None]:
    """A signal ends the block, and `stop` then has it. So does the deadline, the first time."""
    try:
        with stop.catching_signals(patiently=False):
            yield
    except OutOfTime:
        pass
    except (KeyboardInterrupt, SystemExit) as ending:  # Ray's own handler of SIGTERM raises the second.
        stop.signal = stop.signal or (signal.SIGTERM if isinstance(ending, SystemExit) else signal.SIGINT)


def _train(
    request: Request,
    resolved: ResolvedRequest,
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
    resumed = Run(folder.path, trusted=True) if folder.record_file.exists() else None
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
        place = Storage.of(compute.cache_dir) if compute.cache_dir else resumed.cache() if resumed else folder.cache
        entries, unstored = datasets.prepare_sessions(space, own_files(space), sources, place, connection)
    with noticing_loss(entries):
        entries = in_run_order(resumed, entries) if resumed else entries
        spec = resumed_spec(resumed, resolved, entries) if resumed else new_spec(folder, request, resolved, entries)
    shared_spec, folders = ray.put(spec), [entry.local for entry in entries]

    with noticing_loss(entries), ExitStack() as stack:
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
