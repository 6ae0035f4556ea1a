"""Zip archives and NumPy's .npy and .npz files, read without unpickling and without trusting the sizes they claim."""

import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO

import numpy as np

from raytrain_neuro.messages import InputError

MAX_UNPACKED_BYTES = 64 * 10**9
MAX_MEMBERS = 2_000_000
MAX_LOADED_BYTES = 8 * 10**9
# Past this size, a member may be at most this many times its packed size. Sparse float64 counts reach about 700.
SUSPECT_BYTES, MAX_RATIO = 1 << 29, 950
DAMAGE = (OSError, EOFError, ValueError, RuntimeError, SyntaxError, tokenize.TokenError, zipfile.BadZipFile, zlib.error)


@contextmanager
def _intact(name: object) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (PermissionError, FileNotFoundError) as error:
        raise InputError(f"{name}: can't be read ({error.strerror}).") from error
    except DAMAGE as error:
        raise InputError(f"{name}: is truncated or damaged ({error}). Copy or save it again.") from error


def open_zip(path: Path) -> zipfile.ZipFile:
    """The open archive, unless it is damaged or claims to unpack to too many bytes."""
    with _intact(path):
        archive = zipfile.ZipFile(path)
    members = archive.infolist()
    claimed = sum(member.file_size for member in members)
    problem = None
    if len(members) > MAX_MEMBERS:
        problem = f"has {len(members):,} members, and the limit is {MAX_MEMBERS:,}. Split it up"
    elif claimed > MAX_UNPACKED_BYTES:
        problem = f"unpacks to {claimed / 1e9:,.1f} GB, and the limit is {MAX_UNPACKED_BYTES / 1e9:g} GB. Split it up"
    elif claimed > max(SUSPECT_BYTES, MAX_RATIO * path.stat().st_size):
        problem = f"claims {claimed / 1e9:,.1f} GB, over {MAX_RATIO} times its own size. Save it without compression"
    if problem:
        archive.close()
        raise InputError(f"{path}: {problem}.")
    return archive


@dataclass(frozen=True)
class StoredArray:
    """An array in a .npy file, or in a `member` of an .npz file, of which only the header has been read."""

    path: Path
    member: str | None
    shape: tuple[int, ...]
    dtype: np.dtype
    fortran: bool
    offset: int

    def __str__(self) -> str:
        return f"{self.path}: {self.member.removesuffix('.npy')}" if self.member else str(self.path)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def load(self, *, limit: int = MAX_LOADED_BYTES) -> np.ndarray:
        """The whole array, if it has at most `limit` bytes."""
        if (size := self.size * max(1, self.dtype.itemsize)) > limit:
            raise InputError(f"{self}: has {size / 1e9:,.2f} GB, and the limit is {limit / 1e9:g} GB. Split it up.")
        with self._open() as file:
            return np.lib.format.read_array(file, allow_pickle=False)

    def __getitem__(self, rows: slice) -> np.ndarray:
        """Only a Fortran-ordered matrix is loaded whole."""
        if self.fortran and self.size != max(self.shape, default=1):
            return self._whole[rows]
        first, last, _ = rows.indices(self.shape[0])
        width = math.prod(self.shape[1:]) * self.dtype.itemsize
        if (last - first) * width > MAX_LOADED_BYTES:
            raise InputError(f"{self}: is over the limit of {MAX_LOADED_BYTES / 1e9:g} GB. Split it up.")
        with _intact(self), nullcontext(self._member) if self.member else self._open() as file:
            file.seek(self.offset + first * width)
            values = np.frombuffer(bytearray(file.read((last - first) * width)), self.dtype)
        return values.reshape(last - first, *self.shape[1:])

    @cached_property
    def _whole(self) -> np.ndarray:
        return self.load()

    @cached_property
    def _member(self) -> IO[bytes]:
        """It stays open, since a new one would unpack all that comes before the rows again."""
        self.refuse_objects()
        with open_zip(self.path) as archive:
            return archive.open(self.member or "")

    def pieces(self, size: int) -> Iterator[np.ndarray]:
        """The flattened array in C order, `size` values at a time. Only a Fortran-ordered one is loaded whole."""
        if self.fortran and self.size != max(self.shape, default=1):
            values = self.load()
            return (values.flat[start : start + size] for start in range(0, self.size, size))
        return self._pieces(size)

    def refuse_objects(self) -> None:
        if self.dtype.hasobject:
            raise InputError(
                f"{self}: holds Python objects, which are never unpickled. Save numbers, or text with .astype(str)."
            )

    def _pieces(self, size: int) -> Iterator[np.ndarray]:
        with self._open() as file:
            file.read(self.offset)
            for start in range(0, self.size, size):
                count = min(size, self.size - start)
                yield np.frombuffer(file.read(count * self.dtype.itemsize), self.dtype, count)

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        self.refuse_objects()
        if self.member is None:
            with _intact(self), self.path.open("rb") as file:
                yield file
        else:
            with _intact(self), open_zip(self.path) as archive, archive.open(self.member) as member:
                yield member


def npy_array(path: Path) -> StoredArray:
    """The array of a .npy file, after checking that the file is as long as its header says."""
    with _intact(path), path.open("rb") as file:
        return _describe(file, path.stat().st_size, path, None)


def npz_arrays(path: Path) -> dict[str, StoredArray]:
    """The arrays of an .npz file, by name, checked in the same way."""
    arrays = {}
    with open_zip(path) as archive, _intact(path):
        for member in archive.infolist():
            if member.filename.endswith(".npy"):
                with archive.open(member) as file:
                    arrays[member.filename[:-4]] = _describe(file, member.file_size, path, member.filename)
    return arrays


def _describe(file: IO[bytes], file_bytes: int, path: Path, member: str | None) -> StoredArray:
    major, _ = np.lib.format.read_magic(file)
    read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    shape, fortran, dtype = read_header(file)
    array = StoredArray(path, member, shape, dtype, fortran, file.tell())
    claimed, present = array.size * dtype.itemsize, file_bytes - array.offset
    if not dtype.hasobject and (claimed > present or min(shape, default=0) < 0):
        raise InputError(
            f"{array}: is truncated: it claims {claimed:,} bytes and has {present:,}. Copy or save it again."
        )
    return array
