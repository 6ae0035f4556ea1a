"""Refuses sessions that can't share one core."""

from collections.abc import Sequence

from raytrain_neuro.data.images.estimates import behaviour_inputs
from raytrain_neuro.data.session import Session
from raytrain_neuro.messages import InputError
from raytrain_neuro.tasks.vision.config import ModelConfig
from raytrain_neuro.tasks.vision.core import output_size


def check_sessions(sessions: Sequence[Session], config: ModelConfig) -> None:
    first = max(sessions, key=lambda session: session.info["image_shape"][0])
    for session in sessions:
        pair = f"Sessions {first.id} and {session.id}"
        channels, height, width = session.info["image_shape"]
        if session.info["video"] != first.info["video"]:
            raise InputError(
                f"{pair} mix still images with video. Train them apart, or for experanto set data.stimuli."
            )
        if channels not in (1, first.info["image_shape"][0]):
            raise InputError(
                f"{pair} have images of {first.info['image_shape'][0]} and {channels} channels. Save them alike."
            )
        values = [behaviour_inputs(one) for one in (first, session)]
        if values[0] != values[1]:
            raise InputError(
                f"{pair} have {values[0]} and {values[1]} behaviour channels. "
                "Give them the same ones (NaN where unknown), or set data.behaviour=false."
            )
        rows, columns = output_size(config, height, width)
        if min(rows, columns) < 1 or rows * columns < 2:
            raise InputError(
                f"Session {session.id}: images of {height} x {width} pixels leave the core no output. Set "
                "model.pad_input=true, lower model.input_kernel, or raise data.image_height or model.gabor_grid."
            )
