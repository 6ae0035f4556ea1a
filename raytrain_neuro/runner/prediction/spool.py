"""Holds a session's outputs on disk until all are made, and their lengths are known."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from raytrain_neuro.training.outputs import Rows

# A good size for a Parquet row group.
GROUP_BYTES = 32 << 20


class Spool:
    def __init__(self, batches: Iterable[Rows], folder: Path) -> None:
        self.types: dict[str, np.dtype] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._folder, self._groups = folder, 0
        held: list[Rows] = []
        size = 0
        for rows in filter(None, batches):
            held.append(rows)
            size += sum(array.nbytes for array in rows.values())
            if size >= GROUP_BYTES:
                self._add(held)
                held, size = [], 0
        if held:
            self._add(held)

    def _file(self, name: str, group: int) -> Path:
        return self._folder / f"output-{list(self.shapes).index(name)}-{group}.npy"

    def _add(self, held: list[Rows]) -> None:
        for name in held[0]:
            array = np.concatenate([rows[name] for rows in held])
            array = array.astype(str) if array.dtype == object else array
            self.types[name] = np.promote_types(self.types.get(name, array.dtype), array.dtype)
            self.shapes[name] = (self.shapes.get(name, (0,))[0] + len(array), *array.shape[1:])
            np.save(self._file(name, self._groups), array, allow_pickle=False)
        self._groups += 1

    def pieces(self, name: str) -> Iterator[np.ndarray]:
        return (np.load(self._file(name, group)).astype(self.types[name], copy=False) for group in range(self._groups))

    def groups(self) -> Iterator[Rows]:
        return (dict(zip(self.shapes, one, strict=True)) for one in zip(*map(self.pieces, self.shapes), strict=True))

    def mapped(self, name: str) -> np.ndarray:
        """The whole array, left on disk."""
        path = self._file(name, self._groups)
        with path.open("wb") as file:
            file.writelines(piece.tobytes() for piece in self.pieces(name))
        return np.asarray(np.memmap(path, self.types[name], "r", shape=self.shapes[name]))
