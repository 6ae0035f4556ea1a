"""A run as it was at one moment, so that the parts of a report agree while trials are still being written."""

import os
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from raytrain_neuro.runs.folder import RunFolder
from raytrain_neuro.runs.records import TrialRecord
from raytrain_neuro.runs.run import Run, opened

if TYPE_CHECKING:
    import pandas as pd

RunLike = Run | str | os.PathLike[str]


class _ReadOnce(RunFolder):
    @cached_property
    def _present(self) -> list[TrialRecord]:
        return super().present_records()

    def present_records(self) -> list[TrialRecord]:
        return self._present

    @cached_property
    def _records(self) -> list[TrialRecord]:
        return super().trial_records()

    def trial_records(self) -> list[TrialRecord]:
        return self._records


class Snapshot(Run):
    """Reads each file at most once."""

    @classmethod
    def of(cls, run: RunLike) -> "Snapshot":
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


def score_family(name: str, scores: Iterable[str]) -> list[str]:
    """The objective, then the scores that are kinds of it, such as its modes."""
    stem = name if any(other.startswith(f"{name}_") for other in scores) else name.partition("_")[0]
    return [name, *(other for other in scores if other != name and f"{other}_".startswith(f"{stem}_"))]
