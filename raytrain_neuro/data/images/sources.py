"""Points at one session in any image format, and opens it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from raytrain_neuro.data.images import simulation
from raytrain_neuro.data.images.config import ImageDataConfig
from raytrain_neuro.data.images.recording import Recording
from raytrain_neuro.data.readers import experanto, image_arrays, picture_files, sensorium
from raytrain_neuro.data.readers.archive import npz_arrays
from raytrain_neuro.data.readers.file_tree import FileTree
from raytrain_neuro.data.source import Source
from raytrain_neuro.data.spikes.sources import reading
from raytrain_neuro.errors import InputError

FOLDER_FORMATS = {"sensorium": sensorium, "experanto": experanto}


@dataclass(frozen=True)
class ImageSource(Source):
    """`root` is the session's file, folder or zip. `options` has its `format`, and its `prefix` inside a zip."""

    root: Path | None = None

    def __str__(self) -> str:
        return str(self.root) if self.root else f"session {self.id}"


@contextmanager
def open_recording(source: Source, config: ImageDataConfig) -> Iterator[Recording]:
    """The session's trials. Any failure while they are in use names the source."""
    assert isinstance(source, ImageSource)
    kind = source.options["format"]
    with reading(source):
        if kind == "unreadable":
            raise InputError(source.options["problem"])
        if source.root is None:
            yield simulation.simulate(source.id) if kind == "simulated" else image_arrays.read(source.arrays)
        elif kind == "npz":
            stored = npz_arrays(source.root)
            yield image_arrays.read(
                {name: array.load() for name, array in stored.items() if name in image_arrays.NAMES}
            )
        else:
            with FileTree(source.root, source.options.get("prefix", "")) as tree:
                if kind == "pictures":
                    yield picture_files.read(tree, source.files[-1])
                else:
                    yield FOLDER_FORMATS[kind].read(tree, config)
