"""Ray Data prepares the sessions in parallel, on the nodes that can see the recordings."""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import ray

from raytrain_neuro.cluster import nodes
from raytrain_neuro.cluster.blocks import SharedData, dataset, delete_copies
from raytrain_neuro.cluster.connection import Connection
from raytrain_neuro.cluster.environment import allocated_cores
from raytrain_neuro.data.config import SKIP_HINT, SKIP_KEY
from raytrain_neuro.data.source import Source
from raytrain_neuro.data.store import Store
from raytrain_neuro.errors import InputError, RunError, describe
from raytrain_neuro.results.source_copy import importable, relocated, unpacked
from raytrain_neuro.spaces.space import Space
from raytrain_neuro.storage import Storage
from raytrain_neuro.training.preparation import cache_key, local_entry, prepare


def on_the_driver(connection: Connection) -> dict[str, Any]:
    """Options for a task. It asks for no CPU, because a head may offer none, and training workers hold the rest."""
    return {"num_cpus": 0, "label_selector": nodes.on_nodes(nodes.this_node()), "runtime_env": connection.runtime_env}


def _prepare(shared: Any, source: Any, cache: Path) -> list[pa.Table]:
    (stored, code), source = ray.get([shared, source])
    space = importable(stored, unpacked(code))
    row = {"entry": "", "error": "", "disk": ""}
    try:
        row["entry"] = prepare(space.task_class, space.config(), source, cache).name
    except InputError as error:
        row["error"] = str(error)
    except Exception as error:
        if isinstance(error, OSError) and any(text in str(error) for text in ("No space left", "quota exceeded")):
            row["disk"] = f"{cache} can't be written: the disk is full. Make room, or choose another --cache-dir"
        row["error"] = f"{source}: can't be prepared: {describe(error)}"
    return [pa.Table.from_pylist([row])]


def prepare_sessions(
    space: Space, code: Mapping[str, bytes], sources: Sequence[Source], cache: Storage, connection: Connection
) -> tuple[list[Storage], list[Storage]]:
    """Each usable session's entry in the cache, and those of them that are still to be uploaded."""
    try:
        cache.local.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{cache} can't be written ({error.strerror}). Choose another --cache-dir.") from error
    progress = connection.progress
    progress.doing(f"looking for prepared sessions in {cache}")
    stored = set(cache.map(partial(_download_entry, space, cache), sources)) if cache.scheme else set()
    progress.doing("checking the nodes")
    readers = nodes.check_nodes(cache.local, [source.files[0] for source in sources if source.files])
    placement, concurrency = on_the_driver(connection), allocated_cores(os.environ)
    if len(readers) > 1:
        placement |= {"num_cpus": 1, "label_selector": nodes.on_nodes(*readers)}
        concurrency = int(sum(nodes.resource_of_each("CPU")))
    shared = ray.put((relocated(space), code))
    rows = dataset([partial(_prepare, shared, ray.put(one), cache.local) for one in sources], concurrency, **placement)
    entries = []
    progress.doing(f"preparing sessions, 0 of {len(sources)} done")
    for done, row in enumerate(rows.iter_rows(), 1):
        progress.doing(f"preparing sessions, {done} of {len(sources)} done")
        if row["disk"]:
            raise RunError(row["disk"])
        if not row["error"]:
            entries.append(cache / row["entry"])
        elif space.values[SKIP_KEY]:
            progress.notice(f"Skipped: {row['error']}")
        else:
            raise InputError(row["error"] + (SKIP_HINT if len(sources) > 1 and SKIP_KEY not in row["error"] else ""))
    if not entries:
        raise InputError("No session could be read.")
    return entries, [entry for entry in entries if entry.scheme and entry.local not in stored]


def _download_entry(space: Space, cache: Storage, source: Source) -> Path | None:
    """Only the driver talks to an object store, so only it needs the keys."""
    with suppress(InputError):  # Preparing it will report that.
        entry = cache / cache_key(space.task_class, space.config(), source, source.digest())
        entry.download()
        return local_entry(entry)
    return None


@contextmanager
def shared_data(store: Store, run: Storage, connection: Connection) -> Iterator[Any]:
    """A reference to the run's `SharedData`."""
    connection.progress.doing("loading the blocks")
    # Named by the run, so that resuming uses and deletes what a killed command has left.
    name = f"blocks-{hashlib.sha256(str(run).encode()).hexdigest()[:16]}"
    smallest = min(nodes.resource_of_each("object_store_memory"))
    shared = SharedData.of(store, smallest, on_the_driver(connection), name)
    try:
        yield ray.put(shared)
    finally:
        if connection.kind != "private" and not connection.stop.error:
            ids = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["NodeID"] != nodes.this_node()]
            tasks = [delete_copies.options(label_selector=nodes.on_nodes(node)).remote(name) for node in ids]
            if tasks and not shared.references:
                ray.wait(tasks, num_returns=len(tasks), timeout=10)
