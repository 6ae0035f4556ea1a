"""The report's figures of an MtM model: rates, each unit's score, PSTHs and latent trajectories."""

from dataclasses import dataclass
from functools import cache
from itertools import cycle

import numpy as np
import torch
from matplotlib.figure import Figure
from natsort import realsorted
from scipy.ndimage import gaussian_filter1d

from raytrain_neuro.figures import style
from raytrain_neuro.figures.predictions import TaskFigure, rates_over_spikes
from raytrain_neuro.figures.style import NothingToPlotError, label
from raytrain_neuro.inference.samples import Samples
from raytrain_neuro.metrics.poisson import BitsPerSpike
from raytrain_neuro.models.statistics import Counts
from raytrain_neuro.training.outputs import Rows

SCORED_WINDOWS, PSTH_UNITS, STRETCH_BINS = 100, 5, 250
FEWEST_SPIKES, SMOOTHING_BINS = 10, 2


@dataclass(frozen=True)
class _Averages:
    """By condition, the (bins, ...) mean of each output over its trials."""

    column: str
    by_label: dict[str, Rows]
    times: np.ndarray

    def stacked(self, name: str) -> np.ndarray:
        return np.stack([rows[name] for rows in self.by_label.values()])

    def add_legend(self, figure: Figure, lines: list) -> None:
        if self.column:
            figure.legend(lines, map(label, self.by_label), title=label(self.column), loc="outside right upper")


def mtm_figures(samples: Samples) -> dict[str, TaskFigure]:
    info, title = samples.session.info, f"session {label(samples.session.id, 50)}"

    @cache
    def averages() -> _Averages:
        if not (trials := info.get("conditions")):
            raise NothingToPlotError("The session has no trials, or was prepared by an earlier release.")
        rows = samples.blended("train", np.array(trials["firsts"])[:, None] + [0, trials["bins"]])
        labels = np.array(trials["labels"])
        by_trial = {name: values.reshape(len(labels), trials["bins"], -1) for name, values in rows.items()}
        kinds = realsorted(set(trials["labels"]) - {""}) or [""]
        means = {kind: {name: values[labels == kind].mean(0) for name, values in by_trial.items()} for kind in kinds}
        return _Averages(trials["column"], means, (np.arange(trials["bins"]) + 0.5) * info["bin_size"])

    def trajectories() -> Figure:
        if info.get("conditions"):
            return _trajectories(averages(), f"{title}: means over trials")
        rows = samples.blended("val", samples.first_spans(STRETCH_BINS, 1))
        times = (np.arange(len(rows["rates"])) + 0.5) * info["bin_size"]
        return _trajectories(_Averages("", {"": rows}, times), f"{title}: validation data")

    def over_spikes() -> Figure:
        sample = samples.spread()
        sample.inputs["counts"] = Counts.of(sample.inputs).spikes.numpy()
        return rates_over_spikes(sample)

    rates = "Each unit's rate comes from a pass that hid it, and is shaded on its own scale."
    units = f"Bits per spike of each unit with {FEWEST_SPIKES} validation spikes or more, predicted from the others."
    psths = "Means over training trials, for the units that vary most. data.trial_columns chooses the condition."
    return {
        "rates": TaskFigure("Rates on validation data", rates, over_spikes),
        "units": TaskFigure("Scores by unit", units, lambda: _unit_scores(samples, title)),
        "psths": TaskFigure("Peri-stimulus time histograms", psths, lambda: _psths(averages(), info)),
        "latents": TaskFigure(
            "Latent trajectories", "The smoothed latents' principal components. A dot marks the start.", trajectories
        ),
    }


