"""How a running command tells the user what is happening."""

import logging
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from raytrain_neuro.data.storage import with_urls
from raytrain_neuro.messages import count, duration, listed, printable

if TYPE_CHECKING:  # Both import torch, which the command line must not do before it has started Ray.
    from raytrain_neuro.runs.records import TrialRecord
    from raytrain_neuro.training.config import Objective

SECONDS_BETWEEN_LINES = 15


class SearchStatus:
    """How far the trials are. It is replaced in parts and never changed in place, as other threads read it.

    Args:
        total: The number of trials, or None if a time budget ends the search.
        epochs: A trial's planned epochs, unless they are searched.
        deadline: By `time.monotonic`.
        most_steps: Set where steps, and not epochs, may end a trial.
    """

    def __init__(
        self,
        objective: "Objective",
        total: int | None,
        earlier: Sequence["TrialRecord"],
        epochs: int | None,
        deadline: float | None = None,
        most_steps: int | None = None,
    ) -> None:
        self._most_steps = most_steps
        self.objective, self.total, self._epochs, self._deadline = objective, total, epochs, deadline
        self.running: dict[int, TrialRecord] = {}
        self.best: TrialRecord | None = None
        self.done = 0
        self._first_seen: float | None = None
        for record in earlier:
            if record.finished:
                self.update(record)
        self._done_before = self.done

    def update(self, record: "TrialRecord") -> None:
        others = {number: one for number, one in self.running.items() if number != record.number}
        self.running = others | {record.number: record} if record.status == "running" else others
        self.done += record.finished
        if record.status == "running" and self._first_seen is None:
            self._first_seen = time.monotonic()
        signed, best = self.objective.signed, self.best.objective if self.best else None
        if (
            record.objective is not None
            and not record.cause
            and (best is None or signed(record.objective) > signed(best))
        ):
            self.best = record

    def epochs(self, record: "TrialRecord") -> str:
        planned = record.params.get("train.epochs", self._epochs)
        if self._most_steps and record.progress:
            return f"step {record.steps}/{round(record.steps / record.progress)}"
        return f"epoch {record.epochs}" + ("" if self._most_steps or not planned else f"/{planned}")

    def trials(self) -> str:
        return f"{self.done}/{self.total} trials" if self.total else count(self.done, "trial")

    def time_left(self) -> str:
        """By the pace so far, or the budget if that ends sooner."""
        now, running = time.monotonic(), list(self.running.values())
        estimates = [self._deadline - now] if self._deadline else []
        if self.total and self.total - self.done <= len(running) and all(one.progress for one in running):
            estimates.append(max((one.seconds * (1 / one.progress - 1) for one in running), default=0))
        elif self.total and self._first_seen:
            under_way = sum(one.progress for one in running)
            if made := self.done - self._done_before + under_way:
                estimates.append((now - self._first_seen) / made * (self.total - self.done - under_way))
        return f"about {duration(max(0, min(estimates)))} left" if estimates else "time left unknown"

    def __str__(self) -> str:
        running = [f"trial {number} at {self.epochs(record)}" for number, record in sorted(self.running.items())]
        best = [f"best {self.objective.name} {self.best.objective:.4f}"] if self.best else []
        return "; ".join(
            [f"{self.trials()} done", listed(running, 4) or "waiting for workers", *best, self.time_left()]
        )


class Progress:
    """Says nothing. Its methods may be called from any thread."""

    status: SearchStatus | None = None
    _activity = "starting"
    _lock = threading.RLock()

    def notice(self, text: str) -> None:
        """One sentence."""

    def doing(self, activity: str) -> None:
        """What the command is busy with, such as "starting Ray". It is shown if that takes long."""
        self._activity = activity

    def begin(self, status: SearchStatus) -> None:
        """The trials are about to start."""
        self.status = status

    def trial(self, record: "TrialRecord") -> None:
        """A trial has moved on, or has ended."""
        with self._lock:
            if status := self.status:
                status.update(record)
                if record.status != "running":
                    score = "" if record.objective is None else f", best {status.objective.name} {record.objective:.4f}"
                    cause = f" ({record.cause})" if record.cause else ""
                    line = f"trial {record.number} {record.status}: {status.epochs(record)}, {record.seconds:.0f} s"
                    self.notice(line + score + cause)

    def end(self) -> None:
        """No trial is running any more."""
        self.status = None

    def remind(self, seconds: float) -> None:
        """Called regularly with the command's age, so that no wait is silent."""
        self.notice(f"[{duration(seconds)}] {self.status or f'Still {self._activity}'}.")


class PlainProgress(Progress):
    """A line an event, for pipes, job logs and notebooks."""

    def __init__(self) -> None:
        self._stream = sys.stdout

    def notice(self, text: str) -> None:
        # A closed pipe or a lost terminal is no reason to end the training.
        with self._lock, suppress(OSError):
            print(printable(with_urls(text)), file=self._stream, flush=True)


@contextmanager
def progress_for(choice: bool | Progress) -> Iterator[Progress]:
    """The Progress that an API call asked for, which meanwhile also receives the package's logged warnings."""
    progress = choice if isinstance(choice, Progress) else PlainProgress() if choice else Progress()
    started, ended = time.monotonic(), threading.Event()

    class Relay(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            progress.notice(record.getMessage())

    def keep_reminding() -> None:
        while not ended.wait(SECONDS_BETWEEN_LINES):
            progress.remind(time.monotonic() - started)

    logger, relay = logging.getLogger("raytrain_neuro"), Relay()
    logger.addHandler(relay)
    threading.Thread(target=keep_reminding, daemon=True).start()
    try:
        yield progress
    finally:
        ended.set()
        logger.removeHandler(relay)
