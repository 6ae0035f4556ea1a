"""Carries out `evaluate`: retrains on fresh seeds, and only then opens the test split."""

import shlex
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raytrain_neuro.cluster.compute import Compute, flags_for
from raytrain_neuro.cluster.connection import Connection, connected
from raytrain_neuro.cluster.sessions import checked_sources
from raytrain_neuro.commands.comparison import Results
from raytrain_neuro.commands.failures import explained, uploaded_afterwards, writing
from raytrain_neuro.commands.request import data_flags, set_flags
from raytrain_neuro.commands.resolution import earlier_data
from raytrain_neuro.commands.resuming import in_run_order
from raytrain_neuro.commands.scoring import (
    Member,
    evaluation_document,
    fresh_seeds,
    score_baselines_on_test,
    score_on_test,
    seed_run,
    write_summary,
)
from raytrain_neuro.config.load import with_overrides
from raytrain_neuro.config.space import Space
from raytrain_neuro.data.config import DataConfig
from raytrain_neuro.data.folders import normalised_data
from raytrain_neuro.data.source import Source
from raytrain_neuro.data.storage import Storage
from raytrain_neuro.data.store import Store
from raytrain_neuro.decoding.held_out import probe_scores
from raytrain_neuro.messages import InputError, InterruptedRun, RunError, count
from raytrain_neuro.reports import write_report
from raytrain_neuro.runs.ancestors import lineage_for_folds, stored_lineage
from raytrain_neuro.runs.evaluation import Evaluation
from raytrain_neuro.runs.lock import RunLock
from raytrain_neuro.runs.migration.prepared import has_spikes
from raytrain_neuro.runs.run import Run
from raytrain_neuro.runs.spec import RunSpec
from raytrain_neuro.search.progress import Progress
from raytrain_neuro.search.stopping import Stop
from raytrain_neuro.training.preparation import prepare

# The settings that name what to decode from a model's representations.
PROBE_KEYS = ("data.targets", "data.target_kinds", "data.tables")


