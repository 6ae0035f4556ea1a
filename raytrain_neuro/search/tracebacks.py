"""Shows a lab the error in its own code, once, and ends a search in which no trial can work."""

import linecache
import re
import traceback
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from raytrain_neuro.messages import OwnCodeError
from raytrain_neuro.runs.records import TrialRecord

PACKAGE = str(Path(__file__).parents[1])
MOST_FRAMES, MOST_FAILURES = 25, 3
# These mean a fault in the code. A ValueError or a RuntimeError may come of one trial's values.
FAULTS = r"(Name|UnboundLocal|Attribute|Type|Key|Import|ModuleNotFound|FileNotFound|Syntax|NotImplemented)Error:"
_FRAME = re.compile(r'^  File "(.+)", line (\d+), in .*\n(?!    )', re.MULTILINE)


def own_frames(frames: Sequence[traceback.FrameSummary]) -> str:
    """Those after our outermost call, without our own. Of very many, the ones in libraries go."""
    first = next((place for place, one in enumerate(frames) if one.filename.startswith(PACKAGE)), 0)
    kept = [one for one in frames[first:] if not one.filename.startswith(PACKAGE)]
    while len(kept) > MOST_FRAMES:
        kept.remove(next((one for one in kept[:-3] if "site-packages" in one.filename), kept[len(kept) // 2]))
    return "".join(traceback.format_list(kept))


def with_source(frames: str) -> str:
    """A worker doesn't have the text of a notebook's cells, and the driver does."""

    def completed(match: re.Match[str]) -> str:
        return match[0] + "".join(f"    {one}\n" for one in [linecache.getline(match[1], int(match[2])).strip()] if one)

    return _FRAME.sub(completed, frames)


class Failures:
    """A failure is the code's fault, and not that of one trial's values, while no other trial has got further.

    Args:
        may_end: Without it, tracebacks are only shown.

    Attributes:
        fatal: Set once the search should end.
    """

    def __init__(
        self, records: Mapping[int, TrialRecord], notice: Callable[[str], None], *, may_end: bool = True
    ) -> None:
        self._records, self._notice, self._may_end = records, notice, may_end
        self._counts: Counter[str | None] = Counter()
        self._unshown: list[TrialRecord] = []
        self.fatal: str | None = None

    def ended(self, record: TrialRecord) -> None:
        if record.status == "failed":
            cause, alike = record.cause or "", self._counts[record.traceback]
            self._counts[record.traceback] += 1
            self._unshown += [record] if record.traceback and not alike else []
            certain = re.match(FAULTS, cause) or not record.traceback or alike + 1 >= MOST_FAILURES
            if certain and not self._passed(record):
                self.fatal = self.fatal or _text(record)
        # Until then, the error that ends the search may yet show it.
        for passed in [one for one in self._unshown if not self.fatal and self._passed(one)]:
            self._unshown.remove(passed)
            self._notice(_text(passed))

    def _passed(self, failed: TrialRecord) -> bool:
        others = (one for one in self._records.values() if one.status != "failed")
        return not self._may_end or any(one.status == "completed" or one.steps > failed.steps for one in others)

    def raise_any(self) -> None:
        """As the search ends."""
        if self.fatal or (self._unshown and all(one.status == "failed" for one in self._records.values())):
            raise OwnCodeError(self.fatal or _text(self._unshown[0]))
        for record in self._unshown:
            self._notice(_text(record))


def _text(record: TrialRecord) -> str:
    frames = f"\nTraceback (most recent call last):\n{record.traceback.rstrip()}" if record.traceback else ""
    return f"Trial {record.number} failed: {record.cause}{frames}"
