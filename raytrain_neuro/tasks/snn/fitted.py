"""A trained spiking classifier, for use on arrays."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from raytrain_neuro.data.keys import keyed_generator
from raytrain_neuro.messages import InputError
from raytrain_neuro.tasks.snn.classifier import SpikingClassifier, Uniform, log_probabilities
from raytrain_neuro.tasks.snn.data import as_pictures

CHUNK = 256


def keyed_uniform(samples: int, *key: int | str) -> Uniform:
    return lambda name, *shape: keyed_generator(*key, name).random((samples, *shape))


def check_shape(given: Sequence[int], trained: Sequence[int], name: str) -> None:
    if list(given) != list(trained):
        raise InputError(f"{name}: each image has shape {tuple(given)}, and the model takes {tuple(trained)}.")


class FittedSnn:
    """Images are (samples, ...) in the units of the training data, as pictures or as rows of pixels.

    Every session shares the network, so `session` changes nothing.

    Attributes:
        classes: The label of each output, as text.
    """

    def __init__(self, module: SpikingClassifier, classes: Sequence[str], shape: Sequence[int]) -> None:
        self.module = module.eval()
        self.classes = list(classes)
        self._shape = list(shape)

    def predict(self, images: Any, *, session: str | None = None) -> np.ndarray:
        """(samples, classes) probabilities."""
        return log_probabilities(torch.from_numpy(self.spike_counts(images))).exp().numpy()

    @torch.no_grad()
    def spike_counts(self, images: Any) -> np.ndarray:
        """(samples, classes) output spikes over the whole simulation."""
        images = np.asarray(images)
        if images.ndim < 2 or not len(images) or images.dtype.kind not in "biuf" or not np.isfinite(images).all():
            raise InputError(f"images: give finite numbers of shape (samples, {', '.join(map(str, self._shape))}).")
        flat = images.shape[1:] == (math.prod(self._shape),)
        images = images.reshape(-1, *self._shape) if flat else as_pictures(images)
        check_shape(images.shape[1:], self._shape, "images")
        counts = []
        for start in range(0, len(images), CHUNK):
            chunk = torch.from_numpy(images[start : start + CHUNK].astype(np.float64)).to(
                self.module.network.image_scale
            )
            counts.append(self.module(chunk, keyed_uniform(len(chunk), "predict", start)))
        return torch.cat(counts).cpu().numpy()
