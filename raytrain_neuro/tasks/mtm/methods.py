"""MtM's part of the report's methods paragraph."""

from raytrain_neuro.tasks.mtm.config import MtmConfig
from raytrain_neuro.training.outputs import Methods
from raytrain_neuro.wording import count

MTM = (
    'Zhang Y, et al. (2024). Towards a "universal translator" for neural dynamics at single-cell, single-spike '
    "resolution. NeurIPS 37."
)
BITS_PER_SPIKE = (
    "Pei F, et al. (2021). Neural Latents Benchmark '21: evaluating latent variable models of neural population "
    "activity. NeurIPS Datasets and Benchmarks."
)


def mtm_methods(config: MtmConfig) -> Methods:
    model = config.model
    shape = f"{count(model.layers, 'layer')} and width {model.width}"
    kind = "a transformer" if model.body == "transformer" else "a residual feedforward network"
    transformer = f"{kind} of {shape}, with an input layer and a readout for each session,"
    forecasts = "Forecasts were trained for every bin of a window's later half. " if model.autoregressive else ""
    forecasts += "Forecasts also used each unit's own spike history. " if model.spike_history else ""
    text = (
        f"We trained {'our own network' if model.network else transformer} by multi-task masking (MtM; Zhang et al. "
        f"2024): it predicted the Poisson rates of hidden units ({config.masking.ratio:.0%} at a time), of the last "
        f"{config.masking.causal_ratio:.0%} of a window and, where a session had several, of brain regions. "
        f"{'' if model.network else forecasts}The score "
        "is bits per spike (BPS; Pei et al. 2021): the log-likelihood of the hidden counts above that of each unit's "
        "mean rate, divided by the number of spikes, and averaged over sessions and masking modes."
    )
    return Methods(text, [MTM, BITS_PER_SPIKE])
