"""The whole network: around one core, each session has a readout, and scales from its training split."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from raytrain_neuro.data.batch import Batch
from raytrain_neuro.data.images import ImageInfo
from raytrain_neuro.data.session import Session
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.tasks.vision.config import ModelConfig
from raytrain_neuro.tasks.vision.core import Core

BEHAVIOUR_COLUMNS = ("behaviour", "behaviour_map", "eye_position")
# The mean rate given to a unit that was silent in training, in standard deviations.
SILENT_RATE = 1e-3
MIN_RATE = 1e-8
# A gamma density is zero or infinite at 0, so smaller responses count as this one.
MIN_GAMMA_RESPONSE = 1e-3
SHIFTER_WIDTH = 5


class Responses(NamedTuple):
    """Predicted (samples, [frames,] units) `rates` in standard deviations, with each unit's `std` and gamma `shape`."""

    rates: torch.Tensor
    std: torch.Tensor
    shape: torch.Tensor

    def losses(self, likelihood: str, recorded: torch.Tensor) -> torch.Tensor:
        """Each recorded response's negative log-likelihood, with the rate as its mean, and 0 where it is NaN."""
        scaled, rates = recorded.to(self.std.dtype).nan_to_num(1) / self.std, self.rates + MIN_RATE
        if likelihood == "poisson":  # Without the term ln y!, which no model changes and which needs whole numbers.
            losses = self.rates - scaled * rates.log()
        elif likelihood == "gamma":
            scaled = scaled.clamp_min(MIN_GAMMA_RESPONSE)
            ratios = self.shape * scaled / rates
            losses = ratios - self.shape * ratios.log() + scaled.log() + self.shape.lgamma()
        else:
            losses = scaled / rates + rates.log()
        return losses.masked_fill(recorded.isnan(), 0)


def _channels(session: Session) -> dict[str, int]:
    """How many means each column has: one for all the pixels of an image or a map, and otherwise one a value."""
    shape = ImageInfo(session.info).behaviour_shape
    sizes = {"images": 1, "responses": len(session.unit_ids), "behaviour": 1 if len(shape) == 2 else sum(shape)}
    return sizes | {name: size for name, size in (("behaviour_map", 1), ("eye_position", 2)) if name in session.columns}


def behaviour_inputs(session: Session) -> int:
    """The channels that behaviour adds to the core's input."""
    return _channels(session)["behaviour"] + ("behaviour_map" in session.columns)


class _Moments:
    """A running mean and deviation for each column, over the values that aren't NaN."""

    def __init__(self, columns: int) -> None:
        self.count, self.mean, self._squares = np.zeros((3, columns))

    def add(self, values: np.ndarray) -> None:
        # Merging centred chunks stays exact for a signal with a large offset, unlike a sum of squares.
        values = values.reshape(-1, len(self.mean)).astype(np.float64)
        count = (~np.isnan(values)).sum(0)
        mean = np.nansum(values, 0) / np.maximum(count, 1)
        gap, share = mean - self.mean, count / np.maximum(self.count + count, 1)
        self._squares += np.nansum((values - mean) ** 2, 0) + gap**2 * self.count * share
        self.mean += gap * share
        self.count += count

    def deviation(self) -> np.ndarray:
        """1 for a column that never varies, so that it can always divide."""
        deviation = np.sqrt(self._squares / np.maximum(self.count, 1))
        return np.where(deviation > 1e-9 * np.abs(self.mean), deviation, 1)


