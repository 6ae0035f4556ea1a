"""The errors that the command line shows without a traceback, and how their numbers and users' text are worded."""

import difflib
import logging
import re
from collections.abc import Iterable, Sequence
from typing import Any


class InputError(ValueError):
    """A mistake in a file, a setting or an argument. The message names it, the cause and the remedy."""


class DamagedRunError(InputError):
    """A file of a run folder is missing, or isn't what the run stored."""


class RunError(RuntimeError):
    """A run that produced no model."""


class OwnCodeError(RunError):
    """A lab's own loop or model failed, as it would again. The message has its traceback."""


class StorageError(OSError):
    """A disk or an object store failed. The message names the file and the cause."""


class InterruptedRun(KeyboardInterrupt):
    """Ctrl-C or SIGTERM ended a run cleanly. `run` holds the best so far, or None if no run had been made."""

    def __init__(self, run: Any, resume_command: str, signal: int) -> None:
        super().__init__(f"Stopped. To go on: {resume_command}")
        self.run, self.signal = run, signal


def is_out_of_memory(error: BaseException) -> bool:
    # The last is how cuBLAS and cuDNN say it.
    said = re.search("can't allocate memory|out of memory|_ALLOC(ATION)?_FAILED", str(error))
    return isinstance(error, MemoryError) or bool(said)


def describe(error: BaseException) -> str:
    """An error's cause on one line, with its type unless the message was written for users."""
    text = " ".join(str(error).split())[:500]
    if is_out_of_memory(error) and not isinstance(error, RunError):
        return f"out of memory: {text}"
    return text if type(error).__module__.startswith("raytrain_neuro") else f"{type(error).__name__}: {text}"


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence to follow an "unknown name" message: the closest known name, or else the known ones."""
    names = sorted(known)
    same_ending = [other for other in names if other.rpartition(".")[2] == name.lower().rpartition(".")[2]]
    close = same_ending or difflib.get_close_matches(name.lower(), names, n=1, cutoff=0.7)
    if close:
        return f"Did you mean {close[0]}?"
    return f"Choose from: {', '.join(names[:40])}{', ...' if len(names) > 40 else ''}."


def count(number: float, noun: str) -> str:
    return f"{number:,g} {noun}{'' if number == 1 else 's'}"


def size(amount: float) -> str:
    unit, scale = ("GB", 1e9) if amount >= 1e9 else ("MB", 1e6) if amount >= 1e6 else ("kB", 1e3)
    return f"{amount / scale:,.{1 if amount < 10 * scale else 0}f} {unit}"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"


def printable(text: object) -> str:
    """Text from a user's files, with control characters spelt out so that a terminal doesn't obey them."""
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in str(text))


def warn(text: str) -> None:
    """A command's progress shows it, and otherwise Python's logging does."""
    logging.getLogger("raytrain_neuro").warning(printable(text))


def brief(value: object) -> str:
    return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else printable(value)


def listed(items: Sequence[str], most: int, separator: str = ", ") -> str:
    more = [f"and {len(items) - most} more"] if len(items) > most else []
    return separator.join([*items[:most], *more])
