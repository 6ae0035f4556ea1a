"""Scores of decoded behaviour. A true value of NaN is missing and left out, and an estimate of NaN spoils the score.

Each has a `d2`: the share of a constant guess's deviance that the estimates remove.
"""

import math

import torch

from raytrain_neuro.metrics.per_unit import ROUNDING
from raytrain_neuro.metrics.sums import SumMetric


class DecodingMetric(SumMetric):
    def scores(self) -> dict[str, float]:
        """Only those that the true values allow."""
        raise NotImplementedError

    def for_pooling(self, classes: int) -> dict[str, torch.Tensor]:
        """The states to add to other sessions', of so many classes in all. A session's own mean explains nothing."""
        raise NotImplementedError

    def compute(self) -> torch.Tensor:
        return torch.tensor(self.scores().get("d2", math.nan))


def _errors(estimates: torch.Tensor, truths: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """As (values, columns): the estimates and the truths with zero where those are missing, and where they aren't."""
    estimates, truths = (one.detach().double().flatten(0, -2) for one in (estimates, truths))
    known = truths.isfinite()
    return estimates.where(known, 0), truths.where(known, 0), known


class Regression(DecodingMetric):
    """R² as the mean over the columns that vary, and the mean distance where every column is known.

    >>> metric = Regression(columns=1)
    >>> metric.update(torch.tensor([[1.0], [3.0], [9.0]]), torch.tensor([[0.0], [4.0], [torch.nan]]))
    >>> metric.scores()
    {'d2': 0.75, 'r2': 0.75, 'distance': 1.0}
    """

    columns: torch.Tensor  # of entries, y, y² and squared errors
    distances: torch.Tensor  # their number and their sum

    def __init__(self, columns: int) -> None:
        super().__init__(columns=(4, columns), distances=(2,))

    def update(self, estimates: torch.Tensor, truths: torch.Tensor) -> None:
        estimates, truths, known = _errors(estimates, truths)
        squares, complete = (estimates - truths).square(), known.all(1)
        self.columns += torch.stack([known, truths, truths.square(), squares]).sum(1)
        self.distances += torch.stack([complete, squares.sum(1).sqrt() * complete]).sum(1)

    def _spread(self) -> torch.Tensor:
        entries, sums, squares, _ = self.columns
        spread = squares - sums.square() / entries.clamp_min(1)
        return spread * (spread > ROUNDING * squares)

    def for_pooling(self, classes: int) -> dict[str, torch.Tensor]:
        entries, sums, _, errors = self.columns
        return {"columns": torch.stack([entries, 0 * sums, self._spread(), errors]), "distances": self.distances}

    def scores(self) -> dict[str, float]:
        errors, spread = self.columns[3], self._spread()
        varied = spread > 0
        found = dict.fromkeys(("d2", "r2"), float((1 - errors / spread)[varied].mean())) if varied.any() else {}
        return found | ({"distance": float(self.distances[1] / self.distances[0])} if self.distances[0] else {})


class CircularError(DecodingMetric):
    """The mean absolute error in degrees, of angles that are given as a cosine and a sine each.

    >>> metric = CircularError(angles=1)
    >>> metric.update(torch.tensor([[0.0, 3.0]]), torch.tensor([[1.0, 0.0]]))
    >>> metric.scores()
    {'circular_error': 90.0}
    """

    sums: torch.Tensor  # of entries, cosines, sines, 1 - cos(error) and absolute errors

    def __init__(self, angles: int) -> None:
        super().__init__(sums=(5, angles))

    def update(self, estimates: torch.Tensor, truths: torch.Tensor) -> None:
        estimates, truths, known = _errors(estimates, truths)
        apart = torch.atan2(estimates[:, 1::2], estimates[:, ::2]) - torch.atan2(truths[:, 1::2], truths[:, ::2])
        errors = ((apart + math.pi) % (2 * math.pi) - math.pi).abs()
        self.sums += torch.stack([known[:, ::2], truths[:, ::2], truths[:, 1::2], 1 - errors.cos(), errors]).sum(1)

    def for_pooling(self, classes: int) -> dict[str, torch.Tensor]:
        entries, cosines, sines, deviance, errors = self.sums
        return {"sums": torch.stack([entries, cosines.hypot(sines), 0 * sines, deviance, errors])}

    def scores(self) -> dict[str, float]:
        entries, cosines, sines, deviance, errors = self.sums
        spread = entries - cosines.hypot(sines)
        varied = spread > 1e-6 * entries
        found = {"d2": float((1 - deviance / spread)[varied].mean())} if varied.any() else {}
        return found | ({"circular_error": math.degrees(errors.sum() / entries.sum())} if entries.any() else {})


class BalancedAccuracy(DecodingMetric):
    """The mean recall of the classes that occur, from probabilities and one-hot truths. Each weighs the same in `d2`.

    >>> metric = BalancedAccuracy(classes=2)
    >>> metric.update(torch.tensor([[0.9, 0.1]] * 3), torch.eye(2)[[0, 0, 1]])
    >>> metric.scores()["balanced_accuracy"]
    0.5
    """

    sums: torch.Tensor  # for each true class, of entries, hits and log losses

    def __init__(self, classes: int) -> None:
        super().__init__(sums=(3, classes))

    def update(self, estimates: torch.Tensor, truths: torch.Tensor) -> None:
        estimates, truths, _ = _errors(estimates, truths)
        losses = -truths * estimates.clamp_min(1e-7).log()
        guessed = estimates.argmax(1, keepdim=True) == torch.arange(truths.shape[1], device=truths.device)
        self.sums += torch.stack([truths, truths * guessed + 0 * losses, losses]).sum(1)

    def for_pooling(self, classes: int) -> dict[str, torch.Tensor]:
        entries, hits, losses = self.sums
        return {"sums": torch.stack([entries, hits, losses * math.log(classes, len(entries))])}

    def scores(self) -> dict[str, float]:
        entries, hits, losses = self.sums[:, self.sums[0] > 0]
        if not len(entries):
            return {}
        d2 = 1 - (losses / entries).mean() / math.log(self.sums.shape[1])
        return {"d2": float(d2), "balanced_accuracy": float((hits / entries).mean())}
