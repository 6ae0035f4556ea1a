"""Which entries are hidden and which are scored, in training and in the exam."""

import math
from bisect import bisect_right
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from raytrain_neuro.data.batch import Batch
from raytrain_neuro.data.seeds import keyed_generator
from raytrain_neuro.data.session import Session
from raytrain_neuro.messages import InputError
from raytrain_neuro.models.masked_batch import Mask
from raytrain_neuro.models.mtm import MODES
from raytrain_neuro.tasks.mtm.config import MaskingConfig, MtmExamConfig


def causal_bins(ratio: float, bins: int) -> int:
    # The small term keeps 0.29 x 100 from becoming 28.
    return max(1, math.floor(ratio * bins + 1e-9))


def own_mask(given: Any, batch: Batch) -> Mask:
    """From what a lab's masker returns: the entries to hide and score, alone or with a mode."""
    hidden, mode = given if isinstance(given, tuple) else (given, "neuron")
    hidden, shape = torch.as_tensor(hidden).cpu().numpy(), tuple(batch["counts"].shape)
    fits = hidden.ndim <= 3 and all(
        size in (1, full) for size, full in zip(hidden.shape[::-1], shape[::-1], strict=False)
    )
    if hidden.dtype != bool or not fits or mode not in MODES:
        raise InputError(
            f"masking.masker must return booleans that broadcast to {shape}, and perhaps one of {', '.join(MODES)}. "
            f"It returned {hidden.dtype} {hidden.shape} and {mode!r}."
        )
    return Mask(mode, hidden | np.zeros((1, 1, shape[2]), bool))


class Masker:
    """One session's masks."""

    def __init__(self, session: Session, exam: MtmExamConfig, training: MaskingConfig) -> None:
        labels = np.asarray(session.regions, dtype=str)
        self.session, self._exam, self._training = session, exam, training
        self._units, self._bins = len(labels), session.window or 1
        names = sorted(set(labels.tolist()))
        targets = [name for name in names if name and name not in exam.non_target_regions]
        self.regions = [np.flatnonzero(labels == name) for name in targets] if len(names) > 1 else []
        self.modes = MODES if self.regions else MODES[:2]
        weights = [getattr(training.weights, mode) for mode in self.modes]
        if not sum(weights):
            raise InputError(f"masking.weights: session {session.id} can use only {', '.join(self.modes)}.")
        # A uniform number's place among these picks the mode.
        self._thresholds = [*accumulate(weight / sum(weights) for weight in weights[:-1])]

    def draw(self, batch: Batch, *, autoregressive: bool = False) -> Mask:
        """A training mask. The mode and region belong to the whole batch, and the hidden units may."""
        config, shared = self._training, batch.shared_random("mask")
        mode = self.modes[bisect_right(self._thresholds, shared.random())]
        if mode == "causal":
            return self._forecasts(config.causal_ratio, shared) if autoregressive else self._causal(config.causal_ratio)
        region = None if mode == "neuron" else self.regions[shared.integers(len(self.regions))]
        units = np.arange(self._units) if region is None else region
        if mode == "inter_region":
            return self._hiding(mode, units)
        if not config.per_window:
            return self._hiding(mode, units[shared.random(len(units), np.float32) < config.ratio], within=region)
        drawn = shared.random((batch.whole_rows, 1, len(units)), np.float32) < config.ratio
        hidden = np.ones((len(batch), 1, self._units), bool)
        hidden[..., units] = drawn[batch.indices.start : batch.indices.start + len(batch)]
        return Mask(mode, hidden, region, within=region, empty=not drawn.any())

    def exam(self, *, complete: bool) -> list[Mask]:
        """Masks that score each entry at most once a mode. Complete ones score every unit and every region."""
        most = None if complete else self._exam.masks_per_mode
        return [mask for masks in self._exam_by_mode for mask in masks[:most]]

    @cached_property
    def _exam_by_mode(self) -> list[list[Mask]]:
        random = keyed_generator("exam masks", self._exam.seed, self.session.id)
        folds = round(1 / self._exam.ratio)

        def divide(units: np.ndarray) -> list[np.ndarray]:
            return [np.sort(fold) for fold in np.array_split(random.permutation(units), folds) if len(fold)]

        by_mode = [[self._hiding("neuron", fold) for fold in divide(np.arange(self._units))]]
        by_mode.append([self._causal(self._exam.causal_ratio)])
        if self.regions:
            # Large regions tend to come first: a sample of tiny ones would make a noisy score.
            sizes = np.array([len(region) for region in self.regions])
            order = random.choice(len(sizes), len(sizes), replace=False, p=sizes / sizes.sum())
            regions = [self.regions[index] for index in order]
            by_mode.append([self._hiding("inter_region", region) for region in regions])
            within = [(turn, region, fold) for region in regions for turn, fold in enumerate(divide(region))]
            within.sort(key=lambda entry: entry[0])
            by_mode.append([self._hiding("intra_region", fold, within=region) for _, region, fold in within])
        return by_mode

    def _hiding(self, mode: str, units: np.ndarray, within: np.ndarray | None = None) -> Mask:
        hidden = np.full((1, 1, self._units), within is not None)
        if within is not None:
            hidden[..., within] = False
        hidden[..., units] = True
        # One hidden region leaves out too little to pay for picking the rest.
        visible = None if mode == "inter_region" else np.flatnonzero(~hidden)
        return Mask(mode, hidden, units, within=visible, empty=not len(units))

    def _causal(self, ratio: float) -> Mask:
        first = self._bins - causal_bins(ratio, self._bins)
        hidden = np.zeros((1, self._bins, self._units), bool)
        hidden[:, first:] = True
        return Mask("causal", hidden, first_bin=first)

    def _forecasts(self, ratio: float, random: np.random.Generator) -> Mask:
        """Scores the later half of the window, where `_causal` scores only its end."""
        furthest = causal_bins(ratio, self._bins)
        first = max(furthest, self._bins // 2)
        if first >= self._bins:
            return self._causal(ratio)
        horizons = random.integers(1, furthest + 1, self._bins - first)
        return Mask("causal", np.zeros((1, 1, self._units), bool), first_bin=first, horizons=horizons)
