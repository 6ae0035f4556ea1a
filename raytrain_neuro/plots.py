"""The report's figures. Each takes a run or its folder, and returns a matplotlib Figure.

A run that doesn't hold what a figure shows raises InputError, with the reason.
"""

import math
import warnings
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator, PercentFormatter, StrMethodFormatter

from raytrain_neuro.config.space import Dimension
from raytrain_neuro.data.session import Session
from raytrain_neuro.data.storage import PathLike, Storage
from raytrain_neuro.data.store import SessionData, Store
from raytrain_neuro.figures import style
from raytrain_neuro.figures.posterior import posterior_figure
from raytrain_neuro.figures.predictions import TaskFigure
from raytrain_neuro.figures.style import NothingToPlotError, add_legend, label, new_figure, styled
from raytrain_neuro.inference.samples import Samples
from raytrain_neuro.messages import InputError, brief, suggest
from raytrain_neuro.runs.compare import opened_for_comparison
from raytrain_neuro.runs.records import CEILING, TrialRecord
from raytrain_neuro.runs.run import Run, Snapshot, score_family
from raytrain_neuro.training.preparation import local_entry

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

# Colour and marker, so that a figure also reads in grey.
STATUSES = {
    "winner": (style.WINNER, "*"),
    "completed": (style.COMPLETED, "o"),
    "pruned": (style.PRUNED, "X"),
    "running": ("#49a99a", ">"),
    "interrupted": ("#49a99a", "s"),
    "diverged": (style.BROKEN, "v"),
    "failed": (style.BROKEN, "P"),
}
BASELINES = [("#8d97a3", "s"), ("#b06ab3", "D"), ("#2f9e77", "^"), ("#b5763a", "v"), ("#d4608a", "P")]
FEWEST_TRIALS, MOST_COLUMNS, MOST_NAMED = 5, 4, 30
# Optuna's own tenth would be a single trial of a small search.
LEADING_SHARE = 0.3


@styled()
def best_score(run: Run | PathLike) -> Figure:
    """The best score so far against the time that all trials have used, with the ensemble's and the baselines."""
    run = _scored(run)
    compute, scores = _best_so_far(run)
    unit, scale = _time_unit(compute[-1])
    figure, looks = new_figure(), _baseline_looks(run)
    axes = figure.subplots()
    axes.step(compute / scale, scores, where="post", color=style.WINNER, linewidth=2, label="best so far")
    axes.plot(compute[-1] / scale, scores[-1], "o", color=style.WINNER)
    if growth := (run.ensemble or {}).get("growth"):
        rows = run.history.sort_values("time", kind="stable")
        used = rows.groupby("trial").seconds.diff().fillna(rows.seconds).cumsum().groupby(rows.trial).last()
        ends = [used[one["trial"]] - 1e-6 for one in growth]
        pairs = zip((bisect_right(ends, seconds) for seconds in compute), scores, strict=True)
        delivered = [max(best, growth[n - 1]["score"], key=run.objective.signed) if n else best for n, best in pairs]
        look: dict[str, Any] = {"color": style.COMPLETED, "linewidth": 2, "marker": "o", "markevery": [-1]}
        axes.step(compute / scale, delivered, where="post", label="with the ensemble", zorder=1, **look)
    for name, score in run.baseline_objectives().items():
        axes.axhline(score, color=looks[name][0], linewidth=1.1, linestyle=(0, (4, 3)), label=label(name))
    axes.set(xlabel=f"compute (trial-{unit})", ylabel=label(run.objective.name), xlim=(0, None))
    add_legend(figure, axes, 3)
    return figure


def compare(runs: Sequence[Run | PathLike]) -> Figure:
    """Several runs' best score against compute. Like `compare_runs`, this warns if they can't be compared."""
    named = opened_for_comparison(runs)
    if not (curves := {name: _best_so_far(run) for name, run in named if run.ranking()}):
        raise NothingToPlotError("None of these runs has a trial with a score.")
    unit, scale = _time_unit(max(compute[-1] for compute, _ in curves.values()))
    with styled():
        figure = new_figure(7.5, 4.2)
        axes = figure.subplots()
        axes.set_prop_cycle(color=style.SERIES)
        for compute, scores in curves.values():
            axes.step(compute / scale, scores, where="post", linewidth=2, marker="o", markevery=[-1])
        objectives = ", ".join(dict.fromkeys(run.objective.name for _, run in named))
        axes.set(xlabel=f"compute (trial-{unit})", ylabel=label(objectives, 60), xlim=(0, None))
        figure.legend(axes.lines, [label(name) for name in curves], loc="outside lower center", ncols=3)
    return figure


