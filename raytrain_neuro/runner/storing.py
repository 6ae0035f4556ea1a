"""The end of a command's writing."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from raytrain_neuro.errors import InputError
from raytrain_neuro.results.claim import Claim
from raytrain_neuro.results.run import Run
from raytrain_neuro.results.writer import RunWriter
from raytrain_neuro.runner.progress import Progress
from raytrain_neuro.runner.stopping import Stop
from raytrain_neuro.storage import Storage


@contextmanager
def writing(run: Run, claim: Claim, stop: Stop, progress: Progress, *, keep_all: bool = False) -> Iterator[RunWriter]:
    """A writer whose backlog is waited for afterwards, as long as `stop` allows."""
    writer = RunWriter(run, check=claim.check, on_stored=progress.trial, keep_all=keep_all)
    try:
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
