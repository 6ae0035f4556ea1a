"""What the report shows and says of a decoder: its figures, and its part of the methods paragraph."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from raytrain_neuro.data.spikes import Target
from raytrain_neuro.decoding.estimates import decoded, output_name
from raytrain_neuro.decoding.linear import MOST_AVERAGED
from raytrain_neuro.figures import style
from raytrain_neuro.figures.predictions import TaskFigure, confusion
from raytrain_neuro.figures.style import label
from raytrain_neuro.inference.samples import Samples
from raytrain_neuro.messages import count
from raytrain_neuro.models.mtm import MTM_PAPER
from raytrain_neuro.tasks.decode.config import DecodeConfig
from raytrain_neuro.tasks.decode.layers import CENTRES
from raytrain_neuro.training.outputs import Methods

MOST_TARGETS, MOST_COLUMNS = 3, 4
TRACE_BINS, TRACE_ROWS, PATH_BINS, SAMPLES = 1500, 12, 150, 400
LSTM_PAPER = "Hochreiter S, Schmidhuber J (1997). Long short-term memory. Neural Computation 9:1735."
BODIES = {
    "recurrent": ("an LSTM (Hochreiter and Schmidhuber 1997)", LSTM_PAPER),
    "residual": ("a normalised hidden layer with a residual LSTM (Hochreiter and Schmidhuber 1997)", LSTM_PAPER),
    "convolutional": (
        "a dilated convolutional network (Bai et al. 2018)",
        "Bai S, Kolter JZ, Koltun V (2018). An empirical evaluation of generic convolutional and recurrent networks "
        "for sequence modeling. arXiv:1803.01271.",
    ),
    "transformer": (
        "a transformer (Vaswani et al. 2017)",
        "Vaswani A, et al. (2017). Attention is all you need. NeurIPS 30.",
    ),
}
SCORES = {
    "d2": "D² is the share of a constant guess's deviance that is removed, averaged over sessions and targets.",
    "r2": "For a continuous target it is R², averaged over its columns.",
    "circular_error": "For an angle, the deviance is one minus the cosine of the error.",
    "balanced_accuracy": "For a class it is the log loss, and all classes weigh the same in it and in the accuracy.",
}
TUNINGS = {
    "frozen": "The encoder was frozen.",
    "full": "The whole encoder was fine-tuned.",
    "gradual": "The encoder was unfrozen gradually, from its last layer back.",
}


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

    def over_time(draw: Callable[..., Figure], name: str) -> Figure:
        return draw(*stretch(name), name, targets[name], session.bin_size, title)

    figures, traces, paths = {}, partial(over_time, _traces), partial(over_time, _paths)
    for name, target in list(targets.items())[:MOST_TARGETS]:
        if target.kind == "class":
            kinds: dict[str, Any] = {"confusion": (classes, "Validation data. Each row is shaded by its shares.")}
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


def _paths(true: np.ndarray, ours: np.ndarray, name: str, target: Target, bin_size: float, title: str) -> Figure:
    figure = style.new_figure(style.FULL, 4)
    panels, unit = figure.subplots(1, 3, sharex=True, sharey=True), target.unit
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


def _network_text(config: DecodeConfig) -> str:
    model = config.model
    if not model.layers:
        return "a linear input layer for each session and no hidden layer"
    body = BODIES[model.body][0]
    depth = count(model.layers, "stack" if model.body == "convolutional" else "layer")
    both = " in each of two directions" * (model.has_lstm and not model.causal)
    return f"a linear input layer for each session and {body} of {depth} and width {model.width}{both}, shared by all"


def _head_text(config: DecodeConfig, target: Target) -> str:
    if target.kind == "class":
        return "a linear layer and a softmax"
    if config.model.head == "classification":
        softmax = f"a softmax over up to {CENTRES} cluster centres of its training values"
        return f"{softmax}, and taken as their smoothed median"
    return f"a linear layer{' as a cosine and a sine' * (target.kind == 'angle')}"


def _baseline_texts(targets: Mapping[str, Target], causal: bool) -> dict[str, str]:
    inputs = {
        "at several lags": any(not target.per_trial for target in targets.values()),
        "in parts of a trial, with or without weights by F-ratio": any(target.per_trial for target in targets.values()),
    }
    seen = " or ".join(name for name, used in inputs.items() if used)
    tuned = f"as a weighted mean of up to {MOST_AVERAGED} settings that did best on validation data"
    passes = "forwards only" if causal else "forwards and then smoothed backwards"
    linear = {
        name: f"The {name} had an L2 penalty and saw smoothed square roots of the counts {seen}, {tuned}."
        for name in ("ridge", "logistic regression", "logistic regression and ridge")
    }
    return linear | {
        "Kalman filter": f"The Kalman filter ran {passes}, {tuned} (lag, order, smoothing and noise).",
        "Bayesian decoder": "The Bayesian decoder gave the posterior mean for Poisson units with smoothed tuning "
        f"curves, with or without a continuity constraint, {tuned}.",
        "chance": "The chance baseline saw no spikes: it guessed from the training labels that were nearest in time "
        "or in trial length, if that clearly did better on validation data, and otherwise gave their mean.",
    }


def decoding_methods(config: DecodeConfig, targets: Mapping[str, Target]) -> Methods:
    model, pretrained = config.model, config.encoder.model is not None
    decoded = " and ".join(f"{name} ({target})" for name, target in targets.items())
    inputs = "the latents of a pretrained MtM encoder (Zhang et al. 2024)"
    inputs = inputs if pretrained else "smoothed square roots of the counts"
    by_trial = [target.per_trial for target in targets.values()]
    heads = "; ".join(f"{name} was read out by {_head_text(config, target)}" for name, target in targets.items())
    seen = "no later bin" if model.causal else "both earlier and later bins"
    sentences = [
        f"We decoded {decoded} from {inputs}, with {_network_text(config)}.",
        TUNINGS[config.encoder.tuning] if pretrained else "",
        "Each unit was weighted by its F-ratio in the training data." if all(by_trial) and not pretrained else "",
        f"From that network's output, {heads}.",
        "A trial's value was read from a learned weighting of its whole window." if any(by_trial) else "",
        "" if all(by_trial) else f"For each bin, the decoder saw {seen}.",
        f"It was trained with AdamW{f' and {model.unit_dropout:.0%} unit dropout' * bool(model.unit_dropout)}"
        f"{', with half the batches reversed in time' * config.train.reverse_time}.",
    ]
    references = [*([BODIES[model.body][1]] if model.layers else []), *([MTM_PAPER] if pretrained else [])]
    return Methods(" ".join(filter(None, sentences)), references, SCORES, _baseline_texts(targets, model.causal))