@styled()
def learning_curves(run: Run | PathLike) -> Figure:
    """Each trial's score over its epochs. A curve's last point is marked by how the trial ended."""
    run = Snapshot.of(run)
    name = run.objective.name
    rows = run.history.reindex(columns=["trial", "epoch", "step", name])
    rows = rows[np.isfinite(rows[name].astype(float))]
    if rows.empty:
        raise NothingToPlotError("No trial has a score.")
    # Validations within an epoch share its number.
    clock = "step" if rows.duplicated(["trial", "epoch"]).any() else "epoch"
    curves = {number: curve[[clock, name]].to_numpy(float) for number, curve in rows.groupby("trial")}
    figure = new_figure()
    axes = figure.subplots()
    for trials, look in _by_status(run, [one for one in run.files.trial_records() if one.number in curves], star=13):
        # One line with gaps draws much faster than one for each trial.
        line = np.vstack([part for one in trials for part in (curves[one.number], [np.nan, np.nan])])
        ends = np.flatnonzero(np.isnan(line[:, 1])) - 1
        axes.plot(*line.T, markevery=ends.tolist(), linewidth=2 if look["label"] == "winner" else 1, **look)
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    axes.set(xlabel=clock, ylabel=label(name))
    # A trial that blew up would flatten all the other curves.
    sign = run.objective.signed(1)
    scores = sign * rows[name].to_numpy(float)
    best, usual = scores.max(), np.quantile(scores, 0.25, method="higher")
    floor = usual - 4 * (best - usual)
    if best > usual and scores.min() < floor - 4 * (best - usual):
        axes.set_ylim(*sorted([sign * floor, sign * (best + 0.05 * (best - floor))]))
    add_legend(figure, axes)
    return figure


@styled()
def score_against_cost(run: Run | PathLike) -> Figure:
    """Each trial's score against its time. A line joins the trials that no quicker one beats."""
    run = _scored(run)
    ranked, figure = run.ranking(), new_figure()
    unit, scale = _time_unit(max(trial.seconds for trial in ranked))
    axes = figure.subplots()
    _scatter_trials(axes, run, lambda trial: trial.seconds / scale)
    front = ranked[:1]
    for trial in ranked:
        if trial.seconds < front[0].seconds:
            front.insert(0, trial)
    points = np.array([(trial.seconds / scale, trial.objective) for trial in front])
    axes.step(*points.T, where="post", color=style.MUTED, linewidth=0.9, label="best for its cost")
    for trial in ranked[:MOST_NAMED]:
        if (patience := trial.params.get("train.patience")) is not None and trial.status == "completed":
            at = (trial.seconds / scale, trial.objective or 0)
            axes.annotate(str(patience), at, (0, 8), textcoords="offset points", ha="center", size=8, color=style.MUTED)
    axes.set(xlabel=f"a trial's time ({unit})", ylabel=label(run.objective.name), xlim=(0, None))
    add_legend(figure, axes)
    return figure


@styled()
def importances(run: Run | PathLike) -> Figure:
    """How much each searched setting sets the best trials apart from the rest."""
    shares = _importances(_searched(run))
    figure = new_figure(height=max(3.5, 0.24 * len(shares) + 0.7))
    axes = figure.subplots()
    bars = axes.barh(range(len(shares)), list(shares.values()), height=0.6, color=style.COMPLETED)
    bars[0].set_color(style.WINNER)
    axes.bar_label(bars, [f"{share:.0%}" for share in shares.values()], padding=4, color=style.MUTED)
    axes.set_yticks(range(len(shares)), [label(key) for key in shares], color=style.INK)
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.set(xlabel="share of importance", ylim=(len(shares) - 0.4, -0.6), xmargin=0.12)
    axes.grid(False, axis="y")
    return figure


@styled()
def slices(run: Run | PathLike) -> Figure:
    """The trials' scores against each searched setting, over its whole range."""
    run = _searched(run)
    searched = run.stored_space.searched
    rows = math.ceil(len(searched) / MOST_COLUMNS)
    figure = new_figure(style.FULL, 2.1 * rows + 0.5)
    grid = figure.add_gridspec(rows, math.ceil(len(searched) / rows))
    for place, (key, dimension) in enumerate(searched.items()):
        axes = figure.add_subplot(grid[place], xlabel=label(key))
        _slice(axes, run, key, dimension)
        axes.locator_params(axis="y", nbins=4)
        if place % grid.ncols:
            axes.tick_params(labelleft=False)
        else:
            axes.set_ylabel(label(run.objective.name, 24))
    add_legend(figure, figure.axes[0], 6)
    return figure


