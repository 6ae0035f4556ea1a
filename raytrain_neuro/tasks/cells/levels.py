"""Cells as the network sees them, and the sums over the training cells by which it is scaled and started."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from raytrain_neuro.data.batch import Batch, to_device
from raytrain_neuro.data.cells import CellInfo, modality_column
from raytrain_neuro.data.session import Session
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.messages import InputError, suggest

SCALED_TOTAL = 1e4
# The allocator keeps many freed chunks, so larger ones cost hundreds of megabytes and are no faster.
SUMMED_VALUES = 1 << 17
# A batch's estimates lean on the session's as if it had this many more cells, so a small batch has sound ones.
PRIOR_CELLS = 20


@dataclass(frozen=True)
class Measured:
    """One modality's (cells, features) `values`, and `visible`, which is 1 where the model may look and else 0."""

    values: torch.Tensor
    visible: torch.Tensor
    counts: bool

    @classmethod
    def whole(cls, values: torch.Tensor, counts: bool) -> "Measured":
        return cls(values, torch.ones_like(values), counts)

    def visible_total(self) -> torch.Tensor:
        """(cells, 1). Half a count stands in for none, so that no expected count is exactly zero."""
        return (self.values * self.visible).sum(1, keepdim=True).clamp_min(0.5)

    def visible_levels(self) -> torch.Tensor:
        """`levels` from the visible entries alone, with zero for the others."""
        shown = self.values * self.visible
        if not self.counts:
            return shown
        return torch.log1p(shown * (SCALED_TOTAL * self.visible.mean(1, keepdim=True) / self.visible_total()))

    def levels(self) -> torch.Tensor:
        """log1p of counts scaled to 10,000 a cell. Values that aren't counts stay as they are."""
        if not self.counts:
            return self.values
        return torch.log1p(self.values * (SCALED_TOTAL / self.values.sum(1, keepdim=True).clamp_min(0.5)))


def measurements(batch: Batch, hidden_share: float = 0.0) -> dict[str, Measured]:
    """Each modality that a batch has, with each entry hidden with the given probability."""
    measured = {}
    for name, about in CellInfo(batch.session.info).modalities.items():
        if (values := batch.tensors.get(modality_column(name))) is not None:
            measured[name] = Measured.whole(values.to(batch.dtype), about["counts"])
            if hidden_share:
                visible = batch.uniform(f"hidden {name}", values.shape[1]) >= hidden_share
                measured[name].visible.copy_(to_device(visible, batch.device))
    return measured


@dataclass(frozen=True)
class Cells:
    """`batches` has each cell's place in the session's list of batches."""

    session: Session
    modalities: dict[str, Measured]
    batches: torch.Tensor

    @classmethod
    def of(cls, batch: Batch, hidden_share: float = 0.0) -> "Cells":
        places = to_device(_batch_places(batch.session, batch.texts["batch"]), batch.device)
        return cls(batch.session, measurements(batch, hidden_share), places)

    @property
    def features(self) -> int:
        return sum(measured.values.shape[1] for measured in self.modalities.values())


def _batch_places(session: Session, labels: np.ndarray) -> np.ndarray:
    known = CellInfo(session.info).batches
    if unknown := sorted(set(labels.tolist()) - set(known)):
        raise InputError(f"Session {session.id} was trained with no batch {unknown[0]!r}. {suggest(unknown[0], known)}")
    return np.searchsorted(known, labels)


class FeatureSums(NamedTuple):
    """One modality's (batches, features) sums. `logs` and `log_squares` cover the positive levels."""

    cells: torch.Tensor
    shares: torch.Tensor
    nonzero: torch.Tensor
    levels: torch.Tensor
    squares: torch.Tensor
    logs: torch.Tensor
    log_squares: torch.Tensor

    @classmethod
    def of(cls, data: SessionData) -> dict[str, "FeatureSums"]:
        """By modality, in order."""
        return {name: cls(*torch.tensor(sums)) for name, sums in sorted(data.statistics().items())}

    def smoothed(self) -> "FeatureSums":
        """With PRIOR_CELLS of the session's average cell added to each batch."""
        weight = PRIOR_CELLS / self.cells.sum(0)
        return FeatureSums(*(values + weight * values.sum(0) for values in self))


def feature_sums(data: SessionData) -> dict[str, np.ndarray]:
    """For each modality, the fields of FeatureSums as one (fields, batches, features) array."""
    info = CellInfo(data.session.info)
    sums = {
        name: torch.zeros(len(FeatureSums._fields), len(info.batches), len(about["features"]), dtype=torch.float64)
        for name, about in info.modalities.items()
    }
    width = max(total.shape[-1] for total in sums.values())
    for chunk in data.chunks("train", size=max(1, SUMMED_VALUES // width)):
        places = torch.from_numpy(_batch_places(data.session, chunk["batch"]))
        for name, about in info.modalities.items():
            measured = Measured.whole(torch.from_numpy(chunk[modality_column(name)]).double(), about["counts"])
            levels = measured.levels()
            logs = levels.masked_fill(levels <= 0, 1).log()
            shares = measured.values / measured.visible_total()
            terms = (measured.visible, shares, (levels != 0).double(), levels, levels.square(), logs, logs.square())
            for total, term in zip(sums[name], terms, strict=True):
                total.index_add_(0, places, term)
    return {name: total.numpy() for name, total in sums.items()}


class Standardiser(nn.Module):
    """Centres and scales one modality's visible levels by the training cells."""

    centre: torch.Tensor
    spread: torch.Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(features))
        self.register_buffer("spread", torch.ones(features))

    def start(self, sums: Sequence[FeatureSums]) -> None:
        total = FeatureSums(*(torch.cat(parts).sum(0) for parts in zip(*sums, strict=True)))
        self.centre.copy_(mean := total.levels / total.cells)
        variance = (total.squares / total.cells - mean.square()).clamp_min(0)
        # Adding the typical variance keeps a rare feature's few counts from being blown up.
        self.spread.copy_(((variance + variance.mean()) / 2).sqrt().clamp_min(1e-6))

    def inputs(self, measured: Measured) -> torch.Tensor:
        # As in dropout, a hidden entry reads as average and the rest are scaled up.
        shown = measured.visible / measured.visible.mean(1, keepdim=True).clamp_min(1e-6)
        return ((measured.visible_levels() - self.centre) / self.spread * shown).to(self.centre.dtype)
