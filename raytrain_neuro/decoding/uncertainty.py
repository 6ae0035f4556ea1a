"""A 90% interval round each decoded value, by split conformal prediction on the validation split.

Its width follows what went with large errors there: few spikes, an unsteady estimate, or an unusual one. The same
data with spikes taken away shows how far the errors grow in a quiet that the recording never had.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from raytrain_neuro.data.batch import Batch, to_device
from raytrain_neuro.data.seeds import keyed_generator
from raytrain_neuro.data.session import Session, Split
from raytrain_neuro.data.spikes import Target
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.decoding.estimates import targets_of
from raytrain_neuro.decoding.timeline import TargetRows
from raytrain_neuro.inference.predictor import Predictor, joined
from raytrain_neuro.messages import warn
from raytrain_neuro.models.statistics import gaussian
from raytrain_neuro.training.outputs import OutputLayout, Rows

COVERAGE = 0.9
# Seconds over which the spikes are counted: about now, and for long enough to tell a quiet from chance.
NOW, LATELY = 0.25, 2.0
# The shares of the spikes that are left, and the share of the validation data that counts as unusually quiet.
THINNINGS, QUIET = (0.0, 0.25, 0.5), 0.05
# The fitted log-widths are multiplied by whichever of these gives the narrowest intervals.
SHRINKAGES = (0.0, 0.25, 0.5, 0.75, 1.0)
# With fewer values, no interval can promise the coverage, and with under the second its width isn't fitted.
FEWEST_VALUES, FEWEST_TO_FIT = 9, 200
FEATURES = "features/"


def numeric_targets(session: Session) -> dict[str, Target]:
    """A class has its probabilities instead."""
    return {name: target for name, target in targets_of(session).items() if not target.classes}


def with_features(predictor: Predictor) -> Predictor:
    """It also gives (bins, 2 + columns) `features/TARGET`: the spikes now and lately, and how each estimate moves."""
    inner, task = predictor.task, copy.copy(predictor.task)

    def predict(model: Any, batch: Batch) -> dict[str, torch.Tensor]:
        outputs, counts = inner.predict(model, batch), batch["counts"]
        causal, bins = bool(inner.output_layout(batch.session).warm_up), counts.shape[1]
        now, lately = (
            gaussian(torch.arange(bins), bins, seconds / batch.session.bin_size, causal=causal).to(
                batch.device, batch.dtype
            )
            for seconds in (NOW, LATELY)
        )
        spikes = counts.to(batch.dtype).sum(2, keepdim=True)
        for name, target in numeric_targets(batch.session).items():
            estimates = outputs[f"decoded/{name}"].to(batch.dtype)
            moves = estimates.diff(dim=1, prepend=estimates[:, :1]).unflatten(2, (target.columns, -1)).norm(dim=3)
            outputs[FEATURES + name] = torch.cat([now @ spikes, lately @ spikes, now @ moves], 2)
        return outputs

    task.predict = predict  # type: ignore[method-assign]
    return Predictor(task, predictor.module)


@dataclass(frozen=True)
class Decoded:
    """One target's estimates, truths and features, with a row for each bin or trial."""

    target: Target
    estimates: np.ndarray
    truths: np.ndarray
    features: np.ndarray

    @property
    def errors(self) -> np.ndarray:
        """(rows, columns) in the target's units, and NaN where there is no truth."""
        if self.target.kind != "angle":
            return np.abs(self.estimates - self.truths)
        ours, true = (one[:, ::2] + 1j * one[:, 1::2] for one in (self.estimates, self.truths))
        return np.abs(np.angle(ours * true.conj())) * self.target.period / (2 * math.pi)


