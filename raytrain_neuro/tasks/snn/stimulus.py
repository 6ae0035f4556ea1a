"""Turns images into the network's input a step at a time, and again for the backward pass, without keeping it."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad

from raytrain_neuro.data.batch import to_device
from raytrain_neuro.data.seeds import keyed_generator
from raytrain_neuro.messages import InputError
from raytrain_neuro.tasks.snn.config import StimulusConfig
from raytrain_neuro.training.exam import CPU

# Gives (samples, *shape) draws from [0, 1) for a name, as Batch.uniform does.
Uniform = Callable[..., np.ndarray]
_ENDED = object()


def keyed_uniform(samples: int, *key: int | str) -> Uniform:
    return lambda name, *shape: keyed_generator(*key, name).random((samples, *shape))


@dataclass(frozen=True)
class Showing:
    """What a stimulus is called with: one of the two here, or a lab's own.

    Attributes:
        images: (samples, ...), divided by the largest training value, in the model's type and on its device.
        steps: The length of the simulation. The images belong in `start <= step < end`.
        uniform: Gives draws from [0, 1), shaped like `images`, that are always the same for a step.
    """

    images: torch.Tensor
    steps: int
    start: int
    end: int
    uniform: Callable[[int], torch.Tensor]


def _constant(showing: Showing) -> Callable[[int], torch.Tensor]:
    """Each pixel is a steady current."""
    blank = torch.zeros_like(showing.images)
    return lambda step: showing.images if showing.start <= step < showing.end else blank


def _poisson(showing: Showing) -> Callable[[int], torch.Tensor]:
    """Each pixel's size is its chance of a spike at each step. The spike has the pixel's sign."""
    blank, chances, signs = torch.zeros_like(showing.images), showing.images.abs(), showing.images.sign()
    return lambda step: signs * (showing.uniform(step) < chances) if showing.start <= step < showing.end else blank


def build_stimulus(config: StimulusConfig) -> Callable[[Showing], Any]:
    return config.custom.build() if config.custom else {"constant": _constant, "poisson": _poisson}[config.coding]


def shifted(images: torch.Tensor, draws: np.ndarray, reach: int) -> torch.Tensor:
    """(samples, ..., height, width) images, moved by up to `reach` pixels according to (samples, 2) uniform draws."""
    padded = pad(images, (reach,) * 4).movedim((-2, -1), (1, 2))
    corners = to_device((draws * (2 * reach + 1)).astype(np.int64), images.device)
    samples, rows, columns = (torch.arange(size, device=images.device) for size in (len(images), *images.shape[-2:]))
    moved = padded[samples[:, None, None], (corners[:, :1] + rows)[:, :, None], (corners[:, 1:] + columns)[:, None]]
    return moved.movedim((1, 2), (-2, -1))


class Feed:
    """The input of one simulation, as (samples, features) tensors in the type and on the device of `like`.

    `make` returns a function of the step, an indexable sequence, an iterable, or a factory of iterables.
    To replay an iterable, it is made again and run on to the step that is wanted. With `checked`, a replay must
    give the same values, and finding that out waits for a GPU.
    """

    def __init__(self, make: Callable[[], Any], steps: int, like: torch.Tensor, *, checked: bool = True) -> None:
        self.steps, self._checked = steps, checked
        self._like = like
        self._iterator: Iterator[Any] = iter(())
        self._position = 0
        self._checksums: dict[int, torch.Tensor] = {}
        source = make()
        if callable(source) and _takes_a_step(source):
            self._at = source
        elif hasattr(source, "__getitem__") and not callable(source):
            if hasattr(source, "__len__") and len(source) < steps:
                raise InputError(f"The stimulus has {len(source)} steps, but stimulus.steps is {steps}. Match them.")
            self._at = source.__getitem__
        elif callable(source) or hasattr(source, "__iter__"):
            self._restart = source if callable(source) else make
            self._iterator = iter(source() if callable(source) else source)
            self._at = self._next
        else:
            raise InputError(
                f"The stimulus gave {type(source).__name__}. Return a function of the step, a sequence or an iterable."
            )

    def __len__(self) -> int:
        return len(self._like)

    def runs(self, start: int, stop: int) -> Iterator[tuple[torch.Tensor, bool]]:
        """The input of each step from `start` to `stop`, and whether it may differ from the one before."""
        last, checksum = None, self._like.new_zeros(len(self))
        for step in range(start, stop):
            frame = self.frame(step)
            # On a GPU, comparing would cost more than the layer that it spares.
            changed = last is None or frame.device != CPU or not torch.equal(frame, last)
            if last is None or changed:
                # A copy, because a stimulus may fill the same array again.
                last = frame.clone()
                if self._checked:
                    checksum += (last * torch.linspace(1, 2 + step, last.shape[1], device=last.device)).sum(1)
            yield last, changed
        total = checksum.sum()
        if self._checked and not torch.isclose(
            self._checksums.setdefault(start, total), total, rtol=1e-6, equal_nan=True
        ):
            raise InputError(
                f"The stimulus gave other values when steps {start} to {stop - 1} were replayed, so the gradients "
                "would be wrong. Draw its noise from showing.uniform(step), and keep no state between calls."
            )

    def frame(self, step: int) -> torch.Tensor:
        frame = torch.as_tensor(self._at(step)).detach().to(self._like)
        if frame.shape[:1] != (len(self),):
            raise InputError(
                f"The stimulus gave shape {tuple(frame.shape)} at step {step}. Give a row for each of the "
                f"{len(self)} images."
            )
        return frame.reshape(len(self), -1)

    def _next(self, step: int) -> Any:
        if step < self._position:
            self._iterator, self._position = iter(self._restart()), 0
        while True:
            if (frame := next(self._iterator, _ENDED)) is _ENDED:
                raise InputError(
                    f"The stimulus ended after {self._position} of {self.steps} steps. Give one input a step, "
                    "from a new iterable at each call, so that it can be replayed."
                )
            self._position += 1
            if self._position > step:
                return frame


def _takes_a_step(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind()
    except (TypeError, ValueError):
        return True
    return False
