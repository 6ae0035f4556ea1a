"""One figure for each kind of output."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from raytrain_neuro.data.session import Session
from raytrain_neuro.figures import style
from raytrain_neuro.figures.style import label
from raytrain_neuro.messages import brief

TRACES, MOST_ROWS, MOST_NAMED = 3, 100, 20
MANY_WINDOWS, TRACED_WINDOWS = 100, 4
# These are compared with the column `label`.
CLASS_OUTPUTS = ("class", "probabilities", "logits", "scores")


@dataclass(frozen=True)
class TaskFigure:
    """One of a task's figures. `draw` raises InputError if the run doesn't hold what it shows."""

    title: str
    caption: str
    draw: Callable[[], Figure]


@dataclass(frozen=True)
class Sample:
    """Some validation samples of a session: its columns, and the task's outputs. Each is (samples, ...)."""

    session: Session
    inputs: dict[str, np.ndarray]
    outputs: dict[str, np.ndarray]

    @property
    def title(self) -> str:
        return f"session {label(self.session.id, 50)}"


def by_output_names(spread: Callable[..., Sample], classes: Sequence[str]) -> Figure:
    """The figure that suits a task's outputs and the columns named like them. `spread` is that of `Samples`."""
    sample = spread()
    session, outputs = sample.session, sample.outputs
    if "embedding" in outputs and outputs["embedding"].ndim == 2:
        return embedding([sample])
    if session.bin_size and "rates" in outputs and outputs["rates"].shape == np.shape(sample.inputs.get("counts", ())):
        return rates_over_spikes(sample)
    for name in outputs:
        column = "label" if name in CLASS_OUTPUTS and name not in sample.inputs else name
        if column not in sample.inputs:
            continue
        timed = column in session.columns and session.columns[column].kind == "timed"
        per_unit = sample.inputs[column].shape[1 + timed :] == (len(session.unit_ids),)
        shown = spread(MANY_WINDOWS) if session.window and not (timed and per_unit) else sample
        observed, predicted = shown.inputs[column], shown.outputs[name]
        if table := _classified(observed, predicted, 1 + timed, classes):
            return confusion(*table, f"{shown.title}: {len(table[0])} {'bins' if timed else 'samples'}")
        if observed.squeeze().shape == predicted.squeeze().shape and observed.dtype.kind in "biuf":
            draw = _over_time if timed and not per_unit else _against_observed
            return draw(shown, name, observed.astype(float), predicted.reshape(observed.shape).astype(float))
    return _outputs_alone(sample)


def _classified(
    labels: np.ndarray, scores: np.ndarray, axes: int, classes: Sequence[str]
) -> tuple[np.ndarray, np.ndarray, Sequence[object]] | None:
    """What `confusion` takes, if each sample or bin has a class as its label, and scores or a class as its output.

    A label is a place among the scores, or one of `classes`, or NaN. A lone score is that of the second of two classes.
    """
    if labels.shape[:axes] != scores.shape[:axes] or labels.shape[axes:] not in ((), (1,)):
        return None
    labels, scores = labels.ravel(), scores.reshape(labels.size, -1)
    if labels.dtype.kind not in "biuf":
        labels = np.array([list(classes).index(name) if name in classes else -1 for name in labels])
    if scores.shape[1] > 1:
        guesses, count = scores.argmax(1), scores.shape[1]
    elif scores.dtype.kind == "f":
        guesses, count = scores[:, 0] > (0.5 if scores.min() >= 0 and scores.max() <= 1 else 0), 2
    else:
        guesses, count = scores[:, 0], len(classes)
    known = ~np.isnan(labels)
    if not known.any() or not np.isin([labels[known], guesses[known]], range(count)).all():
        return None
    return labels[known].astype(int), guesses[known].astype(int), classes if len(classes) == count else range(count)


