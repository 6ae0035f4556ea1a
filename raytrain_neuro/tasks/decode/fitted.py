"""A trained decoder, for use with numpy."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from raytrain_neuro.training.blending import predict_counts
from raytrain_neuro.training.known_sessions import KnownSessions

if TYPE_CHECKING:
    from raytrain_neuro.tasks.decode.task import DecodeTask


class FittedDecoder:
    """`module` is the torch network, and `sessions` are the ids that it knows."""

    def __init__(self, task: "DecodeTask", module: nn.Module) -> None:
        self.module, self._task, self._known = module, task, KnownSessions(task.sessions)
        self.sessions = [session.id for session in task.sessions]

    def predict(self, counts: Any, *, session: str) -> dict[str, np.ndarray]:
        """`decoded/TARGET` for each target, and `probabilities/TARGET` for a class, as the `predict` command gives.

        Args:
            counts: (bins, units) or (trials, bins, units), in the run's bin size, for every unit in the file's order.
                A model of a trial's value reads as many of each trial's first bins as it was trained on.
        """
        known, parameter = self._known[session], next(self.module.parameters())
        layout = self._task.output_layout(known)

        def outputs(windows: torch.Tensor) -> dict[str, torch.Tensor]:
            return self._task.outputs(self.module, windows.to(parameter), known)

        trials = self._known.trials(counts, session)[:, : known.info.get("trial_bins")]
        rows = predict_counts(trials, known.window or 1, layout.warm_up, outputs)
        rows = layout.finish({name: one.mean(1) if name in layout.by_trial else one for name, one in rows.items()})
        return rows if np.ndim(counts) == 3 else {name: values[0] for name, values in rows.items()}
