"""Carries out `tune` and `train`, from the checks to the report."""

import shlex
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import TYPE_CHECKING

from raytrain_neuro.cluster.compute import Compute
from raytrain_neuro.cluster.connection import Connection, connected
from raytrain_neuro.cluster.gpus import local_device
from raytrain_neuro.cluster.private_ray import PrivateRay
from raytrain_neuro.cluster.sessions import as_in_a_task, checked_sources, try_to_prepare
from raytrain_neuro.commands.creation import new_spec, resumed_spec
from raytrain_neuro.commands.ensembling import choose_ensemble, remove_ensemble
from raytrain_neuro.commands.failures import explained, uploaded_afterwards, writing
from raytrain_neuro.commands.request import Destination, Request
from raytrain_neuro.commands.resolution import resolve
from raytrain_neuro.commands.resuming import in_run_order
from raytrain_neuro.commands.scoring import validation_baselines
from raytrain_neuro.config.own_code import own_files
from raytrain_neuro.data.source import Source
from raytrain_neuro.data.spikes import refuse_unused
from raytrain_neuro.data.storage import Storage
from raytrain_neuro.messages import DamagedRunError, InputError, InterruptedRun, RunError
from raytrain_neuro.reports import write_report
from raytrain_neuro.reports.overview import data_lines, divergence_notes
from raytrain_neuro.runs.folder import RunFolder, json_bytes
from raytrain_neuro.runs.lock import RunLock, locked
from raytrain_neuro.runs.migration.prepared import keeps_prepared_data
from raytrain_neuro.runs.run import Run
from raytrain_neuro.runs.spec import write_run
from raytrain_neuro.runs.writer import RunWriter
from raytrain_neuro.search.progress import Progress
from raytrain_neuro.search.stopping import OutOfTime, Stop
from raytrain_neuro.training.preparation import is_whole, local_entry

if TYPE_CHECKING:
    from raytrain_neuro.cluster.runner import RemoteCall

# Of a time budget, this is kept for choosing the ensemble.
ENSEMBLE_SHARE = 0.03
PREPARING_AGAIN = "The prepared data was deleted meanwhile, so it is prepared again."


