"""A task whose model is fitted in one go, as a scikit-learn estimator is."""

from collections.abc import Sequence
from typing import Any

from raytrain_neuro.adapters.base import Adapter, Reports
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.messages import InputError
from raytrain_neuro.training.checkpoint import Weights
from raytrain_neuro.training.exam import Exam


class EstimatorFit(Adapter):
    """`task` has `fit(model, data)`, for one session, in place of `phases`."""

    def __init__(self, task: Any, data: Sequence[SessionData], *arguments: Any) -> None:
        super().__init__(task.config, *arguments)
        self._task, self._data = task, data

    def reports(self) -> Reports:
        self._model = self._task.build_model().eval()
        if not (exam := Exam(self._task, self._data, "val")).data:
            raise InputError("An estimator needs validation data. Raise data.val_fraction.")
        for data in self._data:
            self._task.fit(self._model, data)
        self.scores, self.epoch, self.progress = exam.score(self._model), 1, 1.0
        name, by_session = self.objective.score_name, self.scores.by_session
        yield {"val": self.scores.overall | {f"{name}/{id_}": one.get(name) for id_, one in by_session.items()}}

    def weights(self) -> Weights:
        return dict(self._model.state_dict())
