"""A folder of `images/<session>.zip` (or a folder) of picture files, and `responses/<session>.npy`."""

import io
from pathlib import Path

import numpy as np

from raytrain_neuro.data.files.archive import DAMAGE, npy_array
from raytrain_neuro.data.folders import is_litter
from raytrain_neuro.data.images.file_tree import FileTree
from raytrain_neuro.data.images.pixels import channels_first
from raytrain_neuro.data.images.recording import Recording
from raytrain_neuro.messages import InputError

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff")
# Pillow would otherwise choose a decoder by content, and some of them start other programs.
DECODERS = ("JPEG", "PNG", "BMP", "TIFF")


def find_pairs(folder: Path) -> dict[str, tuple[Path | None, Path]]:
    """Each session's (pictures, responses), by the name that is left without `images_` or `responses_`."""
    if not (folder / "images").is_dir():
        return {}
    pictures = {
        (path.name if path.is_dir() else path.stem).removeprefix("images_"): path
        for path in sorted((folder / "images").iterdir())
        if path.is_dir() or path.suffix.lower() == ".zip"
    }
    arrays = [path for path in sorted((folder / "responses").glob("*.npy")) if not is_litter(path.name)]
    names = [path.stem.removeprefix("responses_") for path in arrays]
    return {name: (pictures.get(name), path) for name, path in zip(names, arrays, strict=True)}


def used_files(tree: FileTree) -> list[str]:
    return [name for name in tree.names() if name.lower().endswith(SUFFIXES)]


def read(tree: FileTree, responses_file: Path) -> Recording:
    """The pictures in the number order of their names, against (units, images) or (images, units) responses."""
    names, stored = used_files(tree), npy_array(responses_file)
    if len(stored.shape) != 2 or len(names) not in stored.shape:
        raise InputError(
            f"has {len(names)} pictures, but {responses_file} has shape {stored.shape}. Give (units, images)."
        )
    responses = stored.load().T if stored.shape[1] == len(names) else stored.load()
    notes = ["The responses are square, and were read as (units, images)."] if len(set(stored.shape)) == 1 else []
    return Recording(len(names), False, lambda trial: _decode(tree, names[trial]), responses.__getitem__, notes=notes)


def _decode(tree: FileTree, name: str) -> np.ndarray:
    from PIL import Image

    content = io.BytesIO(tree.read(name))
    try:
        with Image.open(content, formats=DECODERS) as picture:
            deep = picture.mode.startswith(("I", "F"))  # Converting these to RGB would clip them at 255.
            return channels_first(np.asarray(picture if deep else picture.convert("RGB")))
    except (*DAMAGE, Image.DecompressionBombError) as error:
        raise InputError(f"{name} is damaged, or isn't a JPEG, PNG, BMP or TIFF picture. Save it again.") from error
