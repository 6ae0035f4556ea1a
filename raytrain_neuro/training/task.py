"""The interface between a model and the loop. A task knows nothing of Ray or of ranks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

import numpy as np
import torch
from torch import nn
from torchmetrics import Metric

from raytrain_neuro.data.batch import Batch
from raytrain_neuro.data.session import Session
from raytrain_neuro.data.source import Source
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.data.writer import SessionWriter
from raytrain_neuro.errors import InputError
from raytrain_neuro.training.config import TaskConfig
from raytrain_neuro.training.objective import Direction
from raytrain_neuro.training.outputs import Methods, OutputLayout, Rows
from raytrain_neuro.training.testing import NullTest, SessionResult

if TYPE_CHECKING:
    from raytrain_neuro.figures.outputs import TaskFigure
    from raytrain_neuro.training.samples import Samples

ConfigT = TypeVar("ConfigT", bound=TaskConfig)
Metrics = Mapping[str, Metric]
# The paths that the user gave (none for the built-in data), or arrays in memory by session id.
Data = Sequence[Path] | Mapping[str, Any]


@dataclass
class Loss:
    """A batch's summed loss, and how many terms it has. The loop divides by the count of the whole step.

    `parts` are more (sum, count) pairs, logged each epoch as `train/<name>`. Counts are plain numbers.
    """

    sum: torch.Tensor
    count: float
    parts: Mapping[str, tuple[torch.Tensor, float]] = field(default_factory=dict)


@dataclass
class Phase:
    """One optimiser's turn in a step. Each parameter group's `lr` is its peak rate.

    `penalty` gets the step's sessions and returns named terms, which are added once a step.
    """

    optimiser: torch.optim.Optimizer
    loss: Callable[[Batch], Loss]
    penalty: Callable[[Sequence[Session]], Mapping[str, torch.Tensor]] | None = None
    name: str = "loss"


class Task(ABC, Generic[ConfigT]):
    """A kind of model: how to read its data, build it, train it and score it.

    Attributes:
        Config: The task's settings, which a space file fills in.
        objectives: The scores that may rank trials, each with its direction. The first is the default.
        data_version: Raise this when `read` or `statistics` changes, so that cached sessions are made again.
        resizable: Shared weights whose first axis follows the data. Transfer copies the rows that both models have.
        score_names: What a score's short name stands for.
        also_compared: Beside the objective, the scores whose gains over the baselines `evaluate` gives.
        shown_with: For a score, others that stand beside it wherever its test value is shown.
    """

    Config: ClassVar[type[TaskConfig]] = TaskConfig
    objectives: ClassVar[Mapping[str, Direction]]
    data_version: ClassVar[int] = 1
    resizable: ClassVar[tuple[str, ...]] = ()
    score_names: ClassVar[Mapping[str, str]] = {}
    also_compared: ClassVar[tuple[str, ...]] = ()
    shown_with: ClassVar[Mapping[str, tuple[str, ...]]] = {}

    def __init__(self, config: ConfigT, sessions: Sequence[Session]) -> None:
        """Raise InputError here for sessions that don't suit the settings, or each other."""
        self.config = config
        self.sessions = sessions

    @classmethod
    @abstractmethod
    def sources(cls, data: Data, config: ConfigT) -> list[Source]:
        """Find the sessions, quickly. This runs before Ray starts, so check here whatever is cheap to check."""

    @classmethod
    @abstractmethod
    def read(cls, source: Source, config: ConfigT, writer: SessionWriter) -> None:
        """Write one session's rows. This runs once for all trials, and may depend on `config.data` alone."""

    @classmethod
    def statistics(cls, data: SessionData, config: ConfigT) -> dict[str, np.ndarray]:
        """Estimates from the training split, made once beside `read`, for `initialise`.

        Small ones that the exam needs can be added to `data.session.info` here.
        """
        return {}

    @classmethod
    def check_search(cls, searched: Mapping[str, Sequence[Any]], config: ConfigT) -> None:
        """Raise InputError if trials couldn't be compared. `searched` has each key's choices, or its two ends."""

    @classmethod
    def check_objective(cls, name: str, config: ConfigT) -> None:
        """Raise InputError if these settings can't give the score `name`, which is one of `objectives`."""

    @abstractmethod
    def build_model(self) -> nn.Module:
        """The network, from the settings and `self.sessions` alone. Keep estimates from data in its buffers."""

    def initialise(self, model: Any, data: Sequence[SessionData]) -> None:
        """Start a new model from the training data. This isn't called when weights are loaded."""

    @abstractmethod
    def phases(self, model: Any) -> list[Phase]:
        """The optimisers and their losses, in the order that each step runs them."""

    @abstractmethod
    def metrics(self, session: Session) -> Metrics:
        """Fresh metrics for one session. Their states must be sums of a fixed shape."""

    @abstractmethod
    def examine(self, model: Any, batch: Batch, metrics: Any) -> None:
        """Update the session's metrics with one batch."""

    def exam_context(self, session: Session) -> int:
        """Bins by which the exam's windows overlap, so that `examine` needn't score a bin that has no past."""
        return 0

    def test(self, model: Any, data: SessionData, blocks: int) -> SessionResult | None:
        """The test split's result in so many blocks, where that is to be more than the sums of `examine`."""
        return None

    def null_test(self, folds: Sequence[Sequence[SessionData]]) -> NullTest | None:
        """What tests the estimates of `test` against chance."""
        return None

    def summarise(self, metrics: Mapping[str, Any]) -> dict[str, float]:
        """Scores from the metrics of any set of sessions, by id. By default, each metric's mean over them."""
        values: dict[str, list[float]] = {}
        for session_metrics in metrics.values():
            for name, metric in session_metrics.items():
                values.setdefault(name, []).append(float(metric.compute()))
        return {name: float(np.mean(scores)) for name, scores in values.items()}

    def cannot_score(self, name: str) -> str | None:
        """Why these sessions can't give the objective `name`, if they can't."""
        return None

    def notes(self) -> list[str]:
        """Sentences for the user on how these sessions will be trained."""
        return []

    def baselines(self, data: SessionData) -> dict[str, Any]:
        """Simple models of one session, by name, that `examine` takes in place of the network.

        Fit them on the training split, and choose their settings on the validation split.
        """
        return {}

    def compiled_methods(self, model: Any) -> list[tuple[nn.Module, str]]:
        """What `train.compile` compiles, as modules and their methods' names."""
        return [(model, "forward")]

    def session_modules(self, model: Any, session: Session) -> list[nn.Module]:
        """The parts of the network that belong to one session. Transfer keeps the rest."""
        return []

    @classmethod
    def inherited_settings(cls, pretrained: "Task") -> dict[str, Any] | None:
        """The settings that let a run of another task give its weights to this one, or None if none can."""
        return None

    def kept_settings(self) -> dict[str, Any]:
        """Beyond the `model.` keys, what a run of this task must keep to start from this model's weights."""
        return {}

    def pretrained_part(self, model: Any) -> tuple["Task", nn.Module]:
        """Where another task's weights go: that task on these sessions, and its network inside `model`."""
        raise NotImplementedError

    def ensemble(self, models: Sequence[Any]) -> nn.Module:
        """The average of networks that may differ in their settings, for `examine`, `predict` and `fitted`."""
        raise NotImplementedError

    def probe(self, model: Any, data: Sequence[SessionData]) -> dict[str, Any]:
        """For `evaluate`: how well `data.targets` are decoded on the test split, by what they are decoded from."""
        return {}

    def predict(self, model: Any, batch: Batch) -> dict[str, torch.Tensor]:
        """The outputs that the `predict` command writes, each (samples, ...)."""
        raise InputError(f"{type(self).__name__} has no `predict` method.")

    def needed_columns(self, session: Session) -> dict[str, bool]:
        """The columns that new data needs for `predict`, and whether each has a value for every unit."""
        units = (len(session.info.get("unit_ids", [])),)
        return {name: column.shape == units for name, column in session.columns.items() if column.kind != "text"}

    def output_layout(self, session: Session) -> OutputLayout:
        """By default, columns are named by unit, or else by the task's `classes`, if it has them."""
        units, classes = session.info.get("unit_ids", []), list(getattr(self, "classes", []))
        lists = {"unit_ids": units, "regions": session.info.get("regions"), "classes": classes}
        about = {name: np.array(values, str) for name, values in lists.items() if values}

        def finish(rows: Rows) -> Rows:
            return rows | {"class_name": about["classes"][rows["class"]]} if classes and "class" in rows else rows

        return OutputLayout(units or classes, about=about, finish=finish)

    def figures(self, samples: "Samples") -> dict[str, "TaskFigure"]:
        """The report's figures of the outputs, by kind. By default one, chosen by the outputs' names."""
        from raytrain_neuro.figures.outputs import TaskFigure, by_output_names

        classes = getattr(self, "classes", [])
        caption = "Evenly spread validation samples, from the session with the median score."
        return {"predictions": TaskFigure("Predictions", caption, lambda: by_output_names(samples.spread(), classes))}

    def methods(self) -> Methods:
        """The model and its score, for the report's methods paragraph."""
        return Methods()

    def fitted(self, model: Any) -> Any:
        """What `run.best_model()` returns for a trained network: by default, the network."""
        return model
