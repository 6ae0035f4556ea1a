"""How `tune` and `evaluate` end: with their results stored, and with our own message for any failure."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from raytrain_neuro.cluster.connection import Connection
from raytrain_neuro.data.storage import Storage, downloads, naming_urls, with_urls
from raytrain_neuro.messages import InputError, OwnCodeError, RunError, describe
from raytrain_neuro.runs.lock import RunLock
from raytrain_neuro.runs.run import Run
from raytrain_neuro.runs.writer import RunWriter
from raytrain_neuro.search.stopping import Stop, on_abrupt_end


@contextmanager
def explained(resume: str, log: Storage) -> Iterator[None]:
    """Anything but a user's mistake becomes a RunError that ends with the `resume` command."""
    abrupt = f"error: The command was killed, got stuck, or lost its Ray node. To go on: {resume}"
    try:
        with on_abrupt_end(abrupt, [downloads()]), naming_urls():
            yield
    except (InputError, OwnCodeError):
        raise
    except Exception as error:
        if not isinstance(error, RunError):
            with suppress(OSError), log.local.open("a", encoding="utf-8") as file:
                traceback.print_exc(file=file)
        raise RunError(f"{with_urls(describe(error)).rstrip('.')}. To go on: {resume}") from error


@contextmanager
def writing(
    run: Run, lock: RunLock, connection: Connection, unstored: list[Storage], *, keep_all: bool = False
) -> Iterator[RunWriter]:
    """A writer whose backlog is waited for afterwards, as long as there is time. It also uploads the `unstored`."""
    stop, progress = connection.stop, connection.progress
    writer = RunWriter(run, check=lock.check, on_stored=progress.trial, keep_all=keep_all)
    try:
        while unstored:
            writer.submit(unstored.pop().upload)
        yield writer
    finally:
        progress.doing(f"writing to {run.folder}")
        try:
            with stop.catching_signals(patiently=True):
                while not writer.flush(0.1) and not stop.overdue(1.5):
                    pass
            if not writer.flush(0, trials_only=True):
                stop.error = stop.error or f"{run.folder} didn't take the last results in time"
            stop.error = writer.error or stop.error
        finally:
            writer.close()


@contextmanager
def uploaded_afterwards(logs: Storage, stop: Stop) -> Iterator[None]:
    refused = False
    try:
        yield
    except InputError:
        refused = True  # Such a command leaves nothing behind.
        raise
    finally:
        if not refused and not stop.overdue(2):
            with suppress(OSError):
                logs.upload()