@styled()
def scores_by_mode(run: Run | PathLike) -> Figure:
    """The objective and its kinds, such as masking modes, for the winner and each baseline."""
    run = _validated(run)
    scores = run.winner().scores
    ours = {name: scores[name] for name in score_family(run.objective.score_name, scores)}
    return _dots(run, ours, lambda baseline, name: baseline["scores"].get(name), "validation score")


@styled()
def scores_by_session(run: Run | PathLike) -> Figure:
    """Each session's score, for the winner and each baseline, best session first."""
    run = _validated(run)
    name, meaning = run.objective.score_name, label(run.objective.name)
    scores = [(id_, score) for id_, row in run.winner().by_session.items() if (score := row.get(name)) is not None]
    ours = dict(sorted(scores, key=lambda pair: -run.objective.signed(pair[1])))
    return _dots(run, ours, lambda baseline, id_: baseline["by_session"].get(id_, {}).get(name), meaning)


@styled()
def predictions(run: Run | PathLike, session: str | None = None, kind: str | None = None) -> Figure:
    """The winner's outputs beside the observations, for one session.

    Args:
        session: By default, the one with the median score.
        kind: Which of the task's figures, by default its first. The task's page lists them.
    """
    figures = task_figures(Snapshot.of(run), session)
    if kind is not None and kind not in figures:
        raise InputError(f"This run has no figure {kind!r}. {suggest(str(kind), figures)}")
    return figures[kind or next(iter(figures))].draw()


@styled()
def posterior(file: PathLike, target: str | None = None, start: float | None = None, seconds: float = 30.0) -> Figure:
    """A decoded signal from a .npz file of `predict`: its posterior or its interval, and any true values."""
    try:
        arrays = np.load(Storage.of(file).download())
    except (OSError, ValueError):
        raise InputError(f"{file} isn't a .npz file that predict wrote.") from None
    with arrays:
        return posterior_figure(arrays, target, start, seconds)


