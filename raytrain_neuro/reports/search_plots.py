"""Figures of a search: its progress, its trials' curves and cost, and which settings mattered."""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import wraps
from itertools import cycle
from typing import Any, Concatenate, ParamSpec

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator, PercentFormatter, StrMethodFormatter

from raytrain_neuro.config.dimension import Dimension
from raytrain_neuro.figures import style
from raytrain_neuro.figures.style import BROKEN, COMPLETED, INK, PRUNED, WINNER, NothingToPlotError, label, styled
from raytrain_neuro.messages import brief
from raytrain_neuro.reports.comparison import run_names, warn_of_differences
from raytrain_neuro.reports.snapshot import RunLike, Snapshot
from raytrain_neuro.runs.records import CEILING, TrialRecord

Options = ParamSpec("Options")
# Colour and marker, so that a figure also reads in grey.
STATUSES = {
    "winner": (WINNER, "*"),
    "completed": (COMPLETED, "o"),
    "pruned": (PRUNED, "X"),
    "running": ("#49a99a", ">"),
    "interrupted": ("#49a99a", "s"),
    "diverged": (BROKEN, "v"),
    "failed": (BROKEN, "P"),
}
BASELINES = [("#8d97a3", "s"), ("#b06ab3", "D"), ("#2f9e77", "^"), ("#b5763a", "v"), ("#d4608a", "P")]


def plot(draw: Callable[Concatenate[Snapshot, Options], Figure]) -> Callable[Concatenate[RunLike, Options], Figure]:
    """Lets a figure's function take a run or its folder, and gives it the style."""

    @wraps(draw)
    def drawn(run: RunLike, /, *arguments: Options.args, **options: Options.kwargs) -> Figure:
        with styled():
            return draw(Snapshot.of(run), *arguments, **options)

    return drawn


def ranking(run: Snapshot) -> list[TrialRecord]:
    if not (ranked := run.ranking()):
        raise NothingToPlotError("No trial has a score.")
    return ranked


def baseline_looks(run: Snapshot) -> dict[str, tuple[str, str]]:
    """Each baseline's colour and marker."""
    looks = cycle(BASELINES)
    return {name: (INK, "_") if name == CEILING else next(looks) for name in run.baselines}


def scatter_trials(axes: Axes, ranked: list[TrialRecord], place: Callable[[TrialRecord], float]) -> None:
    """Each trial's score above its `place`, marked by how it ended."""
    for status, (colour, marker) in STATUSES.items():
        won = status == "winner"
        if trials := ranked[:1] if won else [trial for trial in ranked[1:] if trial.status == status]:
            points: Any = [place(trial) for trial in trials], [trial.objective for trial in trials]
            look: dict[str, Any] = {
                "color": colour,
                "marker": marker,
                "markersize": 14 if won else 7,
                "zorder": 4 if won else 3,
            }
            axes.plot(*points, linestyle="", markeredgecolor="white", markeredgewidth=0.6, label=status, **look)
    axes.margins(0.07, 0.1)


def best_so_far(run: Snapshot) -> tuple[np.ndarray, np.ndarray]:
    """At each validation, the seconds that all trials had used together, and the leader's score."""
    able = {trial.number for trial in ranking(run)}
    rows = run.history.reindex(columns=["trial", "seconds", "time", "best"]).sort_values("time", kind="stable")
    used: dict[int, float] = {}
    scores: dict[int, float] = {}
    points = []
    for trial, seconds, _, best in rows.itertuples(index=False):
        used[trial] = seconds
        if trial in able and np.isfinite(best):
            scores[trial] = best
        if scores:
            points.append((sum(used.values()), max(scores.values(), key=run.objective.signed)))
    if not points:
        raise NothingToPlotError("No trial has a history.")
    compute, leading = np.array(points).T
    return compute, leading


def _time_unit(seconds: float) -> tuple[str, float]:
    return ("hours", 3600) if seconds > 7200 else ("minutes", 60) if seconds > 300 else ("seconds", 1)


def _baseline_lines(axes: Axes, run: Snapshot) -> None:
    for name, (colour, _) in baseline_looks(run).items():
        if (score := run.baselines[name]["scores"].get(run.objective.score_name)) is not None:
            axes.axhline(score, color=colour, linewidth=1.1, linestyle=(0, (4, 3)), label=label(name))


@plot
def best_score(run: Snapshot) -> Figure:
    """The best score so far against the time that all trials have used, with the baselines."""
    compute, scores = best_so_far(run)
    unit, scale = _time_unit(compute[-1])
    figure = style.new_figure()
    axes = figure.subplots()
    axes.step(compute / scale, scores, where="post", color=style.WINNER, linewidth=2, label="best so far")
    axes.plot(compute[-1] / scale, scores[-1], "o", color=style.WINNER)
    _baseline_lines(axes, run)
    axes.set(xlabel=f"compute (trial-{unit})", ylabel=label(run.objective.name), xlim=(0, None))
    style.add_legend(figure, axes, 3)
    return figure


