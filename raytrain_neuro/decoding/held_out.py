"""Decodes the test split's targets: with a decoder as `predict` would, or with a linear probe of a model's outputs.

A network can learn a signal's usual course from where its windows start and end, with no help from the spikes. So what
it gives for spikes from another time is taken off the estimates that go to the null test.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from raytrain_neuro.data.batch import Batch, to_device
from raytrain_neuro.data.session import CARRIED, SPLITS, Session, Split
from raytrain_neuro.data.spikes import LEAST_TRAINING, correlation_time, shortest_trial
from raytrain_neuro.data.splits import TEST, TRAIN
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.decoding.estimates import mean_scores, new_metric, output_name, over_targets, scores_of, targets_of
from raytrain_neuro.decoding.linear import DecodingProblem, Examples, fit_linear
from raytrain_neuro.decoding.null_test import ShiftTest, TimedEstimates
from raytrain_neuro.decoding.timeline import Sampling, TargetRows, Timeline, distances, timelines
from raytrain_neuro.inference.predictor import Adapter, Predictor, joined
from raytrain_neuro.metrics.sums import MetricState, packed_sums
from raytrain_neuro.models.statistics import SAMPLE_ENTRIES
from raytrain_neuro.training.outputs import LATENT_OUTPUTS, Rows

SPIKE_SHIFTS = 8
# With fewer rows, their mean course is too noisy to take off.
FEWEST_COURSES = 8
# A probe reads a signal from windows of at most so many bins.
PROBE_BINS = 200


@dataclass(frozen=True)
class SessionResult:
    """One model on one session.

    Attributes:
        blocks: What the metrics saw in each block of consecutive samples.
        shifted: The same for a decoder's outputs with the spikes shifted in time, where those count as chance.
        coverage: By target, the `coverage_sums` of a decoder's intervals.
    """

    blocks: Sequence[MetricState]
    estimates: TimedEstimates = field(default_factory=dict)
    shifted: Sequence[MetricState] = ()
    coverage: Mapping[str, np.ndarray] = field(default_factory=dict)


def _spike_shifts(data: SessionData, rows: TargetRows) -> list[Adapter]:
    """Each gives a batch of the test split the spikes of another time in it, and leaves its edges and padding alone."""
    edges, pool = data.row_edges("test"), rows[rows.offsets * len(data.session.unit_ids) < SAMPLE_ENTRIES]
    spans = zip(pool.firsts[:, None], pool.bins.tolist(), strict=True)
    counts = np.concatenate([data.gather_across("test", first, bins)["counts"][0] for first, bins in spans])

    def shift(bins: int, batch: Batch) -> Batch:
        places = (edges[batch.indices.rows] + batch.indices.offsets + bins)[:, None] + np.arange(
            batch["counts"].shape[1]
        )
        batch["counts"] = to_device(counts[places % len(counts)], batch.device)
        return batch

    # Steps of the golden ratio fall in line with no length of trial.
    return [partial(shift, int(len(counts) * number * 0.618034)) for number in range(1, SPIKE_SHIFTS + 1)]


def decoded_result(
    predictor: Predictor, data: SessionData, blocks: int, rows: TargetRows | None = None
) -> SessionResult:
    """Of a decoder or one of its baselines, on the test split or on some of its `rows`."""
    targets, rows = targets_of(data.session), rows or TargetRows.of(data, "test")

    def decode(adapt: Adapter | None = None) -> Rows:
        keys = {name: output_name(name, target) for name, target in targets.items()}
        made = predictor.by_bin(data, "test", rows.spans, adapt=adapt)
        found = joined((bins, {name: one[key] for name, key in keys.items()}) for bins, one in made)
        for name in (name for name, target in targets.items() if target.per_trial):  # The mean over a trial's bins.
            found[name] = (np.add.reduceat(found[name], rows.offsets) / rows.bins[:, None]).repeat(rows.bins, 0)
        return found

    estimates, unaided = decode(), {}
    if isinstance(predictor.module, torch.nn.Module) and not all(target.per_trial for target in targets.values()):
        each = [decode(shift) for shift in _spike_shifts(data, rows)]
        unaided = {name: np.mean([one[name] for one in each], axis=0) for name in targets}
    return _session_result(data.session, rows, blocks, estimates, unaided)


def predicted_result(session: Session, rows: TargetRows, estimates: Rows, blocks: int) -> SessionResult:
    """Of predictions alone. The other rows' mean at the same place stands in for the output for shifted spikes."""
    places, unaided = rows.places(), {}
    if len(rows.bins) >= FEWEST_COURSES and not all(target.per_trial for target in targets_of(session).values()):
        others = np.bincount(places)[places, None] - 1
        for name, own in estimates.items():
            np.add.at(sums := np.zeros((rows.bins.max(), own.shape[1])), places, own)
            unaided[name] = np.where(others > 0, (sums[places] - own) / others.clip(1), own.mean(0))
    return _session_result(session, rows, blocks, estimates, unaided)


