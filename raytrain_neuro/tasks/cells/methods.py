"""The autoencoder's part of the report's methods paragraph."""

from collections import Counter
from collections.abc import Sequence

from raytrain_neuro.data.session import Session
from raytrain_neuro.messages import count
from raytrain_neuro.tasks.cells.cells import panel_key
from raytrain_neuro.tasks.cells.config import CellsConfig
from raytrain_neuro.training.outputs import Methods

LOSSES = {
    "nb": "a negative binomial likelihood of the counts",
    "zinb": "a zero-inflated negative binomial likelihood of the counts",
    "zin": "a zero-inflated normal likelihood of the levels",
    "ziln": "a zero-inflated log-normal likelihood of the levels",
    "mse": "the mean squared error of the levels",
    "rmse": "each cell's root mean squared error of the levels",
}
BASELINES = {
    "no latent": "The model with no latent had the same loss and batch parameters, but no embedding.",
    "GLM on principal components": "The GLM had the same loss, batch parameters and kind of decoder, on principal "
    "components of the visible levels, whose number was chosen on validation data.",
}


def cells_methods(config: CellsConfig, sessions: Sequence[Session]) -> Methods:
    model, batches = config.model, Counter[str]()
    for session in sessions:
        batches[panel_key(session.info["modalities"])] += len(session.info["batches"])
    abouts = [(name, about) for session in sessions for name, about in session.info["modalities"].items()]
    modalities = dict.fromkeys(f"{name} ({count(len(about['features']), 'feature')})" for name, about in abouts)
    layers = f"{count(model.layers, 'hidden layer')} of width {model.width}" if model.layers else "no hidden layer"
    sentences = [
        "Each sample was a cell, and cells were assigned to the splits at random, evenly over the batches.",
        f"We trained a variational autoencoder with {count(model.latent, 'latent dimension')} on "
        f"{', '.join(modalities)}, in {batches.total()} batch{'es' * (batches.total() != 1)}.",
        f"Each of the {len(batches)} sets of features had its own latent space." if len(batches) > 1 else "",
        f"Each modality had an encoder with {layers}, and a linear decoder with parameters for each batch.",
        "Its inputs, the levels, were log1p of the counts scaled to 10,000 a cell."
        if any(about["counts"] for _, about in abouts)
        else "Its inputs, the levels, were the files' values.",
        f"The loss came from {LOSSES[model.likelihood]} and a KL term of weight {model.kl_weight:.3g}, and was "
        "minimised by RMSprop.",
        f"A discriminator of batches opposed the encoders, with weight {model.discriminator_weight:.3g}."
        if model.discriminator_weight and max(batches.values()) > 1
        else "",
        f"In training, each entry was hidden from the encoder with a probability of {config.masking.ratio:.0%}."
        if config.masking.ratio
        else "",
        f"Scores are of a fixed, random {config.exam.ratio:.0%} of each held-out cell's entries, which were hidden "
        "from the encoder.",
    ]
    return Methods(" ".join(filter(None, sentences)), baselines=BASELINES)
