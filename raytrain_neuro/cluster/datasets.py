"""Ray Data prepares the sessions in parallel, on the nodes that can see the recordings."""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import ray

from raytrain_neuro.cluster import nodes
from raytrain_neuro.cluster.compute import Plan
from raytrain_neuro.cluster.connection import Connection
from raytrain_neuro.cluster.environment import allocated_cores
from raytrain_neuro.cluster.sessions import as_in_a_task, download_entry, raw_bytes, try_to_prepare, without_duplicates
from raytrain_neuro.cluster.shared_data import SharedData, dataset, delete_copies
from raytrain_neuro.config.own_code import importable, relocated, unpacked
from raytrain_neuro.config.space import Space
from raytrain_neuro.data.config import SKIP_HINT, SKIP_KEY
from raytrain_neuro.data.source import Source
from raytrain_neuro.data.storage import Storage
from raytrain_neuro.data.store import Store
from raytrain_neuro.messages import InputError, RunError

# Importing torch takes a process as long as preparing about this much. Less is prepared by the driver itself.
SESSIONS_FOR_A_PROCESS, BYTES_FOR_A_PROCESS = 16, 30e6


def on_the_driver(connection: Connection) -> dict[str, Any]:
    """Options for a task. It asks for no CPU, because a head may offer none, and training workers hold the rest."""
    return {"num_cpus": 0, "label_selector": nodes.on_nodes(nodes.this_node()), "runtime_env": connection.runtime_env}


def _prepare_remotely(shared: Any, source: Any, cache: Path) -> list[pa.Table]:
    (stored, code, lineage), source = ray.get([shared, source])
    return [
        pa.Table.from_pylist([try_to_prepare(importable(stored, unpacked(code)), source.inheriting(lineage), cache)])
    ]


def _prepared_rows(
    space: Space, code: Mapping[str, bytes], sources: Sequence[Source], cache: Path, connection: Connection
) -> Iterator[dict[str, str]]:
    readers = nodes.check_nodes(cache, [source.files[0] for source in sources if source.files])
    processes = int(len(sources) / SESSIONS_FOR_A_PROCESS + sum(map(raw_bytes, sources)) / BYTES_FOR_A_PROCESS)
    if not processes:
        for source in sources:
            with as_in_a_task():
                row = try_to_prepare(space, source, cache)
            yield row
        return
    placement, cores = on_the_driver(connection), allocated_cores(os.environ)
    if len(readers) > 1:
        placement |= {"num_cpus": 1, "label_selector": nodes.on_nodes(*readers)}
        cores = int(sum(nodes.resource_of_each("CPU")))
    # The lineage is the same for all, and grows with the earlier runs' sessions, so it is sent once.
    shared = ray.put((relocated(space), code, sources[0].lineage))
    tasks = [partial(_prepare_remotely, shared, ray.put(source.inheriting(None)), cache) for source in sources]
    yield from dataset(tasks, min(cores, processes + 1), **placement).iter_rows()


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
    stored = set(cache.map(partial(download_entry, space, cache), sources)) if cache.scheme else set()
    entries = []
    progress.doing(f"preparing sessions, 0 of {len(sources)} done")
    for done, row in enumerate(_prepared_rows(space, code, sources, cache.local, connection), 1):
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
    entries = without_duplicates(entries, progress.notice)
    return entries, [entry for entry in entries if entry.scheme and entry.local not in stored]


@contextmanager
def shared_data(store: Store, run: Storage, plan: Plan, connection: Connection) -> Iterator[Any]:
    """A reference to the run's `SharedData`."""
    connection.progress.doing("loading the blocks")
    # Named by the run, so that resuming uses and deletes what a killed command has left.
    name = f"blocks-{hashlib.sha256(str(run).encode()).hexdigest()[:16]}"
    # A lone worker on this machine has nothing to be carried or sharded, and Ray Data's processes take long to start.
    alone = connection.kind == "private" and plan.workers == 1
    smallest = 0 if alone else min(nodes.resource_of_each("object_store_memory"))
    shared = SharedData.of(store, smallest, on_the_driver(connection), name)
    try:
        yield ray.put(shared)
    finally:
        if connection.kind != "private" and not connection.stop.error:
            ids = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["NodeID"] != nodes.this_node()]
            delete = ray.remote(num_cpus=0, max_retries=0)(delete_copies)
            tasks = [delete.options(label_selector=nodes.on_nodes(node)).remote(name) for node in ids]
            if tasks and not shared.references:
                ray.wait(tasks, num_returns=len(tasks), timeout=10)