def training_moments(data: SessionData) -> dict[str, np.ndarray]:
    """`<column>_mean` and `<column>_std`."""
    moments = {name: _Moments(size) for name, size in _channels(data.session).items()}
    for chunk in data.chunks("train", size=max(1, 128 // (data.session.window or 1))):
        for name in moments.keys() & chunk.keys():
            moments[name].add(chunk[name])
    means = {f"{name}_mean": one.mean for name, one in moments.items()}
    return means | {f"{name}_std": one.deviation() for name, one in moments.items()}


class Scales(nn.Module):
    images_mean: torch.Tensor
    images_std: torch.Tensor
    responses_mean: torch.Tensor
    responses_std: torch.Tensor
    behaviour_mean: torch.Tensor
    behaviour_std: torch.Tensor

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._behaviour_is_map = len(ImageInfo(session.info).behaviour_shape) == 2
        for name, size in _channels(session).items():
            self.register_buffer(f"{name}_mean", torch.zeros(size))
            self.register_buffer(f"{name}_std", torch.ones(size))

    def adopt(self, estimates: Mapping[str, np.ndarray]) -> None:
        for name, buffer in self.named_buffers():
            buffer.copy_(torch.tensor(estimates[name]))

    def images(self, images: torch.Tensor) -> torch.Tensor:
        return (images.to(self.images_mean.dtype) - self.images_mean) / self.images_std

    def standardised(self, name: str, values: torch.Tensor) -> torch.Tensor:
        """Missing samples get the mean."""
        mean, std = self.get_buffer(f"{name}_mean"), self.get_buffer(f"{name}_std")
        return ((values.to(mean.dtype) - mean) / std).nan_to_num(0, 0, 0)

    def behaviour(self, behaviour: torch.Tensor, behaviour_map: torch.Tensor | None = None) -> torch.Tensor:
        """(..., channels, 1, 1) for values alone, or (..., channels, height, width) with a map as the last channel."""
        scaled = self.standardised("behaviour", behaviour)
        scaled = scaled.unsqueeze(-3) if self._behaviour_is_map else scaled[..., None, None]
        if behaviour_map is None:
            return scaled
        last = self.standardised("behaviour_map", behaviour_map).unsqueeze(-3)
        return torch.cat([scaled.expand(*scaled.shape[:-2], *last.shape[-2:]), last], -3)

    def mean_rates(self) -> torch.Tensor:
        """(units,) mean responses, in standard deviations."""
        return (self.responses_mean / self.responses_std).clamp_min(SILENT_RATE)

    def moment_shapes(self) -> torch.Tensor:
        """(units,) shapes of the gamma distributions that have the responses' mean and variance."""
        return self.mean_rates().square().clamp(0.01, 1000)


class GaussianReadout(nn.Module):
    """Each unit has a Gaussian over the feature map, and a weight a channel. The map runs from -1 to 1.

    A "sample" readout reads one point: drawn from the Gaussian in training, and its centre in evaluation.
    An "average" readout weights the whole map by the Gaussian, which suits large receptive fields.
    """

    def __init__(self, config: ModelConfig, channels: int, units: int) -> None:
        super().__init__()
        self.samples = config.readout == "sample"
        self.raw_position = nn.Parameter(torch.zeros(units, 2))
        self.log_spread = nn.Parameter(torch.full((units, 2), math.log(config.readout_spread)))
        self.shear = nn.Parameter(torch.zeros(units))
        self.weight = nn.Parameter(torch.zeros(units, channels))
        self.bias = nn.Parameter(torch.zeros(units))

    def position(self) -> torch.Tensor:
        """(units, 2) centres as (x, y), with (-1, -1) at the top left."""
        return self.raw_position.tanh()

    def factor(self) -> torch.Tensor:
        """(units, 2, 2) lower-triangular L, where the covariance is L Lᵀ."""
        x, y = self.log_spread.exp().unbind(1)
        return torch.stack([x, torch.zeros_like(x), self.shear * y, y], 1).unflatten(1, (2, 2))

    def forward(
        self, features: torch.Tensor, noise: torch.Tensor | None = None, shift: torch.Tensor | None = None
    ) -> torch.Tensor:
        """(samples, [frames,] channels, height, width) to (samples, [frames,] units) rates.

        `noise` is (samples, units, 2) standard normal draws, which move the points that are sampled.
        `shift` is (samples, [frames,] 2), and moves every unit's position.
        """
        if shift is not None and shift.ndim == 3:  # Each frame is then read like a sample of its own.
            noise = None if noise is None else noise.repeat_interleave(shift.shape[1], 0)
            return self(features.flatten(0, 1), noise, shift.flatten(0, 1)).unflatten(0, shift.shape[:2])
        maps = features.flatten(1, -3)
        positions = self.position() if shift is None else self.position() + shift[:, None]
        read = self._at_points(maps, positions, noise) if self.samples else self._averaged(maps, positions)
        drive = (read.unflatten(1, features.shape[1:-2]) * self.weight.T).sum(-2) + self.bias
        # ELU + 1, written so that a small rate keeps its precision and its gradient.
        return drive.clamp_max(0).exp() + functional.relu(drive)

    def _at_points(self, maps: torch.Tensor, positions: torch.Tensor, noise: torch.Tensor | None) -> torch.Tensor:
        points = positions.expand(len(maps), -1, -1)
        if noise is not None:
            points = points + (self.factor() * noise[:, :, None]).sum(-1)
        maps = maps.to(points.dtype)
        return functional.grid_sample(maps, points[:, :, None], padding_mode="border", align_corners=True)[..., 0]

    def _averaged(self, maps: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        rows, columns = (torch.linspace(-1, 1, n, dtype=self.bias.dtype, device=maps.device) for n in maps.shape[-2:])
        cells = torch.cartesian_prod(rows, columns).flip(1)
        x, y = ((cells[:, None] - positions.unsqueeze(-3)) / self.log_spread.exp()).unbind(-1)
        return maps.flatten(2) @ (-(x.square() + (y - self.shear * x).square()) / 2).softmax(-2)


def _shifter() -> nn.Module:
    """From the eye's position to a shift of all of a session's readout positions. It starts at no shift."""
    last = nn.Linear(SHIFTER_WIDTH, 2)
    nn.init.zeros_(last.weight)
    nn.init.zeros_(last.bias)
    hidden = [nn.Linear(2, SHIFTER_WIDTH), nn.Tanh(), nn.Linear(SHIFTER_WIDTH, SHIFTER_WIDTH), nn.Tanh()]
    return nn.Sequential(*hidden, last, nn.Tanh())


class SessionHead(nn.Module):
    """Everything that belongs to one session. `log_shape` is trained only by the gamma loss."""

    def __init__(self, config: ModelConfig, channels: int, session: Session) -> None:
        super().__init__()
        units = len(session.unit_ids)
        self.scales = Scales(session)
        self.readout = GaussianReadout(config, channels, units)
        self.shifter = _shifter() if "eye_position" in session.columns else None
        self.log_shape = nn.Parameter(torch.zeros(units))

    def start(self, estimates: Mapping[str, np.ndarray]) -> None:
        """Begin as the model of each unit's mean response."""
        self.scales.adopt(estimates)
        rates = self.scales.mean_rates()
        self.readout.bias.copy_(torch.where(rates >= 1, rates - 1, rates.log()))
        self.log_shape.copy_(self.scales.moment_shapes().log())


class VisionModel(nn.Module):
    def __init__(self, config: ModelConfig, sessions: Sequence[Session]) -> None:
        super().__init__()
        channels = max(ImageInfo(session.info).image_shape[0] for session in sessions)
        self.core = Core(config, channels, behaviour_inputs(sessions[0]), video=ImageInfo(sessions[0].info).video)
        self.heads: Any = nn.ModuleList(SessionHead(config, self.core.channels, session) for session in sessions)

    def forward(
        self,
        images: torch.Tensor,
        session: int,
        behaviour: torch.Tensor | None = None,
        noise: torch.Tensor | None = None,
        behaviour_map: torch.Tensor | None = None,
        eye_position: torch.Tensor | None = None,
    ) -> Responses:
        """Of the session with that index, to (samples, [frames,] channels, height, width) raw pixels."""
        head = self.heads[session]
        states = None if behaviour is None else head.scales.behaviour(behaviour, behaviour_map)
        features, shift = self.core(head.scales.images(images), states), None
        if head.shifter and eye_position is not None:
            shift = head.shifter(head.scales.standardised("eye_position", eye_position))
        return Responses(head.readout(features, noise, shift), head.scales.responses_std, head.log_shape.exp())

    def respond(self, batch: Batch) -> Responses:
        readout = self.heads[batch.session.index].readout
        noise = batch.normal("readout", len(readout.bias), 2) if self.training and readout.samples else None
        states = {name: batch.tensors.get(name) for name in BEHAVIOUR_COLUMNS}
        return self(batch["images"], batch.session.index, noise=noise, **states)
