"""Count and zero-inflated distributions that stay finite at extreme logits."""

from typing import Any, ClassVar

import torch
from torch import distributions
from torch.distributions import constraints
from torch.distributions.utils import broadcast_all
from torch.nn.functional import logsigmoid


class NB(distributions.NegativeBinomial):
    """The negative binomial, with mean `total_count * exp(logits)`. A larger `total_count` is closer to Poisson."""

    def __init__(self, total_count: torch.Tensor, logits: torch.Tensor, validate_args: bool | None = None) -> None:
        super().__init__(total_count, logits=logits, validate_args=validate_args)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "NB":
        return NB(self.total_count.expand(batch_shape), self.logits.expand(batch_shape), self._validate_args)


class ZeroInflated(distributions.Distribution):
    """Zero with probability `sigmoid(zero_logits)`, and otherwise a draw from `base`.

    With a continuous base, `log_prob` is a log-probability at zero and a log-density elsewhere.
    """

    arg_constraints: ClassVar = {"zero_logits": constraints.real}

    def __init__(
        self, zero_logits: torch.Tensor, base: distributions.Distribution, validate_args: bool | None = None
    ) -> None:
        shape = torch.broadcast_shapes(zero_logits.shape, base.batch_shape)
        self.zero_logits = zero_logits.expand(shape)
        self.base: Any = base if base.batch_shape == shape else base.expand(shape)
        super().__init__(shape, validate_args=validate_args)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "ZeroInflated":
        expanded = object.__new__(type(self))
        ZeroInflated.__init__(expanded, self.zero_logits.expand(batch_shape), self.base, self._validate_args)
        return expanded

    @property
    def mean(self) -> torch.Tensor:
        return torch.sigmoid(-self.zero_logits) * self.base.mean

    @property
    def variance(self) -> torch.Tensor:
        spread = self.base.variance + torch.sigmoid(self.zero_logits) * self.base.mean.square()
        return torch.sigmoid(-self.zero_logits) * spread

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> torch.Tensor:
        draws = self.base.sample(torch.Size(sample_shape))
        return draws.masked_fill(torch.rand_like(draws) < torch.sigmoid(self.zero_logits), 0)

    def log_prob(self, value: torch.Tensor) -> torch.Tensor:
        if self._validate_args:
            self._validate_sample(value)
        zero = value == 0
        log_zero, log_drawn = logsigmoid(self.zero_logits), logsigmoid(-self.zero_logits)
        if self.base.support.is_discrete:
            drawn = log_drawn + self.base.log_prob(value)
            return torch.where(zero, torch.logaddexp(log_zero, drawn), drawn)
        # The unused branch must be finite too, or its gradient is NaN.
        return torch.where(zero, log_zero, log_drawn + self.base.log_prob(value.masked_fill(zero, 1)))


class ZINB(ZeroInflated):
    """The zero-inflated negative binomial."""

    support = constraints.nonnegative_integer

    def __init__(
        self,
        zero_logits: torch.Tensor,
        total_count: torch.Tensor,
        logits: torch.Tensor,
        validate_args: bool | None = None,
    ) -> None:
        zero_logits, total_count, logits = broadcast_all(zero_logits, total_count, logits)
        super().__init__(zero_logits, NB(total_count, logits, validate_args), validate_args)


class ZIN(ZeroInflated):
    """The zero-inflated normal."""

    support = constraints.real

    def __init__(
        self, zero_logits: torch.Tensor, loc: torch.Tensor, scale: torch.Tensor, validate_args: bool | None = None
    ) -> None:
        zero_logits, loc, scale = broadcast_all(zero_logits, loc, scale)
        super().__init__(zero_logits, distributions.Normal(loc, scale, validate_args), validate_args)


class ZILN(ZeroInflated):
    """The zero-inflated log-normal. `loc` and `scale` are those of the logarithm."""

    support = constraints.nonnegative

    def __init__(
        self, zero_logits: torch.Tensor, loc: torch.Tensor, scale: torch.Tensor, validate_args: bool | None = None
    ) -> None:
        zero_logits, loc, scale = broadcast_all(zero_logits, loc, scale)
        super().__init__(zero_logits, distributions.LogNormal(loc, scale, validate_args), validate_args)
