"""Per-batch sums over the training cells, from which inputs are scaled and decoders start."""

from collections.abc import Mapping
from dataclasses import dataclass, fields

import numpy as np
import torch

from raytrain_neuro.data.cells.sessions import column_name
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.tasks.cells.cells import Measured, batch_places

# The allocator keeps many freed chunks, so larger ones cost hundreds of megabytes and are no faster.
CHUNK_VALUES = 1 << 17
# A batch's estimates lean on the session's as if it had this many more cells, so a small batch has sound ones.
PRIOR_CELLS = 20


@dataclass(frozen=True)
class FeatureSums:
    """One modality's (batches, features) sums. `logs` and `log_squares` cover the positive levels."""

    cells: torch.Tensor
    shares: torch.Tensor
    nonzero: torch.Tensor
    levels: torch.Tensor
    squares: torch.Tensor
    logs: torch.Tensor
    log_squares: torch.Tensor

    @classmethod
    def load(cls, statistics: Mapping[str, np.ndarray], modality: str) -> "FeatureSums":
        return cls(*torch.tensor(statistics[modality]))

    def smoothed(self) -> "FeatureSums":
        """With PRIOR_CELLS of the session's average cell added to each batch."""
        weight = PRIOR_CELLS / self.cells.sum(0)
        sums = (getattr(self, field.name) for field in fields(self))
        return FeatureSums(*(values + weight * values.sum(0) for values in sums))


def feature_sums(data: SessionData) -> dict[str, np.ndarray]:
    """For each modality, the fields of FeatureSums as one (fields, batches, features) array."""
    modalities, batches = data.session.info["modalities"], len(data.session.info["batches"])
    sums = {
        name: torch.zeros(len(fields(FeatureSums)), batches, len(about["features"]), dtype=torch.float64)
        for name, about in modalities.items()
    }
    width = max(total.shape[-1] for total in sums.values())
    for chunk in data.chunks("train", size=max(1, CHUNK_VALUES // width)):
        places = torch.from_numpy(batch_places(data.session, chunk["batch"].tolist()))
        for name, about in modalities.items():
            measured = Measured.whole(torch.from_numpy(chunk[column_name(name)]).double(), about["counts"])
            levels = measured.levels()
            logs = levels.masked_fill(levels <= 0, 1).log()
            shares = measured.values / measured.visible_total()
            terms = (measured.visible, shares, (levels != 0).double(), levels, levels.square(), logs, logs.square())
            for total, term in zip(sums[name], terms, strict=True):
                total.index_add_(0, places, term)
    return {name: total.numpy() for name, total in sums.items()}
