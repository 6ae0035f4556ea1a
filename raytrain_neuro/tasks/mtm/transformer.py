"""A bidirectional pre-norm transformer."""

import torch
import torch.nn.functional as F
from torch import nn

from raytrain_neuro.tasks.mtm.config import ModelConfig


class Layer(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width = config.width
        self.heads = config.heads
        self.dropout = config.dropout
        self.full_dropout = config.dropout_style == "token"
        self.attention_norm, self.feedforward_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query_key_value, self.attention_out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, config.feedforward * width), nn.Linear(config.feedforward * width, width)
        with torch.no_grad():
            if config.start == "data":
                # Small branches let the readout use the principal components from the first step.
                for linear in (self.attention_out, self.down):
                    linear.weight.mul_(0.1)
                    linear.bias.zero_()
            else:
                t_fixup = 0.67 * config.layers**-0.25
                self.query_key_value.weight[2 * width :].mul_(t_fixup * 2**0.5)
                for linear in (self.attention_out, self.up, self.down):
                    linear.weight.mul_(t_fixup)

    def forward(self, tokens: torch.Tensor, first: int = 0) -> torch.Tensor:
        """The tokens from `first` on. The earlier ones are only attended to."""
        windows, length, width = tokens.shape
        mixed = self.query_key_value(self.attention_norm(tokens)).view(windows, length, 3, self.heads, -1)
        query, key, value = (part.transpose(1, 2) for part in mixed.unbind(2))
        if first:
            query, tokens = query[:, :, first:], tokens[:, first:]
        dropout = self.dropout if self.training and self.full_dropout else 0.0
        attended = F.scaled_dot_product_attention(query, key, value, dropout_p=dropout)
        tokens = self._join(tokens, self.attention_out(attended.transpose(1, 2).reshape(windows, -1, width)))
        return self._join(tokens, self.down(F.gelu(self.up(self.feedforward_norm(tokens)))))

    def _join(self, tokens: torch.Tensor, branch: torch.Tensor) -> torch.Tensor:
        return tokens + drop(branch, self.dropout if self.training else 0.0, each_token=self.full_dropout)


def drop(tokens: torch.Tensor, share: float, *, each_token: bool) -> torch.Tensor:
    """Dropout on (windows, tokens, width). One mask a window draws far fewer random numbers."""
    if each_token or not share:
        return F.dropout(tokens, share)
    return tokens * F.dropout(tokens.new_ones(len(tokens), 1, tokens.shape[2]), share)
