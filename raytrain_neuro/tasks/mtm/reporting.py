"""What the report shows and says of an MtM model: its figures, and its part of the methods paragraph."""

from functools import cache
from itertools import cycle

import numpy as np
import torch
from matplotlib.figure import Figure
from natsort import realsorted
from scipy.ndimage import gaussian_filter1d

from raytrain_neuro.data.session import Session
from raytrain_neuro.figures import style
from raytrain_neuro.figures.predictions import Sample, TaskFigure, rates_over_spikes
from raytrain_neuro.figures.style import NothingToPlotError, label
from raytrain_neuro.inference.samples import Samples
from raytrain_neuro.messages import count
from raytrain_neuro.metrics.poisson import BitsPerSpike
from raytrain_neuro.models.mtm import MTM_PAPER
from raytrain_neuro.models.statistics import ObservedCounts
from raytrain_neuro.tasks.mtm.config import MtmConfig
from raytrain_neuro.training.outputs import Methods, Rows

SCORED_WINDOWS, PSTH_UNITS, STRETCH_BINS = 100, 5, 250
FEWEST_SPIKES, SMOOTHING_BINS = 10, 2
NEURAL_LATENTS = (
    "Pei F, et al. (2021). Neural Latents Benchmark '21: evaluating latent variable models of neural population "
    "activity. NeurIPS Datasets and Benchmarks."
)
BRAIN_WIDE_BENCH = (
    "The IBL BrainWideBench authors. ibl-bwb-eval 0.1.0: evaluation contract and scorers for the IBL BrainWideBench "
    "benchmark. https://github.com/brainbench-org/ibl-bwb"
)
SCORES = {
    "bps": "Bits per spike (BPS; Pei et al. 2021) is the Poisson log-likelihood of the hidden counts above that of "
    "each unit's mean in the scored data, divided by the number of spikes, and averaged over sessions and then over "
    "kinds of mask. As in BrainWideBench (ibl-bwb-eval), it leaves out units with no spike in the scored data.",
    "silent_units": "The number of units so left out of at least one kind of mask was {}.",
    "bps_nlb": "Neural Latents' formula, which keeps those units, is given beside it.",
}
BASELINES = {
    "mean rate": "The mean-rate baseline predicted each unit's mean count in the training data.",
    "trial average": (
        "The trial-average baseline predicted each unit's smoothed average over the training trials, with the "
        "smoothing chosen on validation data."
    ),
    "smoothing + GLM": (
        "The GLM was a ridge-penalised Poisson regression for each unit on principal components of the smoothed "
        "visible counts, on its trial average where windows were aligned to trials, and in forecasts on its own spike "
        "history, with the smoothing, penalty and number of components chosen on validation data."
    ),
    "ceiling": "The ceiling is the score of the simulator's own rates.",
}


def mtm_figures(samples: Samples) -> dict[str, TaskFigure]:
    session, trials = samples.session, samples.session.spikes.conditions

    @cache
    def averages() -> tuple[Rows, list[str]]:
        """Each output's (conditions, bins, ...) means over trials, and the conditions."""
        if not trials:
            raise NothingToPlotError("The session has no trials, or was prepared by an earlier release.")
        rows = samples.blended("train", np.array(trials["firsts"])[:, None] + [0, trials["bins"]])
        labels, kinds = np.array(trials["labels"]), realsorted(set(trials["labels"]) - {""}) or [""]
        by_trial = {name: values.reshape(len(labels), trials["bins"], -1) for name, values in rows.items()}
        return {
            name: np.stack([one[labels == kind].mean(0) for kind in kinds]) for name, one in by_trial.items()
        }, kinds

    def trajectories() -> Figure:
        if trials:
            return _trajectories(*averages(), session, "means over trials")
        rows = samples.blended("val", samples.first_spans(STRETCH_BINS, 1))
        return _trajectories({name: one[None] for name, one in rows.items()}, [], session, "validation data")

    def over_spikes() -> Figure:
        sample = samples.spread()
        sample.inputs["counts"] = ObservedCounts.of(sample.inputs).spikes.numpy()
        return rates_over_spikes(sample)

    rates = "Each unit's rate comes from a pass that hid it, and is shaded on its own scale."
    units = f"Bits per spike of each unit with {FEWEST_SPIKES} validation spikes or more, predicted from the others."
    psths = "Means over training trials, for the units that vary most. data.trial_columns chooses the condition."
    latents = "The smoothed latents' principal components. A dot marks the start."
    return {
        "rates": TaskFigure("Rates on validation data", rates, over_spikes),
        "units": TaskFigure("Scores by unit", units, lambda: _unit_scores(samples.spread(SCORED_WINDOWS))),
        "psths": TaskFigure("Peri-stimulus time histograms", psths, lambda: _psths(*averages(), session)),
        "latents": TaskFigure("Latent trajectories", latents, trajectories),
    }


