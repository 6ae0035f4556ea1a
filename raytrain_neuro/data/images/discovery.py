"""Finds the image sessions in what the user pointed at."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from raytrain_neuro.data.files.archive import npz_arrays
from raytrain_neuro.data.folders import search
from raytrain_neuro.data.images import image_arrays, picture_files, simulation
from raytrain_neuro.data.images.config import ImageDataConfig
from raytrain_neuro.data.images.file_tree import FileTree
from raytrain_neuro.data.images.sources import FOLDER_FORMATS, ImageSource
from raytrain_neuro.data.source import Source, reading
from raytrain_neuro.messages import InputError

FORMATS = "an .npz file, a Sensorium or experanto folder or zip, or a folder with images/ and responses/"
MAX_DEPTH = 3
# A place that should hold sessions, and the function that checks it and lists them.
Candidate = tuple[Path, Callable[[], list[ImageSource]]]


def find_sources(data: Sequence[Path] | Mapping[str, Any], config: ImageDataConfig) -> list[Source]:
    """The sessions in files, folders and patterns, or in arrays by session id. With no paths, the simulated ones."""
    return [replace(source, config=config) for source in _sources(data, config)]


def _sources(data: Sequence[Path] | Mapping[str, Any], config: ImageDataConfig) -> list[ImageSource]:
    if isinstance(data, Mapping):
        return [_in_memory(str(name), arrays) for name, arrays in data.items()]
    if not data:
        return [ImageSource(name, options={"format": "simulated"}) for name in simulation.SESSIONS]
    found: dict[Path, list[ImageSource]] = {}
    for given in data:
        with reading(given):
            paths = search(given, MAX_DEPTH, lambda folder: any(_candidates(folder, config)))
            candidates = {place: look for _, path in paths for place, look in _candidates(path, config)}
        here = {place: _look(place, look, config) for place, look in candidates.items()}
        if not any(here.values()):
            raise InputError(f"{given}: holds no images with responses. Give {FORMATS}.")
        found |= here
    # A zip is often left beside the folder that it was unpacked to.
    unpacked = {(place.parent, place.name) for place, sources in found.items() if sources and place.is_dir()}
    return [
        source
        for place, sources in found.items()
        for source in sources
        if place.suffix.lower() != ".zip" or (place.parent, source.id) not in unpacked
    ]


def _look(place: Path, look: Callable[[], list[ImageSource]], config: ImageDataConfig) -> list[ImageSource]:
    try:
        with reading(place):
            return look()
    except InputError as error:
        if not config.skip_bad_files:
            raise
        # Reading it fails again, at the point where bad files are reported and skipped.
        return [ImageSource(place.name, options={"format": "unreadable", "problem": str(error)}, root=place)]


def _candidates(path: Path, config: ImageDataConfig) -> Iterator[Candidate]:
    if not path.is_dir():
        if path.suffix.lower() == ".npz":
            yield path, partial(_npz, path)
        elif path.suffix.lower() == ".zip":
            yield path, partial(_zipped, path, config)
    elif kinds := [kind for kind, reader in FOLDER_FORMATS.items() if (path / reader.MARKER).exists()]:
        yield path, partial(_folder, path, kinds[0], config)
    elif pairs := picture_files.find_pairs(path):
        for name, (pictures, responses) in pairs.items():
            yield pictures or responses, partial(_pictures, name, pictures, responses)


def _in_memory(name: str, given: Any) -> ImageSource:
    with reading(f"session {name}"):
        if not isinstance(given, Mapping):
            raise InputError("give a dict of arrays, with `images` (or `videos`) and `responses`.")
        arrays = {key: np.asarray(value) for key, value in given.items()}
        image_arrays.check(arrays)
    used = {key: array for key, array in arrays.items() if key in image_arrays.NAMES}
    return ImageSource(name, options={"format": "arrays"}, arrays=used)


def _npz(path: Path) -> list[ImageSource]:
    image_arrays.check(npz_arrays(path))
    return [ImageSource(path.stem, (path,), {"format": "npz"}, root=path)]


def _folder(path: Path, kind: str, config: ImageDataConfig) -> list[ImageSource]:
    reader, tree = FOLDER_FORMATS[kind], FileTree(path)
    reader.read(tree, config)
    return [ImageSource(path.name, tuple(path / name for name in reader.used_files(tree)), {"format": kind}, root=path)]


def _zipped(path: Path, config: ImageDataConfig) -> list[ImageSource]:
    with FileTree(path) as tree:
        names = tree.names()
    sources: list[ImageSource] = []
    for kind, reader in FOLDER_FORMATS.items():
        marker = f"/{reader.MARKER}"
        for prefix in sorted({name[: f"/{name}".index(marker)] for name in names if marker in f"/{name}"}):
            with FileTree(path, prefix) as tree:
                reader.read(tree, config)
            name = PurePosixPath(prefix).name or path.stem
            sources.append(ImageSource(name, (path,), {"format": kind, "prefix": prefix}, root=path))
    return sources


def _pictures(name: str, pictures: Path | None, responses: Path) -> list[ImageSource]:
    if pictures is None:
        raise InputError(f"has no pictures. Put them in images/{name}.zip, or in a folder images/{name}.")
    with FileTree(pictures) as tree:
        picture_files.read(tree, responses)
        files = [pictures / file for file in picture_files.used_files(tree)] if pictures.is_dir() else [pictures]
    return [ImageSource(name, (*files, responses), {"format": "pictures"}, root=pictures)]
