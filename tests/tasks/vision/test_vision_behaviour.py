"""Behaviour as values and a map together, the eye-position shifter, and the published core penalty."""

import numpy as np
import pytest
import torch

from raytrain_neuro.tasks.vision.config import ModelConfig
from raytrain_neuro.tasks.vision.model import GaussianReadout
from tests.loops import make_loop, tiny

SMALL = {
    "model.layers": 1,
    "model.width": 4,
    "model.input_kernel": 3,
    "model.pad_input": True,
    "model.gabor_filters": 0,
}
SMALL |= {
    "data.image_height": None,
    "train.shift": 0,
    "train.epochs": 25,
    "train.batch_size": 32,
    "train.base_lr": 0.03,
}


@pytest.mark.parametrize("frames", [(), (5,)], ids=["images", "videos"])
def test_values_and_a_map_each_reach_the_responses(cache, frames):
    random, leading = np.random.default_rng(0), (200, *frames)
    values, level = random.normal(size=(2, *leading, 1))
    maps = level[..., None] + np.zeros((6, 6))
    data = {"videos" if frames else "images": (images := random.random((*leading, 6, 6))), "behaviour": values}
    data |= {"behaviour_map": maps, "responses": np.exp(0.5 * np.concatenate([values, level], -1))}
    loop = make_loop(cache, tiny("vision"), SMALL | {"model.input_frames": 1}, {"v": data}).run()
    assert loop.best_row["val/correlation"] > 0.8
    model = loop.task.fitted(loop.model)
    with_map, without = model.predict(images, behaviour_map=maps), model.predict(images)
    assert (
        np.corrcoef(with_map[..., 1].ravel(), level.ravel())[0, 1]
        > 0.8
        > abs(np.corrcoef(without[..., 1].ravel(), level.ravel())[0, 1])
    )


def test_a_shifter_follows_the_eye(cache):
    random = np.random.default_rng(0)
    images, eye = np.repeat(random.random((400, 1, 9)), 9, axis=1), random.choice([-2, 2], 400)
    seen = (
        images[np.arange(400), 0, 4 + eye]
        + images[np.arange(400), 0, 4 + eye + np.sign(eye)]
        + images[np.arange(400), 0, 4 + eye // 2]
    )
    data = {"v": {"images": images, "responses": seen[:, None], "eye_position": np.column_stack([eye, 0 * eye])}}
    fixed, shifted = (
        make_loop(cache, tiny("vision"), SMALL | {"data.eye_position": on}, data).run() for on in (False, True)
    )
    assert shifted.best_row["val/correlation"] > max(0.9, fixed.best_row["val/correlation"] + 0.1)


@pytest.mark.parametrize("kind", ["sample", "average"])
def test_each_frame_is_read_at_its_own_shift(kind):
    readout, features = GaussianReadout(ModelConfig(readout=kind), 3, 4), torch.rand(2, 5, 3, 6, 6)
    torch.nn.init.ones_(readout.weight)
    shift = torch.rand(2, 5, 2) - 0.5
    together = readout(features, None, shift)
    readout.raw_position.data[:] = shift[1, 3].atanh()
    torch.testing.assert_close(together[1, 3], readout(features)[1, 3])


def test_the_published_core_penalty_counts_once_for_each_session_of_a_step(cache):
    def penalty(per_session):
        loop = make_loop(cache, tiny("vision"), {"loss.smoothness": 1, "loss.smoothness_per_session": per_session})
        return loop.task.phases(loop.model)[0].penalty(loop.task.sessions)["smoothness"].item()

    assert penalty(True) == pytest.approx(2 * penalty(False))
