"""The errors that the command line turns into a message without a traceback."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A mistake in a file, a setting or an argument. The message names it, the cause and the remedy."""


class RunError(RuntimeError):
    """A run that produced no model."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence to follow an "unknown name" message: the closest known name, or else the known ones."""
    names = sorted(known)
    same_ending = [other for other in names if other.rpartition(".")[2] == name.lower().rpartition(".")[2]]
    close = same_ending or difflib.get_close_matches(name.lower(), names, n=1, cutoff=0.7)
    if close:
        return f"Did you mean {close[0]}?"
    return f"Choose from: {', '.join(names[:40])}{', ...' if len(names) > 40 else ''}."
