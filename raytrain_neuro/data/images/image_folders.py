"""Sessions that are folders of files, zipped or not: Sensorium's, and picture files beside an array of responses."""

import io
import itertools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Self

import numpy as np
from natsort import natsorted

from raytrain_neuro.data.files.archive import DAMAGE, MAX_LOADED_BYTES, npy_array, open_zip
from raytrain_neuro.data.folders import is_litter
from raytrain_neuro.data.images.config import ImageDataConfig
from raytrain_neuro.data.images.image_trials import ImageTrials, as_texts, channels_first
from raytrain_neuro.messages import InputError

SENSORIUM_VARIABLES = ("responses", "images", "videos", "behavior", "pupil_center")
SENSORIUM_TIERS, SENSORIUM_UNITS = "meta/trials/tiers.npy", "meta/neurons/unit_ids.npy"
PICTURE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff")
# Pillow would otherwise choose a decoder by content, and some of them start other programs.
DECODERS = ("JPEG", "PNG", "BMP", "TIFF")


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

    def require(self, name: str) -> None:
        if name not in self:
            raise InputError(f"{name} is missing. Copy the whole session again.")

    def read(self, name: str) -> bytes:
        self.require(name)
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

    def texts(self, name: str) -> list[str] | None:
        """The labels in a .npy file that may be absent."""
        return as_texts(self.array(name)) if name in self else None

    def raw(self, name: str) -> np.ndarray:
        """A file's bytes, which stay on disk unless they are zipped."""
        if self._zip or name not in self:
            return np.frombuffer(self.read(name), np.uint8)
        return np.memmap(self.path / name, np.uint8, "r")


def _numbered_files(tree: FileTree, variable: str) -> dict[int, str]:
    matches = (re.fullmatch(rf"data/{variable}/(\d+)\.npy", name) for name in tree.names(f"data/{variable}/"))
    return {int(match[1]): match[0] for match in matches if match}


def sensorium_files(tree: FileTree) -> list[str]:
    names = [name for variable in SENSORIUM_VARIABLES for name in _numbered_files(tree, variable).values()]
    return names + [name for name in (SENSORIUM_TIERS, SENSORIUM_UNITS) if name in tree]


def read_sensorium(tree: FileTree, config: ImageDataConfig) -> ImageTrials:
    """`data/<variable>/<trial>.npy`. The dynamic sets have `videos`, and frames as every array's last axis."""
    files = {variable: _numbered_files(tree, variable) for variable in SENSORIUM_VARIABLES}
    if not files["images"] and not files["videos"]:
        raise InputError("has data/responses, but no numbered .npy files in data/images or data/videos.")
    video = not files["images"]
    stimulus = "videos" if video else "images"
    variables = {"images": [stimulus], "responses": ["responses"]}
    if config.behaviour and (present := [name for name in ("behavior", "pupil_center") if files[name]]):
        variables["behaviour"] = present
    if config.eye_position and files["pupil_center"]:
        variables["eye_position"] = ["pupil_center"]
    numbers = sorted(files[stimulus].keys() | files["responses"].keys())
    for variable in itertools.chain(*variables.values()):
        if missing := [number for number in numbers if number not in files[variable]]:
            raise InputError(f"data/{variable}/{missing[0]}.npy is missing. Copy the whole session again.")
    tiers = tree.texts(SENSORIUM_TIERS)
    if tiers is not None and len(tiers) != len(numbers):
        raise InputError(
            f"{SENSORIUM_TIERS} has {len(tiers)} trials, and data/ has {len(numbers)}. Copy the whole session again."
        )

    def load(column: str, trial: int) -> np.ndarray:
        parts = [tree.array(files[variable][numbers[trial]]) for variable in variables[column]]
        if column == "images":
            return channels_first(np.moveaxis(parts[0], -1, 0), 1) if video else channels_first(parts[0])
        return np.hstack([np.atleast_2d(part).T if video else part.reshape(-1) for part in parts])

    return ImageTrials(len(numbers), video, list(variables), load, tiers, tree.texts(SENSORIUM_UNITS))


def picture_sessions(folder: Path) -> dict[str, tuple[Path, Path]]:
    """Each session's `images/<id>` (a folder or zip, which may be missing) and `responses/<id>.npy`, by id.

    The names may start with `images_` and `responses_`.
    """
    if not (folder / "images").is_dir():
        return {}
    pictures = {
        (path.name if path.is_dir() else path.stem).removeprefix("images_"): path
        for path in sorted((folder / "images").iterdir())
        if path.is_dir() or path.suffix.lower() == ".zip"
    }
    arrays = [path for path in sorted((folder / "responses").glob("*.npy")) if not is_litter(path.name)]
    responses = {path.stem.removeprefix("responses_"): path for path in arrays}
    return {name: (pictures.get(name, folder / "images" / name), path) for name, path in responses.items()}


def picture_files(tree: FileTree) -> list[str]:
    return [name for name in tree.names() if name.lower().endswith(PICTURE_SUFFIXES)]


def read_pictures(tree: FileTree, responses_file: Path) -> ImageTrials:
    """The pictures in the number order of their names, against (units, images) or (images, units) responses."""
    names, stored = picture_files(tree), npy_array(responses_file)
    if len(stored.shape) != 2 or len(names) not in stored.shape:
        raise InputError(
            f"has {len(names)} pictures, but {responses_file} has shape {stored.shape}. Give (units, images)."
        )
    responses = stored.load().T if stored.shape[1] == len(names) else stored.load()
    notes = ["The responses are square, and were read as (units, images)."] if len(set(stored.shape)) == 1 else []

    def load(column: str, trial: int) -> np.ndarray:
        return _decode(tree, names[trial]) if column == "images" else responses[trial]

    return ImageTrials(len(names), False, ("images", "responses"), load, notes=notes)


def _decode(tree: FileTree, name: str) -> np.ndarray:
    from PIL import Image

    content = io.BytesIO(tree.read(name))
    try:
        with Image.open(content, formats=DECODERS) as picture:
            deep = picture.mode.startswith(("I", "F"))  # Converting these to RGB would clip them at 255.
            return channels_first(np.asarray(picture if deep else picture.convert("RGB")))
    except (*DAMAGE, Image.DecompressionBombError) as error:
        raise InputError(f"{name} is damaged, or isn't a JPEG, PNG, BMP or TIFF picture. Save it again.") from error
