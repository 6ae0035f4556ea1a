"""Decodes and scores a session's test split as `predict` would decode it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import torch

from raytrain_neuro.data.batch import Batch, to_device
from raytrain_neuro.data.session import Session
from raytrain_neuro.data.spikes.targets import Target
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.decoding.results import SessionResult
from raytrain_neuro.decoding.targets import new_metric, output_name, targets_of
from raytrain_neuro.decoding.timeline import Row, Sampling, rows_of
from raytrain_neuro.inference.blending import joined
from raytrain_neuro.inference.predictor import Adapter, Predictor
from raytrain_neuro.metrics.sums import MetricState, SessionMetrics
from raytrain_neuro.models.statistics import SAMPLE_ENTRIES
from raytrain_neuro.training.outputs import Rows

SPIKE_SHIFTS = 8


def shifted_spikes(data: SessionData, rows: Sequence[Row]) -> list[Callable[[Batch], Batch]]:
    """Each gives a batch of the test split the spikes of another time in it, and leaves its edges and padding alone."""
    edges, pool = data.row_edges("test"), list[np.ndarray]()
    for row in rows:
        if sum(one.size for one in pool) < SAMPLE_ENTRIES:
            pool.append(data.gather_across("test", np.array([row.first_bin]), row.bins)["counts"][0])
    counts = np.concatenate(pool)

    def shift(bins: int, batch: Batch) -> Batch:
        places = (edges[batch.piece.rows] + batch.piece.offsets + bins)[:, None] + np.arange(batch["counts"].shape[1])
        batch["counts"] = to_device(counts[places % len(counts)], batch.device)
        return batch

    # Steps of the golden ratio fall in line with no length of trial.
    return [partial(shift, int(len(counts) * number * 0.618034)) for number in range(1, SPIKE_SHIFTS + 1)]


def decoded_result(predictor: Predictor, data: SessionData, blocks: int) -> SessionResult:
    """A network can learn a signal's usual course from where its windows start and end, with no help from the spikes.

    What it gives for shifted spikes is therefore scored too, and is taken off the estimates for the null test.
    """
    targets, rows = targets_of(data.session), rows_of(data, "test")
    spans, ends = (
        np.array([[row.first_bin, row.first_bin + row.bins] for row in rows]),
        np.cumsum([row.bins for row in rows]),
    )

    def decode(adapt: Adapter | None = None) -> Rows:
        keys = {name: output_name(name, target) for name, target in targets.items()}
        made = predictor.by_bin(data, "test", spans, adapt=adapt)
        return joined((bins, {name: one[key] for name, key in keys.items()}) for bins, one in made)

    def sums(estimates: Rows) -> list[MetricState]:
        return _block_sums(
            data.session, rows, {name: np.split(one, ends[:-1]) for name, one in estimates.items()}, blocks
        )

    estimates, unaided = decode(), None
    signals = [name for name, target in targets.items() if not target.per_trial]
    if signals and isinstance(predictor.module, torch.nn.Module):
        each = [decode(one) for one in shifted_spikes(data, rows)]
        unaided = {name: np.mean([one[name] for one in each], axis=0) for name in targets}
    timed = {}
    for name, target in targets.items():
        by_row = np.split(estimates[name] - (unaided[name] if unaided and name in signals else 0), ends[:-1])
        timed[name] = Sampling(data.session, target).take(rows, [_per_trial(one, target) for one in by_row])
    return SessionResult(sums(estimates), timed, sums(unaided) if unaided else ())


def _per_trial(values: np.ndarray, target: Target) -> np.ndarray:
    """A trial's value is the mean over its bins."""
    return np.broadcast_to(values.mean(0), values.shape) if target.per_trial else values


def _block_sums(
    session: Session, rows: Sequence[Row], estimates: Mapping[str, list[np.ndarray]], blocks: int
) -> list[MetricState]:
    """What the targets' metrics see in each block, from each row's estimates. A trial stays in one block."""
    targets = targets_of(session)
    whole_rows = session.spikes.trials or any(target.per_trial for target in targets.values())
    labelled = np.flatnonzero(np.concatenate([np.isfinite(np.hstack([*row.truths.values()])).any(1) for row in rows]))
    sums = []
    for name, target in targets.items():
        sides = estimates[name], [row.truths[name] for row in rows]
        scored = [[_per_trial(one, target)[: 1 if target.per_trial else None] for one in side] for side in sides]
        firsts = np.cumsum([0, *map(len, scored[0])])
        firsts = firsts if whole_rows else np.r_[labelled, firsts[-1]]
        parts = max(1, min(blocks, len(firsts) - 1))
        cuts = firsts[np.arange(1, parts) * (len(firsts) - 1) // parts].tolist()
        each = []
        for block in zip(*(torch.from_numpy(np.concatenate(side)).tensor_split(cuts) for side in scored), strict=True):
            (metric := new_metric(target)).update(*block)
            each.append(SessionMetrics({name: metric}).state().sums)
        sums.append(torch.stack(each))
    return list(map(MetricState, torch.cat(sums, dim=1)))
