"""Simple models of one session, which take the same exam as the network."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from scipy.ndimage import gaussian_filter
from torch.nn import functional

from raytrain_neuro.data.batch import Batch
from raytrain_neuro.data.images import ImageInfo
from raytrain_neuro.data.session import Split
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.metrics.per_unit import Correlation
from raytrain_neuro.tasks.vision.core import GaborEnergy
from raytrain_neuro.tasks.vision.model import Responses, Scales

# Multiples of the features' total variance.
PENALTIES = np.logspace(-4, 3, 15).tolist()
# A fit's time grows with the cube of the lesser of these two.
MAX_SAMPLES, MAX_VIDEO_FEATURES = 6000, 2048
LAGS = 8
# Rows of the grid, and the blur's standard deviation in cells. Blur is a prior that receptive fields are smooth.
GABOR_GRIDS, VIDEO_GABOR_GRIDS = ((3, 0.0), (4, 0.6), (7, 0.7), (7, 1.1), (7, 1.7)), ((2, 0.0), (3, 0.6))
GABOR_FILTERS, VIDEO_GABOR_FILTERS = 32, 16
# A linear model can predict a negative rate, which has no likelihood.
LOWEST_SHARE_OF_MEAN = 0.01
# Takes (samples, channels, height, width) standardised images to maps of features.
Describe = Callable[[torch.Tensor], torch.Tensor]


@dataclass
class MeanResponse:
    scales: Scales

    def rates(self, columns: Mapping[str, torch.Tensor]) -> torch.Tensor:
        return self.scales.mean_rates().expand(*columns["images"].shape[:-3], -1)

    def respond(self, batch: Batch) -> Responses:
        rates = self.rates({name: values.cpu() for name, values in batch.tensors.items()})
        parts = (rates, self.scales.responses_std, self.scales.moment_shapes())
        return Responses(*(part.to(batch.device) for part in parts))


@dataclass
class ImageRidge(MeanResponse):
    """`weights` apply to the components of the features, so that every penalty shares one `basis`."""

    describe: Describe
    centre: torch.Tensor
    basis: torch.Tensor
    weights: torch.Tensor

    def from_features(self, features: torch.Tensor) -> torch.Tensor:
        mean = self.scales.mean_rates()
        return torch.maximum(mean + (features - self.centre) @ self.basis @ self.weights, LOWEST_SHARE_OF_MEAN * mean)

    def rates(self, columns: Mapping[str, torch.Tensor]) -> torch.Tensor:
        return self.from_features(_features(columns, self.scales, self.describe))


def vision_baselines(data: SessionData, skip_frames: int) -> dict[str, MeanResponse]:
    """The mean response, and if there is validation data to tune them on, ridges on three kinds of features."""
    scales, info = Scales(data.session), ImageInfo(data.session.info)
    scales.adopt(data.statistics())
    baselines = {"mean response": MeanResponse(scales)}
    if not data.session.sample_count("val"):
        return baselines
    channels, rows, columns = info.image_shape
    if info.video:
        rows = min(rows, int((MAX_VIDEO_FEATURES / (LAGS * channels) * rows / columns) ** 0.5))
    filters, grids = (VIDEO_GABOR_FILTERS, VIDEO_GABOR_GRIDS) if info.video else (GABOR_FILTERS, GABOR_GRIDS)
    choices: dict[str, list[Describe]] = {
        "pixels": [partial(_pool, rows=rows // factor) for factor in (1, 2, 4, 8, 16)],
        "edges": [partial(_edges, rows=grid) for grid in ((3, 5) if info.video else (2, 3, 4, 6, 8))],
        "Gabor energy": [partial(_blurred, GaborEnergy(filters, channels, grid), blur) for grid, blur in grids],
    }
    for name, descriptions in choices.items():
        fits = (fit for describe in descriptions for fit in _scored_ridges(data, scales, describe, skip_frames))
        baselines[f"ridge on {name}"] = max(fits, key=lambda fit: fit[0])[1]
    return baselines


def _scored_ridges(
    data: SessionData, scales: Scales, describe: Describe, skip: int
) -> Iterator[tuple[float, ImageRidge]]:
    """A ridge for each penalty, after its mean correlation on the validation split."""
    window = data.session.window or 1

    def samples(split: Split) -> tuple[torch.Tensor, torch.Tensor]:
        inputs, targets = [], []
        for chunk in data.chunks(split, size=max(1, 256 // window), limit=max(1, MAX_SAMPLES // (window - skip))):
            columns = {name: torch.from_numpy(values) for name, values in chunk.items() if name != "id"}
            inputs.append(_features(columns, scales, describe)[:, skip:].flatten(0, -2))
            targets.append((columns["responses"] / scales.responses_std)[:, skip:].flatten(0, -2))
        return torch.cat(inputs), torch.cat(targets)

    inputs, responses = samples("val")
    for ridge in _ridges(*samples("train"), scales, describe):
        metric = Correlation(responses.shape[1])
        metric.update(ridge.from_features(inputs), responses)
        yield float(metric.compute()), ridge


def _ridges(inputs: torch.Tensor, targets: torch.Tensor, scales: Scales, describe: Describe) -> Iterator[ImageRidge]:
    """A ridge on standardised features for each penalty, from one eigendecomposition."""
    centre, std = inputs.mean(0), inputs.std(0, correction=0)
    # The floor keeps a nearly constant feature, such as a corner outside the aperture, from being magnified.
    std = std.clamp_min(0.1 * float(std.mean()) + 1e-6)
    if values := len(scales.behaviour_mean):
        # Among thousands of pixels, a behaviour value would otherwise be shrunk to nothing.
        std[-values:] /= max(1, len(std) / 20) ** 0.5
    x, y = (inputs - centre) / std, (targets - scales.mean_rates()).nan_to_num(0)
    wide = x.shape[1] > len(x)
    power, axes = torch.linalg.eigh(x @ x.T if wide else x.T @ x)
    basis, along = (x.T @ axes, axes.T @ y) if wide else (axes, axes.T @ (x.T @ y))
    basis = basis / std[:, None]
    for penalty in PENALTIES:
        weights = along / (power.clamp_min(0) + penalty * x.shape[1])[:, None]
        yield ImageRidge(scales, describe, centre, basis, weights)


def _features(columns: Mapping[str, torch.Tensor], scales: Scales, describe: Describe) -> torch.Tensor:
    """What a ridge sees: a description of the image (for video, of the latest frames), and behaviour values."""
    images = scales.images(columns["images"])
    values = describe(images.flatten(0, -4)).flatten(1).unflatten(0, images.shape[:-3])
    if images.ndim == 5:
        frames = torch.arange(values.shape[1])
        values = values[:, (frames[:, None] - torch.arange(LAGS)).clamp_min(0)].flatten(2)
    if "behaviour" not in columns:
        return values
    return torch.cat([values, scales.behaviour(columns["behaviour"]).mean((-2, -1))], -1)


def _pool(maps: torch.Tensor, rows: int) -> torch.Tensor:
    height, width = maps.shape[-2:]
    rows = max(1, min(rows, height))
    return functional.adaptive_avg_pool2d(maps, (rows, max(1, round(rows * width / height))))


def _edges(images: torch.Tensor, rows: int) -> torch.Tensor:
    """The colour, and the square root of the brightness contrast in four directions, in each cell of a grid."""
    grey = functional.pad(images.mean(1, keepdim=True), (0, 1, 0, 1), mode="replicate")
    here, right, below, across = grey[..., :-1, :-1], grey[..., :-1, 1:], grey[..., 1:, :-1], grey[..., 1:, 1:]
    contrasts = torch.cat([here - right, here - below, here - across, right - below], 1).abs()
    return torch.cat([_pool(images, rows), _pool(contrasts, rows).sqrt()], 1)


def _blurred(energy: GaborEnergy, sigma: float, images: torch.Tensor) -> torch.Tensor:
    maps = energy(images)
    down, across = (torch.from_numpy(gaussian_filter(np.eye(size, dtype="f"), (sigma, 0))) for size in maps.shape[-2:])
    return down @ maps @ across.T
