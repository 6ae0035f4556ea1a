"""What every spike reader returns: one session as its file describes it, before any filter."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np

from raytrain_neuro.data.session import Split


class Activity(Protocol):
    """A session's spikes, left in their file until they are binned."""

    @property
    def unit_spikes(self) -> np.ndarray:
        """(units,) spikes of each unit in the whole file."""

    def rows(
        self, starts: np.ndarray, bins: np.ndarray, bin_size: float, scratch: Path | None = None
    ) -> Iterator[np.ndarray]:
        """The (bins, units) counts of rows that are sorted by start and don't overlap."""


@dataclass
class Recording:
    """One session. All intervals are (intervals, 2) arrays of start and end, in seconds.

    Attributes:
        observed: When anything was being recorded.
        unit_observed: The same for each unit that was recorded for less, by its index.
        regions: Each unit's region, "" where unknown. Empty if the file has none.
        quality: Each unit's label, such as "good". Empty if the file has none.
        trials: The intervals to train on. None to use all the observed time.
        splits: The file's own splits.
        true_rates: The simulator's expected counts.
    """

    activity: Activity
    unit_ids: list[str]
    observed: np.ndarray
    unit_observed: dict[int, np.ndarray] = field(default_factory=dict)
    regions: list[str] = field(default_factory=list)
    quality: list[str] = field(default_factory=list)
    trials: np.ndarray | None = None
    splits: dict[Split, np.ndarray] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    true_rates: Activity | None = None
