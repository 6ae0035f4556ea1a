"""Puts images in one layout, and scales them down."""

import numpy as np
import torch

from raytrain_neuro.messages import InputError

MAX_CHANNELS = 4


def channels_first(image: np.ndarray, leading: int = 0) -> np.ndarray:
    """A (..., channels, height, width) view. After `leading` axes, the channels may be first, last or absent."""
    shape = image.shape[leading:]
    if len(shape) == 2:
        return np.expand_dims(image, leading)
    if len(shape) != 3:
        raise InputError(f"an image has shape {shape}. Give (height, width), with any channels first or last.")
    return np.moveaxis(image, -1, leading) if shape[2] <= MAX_CHANNELS and shape[2] < shape[0] else image


def scaled_size(size: tuple[int, ...], height: int | None) -> tuple[int, int]:
    """The (height, width) in the same proportions that is at most `height` high."""
    if height is None or size[0] <= height:
        return size[0], size[1]
    return height, max(1, round(size[1] * height / size[0]))


def resize(images: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """(..., height, width) images at a new size, by area means. Bytes stay bytes, and the rest become float32."""
    dtype = np.uint8 if images.dtype == np.uint8 else np.float32
    if images.shape[-2:] == size:
        return images.astype(dtype, copy=False)
    planes = torch.from_numpy(images.astype(np.float32, order="C").reshape(-1, *images.shape[-2:]))
    small = torch.nn.functional.adaptive_avg_pool2d(planes, size).numpy().reshape(*images.shape[:-2], *size)
    return small.round().astype(np.uint8) if dtype == np.uint8 else small
