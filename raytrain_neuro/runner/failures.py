"""Gives every failure of a command our own message."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from raytrain_neuro.errors import InputError, RunError, describe
from raytrain_neuro.runner.stopping import on_abrupt_end
from raytrain_neuro.storage import Storage, downloads, with_urls


@contextmanager
def naming_urls() -> Iterator[None]:
    """A reader's message names the downloaded copy of a file, and the user knows its URL."""
    try:
        yield
    except InputError as error:
        error.args = (with_urls(str(error)),)
        raise


@contextmanager
def explained(resume: str, log: Storage) -> Iterator[None]:
    """Anything but a user's mistake becomes a RunError that ends with the `resume` command."""
    abrupt = f"error: The command was killed, got stuck, or lost its Ray node. To go on: {resume}"
    try:
        with on_abrupt_end(abrupt, [downloads()]), naming_urls():
            yield
    except InputError:
        raise
    except Exception as error:
        if not isinstance(error, RunError):
            with suppress(OSError), log.local.open("a", encoding="utf-8") as file:
                traceback.print_exc(file=file)
        raise RunError(f"{with_urls(describe(error)).rstrip('.')}. To go on: {resume}") from error
