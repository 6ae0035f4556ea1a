"""A linear classifier of the pixels, to show what the spiking network adds."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from raytrain_neuro.data.store import SessionData

# From the strongest down, since each fit starts from the one before.
PENALTIES = (1e-1, 1e-2, 3e-3, 1e-3, 1e-4)
ITERATIONS = 60
MAX_VALUES = 10_000_000


@dataclass(frozen=True)
class LinearClassifier:
    """Multinomial logistic regression. `weights` is (pixels, classes)."""

    centre: torch.Tensor
    weights: torch.Tensor
    bias: torch.Tensor

    def log_probabilities(self, images: torch.Tensor) -> torch.Tensor:
        pixels = images.flatten(1).to(self.weights)
        return ((pixels - self.centre) @ self.weights + self.bias).log_softmax(1).to(images.device)


def fit_linear(data: SessionData, classes: int, to_classes: Callable[[np.ndarray], np.ndarray]) -> LinearClassifier:
    """Fitted to the training images, with the L2 penalty that is most accurate on the validation images."""
    limit = max(1000, MAX_VALUES // math.prod(data.session.info["shape"]))
    train = data.read("train", limit=limit)
    (images, labels), (held_images, held_labels) = (
        (torch.from_numpy(rows["image"].astype(np.float32)).flatten(1), torch.from_numpy(to_classes(rows["label"])))
        for rows in (train, data.read("val", limit=limit) or train)
    )
    centre, scale = images.mean(0), images.abs().max().clamp_min(1e-30)
    pixels = (images - centre) / scale
    weights, bias = torch.zeros(pixels.shape[1], classes), torch.zeros(classes)
    fits = []
    for penalty in PENALTIES:
        _minimise(pixels, labels, weights.requires_grad_(), bias.requires_grad_(), penalty)
        fits.append(LinearClassifier(centre, weights.detach() / scale, bias.detach().clone()))
    return max(fits, key=lambda fit: int((fit.log_probabilities(held_images).argmax(1) == held_labels).sum()))


def _minimise(
    pixels: torch.Tensor, labels: torch.Tensor, weights: torch.Tensor, bias: torch.Tensor, penalty: float
) -> None:
    optimiser = torch.optim.LBFGS([weights, bias], max_iter=ITERATIONS, history_size=10, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimiser.zero_grad()
        value = cross_entropy(pixels @ weights + bias, labels) + penalty / 2 * weights.square().sum()
        value.backward()
        return value

    optimiser.step(loss)
