"""Figures of the winner: its scores beside the baselines', and its outputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from raytrain_neuro.data.session import Session
from raytrain_neuro.data.store import SessionData, Store
from raytrain_neuro.figures import style
from raytrain_neuro.figures.predictions import TaskFigure
from raytrain_neuro.figures.style import NothingToPlotError, label
from raytrain_neuro.inference.samples import Samples
from raytrain_neuro.messages import InputError, suggest
from raytrain_neuro.reports.search_plots import baseline_looks, plot, ranking
from raytrain_neuro.reports.snapshot import Snapshot, score_family
from raytrain_neuro.runs.records import CEILING, TrialRecord
from raytrain_neuro.training.preparation import local_entry

MOST_NAMED = 30
# Of each row, the winner's score and each baseline's by name.
Row = tuple[float | None, Mapping[str, float | None]]


def _winner(run: Snapshot) -> TrialRecord:
    winner = ranking(run)[0]
    if not winner.scores:
        raise NothingToPlotError("This run has no validation data.")
    return winner


@plot
def scores_by_mode(run: Snapshot) -> Figure:
    """The objective and its kinds, such as masking modes, for the winner and each baseline."""
    scores = _winner(run).scores
    rows = {
        name: (scores[name], {baseline: entry["scores"].get(name) for baseline, entry in run.baselines.items()})
        for name in score_family(run.objective.score_name, scores)
    }
    return _dots(run, list(rows), list(rows.values()), "validation score")


@plot
def scores_by_session(run: Snapshot) -> Figure:
    """Each session's score, for the winner and each baseline, best session first."""
    name = run.objective.score_name
    ours = {session: score for session, row in _winner(run).by_session.items() if (score := row.get(name)) is not None}
    sessions = sorted(ours, key=lambda session: -run.objective.signed(ours[session]))
    rows = [
        (
            ours[session],
            {other: entry["by_session"].get(session, {}).get(name) for other, entry in run.baselines.items()},
        )
        for session in sessions
    ]
    return _dots(run, sessions, rows, label(run.objective.name))


def _dots(run: Snapshot, names: Sequence[str], rows: Sequence[Row], meaning: str) -> Figure:
    named = len(rows) <= MOST_NAMED
    figure = style.new_figure(height=max(3.5, 0.2 * len(rows) + 1.2) if named else 3.5)
    axes, places = figure.subplots(), np.arange(1, len(rows) + 1)
    ours = np.array([score for score, _ in rows], float)
    axes.plot(ours, places, "o", color=style.WINNER, markersize=8 if named else 3, zorder=4, label="winner")
    for baseline, (colour, marker) in baseline_looks(run).items():
        theirs = np.array([others[baseline] for _, others in rows], float)
        if np.isfinite(theirs).any():
            size = (12 if baseline == CEILING else 7) if named else 2.5
            shape = "|" if baseline == CEILING else marker
            # Hollow, because simple baselines often score alike.
            look: dict[str, Any] = {
                "color": colour,
                "markersize": size,
                "fillstyle": "none",
                "markeredgewidth": 1.3 if named else 0.5,
            }
            axes.plot(theirs, places, shape, label=label(baseline), **look)
    if named:
        axes.set_yticks(places, [label(name, 28) for name in names], color=style.INK)
    else:
        axes.set_ylabel(f"{len(rows):,} sessions, best first")
    margin = max(0.6, len(rows) / 40)
    axes.set(xlabel=meaning, ylim=(len(rows) + margin, 1 - margin))
    axes.locator_params(axis="x", nbins=6)
    style.add_legend(figure, axes, 3)
    return figure


def _candidates(run: Snapshot, wanted: str | None) -> list[Session]:
    """The wanted session alone, or else all that can be shown, starting with the one with the median score."""
    winner, name = ranking(run)[0], run.objective.score_name
    sessions = [session for session in run.record.sessions if session.id in winner.by_session]
    if not sessions:
        raise NothingToPlotError("This run has no validation data.")
    sessions.sort(key=lambda session: run.objective.signed(winner.by_session[session.id].get(name) or 0))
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
    predictor = run.predictor(ensemble=False)
    return predictor.task.figures(Samples(predictor, first, others, opened))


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