def decode_split(predictor: Predictor, data: SessionData, split: Split, share: float = 1.0) -> dict[str, Decoded]:
    """With a `share` of the spikes. The predictor is one `with_features`."""
    rows, random, targets = TargetRows.of(data, split), keyed_generator("thinning"), numeric_targets(data.session)

    def thinned(batch: Batch) -> Batch:
        counts = random.binomial(batch["counts"].cpu().numpy().astype(np.int64), share)
        batch["counts"] = to_device(counts.astype(np.float32), batch.device)
        return batch

    keys = [prefix + name for name in targets for prefix in ("decoded/", FEATURES)]
    made = predictor.by_bin(data, split, rows.spans, adapt=thinned if share < 1 else None)
    outputs, found = joined((bins, {key: one[key] for key in keys}) for bins, one in made), {}
    for name, target in targets.items():
        each = [outputs[f"decoded/{name}"], rows.truths(name), outputs[FEATURES + name]]
        each = [np.add.reduceat(one, rows.offsets) / rows.bins[:, None] for one in each] if target.per_trial else each
        found[name] = Decoded(target, *(one[np.isfinite(each[1]).all(1)].astype(np.float64) for one in each))
    return found


def _bound(scores: np.ndarray) -> np.ndarray:
    """For each column, what a new score stays under with the wanted probability."""
    return np.sort(scores, axis=0)[min(len(scores), math.ceil(COVERAGE * (len(scores) + 1))) - 1]


