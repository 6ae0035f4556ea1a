"""The decoder's part of the report's methods paragraph."""

from collections.abc import Mapping

from raytrain_neuro.data.spikes.targets import Target
from raytrain_neuro.decoding.linear import MOST_AVERAGED
from raytrain_neuro.messages import count
from raytrain_neuro.models.config import MTM
from raytrain_neuro.tasks.decode.config import DecodeConfig
from raytrain_neuro.tasks.decode.heads import CENTRES
from raytrain_neuro.training.outputs import Methods

BODIES = {
    "recurrent": (
        "an LSTM (Hochreiter and Schmidhuber 1997)",
        "Hochreiter S, Schmidhuber J (1997). Long short-term memory. Neural Computation 9:1735.",
    ),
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


def _network(config: DecodeConfig) -> str:
    model = config.model
    if not model.layers:
        return "a linear input layer for each session and no hidden layer"
    body = BODIES[model.body][0]
    depth = count(model.layers, "stack" if model.body == "convolutional" else "layer")
    both = " in each of two directions" * (model.body == "recurrent" and not model.causal)
    return f"a linear input layer for each session and {body} of {depth} and width {model.width}{both}, shared by all"


def _head(config: DecodeConfig, target: Target) -> str:
    if target.kind == "class":
        return "a linear layer and a softmax"
    if config.model.head == "classification":
        return (
            f"a softmax over up to {CENTRES} cluster centres of its training values, and taken as their smoothed median"
        )
    return f"a linear layer{' as a cosine and a sine' * (target.kind == 'angle')}"


def _baselines(targets: Mapping[str, Target], causal: bool) -> dict[str, str]:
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
    heads = "; ".join(f"{name} was read out by {_head(config, target)}" for name, target in targets.items())
    sentences = [
        f"We decoded {decoded} from {inputs}, with {_network(config)}.",
        TUNINGS[config.encoder.tuning] if pretrained else "",
        "Each unit was weighted by its F-ratio in the training data." if all(by_trial) and not pretrained else "",
        f"From that network's output, {heads}.",
        "A trial's value was read from a learned weighting of its whole window." if any(by_trial) else "",
        ""
        if all(by_trial)
        else f"For each bin, the decoder saw {'no later bin' if model.causal else 'both earlier and later bins'}.",
        f"It was trained with AdamW{f' and {model.unit_dropout:.0%} unit dropout' * bool(model.unit_dropout)}"
        f"{', with half the batches reversed in time' * config.train.reverse_time}.",
    ]
    references = [*([BODIES[model.body][1]] if model.layers else []), *([MTM] if pretrained else [])]
    return Methods(" ".join(filter(None, sentences)), references, SCORES, _baselines(targets, model.causal))
