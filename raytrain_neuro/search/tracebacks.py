"""Shows a lab the error in its own code, once, and ends a search in which no trial can work."""

import linecache
import re
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from raytrain_neuro.messages import OwnCodeError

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
    """`has_scores` says whether any trial of the run has ended with a score."""

    def __init__(self, has_scores: Callable[[], bool], notice: Callable[[str], None]) -> None:
        self._has_scores, self._notice = has_scores, notice
        self._counts: Counter[str] = Counter()
        self._unshown: list[str] = []
        self.fatal: str | None = None

    def failed(self, number: int, cause: str, frames: str) -> None:
        """Sets `fatal` if this failure should end the search."""
        text = f"Trial {number} failed: {cause}" + f"\nTraceback (most recent call last):\n{frames.rstrip()}" * bool(
            frames
        )
        self._counts[frames] += 1
        if self._counts[frames] == 1 and frames:
            self._unshown.append(text)
        ours = not re.match(r"\w+: ", cause) and not cause.startswith(("it stalled", "its worker", "out of memory"))
        if not self._has_scores() and (ours or re.match(FAULTS, cause) or self._counts[frames] >= MOST_FAILURES):
            self.fatal = self.fatal or text

    def show(self) -> None:
        """Once a trial has worked, the others' errors won't end the search, and so won't be shown with its own."""
        while self._unshown and self._has_scores() and not self.fatal:
            self._notice(self._unshown.pop(0))

    def raise_any(self) -> None:
        """As the search ends."""
        if self.fatal or self._unshown:
            raise OwnCodeError(self.fatal or self._unshown[0])
