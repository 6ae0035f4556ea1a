"""The files under a folder, or in a zip of one, read in place."""

import io
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Self

import numpy as np
from natsort import natsorted

from raytrain_neuro.data.files.archive import DAMAGE, MAX_LOADED_BYTES, open_zip
from raytrain_neuro.data.folders import is_litter
from raytrain_neuro.messages import InputError


def in_number_order(names: Iterable[str]) -> list[str]:
    """2 comes before 10. The colon sorts a number where its digits would, so image.png comes before image1.png."""
    return natsorted(sorted(names), key=lambda name: re.sub(r"(\d+)", r":\1", name))


class FileTree:
    """Names are relative, with forward slashes. In a zip they are relative to the folder `prefix`, such as "a/b/"."""

    def __init__(self, path: Path, prefix: str = "") -> None:
        self.path = path
        self._zip = None if path.is_dir() else open_zip(path)
        self._members = {
            name.removeprefix(prefix): member
            for member in (self._zip.infolist() if self._zip else [])
            if (name := member.filename.replace("\\", "/")).startswith(prefix) and not name.endswith("/")
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._zip:
            self._zip.close()

    def __contains__(self, name: str) -> bool:
        return name in self._members if self._zip else (self.path / name).is_file()

    def names(self, folder: str = "") -> list[str]:
        """Every file at any depth under `folder`, which ends in a slash, in number order."""
        if self._zip:
            names = [name for name in self._members if name.startswith(folder)]
        else:
            files = (file for file in (self.path / folder).rglob("*") if file.is_file())
            names = [file.relative_to(self.path).as_posix() for file in files]
        return in_number_order(name for name in names if not is_litter(name))

    def read(self, name: str) -> bytes:
        if name not in self:
            raise InputError(f"{name} is missing. Copy the whole session again.")
        if self._zip and self._members[name].file_size > MAX_LOADED_BYTES:
            raise InputError(f"{name} is too large to read from a zip. Unzip the session.")
        try:
            return self._zip.read(self._members[name]) if self._zip else (self.path / name).read_bytes()
        except DAMAGE as error:
            raise InputError(f"{name} can't be read ({error}). Copy it again.") from error

    def array(self, name: str, *, mapped: bool = False) -> np.ndarray:
        """A .npy file's array. With `mapped`, one that isn't zipped stays on disk."""
        content = None if mapped and not self._zip and name in self else self.read(name)
        try:
            if content is None:
                return np.lib.format.open_memmap(self.path / name, mode="r")
            return np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)
        except (*DAMAGE, MemoryError) as error:
            if "object" in str(error).lower():
                raise InputError(
                    f"{name} holds Python objects, which are never unpickled. Save numbers, or text with .astype(str)."
                ) from error
            raise InputError(f"{name} is truncated or damaged ({error}). Copy or save it again.") from error

    def raw(self, name: str) -> np.ndarray:
        """A file's bytes, which stay on disk unless they are zipped."""
        if self._zip or name not in self:
            return np.frombuffer(self.read(name), np.uint8)
        return np.memmap(self.path / name, np.uint8, "r")
