"""The decoder's part of the report's methods paragraph."""

from collections.abc import Mapping

from raytrain_neuro.data.spikes.targets import Target
from raytrain_neuro.tasks.decode.config import DecodeConfig
from raytrain_neuro.tasks.mtm.methods import MTM
from raytrain_neuro.training.outputs import Methods
from raytrain_neuro.wording import count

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


def decoding_methods(config: DecodeConfig, targets: Mapping[str, Target]) -> Methods:
    model, pretrained = config.model, config.encoder.model is not None
    body, reference = BODIES[model.body]
    body = f"{body} of {count(model.layers, 'layer')} and width {model.width}" if model.layers else "a linear readout"
    decoded = " and ".join(f"{name} ({target})" for name, target in targets.items())
    inputs = (
        "the latents of a pretrained MtM encoder (Zhang et al. 2024)" if pretrained else "square roots of the counts"
    )
    text = (
        f"We decoded {decoded} from {inputs}, with a linear input layer for each session and {body} shared by all. "
        f"The decoder saw {'no later bin' if model.causal else 'both earlier and later bins'}. It was trained with "
        f"AdamW and {model.unit_dropout:.0%} unit dropout. D² is the share of a constant guess's deviance that the "
        "decoder removes, which for a continuous target is R²."
    )
    return Methods(text, [*([reference] if model.layers else []), *([MTM] if pretrained else [])])
