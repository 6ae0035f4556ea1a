"""Ray Data carries the Arrow blocks from the driver's node, and each worker fetches only those of its shard."""

import os
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import ray
import ray.data
from ray.data.block import BlockMetadata

from raytrain_neuro.data.blocks import read_block, write_block
from raytrain_neuro.data.store import MANIFEST, STATISTICS, CacheFiles, Store
from raytrain_neuro.messages import RunError, describe

# Past this share of a node's object store, Ray would spill blocks and copy them back at each use.
OBJECT_STORE_SHARE = 0.4
MOST_READERS, BLOCKS_FOR_A_READER = 4, 200


class NodeError(RunError):
    """A fault of a worker's node, and not of its trial."""


class _ReadTasks(ray.data.Datasource):
    def __init__(self, functions: Sequence[Callable[[], list[pa.Table]]]) -> None:
        super().__init__()
        self._functions = functions

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[Any]:
        return [ray.data.ReadTask(function, BlockMetadata(None, None, None)) for function in self._functions]


def dataset(functions: Sequence[Callable[[], list[pa.Table]]], concurrency: int, **placement: Any) -> Any:
    """A block from each function, in order. Ray Data mustn't join or split them: sessions differ in their columns."""
    context = ray.data.DataContext.get_current().copy()
    context.enable_progress_bars, context.execution_options.preserve_order = False, True
    context.target_max_block_size = None
    with ray.data.DataContext.current(context):
        return ray.data.read_datasource(
            _ReadTasks(functions),
            override_num_blocks=len(functions),
            compute=ray.data.TaskPoolStrategy(concurrency),
            ray_remote_args={"max_retries": 3},
            **placement,
        )


def _read(path: str) -> list[pa.Table]:
    return [read_block(path)]


def _blocks(paths: Sequence[str], placement: dict[str, Any]) -> Any:
    readers = min(MOST_READERS, 1 + len(paths) // BLOCKS_FOR_A_READER)
    return dataset([partial(_read, path) for path in paths], readers, **placement)


@dataclass(frozen=True)
class SharedData:
    """A run's prepared sessions, for any node.

    Attributes:
        folders: The cache's folders, as the driver's node has them.
        small_files: Their manifests and statistics.
        references: The training and validation blocks by path, if they fit in the object store.
        placement: Ray's options for a task on the driver's node.
        copies: The name of the folder in which other nodes keep the blocks that don't fit.
    """

    folders: Sequence[Path]
    small_files: dict[Path, bytes]
    references: dict[str, Any]
    placement: dict[str, Any]
    copies: str

    @classmethod
    def of(cls, store: Store, object_store_bytes: float, placement: dict[str, Any], name: str) -> "SharedData":
        paths = [path for data in store for split in ("train", "val") for path in data.block_paths[split]]
        references = {}
        if (
            paths
            and sum(data.bytes["train"] + data.bytes["val"] for data in store)
            <= OBJECT_STORE_SHARE * object_store_bytes
        ):
            blocks = _blocks(paths, placement).materialize()
            references = dict(zip(paths, blocks.to_arrow_refs(), strict=True))
        small = [folder / file for folder in store.folders for file in (MANIFEST, STATISTICS)]
        return cls(store.folders, {path: path.read_bytes() for path in small}, references, placement, name)

    def store(self) -> Store:
        return Store(self.folders, FetchedBlocks(self))


def _copies_folder(name: str) -> Path:
    return Path(ray.get_runtime_context().get_temp_dir()) / name


def delete_copies(name: str) -> None:
    """Those on this node."""
    shutil.rmtree(_copies_folder(name), ignore_errors=True)


class FetchedBlocks(CacheFiles):
    """Fetches each block once, in the background. Those too many for the object store are kept on a local disk."""

    def __init__(self, shared: SharedData) -> None:
        self._shared, self._folder = shared, _copies_folder(shared.copies)
        self._arrivals: dict[str, Future[pa.Table | Path]] = {}
        self._thread = ThreadPoolExecutor(1)
        self.bytes = 0

    def read_bytes(self, path: Path) -> bytes:
        return self._shared.small_files[path]

    def block(self, path: str) -> pa.Table | Path:
        self.prefetch([path])
        return self._arrivals[path].result()

    def lost_a_file(self) -> bool:
        arrived = [one.result() for one in self._arrivals.values() if one.done() and not one.exception()]
        return not all(block.exists() for block in arrived if isinstance(block, Path))

    def prefetch(self, paths: Sequence[str]) -> None:
        if new := [path for path in paths if path not in self._arrivals]:
            self._arrivals |= {path: Future() for path in new}
            self._thread.submit(self._fetch, new)

    def _fetch(self, paths: list[str]) -> None:
        try:
            missing = []
            for path in paths:
                if path in self._shared.references:
                    self._arrive(path, ray.get(self._shared.references[path]))
                # A cache folder is named by its content, so one of that name here holds the same blocks.
                elif local := next(filter(Path.exists, (Path(path), self._copy(path))), None):
                    self._arrive(path, local)
                else:
                    missing.append(path)
            if missing:
                self._stream(missing)
        except Exception as error:
            problem = NodeError(f"Node {ray.util.get_node_ip_address()} can't fetch its data: {describe(error)}")
            for path in paths:
                with suppress(Exception):
                    self._arrivals[path].set_exception(problem)

    def _stream(self, paths: list[str]) -> None:
        shard = _blocks(paths, self._shared.placement)
        for path, table in zip(paths, shard.iter_batches(batch_size=None, batch_format="pyarrow"), strict=True):
            copy = self._copy(path)
            copy.parent.mkdir(parents=True, exist_ok=True)
            write_block(scratch := copy.with_suffix(f".{os.getpid()}"), table)  # The node's workers share the folder.
            self._arrive(path, scratch.replace(copy))

    def _copy(self, path: str) -> Path:
        return self._folder.joinpath(*Path(path).parts[-2:])

    def _arrive(self, path: str, block: pa.Table | Path) -> None:
        self.bytes += block.stat().st_size if isinstance(block, Path) else block.nbytes
        self._arrivals[path].set_result(block)
