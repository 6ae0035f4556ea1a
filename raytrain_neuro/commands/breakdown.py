"""Carries out `evaluate --by`: cross-validates a linear decoder on each subset of each session, and compares them."""

import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch

from raytrain_neuro.cluster.compute import flags_for
from raytrain_neuro.cluster.connection import Connection, connected
from raytrain_neuro.cluster.environment import installed
from raytrain_neuro.commands.comparison import Comparison, Results
from raytrain_neuro.commands.evaluate import EvaluateCommand
from raytrain_neuro.commands.failures import explained, uploaded_afterwards
from raytrain_neuro.commands.scoring import over_folds
from raytrain_neuro.data.source import Source, reading
from raytrain_neuro.data.spikes.readers import SpikeSource
from raytrain_neuro.data.spikes.recording import load_recording
from raytrain_neuro.data.spikes.selection import trial_columns
from raytrain_neuro.data.storage import Storage
from raytrain_neuro.data.store import Store
from raytrain_neuro.decoding import subsets
from raytrain_neuro.decoding.held_out import SessionResult
from raytrain_neuro.decoding.null_test import BONFERRONI, WESTFALL_YOUNG, corrected_p_values
from raytrain_neuro.decoding.subsets import Subset
from raytrain_neuro.messages import InputError, InterruptedRun, count, listed, suggest
from raytrain_neuro.metrics.confidence import block_count
from raytrain_neuro.metrics.sums import MetricState
from raytrain_neuro.reports import write_csv, write_report
from raytrain_neuro.runs.breakdown import Breakdown, breakdown_file
from raytrain_neuro.runs.folder import checksum, write_json
from raytrain_neuro.runs.lock import RunLock
from raytrain_neuro.runs.run import Run
from raytrain_neuro.runs.spec import RunSpec
from raytrain_neuro.search.stopping import Stop
from raytrain_neuro.training import checkpoint

KINDS = ("region", "time", "units")
FOLDS, DRAWS = 5, 3
# A session's place in the run, and what is to be decoded of it.
Job = tuple[int, Subset]


def fit_subset(spec: RunSpec, folds: Store, _: torch.device, subset: Subset, draws: int, blocks: int) -> bytes:
    """`folds` has one session, once for each fold. This gives the results of chance and of each draw, if any."""
    task = spec.space.task_class(spec.space.config(), folds.sessions[:1])
    each = [list(subsets.subset_results(task, data, subset, draws, blocks)) for data in folds]
    models = zip(*(one for one in each if len(one) > 1), strict=True)
    joined = [over_folds([{"": fold} for fold in model])[""] for model in models]
    return checkpoint.dumps([([block.sums for block in one.blocks], one.estimates) for one in joined])


