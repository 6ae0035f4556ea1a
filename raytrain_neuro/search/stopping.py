"""Turns Ctrl-C, SIGTERM and the deadline into one request to stop, and sees to it that they hold."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType

# Of a time budget, this is kept for saving checkpoints, ending Ray and writing the report.
CLOSING_SECONDS = 10.0
# After a signal, trials have this long to save their checkpoints.
SAVING_SECONDS = 20.0
# This long after a signal or the end of its budget, the program exits whatever it is waiting for.
EXIT_SECONDS = 45.0
SIGNALS = (signal.SIGINT, signal.SIGTERM)
# Wakes the main thread at the deadline. Nothing else sends it, and by default it does no harm.
EXPIRY = signal.SIGURG


class OutOfTime(KeyboardInterrupt):
    """The time budget ended while no trial was running."""


class Stop:
    """Call it to learn whether to stop.

    Attributes:
        deadline: When to stop, by `time.monotonic`.
        signal: The one that was received.
        error: A fault that ends the run.
        resume: The command that goes on afterwards.
    """

    def __init__(
        self, started: float = 0.0, budget: float | None = None, resume: str = "", kept_share: float = 0.0
    ) -> None:
        """`kept_share` of the budget is left for work after the trials, beyond the closing."""
        self.resume = resume
        self._closing = min(CLOSING_SECONDS, budget / 4) if budget else CLOSING_SECONDS
        self.deadline = started + budget * (1 - kept_share) - self._closing if budget else None
        self.signal: int | None = None
        self.error: str | None = None
        self._asked: float | None = None
        self._timer: threading.Timer | None = None

    def __call__(self) -> bool:
        if self._asked is None and (self._late() or self.signal or self.error):
            self._asked = time.monotonic()
        return self._asked is not None

    def clear_error(self) -> None:
        """Once its cause is mended."""
        self.error = self._asked = None

    def _late(self) -> bool:
        return self.deadline is not None and time.monotonic() >= self.deadline

    def overdue(self, patience: float = 1) -> bool:
        """Whether the time for saving has run out, or that multiple of it."""
        seconds = self._closing / 2 if self._late() else SAVING_SECONDS
        return self() and time.monotonic() > (self._asked or 0) + patience * seconds

    @contextmanager
    def catching_signals(self, *, patiently: bool) -> Iterator[None]:
        """When patient, a first signal only asks to stop. Otherwise a signal or the deadline interrupts any wait."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return

        expired = threading.Event()

        def handle(number: int, _frame: FrameType | None) -> None:
            if number == EXPIRY:
                if not patiently:
                    expired.set()
                    raise OutOfTime
                return
            repeated, self.signal = self.signal is not None, number
            if not patiently or (repeated and number == signal.SIGINT):
                raise KeyboardInterrupt

        before = {number: signal.signal(number, handle) for number in (*SIGNALS, EXPIRY)}
        outermost = self.deadline is not None and not self._timer
        try:
            if outermost:
                # A deadline that has passed must interrupt the block, and not this entry to it.
                seconds = max(0.2, (self.deadline or 0) - time.monotonic())
                self._timer = threading.Timer(seconds, signal.pthread_kill, (threading.get_ident(), EXPIRY))
                self._timer.start()
            yield
        except KeyboardInterrupt:
            # Inside one of Ray's calls, whatever a handler raises comes out as a plain KeyboardInterrupt.
            if expired.is_set() and not self.signal:
                raise OutOfTime from None
            raise
        finally:
            if outermost and self._timer:
                self._timer.cancel()
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)


def exit_when_stuck(budget: float | None) -> None:
    """For a program's main thread. Python runs no signal handler while a library call blocks, as on a dead disk."""
    listener, sender = socket.socketpair()
    sender.setblocking(False)
    signal.set_wakeup_fd(sender.detach(), warn_on_full_buffer=False)
    listener.settimeout(budget if budget and budget > 0 else None)

    def watch() -> None:
        number = 0
        with suppress(TimeoutError):
            while (number := listener.recv(1)[0]) not in SIGNALS:
                pass
        time.sleep(EXIT_SECONDS)
        os._exit(128 + number if number in SIGNALS else 1)

    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def on_abrupt_end(message: str, folders: Sequence[Path]) -> Iterator[None]:
    """Print a message and delete temporary folders if this process dies. Ray exits it when its raylet is lost."""
    script = 'read -r line || { printf "%s\\n" "$0" >&2; rm -rf -- "$@"; }'
    command = ["sh", "-c", script, message, *map(str, folders)]
    options = {"stdout": subprocess.DEVNULL, "stderr": sys.__stderr__, "start_new_session": True, "bufsize": 0}
    with subprocess.Popen(command, stdin=subprocess.PIPE, **options) as watcher:  # type: ignore[call-overload]
        try:
            yield
        finally:
            with suppress(OSError):
                watcher.stdin.write(b"\n")
