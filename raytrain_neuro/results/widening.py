"""Widens a range whose edge keeps winning. It follows from the trials alone, so nothing more is stored."""

import math
from collections.abc import Sequence
from dataclasses import replace

from raytrain_neuro.results.records import TrialRecord, ranked
from raytrain_neuro.spaces.dimension import Dimension
from raytrain_neuro.spaces.space import Space
from raytrain_neuro.training.objective import Objective

# Once so many trials have ended, an edge wins if most of the leaders are in its share of the range.
FEWEST_TRIALS, LEADERS, EDGE_SHARE = 8, 3, 0.1
# Of the range as it was written.
GROWTH = 0.5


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
    end = 1 + GROWTH * math.ceil((max([1, *tried]) - 1) / GROWTH - 1e-9)
    return end + GROWTH * (sum(share >= end - EDGE_SHARE for share in best) > LEADERS / 2)


def _between(dimension: Dimension, low: float, high: float) -> Dimension:
    assert dimension.limits
    ends = [min(max(dimension.at(share), dimension.limits[0]), dimension.limits[1]) for share in (low, high)]
    ends = [math.ceil(ends[0] - 1e-9), math.floor(ends[1] + 1e-9)] if dimension.integer else ends
    return dimension.model_copy(
        update={"low": ends[0] if low < 0 else dimension.low, "high": ends[1] if high > 1 else dimension.high}
    )
