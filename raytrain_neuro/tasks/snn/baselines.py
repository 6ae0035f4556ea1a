"""Classifiers without spikes, to show what the spiking network adds."""

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy, linear

from raytrain_neuro.data.images import LabelledInfo
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.tasks.snn.stimulus import shifted

# From the strongest down, since each fit starts from the one before.
PENALTIES = (1.0, 1e-1, 1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 1e-5)
ITERATIONS = 60
# The network without spikes is as wide as the spiking one's default, and may have its training images shifted too.
WIDTH, EPOCHS, BATCH, PEAK_RATE, SHIFTS = 256, 20, 128, 1e-2, (0, 1, 2)
MAX_VALUES = 10_000_000
# Of a class that only other sessions train on.
UNSEEN_LOGIT = -14.0


@dataclass(frozen=True)
class PixelClassifier:
    """`network` takes flat, scaled pixels to logits."""

    scale: torch.Tensor
    network: Callable[[torch.Tensor], torch.Tensor]

    @torch.no_grad()
    def log_probabilities(self, images: torch.Tensor) -> torch.Tensor:
        return self.network(images.flatten(1).to(self.scale) / self.scale).log_softmax(1).to(images.device)


@torch.enable_grad()
def snn_baselines(
    data: SessionData, classes: int, to_classes: Callable[[np.ndarray], np.ndarray]
) -> dict[str, PixelClassifier]:
    """Each is fitted to the training images, with the setting that is most accurate on the validation images."""
    limit = max(1000, MAX_VALUES // math.prod(LabelledInfo(data.session.info).shape))
    train = data.read("train", limit=limit)
    (images, labels), (held_images, held_labels) = (
        (torch.from_numpy(rows["image"].astype(np.float32)), torch.from_numpy(to_classes(rows["label"])))
        for rows in (train, data.read("val", limit=limit) or train)
    )
    scale = images.abs().max().clamp_min(1e-30)
    shifts = SHIFTS if images.ndim > 2 else SHIFTS[:1]
    networks = {
        "linear": _logistic_regressions(images.flatten(1) / scale, labels, classes),
        "non-spiking": (_perceptron(images / scale, labels, classes, shift) for shift in shifts),
    }

    def hits(fit: PixelClassifier) -> int:
        return int((fit.log_probabilities(held_images).argmax(1) == held_labels).sum())

    return {name: max((PixelClassifier(scale, one) for one in fits), key=hits) for name, fits in networks.items()}


def _logistic_regressions(
    pixels: torch.Tensor, labels: torch.Tensor, classes: int
) -> Iterator[Callable[[torch.Tensor], torch.Tensor]]:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    seen, centre = labels.unique(), pixels.mean(0)
    model = LogisticRegression(max_iter=ITERATIONS, warm_start=True)
    for penalty in PENALTIES:
        weight, bias = torch.zeros(classes, len(centre)), torch.full((classes,), UNSEEN_LOGIT).index_fill(0, seen, 0)
        if len(seen) > 1:
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                model.set_params(C=1 / (penalty * len(pixels))).fit((pixels - centre).numpy(), labels.numpy())
            fitted = seen[-len(model.coef_) :]  # Of two classes, only the second has weights.
            weight[fitted], bias[fitted] = torch.tensor(model.coef_).float(), torch.tensor(model.intercept_).float()
        yield partial(linear, weight=weight, bias=bias - weight @ centre)


def _perceptron(images: torch.Tensor, labels: torch.Tensor, classes: int, shift: int) -> nn.Module:
    random = np.random.default_rng(0)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        network = nn.Sequential(nn.Linear(images[0].numel(), WIDTH), nn.ReLU(), nn.Linear(WIDTH, classes))
    batches = [rows for _ in range(EPOCHS) for rows in torch.from_numpy(random.permutation(len(images))).split(BATCH)]
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, PEAK_RATE, total_steps=len(batches))
    for rows in batches:
        seen = shifted(images[rows], random.random((len(rows), 2)), shift) if shift else images[rows]
        optimiser.zero_grad()
        cross_entropy(network(seen.flatten(1)), labels[rows]).backward()
        optimiser.step()
        schedule.step()
    return network
