"""Reads the test scores that `evaluate` or `score` stored."""

import json
from typing import TYPE_CHECKING, Any

from raytrain_neuro.data.storage import PathLike, Storage
from raytrain_neuro.runs.migration import read_evaluation

if TYPE_CHECKING:
    import pandas as pd


def made_by_score(file: Storage) -> bool:
    try:
        return bool(json.loads(file.read_bytes())["made_by"] == "score")
    except (OSError, ValueError, LookupError, TypeError):
        return False


class Evaluation:
    """Test scores. In each table, `trial` is the search trial whose settings were retrained.

    Where the data can support no claim, `result` says why, and the tables have no rows.
    `document` is the whole file, which may also have the scores of the `ensemble` and of `decoding` from its outputs.
    """

    def __init__(self, path: PathLike | Storage) -> None:
        file = Storage.of(path)
        self.path = file.public
        self.document = read_evaluation(file)

    @property
    def result(self) -> str:
        """Whether each target is decoded better than chance, or why that can't be told. Empty for other tasks."""
        return str(self.document["result"])

    @property
    def validation(self) -> dict[str, float]:
        """From `score`, the validation scores, if the predictions cover that split. A run has its own."""
        return dict(self.document.get("validation", {})) if self.document["valid"] else {}

    def _table(self, rows: list[list[Any]], columns: str) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(rows if self.document["valid"] else [], columns=columns.split())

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
        """trial, baseline, gain, low, high, score, within_low, within_high: the paired gain, with its 95% intervals.

        The first is for what the document's `intervals_for` says, and the second for more data from the same sessions.
        """
        rows = [
            [t["trial"], name, g["gain"], g["low"], g["high"], score, g["within_low"], g["within_high"]]
            for t in self.document["trials"]
            for score, gains in {self.document["score"]: t["gains"], **t["other_gains"]}.items()
            for name, g in gains.items()
        ]
        return self._table(rows, "trial baseline gain low high score within_low within_high")

    @property
    def null(self) -> "pd.DataFrame":
        """trial, target, correlation, p_value: a decoder's test against circular shifts."""
        trials = self.document["trials"]
        rows = [[t["trial"], name, n["correlation"], n["p_value"]] for t in trials for name, n in t["null"].items()]
        return self._table(rows, "trial target correlation p_value")
