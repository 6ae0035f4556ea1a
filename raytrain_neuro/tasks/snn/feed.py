"""Gives the network its input a step at a time, and again when the backward pass asks, without keeping it."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from raytrain_neuro.messages import InputError
from raytrain_neuro.training.exam import CPU

_ENDED = object()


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
