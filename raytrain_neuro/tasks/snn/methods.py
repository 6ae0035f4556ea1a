"""The spiking classifier's part of the report's methods paragraph."""

from collections.abc import Sequence

from raytrain_neuro.messages import count
from raytrain_neuro.tasks.snn.baseline import SHIFTS, WIDTH
from raytrain_neuro.tasks.snn.config import SnnConfig
from raytrain_neuro.training.outputs import Methods

CODINGS = {"constant": "as steady currents", "poisson": "as each pixel's chance of a spike"}


def snn_methods(config: SnnConfig, shape: Sequence[int], classes: int) -> Methods:
    model, stimulus, images = config.model, config.stimulus, len(shape) > 1
    hidden = f"{count(model.layers, 'hidden layer')} of {model.width}" if model.layers else "no hidden layer"
    network = (
        f"our own network ({model.network.use})"
        if model.network
        else f"a network of leaky integrate-and-fire neurons with {hidden}, whose potentials kept "
        f"{model.decay:.0%} of their value at each step"
    )
    coding = f"by our own stimulus ({stimulus.custom.use})" if stimulus.custom else CODINGS[stimulus.coding]
    shown = "" if stimulus.custom else f"{(stimulus.end or stimulus.steps) - stimulus.start} of "
    sentences = [
        "Any split that the files didn't give was drawn at random, evenly over the classes.",
        f"We classified inputs of {' by '.join(map(str, shape))} values into {classes} classes with {network}.",
        f"Each input was presented {coding}, for {shown}{count(stimulus.steps, 'step')}.",
        f"Training images were shifted by up to {count(stimulus.shift, 'pixel')}." if stimulus.shift and images else "",
        "The class probabilities were the output neurons' shares of the spikes, and AdamW minimised their negative "
        f"log-likelihood{'' if model.network else ' through an arctangent surrogate gradient'}.",
    ]
    shifts = f", and its images were shifted by up to {max(SHIFTS)} pixels if that did better in validation"
    baselines = {
        "linear": "The linear baseline was a logistic regression, with its L2 penalty chosen on validation data.",
        "non-spiking": f"The non-spiking network had one hidden layer of {WIDTH} rectified units{shifts * images}.",
    }
    return Methods(" ".join(filter(None, sentences)), baselines=baselines)
