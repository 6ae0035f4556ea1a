"""Dropout on (windows, steps, features) with one mask a window, which draws far fewer random numbers."""

import torch
import torch.nn.functional as F


def _kept(values: torch.Tensor, share: float) -> torch.Tensor:
    return torch.bernoulli(values.detach()[:, :1], 1 - share)


def dropped(values: torch.Tensor, share: float) -> torch.Tensor:
    return values * _kept(values, share).div_(1 - share) if share else values


def add_dropped(base: torch.Tensor, branch: torch.Tensor, share: float, *, each_token: bool = False) -> torch.Tensor:
    """`base` plus `branch` under dropout. `each_token` makes it the usual kind, with a mask for every step."""
    if each_token or not share:
        return base + F.dropout(branch, share)
    return torch.addcmul(base, branch, _kept(branch, share), value=1 / (1 - share))
