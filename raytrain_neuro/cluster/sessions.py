"""The parts of preparing a run's sessions that need no Ray."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from threadpoolctl import threadpool_limits

from raytrain_neuro.config.space import Space
from raytrain_neuro.data.duplicates import originals
from raytrain_neuro.data.folders import GivenData, local_data
from raytrain_neuro.data.lineage import Lineage
from raytrain_neuro.data.session import Manifest
from raytrain_neuro.data.source import Source, check_unique_ids
from raytrain_neuro.data.storage import Storage
from raytrain_neuro.data.store import MANIFEST
from raytrain_neuro.messages import InputError, describe
from raytrain_neuro.search.progress import Progress
from raytrain_neuro.training.preparation import cache_key, local_entry, prepare


def checked_sources(space: Space, data: GivenData, lineage: Lineage | None, progress: Progress) -> list[Source]:
    progress.doing("fetching and checking the recordings")
    sources = space.task_class.sources(local_data(data), space.config())
    check_unique_ids(sources)
    return [source.inheriting(lineage) for source in sources]


def try_to_prepare(space: Space, source: Source, cache: Path) -> dict[str, str]:
    """The name of its `entry` in the cache, or the source's `error`, or the `disk`'s."""
    row = {"entry": "", "error": "", "disk": ""}
    try:
        row["entry"] = prepare(space.task_class, space.config(), source, cache).name
    except InputError as error:
        row["error"] = str(error)
    except Exception as error:
        if isinstance(error, OSError) and any(text in str(error) for text in ("No space left", "quota exceeded")):
            row["disk"] = f"{cache} can't be written: the disk is full. Make room, or choose another --cache-dir"
        row["error"] = f"{source}: can't be prepared: {describe(error)}"
    return row


@contextmanager
def as_in_a_task() -> Iterator[None]:
    """On one thread, so that the rounding is the same, and without drawing from the caller's random numbers."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1), torch.random.fork_rng(devices=[]):
            yield
    finally:
        torch.set_num_threads(threads)


def raw_bytes(source: Source) -> int:
    return sum(path.stat().st_size for path in source.files if path.exists()) + sum(
        a.nbytes for a in source.arrays.values()
    )


def download_entry(space: Space, cache: Storage, source: Source) -> Path | None:
    """Only the driver talks to an object store, so only it needs the keys."""
    with suppress(InputError):  # Preparing it will report that.
        entry = cache / cache_key(space.task_class, space.config(), source, (source.digest(), source.extra_digest()))
        entry.download()
        return local_entry(entry)
    return None


def without_duplicates(entries: Sequence[Storage], warn: Callable[[str], None]) -> list[Storage]:
    found = [Manifest.model_validate_json((entry.local / MANIFEST).read_bytes()) for entry in entries]
    kept = originals([one.session.id for one in found], [one.fingerprint for one in found], warn)
    return [entries[index] for index in kept]