def rates_over_spikes(sample: Sample) -> Figure:
    session, (windows, bins, units) = sample.session, sample.outputs["rates"].shape
    counts, rates = (array.reshape(-1, units).T for array in (sample.inputs["counts"], sample.outputs["rates"]))
    seconds = windows * bins * session.bin_size
    times = (np.arange(windows * bins) + 0.5) * session.bin_size
    busiest = np.argsort(-counts.sum(1, dtype=float), kind="stable")
    regions = session.regions or [""] * units
    shown = sorted(busiest[:MOST_ROWS].tolist(), key=lambda unit: (regions[unit], unit))
    figure = style.new_figure(style.FULL, 4.6)
    grid = figure.add_gridspec(TRACES, 2, width_ratios=(1.15, 1))
    raster = figure.add_subplot(grid[:, 0])
    # Each unit has its own scale, or the busiest would hide how the rest vary.
    shades = rates[shown] / rates[shown].max(1, keepdims=True).clip(1e-9)
    extent = (0, seconds, len(shown) - 0.5, -0.5)
    raster.imshow(shades, cmap="Blues", vmin=0, vmax=2.2, aspect="auto", interpolation="none", extent=extent)
    rows, places = np.nonzero(counts[shown] > 0)
    size = float(min(220 / len(shown), 4))
    raster.plot(times[places], rows, "|", color=style.INK, markersize=size, markeredgewidth=0.8, rasterized=True)
    names, firsts, sizes = np.unique([regions[unit] for unit in shown], return_index=True, return_counts=True)
    roomy = (sizes >= len(shown) / 25) & (names != "")
    raster.set_yticks((firsts + (sizes - 1) / 2)[roomy], [label(name, 16) for name in names[roomy]])
    for first in firsts[1:]:
        raster.axhline(first - 0.5, color="white", linewidth=1)
    which = f"the {len(shown)} busiest of {units:,} units" if len(shown) < units else "units"
    raster.set(ylabel=which, title=f"{sample.title}: spikes over predicted rates")
    for place, unit in enumerate(busiest[:TRACES].tolist()):
        axes = figure.add_subplot(grid[place, 1])
        edges = np.arange(len(times) + 1) * session.bin_size
        axes.stairs(counts[unit] / session.bin_size, edges, fill=True, color="#ccd4de", label="observed")
        axes.plot(times, rates[unit], color=style.WINNER, linewidth=1.4, label="predicted")
        name = f"unit {session.unit_ids[unit]} {regions[unit] and f'({regions[unit]})'}"
        axes.set(title=label(name, 50), ylabel="spikes/s")
        axes.locator_params(axis="y", nbins=3)
    _mark_windows([raster], windows, seconds, colour="white")
    _mark_windows(figure.axes[1:], windows, seconds)
    style.add_legend(figure, figure.axes[1])
    return figure


def _scatter(axes: Axes, observed: np.ndarray, predicted: np.ndarray, **look: Any) -> None:
    axes.plot(predicted, observed, "o", color=style.WINNER, alpha=0.5, mew=0, **look)
    middle = float(predicted.mean())
    axes.axline((middle, middle), slope=1, color=style.MUTED, linewidth=0.9, linestyle=":")


