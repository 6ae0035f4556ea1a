"""Reads the test scores that `evaluate` stored."""

import json
from typing import TYPE_CHECKING, Any

from raytrain_neuro.storage import PathLike, Storage

if TYPE_CHECKING:
    import pandas as pd


class Evaluation:
    """Test scores. In each table, `trial` is the search trial whose settings were retrained.

    `document` is the whole file, which may also have the scores of the `ensemble` and of `decoding` from its outputs.
    """

    def __init__(self, path: PathLike | Storage) -> None:
        file = Storage.of(path)
        self.path = file.public
        self.document: dict[str, Any] = json.loads(file.read_bytes())

    def _table(self, rows: list[list[Any]], columns: str) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(rows, columns=columns.split())

    @property
    def scores(self) -> "pd.DataFrame":
        """trial, score, mean, sd: over the seeds."""
        trials = self.document["trials"]
        rows = [[t["trial"], name, s["mean"], s["sd"]] for t in trials for name, s in t["scores"].items()]
        return self._table(rows, "trial score mean sd")

    @property
    def by_session(self) -> "pd.DataFrame":
        """trial, session, score, mean, sd."""
        sessions = [(t["trial"], *entry) for t in self.document["trials"] for entry in t["by_session"].items()]
        rows = [[t, id_, name, s["mean"], s["sd"]] for t, id_, scores in sessions for name, s in scores.items()]
        return self._table(rows, "trial session score mean sd")

    @property
    def gains(self) -> "pd.DataFrame":
        """trial, baseline, gain, low, high, score: the paired gain, with its 95% bootstrap interval."""
        rows = [
            [t["trial"], name, g["gain"], g["low"], g["high"], score]
            for t in self.document["trials"]
            for score, gains in {self.document["score"]: t["gains"], **t.get("other_gains", {})}.items()
            for name, g in gains.items()
        ]
        return self._table(rows, "trial baseline gain low high score")
