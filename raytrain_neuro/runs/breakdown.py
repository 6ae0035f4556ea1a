"""Reads the comparisons that `evaluate --by` stored."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from raytrain_neuro.data.storage import Storage
from raytrain_neuro.inference.files import file_stems
from raytrain_neuro.runs.folder import RunFolder, parsed

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

LABELS = ("region", "units", "time", "start", "end", "trained_on", "tested_on")
RESULTS = (
    "target",
    "score",
    "mean",
    "low",
    "high",
    "within_low",
    "within_high",
    "chance",
    "p_value",
    "p_corrected",
    "sessions",
)


def breakdown_file(folder: RunFolder, by: str) -> Storage:
    return folder.evaluation / f"by-{file_stems([by])[0]}.json"


def breakdown_files(folder: RunFolder) -> list[Storage]:
    names = sorted(folder.evaluation.entries())
    return [folder.evaluation / name for name in names if name.startswith("by-") and name.endswith(".json")]


class Breakdown:
    """Scores by region, time, number of units or condition. `documents` has the whole of each one's file."""

    def __init__(self, files: Sequence[Storage]) -> None:
        self.paths = [file.public for file in files]
        self.documents = [parsed(file, file.read_bytes()) for file in files]

    @property
    def table(self) -> "pd.DataFrame":
        """A row for each comparison and target. There is none where the data supports no claim."""
        import pandas as pd

        rows = [{"by": one["by"], **row} for one in self.documents for row in one["rows"]]
        labels = [name for name in LABELS if any(name in row for row in rows)]
        return pd.DataFrame(rows, columns=["by", *labels, *RESULTS]).astype(dict.fromkeys(RESULTS[3:7], float))

    @property
    def result(self) -> str:
        """Any sessions that were left out, or why no claim can be made."""
        return " ".join(dict.fromkeys(one["result"] for one in self.documents if one["result"]))

    @property
    def methods(self) -> str:
        return "\n\n".join(one["methods"] for one in self.documents if one["rows"])

    def figure(self) -> "Figure":
        """A panel for each thing compared and each target."""
        from raytrain_neuro.figures.breakdown import breakdown_figure

        return breakdown_figure(self.table, {one["by"]: one["event"] for one in self.documents}, self.result)