class TuneCommand:
    """`run` checks the request and locks the folder, `_search` trains the trials, and `_deliver` picks the model."""

    def __init__(self, request: Request, destination: Destination, compute: Compute, progress: Progress) -> None:
        self._request, self._destination, self._compute, self._progress = request, destination, compute, progress
        self._folder = RunFolder(destination.folder(request, progress))
        self._command = request.command(self._folder.path, compute, destination.log_to)
        self._resume, self._own_gpus = shlex.join([*self._command, "--resume"]), False

    def run(self, private: PrivateRay | None = None) -> Run:
        folder, progress, log = self._folder, self._progress, self._folder.logs / "ray.log"
        with explained(self._resume, log), ExitStack() as held:
            progress.doing(f"opening {folder.path}")
            resumed = self._stored_run(trusted=self._request.earlier.trusted) if self._destination.resume else None
            if resumed and not folder.manifest.file.exists():
                with RunLock(folder.path):
                    folder.open_for_writing()
            self._resolved = resolve(self._request, resumed)
            if self._compute.workers > 1 and getattr(self._resolved.space.own, "kind", None) == "estimator":
                raise InputError("An estimator is fitted by one worker. Use --threads or --concurrent instead.")
            budget = self._resolved.space.search.time_budget
            stop = Stop(self._request.started, budget, self._resume, ENSEMBLE_SHARE * self._ensembling)
            with _interruptible(stop):
                lock = held.enter_context(locked(folder, resume=self._destination.resume))
                sources = self._checked_sources(resumed)
                with (
                    uploaded_afterwards(folder.logs, stop),
                    connected(log, self._compute, stop, progress, private) as connection,
                ):
                    while (
                        not self._search(sources, lock, connection) and self._resolved.data is not None and not stop()
                    ):
                        progress.notice(PREPARING_AGAIN)
                        sources = self._sources
            run = self._deliver(stop)
        for note in [*divergence_notes(run.winner()), *(run.damage() if resumed else [])]:
            progress.notice(note)
        if run.remaining_trials(run.stored_space.search.trials):
            if not stop() and run.prepared() is None:
                raise RunError(
                    f"The prepared data was deleted. Give the recordings with --data, and go on: {self._resume}"
                )
            progress.notice(f"The time budget is spent. To go on: {self._resume}")
        return run

    def _stored_run(self, *, trusted: bool = True) -> Run | None:
        return Run(self._folder.path, trusted=trusted) if self._folder.record_file.exists() else None

    @property
    def _ensembling(self) -> bool:
        space = self._resolved.space
        return space.search.ensembling and self._request.kind == "tune" and space.can_ensemble

    @cached_property
    def _sources(self) -> list[Source] | None:
        """None where an earlier run's prepared sessions are used as they are."""
        resolved = self._resolved
        return (
            None
            if resolved.data is None
            else checked_sources(resolved.space, resolved.data, resolved.lineage, self._progress)
        )

    def _checked_sources(self, resumed: Run | None) -> list[Source] | None:
        """The last checks before Ray is needed, once the folder is ours."""
        folder, resolved = self._folder, self._resolved
        if resumed:
            folder.open_for_writing()
            folder.check_starting_point()
            folder.histories(folder.trial_records())
            if keeps_prepared_data(resumed, resolved.data):
                self._progress.notice(
                    "An earlier release started this run. It goes on with the data that was prepared then."
                )
                return None
        elif folder.record_file.exists():
            raise RunError(f"Another command has meanwhile started a run in {folder.path}")
        elif self._sources:
            refuse_unused(
                self._sources, self._request.settings(), inherited=bool(resolved.earlier or resolved.pretrained_run)
            )
        return self._sources

    def _search(self, sources: Sequence[Source] | None, lock: RunLock, connection: Connection) -> bool:
        """Prepare the sessions, and train the remaining trials. False if the sessions were deleted meanwhile."""
        # These import Ray, which must wait until its environment is set.
        from raytrain_neuro.cluster.datasets import prepare_sessions
        from raytrain_neuro.cluster.loggers import logger_for
        from raytrain_neuro.cluster.nodes import check_nodes
        from raytrain_neuro.cluster.runner import Runner
        from raytrain_neuro.cluster.tuning import Search

        folder, resolved, resumed, compute = self._folder, self._resolved, self._stored_run(), self._compute
        callbacks = [*self._destination.callbacks, *(logger_for(name, folder) for name in self._destination.log_to)]
        trials = resumed.remaining_trials(resolved.trials) if resumed else resolved.trials or sys.maxsize
        runner = Runner(connection, compute, trials)
        self._own_gpus = connection.kind == "private" and runner.plan.gpus > 0  # A cluster's are Ray's to give out.
        if sources is None:
            check_nodes()
            entries, unstored = resolved.earlier.cache_entries() if resolved.earlier else [], list[Storage]()
        else:
            cache = Storage.of(compute.cache_dir) if compute.cache_dir else resumed.cache() if resumed else folder.cache
            entries, unstored = prepare_sessions(resolved.space, own_files(resolved.space), sources, cache, connection)
        try:
            if resumed:
                entries = in_run_order(resumed, entries)
                spec = resumed_spec(resumed, resolved, entries)
            else:
                spec = new_spec(folder, self._request, resolved, entries, self._command)
            with runner.started(spec, entries, folder.path, training=trials > 0) as size:
                lock.check()
                run = write_run(folder, spec)
                lines = runner.describe_plan(), *data_lines(run), size.line(run, runner.plan.concurrent)
                for line in filter(None, lines):
                    self._progress.notice(line)
                self._progress.notice(f"Run folder: {run.folder}")
                with writing(run, lock, connection, unstored) as writer:
                    baselines = _Baselines(
                        run, partial(runner.beside_driver, validation_baselines, spec), writer, connection
                    )
                    if trials:
                        starts = run.stored_space.first_trials()
                        runner.run_trials(spec, Search(run, starts, resolved.trials, callbacks, baselines.poll), writer)
                    if not connection.stop.error:
                        baselines.finish()
        except Exception:
            if all(map(local_entry, entries)):  # Otherwise their loss is taken for the cause.
                raise
        if not (kept := all(map(local_entry, entries))):
            connection.stop.clear_error()
        return kept

    def _deliver(self, stop: Stop) -> Run:
        """Choose the ensemble and write the report, after Ray has ended."""
        if stop.error:
            raise RunError(stop.error)
        run, progress = self._stored_run(), self._progress
        if not run and not stop.signal:
            late = "The time budget was spent before any training. Prepared sessions are kept"
            raise RunError(late if stop() else "The prepared data was deleted before any training")
        if run and not stop.signal:
            with _interruptible(stop):
                self._restore_cache(run)
                if self._ensembling and run.prepared():
                    progress.doing("choosing the ensemble")
                    end = stop.deadline and stop.deadline + ENSEMBLE_SHARE * (
                        self._resolved.space.search.time_budget or 0
                    )
                    progress.notice(choose_ensemble(run, end, local_device("auto" if self._own_gpus else "cpu")))
                elif self._ensembling:
                    progress.notice("The prepared data was deleted meanwhile, so no ensemble is chosen.")
                elif not run.stored_space.search.ensemble:
                    remove_ensemble(run)
        if run:
            progress.doing("writing the report")
            write_report(run)
        if stop.signal or not run:
            raise InterruptedRun(run, self._resume, stop.signal or signal.SIGINT)
        return run

    def _restore_cache(self, run: Run) -> None:
        if self._resolved.data is not None and not run.prepared():
            self._progress.notice(PREPARING_AGAIN)
            by_id = {source.id: source for source in self._sources or ()}
            for session, entry in zip(run.record.sessions, run.cache_entries(), strict=True):
                if session.id in by_id and not is_whole(entry.local):
                    with as_in_a_task():
                        try_to_prepare(self._resolved.space, by_id[session.id], entry.parent.local)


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


