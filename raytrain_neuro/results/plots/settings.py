"""Which of the searched settings mattered, and how."""

import math
import warnings

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator, PercentFormatter, StrMethodFormatter

from raytrain_neuro.figures import style
from raytrain_neuro.figures.style import NothingToPlotError, label
from raytrain_neuro.results.plots.trials import plot, ranking, scatter_trials
from raytrain_neuro.results.records import TrialRecord
from raytrain_neuro.results.snapshot import Snapshot
from raytrain_neuro.spaces.dimension import Dimension
from raytrain_neuro.wording import brief

FEWEST_TRIALS = 5
# Optuna's own tenth would be a single trial of a small search.
LEADING_SHARE = 0.3
MOST_COLUMNS = 4


def _searched(run: Snapshot) -> dict[str, Dimension]:
    if not run.stored_space.searched:
        raise NothingToPlotError("This run trained one configuration, so no setting was searched.")
    return dict(run.stored_space.searched)


def importance_shares(run: Snapshot) -> dict[str, float]:
    """Optuna's PED-ANOVA importances, largest first. A pruned trial counts with the best score that it reached."""
    searched, ranked = _searched(run), ranking(run)
    if len(ranked) < FEWEST_TRIALS or len({trial.objective for trial in ranked}) == 1:
        raise NothingToPlotError(f"Importances need {FEWEST_TRIALS} trials with a score, and not all the same.")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of experimental features, and in a notebook of missing widgets.
        import optuna

        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        try:
            study = optuna.create_study(direction="maximize", sampler=optuna.samplers.RandomSampler(0))
        finally:
            optuna.logging.set_verbosity(verbosity)
        for trial in ranked:
            asked = optuna.trial.FixedTrial(trial.params)
            params = {key: dimension.suggest(asked, key) for key, dimension in searched.items()}
            merit = run.objective.merit(trial.objective or 0)
            study.add_trial(optuna.trial.create_trial(params=params, distributions=asked.distributions, value=merit))
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=LEADING_SHARE)
        return optuna.importance.get_param_importances(study, evaluator=evaluator)


@plot
def importances(run: Snapshot) -> Figure:
    """How much each searched setting sets the best trials apart from the rest."""
    shares = importance_shares(run)
    figure = style.new_figure(height=max(3.5, 0.24 * len(shares) + 0.7))
    axes = figure.subplots()
    bars = axes.barh(range(len(shares)), list(shares.values()), height=0.6, color=style.COMPLETED)
    bars[0].set_color(style.WINNER)
    axes.bar_label(bars, [f"{share:.0%}" for share in shares.values()], padding=4, color=style.MUTED)
    axes.set_yticks(range(len(shares)), [label(key) for key in shares], color=style.INK)
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.set(xlabel="share of importance", ylim=(len(shares) - 0.4, -0.6), xmargin=0.12)
    axes.grid(False, axis="y")
    return figure


@plot
def slices(run: Snapshot) -> Figure:
    """The trials' scores against each searched setting, over its whole range."""
    searched, ranked = _searched(run), ranking(run)
    rows = math.ceil(len(searched) / MOST_COLUMNS)
    figure = style.new_figure(style.FULL, 2.1 * rows + 0.5)
    grid = figure.add_gridspec(rows, math.ceil(len(searched) / rows))
    for place, (key, dimension) in enumerate(searched.items()):
        axes = figure.add_subplot(grid[place])
        _slice(axes, ranked, key, dimension)
        axes.locator_params(axis="y", nbins=4)
        if place % grid.ncols:
            axes.tick_params(labelleft=False)
        else:
            axes.set_ylabel(label(run.objective.name, 24))
    style.add_legend(figure, figure.axes[0], 6)
    return figure


def _slice(axes: Axes, ranked: list[TrialRecord], key: str, dimension: Dimension) -> None:
    axes.set_xlabel(label(key))
    ends = dimension.extremes()
    if dimension.choices is not None:
        scatter_trials(axes, ranked, lambda trial: ends.index(trial.params[key]))
        names = [label("null" if choice is None else brief(choice), max(6, 40 // len(ends))) for choice in ends]
        axes.set_xticks(range(len(ends)), names)
        axes.set_xlim(-0.5, len(ends) - 0.5)
        return
    if dimension.log:
        axes.set_xscale("log")
        decades = math.log10(ends[1] / ends[0])
        steps = (1.0,) if decades >= 2 else (1.0, 3.0) if decades >= 1 else (1.0, 2.0, 5.0)
        axes.xaxis.set(major_locator=LogLocator(subs=steps, numticks=5), minor_locator=NullLocator())
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    else:
        axes.locator_params(axis="x", nbins=4, integer=dimension.integer)
    scatter_trials(axes, ranked, lambda trial: trial.params[key])
    for end in ends:
        axes.axvline(end, color=style.MUTED, linewidth=0.8, linestyle=":")
