"""An MtM network as a decoder's first stage."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from raytrain_neuro.data.session import Session
from raytrain_neuro.models.config import MtmModelConfig
from raytrain_neuro.models.masked_batch import Mask, MaskedBatch
from raytrain_neuro.models.mtm import MtmModel
from raytrain_neuro.tasks.decode.config import EncoderConfig

# Gradual unfreezing frees the last layer at the first of these shares of the steps, and everything at the second.
UNFREEZING = (0.2, 0.6)


def encoder_sessions(sessions: Sequence[Session], config: EncoderConfig) -> list[Session]:
    return [session.model_copy(update={"window": config.window}) for session in sessions]


class Encoder(nn.Module):
    def __init__(self, config: EncoderConfig, sessions: Sequence[Session]) -> None:
        super().__init__()
        self._window = config.window
        self.network = MtmModel(MtmModelConfig(**config.model or {}), encoder_sessions(sessions, config))
        self.features = self.network.config.width

    def forward(self, counts: torch.Tensor, session: int, hidden: np.ndarray) -> torch.Tensor:
        """(windows, bins, features) latents, an MtM window at a time. `hidden` is (windows or 1, 1, units)."""
        windows, bins, units = counts.shape
        length = min(bins, self._window)
        pieces = F.pad(counts, (0, 0, 0, -bins % length)).reshape(-1, length, units)
        mask = Mask("neuron", hidden.repeat(len(pieces) // windows, 0) if len(hidden) > 1 else hidden)
        return self.network.latents(MaskedBatch(session, pieces, mask)).reshape(windows, -1, self.features)[:, :bins]

    def stages(self) -> list[tuple[float, list[nn.Parameter]]]:
        """The parameters that train, from the last layer back, each with the progress at which they are unfrozen."""
        groups = [list(layer.parameters()) for layer in self.network.layers[::-1]]
        groups.append([one for name, one in self.network.named_parameters() if not name.startswith("layers.")])
        shares = np.linspace(*UNFREEZING, len(groups)).tolist()
        return [
            (share, [one for one in group if one.requires_grad]) for share, group in zip(shares, groups, strict=True)
        ]
