"""Collects a session's rows into size-capped Arrow files."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from raytrain_neuro.data import blocks
from raytrain_neuro.data.duplicates import Fingerprint
from raytrain_neuro.data.plan import window_counts
from raytrain_neuro.data.session import SPLITS, Block, Column, Manifest, Session, Split

BLOCK_BYTES = 8 << 20


class SessionWriter:
    """What a task's `read` writes one session to. It holds about a block a split in memory.

    Attributes:
        info: JSON values that the model is built from, kept in the run folder.
        notes: Sentences for the user, about anything left out or assumed.
        window: Bins in a window. Set it if any column is timed.
        whole: True when the rows are only to be predicted, so a reader can skip splitting and leave no gaps.
        trained: With `whole`, the session of this id as the model knows it, and `digest` of the data now read.
        fingerprint: Lets a second copy of the recording be found and left out.
        folder: Where the blocks go. A reader may keep temporary files here.
    """

    def __init__(self, folder: Path, *, whole: bool = False, block_bytes: int = BLOCK_BYTES) -> None:
        self.info: dict[str, Any] = {}
        self.notes: list[str] = []
        self.window: int | None = None
        self.fingerprint = Fingerprint()
        self.whole = whole
        self.trained: Session | None = None
        self.digest = ""
        self.subject = ""
        self.intervals: dict[Split, list[tuple[float, float]]] = {}
        self.folder = folder
        self._block_bytes = block_bytes
        self._columns: dict[str, Column] = {}
        self._pending: dict[Split, list[pa.Table]] = {split: [] for split in SPLITS}
        self._pending_bytes = dict.fromkeys(SPLITS, 0)
        self._blocks: dict[Split, list[Block]] = {split: [] for split in SPLITS}
        self._lengths: dict[Split, list[int]] = {split: [] for split in SPLITS}

    def add(self, split: Split, /, **values: Any) -> None:
        """Append rows to "train", "val" or "test". Every call gives the same columns, each one of:

        - an array (rows, ...) of numbers, or (rows,) of text;
        - a scipy sparse matrix (rows, features), which stays sparse until it is in a batch;
        - a list of (bins, ...) arrays: a timed column, from which batches cut windows.
        """
        if split not in SPLITS:
            raise ValueError(f"A split is one of {SPLITS}, not {split!r}.")
        values = {name: rows.tocsr() if hasattr(rows, "tocsr") else rows for name, rows in values.items()}
        sizes = {name: len(rows) if isinstance(rows, list) else rows.shape[0] for name, rows in values.items()}
        if len(set(sizes.values())) != 1:
            raise ValueError(f"Every column needs the same number of rows, but they have {sizes}.")
        if not any(sizes.values()):
            return
        columns = {name: blocks.column_of(rows) for name, rows in values.items()}
        if self._columns and columns != self._columns:
            raise ValueError(f"The columns changed within a session, from {self._columns} to {columns}.")
        self._columns = self._columns or columns
        timed = [name for name, column in columns.items() if column.kind == "timed"]
        if timed:
            self._lengths[split] += [len(row) for row in values[timed[0]]]

        ends = np.cumsum(np.sum([blocks.row_bytes(values[name], columns[name]) for name in columns], axis=0))
        start = 0
        while start < len(ends):
            before = int(ends[start - 1]) if start else 0
            room = self._block_bytes - self._pending_bytes[split]
            stop = int(np.searchsorted(ends, before + room, side="right"))
            if stop <= start and self._pending[split]:
                self._flush(split)
                continue
            stop = max(stop, start + 1)
            table = blocks.to_table({name: rows[start:stop] for name, rows in values.items()}, self._columns)
            if self._pending[split] and table.schema != self._pending[split][0].schema:
                self._flush(split)
            self._pending[split].append(table)
            self._pending_bytes[split] += int(ends[stop - 1]) - before
            start = stop

    def _flush(self, split: Split) -> None:
        if self._pending[split]:
            table = pa.concat_tables(self._pending[split])
            block = Block(file=f"{split}-{len(self._blocks[split]):05}.arrow", rows=len(table), bytes=table.nbytes)
            blocks.write_block(self.folder / block.file, table)
            self._blocks[split].append(block)
            self._pending[split], self._pending_bytes[split] = [], 0

    def close(self, session_id: str, digest: str) -> Manifest:
        if any(self._lengths.values()) and not self.window:
            raise ValueError("A session with a timed column needs `writer.window`.")
        for split in SPLITS:
            self._flush(split)
        session = Session(
            id=session_id,
            info=self.info,
            window=self.window,
            columns=self._columns,
            rows={split: sum(block.rows for block in self._blocks[split]) for split in SPLITS},
            windows=window_counts(self._lengths, self.window) if self.window and any(self._lengths.values()) else {},
            notes=self.notes,
            digest=digest,
            subject=self.subject,
            intervals=self.intervals,
        )
        return Manifest(session=session, blocks=self._blocks, lengths=self._lengths, fingerprint=self.fingerprint)
