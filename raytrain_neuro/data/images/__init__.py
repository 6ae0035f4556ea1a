"""Reads images into rows: with the responses that they evoked, or with labels.

A session of responses goes from `image_sources` through its format's reader to `ImageTrials`, and `image_rows`
writes it. `labelled` does the same for labelled images.
"""

from raytrain_neuro.data.images.config import ImageDataConfig, ImageInfo, LabelledDataConfig, LabelledInfo
from raytrain_neuro.data.images.image_rows import write_image_session
from raytrain_neuro.data.images.image_sources import find_image_sources
from raytrain_neuro.data.images.image_trials import resize, scaled_size, stimulus_layout
from raytrain_neuro.data.images.labelled import (
    as_pictures,
    find_labelled_sources,
    in_class_order,
    simulated_bars,
    write_labelled_session,
)

__all__ = [
    "ImageDataConfig",
    "ImageInfo",
    "LabelledDataConfig",
    "LabelledInfo",
    "as_pictures",
    "find_image_sources",
    "find_labelled_sources",
    "in_class_order",
    "resize",
    "scaled_size",
    "simulated_bars",
    "stimulus_layout",
    "write_image_session",
    "write_labelled_session",
]
