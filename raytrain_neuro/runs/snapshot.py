"""A run as it was at one moment, so that the parts of a report agree while trials are still being written."""

from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from raytrain_neuro.data.storage import PathLike, Storage
from raytrain_neuro.runs.folder import RunFolder
from raytrain_neuro.runs.records import CEILING, TrialRecord
from raytrain_neuro.runs.run import Run, opened

if TYPE_CHECKING:
    import pandas as pd


class _ReadOnce(RunFolder):
    def __init__(self, path: Storage) -> None:
        super().__init__(path)
        self._records = RunFolder(path).trial_records()

    def trial_records(self) -> list[TrialRecord]:
        return self._records

    present_records = trial_records


class Snapshot(Run):
    """Reads each file at most once. Its `stored_space` has the ranges as the search has widened them."""

    @classmethod
    def of(cls, run: Run | PathLike) -> "Snapshot":
        if isinstance(run, Snapshot):
            return run
        live = run if isinstance(run, Run) else opened(run)
        snapshot = cls(live.folder, trusted=live.trusted)
        snapshot.files = _ReadOnce(live.files.path)
        snapshot.stored_space = snapshot.searched_space()
        return snapshot

    @cached_property
    def history(self) -> "pd.DataFrame":
        return super().history

    @cached_property
    def baselines(self) -> dict[str, dict[str, Any]]:
        return super().baselines

    @cached_property
    def ensemble(self) -> dict[str, Any] | None:
        return super().ensemble

    @property
    def validated(self) -> bool:
        return self.objective.name.startswith("val/")

    def baseline_objectives(self) -> dict[str, float]:
        scores = {name: entry["scores"].get(self.objective.score_name) for name, entry in self.baselines.items()}
        return {name: score for name, score in scores.items() if score is not None}

    def best_baseline(self) -> tuple[str, float] | None:
        rivals = [(name, score) for name, score in self.baseline_objectives().items() if name != CEILING]
        return max(rivals, key=lambda rival: self.objective.signed(rival[1]), default=None)

    def edges(self) -> dict[str, str]:
        """The keys whose winning value is at the "low" or "high" end of its range."""
        if len(self.ranking()) < 2:  # A lone trial has the defaults, which no score chose.
            return {}
        best, searched = self.best_config, self.stored_space.searched
        return {key: side for key, one in searched.items() if one.applies(best) and (side := one.edge(best[key]))}


def score_family(name: str, scores: Iterable[str]) -> list[str]:
    """The objective, then the scores that are kinds of it, such as its modes."""
    stem = name if any(other.startswith(f"{name}_") for other in scores) else name.partition("_")[0]
    return [name, *(other for other in scores if other != name and f"{other}_".startswith(f"{stem}_"))]
