"""Hooks for a lab's own code."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raytrain_neuro.training.loop import Loop


class Callback:
    """Runs on every worker of a trial.

    It may read the loop's `model`, `config`, `epoch`, `step` and `is_main`, and call `loop.request_stop()`.
    """

    def on_start(self, loop: "Loop") -> None:
        """Before the first step on this worker, which is later than step 0 if the trial was resumed."""

    def on_end(self, loop: "Loop") -> None:
        """When the trial has ended, was pruned or is interrupted, but not after an exception."""

    def on_exception(self, loop: "Loop", error: BaseException) -> None:
        """When training raised an error or diverged. The error goes on afterwards."""

    def on_step(self, loop: "Loop") -> None:
        """After each optimiser step."""

    def on_report(self, loop: "Loop", row: dict[str, float]) -> None:
        """After each epoch and each validation. Numbers added to `row` go into the history."""

    def state_dict(self) -> dict[str, Any]:
        """Tensors and JSON values to keep in checkpoints."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back what `state_dict` gave."""
