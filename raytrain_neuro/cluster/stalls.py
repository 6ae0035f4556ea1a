"""Notices a trial that has stopped moving though its process lives, as in a deadlocked DataLoader."""

import sys
import threading
import time
import traceback
from collections.abc import Hashable
from contextlib import suppress

import psutil

from raytrain_neuro.messages import duration

# An epoch may rightly take hours, so by default only a trial that also uses next to no CPU has stalled.
IDLE_SECONDS, IDLE_SHARE, SAMPLE_SECONDS = 600.0, 0.05, 10.0


def _cpu_seconds() -> float:
    total, process = 0.0, psutil.Process()
    for one in [process, *process.children(recursive=True)]:
        with suppress(psutil.Error):
            total += sum(one.cpu_times()[:4])
    return total


class StallWatch:
    def __init__(self, limit: float | None) -> None:
        """With a `limit`, a trial that takes longer over a step has stalled, however busy it is."""
        self._limit, self._place = limit, None
        self._moved = self._sampled = self._cpu = 0.0

    def cause(self, place: Hashable | None) -> str | None:
        """Call it regularly with how far the trial is, or with None while there is nothing to train."""
        now = time.monotonic()
        if place is None or place != self._place:
            self._place, self._moved = place, now  # type: ignore[assignment]
        elif not self._limit and now > self._sampled + SAMPLE_SECONDS:
            cpu, before = _cpu_seconds(), self._cpu
            self._moved = now if abs(cpu - before) > IDLE_SHARE * (now - self._sampled) else self._moved
            self._cpu, self._sampled = cpu, now
        if now - self._moved <= (limit := self._limit or IDLE_SECONDS):
            return None
        return f"it stalled for {duration(limit)}, which search.stall_seconds can change"


def stack_of(thread: threading.Thread) -> traceback.StackSummary:
    frame = sys._current_frames().get(thread.ident or 0)  # Documented, in spite of its name.
    return traceback.extract_stack(frame) if frame else traceback.StackSummary()


def waits_for_another_rank(stack: traceback.StackSummary) -> bool:
    return any(part in frame.filename for frame in stack[-3:] for part in ("torch/distributed", "torch/autograd"))


def end_children() -> None:
    """A deadlocked DataLoader's processes wouldn't notice that this one has gone."""
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
