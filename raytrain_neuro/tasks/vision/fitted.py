"""A trained vision model, for use from numpy."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from raytrain_neuro.data.images.image_arrays import stimulus_layout
from raytrain_neuro.data.images.pixels import resize, scaled_size
from raytrain_neuro.data.session import Session, Split
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.messages import InputError, suggest
from raytrain_neuro.tasks.vision.model import VisionModel
from raytrain_neuro.tasks.vision.scores import UNIT_MEASURES
from raytrain_neuro.training.exam import Exam
from raytrain_neuro.training.task import Task

if TYPE_CHECKING:
    import pandas as pd

FRAMES_AT_ONCE = 128


class FittedVision:
    """What `run.best_model()` returns. `module` is the torch network."""

    def __init__(self, task: Task, module: VisionModel) -> None:
        self.module = module.eval()
        self._task = task
        self._sessions = {session.id: session for session in task.sessions}

    def predict(
        self,
        images: Any,
        *,
        session: str | None = None,
        behaviour: Any = None,
        behaviour_map: Any = None,
        eye_position: Any = None,
    ) -> np.ndarray:
        """(trials, [frames,] units) expected responses, in the recording's own units.

        The arrays are laid out as in an .npz session, with pixels in the range of the session's own.
        Behaviour that is NaN, or not given, counts as its mean.
        """
        chosen = self._session(session)
        pixels = self._pixels(np.asarray(images), chosen)
        given = {"behaviour": behaviour, "behaviour_map": behaviour_map, "eye_position": eye_position}
        extra = {name: _behaviour(name, values, pixels.shape[:-3], chosen) for name, values in given.items()}
        device, rows = (
            self.module.core.first.weight.device,
            max(1, FRAMES_AT_ONCE * len(pixels) // pixels[..., 0, 0, 0].size),
        )
        responses = []
        with torch.no_grad():
            for start in range(0, len(pixels), rows):
                part = torch.tensor(pixels[start : start + rows], device=device)
                states = {
                    name: torch.tensor(one[start : start + rows], device=device)
                    for name, one in extra.items()
                    if one is not None
                }
                prediction = self.module(part, chosen.index, **states)
                responses.append((prediction.rates * prediction.std).cpu().numpy())
        return np.concatenate(responses)

    def unit_scores(self, data: Sequence[SessionData], split: Split = "val") -> "pd.DataFrame":
        """A row a unit, with its position and each measure on a split of `data`, which is `run.store()`."""
        import pandas as pd

        weight = self.module.core.first.weight
        exam = Exam(self._task, data, split, device=weight.device)
        if not exam.data:
            raise InputError(f"No session has a {split} split.")
        tables = []
        for name in exam.data:
            session = self._session(name)
            metrics: dict[str, Any] = {key: one.to(weight.device) for key, one in self._task.metrics(session).items()}
            with torch.no_grad():
                for batch in exam.batches(name, exam.samples(name)):
                    batch.session = session
                    self._task.examine(self.module, batch, metrics)
                x, y = self.module.head(session.index).readout.position().T.cpu().numpy()
            scores = {measure: metrics[measure].per_unit().cpu().numpy() for measure in UNIT_MEASURES}
            tables.append(pd.DataFrame({"session": name, "unit": session.unit_ids, "x": x, "y": y, **scores}))
        return pd.concat(tables, ignore_index=True)

    def _session(self, name: str | None) -> Session:
        if name is None and len(self._sessions) == 1:
            return self._task.sessions[0]
        if str(name) not in self._sessions:
            raise InputError(f"session: the model has no session {name!r}. {suggest(str(name), self._sessions)}")
        return self._sessions[str(name)]

    def _pixels(self, images: np.ndarray, session: Session) -> np.ndarray:
        video, (channels, height, width) = session.info["video"], session.info["image_shape"]
        if images.ndim - video in (3, 4) and images.size:
            pixels = stimulus_layout(images, video=video)
            if pixels.shape[-3] in (1, channels) and scaled_size(pixels.shape[-2:], height) == (height, width):
                return np.ascontiguousarray(resize(pixels, (height, width)))
        raise InputError(
            f"images has shape {images.shape}, and session {session.id} needs (trials, {channels}, "
            f"{'frames, ' if video else ''}{height}, {width}), or larger images of the same proportions."
        )


def _behaviour(name: str, given: Any, leading: tuple[int, ...], session: Session) -> np.ndarray | None:
    shape = session.columns[name].shape if name in session.columns else ()
    if not shape:
        if given is not None:
            raise InputError(f"{name}: the model was trained without any. Leave it out.")
        return None
    values = np.full(leading + shape, np.nan, np.float32) if given is None else np.array(given, np.float32)
    if values.shape == leading:
        values = values[..., None]
    elif len(shape) == 2 and values.shape[:-2] == leading:
        values = resize(values, shape)
    if values.shape != leading + shape:
        raise InputError(f"{name} has shape {np.shape(given)}, and these images need {leading + shape}.")
    return values