def _ridge(regressors: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each column: (columns, rows, regressors) and (columns, rows, 1) give (columns, regressors, 1)."""
    centred = (regressors - regressors.mean(1, keepdims=True)).transpose(0, 2, 1)
    penalty = 1e-3 * centred.shape[2] * np.eye(centred.shape[1])
    return np.linalg.solve(centred @ centred.transpose(0, 2, 1) + penalty, centred @ values)


class Calibration:
    """From one target's validation data, and the same with each of the `THINNINGS`."""

    def __init__(self, val: Decoded, thinned: Sequence[Decoded]) -> None:
        self._target, errors = val.target, val.errors
        self._usual = val.features.mean(0) + 1e-9
        self._centre, self._spread = val.estimates.mean(0), val.estimates.std(0) + 1e-9
        regressors = self._regressors(val.estimates, val.features)
        self._means, self._range = (
            regressors.mean(1, keepdims=True),
            np.quantile(regressors, [0.01, 0.99], 1, keepdims=True),
        )
        regressors = regressors.clip(*self._range) - self._means
        logs = np.log(errors + 0.25 * errors.mean(0) + 1e-9).T[..., None]
        self._weights, half = _ridge(regressors, logs), len(errors) // 2
        # Each half is predicted from the other, or a short split's luck would be taken for a rule.
        early, late = slice(half), slice(half, None)
        each = [
            regressors[:, one] @ _ridge(regressors[:, other], logs[:, other])
            for one, other in ((early, late), (late, early))
        ]
        fitted = np.concatenate(each, 1)[..., 0].T
        shrinkages = np.array(SHRINKAGES if len(errors) >= FEWEST_TO_FIT and not val.target.per_trial else [0.0])
        widths = [(scales := np.exp(one * fitted)).mean(0) * _bound(errors / scales) for one in shrinkages]
        self._weights *= shrinkages[np.argmin(widths, 0), None, None]

        def bound(one: Decoded) -> np.ndarray:
            return _bound(one.errors / self._scales(one.estimates, one.features))

        quiet = np.quantile(val.features[:, 1], QUIET) + 1e-9
        levels = [(share * self._usual[1], bound(one)) for share, one in zip(THINNINGS, thinned, strict=True)]
        levels = [(spikes, np.maximum(one, bound(val))) for spikes, one in levels if spikes < quiet]
        self._spikes, self._bounds = map(np.array, zip(*levels, (quiet, bound(val)), strict=True))

    def _regressors(self, estimates: np.ndarray, features: np.ndarray) -> np.ndarray:
        """(columns, rows, regressors). An angle's cosine and sine shrink towards zero where the decoder is unsure."""
        logs = np.log(features / self._usual + 0.1)
        if self._target.kind == "angle":
            own = [np.log(1.02 - np.hypot(estimates[:, ::2], estimates[:, 1::2]).clip(max=1))]
        else:
            apart = np.abs(estimates - self._centre) / self._spread
            own = [np.log1p(apart), np.log1p(apart.mean(1, keepdims=True))]
        each = [logs[:, :1], logs[:, 2:], logs[:, 2:].mean(1, keepdims=True), *own]
        return np.stack(np.broadcast_arrays(*each), 2).transpose(1, 0, 2)

    def _scales(self, estimates: np.ndarray, features: np.ndarray) -> np.ndarray:
        regressors = self._regressors(estimates, features).clip(*self._range) - self._means
        return np.asarray(np.exp(regressors @ self._weights)[..., 0].T)

    def half_widths(self, estimates: np.ndarray, features: np.ndarray) -> np.ndarray:
        bounds = np.column_stack([np.interp(features[:, 1], self._spikes, one) for one in self._bounds.T])
        return np.asarray((bounds * self._scales(estimates, features)).clip(max=self._target.period / 2 or None))


def calibrations(predictor: Predictor, data: SessionData) -> dict[str, Calibration]:
    """For the targets that have enough validation data. The predictor is one `with_features`."""
    if not (numeric_targets(data.session) and data.session.rows["val"]):
        return {}
    val, *thinned = (decode_split(predictor, data, "val", share) for share in (1.0, *THINNINGS))
    enough = [name for name, one in val.items() if len(one.truths) >= FEWEST_VALUES and np.isfinite(one.errors).all()]
    train = TargetRows.of(data, "train")
    for (
        name
    ) in enough:  # Without spikes the truth could be anywhere, and a short validation split may stay in one place.
        truths = (truths := train.truths(name))[np.isfinite(truths).all(1)]
        spread = np.linspace(0, len(truths) - 1, len(val[name].truths)).astype(int)
        thinned[0][name] = replace(thinned[0][name], truths=truths[spread])
    return {name: Calibration(val[name], [one[name] for one in thinned]) for name in enough}


def coverage_sums(predictor: Predictor, data: SessionData) -> dict[str, np.ndarray]:
    """By target, on the test split: the number of values, of those inside their interval, and the sum of widths."""
    found, predictor = {}, with_features(predictor)
    if fitted := calibrations(predictor, data):
        for name, test in decode_split(predictor, data, "test").items():
            if name in fitted:
                half = fitted[name].half_widths(test.estimates, test.features)
                found[name] = np.array([half.size, np.sum(test.errors <= half), 2 * half.sum()])
    return found


def with_intervals(predictor: Predictor, sessions: Sequence[SessionData]) -> Predictor:
    """It also gives `low/TARGET` and `high/TARGET`. Each session is calibrated when it is first asked for."""
    inner, prepared = with_features(predictor), {data.session.id: data for data in sessions}
    task = copy.copy(inner.task)

    @cache
    def fitted(session: str) -> dict[str, Calibration]:
        found = calibrations(inner, prepared[session])
        for name in numeric_targets(prepared[session].session).keys() - found.keys():
            warn(f"{session}: {name} gets no intervals, since those need {FEWEST_VALUES} validation trials or bins.")
        return found

    def finish(session: Session, layout: OutputLayout, rows: Rows) -> Rows:
        finished = layout.finish({name: one for name, one in rows.items() if not name.startswith(FEATURES)})
        for name, calibration in fitted(session.id).items():
            if (features := rows.get(FEATURES + name)) is not None:
                estimates, centres = rows[f"decoded/{name}"], finished[f"decoded/{name}"]
                half = calibration.half_widths(*(one.reshape(-1, one.shape[-1]) for one in (estimates, features)))
                half = half.reshape(centres.shape).astype(centres.dtype)
                finished |= {f"low/{name}": centres - half, f"high/{name}": centres + half}
        return finished

    def output_layout(session: Session) -> OutputLayout:
        layout, targets = inner.task.output_layout(session), numeric_targets(session)
        ends = {f"{end}/{name}": target.unit for name, target in targets.items() for end in ("low", "high")}
        return replace(
            layout,
            by_trial=[*layout.by_trial, *(FEATURES + name for name, target in targets.items() if target.per_trial)],
            numbered=[*layout.numbered, *ends],
            units={**layout.units, **ends},
            finish=partial(finish, session, layout),
        )

    task.output_layout = output_layout  # type: ignore[method-assign]
    return Predictor(task, predictor.module)
