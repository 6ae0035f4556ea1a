"""The vision model's part of the report's methods paragraph."""

from collections.abc import Sequence

from raytrain_neuro.data.session import Session
from raytrain_neuro.messages import count
from raytrain_neuro.tasks.vision.baselines import LAGS
from raytrain_neuro.tasks.vision.config import VisionConfig
from raytrain_neuro.training.outputs import Methods

READOUTS = {"sample": "read the core at one learned position", "average": "averaged the core over a learned Gaussian"}
RIDGE_INPUTS = {
    "pixels": "the model's own pixels",
    "edges": "local colour and brightness contrast",
    "Gabor energy": "local colour and the rectified outputs of fixed Gabor filters",
}
CORRELATION = "The correlation is Pearson's r between a unit's predicted and recorded responses, averaged over units."


def vision_methods(config: VisionConfig, sessions: Sequence[Session]) -> Methods:
    model, video = config.model, sessions[0].info["video"]
    sizes = sorted({"{} by {}".format(*session.info["image_shape"][1:]) for session in sessions})
    gabor = f", which saw the pooled outputs of {count(model.gabor_filters, 'fixed Gabor filter')}"
    columns = {name for session in sessions for name in session.columns}
    sentences = [
        "Any split that the files didn't give was drawn at random, with the repeats of a stimulus kept together.",
        f"We predicted responses to {'video' if video else 'images'} of {' or '.join(sizes)} pixels with a shared "
        f"convolutional core of {count(model.layers, 'layer')} and {count(model.width, 'channel')}"
        f"{gabor if model.gabor_filters else ''}.",
        f"Each unit's readout {READOUTS[model.readout]}.",
        "Behaviour was a further input." if "behaviour" in columns else "",
        "A small network shifted the readouts with the eye's position." if "eye_position" in columns else "",
        f"AdamW minimised a {'Poisson' if config.loss.likelihood == 'poisson' else 'gamma'} loss.",
        f"Training images were shifted by up to {config.train.shift:.1%} of their height."
        if config.train.shift
        else "",
        f"We neither trained on nor scored the first {count(config.data.skip_frames, 'frame')} of a window."
        if video and config.data.skip_frames
        else "",
    ]
    ridges = {
        f"ridge on {name}": f"The ridge on {name} saw {inputs}{f' in the latest {LAGS} frames' * video}, with its "
        "resolution and penalty chosen on validation data."
        for name, inputs in RIDGE_INPUTS.items()
    }
    return Methods(" ".join(filter(None, sentences)), scores={"correlation": CORRELATION}, baselines=ridges)
