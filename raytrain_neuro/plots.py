"""The report's figures. Each takes a run or its folder, and returns a matplotlib Figure.

A run that doesn't hold what a figure shows raises InputError, with the reason.
"""

from raytrain_neuro.results.plots.outputs import predictions
from raytrain_neuro.results.plots.scores import scores_by_mode, scores_by_session
from raytrain_neuro.results.plots.search import best_score, compare, learning_curves, score_against_cost
from raytrain_neuro.results.plots.settings import importances, slices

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
