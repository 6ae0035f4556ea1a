"""For a cache that was deleted while a command was using it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from raytrain_neuro.data.source import Source
from raytrain_neuro.results.run import Run
from raytrain_neuro.runner.sessions import as_in_a_task, try_to_prepare
from raytrain_neuro.spaces.space import Space
from raytrain_neuro.storage import Storage
from raytrain_neuro.training.preparation import is_whole, local_entry

PREPARING_AGAIN = "The prepared data was deleted meanwhile, so it is prepared again."


class LostCacheError(Exception):
    """The prepared sessions were deleted."""


@contextmanager
def noticing_loss(entries: Sequence[Storage]) -> Iterator[None]:
    """If the sessions are gone when the block ends, that is taken for the cause of whatever went wrong in it."""
    try:
        yield
    except Exception:
        if all(map(local_entry, entries)):
            raise
        raise LostCacheError from None
    if not all(map(local_entry, entries)):
        raise LostCacheError


def prepare_again(run: Run, space: Space, sources: Sequence[Source]) -> None:
    """In this process, for the ensemble and the report, which come after Ray has ended."""
    by_id = {source.id: source for source in sources}
    for session, entry in zip(run.record.sessions, run.cache_entries(), strict=True):
        if session.id in by_id and not is_whole(entry.local):
            with as_in_a_task():
                try_to_prepare(space, by_id[session.id], entry.parent.local)