def _unit_scores(samples: Samples, title: str) -> Figure:
    sample, size = samples.spread(SCORED_WINDOWS), samples.session.bin_size
    metric = BitsPerSpike(sample.outputs["rates"].shape[2])
    given = Counts.of(sample.inputs)
    metric.update(torch.from_numpy(sample.outputs["rates"] * size).log(), given.counts, observed=given.observed)
    fired = (metric.spikes >= FEWEST_SPIKES).numpy()
    scores, rates = metric.by_unit().numpy()[fired], (metric.spikes / metric.entries / size).numpy()[fired]
    if not fired.any():
        raise NothingToPlotError(f"No unit has {FEWEST_SPIKES} spikes in the validation windows.")
    figure = style.new_figure(style.FULL, 3.2)
    scatter, histogram = figure.subplots(1, 2, width_ratios=(2, 1), sharey=True)
    regions = np.array(samples.session.regions)[fired]
    names = np.unique(regions) if len(set(regions)) <= len(style.SERIES) else np.array([""])
    for name, colour in zip(names, style.SERIES, strict=False):
        chosen = (regions == name) | (len(names) == 1)
        scatter.plot(
            rates[chosen], scores[chosen], "o", color=colour, markersize=4, alpha=0.7, mew=0, label=label(name, 16)
        )
    scatter.set(xscale="log", xlabel="mean rate (spikes/s)", ylabel="bits per spike", title=title)
    histogram.stairs(*np.histogram(scores, 30), fill=True, color=style.COMPLETED, orientation="horizontal")
    histogram.set(xlabel="units", title=f"median {np.median(scores):.3f}")
    if len(names) > 1:
        style.add_legend(figure, scatter, 10)
    return figure


def _psths(averages: _Averages, info: dict) -> Figure:
    observed = gaussian_filter1d(averages.stacked("counts") / info["bin_size"], SMOOTHING_BINS, axis=1, mode="nearest")
    predicted = averages.stacked("denoised")
    units = np.argsort(-np.sqrt(predicted).var((0, 1)), kind="stable")[:PSTH_UNITS]
    figure = style.new_figure(style.FULL, 4.2)
    panels = figure.subplots(2, len(units), sharex=True, sharey="col", squeeze=False)
    for row, values, meaning in zip(panels, (observed, predicted), ("smoothed spikes", "denoised"), strict=True):
        for axes, unit in zip(row, units, strict=True):
            axes.set_prop_cycle(color=style.SERIES)
            lines = axes.plot(averages.times, values[..., unit].T, linewidth=1.1)
        row[0].set_ylabel(f"{meaning} (spikes/s)")
    for top, bottom, unit in zip(*panels, units, strict=True):
        top.set_title(label(f"unit {info['unit_ids'][unit]}", 20))
        bottom.set_xlabel("time in trial (s)")
    averages.add_legend(figure, lines)
    return figure


def _trajectories(averages: _Averages, title: str) -> Figure:
    if "latents" not in next(iter(averages.by_label.values())):
        raise NothingToPlotError("This network has no latents.")
    latents = gaussian_filter1d(averages.stacked("latents").astype(float), SMOOTHING_BINS, axis=1, mode="nearest")
    left, sizes, _ = np.linalg.svd((latents - latents.mean((0, 1))).reshape(-1, latents.shape[2]), full_matrices=False)
    components = np.pad(left * sizes, ((0, 0), (0, 3)))[:, :3].reshape(len(latents), -1, 3)
    names = [
        f"PC {at + 1} ({share:.0%})" for at, share in enumerate(np.pad(sizes**2 / max((sizes**2).sum(), 1e-30), (0, 3)))
    ]
    figure = style.new_figure(style.FULL, 3.8)
    grid = figure.add_gridspec(3, 2)
    plane, panels = figure.add_subplot(grid[:, 0]), [figure.add_subplot(grid[row, 1]) for row in range(3)]
    for path, colour in zip(components, cycle(style.SERIES), strict=False):
        plane.plot(*path[:, :2].T, "-o", color=colour, linewidth=1.2, markevery=[0])
        for axes, values in zip(panels, path.T, strict=True):
            axes.plot(averages.times, values, color=colour, linewidth=1.1)
    for row, axes in enumerate(panels):
        axes.set_ylabel(f"PC {row + 1}")
        axes.tick_params(labelbottom=row == 2)
    plane.set(xlabel=names[0], ylabel=names[1], title=title)
    panels[-1].set_xlabel("time (s)")
    averages.add_legend(figure, list(plane.lines))
    return figure