class _Baselines:
    """Fits a run's baselines beside its trials, whose results stand without them."""

    def __init__(self, run: Run, start: Callable[[], "RemoteCall"], writer: RunWriter, connection: Connection) -> None:
        self._files, self._start, self._writer, self._connection = run.files, start, writer, connection
        self._call: RemoteCall | None = None
        try:
            wanted = run.stored_space.search.baselines and run.stored_space.has_task
            self._wanted = not run.baselines and not run.files.baselines.exists() and wanted
        except DamagedRunError:
            connection.progress.notice(f"{run.files.baselines} is missing or damaged, so they are fitted again.")
            self._wanted = True

    def poll(self) -> None:
        """Start them, or store them if they are ready."""
        if self._wanted and self._call and self._call.ready():
            self.finish()
        elif self._wanted and not self._call and not self._connection.stop():
            self._call = self._start()

    def finish(self) -> None:
        if not self._call:
            self.poll()
        if not self._wanted:
            return
        self._wanted, stop, progress = False, self._connection.stop, self._connection.progress
        progress.doing("fitting the baselines")
        try:
            if not self._call:
                raise TimeoutError
            with stop.catching_signals(patiently=True):
                scores = json_bytes(self._call.result(stop))
                self._writer.submit(partial(self._files.manifest.store, {self._files.baselines: scores}))
        except TimeoutError:
            progress.notice("The baselines weren't ready in time. Resuming the run computes them.")
        except RunError as error:
            progress.notice(f"The baselines failed: {error}")
