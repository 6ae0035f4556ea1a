"""Decoded against true behaviour."""

from collections.abc import Mapping
from functools import cache, partial

import numpy as np
from matplotlib.figure import Figure

from raytrain_neuro.data.spikes.targets import Target
from raytrain_neuro.decoding.targets import decoded, output_name
from raytrain_neuro.figures import style
from raytrain_neuro.figures.predictions import TaskFigure, confusion
from raytrain_neuro.figures.style import label
from raytrain_neuro.inference.samples import Samples

MOST_TARGETS, MOST_COLUMNS = 3, 4
TRACE_BINS, TRACE_ROWS, PATH_BINS, SAMPLES = 1500, 12, 150, 400


def decoding_figures(samples: Samples, targets: Mapping[str, Target]) -> dict[str, TaskFigure]:
    session, spread = samples.session, cache(partial(samples.spread, SAMPLES))
    title = f"session {label(session.id, 50)}"

    @cache
    def stretch(name: str) -> tuple[np.ndarray, np.ndarray]:
        """(bins, columns) true and decoded values, with a row of NaN where time jumps."""
        spans, data = samples.first_spans(TRACE_BINS, TRACE_ROWS), samples.data(session)
        rows = [data.gather_across("val", span[:1], span[1] - span[0]) for span in spans]
        truths, recorded = (np.concatenate([one[column][0] for one in rows]) for column in (name, "recorded"))
        ours = decoded(targets, samples.blended("val", spans))[f"decoded/{name}"]
        cuts = np.cumsum(recorded > 0)[np.cumsum(spans[:, 1] - spans[:, 0]) - 1]
        true, estimated = (
            np.insert(one.reshape(len(one), -1)[recorded > 0], cuts, np.nan, 0) for one in (truths, ours)
        )
        return true, estimated

    def classes(name: str) -> Figure:
        target, truths = targets[name], spread().inputs[name]
        guesses = spread().outputs[output_name(name, target)].argmax(-1)
        known, guesses = np.isfinite(truths), guesses[:, 0] if target.per_trial else guesses
        counted = f"{title}: {known.sum():,} {'trials' if target.per_trial else 'bins'}"
        return confusion(truths[known].astype(int), guesses[known], target.classes, counted)

    def by_trial(name: str) -> Figure:
        return _scatter(spread().inputs[name], decoded(targets, spread().outputs)[f"decoded/{name}"][:, 0], name, title)

    def traces(name: str) -> Figure:
        return _traces(*stretch(name), name, targets[name], session.bin_size, title)

    def paths(name: str) -> Figure:
        return _paths(*stretch(name), name, targets[name].unit, session.bin_size, title)

    figures = {}
    for name, target in list(targets.items())[:MOST_TARGETS]:
        if target.kind == "class":
            kinds = {"confusion": (classes, "Validation data. Each row is shaded by its shares.")}
        elif target.per_trial:
            kinds = {"scatter": (by_trial, "One point for each validation trial.")}
        else:
            kinds = {"traces": (traces, "The start of the validation split. A grey line is a jump in time.")}
            if target.kind == "continuous" and target.columns == 2:
                kinds["paths"] = (paths, "The same data, as one column against the other.")
        for kind, (draw, caption) in kinds.items():
            key = kind if len(targets) == 1 else f"{kind}/{name}"
            figures[key] = TaskFigure(f"Decoded {name}: {kind}", caption, partial(draw, name))
    return figures


def _axis_name(name: str, column: int | None, unit: str) -> str:
    return label(name, 24) + ("" if column is None else f" {column}") + (f" ({label(unit, 12)})" if unit else "")


def _traces(true: np.ndarray, ours: np.ndarray, name: str, target: Target, bin_size: float, title: str) -> Figure:
    columns = min(target.columns, MOST_COLUMNS)
    figure = style.new_figure(style.FULL, 1.4 + 1.5 * columns)
    panels, times = figure.subplots(columns, 1, sharex=True, squeeze=False)[:, 0], np.arange(len(true)) * bin_size
    for column, axes in enumerate(panels):
        for values, colour, who in ((true[:, column], style.INK, "true"), (ours[:, column], style.WINNER, "decoded")):
            wraps = np.abs(np.diff(values, prepend=values[0])) > (target.period or np.inf) / 2
            axes.plot(times, np.where(wraps, np.nan, values), color=colour, linewidth=1.1, label=who)
        for jump in times[:-1][np.isnan(ours[:-1, 0])]:
            axes.axvline(jump, color=style.MUTED, linewidth=0.8)
        axes.set(ylabel=_axis_name(name, column if target.columns > 1 else None, target.unit), xlim=(0, times[-1]))
    panels[0].set_title(title)
    panels[-1].set_xlabel("time (s)")
    style.add_legend(figure, panels[0])
    return figure


def _paths(true: np.ndarray, ours: np.ndarray, name: str, unit: str, bin_size: float, title: str) -> Figure:
    figure = style.new_figure(style.FULL, 4)
    panels = figure.subplots(1, 3, sharex=True, sharey=True)
    length = min(PATH_BINS, -(-len(true) // len(panels)))
    for start, axes in zip(range(0, len(true), length), panels, strict=False):
        for values, colour, who in ((true, style.INK, "true"), (ours, style.WINNER, "decoded")):
            axes.plot(*values[start : start + length].T, "-o", color=colour, linewidth=1.1, markevery=[0], label=who)
        axes.set(xlabel=_axis_name(name, 0, unit), title=f"{start * bin_size:g} to {(start + length) * bin_size:g} s")
    panels[0].set_ylabel(_axis_name(name, 1, unit))
    figure.suptitle(title, x=0.01, ha="left", size=9.5)
    style.add_legend(figure, panels[0])
    return figure


def _scatter(true: np.ndarray, ours: np.ndarray, name: str, title: str) -> Figure:
    figure = style.new_figure()
    axes = figure.subplots()
    axes.plot(true.reshape(len(true), -1), ours.reshape(len(true), -1), "o", markersize=4, alpha=0.6, mew=0)
    axes.axline((float(ours.mean()),) * 2, slope=1, color=style.MUTED, linewidth=0.9, linestyle=":")
    axes.set(xlabel=f"true {label(name)}", ylabel="decoded", title=title)
    return figure
