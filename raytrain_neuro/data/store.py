"""Reads rows of prepared sessions with a bounded share of their blocks in memory."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import safetensors.numpy

from raytrain_neuro.data.blocks import BlockView, read_block
from raytrain_neuro.data.plan import Extent, tile
from raytrain_neuro.data.session import SPLITS, Manifest, Session, Split

MANIFEST = "manifest.json"
STATISTICS = "statistics.safetensors"
CACHE_BYTES = 2 << 30
# Each mapped block takes one of the process's 65,530 memory maps.
CACHE_BLOCKS = 20_000


class CacheFiles:
    """Where a store's bytes come from: by default, files on this machine."""

    def read_bytes(self, path: Path) -> bytes:
        return path.read_bytes()

    def block(self, path: str) -> pa.Table | Path:
        """It, or a file on this machine that has it."""
        return Path(path)

    def prefetch(self, paths: Sequence[str]) -> None:
        """These blocks will be needed, in this order."""


class BlockCache:
    """Maps blocks into memory until `capacity` bytes are, and reads the rest from their files a row at a time.

    Batches are drawn at random, so replacing the least recently used block would map and unmap one for each row.
    """

    def __init__(self, files: CacheFiles, capacity: int) -> None:
        self.files = files
        self._capacity = capacity
        self._views: dict[str, BlockView] = {}
        self.bytes = 0

    def __getitem__(self, path: str) -> BlockView:
        if path not in self._views:
            self._views[path] = self._open(self.files.block(path))
        return self._views[path]

    def _open(self, block: pa.Table | Path) -> BlockView:
        if not isinstance(block, Path):
            return BlockView(block)
        if self.bytes + block.stat().st_size > self._capacity or len(self._views) >= CACHE_BLOCKS:
            return BlockView.unmapped(str(block))
        view = BlockView(read_block(block))
        self.bytes += view.bytes
        return view


class SessionData:
    """One prepared session's rows."""

    def __init__(self, folder: Path, manifest: Manifest, cache: BlockCache) -> None:
        self.session = manifest.session
        self.folder = folder
        self.cache = cache
        self.block_paths = {split: [str(folder / block.file) for block in manifest.blocks[split]] for split in SPLITS}
        self.bytes = {split: sum(block.bytes for block in manifest.blocks[split]) for split in SPLITS}
        self._starts = {split: np.cumsum([0] + [block.rows for block in manifest.blocks[split]]) for split in SPLITS}
        self._lengths = manifest.lengths

    def extent(self, split: Split) -> Extent:
        lengths = self._lengths[split] or [1] * self.session.rows[split]
        return Extent(np.asarray(lengths, np.int64), self.session.window or 1)

    def statistics(self) -> dict[str, np.ndarray]:
        """What the task's `statistics` estimated from the training split."""
        return safetensors.numpy.load(self.cache.files.read_bytes(self.folder / STATISTICS))

    def gather(self, split: Split, rows: np.ndarray, offsets: np.ndarray) -> dict[str, np.ndarray]:
        """Each column as a fresh array (rows, ...). Timed columns give a window from each offset."""
        window = self.session.window or 1
        blocks = np.searchsorted(self._starts[split], rows, side="right") - 1
        inner = rows - self._starts[split][blocks]
        places = [
            (self.cache[self.block_paths[split][block]], row, slice(offset, offset + window))
            for block, row, offset in zip(blocks.tolist(), inner.tolist(), offsets.tolist(), strict=True)
        ]
        return {
            name: np.array([view.row(name, column, row, bins) for view, row, bins in places])
            for name, column in self.session.columns.items()
        }

    def columns(self, split: Split, names: Collection[str] | None = None) -> dict[str, np.ndarray]:
        """Each whole column, or those named, as a new array. A timed one is (bins, ...), with its rows end to end."""
        views = zip(self.block_paths[split], np.diff(self._starts[split]), strict=True)
        rows = [(self.cache[path], row) for path, count in views for row in range(count)]
        return {
            name: (np.concatenate if column.kind == "timed" else np.array)(
                [view.row(name, column, row, slice(None)) for view, row in rows]
            )
            for name, column in self.session.columns.items()
            if names is None or name in names
        }

    def gather_across(self, split: Split, starts: np.ndarray, bins: int) -> dict[str, np.ndarray]:
        """As `gather`, for windows at `starts` bins into the rows laid end to end, which may run into the next row."""
        edges = self.row_edges(split)
        rows = np.searchsorted(edges, starts, side="right") - 1
        windows: dict[str, list[np.ndarray]] = {name: [] for name in self.session.columns}
        for first, start in zip(rows.tolist(), starts.tolist(), strict=True):
            parts = []
            for row in range(first, int(np.searchsorted(edges, start + bins))):
                block = int(np.searchsorted(self._starts[split], row, side="right")) - 1
                span = slice(max(0, start - edges[row]), start + bins - edges[row])
                parts.append((self.cache[self.block_paths[split][block]], int(row - self._starts[split][block]), span))
            for name, column in self.session.columns.items():
                values = [view.row(name, column, row, span) for view, row, span in parts]
                windows[name].append(np.concatenate(values) if column.kind == "timed" else values[0])
        return {name: np.array(values) for name, values in windows.items()}

    def row_edges(self, split: Split) -> np.ndarray:
        """(rows + 1,) the bin at which each row starts when they are laid end to end, and then their end."""
        return np.r_[0, np.cumsum(self.extent(split).lengths)]

    def chunks(self, split: Split, *, size: int = 256, limit: int | None = None) -> Iterator[dict[str, np.ndarray]]:
        """The split's samples in order, `size` at a time. With `limit`, at most that many, evenly spread."""
        rows, offsets = tile(self.extent(split))
        if limit is not None and len(rows) > limit:
            chosen = np.arange(limit) * len(rows) // limit
            rows, offsets = rows[chosen], offsets[chosen]
        for start in range(0, len(rows), size):
            yield self.gather(split, rows[start : start + size], offsets[start : start + size])

    def read(self, split: Split, *, limit: int | None = None) -> dict[str, np.ndarray]:
        """`chunks` as one array a column. Empty if the split has no samples."""
        return next(self.chunks(split, size=1 << 62, limit=limit), {})


def prefetch(splits: Iterable[tuple[SessionData, Split]]) -> None:
    """Start fetching the blocks of some sessions of one store, in this order."""
    if wanted := list(splits):
        wanted[0][0].cache.files.prefetch([path for data, split in wanted for path in data.block_paths[split]])


class Store(Sequence[SessionData]):
    """All the prepared sessions of a run."""

    def __init__(self, folders: Sequence[Path], files: CacheFiles | None = None, capacity: int = CACHE_BYTES) -> None:
        self.folders = list(folders)
        self.cache = BlockCache(files or CacheFiles(), capacity)
        self._data = []
        for index, folder in enumerate(folders):
            manifest = Manifest.model_validate_json(self.cache.files.read_bytes(folder / MANIFEST))
            manifest.session.index = index
            self._data.append(SessionData(folder, manifest, self.cache))
        self.sessions: list[Session] = [data.session for data in self._data]

    def part(self, number: int, parts: int) -> "Store":
        """One of so many equal runs of the sessions, numbered anew."""
        size = len(self) // parts
        return Store(self.folders[number * size : (number + 1) * size], self.cache.files)

    def __len__(self) -> int:
        return len(self._data)

    def __getitem__(self, index: int) -> SessionData:  # type: ignore[override]
        return self._data[index]
