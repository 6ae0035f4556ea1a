"""Prepares data and builds the loop in this process, without Ray: for tests, debuggers and benchmarks."""

from pathlib import Path
from typing import Any

from raytrain_neuro.data.seen import Lineage
from raytrain_neuro.data.source import check_unique_ids
from raytrain_neuro.data.store import Store
from raytrain_neuro.training.config import TaskConfig
from raytrain_neuro.training.loop import Loop
from raytrain_neuro.training.preparation import prepare
from raytrain_neuro.training.task import Data, Task


def local_store(
    task: type[Task],
    config: TaskConfig,
    data: Data,
    cache: Path,
    *,
    whole: bool = False,
    lineage: Lineage | None = None,
) -> Store:
    sources = [source.inheriting(lineage) for source in task.sources(data, config)]
    check_unique_ids(sources)
    return Store([prepare(task, config, source, cache, whole=whole) for source in sources])


def local_loop(task: type[Task], config: TaskConfig, data: Data, cache: Path, **options: Any) -> Loop:
    """`options` are the Loop's: objective, device, collective."""
    store = local_store(task, config, data, cache)
    return Loop(task(config, store.sessions), store, **options)