def _name_conditions(figure: Figure, lines: list, conditions: list[str], session: Session) -> None:
    if conditions and (trials := session.spikes.conditions) and (column := trials["column"]):
        figure.legend(lines, map(label, conditions), title=label(column), loc="outside right upper")


def _unit_scores(sample: Sample) -> Figure:
    given, size = ObservedCounts.of(sample.inputs), sample.session.bin_size
    metric = BitsPerSpike(given.counts.shape[2])
    metric.update(torch.from_numpy(sample.outputs["rates"] * size).log(), given.counts, observed=given.observed)
    fired = (metric.spikes >= FEWEST_SPIKES).numpy()
    scores, rates = metric.by_unit().numpy()[fired], (metric.spikes / metric.entries / size).numpy()[fired]
    if not fired.any():
        raise NothingToPlotError(f"No unit has {FEWEST_SPIKES} spikes in the validation windows.")
    figure = style.new_figure(style.FULL, 3.2)
    scatter, histogram = figure.subplots(1, 2, width_ratios=(2, 1), sharey=True)
    regions = np.array(sample.session.regions)[fired]
    names = np.unique(regions) if len(set(regions)) <= len(style.SERIES) else np.array([""])
    for name, colour in zip(names, style.SERIES, strict=False):
        chosen = (regions == name) | (len(names) == 1)
        scatter.plot(rates[chosen], scores[chosen], "o", color=colour, ms=4, alpha=0.7, mew=0, label=label(name, 16))
    scatter.set(xscale="log", xlabel="mean rate (spikes/s)", ylabel="bits per spike", title=sample.title)
    histogram.stairs(*np.histogram(scores, 30), fill=True, color=style.COMPLETED, orientation="horizontal")
    histogram.set(xlabel="units", title=f"median {np.median(scores):.3f}")
    if len(names) > 1:
        style.add_legend(figure, scatter, 10)
    return figure


def _psths(averages: Rows, conditions: list[str], session: Session) -> Figure:
    observed = gaussian_filter1d(averages["counts"] / session.bin_size, SMOOTHING_BINS, axis=1, mode="nearest")
    predicted, times = averages["denoised"], (np.arange(observed.shape[1]) + 0.5) * session.bin_size
    units = np.argsort(-np.sqrt(predicted).var((0, 1)), kind="stable")[:PSTH_UNITS]
    figure = style.new_figure(style.FULL, 4.2)
    panels = figure.subplots(2, len(units), sharex=True, sharey="col", squeeze=False)
    for row, values, meaning in zip(panels, (observed, predicted), ("smoothed spikes", "denoised"), strict=True):
        for axes, unit in zip(row, units, strict=True):
            axes.set_prop_cycle(color=style.SERIES)
            lines = axes.plot(times, values[..., unit].T, linewidth=1.1)
        row[0].set_ylabel(f"{meaning} (spikes/s)")
    for top, bottom, unit in zip(*panels, units, strict=True):
        top.set_title(label(f"unit {session.unit_ids[unit]}", 20))
        bottom.set_xlabel("time in trial (s)")
    _name_conditions(figure, lines, conditions, session)
    return figure


