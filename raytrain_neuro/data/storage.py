"""Files and folders on a local disk, in S3 or in Google Cloud Storage, through pyarrow.fs."""

import fnmatch
import functools
import glob
import os
import re
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from pyarrow import fs

from raytrain_neuro.messages import InputError, StorageError

PathLike = str | os.PathLike[str]
T = TypeVar("T")
SCHEMES = ("s3", "gs")
REQUEST_SECONDS = 10
PARALLEL_REQUESTS = 16
PART_BYTES, PART_ATTEMPTS, READ_ATTEMPTS = 8 << 20, 3, 20
REPLACED = "it was replaced while it was being read"


@dataclass(frozen=True)
class Storage:
    """A file or folder. A write leaves the old file or the new one, never half of one.

    Attributes:
        path: Absolute on a local disk, and `bucket/key` in an object store.
        scheme: Empty for a local disk.
    """

    path: str
    scheme: str = ""

    @classmethod
    def of(cls, given: "PathLike | Storage") -> "Storage":
        """From a user's path or URL."""
        if isinstance(given, Storage):
            return given
        text = os.fspath(given)
        # pathlib turns s3://bucket into s3:/bucket.
        if not (url := re.match(r"([A-Za-z][\w+.-]+)://(.*)", text) or re.match(r"(s3|gs):/(.*)", text)):
            # Not resolved: a link's own name is the session's id.
            return cls(os.path.abspath(Path(text).expanduser()))  # noqa: PTH100
        scheme, path = url[1].lower(), url[2].strip("/")
        if scheme not in SCHEMES:
            raise InputError(f"{scheme}:// isn't a known kind of storage. Give a path, s3://... or gs://...")
        if "@" in path.partition("/")[0] or re.match(r"[^/]*:", path) or re.search(r"\?\w+=", path) or not path:
            # The URL isn't repeated, as it may hold a key.
            raise InputError(f"Write {scheme}://BUCKET/PATH. Keys, region and endpoint come from the environment.")
        return cls(os.path.normpath(path), scheme)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.path}" if self.scheme else self.path

    def __truediv__(self, name: str) -> "Storage":
        return Storage(os.path.normpath(f"{self.path.rstrip('/')}/{name}"), self.scheme)

    @property
    def name(self) -> str:
        return PurePosixPath(self.path).name

    @property
    def parent(self) -> "Storage":
        return Storage(str(PurePosixPath(self.path).parent), self.scheme)

    @property
    def public(self) -> Path | str:
        """As users get it: a Path, or a URL."""
        return str(self) if self.scheme else Path(self.path)

    @property
    def local(self) -> Path:
        """The path itself, or where `download` puts this process's copy of it."""
        return downloads() / self.scheme / self.path if self.scheme else Path(self.path)

    def relative_to(self, folder: "Storage") -> str | None:
        inside = self.scheme == folder.scheme and PurePosixPath(self.path).is_relative_to(folder.path)
        return str(PurePosixPath(self.path).relative_to(folder.path)) if inside else None

    @contextmanager
    def _using(self, action: str) -> Iterator[Any]:
        try:
            yield _filesystem(self.scheme, self.path.partition("/")[0])
        except StorageError:
            raise
        except OSError as error:
            if isinstance(error, FileNotFoundError) and action == "read":
                raise
            cause = os.strerror(error.errno) if error.errno else " ".join(str(error).split())
            raise StorageError(f"{self} can't be {action}: {cause}") from error

    def _type(self) -> Any:
        with self._using("read") as filesystem:
            return filesystem.get_file_info(self.path).type

    def exists(self) -> bool:
        return bool(self._type() != fs.FileType.NotFound)

    def is_dir(self) -> bool:
        return bool(self._type() == fs.FileType.Directory)

    def entries(self, *, recursive: bool = False) -> dict[str, fs.FileInfo]:
        """What a folder holds, by relative path. A missing folder holds nothing."""
        # In Google Cloud Storage, only a recursive listing shows a folder that has no marker object.
        deep = recursive or self.scheme == "gs"
        with self._using("read") as filesystem:
            found = filesystem.get_file_info(fs.FileSelector(self.path, allow_not_found=True, recursive=deep))
        entries = {}
        for entry in found:
            name = entry.path[len(self.path) :].strip("/")
            top = name if recursive else name.partition("/")[0]
            entries[top] = entry if top == name else fs.FileInfo(f"{self.path}/{top}", fs.FileType.Directory)
        return entries

    def files(self) -> list[str]:
        """The relative paths of the files at any depth."""
        return sorted(name for name, entry in self.entries(recursive=True).items() if entry.is_file)

    def glob(self) -> list["Storage"]:
        """What this names, as a path or else as a pattern. A `**` stands for the whole folder that it is in."""
        if not glob.has_magic(self.path) or self.exists():
            return [self] if self.exists() else []
        folders = [folder for folder in self.parent.glob() if folder.is_dir()]
        if self.name == "**" or "**" in self.parent.path:
            return folders
        return [folder / name for folder in folders for name in fnmatch.filter(folder.entries(), self.name)]

    def read_bytes(self) -> bytes:
        # From an object store, a stream would take a request for each 256 kB.
        with self._using("read") as filesystem:
            for _ in range(READ_ATTEMPTS):
                with filesystem.open_input_file(self.path) as file:
                    content = b"".join(self._parts(file)) if self.scheme else file.read()
                    if not self._was_replaced(filesystem, file):
                        return content
            raise OSError(REPLACED)

    def _was_replaced(self, filesystem: Any, file: Any) -> bool:
        """An object's size and its content come in separate requests, so a newer one may have been cut short."""
        if not self.scheme:
            return False
        with filesystem.open_input_file(self.path) as now:
            return bool((now.size(), now.metadata()) != (file.size(), file.metadata()))

    def _parts(self, file: Any) -> Iterator[bytes]:
        """An object's content in order. A few parts are fetched at once, and one that fails is tried again."""

        def read(start: int) -> bytes:
            for attempt in range(1, PART_ATTEMPTS):
                with suppress(OSError):
                    return file.read_at(PART_BYTES, start)
                time.sleep(0.1 * attempt)
            return file.read_at(PART_BYTES, start)

        starts = range(0, file.size(), PART_BYTES)
        for first in range(0, len(starts), PARALLEL_REQUESTS):
            yield from (_part_threads().map if len(starts) > 1 else map)(read, starts[first:][:PARALLEL_REQUESTS])

    def write_bytes(self, content: bytes) -> None:
        if self.scheme:
            with self._using("written") as filesystem, filesystem.open_output_stream(self.path, None) as file:
                file.write(content)
        else:
            with self.writing() as scratch:
                scratch.write_bytes(content)

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """A local scratch file, which takes this file's place when the block ends."""
        scratch = self.local.with_name(f".{uuid.uuid4().hex[:8]}.partial{self.local.suffix}")
        with self._using("written"):
            scratch.parent.mkdir(parents=True, exist_ok=True)
            try:
                yield scratch
                if self.scheme:
                    self._upload_file(scratch)
                else:
                    with scratch.open("rb+") as file:
                        os.fsync(file.fileno())
                    scratch.replace(self.path)
            finally:
                scratch.unlink(missing_ok=True)

    def delete(self) -> None:
        """A file, or a folder with all that it holds. It needn't exist."""
        with self._using("deleted") as filesystem, suppress(FileNotFoundError):
            if (kind := self._type()) != fs.FileType.NotFound:
                (filesystem.delete_dir if kind == fs.FileType.Directory else filesystem.delete_file)(self.path)

    def download(self) -> Path:
        """`local`, brought up to date. Readers need real files."""
        if self.scheme:
            with self._using("read") as filesystem:
                entry = filesystem.get_file_info(self.path)
            entries = [entry] if entry.is_file else self.entries(recursive=True).values()
            files = {Storage(one.path, self.scheme): one for one in entries if one.is_file}
            files = {file: one for file, one in files.items() if ".." not in file.path.split("/")}
            for gone in set(filter(Path.is_file, self.local.rglob("*"))) - {file.local for file in files}:
                gone.unlink()
            self.map(lambda file: file._download_file(files[file]), files)
        return self.local

    def _download_file(self, entry: fs.FileInfo) -> None:
        local = self.local
        if not local.exists() or (local.stat().st_size, local.stat().st_mtime_ns) != (entry.size, entry.mtime_ns):
            with (
                Storage(str(local)).writing() as scratch,
                self._using("read") as filesystem,
                filesystem.open_input_file(self.path) as file,
                scratch.open("wb") as copy,
            ):
                copy.writelines(self._parts(file))
                if self._was_replaced(filesystem, file):
                    raise OSError(REPLACED)
            os.utime(local, ns=(entry.mtime_ns, entry.mtime_ns))

    def upload(self) -> None:
        """Store the file or folder at `local`."""
        if self.scheme:
            paths = [self.local, *self.local.rglob("*")]
            files = [self / path.relative_to(self.local).as_posix() for path in paths if path.is_file()]
            self.map(lambda file: file._upload_file(file.local), files)

    def _upload_file(self, path: Path) -> None:
        with self._using("written") as filesystem:
            fs.copy_files(str(path), self.path, fs.LocalFileSystem(), filesystem)

    def map(self, function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        """In parallel for an object store, where each request is a wait."""
        if not self.scheme:
            return list(map(function, items))
        with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
            return list(pool.map(function, items))


@functools.cache
def _part_threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(PARALLEL_REQUESTS)


@functools.cache
def _downloads() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="raytrain-neuro-", ignore_cleanup_errors=True)


def downloads() -> Path:
    """A folder for this process's copies of files, which is deleted when it ends."""
    return Path(_downloads().name)


def with_urls(text: str) -> str:
    """A message with the paths of downloaded copies put back to their URLs."""
    return re.sub(rf"{re.escape(str(downloads()))}/(s3|gs)/", r"\1://", text)


@contextmanager
def naming_urls() -> Iterator[None]:
    """A reader's message names the downloaded copy of a file, and the user knows its URL."""
    try:
        yield
    except InputError as error:
        error.args = (with_urls(str(error)),)
        raise


@functools.cache
def _filesystem(scheme: str, bucket: str) -> fs.FileSystem:
    if not scheme:
        return fs.LocalFileSystem()
    if scheme == "gs":
        return fs.GcsFileSystem(retry_time_limit=timedelta(seconds=2 * REQUEST_SECONDS))
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    return fs.S3FileSystem(
        region=region or ("us-east-1" if endpoint else fs.resolve_s3_region(bucket)),
        endpoint_override=endpoint,
        connect_timeout=REQUEST_SECONDS,
        request_timeout=REQUEST_SECONDS,
        retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=2),
        allow_delayed_open=True,  # A small file is then one request, not three.
    )
