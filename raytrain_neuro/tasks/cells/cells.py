"""Some cells of one session, as the network sees them."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from raytrain_neuro.data.batch import Batch, to_device
from raytrain_neuro.data.cells.sessions import column_name
from raytrain_neuro.data.session import Session
from raytrain_neuro.messages import InputError, suggest

SCALED_TOTAL = 1e4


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


@dataclass(frozen=True)
class Cells:
    """`batches` has each cell's place in the session's list of batches."""

    session: Session
    modalities: dict[str, Measured]
    batches: torch.Tensor

    @classmethod
    def of(cls, batch: Batch, hidden_share: float = 0.0) -> "Cells":
        places = to_device(batch_places(batch.session, batch.texts["batch"].tolist()), batch.device)
        return cls(batch.session, measurements(batch, hidden_share), places)


def measurements(batch: Batch, hidden_share: float = 0.0) -> dict[str, Measured]:
    """Each modality of a batch, with each entry hidden with the given probability."""
    measured = {}
    for name, about in batch.session.info["modalities"].items():
        values = batch[column_name(name)].to(batch.dtype)
        if hidden_share:
            visible = to_device(batch.uniform(f"hidden {name}", values.shape[1]) >= hidden_share, batch.device)
            measured[name] = Measured(values, visible.to(batch.dtype), about["counts"])
        else:
            measured[name] = Measured.whole(values, about["counts"])
    return measured


def batch_places(session: Session, labels: Sequence[str]) -> np.ndarray:
    places = {label: place for place, label in enumerate(session.info["batches"])}
    if unknown := sorted(set(labels) - places.keys()):
        raise InputError(
            f"Session {session.id} was trained with no batch {unknown[0]!r}. {suggest(unknown[0], places)}"
        )
    return np.array([places[label] for label in labels], np.int64)


def panel_key(modalities: Mapping[str, Mapping[str, object]]) -> str:
    """The same for sessions that measure the same features, and that so share a latent space."""
    panel = sorted((name, about["features"], about["counts"]) for name, about in modalities.items())
    return hashlib.sha256(json.dumps(panel).encode()).hexdigest()[:12]
