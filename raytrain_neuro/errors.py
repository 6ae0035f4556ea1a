"""The errors that the command line turns into a message without a traceback."""

import difflib
from collections.abc import Iterable
from typing import Any


class InputError(ValueError):
    """A mistake in a file, a setting or an argument. The message names it, the cause and the remedy."""


class DamagedRunError(InputError):
    """A file of a run folder is missing, or isn't what the run stored."""


class RunError(RuntimeError):
    """A run that produced no model."""


class StorageError(OSError):
    """A disk or an object store failed. The message names the file and the cause."""


class InterruptedRun(KeyboardInterrupt):
    """Ctrl-C or SIGTERM ended a run cleanly. `run` holds the best so far, or None if no run had been made."""

    def __init__(self, run: Any, resume_command: str, signal: int) -> None:
        super().__init__(f"Stopped. To go on: {resume_command}")
        self.run, self.signal = run, signal


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or "can't allocate memory" in str(error) or "out of memory" in str(error)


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
