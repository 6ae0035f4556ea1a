"""Ray Data prepares the sessions in parallel, and holds their Arrow blocks for all the trials."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import ray
import ray.data

from raytrain_neuro.cluster.nodes import check_shared, smallest_object_store
from raytrain_neuro.cluster.stopping import Stop
from raytrain_neuro.data.blocks import read_block
from raytrain_neuro.data.config import SKIP_HINT, SKIP_KEY
from raytrain_neuro.data.source import Source
from raytrain_neuro.data.store import Store
from raytrain_neuro.errors import InputError, RunError, describe
from raytrain_neuro.results.folder import RunFolder
from raytrain_neuro.results.progress import Progress
from raytrain_neuro.results.request import Compute, absolute
from raytrain_neuro.results.source_copy import importable
from raytrain_neuro.spaces.space import Space
from raytrain_neuro.training.preparation import prepare

# Past this share of the object store, Ray would spill blocks to disk and copy them back at each use.
# They are on disk already, so workers then map the cache's files instead.
OBJECT_STORE_SHARE = 0.4


def _configure() -> None:
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.execution_options.preserve_order = True


def _prepare_one(row: dict[str, Any], *, sources: list[Any], space: Space, code: Path, cache: Path) -> dict[str, str]:
    space = importable(space, code)
    task, config = space.task_class, space.config()
    source = ray.get(sources[int(row["id"])])
    try:
        return {"folder": str(prepare(task, config, source, cache)), "error": ""}
    except InputError as error:
        return {"folder": "", "error": str(error)}
    except Exception as error:
        return {"folder": "", "error": f"{source}: can't be prepared: {describe(error)}"}


def prepare_sessions(
    space: Space, sources: Sequence[Source], run: RunFolder, compute: Compute, stop: Stop, progress: Progress
) -> list[Path]:
    """Each usable session's folder in the cache."""
    cache, code = absolute(compute.cache_dir or run.cache), run.source
    try:
        cache.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{cache} can't be written ({error.strerror}). Choose another --cache-dir.") from error
    check_shared([run.path, cache], [source.files[0] for source in sources if source.files])
    _configure()
    shared = {"sources": [ray.put(source) for source in sources], "space": space, "code": code, "cache": cache}
    dataset = ray.data.range(len(sources), override_num_blocks=len(sources)).map(_prepare_one, fn_kwargs=shared)
    folders = []
    for row in dataset.iter_rows():
        if not row["error"]:
            folders.append(Path(row["folder"]))
        elif space.values[SKIP_KEY]:
            progress.notice(f"Skipped: {row['error']}")
        else:
            raise InputError(row["error"] + (SKIP_HINT if len(sources) > 1 and SKIP_KEY not in row["error"] else ""))
        if stop():
            raise RunError(
                f"The time budget was spent before any training, with {len(folders)} of {len(sources)} sessions "
                f"prepared. They are kept: repeat the command with --out {run.path} and a longer budget."
            )
    if not folders:
        raise InputError("No session could be read.")
    return folders


def _load_one(batch: pa.Table, *, paths: list[str]) -> pa.Table:
    return read_block(paths[batch["id"][0].as_py()])


class SharedBlocks:
    """The training and validation blocks in the object store, by path. Test blocks are never put there."""

    def __init__(self, store: Store) -> None:
        paths = [path for data in store for split in ("train", "val") for path in data.block_paths[split]]
        self.bytes = sum(data.bytes["train"] + data.bytes["val"] for data in store)
        self.references: dict[str, Any] = {}
        if self.bytes <= OBJECT_STORE_SHARE * smallest_object_store():
            _configure()
            numbers = ray.data.range(len(paths), override_num_blocks=len(paths))
            blocks = numbers.map_batches(_load_one, batch_size=None, batch_format="pyarrow", fn_kwargs={"paths": paths})
            # Lazy tasks would wait for ever once the workers hold every CPU.
            self.references = dict(zip(paths, blocks.materialize().to_arrow_refs(), strict=True))

    def fetch(self, path: str) -> pa.Table:
        if path in self.references:
            try:
                return ray.get(self.references[path], timeout=5)
            except ray.exceptions.RayError:
                del self.references[path]  # Its node has died, but the cache has the block too.
        return read_block(path)
