"""Finds the sessions of images with responses in what the user pointed at, or simulates some, and opens them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from raytrain_neuro.data.files.archive import npz_arrays
from raytrain_neuro.data.folders import search
from raytrain_neuro.data.images.config import ImageDataConfig
from raytrain_neuro.data.images.experanto import experanto_files, read_experanto
from raytrain_neuro.data.images.image_folders import (
    FileTree,
    picture_files,
    picture_sessions,
    read_pictures,
    read_sensorium,
    sensorium_files,
)
from raytrain_neuro.data.images.image_trials import ARRAY_NAMES, ImageTrials, read_array_trials
from raytrain_neuro.data.seeds import keyed_generator
from raytrain_neuro.data.source import CheckedSource, Source, idle_keys, idle_split_keys, reading
from raytrain_neuro.messages import InputError

FORMATS = "an .npz file, a Sensorium or experanto folder or zip, or a folder with images/ and responses/"
MAX_DEPTH = 3
# A path that only a folder of each format has.
MARKERS = {"sensorium": "data/responses/", "experanto": "screen/meta.yml"}
# Each simulated session's images and cells.
SIMULATED = {"simulated-1": (600, 24), "simulated-2": (400, 16)}
SIMULATED_SIZE, SIMULATED_MEAN_COUNT = 28, 3.0


@dataclass(frozen=True)
class ImageSource(CheckedSource):
    """`root` is the session's file, folder or zip. `options` has its `format`, and its `prefix` inside a zip."""

    root: Path | None = None

    def __str__(self) -> str:
        return str(self.root) if self.root else f"session {self.id}"

    @contextmanager
    def open(self, config: ImageDataConfig) -> Iterator[ImageTrials]:
        """This checks whatever is cheap to check. Any failure while the trials are in use names the source."""
        kind = self.options["format"]
        with reading(self):
            if self.root is None:
                yield _simulate(self.id) if kind == "simulated" else read_array_trials(self.arrays)
            elif kind == "npz":
                yield read_array_trials(npz_arrays(self.root))
            elif kind == "pictures" and not self.root.exists():
                raise InputError(f"has no pictures. Put them in images/{self.id}.zip, or in a folder images/{self.id}.")
            else:
                with FileTree(self.root, self.options.get("prefix", "")) as tree:
                    if kind == "pictures":
                        yield read_pictures(tree, self.files[-1])
                    else:
                        yield (read_sensorium if kind == "sensorium" else read_experanto)(tree, config)

    def idle_settings(self) -> Collection[str]:
        config, timed = self.config, self.options["format"] == "experanto"
        assert isinstance(config, ImageDataConfig)
        with self.open(config) as trials:
            return idle_split_keys(config, trials.own_splits([])) | idle_keys(
                keep_duplicates=True,
                behaviour=config.behaviour and "behaviour" not in trials.columns,
                eye_position=config.eye_position and "eye_position" not in trials.columns,
                stimuli=config.stimuli != "auto" and not timed,
                window_frames=not trials.video,
                skip_frames=config.skip_frames and not trials.video,
                response_start=trials.video or not timed,
                response_end=trials.video or not timed,
            )


def find_image_sources(data: Sequence[Path] | Mapping[str, Any], config: ImageDataConfig) -> list[Source]:
    """The sessions in files, folders and patterns, or in arrays by session id. With no paths, the simulated ones."""
    if isinstance(data, Mapping):
        return [_in_memory(str(name), arrays, config) for name, arrays in data.items()]
    if not data:
        return [ImageSource(name, options={"format": "simulated"}, config=config) for name in SIMULATED]
    found: dict[tuple[Path, str], ImageSource] = {}
    for given in data:
        with reading(given):
            paths = search(given, MAX_DEPTH, lambda folder: _folder_format(folder) or picture_sessions(folder))
            here = [source for _, path in paths for source in _sessions_at(path)]
        if not here:
            raise InputError(f"{given}: holds no images with responses. Give {FORMATS}.")
        found |= {(source.root, source.options.get("prefix", "")): source for source in here if source.root}
    # A zip is often left beside the folder that it was unpacked to.
    folders = {root for root, _ in found if root.is_dir()}
    sources = [
        replace(source, config=config)
        for (root, _), source in found.items()
        if root.suffix.lower() != ".zip" or root.parent / source.id not in folders
    ]
    # A bad file that may be skipped fails when it is read, which is where it is reported.
    for source in [] if config.skip_bad_files else sources:
        with source.open(config):
            pass
    return list(sources)


