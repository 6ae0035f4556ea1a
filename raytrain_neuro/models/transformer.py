"""A pre-norm transformer's layer."""

import torch
import torch.nn.functional as F
from torch import nn

from raytrain_neuro.models.config import MtmModelConfig
from raytrain_neuro.models.dropout import add_dropped


class Layer(nn.Module):
    """Without attention, a bin knows of others only through the smoothing."""

    def __init__(self, config: MtmModelConfig) -> None:
        super().__init__()
        width = config.width
        self.heads = config.heads if config.body == "transformer" else 0
        self.dropout = config.dropout
        self.full_dropout = config.dropout_style == "token"
        # In this order, because a stored optimiser state goes by the order of the parameters.
        if self.heads:
            self.attention_norm = nn.LayerNorm(width)
        self.feedforward_norm = nn.LayerNorm(width)
        if self.heads:
            self.query_key_value, self.attention_out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, config.feedforward * width), nn.Linear(config.feedforward * width, width)
        ends = [self.attention_out, self.down] if self.heads else [self.down]
        with torch.no_grad():
            if config.start == "data":
                # Small branches let the readout use the principal components from the first step.
                for linear in ends:
                    linear.weight.mul_(0.1)
                    linear.bias.zero_()
            else:
                t_fixup = 0.67 * config.layers**-0.25
                if self.heads:
                    self.query_key_value.weight[2 * width :].mul_(t_fixup * 2**0.5)
                for linear in (self.up, *ends):
                    linear.weight.mul_(t_fixup)

    def forward(self, tokens: torch.Tensor, first: int = 0, *, causal: bool = False) -> torch.Tensor:
        """The tokens from `first` on. The earlier ones are only attended to. With `causal`, `first` must be 0."""
        share = self.dropout if self.training else 0.0
        kept = tokens[:, first:] if first else tokens
        if self.heads:
            branch = self.attend(tokens, first, causal, share if self.full_dropout else 0.0)
            kept = add_dropped(kept, branch, share, each_token=self.full_dropout)
        return add_dropped(kept, self.feed_forward(kept), share, each_token=self.full_dropout)

    def attend(self, tokens: torch.Tensor, first: int, causal: bool, dropout: float) -> torch.Tensor:
        windows, length, width = tokens.shape
        mixed = self.query_key_value(self.attention_norm(tokens)).view(windows, length, 3, self.heads, -1)
        query, key, value = (part.transpose(1, 2) for part in mixed.unbind(2))
        query = query[:, :, first:] if first else query
        attended = F.scaled_dot_product_attention(query, key, value, dropout_p=dropout, is_causal=causal)
        return self.attention_out(attended.transpose(1, 2).reshape(windows, -1, width))

    def feed_forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.down(F.gelu(self.up(self.feedforward_norm(tokens))))