def _trajectories(averages: Rows, conditions: list[str], session: Session, about: str) -> Figure:
    if "latents" not in averages:
        raise NothingToPlotError("This network has no latents.")
    latents = gaussian_filter1d(averages["latents"].astype(float), SMOOTHING_BINS, axis=1, mode="nearest")
    left, sizes, _ = np.linalg.svd((latents - latents.mean((0, 1))).reshape(-1, latents.shape[2]), full_matrices=False)
    components = np.pad(left * sizes, ((0, 0), (0, 3)))[:, :3].reshape(len(latents), -1, 3)
    shares = np.pad(sizes**2 / max((sizes**2).sum(), 1e-30), (0, 3))
    times, title = (np.arange(latents.shape[1]) + 0.5) * session.bin_size, f"session {label(session.id, 50)}: {about}"
    figure = style.new_figure(style.FULL, 3.8)
    grid = figure.add_gridspec(3, 2)
    plane, panels = figure.add_subplot(grid[:, 0]), [figure.add_subplot(grid[row, 1]) for row in range(3)]
    for path, colour in zip(components, cycle(style.SERIES), strict=False):
        plane.plot(*path[:, :2].T, "-o", color=colour, linewidth=1.2, markevery=[0])
        for axes, values in zip(panels, path.T, strict=True):
            axes.plot(times, values, color=colour, linewidth=1.1)
    for row, axes in enumerate(panels):
        axes.set_ylabel(f"PC {row + 1}")
        axes.tick_params(labelbottom=row == 2)
    plane.set(xlabel=f"PC 1 ({shares[0]:.0%})", ylabel=f"PC 2 ({shares[1]:.0%})", title=title)
    panels[-1].set_xlabel("time (s)")
    _name_conditions(figure, list(plane.lines), conditions, session)
    return figure


def _model_text(config: MtmConfig) -> str:
    model = config.model
    if model.network:
        return f"our own network ({model.network.use})" if model.network.use else "our own network"
    kind = "a transformer" if model.body == "transformer" else f"a residual {model.body} network"
    body = f"{kind} of {count(model.layers, 'layer')} and" if model.layers else "a network with no shared layer, of"
    return f"{body} width {model.width}, with an input layer and a readout for each session,"


def _masking_text(config: MtmConfig) -> tuple[str, str]:
    """The masks of every session, and those of a session with regions."""
    masking, weights = config.masking, config.masking.weights
    if masking.masker:
        return f"Training masks came from our own masker ({masking.masker.use}).", ""
    forecasts = (
        f"the later part of a window was forecast, up to {masking.causal_ratio:.0%} of a window ahead"
        if config.model.autoregressive and not config.model.network
        else f"the last {masking.causal_ratio:.0%} of a window was hidden"
    )

    def either(*modes: tuple[str, float]) -> str:
        return ", or ".join(f"{what} (weight {weight:.3g})" for what, weight in modes if weight)

    chance = f"with a probability of {masking.ratio:.0%}"
    every = either((f"each unit was hidden {chance}", weights.neuron), (forecasts, weights.causal))
    regional = either(
        ("a whole region was hidden", weights.inter_region),
        (f"one region was shown alone, with each of its units hidden {chance}", weights.intra_region),
    )
    return (
        every and f"Each training batch drew one kind of mask: {every}.",
        regional and f"In sessions with several regions, training also drew masks in which {regional}.",
    )


def exam_text(config: MtmConfig) -> str:
    exam, groups = config.exam, round(1 / config.exam.ratio)
    sample = f" Validation used up to {count(exam.masks_per_mode or 0, 'mask')} of each kind, and testing all of them."
    return (
        f"Held-out data was scored with fixed masks, which hid one of {groups} groups of units ({1 / groups:.0%}) at "
        f"a time, or the last {exam.causal_ratio:.0%} of a window in whole bins.{sample * bool(exam.masks_per_mode)}"
    )


def mtm_methods(config: MtmConfig) -> Methods:
    (training, regional), groups = _masking_text(config), round(1 / config.exam.ratio)
    model, ours = config.model, not config.model.network
    sentences = [
        f"We trained {_model_text(config)} by multi-task masking (MtM; Zhang et al. 2024), with AdamW, to predict the "
        "Poisson rates of hidden spike counts.",
        "Forecasts also used each unit's own spike history." if ours and model.spike_history else "",
        "Strongly correlated pairs of units were coupled within a bin." if ours and model.coupling else "",
        "Each unit's gain followed the most similar training windows." if ours and model.nearest_neighbours else "",
        training,
        exam_text(config),
    ]
    regions = (
        f"{regional} Sessions with several regions were also scored with one whole region hidden, and with one region "
        f"shown alone and one of {groups} groups of its units hidden."
    )
    scores = {"loss_inter_region": regions.strip(), **SCORES}
    return Methods(" ".join(filter(None, sentences)), [MTM_PAPER, NEURAL_LATENTS, BRAIN_WIDE_BENCH], scores, BASELINES)
