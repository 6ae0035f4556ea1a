"""A Zarr folder, seen as h5py shows an HDF5 file.

hdmf-zarr, which writes NWB in Zarr, unpickles the references in it. The zarr library refuses those arrays, and then
can't list their group, so the folder is listed here.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

MARKERS = (".zgroup", ".zarray", "zarr.json")


def is_zarr(folder: Path) -> bool:
    return any((folder / marker).exists() for marker in MARKERS)


def _open(path: Path) -> Any:
    import zarr

    if (path / ".zgroup").exists():
        return zarr.open_group(path, mode="r", use_consolidated=False)
    return zarr.open(path, mode="r")


class ZarrGroup(Mapping[str, Any]):
    def __init__(self, path: Path, root: Path) -> None:
        self._path, self._root, self.name = path, root, "/" + path.relative_to(root).as_posix()
        self.attrs = dict(_open(path).attrs)

    @cached_property
    def _children(self) -> dict[str, Path]:
        links = [link for link in self.attrs.get("zarr_link", []) if link["source"] == "." and ".." not in link["path"]]
        own = {child.name: child for child in sorted(self._path.iterdir()) if is_zarr(child)}
        return own | {link["name"]: self._root / link["path"].lstrip("/") for link in links}

    def __getitem__(self, name: str) -> Any:
        first, _, rest = name.partition("/")
        try:
            child = _open(path := self._children[first])
        except (ValueError, TypeError) as error:  # It is pickled, or one of the dates that hdmf-zarr saves oddly.
            raise KeyError(name) from error
        child = child if hasattr(child, "shape") else ZarrGroup(path, self._root)
        return child[rest] if rest else child

    def __iter__(self) -> Iterator[str]:
        return iter(self._children)

    def __len__(self) -> int:
        return len(self._children)
