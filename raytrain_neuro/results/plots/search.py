"""How the search went: its progress, its trials' curves, and what they cost."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from raytrain_neuro.figures import style
from raytrain_neuro.figures.style import NothingToPlotError, label
from raytrain_neuro.results.comparison import run_names, warn_of_differences
from raytrain_neuro.results.plots.trials import STATUSES, baseline_looks, plot, ranking, scatter_trials
from raytrain_neuro.results.snapshot import RunLike, Snapshot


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
            points.append((sum(used.values()), max(scores.values(), key=run.objective.merit)))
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