@plot
def learning_curves(run: Snapshot) -> Figure:
    """Each trial's score over its epochs. A curve's last point is marked by how the trial ended."""
    name = run.objective.name
    rows = run.history.reindex(columns=["trial", "epoch", "step", name])
    rows = rows[np.isfinite(rows[name].astype(float))]
    if rows.empty:
        raise NothingToPlotError("No trial has a score.")
    statuses = {trial.number: trial.status for trial in run.files.trial_records()}
    endings: dict[int, str] = {**statuses, **{trial.number: "winner" for trial in run.ranking()[:1]}}
    # Validations within an epoch share its number.
    clock = "step" if rows.duplicated(["trial", "epoch"]).any() else "epoch"
    curves = {number: curve[[clock, name]].to_numpy(float) for number, curve in rows.groupby("trial")}
    figure = style.new_figure()
    axes = figure.subplots()
    for status, (colour, marker) in STATUSES.items():
        if chosen := [curve for number, curve in curves.items() if endings[number] == status]:
            won, gap = status == "winner", np.full((1, 2), np.nan)
            joined = np.vstack([part for curve in chosen for part in (curve, gap)])
            ends = (np.cumsum([len(curve) + 1 for curve in chosen]) - 2).tolist()
            look: dict[str, Any] = {
                "linewidth": 2 if won else 1,
                "markersize": 13 if won else 7,
                "zorder": 4 if won else 3,
            }
            edge: dict[str, Any] = {"markeredgecolor": "white", "markeredgewidth": 0.6}
            axes.plot(*joined.T, color=colour, marker=marker, markevery=ends, label=status, **look, **edge)
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    axes.set(xlabel=clock, ylabel=label(name))
    _ignore_outliers(axes, rows[name].to_numpy(float), run.objective.direction == "max")
    style.add_legend(figure, axes)
    return figure


def _ignore_outliers(axes: Axes, scores: np.ndarray, higher_is_better: bool) -> None:
    """A trial that blew up would flatten all the other curves."""
    merits = scores if higher_is_better else -scores
    best, usual = merits.max(), np.quantile(merits, 0.25, method="higher")
    floor = usual - 4 * (best - usual)
    if best > usual and merits.min() < floor - 4 * (best - usual):
        limits = np.array([floor, best + 0.05 * (best - floor)])
        axes.set_ylim(*sorted(limits if higher_is_better else -limits))


@plot
def score_against_cost(run: Snapshot) -> Figure:
    """Each trial's score against its time. A line joins the trials that no quicker one beats."""
    ranked = ranking(run)
    unit, scale = _time_unit(max(trial.seconds for trial in ranked))
    figure = style.new_figure()
    axes = figure.subplots()
    scatter_trials(axes, ranked, lambda trial: trial.seconds / scale)
    front = ranked[:1]
    for trial in ranked:
        if trial.seconds < front[0].seconds:
            front.insert(0, trial)
    points = np.array([(trial.seconds / scale, trial.objective) for trial in front])
    axes.step(*points.T, where="post", color=style.MUTED, linewidth=0.9, label="best for its cost")
    for trial in ranked[:30]:
        if (patience := trial.params.get("train.patience")) is not None and trial.status == "completed":
            place = (trial.seconds / scale, trial.objective or 0)
            axes.annotate(
                str(patience), place, (0, 8), textcoords="offset points", ha="center", size=8, color=style.MUTED
            )
    axes.set(xlabel=f"a trial's time ({unit})", ylabel=label(run.objective.name), xlim=(0, None))
    style.add_legend(figure, axes)
    return figure


def compare(runs: Sequence[RunLike]) -> Figure:
    """Several runs' best score against compute. Like `compare_runs`, this warns when their exams differ."""
    snapshots = warn_of_differences(runs)
    curves = {
        name: best_so_far(run) for name, run in zip(run_names(snapshots), snapshots, strict=True) if run.ranking()
    }
    if not curves:
        raise NothingToPlotError("None of these runs has a trial with a score.")
    unit, scale = _time_unit(max(compute[-1] for compute, _ in curves.values()))
    with style.styled():
        figure = style.new_figure(7.5, 4.2)
        axes = figure.subplots()
        axes.set_prop_cycle(color=style.SERIES)
        look: dict[str, Any] = {"where": "post", "linewidth": 2, "marker": "o", "markevery": [-1]}
        lines = [axes.step(compute / scale, scores, **look)[0] for compute, scores in curves.values()]
        objectives = ", ".join(dict.fromkeys(run.objective.name for run in snapshots))
        axes.set(xlabel=f"compute (trial-{unit})", ylabel=label(objectives, 60), xlim=(0, None))
        figure.legend(lines, [label(name) for name in curves], loc="outside lower center", ncols=3)
    return figure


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
            signed = run.objective.signed(trial.objective or 0)
            study.add_trial(optuna.trial.create_trial(params=params, distributions=asked.distributions, value=signed))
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
