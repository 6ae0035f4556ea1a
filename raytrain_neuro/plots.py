"""The report's figures. Each takes a run or its folder, and returns a matplotlib Figure.

A run that doesn't hold what a figure shows raises InputError, with the reason.
"""

from raytrain_neuro.reports.search_plots import (
    best_score,
    compare,
    importances,
    learning_curves,
    score_against_cost,
    slices,
)
from raytrain_neuro.reports.winner_plots import predictions, scores_by_mode, scores_by_session

__all__ = [
    "best_score",
    "compare",
    "importances",
    "learning_curves",
    "predictions",
    "score_against_cost",
    "scores_by_mode",
    "scores_by_session",
    "slices",
]
