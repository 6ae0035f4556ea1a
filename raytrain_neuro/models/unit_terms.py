"""Terms of a unit's log-rate that the few shared channels can't carry: its own past, its partners, and its drift."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import nn

from raytrain_neuro.data.batch import to_device
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.models.masked_batch import MaskedBatch, square_roots
from raytrain_neuro.models.statistics import ObservedCounts, even_sample, principal_axes
from raytrain_neuro.models.stitcher import BARRED

# A unit's recent rate is shrunk to its mean by this many spikes' worth of evidence.
PRIOR_SPIKES = 0.5
# The log-rate starts by following this share of a change in the recent one.
START_WEIGHT = 0.3

# A pair's correlation must be so many standard errors in both halves of the windows, less the leading components.
PAIRS, LEAST_Z, SHARED_COMPONENTS = 1024, 2.0, 8
UNITS_A_PASS = 1024
# More of a partner's spikes in a bin add no more, so that an artefact gives no enormous rate.
MOST_SPIKES = 9
STORED_WINDOWS = 256


def history_filters(time_constants: Sequence[float], origins: np.ndarray, bins: int) -> np.ndarray:
    """(time constants, origins, bins) weights that decay exponentially into the past of each origin."""
    lags = origins[:, None] - np.arange(bins)
    return np.exp(-np.minimum(np.abs(lags) / np.array(time_constants)[:, None, None], 30)) * (lags >= 0)


class SpikeHistory(nn.Module):
    """Adds what a unit's own recent spikes say of a forecast."""

    mean: torch.Tensor

    def __init__(self, units: int, time_constants: Sequence[float]) -> None:
        super().__init__()
        self._time_constants = time_constants
        self.weight = nn.Parameter(torch.full((len(time_constants), units), START_WEIGHT / len(time_constants)))
        self.register_buffer("mean", torch.ones(units))

    def forward(self, log_rates: torch.Tensor, masked: MaskedBatch) -> torch.Tensor:
        decays = history_filters(self._time_constants, masked.origins, masked.counts.shape[1])
        filters = to_device(decays, log_rates.device).to(self.mean.dtype)
        evidence = filters.sum(2, keepdim=True)
        # A hidden entry doesn't say that its unit was quiet.
        if masked.mask.hidden[:, : masked.origins.max() + 1].any():
            evidence = filters[:, None] @ masked.visible.expand(-1, filters.shape[2], -1)
        expected = evidence * self.mean + PRIOR_SPIKES
        # In bits, since torch's natural log is slow on some processors.
        for one, usual, weight in zip(filters, expected, math.log(2) * self.weight, strict=True):
            log_rates = torch.addcmul(log_rates, (one @ masked.counts).add_(PRIOR_SPIKES).div_(usual).log2_(), weight)
        return log_rates


class Coupling(nn.Module):
    """As in a coupled GLM, a visible unit's spikes add to the log-rate of a partner in the same bin.

    Attributes:
        pairs: (2, PAIRS) the units that are predicted, and those that are read. The unused ones are -1.
    """

    pairs: torch.Tensor
    centre: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(PAIRS))
        self.register_buffer("pairs", torch.full((2, PAIRS), -1))
        self.register_buffer("centre", torch.zeros(PAIRS))
        self.register_load_state_dict_post_hook(Coupling._keep_pairs)
        self._pairs = np.zeros((2, 0), np.int64)

    def _keep_pairs(self, *_: object) -> None:
        """On the CPU, where choosing among them waits for no GPU."""
        self._pairs = self.pairs.cpu().numpy()[:, : int((self.pairs[0] >= 0).sum())]

    def start_from(self, statistics: Mapping[str, np.ndarray]) -> None:
        found = statistics["pairs"]
        self.pairs[:, : found.shape[1]] = torch.from_numpy(found)
        self.centre[: found.shape[1]] = torch.from_numpy(statistics["centre"][found[1]])
        self._keep_pairs()

    def forward(self, log_rates: torch.Tensor, masked: MaskedBatch) -> torch.Tensor:
        mask, (targets, sources) = masked.mask, self._pairs
        places = np.full(mask.hidden.shape[2], -1)
        places[slice(None) if mask.units is None else mask.units] = np.arange(log_rates.shape[2])
        wanted, shown = mask.hidden.max((0, 1)) & (places >= 0), ~mask.hidden.min((0, 1))
        used = np.flatnonzero(wanted[targets] & shown[sources])
        chosen, read, added = to_device(np.stack([used, sources[used], places[targets[used]]]), log_rates.device)
        counts = masked.counts.flatten(0, 1).index_select(1, read).clamp_(max=MOST_SPIKES)
        roots = square_roots(counts).unflatten(0, log_rates.shape[:2])
        terms = (roots - masked.visible.index_select(2, read) * self.centre[chosen]) * self.weight[chosen]
        return log_rates.flatten(0, 1).index_add(1, added, terms.flatten(0, 1).to(log_rates.dtype)).view_as(log_rates)


