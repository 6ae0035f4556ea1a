"""How well a linear decoder reads `data.targets` from a model's outputs, and from the spikes themselves."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from raytrain_neuro.data.session import CARRIED, SPLITS, Split
from raytrain_neuro.data.spikes.autocorrelation import correlation_time
from raytrain_neuro.data.spikes.layout import shortest_trial
from raytrain_neuro.data.spikes.stretches import LEAST_TRAINING
from raytrain_neuro.data.splits import TEST, TRAIN
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.decoding.held_out import shifted_spikes
from raytrain_neuro.decoding.linear import Examples, Problem, fit_linear
from raytrain_neuro.decoding.null_test import ShiftTest
from raytrain_neuro.decoding.targets import over_targets, scores_of, targets_of
from raytrain_neuro.decoding.timeline import Row, Sampling, Timeline, distances, rows_of, timelines
from raytrain_neuro.inference.blending import joined
from raytrain_neuro.inference.predictor import Adapter, Predictor
from raytrain_neuro.models.statistics import SAMPLE_ENTRIES
from raytrain_neuro.training.outputs import LATENT_OUTPUTS

PIECE_BINS = 200


def _kept_apart(timeline: Timeline) -> Timeline:
    """Without the training samples within a correlation time of test ones, unless too few would be left.

    MtM's splits interleave, so a slow target could otherwise be read from drift.
    """
    reach = round(correlation_time(timeline.values) - 1)
    places, train = np.arange(len(timeline.times)), timeline.splits == TRAIN
    near = train & (distances(places, places[timeline.splits == TEST]) <= reach)
    return timeline[~near] if near.sum() <= (1 - LEAST_TRAINING) * train.sum() else timeline


class _Probe:
    """One target of one session. A trial's value is read from one length of every trial."""

    def __init__(self, predictor: Predictor, data: SessionData, name: str, timeline: Timeline) -> None:
        self._predictor, self._data, self._name, self._timeline = predictor, data, name, timeline
        named = predictor.task.output_layout(data.session).representations
        self._inputs = {f"{CARRIED}counts": "smoothed spikes"} | {one: one for one in named}
        self._target = targets_of(data.session)[name]
        self._sampling = Sampling(data.session, self._target)
        lengths = np.concatenate([data.extent(split).lengths for split in SPLITS])
        self._bins = shortest_trial(lengths) if self._target.per_trial else min(int(lengths.max()), PIECE_BINS)

    def results(self) -> dict[str, tuple[dict[str, float], tuple[np.ndarray, np.ndarray]]]:
        """By input: the scores of a decoder that is tuned on the validation split, and its timed estimates."""
        rows = [self._rows(split) for split in SPLITS]
        if not all(rows):
            return {}
        splits, found = list(map(self._examples, SPLITS, rows)), {}
        # As for a decoder, a signal's usual course can be read from a window's edges alone.
        shifts = [] if self._target.per_trial else shifted_spikes(self._data, rows[TEST])
        shifted = [self._examples("test", rows[TEST], one) for one in shifts]
        for source in splits[0]:
            train, val, test = (one[source] for one in splits)
            if all(one.truths.isfinite().all(-1).sum() > 1 for one in (train, val, test)):
                fit = fit_linear(Problem(self._target, train, val, self._sampling.bin_size))
                estimates = fit(test.activity, test.recorded)
                own = estimates - sum(fit(one[source].activity, test.recorded) / len(shifted) for one in shifted)
                by_bin = own[:, None].expand(-1, self._bins, -1) if self._target.per_trial else own
                by_row = by_bin[test.recorded > 0].split([row.bins for row in rows[TEST]])
                timed = self._sampling.take(rows[TEST], [one.numpy() for one in by_row])
                found[source] = scores_of(self._target, estimates, test.truths), timed
        return found

    def _rows(self, split: Split) -> list[Row]:
        """An even sample, so that memory doesn't grow with the recording."""
        step = self._data.row_edges(split)[-1] * len(self._data.session.unit_ids) // SAMPLE_ENTRIES + 1
        rows = rows_of(self._data, split)[::step]
        if self._target.per_trial:
            return [replace(row, bins=self._bins) for row in rows if row.bins >= self._bins]
        return rows

    def _truths(self, row: Row, split: Split) -> np.ndarray:
        truths = row.truths[self._name][: row.bins]
        if split != "train":
            return truths
        times = row.start + np.arange(row.bins) * self._sampling.bin_size * (not self._sampling.by_trial)
        kept = distances(times, self._timeline.times[self._timeline.splits == TRAIN]) < self._sampling.seconds
        return np.where(kept[:, None], truths, np.nan)

    def _examples(self, split: Split, rows: Sequence[Row], adapt: Adapter | None = None) -> dict[str, Examples]:
        def cut(values: np.ndarray, filler: float = 0) -> torch.Tensor:
            by_row = torch.from_numpy(values.astype(np.float32)).split([row.bins for row in rows])
            pieces = [piece for row in by_row for piece in row.split(self._bins)]
            return pad_sequence([*pieces, torch.zeros(self._bins, *values.shape[1:])], True, filler)[:-1]

        spans = np.array([[row.first_bin, row.first_bin + row.bins] for row in rows])
        made = joined(self._predictor.by_bin(self._data, split, spans, adapt=adapt))
        truths = cut(np.concatenate([self._truths(row, split) for row in rows]), np.nan)
        recorded = cut(np.ones(sum(row.bins for row in rows)))
        return {
            name: Examples(
                cut(made[key] if key in LATENT_OUTPUTS else np.sqrt(made[key], dtype=float)),
                recorded,
                truths[:, 0] if self._target.per_trial else truths,
            )
            for key, name in self._inputs.items()
            if key in made
        }


def probe_scores(predictor: Predictor, sessions: Sequence[SessionData]) -> dict[str, Any]:
    """`decoding` has each input's `scores`, `by_session` and `null` test. `decoding_result` says what is left out."""
    usable = [data for data in sessions if targets_of(data.session) and all(data.session.rows.values())]
    if not usable:
        return {}
    known = [{name: _kept_apart(one) for name, one in timelines(data).items()} for data in usable]
    null = ShiftTest([(data.session, [one]) for data, one in zip(usable, known, strict=True)], padded=False)
    if null.cannot_tell:
        return {"decoding_result": f"The targets aren't decoded from the outputs: {null.cannot_tell}."}
    found: dict[str, dict[str, dict[str, Any]]] = {}
    for data, own in zip(usable, known, strict=True):
        for name, timeline in own.items() if data.session.id not in null.left_out else ():
            for source, result in _Probe(predictor, data, name, timeline).results().items():
                found.setdefault(source, {}).setdefault(data.session.id, {})[name] = result
    document = {}
    for source, results in found.items():
        by_session = {s: over_targets({name: one[0] for name, one in own.items()}) for s, own in results.items()}
        names = dict.fromkeys(name for scores in by_session.values() for name in scores)
        document[source] = {
            "scores": {n: float(np.mean([one[n] for one in by_session.values() if n in one])) for n in names},
            "by_session": by_session,
            "null": null.results({s: {name: one[1] for name, one in own.items()} for s, own in results.items()}),
        }
    left_out = "".join(f"{session} is left out of the decoding, as {why}. " for session, why in null.left_out.items())
    return {"decoding": document, "decoding_result": left_out.strip()}
