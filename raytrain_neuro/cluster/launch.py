"""Carries out a `tune` or `train` request, from its checks to its report."""

import shlex
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from raytrain_neuro.cluster.connection import connected
from raytrain_neuro.cluster.environment import job_working_folder
from raytrain_neuro.cluster.private_ray import PrivateRay
from raytrain_neuro.cluster.stopping import Stop
from raytrain_neuro.data.source import check_unique_ids
from raytrain_neuro.errors import InputError, InterruptedRun, RunError
from raytrain_neuro.results import overview
from raytrain_neuro.results.baselines import write_baselines
from raytrain_neuro.results.claim import claimed
from raytrain_neuro.results.creation import continue_run, create_run
from raytrain_neuro.results.folder import RunFolder
from raytrain_neuro.results.intent import resolve
from raytrain_neuro.results.progress import Progress
from raytrain_neuro.results.request import Compute, Request, absolute
from raytrain_neuro.results.run import Run
from raytrain_neuro.results.source_copy import own_files, relocated, save_files

# Of a time budget, this is kept for saving checkpoints, ending Ray and writing the report.
CLOSING_SECONDS = 10.0


def launch(request: Request, progress: Progress, private: PrivateRay | None = None) -> Run:
    folder = RunFolder(_out(request, progress))
    resumed = Run(folder.path, trusted=request.trusted) if request.resume and folder.record_file.exists() else None
    intent = resolve(request, resumed)
    space, budget = intent.space, intent.space.search.time_budget
    stop = Stop(request.started + budget - min(CLOSING_SECONDS, budget / 4) if budget else None)
    with claimed(folder, resume=request.resume):
        sources = None if intent.data is None else space.task_class.sources(intent.data, space.config())
        if sources is not None:
            check_unique_ids(sources)
        if not resumed:
            save_files(own_files(space), folder.source)
        try:
            with connected(folder.logs / "ray.log", request.compute, stop, private):
                # These import Ray, which must wait until its environment is set.
                from raytrain_neuro.cluster import datasets, nodes, search, side_work

                trials = search.remaining_trials(resumed, intent.trials)
                plan = nodes.plan_for(request.compute, trials, progress)
                if sources is None:
                    assert intent.earlier is not None
                    prepared = intent.earlier.store().folders
                    nodes.check_shared([folder.path], prepared)
                else:
                    compute = _with_earlier_cache(request.compute, resumed)
                    prepared = datasets.prepare_sessions(relocated(space), sources, folder, compute, stop, progress)
                run = (
                    continue_run(resumed, intent, prepared)
                    if resumed
                    else create_run(folder, request, intent, prepared)
                )
                # Sizing a model imports much more of torch, which a worker already has.
                sizing = side_work.submit(overview.model_line, run, plan.concurrent, cpus=0)
                blocks = datasets.SharedBlocks(run.store())
                for line in (*overview.data_lines(run), side_work.result(sizing), f"Run folder: {run.folder}"):
                    progress.notice(line)
                wanted = space.search.baselines and not folder.baselines.exists()
                baselines = side_work.submit(write_baselines, run, cpus=0) if wanted else None
                if trials:
                    search.run_trials(run, first_trials(run), intent.trials, blocks, plan, stop, progress)
                if baselines:
                    side_work.finish_baselines(baselines, stop, progress)
        except KeyboardInterrupt:
            if not folder.record_file.exists():
                raise
            run, stop.signal = Run(folder.path, trusted=True), stop.signal or 2
        _conclude(run, request, stop, progress)
    return run


def _with_earlier_cache(compute: Compute, resumed: Run | None) -> Compute:
    prepared = resumed.prepared() if resumed and not compute.cache_dir else None
    return replace(compute, cache_dir=prepared[0].parent) if prepared else compute


def first_trials(run: Run) -> list[dict[str, Any]]:
    """The search starts from the space's defaults."""
    return [run.stored_space.defaults()]


def _conclude(run: Run, request: Request, stop: Stop, progress: Progress) -> None:
    from raytrain_neuro.results.report import write_report

    resume = shlex.join([*request.command(run.folder), "--resume"])
    if stop.error:
        raise RunError(f"{stop.error} To go on: {resume}")
    write_report(run)
    if stop.signal:
        raise InterruptedRun(run, resume, stop.signal)
    run.winner()
    from raytrain_neuro.cluster.search import remaining_trials

    if remaining_trials(run, run.stored_space.search.trials):
        progress.notice(f"The time budget is spent. To go on: {resume}")


def _out(request: Request, progress: Progress) -> Path:
    if request.resume and not request.out:
        raise InputError("--resume needs --out, the folder of the run to continue.")
    name = Path(request.space or request.from_run or request.init_from or "run").stem
    out = absolute(request.out or f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}")
    if (temporary := job_working_folder()) and out.is_relative_to(temporary):
        out = Path.home() / "raytrain-neuro" / out.relative_to(temporary)
        progress.notice(f"A job's working folder is deleted after it, so the run goes to {out}.")
    if not request.out:
        base, copies = out, 1
        while out.exists():
            out = base.with_name(f"{base.name}-{(copies := copies + 1)}")
    return out