def _in_memory(name: str, given: Any, config: ImageDataConfig) -> Source:
    with reading(f"session {name}"):
        if not isinstance(given, Mapping):
            raise InputError("give a dict of arrays, with `images` (or `videos`) and `responses`.")
        arrays = {key: np.asarray(value) for key, value in given.items()}
        read_array_trials(arrays)
    used = {key: array for key, array in arrays.items() if key in ARRAY_NAMES}
    return ImageSource(name, options={"format": "arrays"}, arrays=used, config=config)


def _folder_format(folder: Path) -> str | None:
    return next((kind for kind, marker in MARKERS.items() if (folder / marker).exists()), None)


def _sessions_at(path: Path) -> Iterator[ImageSource]:
    if not path.is_dir():
        if path.suffix.lower() == ".npz":
            yield ImageSource(path.stem, (path,), {"format": "npz"}, root=path)
        elif path.suffix.lower() == ".zip":
            yield from _zipped_sessions(path)
    elif kind := _folder_format(path):
        names = (sensorium_files if kind == "sensorium" else experanto_files)(FileTree(path))
        yield ImageSource(path.name, tuple(path / name for name in names), {"format": kind}, root=path)
    else:
        for name, (root, responses) in picture_sessions(path).items():
            files = [root] if root.is_file() else []
            files += [root / file for file in picture_files(FileTree(root))] if root.is_dir() else []
            yield ImageSource(name, (*files, responses), {"format": "pictures"}, root=root)


def _zipped_sessions(path: Path) -> Iterator[ImageSource]:
    try:
        with FileTree(path) as tree:
            names = [f"/{name}" for name in tree.names()]
    except InputError:  # Opening it as a session of any format fails in the same way.
        yield ImageSource(path.name, (path,), {"format": "sensorium"}, root=path)
        return
    for kind, marker in MARKERS.items():
        for prefix in sorted({name[1 : name.index(f"/{marker}") + 1] for name in names if f"/{marker}" in name}):
            options = {"format": kind, "prefix": prefix}
            yield ImageSource(PurePosixPath(prefix).name or path.stem, (path,), options, root=path)


def _simulate(session: str) -> ImageTrials:
    """Even cells rectify one Gabor filter, and odd ones take the energy of a pair. Arousal scales them all."""
    (trials, cells), side = SIMULATED[session], SIMULATED_SIZE
    random = keyed_generator("simple and complex cells", session)
    # Noise whose amplitude falls with frequency, as in photographs.
    frequency = np.hypot(np.fft.fftfreq(side)[:, None], np.fft.rfftfreq(side))
    images = np.fft.irfft2(np.fft.rfft2(random.normal(size=(trials, side, side))) / (frequency + 0.05))
    images /= images.std()
    drive = images.reshape(trials, -1) @ _quadrature_pairs(random, cells, side).reshape(cells, -1).T
    simple = np.arange(cells) % 2 == 0
    rates = np.where(simple, np.maximum(drive.real, 0), np.abs(drive) ** 2)
    arousal = random.normal(size=(trials, 1))
    arrays = {
        "images": (128 + 40 * images).clip(0, 255).round().astype(np.uint8),
        "responses": random.poisson(SIMULATED_MEAN_COUNT * (0.05 + rates / rates.mean(0)) * np.exp(0.2 * arousal)),
        "behaviour": np.where(random.random((trials, 1)) < 0.02, np.nan, 40 + 5 * arousal),
        "unit_ids": np.array([f"{'simple' if simple[cell] else 'complex'}-{cell}" for cell in range(cells)]),
    }
    note = "This session is simulated: simple and complex cells that watch noise images."
    return replace(read_array_trials(arrays), notes=[note])


def _quadrature_pairs(random: np.random.Generator, cells: int, side: int) -> np.ndarray:
    """(cells, height, width) complex Gabor filters that ignore the mean brightness."""
    y, x = np.mgrid[:side, :side] - (side - 1) / 2
    centre_y, centre_x = random.uniform(-0.2 * side, 0.2 * side, (2, cells, 1, 1))
    angle, phase = random.uniform(0, 2 * np.pi, (2, cells, 1, 1))
    wavelength = random.uniform(6, 12, (cells, 1, 1))
    y, x = y - centre_y, x - centre_x
    envelope = np.exp(-(x**2 + y**2) / (2 * (0.35 * wavelength) ** 2))
    filters = envelope * np.exp(1j * (2 * np.pi * (x * np.cos(angle) + y * np.sin(angle)) / wavelength + phase))
    return filters - envelope * filters.sum((1, 2), keepdims=True) / envelope.sum((1, 2), keepdims=True)
