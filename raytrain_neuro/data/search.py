"""Lists what one --data path holds, down to a given depth."""

from collections.abc import Callable, Iterator
from pathlib import Path

from raytrain_neuro.data.folders import expand, walk


def search(
    given: Path, depth: int, is_leaf: Callable[[Path], object] = lambda folder: False
) -> Iterator[tuple[Path, Path]]:
    """Each match of `given`, with each file under it. Leaves, and folders `depth` levels down, aren't entered."""
    for top in expand(given):
        yield from ((top, path) for path in _under(top, len(top.parts) + depth, is_leaf))


def _under(top: Path, deepest: int, is_leaf: Callable[[Path], object]) -> Iterator[Path]:
    return walk(top, lambda folder: [folder] if len(folder.parts) >= deepest or is_leaf(folder) else [])
