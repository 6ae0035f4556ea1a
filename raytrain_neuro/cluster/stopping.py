"""Turns Ctrl-C, SIGTERM and the deadline into one request to stop."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class Stop:
    """Call it to learn whether to stop.

    Attributes:
        signal: The one that was received.
        error: A fault that ends the run.
        disconnects: The command ends by leaving Ray, which then frees whatever it still holds.
    """

    def __init__(self, deadline: float | None = None) -> None:
        self.deadline = deadline
        self.signal: int | None = None
        self.error: str | None = None
        self.disconnects = True

    def __call__(self) -> bool:
        late = self.deadline is not None and time.monotonic() >= self.deadline
        return late or self.signal is not None or self.error is not None

    @contextmanager
    def catching_signals(self, *, patiently: bool) -> Iterator[None]:
        """When patient, a first signal only asks to stop. Any other raises KeyboardInterrupt."""

        def handle(number: int, _frame: FrameType | None) -> None:
            repeated, self.signal = self.signal is not None, number
            if not patiently or (repeated and number == signal.SIGINT):
                raise KeyboardInterrupt

        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
