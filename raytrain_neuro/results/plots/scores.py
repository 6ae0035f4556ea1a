"""The winner's validation scores beside the baselines'."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from raytrain_neuro.figures import style
from raytrain_neuro.figures.style import NothingToPlotError, label
from raytrain_neuro.results.plots.trials import baseline_looks, plot, ranking
from raytrain_neuro.results.records import CEILING, TrialRecord
from raytrain_neuro.results.snapshot import Snapshot, score_family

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
    sessions = sorted(ours, key=lambda session: -run.objective.merit(ours[session]))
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
