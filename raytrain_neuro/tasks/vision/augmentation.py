"""Jitters the training images, as small eye movements would."""

from dataclasses import replace

import torch
from torch.nn import functional

from raytrain_neuro.data.batch import Batch


def shift_images(batch: Batch, share: float) -> Batch:
    """The batch with its images and behaviour maps moved by up to `share` of their height. Edges are repeated."""
    height, width = batch["images"].shape[-2:]
    reach = round(share * height)
    if not reach:
        return batch
    top, left = batch.shared_random("shift").integers(0, 2 * reach, 2, endpoint=True).tolist()

    def shifted(maps: torch.Tensor) -> torch.Tensor:
        padded = functional.pad(maps.flatten(0, -3).to(batch.dtype), (reach,) * 4, mode="replicate")
        return padded[:, top : top + height, left : left + width].reshape(maps.shape)

    names = ["images", "behaviour"] if len(batch.session.info["behaviour_shape"]) == 2 else ["images"]
    names += ["behaviour_map"] if "behaviour_map" in batch.tensors else []
    return replace(batch, tensors=batch.tensors | {name: shifted(batch[name]) for name in names})
