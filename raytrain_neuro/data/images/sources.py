"""Points at one session in any image format, and opens it."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from raytrain_neuro.data.files.archive import npz_arrays
from raytrain_neuro.data.images import experanto, image_arrays, picture_files, sensorium, simulation
from raytrain_neuro.data.images.config import ImageDataConfig
from raytrain_neuro.data.images.file_tree import FileTree
from raytrain_neuro.data.images.recording import Recording
from raytrain_neuro.data.images.tiers import own_splits
from raytrain_neuro.data.source import CheckedSource, Source, idle_keys, idle_split_keys, reading
from raytrain_neuro.messages import InputError

FOLDER_FORMATS = {"sensorium": sensorium, "experanto": experanto}


@dataclass(frozen=True)
class ImageSource(CheckedSource):
    """`root` is the session's file, folder or zip. `options` has its `format`, and its `prefix` inside a zip."""

    root: Path | None = None

    def __str__(self) -> str:
        return str(self.root) if self.root else f"session {self.id}"

    def idle_settings(self) -> Collection[str]:
        config, timed = self.config, self.options["format"] == "experanto"
        assert isinstance(config, ImageDataConfig)
        with open_recording(self, config, pixels=False) as recording:
            return idle_split_keys(config, own_splits(recording, [])) | idle_keys(
                keep_duplicates=True,
                behaviour=config.behaviour and not (recording.behaviour or recording.behaviour_map),
                eye_position=config.eye_position and not recording.eye_position,
                stimuli=config.stimuli != "auto" and not timed,
                window_frames=not recording.video,
                skip_frames=config.skip_frames and not recording.video,
                response_start=recording.video or not timed,
                response_end=recording.video or not timed,
            )


@contextmanager
def open_recording(source: Source, config: ImageDataConfig, *, pixels: bool = True) -> Iterator[Recording]:
    """The session's trials. Any failure while they are in use names the source.

    Without `pixels`, an .npz file's images and behaviour are left unread, and are zeros.
    """
    assert isinstance(source, ImageSource)
    kind = source.options["format"]
    with reading(source):
        if kind == "unreadable":
            raise InputError(source.options["problem"])
        if source.root is None:
            yield simulation.simulate(source.id) if kind == "simulated" else image_arrays.read(source.arrays)
        elif kind == "npz":
            stored = npz_arrays(source.root)
            unread = () if pixels else ("images", "videos", *image_arrays.BEHAVIOUR)
            yield image_arrays.read(
                {
                    name: np.broadcast_to(0, array.shape) if name in unread else array.load()
                    for name, array in stored.items()
                    if name in image_arrays.NAMES
                }
            )
        else:
            with FileTree(source.root, source.options.get("prefix", "")) as tree:
                if kind == "pictures":
                    yield picture_files.read(tree, source.files[-1])
                else:
                    yield FOLDER_FORMATS[kind].read(tree, config)