def task_figures(run: Snapshot, session: str | None = None) -> dict[str, TaskFigure]:
    """Of the given session alone, or else of the one with the median score, with the others at hand."""

    def data(one: Session) -> SessionData:
        if (folder := local_entry(run.cache_entries()[one.index])) is None:
            raise NothingToPlotError("The run's prepared data is gone.")
        found = Store([folder])[0]
        found.session = one
        return found

    scores, objective = _validated(run).winner().by_session, run.objective
    sessions = {one.id: one for one in run.record.sessions if one.id in scores}
    ids = sorted(sessions, key=lambda id_: objective.signed(scores[id_].get(objective.score_name) or 0))
    if session is not None and session not in sessions:
        raise InputError(f"No session {session!r} has validation data. {suggest(str(session), ids)}")
    shown = sessions[session or ids.pop((len(ids) - 1) // 2)]
    data(shown)  # Without it, say so once, and before building the model.
    predictor = run.predictor(ensemble=False)
    return predictor.task.figures(Samples(predictor, shown, [] if session else [sessions[id_] for id_ in ids], data))


def _scored(run: Run | PathLike) -> Snapshot:
    if not (run := Snapshot.of(run)).ranking():
        raise NothingToPlotError("No trial has a score.")
    return run


def _validated(run: Run | PathLike) -> Snapshot:
    if not (run := _scored(run)).winner().scores:
        raise NothingToPlotError("This run has no validation data.")
    return run


def _searched(run: Run | PathLike) -> Snapshot:
    if not (run := Snapshot.of(run)).stored_space.searched:
        raise NothingToPlotError("This run trained one configuration, so no setting was searched.")
    return _scored(run)


def _time_unit(seconds: float) -> tuple[str, float]:
    return ("hours", 3600) if seconds > 7200 else ("minutes", 60) if seconds > 300 else ("seconds", 1)


def _baseline_looks(run: Snapshot) -> dict[str, tuple[str, str]]:
    looks = cycle(BASELINES)
    return {name: (style.INK, "|") if name == CEILING else next(looks) for name in run.baselines}


def _by_status(run: Snapshot, trials: Sequence[TrialRecord], star: int) -> Iterator[tuple[list[TrialRecord], dict]]:
    """The trials that ended in each way, and how to mark them. `star` is the size of the winner's mark."""
    winner = run.ranking()[:1]
    for status, (colour, marker) in STATUSES.items():
        if chosen := [one for one in trials if status == ("winner" if one in winner else one.status)]:
            size, layer = (star, 4) if status == "winner" else (7, 3)
            look = {"label": status, "color": colour, "marker": marker, "markersize": size, "zorder": layer}
            yield chosen, look | {"markeredgecolor": "white", "markeredgewidth": 0.6}


def _scatter_trials(axes: Axes, run: Snapshot, place: Callable[[TrialRecord], float]) -> None:
    """Each trial's score above its `place`."""
    for trials, look in _by_status(run, run.ranking(), star=14):
        axes.plot(*np.array([(place(trial), trial.objective) for trial in trials]).T, linestyle="", **look)
    axes.margins(0.07, 0.1)


def _best_so_far(run: Snapshot) -> np.ndarray:
    """(2, validations): the seconds that all trials had used together, and the leader's score."""
    able = {trial.number for trial in run.ranking()}
    rows = run.history.reindex(columns=["trial", "seconds", "time", "best"]).sort_values("time", kind="stable")
    used, scores, points = {}, {}, []
    for trial, seconds, _, best in rows.itertuples(index=False):
        used[trial] = seconds
        if trial in able and np.isfinite(best):
            scores[trial] = best
        if scores:
            points.append((sum(used.values()), max(scores.values(), key=run.objective.signed)))
    if not points:
        raise NothingToPlotError("No trial has a history.")
    return np.array(points).T


def _importances(run: Snapshot) -> dict[str, float]:
    """Optuna's PED-ANOVA, largest first. A pruned trial counts with the best score that it reached."""
    ranked = run.ranking()
    if len(ranked) < FEWEST_TRIALS or len({trial.objective for trial in ranked}) == 1:
        raise NothingToPlotError(f"Importances need {FEWEST_TRIALS} trials with a score, and not all the same.")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of experimental features, and in a notebook of missing widgets.
        import optuna

        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        study = optuna.create_study(direction="maximize", sampler=optuna.samplers.RandomSampler(0))
        optuna.logging.set_verbosity(verbosity)
        for trial in ranked:
            asked = optuna.trial.FixedTrial(trial.params)
            params = {key: dimension.suggest(asked, key) for key, dimension in run.stored_space.searched.items()}
            signed = run.objective.signed(trial.objective or 0)
            study.add_trial(optuna.trial.create_trial(params=params, distributions=asked.distributions, value=signed))
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=LEADING_SHARE)
        return optuna.importance.get_param_importances(study, evaluator=evaluator)


def _slice(axes: Axes, run: Snapshot, key: str, dimension: Dimension) -> None:
    ends = dimension.extremes()
    if dimension.choices is not None:
        _scatter_trials(axes, run, lambda trial: ends.index(trial.params[key]))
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
    _scatter_trials(axes, run, lambda trial: trial.params[key])
    for end in ends:
        axes.axvline(end, color=style.MUTED, linewidth=0.8, linestyle=":")


def _dots(run: Snapshot, ours: Mapping[str, Any], theirs: Callable[[dict, str], Any], meaning: str) -> Figure:
    """A row for each of the winner's scores. `theirs` finds a row's score among a baseline's."""
    rows, named = len(ours), len(ours) <= MOST_NAMED
    figure = new_figure(height=max(3.5, 0.2 * rows + 1.2) if named else 3.5)
    axes, places = figure.subplots(), np.arange(1, rows + 1)
    scores = np.array(list(ours.values()), float)
    axes.plot(scores, places, "o", color=style.WINNER, markersize=8 if named else 3, zorder=4, label="winner")
    for name, (colour, marker) in _baseline_looks(run).items():
        scores = np.array([theirs(run.baselines[name], row) for row in ours], float)
        if np.isfinite(scores).any():
            size, edge = (12 if name == CEILING else 7, 1.3) if named else (2.5, 0.5)
            # Hollow, because simple baselines often score alike.
            axes.plot(scores, places, marker, color=colour, ms=size, mew=edge, fillstyle="none", label=label(name))
    if named:
        axes.set_yticks(places, [label(row, 28) for row in ours], color=style.INK)
    else:
        axes.set_ylabel(f"{rows:,} sessions, best first")
    margin = max(0.6, rows / 40)
    axes.set(xlabel=meaning, ylim=(rows + margin, 1 - margin))
    axes.locator_params(axis="x", nbins=6)
    add_legend(figure, axes, 3)
    return figure
