"""How a running command tells the user what is happening."""

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from raytrain_neuro.results.records import TrialRecord
from raytrain_neuro.training.objective import Objective
from raytrain_neuro.wording import printable

SECONDS_BETWEEN_LINES = 15


class Progress:
    """Says nothing. Its methods may be called from any thread."""

    def notice(self, text: str) -> None:
        """One sentence."""

    def begin(self, objective: Objective, trials: int | None, earlier: list[TrialRecord]) -> None:
        """The trials are about to start. With no number of them, a time budget ends the search."""

    def trial(self, record: TrialRecord) -> None:
        """A trial has been validated, or has ended."""

    def end(self) -> None:
        """No trial is running any more."""


class PlainProgress(Progress):
    """A line an event, for pipes, job logs and notebooks."""

    def __init__(self) -> None:
        self._stream = sys.stdout
        self._lock = threading.Lock()
        self._objective = ""
        self._shown: dict[int, float] = {}

    def notice(self, text: str) -> None:
        # A closed pipe or a lost terminal is no reason to end the training.
        with self._lock, suppress(OSError):
            print(printable(text), file=self._stream, flush=True)

    def begin(self, objective: Objective, trials: int | None, earlier: list[TrialRecord]) -> None:
        self._objective = objective.name

    def trial(self, record: TrialRecord) -> None:
        now = time.monotonic()
        if record.status == "running" and now - self._shown.get(record.number, -1e9) < SECONDS_BETWEEN_LINES:
            return
        self._shown[record.number] = now
        self.notice(outcome(record, self._objective))


def outcome(record: TrialRecord, objective: str) -> str:
    line = f"trial {record.number} {record.status}: epoch {record.epochs}, {record.seconds:.0f} s"
    score = "" if record.objective is None else f", best {objective} {record.objective:.4f}"
    return line + score + (f" ({record.cause})" if record.cause else "")


@contextmanager
def progress_for(choice: bool | Progress) -> Iterator[Progress]:
    """The Progress that an API call asked for, which meanwhile also receives the package's logged warnings."""
    progress = choice if isinstance(choice, Progress) else PlainProgress() if choice else Progress()

    class Relay(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            progress.notice(record.getMessage())

    logger, relay = logging.getLogger("raytrain_neuro"), Relay()
    logger.addHandler(relay)
    try:
        yield progress
    finally:
        logger.removeHandler(relay)
