"""The figures that a task draws of its winner's outputs."""

import torch
from matplotlib.figure import Figure

from raytrain_neuro.data.session import Session
from raytrain_neuro.data.store import SessionData, Store
from raytrain_neuro.errors import InputError, suggest
from raytrain_neuro.figures.outputs import TaskFigure
from raytrain_neuro.figures.style import NothingToPlotError
from raytrain_neuro.results.plots.trials import plot, ranking
from raytrain_neuro.results.snapshot import Snapshot
from raytrain_neuro.training.preparation import local_entry
from raytrain_neuro.training.samples import Samples


def _candidates(run: Snapshot, wanted: str | None) -> list[Session]:
    """The wanted session alone, or else all that can be shown, starting with the one with the median score."""
    winner, name = ranking(run)[0], run.objective.score_name
    sessions = [session for session in run.record.sessions if session.id in winner.by_session]
    if not sessions:
        raise NothingToPlotError("This run has no validation data.")
    sessions.sort(key=lambda session: run.objective.merit(winner.by_session[session.id].get(name) or 0))
    ids = [session.id for session in sessions]
    if wanted is None:
        return [sessions.pop((len(ids) - 1) // 2), *sessions]
    if wanted not in ids:
        raise InputError(f"No session {wanted!r} has validation data. {suggest(str(wanted), ids)}")
    return [sessions[ids.index(wanted)]]


def task_figures(run: Snapshot, session: str | None = None) -> dict[str, TaskFigure]:
    first, *others = _candidates(run, session)

    def opened(one: Session) -> SessionData:
        if (folder := local_entry(run.cache_entries()[one.index])) is None:
            raise NothingToPlotError("The run's prepared data is gone.")
        data = Store([folder])[0]
        data.session = one
        return data

    opened(first)
    with torch.random.fork_rng(devices=[]):  # Building a model draws from the caller's random numbers.
        task, model = run.trained(run.winner())
    return task.figures(Samples(task, model, first, others, opened))


@plot
def predictions(run: Snapshot, session: str | None = None, kind: str | None = None) -> Figure:
    """The winner's outputs beside the observations, for one session.

    Args:
        session: By default, the one with the median score.
        kind: Which of the task's figures, by default its first. The task's page lists them.
    """
    figures = task_figures(run, session)
    if kind is not None and kind not in figures:
        raise InputError(f"This run has no figure {kind!r}. {suggest(str(kind), figures)}")
    return figures[kind or next(iter(figures))].draw()