class NearestNeighbours(nn.Module):
    """Follows drift: a unit fires much as it did in the training windows whose visible units fired most alike.

    Attributes:
        spikes: (STORED_WINDOWS, units) each window's totals. The unused rows are zero.
        weight: For each mode, the share of the neighbours' log gain that is added, and the logs of the softmax's
            sharpness and of the spikes that shrink the gain to 1.
    """

    spikes: torch.Tensor

    def __init__(self, units: int, bins: int, modes: int) -> None:
        super().__init__()
        self._bins = bins
        self.weight = nn.Parameter(torch.tensor([0.5, math.log(1.5), math.log(0.3)]).repeat(modes, 1))
        self.register_buffer("spikes", torch.zeros(STORED_WINDOWS, units, dtype=torch.int16))

    def start_from(self, statistics: Mapping[str, np.ndarray]) -> None:
        self.spikes[: len(statistics["window_spikes"])] = torch.from_numpy(statistics["window_spikes"])

    def forward(self, masked: MaskedBatch, mode: int) -> torch.Tensor:
        """(windows, 1, units to predict) log gains."""
        with torch.autocast(self.spikes.device.type, enabled=False):
            spikes = self.spikes.to(self.weight.dtype)
            stored = spikes.sum(1).clamp_(max=1)
            each = stored / stored.sum().clamp_min(1)
            closeness, barred = self._closeness(masked, masked.narrow(spikes), stored, each)
            share, sharpness, prior = self.weight[mode].unbind()
            wanted = spikes if masked.units is None else spikes.index_select(1, masked.units)
            expected = (closeness * sharpness.exp() - barred).softmax(1) @ wanted
            return (share * ((expected + prior.exp()) / (each @ wanted + prior.exp())).log())[:, None]

    @torch.no_grad()
    def _closeness(
        self, masked: MaskedBatch, spikes: torch.Tensor, stored: torch.Tensor, each: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """(windows, stored windows) standardised cosines over the visible units, and what bars some of them."""
        roots, seen = square_roots(spikes), masked.narrow(masked.visible.mean(1))
        centre, shown = each @ roots, seen.ceil()
        keys = roots.sub_(centre).mul_(stored[:, None])
        totals = masked.narrow(masked.counts.mean(1)) * (self._bins / seen.clamp_min(1e-6))
        cosines = ((totals.sqrt_() - centre) * shown) @ keys.T / (shown @ keys.square().T).sqrt_().add_(1e-3)
        # The nearest is left out, since for a training window that is the window itself.
        barred = (BARRED * (1 - stored)).repeat(len(cosines), 1)
        nearest = (cosines - barred).argmax(1, keepdim=True)
        cosines.scatter_(1, nearest, 0)
        return cosines / (cosines.square() @ each).sqrt_().add_(1e-6)[:, None], barred.scatter_(1, nearest, BARRED)


def _correlated_pairs(counts: torch.Tensor) -> np.ndarray:
    """(2, pairs) of the units that fire in the same bins more than slow changes and the leading components explain."""
    if len(counts) < 2 or counts.shape[1] < 2:
        return np.zeros((2, 0), np.int64)
    left = (counts - counts.mean(1, keepdim=True)).flatten(0, 1)
    left /= (left.var(0) + 0.02).sqrt()  # The floor keeps one coincidence of two rare spikes from counting.
    axes = principal_axes(left, min(SHARED_COMPONENTS, counts.shape[2] // SHARED_COMPONENTS + 1))[0]
    left = left.addmm_(left @ axes.T, axes, alpha=-1).view_as(counts)
    halves, units, found = [left[start::2].flatten(0, 1) for start in (0, 1)], counts.shape[2], []
    for first in range(0, units, UNITS_A_PASS):
        z = torch.minimum(*(one[:, first : first + UNITS_A_PASS].T @ one / math.sqrt(len(one)) for one in halves))
        z.diagonal(first).zero_()
        values, places = z.flatten().topk(min(PAIRS, z.numel()))
        found.append((values, places + first * units))
    values, places = map(torch.cat, zip(*found, strict=True))
    order = values.argsort(descending=True, stable=True)[: min(PAIRS, int((values > LEAST_Z).sum()))]
    return np.stack(np.divmod(places[order].numpy(), units))


def unit_statistics(data: SessionData) -> dict[str, np.ndarray]:
    """What `Coupling` and `NearestNeighbours` start from."""
    counts = ObservedCounts.of(even_sample(data, "train")).counts
    spread = np.linspace(0, len(counts) - 1, min(len(counts), STORED_WINDOWS)).astype(int)
    spikes = counts.sum(1)[spread].clamp_(max=torch.iinfo(torch.int16).max).to(torch.int16)
    return {"pairs": _correlated_pairs(counts), "window_spikes": spikes.numpy()}
