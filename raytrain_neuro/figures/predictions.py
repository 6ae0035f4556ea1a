"""One figure for each kind of output."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle

import numpy as np
from matplotlib.figure import Figure

from raytrain_neuro.data.session import Session
from raytrain_neuro.figures import style
from raytrain_neuro.figures.style import NothingToPlotError, label
from raytrain_neuro.messages import brief

TRACES, MOST_ROWS, MOST_NAMED = 3, 100, 20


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
        axes.set(
            title=label(f"unit {session.unit_ids[unit]} {regions[unit] and f'({regions[unit]})'}", 50),
            ylabel="spikes/s",
        )
        axes.locator_params(axis="y", nbins=3)
    for axes in figure.axes:
        axes.grid(False)
        axes.set_xlim(0, seconds)
        for edge in range(1, windows):
            axes.axvline(edge * seconds / windows, color="white" if axes is raster else style.RULE, linewidth=2)
    for axes in (raster, figure.axes[-1]):
        axes.set_xlabel("time (s)" + (f", over {windows} separate windows" if windows > 1 else ""))
    style.add_legend(figure, figure.axes[1])
    return figure


def predicted_against_observed(sample: Sample, name: str) -> Figure:
    units = sample.outputs[name].shape[-1] if sample.outputs[name].ndim > 1 else 1
    observed, predicted = (side[name].reshape(-1, units).T.astype(float) for side in (sample.inputs, sample.outputs))
    seen = np.isfinite(observed)
    x, y = (
        np.where(seen, side - (np.where(seen, side, 0).sum(1) / seen.sum(1).clip(1))[:, None], 0)
        for side in (observed, predicted)
    )
    correlations = (x * y).sum(1) / np.sqrt((x * x).sum(1) * (y * y).sum(1)).clip(1e-30)
    order, ids = np.argsort(-correlations), sample.session.unit_ids
    shown = {"": 0} if units == 1 else {"best": order[0], "median": order[units // 2]}
    figure = style.new_figure(style.FULL if units > 1 else style.HALF)
    panels = figure.subplots(1, 3 if units > 1 else 1, squeeze=False)[0]
    for axes, (rank, unit) in zip(panels, shown.items(), strict=False):
        axes.plot(predicted[unit], observed[unit], "o", color=style.WINNER, markersize=4, alpha=0.5, mew=0)
        middle = float(predicted[unit].mean())
        axes.axline((middle, middle), slope=1, color=style.MUTED, linewidth=0.9, linestyle=":")
        who = f"{rank} unit ({label(ids[unit] if len(ids) == units else unit, 20)})" if rank else sample.title
        axes.set(xlabel=f"predicted {label(name)}", ylabel="observed", title=f"{who}: r = {correlations[unit]:.2f}")
    if units > 1:
        panels[2].locator_params(axis="y", integer=True)
        panels[2].stairs(*np.histogram(correlations, 20), fill=True, color=style.COMPLETED)
        panels[2].set(xlabel=f"correlation over {observed.shape[1]} samples", ylabel="units", title=sample.title)
    return figure


def embedding(samples: Sequence[Sample]) -> Figure:
    points = np.concatenate([sample.outputs["embedding"] for sample in samples]).astype(float)
    if points.ndim != 2:
        raise NothingToPlotError("The embedding isn't one vector a sample.")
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


def by_output_names(sample: Sample, classes: Sequence[str]) -> Figure:
    """The figure that the names of a task's outputs call for."""
    if "embedding" in sample.outputs:
        return embedding([sample])
    if "rates" in sample.outputs and "counts" in sample.inputs and sample.session.bin_size:
        return rates_over_spikes(sample)
    if "class" in sample.outputs and classes:
        truths = np.array([list(classes).index(name) for name in sample.inputs["label"]])
        return confusion(truths, sample.outputs["class"], classes, f"{sample.title}: {len(truths)} samples")
    for name, values in sample.outputs.items():
        if name in sample.inputs and sample.inputs[name].shape == values.shape:
            return predicted_against_observed(sample, name)
    raise NothingToPlotError("None of the task's outputs is named like a column of its data, to be compared with it.")