@dataclass(frozen=True)
class EvaluateCommand:
    """Its fields are the arguments of `raytrain_neuro.evaluate`."""

    searched: Run
    seeds: int
    folds: int | None
    runner_up: bool
    independent_rows: bool
    data: Any
    overrides: Mapping[str, Any]
    compute: Compute
    progress: Progress

    def run(self) -> Evaluation:
        self._check()
        run, again, log = self.searched, self._command(), self.searched.files.logs / "evaluate.log"
        space, stop = with_overrides(run.space, self.overrides) if self.overrides else run.space, Stop(resume=again)
        with explained(again, log), tempfile.TemporaryDirectory(prefix="raytrain-neuro-") as scratch:
            sources = self._sources(space)
            probed = with_targets(run, space, sources or [], Path(scratch)) if self.overrides else None
            try:
                # A lock of its own, so that a search which is still running can be evaluated.
                with RunLock(run.files.evaluation) as lock:
                    with (
                        uploaded_afterwards(log, stop),
                        connected(log, self.compute, stop, self.progress) as connection,
                    ):
                        document, entries = self._retrain_and_score(sources, lock, connection)
                    self.progress.doing("decoding the targets")
                    if not self.folds and document["valid"]:
                        document |= probe(run, probed or [entry.local for entry in entries])
                    lock.check()
                    result = write_summary(run, document)
            except KeyboardInterrupt:
                raise InterruptedRun(None, again, stop.signal or 2) from None
        write_report(run)
        return result

    def _command(self) -> str:
        words = [
            "raytrain-neuro",
            "evaluate",
            str(self.searched.folder),
            "--seeds",
            str(self.seeds),
            *self.compute.flags(),
        ]
        words += [*flags_for({"folds": self.folds}), *data_flags(self.data), *set_flags(self.overrides)]
        return shlex.join(
            [
                *words,
                *["--runner-up"] * self.runner_up,
                *["--independent-rows"] * self.independent_rows,
                *["--trust"] * self.searched.trusted,
            ]
        )

    def _check(self) -> None:
        run, task = self.searched, self.searched.task(self.searched.winner().params)
        has_folds = isinstance(task.config.data, DataConfig) and task.config.data.has_folds
        if self.folds and not has_folds:
            raise InputError(f"--folds isn't for {run.folder}: the data of a {run.stored_space.task} run has no folds.")
        by_row = bool(self.folds) and not all(map(has_spikes, run.record.sessions))
        if by_row and not self.independent_rows:
            raise InputError(
                "--folds would test on rows that the task wrote for training. That leaks if they are augmented, "
                "repeated or close neighbours, or have features fitted to them. If not, add --independent-rows."
            )
        if self.independent_rows and not by_row:
            raise InputError("--independent-rows is for --folds, on a task of your own whose data isn't spikes.")
        if self.folds and run.stored_space.values.get("data.min_rate"):
            raise InputError("--folds needs a run without data.min_rate, which would keep other units in each fold.")
        if self.folds and self.overrides:
            raise InputError("--set is for the run's own test split. Run evaluate once with it, and once with --folds.")
        if not self.folds and not any(session.rows["test"] for session in run.record.sessions):
            other = " --folds can cross-validate its settings." * has_folds
            raise InputError(f"{run.folder} has no test split: it was run with data.test_fraction=0.{other}")
        if self.overrides and not (
            set(self.overrides) <= set(PROBE_KEYS) and task.output_layout(task.sessions[0]).representations
        ):
            keys = ", ".join(PROBE_KEYS)
            raise InputError(f"evaluate keeps the run's settings. Only a run of masked modelling takes {keys}.")

    def _sources(self, space: Space) -> list[Source] | None:
        """None if the run's prepared sessions will do."""
        run = self.searched
        self.progress.doing("fetching and checking the data")
        if self.data is None and not self.folds and not self.overrides and run.prepared():
            return None
        given = earlier_data(run, run.space) if self.data is None else normalised_data(self.data)
        if given is None:
            raise InputError(f"This needs the recordings of {run.folder} again. Give them with --data, or data=.")
        return checked_sources(
            space, given, lineage_for_folds(run) if self.folds else stored_lineage(run), self.progress
        )

    def _prepared(
        self, sources: Sequence[Source] | None, connection: Connection, settings: Mapping[str, Any] | None = None
    ) -> tuple[list[Storage], list[Storage]]:
        """The sessions' cache entries, for each fold in turn, and those of them that are still to be uploaded."""
        from raytrain_neuro.cluster.datasets import prepare_sessions
        from raytrain_neuro.cluster.nodes import check_nodes

        run, folds = self.searched, self.folds
        if sources is None:
            check_nodes()
            return run.cache_entries(), []
        cache, entries, unstored = Storage.of(self.compute.cache_dir or run.files.cache), [], []
        for fold in range(folds or 1):
            space = run.space.pinned({"data.folds": folds, "data.fold": fold, **(settings or {})} if folds else {})
            made, new = prepare_sessions(space, run.files.source_files(), sources, cache, connection)
            entries += in_run_order(run, made, fold=bool(folds))
            unstored += new
        return entries, unstored

    def _retrain_and_score(
        self, sources: Sequence[Source] | None, lock: RunLock, connection: Connection
    ) -> tuple[dict[str, Any], list[Storage]]:
        # These import Ray, which must wait until its environment is set.
        from raytrain_neuro.cluster.runner import Runner
        from raytrain_neuro.cluster.tuning import Search

        run, seeds, folds, stop, progress = self.searched, self.seeds, self.folds, connection.stop, self.progress
        total, (winner, *others) = seeds * (folds or 1), run.ranking()
        chosen = [winner, *(one for one in others if one.original != winner.original)][: 1 + self.runner_up]
        runner = Runner(connection, self.compute, total, independent=True)
        entries, unstored = self._prepared(sources, connection)
        retrained = [(trial, seed_run(run, trial, seeds, entries, folds)) for trial in chosen]
        specs = {child: RunSpec.of(child) for _, child in retrained}
        first, unfinished = specs[retrained[0][1]], [child for child in specs if child.remaining_trials(total)]
        with runner.started(first, entries, run.files.evaluation, training=bool(unfinished)):
            progress.notice(runner.describe_plan())
            baselines = runner.beside_driver(score_baselines_on_test, first)
            for trial, child in retrained:
                with writing(child, lock, connection, unstored, keep_all=True) as writer:
                    if child in unfinished:
                        each = f" for each of {folds} folds" if folds else ""
                        progress.notice(f"Retraining trial {trial.number} on {count(seeds, 'fresh seed')}{each}.")
                        search = Search(
                            child, fresh_seeds(run, trial, seeds, folds), total, last=child is unfinished[-1]
                        )
                        runner.run_trials(specs[child], search, writer)
                if stop():
                    raise RunError(stop.error) if stop.error else KeyboardInterrupt
            progress.doing("scoring the test split")

            def scored(child: Run, models: Sequence[Sequence[Member]]) -> list[Results]:
                calls = [runner.on_device(score_on_test, specs[child], members) for members in models]
                return [call.result(stop) for call in calls]

            return evaluation_document(run, retrained, seeds, baselines.result(stop), scored), entries


def with_targets(run: Run, space: Space, sources: Sequence[Source], cache: Path) -> list[Path]:
    """The run's sessions prepared anew, with the same splits and the targets that `space` names."""
    by_id = {source.id: source for source in sources}
    for session in run.record.sessions:
        if session.id not in by_id or by_id[session.id].digest() != session.digest:
            raise InputError(f"Session {session.id} is missing or has changed since {run.folder} was trained on it.")
    return [prepare(space.task_class, space.config(), by_id[session.id], cache) for session in run.record.sessions]


def probe(run: Run, folders: Sequence[Path]) -> dict[str, Any]:
    """What the document gets on decoding the sessions' targets from the model's representations, if both exist."""
    store, task = Store(folders), run.task(run.winner().params)
    wanted = any(one.spikes.targets for one in store.sessions) and task.output_layout(task.sessions[0]).representations
    return probe_scores(run.predictor(), store) if wanted else {}