def _correlations(observed: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Of each row, where something was observed."""
    seen = np.isfinite(observed)
    x, y = (
        np.where(seen, side - (np.where(seen, side, 0).sum(1) / seen.sum(1).clip(1))[:, None], 0)
        for side in (observed, predicted)
    )
    return (x * y).sum(1) / np.sqrt((x * x).sum(1) * (y * y).sum(1)).clip(1e-30)


def _against_observed(sample: Sample, name: str, observed: np.ndarray, predicted: np.ndarray) -> Figure:
    units = observed.shape[-1] if observed.ndim > 1 else 1
    observed, predicted = (side.reshape(-1, units).T for side in (observed, predicted))
    correlations = _correlations(observed, predicted)
    order, ids = np.argsort(-correlations), sample.session.unit_ids
    shown = {"": 0} if units == 1 else {"best": order[0], "median": order[units // 2]}
    figure = style.new_figure(style.FULL if units > 1 else style.HALF)
    panels = figure.subplots(1, 3 if units > 1 else 1, squeeze=False)[0]
    for axes, (rank, unit) in zip(panels, shown.items(), strict=False):
        _scatter(axes, observed[unit], predicted[unit], markersize=4)
        who = f"{rank} unit ({label(ids[unit] if len(ids) == units else unit, 20)})" if rank else sample.title
        axes.set(xlabel=f"predicted {label(name)}", ylabel="observed", title=f"{who}: r = {correlations[unit]:.2f}")
    if units > 1:
        panels[2].locator_params(axis="y", integer=True)
        panels[2].stairs(*np.histogram(correlations, 20), fill=True, color=style.COMPLETED)
        panels[2].set(xlabel=f"correlation over {observed.shape[1]} samples", ylabel="units", title=sample.title)
    return figure


def _over_time(sample: Sample, name: str, observed: np.ndarray, predicted: np.ndarray) -> Figure:
    """For each of a signal's first columns, a few windows over time, and all of them against the observations."""
    observed, predicted = (side.reshape(*side.shape[:2], -1)[..., :TRACES] for side in (observed, predicted))
    _, bins, columns = observed.shape
    traced = np.sort(np.argsort(np.isnan(observed).sum((1, 2)), kind="stable")[:TRACED_WINDOWS])  # The best measured.
    correlations = _correlations(observed.reshape(-1, columns).T, predicted.reshape(-1, columns).T)
    step = sample.session.bin_size or 1
    times = (np.arange(len(traced) * bins) + 0.5) * step
    figure = style.new_figure(style.FULL, 1 + 2 * columns)
    panels = figure.subplots(columns, 2, width_ratios=(3.5, 1), squeeze=False)
    for column, (trace, scatter) in enumerate(panels):
        for side, colour, who in ((observed, style.INK, "observed"), (predicted, style.WINNER, "predicted")):
            trace.plot(times.reshape(-1, bins).T, side[traced, :, column].T, color=colour, linewidth=1.2, label=who)
        trace.set(ylabel=label(name, 24) + (f" {column}" if columns > 1 else ""))
        _scatter(scatter, observed[..., column].ravel(), predicted[..., column].ravel(), markersize=2, rasterized=True)
        scatter.set(xlabel="predicted", ylabel="observed", title=f"r = {correlations[column]:.2f}")
    _mark_windows(list(panels[:, 0]), len(traced), len(times) * step, "s" if sample.session.bin_size else "bins")
    panels[0, 0].set_title(sample.title)
    style.add_legend(figure, panels[0, 0])
    return figure


def _mark_windows(
    panels: Sequence[Axes], windows: int, length: float, unit: str = "s", colour: str = style.RULE
) -> None:
    """For panels, one above the other, whose time axis has several windows end to end."""
    for axes in panels:
        axes.grid(False)
        axes.set_xlim(0, length)
        for edge in range(1, windows):
            axes.axvline(edge * length / windows, color=colour, linewidth=2)
    panels[-1].set_xlabel(f"time ({unit})" + (f", over {windows} separate windows" if windows > 1 else ""))


def _outputs_alone(sample: Sample) -> Figure:
    """Each of the first outputs over its samples or bins: as lines, or with many columns as an image."""
    outputs = list(sample.outputs.items())[:TRACES]
    figure = style.new_figure(style.FULL, 0.8 + 2 * len(outputs))
    for axes, (name, values) in zip(figure.subplots(len(outputs), squeeze=False)[:, 0], outputs, strict=True):
        timed = values.shape[1:2] == (sample.session.window,)
        rows = values.reshape(len(values) * (values.shape[1] if timed else 1), -1).astype(float)
        if rows.shape[1] <= TRACES:
            axes.set_prop_cycle(color=style.SERIES)
            axes.plot(rows, "-" if timed else "o", linewidth=1.2, markersize=4)
        else:
            figure.colorbar(axes.imshow(rows.T, aspect="auto", interpolation="none"), pad=0.01)
        axes.set(xlabel="sample", ylabel=label(name, 24), title=sample.title)
        if timed:
            _mark_windows([axes], len(values), len(rows), "bins")
        axes.grid(False)
    return figure


def embedding(samples: Sequence[Sample]) -> Figure:
    points = np.concatenate([sample.outputs["embedding"] for sample in samples]).astype(float)
    groups = np.array(
        [
            " / ".join(dict.fromkeys(filter(None, (sample.session.id, batch))))
            for sample in samples
            for batch in sample.inputs.get("batch", [""] * len(sample.outputs["embedding"]))
        ]
    )
    left, sizes, _ = np.linalg.svd(points - points.mean(0), full_matrices=False)
    components = np.pad(left * sizes, ((0, 0), (0, 3)))
    shares = np.pad(sizes**2 / max((sizes**2).sum(), 1e-30), (0, 3))
    figure = style.new_figure(style.FULL, 4.2)
    names = np.unique(groups)
    for axes, other in zip(figure.subplots(1, 2), (1, 2), strict=True):
        for name, colour in zip(names, cycle(style.SERIES), strict=False):
            axes.plot(*components[groups == name][:, [0, other]].T, "o", color=colour, markersize=4, alpha=0.7, mew=0)
        axes.set(xlabel=f"embedding's PC 1 ({shares[0]:.0%})", ylabel=f"PC {other + 1} ({shares[other]:.0%})")
    if len(names) <= len(style.SERIES):
        figure.legend(figure.axes[0].lines, [label(name) for name in names], loc="outside right upper")
    return figure


def confusion(truths: np.ndarray, guesses: np.ndarray, classes: Sequence[object], title: str) -> Figure:
    """`truths` and `guesses` are places in `classes`."""
    table = np.zeros((len(classes), len(classes)), int)
    np.add.at(table, (truths, guesses), 1)
    figure = style.new_figure(height=4.6)
    axes = figure.subplots()
    shares = table / table.sum(1, keepdims=True).clip(1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="none")
    if len(classes) <= MOST_NAMED:
        names = [label(brief(name), 16) for name in classes]
        axes.set_xticks(range(len(names)), names, rotation=90 if max(map(len, names)) * len(names) > 40 else 0)
        axes.set_yticks(range(len(names)), names)
        for row, column in zip(*np.nonzero(table), strict=True):
            colour = "white" if shares[row, column] > 0.55 else style.INK
            axes.text(column, row, str(table[row, column]), ha="center", va="center", color=colour, size=8)
    axes.set(xlabel="predicted class", ylabel="true class", title=title)
    axes.grid(False)
    return figure
