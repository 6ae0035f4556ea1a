"""Opens text files, gzipped or not, in any encoding that editors and spreadsheets save them in."""

import functools
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import chardet

from raytrain_neuro.messages import InputError

ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
MAX_LINE = 1 << 22
MAX_GZIP_RATIO = 150


def open_bytes(path: Path) -> Any:
    """Unpacked by its content, because browsers unpack downloads and leave the name as it was."""
    with path.open("rb") as file:
        packed = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if packed else path.open("rb")


@functools.lru_cache(64)
def _encoding(path: Path, size: int, modified: int, head: bool) -> str:
    """Also checks the limits, since a file's only accent may be anywhere in it."""
    sample = b""
    with open_bytes(path) as file:
        while not (head and sample) and (block := file.read(MAX_LINE)):
            if file.tell() > 2 * MAX_LINE + MAX_GZIP_RATIO * size:
                raise InputError(f"{path}: unpacks to over {MAX_GZIP_RATIO} times its size. Unpack it first.")
            if len(block) == MAX_LINE and b"\n" not in block and b"\r" not in block:
                raise InputError(f"{path}: has a line of over {MAX_LINE:,} characters. Check that it is text.")
            if not sample or (sample.isascii() and not block.isascii()):
                sample = block
    return chardet.detect(sample, max_bytes=MAX_LINE, include_encodings=ENCODINGS)["encoding"] or "utf-8"


@contextmanager
def open_text(path: Path, *, head: bool = False) -> Iterator[IO[str]]:
    """Every line end reads as a newline. `head` promises to read only the start, and opens a long file sooner."""
    try:
        encoding = _encoding(path, path.stat().st_size, path.stat().st_mtime_ns, head)
        with io.TextIOWrapper(open_bytes(path), encoding, errors="replace") as text:
            yield text
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: can't be read ({getattr(error, 'strerror', None) or error}).") from error
