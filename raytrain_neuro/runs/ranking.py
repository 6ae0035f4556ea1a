"""Ranks trials, and widens a range whose edge keeps winning. Both follow from the records alone."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import fmean

from raytrain_neuro.config.space import Dimension, Space
from raytrain_neuro.runs.records import TrialRecord
from raytrain_neuro.training.config import Objective

# Once so many trials have ended, an edge wins if most of the leaders are in its share of the range.
FEWEST_TRIALS, LEADERS, EDGE_SHARE = 8, 3, 0.1
# Of the range as it was written.
WIDENING = 0.5
CANDIDATES, CANDIDATES_A_FAMILY = 18, 2


def mean_objectives(records: Iterable[TrialRecord]) -> dict[int, float]:
    """By the number of the original, the mean score of a trial and its completed repeats.

    A trial that wasn't repeated is taken to have been as lucky as those that were.
    """
    scores: dict[int, list[float]] = {}
    for record in sorted(records, key=lambda record: record.number):
        if record.objective is not None and (record.repeats is None or record.status == "completed"):
            scores.setdefault(record.original, []).append(record.objective)
    luck = [values[0] - fmean(values) for values in scores.values() if len(values) > 1] or [0.0]
    return {number: fmean(values) - (fmean(luck) if len(values) == 1 else 0) for number, values in scores.items()}


def ranked(records: Iterable[TrialRecord], objective: Objective) -> list[TrialRecord]:
    """The trials that can win, best first: by the mean over their settings' seeds, and then by their own score.

    A tie goes to the one that took fewer steps.
    """
    able = [one for one in records if one.objective is not None and one.status not in ("diverged", "failed")]
    means = mean_objectives(able)

    def key(one: TrialRecord) -> tuple[float, ...]:
        own = one.objective or 0
        finished = one.repeats is None or one.status == "completed"
        return (
            not finished,
            -round(objective.signed(means.get(one.original, own)), 9),
            -round(objective.signed(own), 9),
            one.steps,
            one.number,
        )

    ranking = sorted(able, key=key)
    # Unlucky repeats can put a trial in front whose weights are long deleted.
    if any(one.repeats is not None for one in able) and (
        first := next((one for one in ranking if one.checkpoints), None)
    ):
        return [first, *(one for one in ranking if one is not first)]
    return ranking


def families(ranking: Iterable[TrialRecord], space: Space) -> dict[str, list[TrialRecord]]:
    found: dict[str, list[TrialRecord]] = {}
    for one in ranking:
        found.setdefault(space.family(one.params), []).append(one)
    return found


def candidates(ranking: Sequence[TrialRecord], space: Space) -> set[int]:
    """The trials that may join an ensemble, pruned or not: the best, and the best few of each family."""
    kept = [one for one in ranking if one.checkpoints]
    leaders = [one for trials in families(kept, space).values() for one in trials[:CANDIDATES_A_FAMILY]]
    return {one.number for one in [*kept[: max(CANDIDATES, space.search.ensemble_size)], *leaders]}


def widened(space: Space, records: Sequence[TrialRecord], objective: Objective) -> Space:
    ended = [one for one in records if one.finished and one.repeats is None]
    leaders = ranked(ended, objective)[:LEADERS] if len(ended) >= FEWEST_TRIALS else []
    searched = dict(space.searched)
    for key, dimension in space.searched.items():
        if dimension.limits:
            tried = [dimension.share(one.params[key]) for one in records]
            best = [dimension.share(one.params[key]) for one in leaders if dimension.applies(space.values | one.params)]
            low = 1 - _reach([1 - share for share in tried], [1 - share for share in best])
            searched[key] = _between(dimension, low, _reach(tried, best))
    return replace(space, searched=searched)


def _reach(tried: Sequence[float], best: Sequence[float]) -> float:
    """The upper end as a share of the written range. It holds all that was tried, and more if the leaders are there."""
    end = 1 + WIDENING * math.ceil((max([1, *tried]) - 1) / WIDENING - 1e-9)
    return end + WIDENING * (sum(share >= end - EDGE_SHARE for share in best) > LEADERS / 2)


def _between(dimension: Dimension, low: float, high: float) -> Dimension:
    assert dimension.limits
    ends = [min(max(dimension.at(share), dimension.limits[0]), dimension.limits[1]) for share in (low, high)]
    ends = [math.ceil(ends[0] - 1e-9), math.floor(ends[1] + 1e-9)] if dimension.integer else ends
    return dimension.model_copy(
        update={"low": ends[0] if low < 0 else dimension.low, "high": ends[1] if high > 1 else dimension.high}
    )