def _session_result(session: Session, rows: TargetRows, blocks: int, estimates: Rows, unaided: Rows) -> SessionResult:
    timed = {}
    for name, target in targets_of(session).items():
        own = estimates[name] - (0 if target.per_trial else unaided.get(name, 0))
        timed[name] = Sampling(session, target).take(rows, own)
    states = partial(_block_states, session, rows, blocks)
    return SessionResult(list(states(estimates)), timed, list(states(unaided)) if unaided else ())


def _block_states(session: Session, rows: TargetRows, blocks: int, estimates: Rows) -> Iterator[MetricState]:
    """What the targets' metrics see in each block. A trial stays in one block, and its value counts once."""
    targets = targets_of(session)
    truths = {name: rows.truths(name) for name in targets}
    by_trial = [name for name, target in targets.items() if target.per_trial]
    for name in by_trial:
        truths[name] = np.where(rows.places()[:, None] == 0, truths[name], np.nan)
    labelled = np.flatnonzero(np.isfinite(np.hstack(list(truths.values()))).any(1))
    starts = rows.offsets if by_trial or session.spikes.trials else labelled
    blocks = max(1, min(blocks, len(starts)))
    for start, stop in itertools.pairwise([0, *starts[np.arange(1, blocks) * len(starts) // blocks], None]):
        metrics = {name: new_metric(target) for name, target in targets.items()}
        for name, metric in metrics.items():
            metric.update(torch.from_numpy(estimates[name][start:stop]), torch.from_numpy(truths[name][start:stop]))
        yield MetricState(packed_sums(metrics.values()))


def _kept_apart(timeline: Timeline) -> Timeline:
    """Without the training samples within a correlation time of test ones, unless too few would be left.

    MtM's splits interleave, so a slow target could otherwise be read from drift.
    """
    reach = round(correlation_time(timeline.values) - 1)
    places, train = np.arange(len(timeline.times)), timeline.splits == TRAIN
    near = train & (distances(places, places[timeline.splits == TEST]) <= reach)
    return timeline[~near] if near.sum() <= (1 - LEAST_TRAINING) * train.sum() else timeline


def _probe(predictor: Predictor, data: SessionData, name: str, timeline: Timeline) -> Iterator[tuple[str, Any, Any]]:
    """For one target, each input's name, and the scores and timed estimates of a decoder tuned on validation data."""
    session, target = data.session, targets_of(data.session)[name]
    sampling, lengths = Sampling(session, target), np.concatenate([data.extent(split).lengths for split in SPLITS])
    bins = shortest_trial(lengths) if target.per_trial else min(int(lengths.max()), PROBE_BINS)
    named = predictor.task.output_layout(session).representations
    inputs = {f"{CARRIED}counts": "smoothed spikes"} | {one: one for one in named}

    def sampled(split: Split) -> TargetRows:
        """Evenly, so that memory doesn't grow with the recording. A trial's value is read from one length of each."""
        rows = TargetRows.of(data, split)[:: data.row_edges(split)[-1] * len(session.unit_ids) // SAMPLE_ENTRIES + 1]
        return replace(rows, bins=rows.bins.clip(max=bins))[rows.bins >= bins] if target.per_trial else rows

    rows = {split: sampled(split) for split in SPLITS}
    if not all(len(one.bins) for one in rows.values()):
        return

    def examples(split: Split, adapt: Adapter | None = None) -> dict[str, Examples]:
        own, truths = rows[split], rows[split].truths(name)

        def windows(values: np.ndarray, filler: float = 0) -> torch.Tensor:
            by_row = torch.from_numpy(values.astype(np.float32)).split(own.bins.tolist())
            cut = [window for row in by_row for window in row.split(bins)]
            return pad_sequence([*cut, torch.zeros(bins, *values.shape[1:])], True, filler)[:-1]

        if split == "train":  # Only where the timeline has kept it.
            times = own.starts.repeat(own.bins) + own.places() * session.bin_size * (not sampling.by_trial)
            kept = distances(times, timeline.times[timeline.splits == TRAIN]) < sampling.seconds
            truths = np.where(kept[:, None], truths, np.nan)
        recorded, labels = windows(np.ones(len(truths))), windows(truths, np.nan)
        labels = labels[:, 0] if target.per_trial else labels
        made = joined(predictor.by_bin(data, split, own.spans, adapt=adapt))
        found = (key for key in inputs if key in made)
        activity = {key: made[key] if key in LATENT_OUTPUTS else np.sqrt(made[key], dtype=float) for key in found}
        return {inputs[key]: Examples(windows(one), recorded, labels) for key, one in activity.items()}

    splits = list(map(examples, SPLITS))
    shifted = [] if target.per_trial else [examples("test", shift) for shift in _spike_shifts(data, rows["test"])]
    for source in splits[0]:
        train, val, test = (one[source] for one in splits)
        if all(one.truths.isfinite().all(-1).sum() > 1 for one in (train, val, test)):
            fit = fit_linear(DecodingProblem(target, train, val, session.bin_size))
            estimates = fit(test.activity, test.recorded)
            own = estimates - sum(fit(one[source].activity, test.recorded) / len(shifted) for one in shifted)
            by_bin = (own[:, None].expand(-1, bins, -1) if target.per_trial else own)[test.recorded > 0]
            yield source, scores_of(target, estimates, test.truths), sampling.take(rows["test"], by_bin.numpy())


def probe_scores(predictor: Predictor, sessions: Sequence[SessionData]) -> dict[str, Any]:
    """How well a linear decoder reads `data.targets` from a model's outputs, and from the spikes themselves.

    `decoding` has each input's `scores`, `by_session` and `null` test. `decoding_result` says what is left out.
    """
    usable = [data for data in sessions if targets_of(data.session) and all(data.session.rows.values())]
    if not usable:
        return {}
    known = [(data, {name: _kept_apart(one) for name, one in timelines(data).items()}) for data in usable]
    null = ShiftTest([(data.session, [own]) for data, own in known], padded=False)
    if null.cannot_tell:
        return {"decoding_result": f"The targets aren't decoded from the outputs: {null.cannot_tell}."}
    scores: dict[str, Any] = {}  # Both are by input, session and target.
    estimates: dict[str, Any] = {}
    for data, own in known:
        for name, timeline in own.items() if data.session.id not in null.left_out else ():
            for source, score, timed in _probe(predictor, data, name, timeline):
                scores.setdefault(source, {}).setdefault(data.session.id, {})[name] = score
                estimates.setdefault(source, {}).setdefault(data.session.id, {})[name] = timed
    document = {}
    for source, found in scores.items():
        by_session = {session: over_targets(by_target) for session, by_target in found.items()}
        overall = mean_scores(list(by_session.values()))
        document[source] = {"scores": overall, "by_session": by_session, "null": null.results(estimates[source])}
    left_out = " ".join(f"{session} is left out of the decoding, as {why}." for session, why in null.left_out.items())
    return {"decoding": document, "decoding_result": left_out}