@dataclass(frozen=True)
class BreakdownCommand(EvaluateCommand):
    """`seeds` is the number of draws of units."""

    by: Sequence[str]
    window: float | None
    units: int | None

    def run(self) -> Breakdown:  # type: ignore[override]
        self._check()
        run, again, log = self.searched, self._command(), self.searched.files.logs / "evaluate.log"
        stop = Stop(resume=again)
        with explained(again, log):
            sources = self._sources(run.space)
            for by in (by for by in self.by if by not in KINDS):
                _check_column(sources or [], by.removeprefix("trials/"))
            try:
                with (
                    RunLock(run.files.evaluation) as lock,
                    uploaded_afterwards(log, stop),
                    connected(log, self.compute, stop, self.progress) as connection,
                ):
                    for by in self.by:
                        document = self._on_cluster(by, sources, connection)
                        lock.check()
                        write_breakdown(run, document)
            except KeyboardInterrupt:
                raise InterruptedRun(None, again, stop.signal or 2) from None
        write_report(run)
        return Breakdown([breakdown_file(run.files, by) for by in self.by])

    def _command(self) -> str:
        flags = ["--by", *self.by, *flags_for({"window": self.window, "units": self.units})]
        return f"{super()._command()} {shlex.join(flags)}"

    def _check(self) -> None:
        run, task = self.searched, self.searched.task({})
        if not task.output_layout(task.sessions[0]).decodes_targets:
            raise InputError(f"--by is for a run that decodes data.targets, and {run.folder} doesn't.")
        if self.runner_up or self.overrides:
            raise InputError("--by fits linear decoders of the run's own targets, so leave out --runner-up and --set.")
        if self.compute.device == "gpu":
            raise InputError("--by fits linear decoders on the CPU, so leave out --device gpu.")
        if run.stored_space.values.get("data.min_rate"):
            raise InputError("--by needs a run without data.min_rate, which would keep other units in each fold.")
        if not all(session.rows["val"] for session in run.record.sessions):
            raise InputError("--by tunes its decoders on validation data, which every session needs.")
        super()._check()
        for by in set(self.by) & set(KINDS):  # Their mistakes show before Ray starts.
            self._comparisons(by, None)

    def _comparisons(self, by: str, store: Store | None) -> subsets.Comparisons:
        sessions = store.sessions if store else self.searched.record.sessions
        if by == "region":
            return subsets.by_region(sessions, self.units)
        if by in KINDS:
            return subsets.by_time(sessions, self.window) if by == "time" else subsets.by_units(sessions)
        return subsets.by_column(store or [], by.removeprefix("trials/"))

    def settings(self, by: str) -> dict[str, Any]:
        """With which the folds are prepared."""
        return {} if by in KINDS else {"data.trial_columns": [by.removeprefix("trials/")]}

    def _on_cluster(self, by: str, sources: Sequence[Source] | None, connection: Connection) -> dict[str, Any]:
        from raytrain_neuro.cluster.runner import Runner  # It imports Ray, which must wait for its environment.

        runner = Runner(connection, replace(self.compute, device="cpu"), 10**6, independent=True)
        entries, _ = self._prepared(sources, connection, self.settings(by))
        spec, sessions = RunSpec.of(self.searched), len(self.searched.record.sessions)

        def fit(jobs: Sequence[Job], *arguments: int) -> Iterator[tuple[int, bytes]]:
            with runner.started(spec, entries, self.searched.files.evaluation, training=False):
                each = [(range(place, len(entries), sessions), subset, *arguments) for place, subset in jobs]
                yield from runner.on_sessions(fit_subset, spec, each)

        return self.document(by, entries, fit)

    def document(
        self, by: str, entries: Sequence[Storage], fit: Callable[..., Iterator[tuple[int, bytes]]]
    ) -> dict[str, Any]:
        """`entries` has all the sessions for each fold in turn. `fit` gives each job's place and its result."""
        run, store = self.searched, Store([entry.local for entry in entries])
        folds = [store.part(fold, self.folds or 1) for fold in range(self.folds or 1)]
        sessions, (chosen, how) = folds[0].sessions, self._comparisons(by, folds[0])
        task = run.space.task_class(run.space.config(), sessions)
        comparison = Comparison(task, run.space.objective, folds, {})
        jobs = [(one.index, subset) for subset in chosen for one in comparison.usable if subset.suits(one)]
        arguments = self.seeds, block_count(len(sessions), self.folds)

        def file(job: Job) -> Storage:
            identity = [entry.name for entry in entries[job[0] :: len(sessions)]], job[1], arguments, installed()
            return run.files.evaluation / "fits" / f"{checksum(repr(identity).encode())[:24]}.safetensors"

        stored = (run.files.evaluation / "fits").entries()
        left = [job for job in jobs if file(job).name not in stored]
        self.progress.notice(f"By {by}: {count(len(jobs), 'decoder')} to cross-validate, {len(jobs) - len(left)} done.")
        for done, (place, content) in enumerate(fit(left, *arguments) if left else (), len(jobs) - len(left) + 1):
            file(left[place]).write_bytes(content)
            self.progress.doing(f"cross-validating, {done} of {len(jobs)} done")
        rows, nulls, offset = [], [], (run.stored_space.values.get("data.align_window") or [0])[0]
        lacking: list[str] = []
        for subset in chosen:
            models: list[Results] = [{} for _ in range(1 + self.seeds)]
            for job in (job for job in jobs if job[1] == subset):
                for model, (sums, estimates) in zip(models, checkpoint.load(file(job)), strict=False):
                    model[sessions[job[0]].id] = SessionResult(list(map(MetricState, sums)), estimates)
            lacking += [] if models[0] else [", ".join(f"{key} {one}" for key, one in _labels(subset, offset).items())]
            for row, null in comparison.by_target(models[1:], models[0]) if models[0] else ():
                rows.append(_labels(subset, offset) | row)
                nulls.append(null)
        for row, corrected in zip(rows, corrected_p_values(nulls, folds=True), strict=True):
            row["p_corrected"] = max(corrected, row["p_value"])
        about = comparison.document({"null": {}})
        if lacking and jobs:
            about["result"] = f"{about['result']} Too few values vary to decode: {listed(lacking, 8, '; ')}.".strip()
        methods = [
            f"We cross-validated L2-penalised linear decoders in {self.folds} folds of consecutive data, with settings "
            f"chosen on a separate validation split. {how}",
            f"Scores are means over {count(self.seeds, 'draw')}." * any(subset.units for subset in chosen),
            "Each subject weighed the same. The figure's 95% intervals are for more data from the same sessions, by a "
            "jackknife over blocks. Chance is the best guess that sees no spikes.",
            *about["methods"][1:],
            f"Over the {len(rows)} comparisons, p-values were corrected by the step-down maximum statistic (Westfall "
            "and Young 1993).",
        ]
        text = " ".join(filter(None, methods)).replace(BONFERRONI, "")
        event = run.stored_space.values.get("data.align_to") or "start"
        references = [*about["references"], WESTFALL_YOUNG]
        return {
            "by": by,
            "event": event,
            "rows": rows,
            "result": about["result"],
            "methods": text,
            "references": references,
        }


def _check_column(sources: Sequence[Source], column: str) -> None:
    """In the first session, so that a misspelling shows before Ray starts."""
    for source in (one for one in sources[:1] if isinstance(one, SpikeSource) and one.config):
        with reading(source):
            known = trial_columns(load_recording(source, source.config).trials)  # type: ignore[arg-type]
        if column not in known:
            offer = suggest(column, [*KINDS, *known])
            raise InputError(
                f"--by takes {', '.join(KINDS)} or a trial column, and {source.id} has no {column!r}. {offer}"
            )


def _labels(subset: Subset, offset: float) -> dict[str, Any]:
    found = {name: value for name, value in asdict(subset).items() if value is not None and name != "column"}
    if "seconds" in found:
        start, end = (np.array(found.pop("seconds")) + offset).round(9).tolist()
        found |= {"time": round((start + end) / 2, 9), "start": start, "end": end}
    return found


def write_breakdown(run: Run, document: Mapping[str, Any]) -> None:
    """With its table and its figure."""
    write_json(file := breakdown_file(run.files, document["by"]), document)
    result, stem = Breakdown([file]), file.name.removesuffix(".json")
    write_csv(result.table, file.parent / f"{stem}.csv")
    if document["rows"]:
        with (file.parent / f"{stem}.pdf").writing() as scratch:
            result.figure().savefig(scratch, format="pdf")
