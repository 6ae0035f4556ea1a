"""run-manifest.json: what a run folder must hold, so that a partial or damaged copy can't pass for another run."""

import hashlib
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from raytrain_neuro.data.storage import Storage
from raytrain_neuro.messages import DamagedRunError
from raytrain_neuro.runs.migration.documents import earlier_manifest
from raytrain_neuro.runs.records import RunManifest

_LOCKS: defaultdict[Storage, threading.Lock] = defaultdict(threading.Lock)


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def verified(file: Storage, expected: str | None) -> bytes:
    """A file's content, which must have the expected checksum if there is one."""
    try:
        content = file.read_bytes()
    except FileNotFoundError:
        raise DamagedRunError(f"{file} is missing. Copy it again.") from None
    if expected and checksum(content) != expected:
        raise DamagedRunError(f"{file} is damaged: it isn't what the run stored. Copy it again.")
    return content


class ManifestFile:
    """Reads and replaces the files that the manifest lists.

    New files are first put in `staged`, under their checksums. Writing the manifest then replaces them all at once,
    so whenever a command dies, a reader finds either the old ones or the new.
    """

    def __init__(self, folder: Storage) -> None:
        self._folder = folder
        self.file = folder / "run-manifest.json"
        self.staged = folder / ".staged"

    def read(self) -> RunManifest:
        try:
            return RunManifest.model_validate_json(self.file.read_bytes())
        except FileNotFoundError:
            if earlier := earlier_manifest(self._folder):
                return earlier
            if self.file.exists():  # It was written meanwhile.
                return self.read()
            problem = "missing. Copy it again, or resume the run to go on with the files that are there"
        except ValueError:
            problem = "damaged. Copy it again, or delete it and resume the run to go on with the files that are there"
        raise DamagedRunError(f"{self.file} is {problem}.")

    def write(self, manifest: RunManifest) -> None:
        self.file.write_bytes(f"{manifest.model_dump_json()}\n".encode())

    @contextmanager
    def changed(self) -> Iterator[RunManifest]:
        """For the command that has claimed the folder, from any thread."""
        with _LOCKS[self.file]:
            yield (manifest := self.read())
            self.write(manifest)

    def content(self, name: str) -> bytes | None:
        """None if the run has no such file, whatever else lies there under that name."""
        while (expected := self.read().checksums.get(name)) is not None:
            try:
                return verified(self._folder / name, expected)
            except DamagedRunError:
                for file in (self.staged / expected, self._folder / name) if expected else ():
                    with suppress(DamagedRunError):
                        return verified(file, expected)
                if self.read().checksums.get(name) == expected:
                    raise
        return None

    def foreign(self, *files: Storage) -> list[Storage]:
        """Those of these files that exist, and that the run didn't write."""
        manifest = self.read()
        unlisted = [file for file in files if file.name not in manifest.checksums and file.exists()]
        return [file for file in unlisted if file.is_dir() or checksum(file.read_bytes()) not in manifest.replaced]

    def store(self, files: Mapping[Storage, bytes]) -> None:
        checksums = {file.name: checksum(content) for file, content in files.items()}
        for file, content in files.items():
            (self.staged / checksums[file.name]).write_bytes(content)
        with self.changed() as manifest:
            manifest.replaced |= {manifest.checksums[name] for name in checksums if name in manifest.checksums}
            manifest.checksums |= checksums
        self._place_staged()

    def remove(self, *files: Storage) -> None:
        """Take files out of the run, and delete those that are as it wrote them."""
        if any(file.name in self.read().checksums for file in files):
            with self.changed() as manifest:
                manifest.replaced |= {manifest.checksums.pop(f.name) for f in files if f.name in manifest.checksums}
        for file in set(files) - set(self.foreign(*files)):
            file.delete()
        self._place_staged()

    def _place_staged(self) -> None:
        """This includes what a command that died has left there."""
        if staged := self.staged.entries():
            for name, expected in self.read().checksums.items():
                if expected in staged:
                    (self._folder / name).write_bytes(verified(self.staged / expected, expected))
            self.staged.delete()
