"""MtM's part of the report's methods paragraph."""

from raytrain_neuro.messages import count
from raytrain_neuro.models.config import MTM
from raytrain_neuro.tasks.mtm.baselines import DESCRIPTIONS
from raytrain_neuro.tasks.mtm.config import MtmConfig
from raytrain_neuro.training.outputs import Methods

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


def _model(config: MtmConfig) -> str:
    model = config.model
    if model.network:
        return f"our own network ({model.network.use})"
    kind = "a transformer" if model.body == "transformer" else "a residual feedforward network"
    body = f"{kind} of {count(model.layers, 'layer')} and" if model.layers else "a network with no shared layer, of"
    return f"{body} width {model.width}, with an input layer and a readout for each session,"


def _training(config: MtmConfig) -> tuple[str, str]:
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


def mtm_methods(config: MtmConfig) -> Methods:
    exam, (training, regional) = config.exam, _training(config)
    groups = round(1 / exam.ratio)
    history = config.model.spike_history and not config.model.network
    sample = f"Validation used up to {count(exam.masks_per_mode or 0, 'mask')} of each kind, and testing all of them."
    sentences = [
        f"We trained {_model(config)} by multi-task masking (MtM; Zhang et al. 2024), with AdamW, to predict the "
        "Poisson rates of hidden spike counts.",
        "Forecasts also used each unit's own spike history." if history else "",
        training,
        f"Held-out data was scored with fixed masks, which hid one of {groups} groups of units ({1 / groups:.0%}) at "
        f"a time, or the last {exam.causal_ratio:.0%} of a window in whole bins.",
        sample if exam.masks_per_mode else "",
    ]
    regions = (
        f"{regional} Sessions with several regions were also scored with one whole region hidden, and with one region "
        f"shown alone and one of {groups} groups of its units hidden."
    )
    return Methods(
        " ".join(filter(None, sentences)),
        [MTM, NEURAL_LATENTS, BRAIN_WIDE_BENCH],
        {"loss_inter_region": regions.strip(), **SCORES},
        DESCRIPTIONS,
    )
