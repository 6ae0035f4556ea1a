"""Masked modelling with a scikit-learn regressor for each session and each of the exam's masks."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import nn

from raytrain_neuro.data.config import Section
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.decoding.linear import Examples, features_of, scaling_of, standardised
from raytrain_neuro.inference.ensemble import members_of
from raytrain_neuro.models.estimators import Estimators, fit_columns, only_or_all, predict_columns
from raytrain_neuro.models.masked_batch import Mask, MaskedBatch
from raytrain_neuro.models.statistics import ObservedCounts, even_sample
from raytrain_neuro.tasks.mtm.config import MtmConfig
from raytrain_neuro.tasks.mtm.reporting import exam_text
from raytrain_neuro.tasks.mtm.task import MtmTask
from raytrain_neuro.training.outputs import Methods
from raytrain_neuro.training.plugins import Plugin

# A regressor may predict no spikes, or fewer. Rates are held above this share of a unit's mean.
LEAST_RATE = 0.2


class FeaturesConfig(Section):
    """`smoothing` is in seconds."""

    smoothing: PositiveFloat = 0.06
    lags: PositiveInt = 3
    components: PositiveInt = 24
    max_rows: PositiveInt | None = None


class EstimatorConfig(MtmConfig):
    used: ClassVar[tuple[str, ...]] = ("data.*", "exam.*", "features.*", "train.seed", "train.tensorboard")
    features: FeaturesConfig = FeaturesConfig()
    own: Plugin = Plugin(use="")


def _visible(counts: torch.Tensor, mask: Mask) -> Examples:
    roots = (counts[:, : mask.first_bin] if mask.first_bin else counts[..., ~mask.hidden[0, 0]]).sqrt()
    return Examples(roots, torch.ones(roots.shape[:2]), roots)


def _features(fit: Mapping[str, Any], shown: Examples) -> torch.Tensor:
    if not shown.activity.shape[2]:  # A region of one unit has no other to show.
        return torch.zeros(*shown.activity.shape[:2], 1)
    return features_of(standardised(shown.activity, shown.recorded, **fit["scaling"]), shown.recorded, **fit["design"])


def _key(mask: Mask) -> tuple[Any, ...]:
    return mask.mode, *(() if mask.units is None else mask.units.tolist())


class MaskedEstimators(Estimators):
    def forward(self, masked: MaskedBatch) -> torch.Tensor:
        mask, fit = masked.mask, self.fits[masked.session][_key(masked.mask)]
        features = _features(fit, _visible(masked.counts.cpu().float(), mask))[:, -1 if mask.first_bin else 0 :]
        rates = torch.from_numpy(predict_columns(fit["estimators"], features.flatten(0, 1).numpy()))
        rates = rates.view(*features.shape[:2], -1).maximum(fit["least"])
        return rates.log().to(masked.counts).expand_as(masked.wanted(masked.counts))


class EstimatorTask(MtmTask):
    Config = EstimatorConfig
    config: EstimatorConfig

    def build_model(self) -> nn.Module:
        return MaskedEstimators()

    def fit(self, model: Estimators, data: SessionData) -> None:
        """A forecast is of the mean over the hidden bins, and is learnt from every earlier bin too."""
        config, session, train = self.config.features, data.session, ObservedCounts.of(even_sample(data, "train"))
        truths = train.counts if train.observed is None else train.counts.where(train.observed > 0, torch.nan)
        mean, fits = torch.from_numpy(data.statistics()["mean"]), model.fits.setdefault(session.index, {})
        for mask in self.exam_masks(session, complete=True):
            shown, units = _visible(train.counts, mask), slice(None) if mask.units is None else mask.units
            design = {"scale": config.smoothing / session.bin_size, "lags": config.lags, "causal": bool(mask.first_bin)}
            scaling = shown.activity.shape[2] and scaling_of(shown, config.components, session.bin_size)
            fit = fits[_key(mask)] = {"scaling": scaling, "design": design, "least": LEAST_RATE * mean[units]}
            ahead = truths.shape[1] - mask.first_bin
            wanted = truths[:, 1:].unfold(1, ahead, 1).mean(3) if mask.first_bin else truths[..., units]
            rows = [one.flatten(0, 1).numpy() for one in (_features(fit, shown), wanted)]
            step = -(-len(rows[0]) // (config.max_rows or len(rows[0])))
            fit["estimators"] = fit_columns(self.config.own, self.config.train.seed, *(one[::step] for one in rows))

    def methods(self) -> Methods:
        text = "We fitted a regressor for each session and mask, from smoothed square roots of the visible counts."
        return replace(super().methods(), text=f"{text} {exam_text(self.config)}")

    def fitted(self, model: nn.Module) -> Any:
        fits: Sequence[Any] = members_of(model)[0].fits
        return only_or_all(
            {one.id: [e for fit in fits[one.index].values() for e in fit["estimators"]] for one in self.sessions}
        )
