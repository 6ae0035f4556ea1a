"""Names a session's files, and makes sure that writing them loses nothing."""

import hashlib
import json
import re
import zipfile
from collections import Counter
from collections.abc import Sequence

import pyarrow.parquet

from raytrain_neuro.data.readers import hdf5
from raytrain_neuro.data.session import Session
from raytrain_neuro.errors import InputError
from raytrain_neuro.results.run import Run
from raytrain_neuro.storage import Storage

MARK_KEY = b"raytrain-neuro"
LONGEST_STEM = 50
WINDOWS_DEVICES = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)


def file_stems(ids: Sequence[str]) -> list[str]:
    """A distinct, portable name for each session: its id where that will do, and else a plain form with a hash."""
    alike = Counter(name.casefold() for name in ids)
    stems = []
    for name in ids:
        plain = re.sub(r"[^\w.-]+", "_", name).lstrip(".-")[:LONGEST_STEM]
        if WINDOWS_DEVICES.match(plain):
            plain = f"_{plain}"
        if not plain or plain != name or alike[name.casefold()] > 1:
            plain = f"{plain or 'session'}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:8]}"
        stems.append(plain)
    return stems


def mark_of(run: Run, session: Session) -> bytes:
    """Stored in each file, to say which run and recording it came from."""
    return json.dumps({"run": run.record.created, "data": session.digest}).encode()


def check_free(path: Storage, mark: bytes) -> None:
    """Only the same run's predictions for the same recording may be replaced."""
    if (path.exists() or path.local.is_symlink()) and _mark_in(path) != mark:
        raise InputError(
            f"{path} exists, and isn't this run's prediction for the same data. Move it, or give another --out."
        )


def _mark_in(path: Storage) -> bytes | None:
    local = path.download()
    try:
        if local.suffix == ".parquet":
            return (pyarrow.parquet.read_schema(local).metadata or {}).get(MARK_KEY)
        if local.suffix == ".nwb":
            with hdf5.open_file(local) as file:
                return bytes(file["general/notes"][()])
        with zipfile.ZipFile(local) as archive:
            return archive.comment
    except (OSError, ValueError, KeyError, TypeError, zipfile.BadZipFile):
        return None
