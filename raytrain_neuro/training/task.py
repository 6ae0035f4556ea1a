"""The interface between a model and the loop. A task knows nothing of Ray or of ranks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, TypeVar

import numpy as np
import torch
from torch import nn
from torchmetrics import Metric

from raytrain_neuro.data.batch import Batch
from raytrain_neuro.data.session import Session
from raytrain_neuro.data.session_writer import SessionWriter
from raytrain_neuro.data.source import Source
from raytrain_neuro.data.spikes import SpikeDataConfig, find_sources, write_session
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.messages import InputError
from raytrain_neuro.metrics.sums import takes_labels
from raytrain_neuro.training.config import Direction, TaskConfig
from raytrain_neuro.training.outputs import Methods, OutputLayout, Rows

if TYPE_CHECKING:
    from raytrain_neuro.figures.predictions import TaskFigure
    from raytrain_neuro.inference.samples import Samples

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

    Attributes:
        penalty: Gets the step's sessions and returns named terms, which are added once a step.
        scheduler: Any of torch's, in place of `train.lr_schedule`. It steps after each "step" or "epoch", as `interval`
            says. A `ReduceLROnPlateau` steps after each validation instead, with the monitored score.
    """

    optimiser: torch.optim.Optimizer
    loss: Callable[[Batch], Loss]
    penalty: Callable[[Sequence[Session]], Mapping[str, torch.Tensor]] | None = None
    name: str = "loss"
    scheduler: torch.optim.lr_scheduler.LRScheduler | None = None
    interval: Literal["step", "epoch"] = "step"


class Task(ABC, Generic[ConfigT]):
    """A kind of model: how to read its data, build it, train it and score it.

    Write the five abstract methods, and `predict` or `examine`. All the rest have defaults.

    Attributes:
        Config: The task's settings, which a space file fills in.
        objectives: The scores that may rank trials, each with its direction. The first is the default.
        data_version: Raise this when `read` or `statistics` changes, so that cached sessions are made again.
        score_names: What a score's short name stands for.
        also_compared: Beside the objective, the scores whose gains over the baselines `evaluate` gives.
        shown_with: For a score, others that stand beside it wherever its test value is shown.
        averaging: How an ensemble averages its members' outputs, or None if they can't be averaged.
        resizable: Patterns of shared weights whose first axis follows the data. Transfer copies the common rows.
        pretrained_module: The part of the network that takes another task's weights.
        compiled: Patterns of the network's methods that `train.compile` compiles, such as "layers.*.forward".
        classes: The labels of a classifier, in the order of its outputs. A text column is scored by these.
        total_steps, steps_per_epoch: For a scheduler. The loop sets them before it calls `phases`.
    """

    Config: ClassVar[type[TaskConfig]] = TaskConfig
    objectives: ClassVar[Mapping[str, Direction]]
    data_version: ClassVar[int] = 1
    score_names: ClassVar[Mapping[str, str]] = {}
    also_compared: ClassVar[tuple[str, ...]] = ()
    shown_with: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    averaging: ClassVar[Literal["mean", "log_mean_exp"] | None] = "mean"
    resizable: ClassVar[tuple[str, ...]] = ()
    pretrained_module: ClassVar[str] = ""
    compiled: Sequence[str] = ("forward",)
    classes: Sequence[str] = ()
    total_steps = steps_per_epoch = 0

    def __init__(self, config: ConfigT, sessions: Sequence[Session]) -> None:
        """Raise InputError here for sessions that don't suit the settings, or each other."""
        self.config = config
        self.sessions = sessions

    # The data.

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

        Small ones that scoring needs can be added to `data.session.info` here.
        """
        return {}

    # Training.

    @abstractmethod
    def build_model(self) -> nn.Module:
        """The network, from the settings and `self.sessions` alone. Keep estimates from data in its buffers."""

    def initialise(self, model: Any, data: Sequence[SessionData]) -> None:
        """Start a new model from the training data. This isn't called when weights are loaded."""

    @abstractmethod
    def phases(self, model: Any) -> list[Phase]:
        """The optimisers and their losses, in the order that each step runs them."""

    # Predicting and scoring.

    def predict(self, model: Any, batch: Batch) -> dict[str, torch.Tensor]:
        """The model's outputs by name, each (samples, ...)."""
        raise InputError(f"{type(self).__name__} has no `predict` method.")

    def online(self, model: Any, session: Session) -> Any:
        """A model that keeps its state until its `reset()`. `predict` then gets that, and one window after another."""
        return None

    @abstractmethod
    def metrics(self, session: Session) -> Metrics:
        """Fresh torchmetrics metrics for one session."""

    def examine(self, model: Any, batch: Batch, metrics: Any) -> None:
        """Update the session's metrics with one batch.

        By default each gets the output of `predict` that is named like a column, and that column: a row for each
        sample or bin, without those in which the column is NaN.
        """
        outputs, columns = self.predict(model, batch), [*batch.tensors, *(batch.texts if self.classes else ())]
        if len(names := [name for name in outputs if name in columns]) != 1:
            raise InputError(
                f"{type(self).__name__}.predict gives {', '.join(outputs)}, and the columns are {', '.join(columns)}. "
                "Name exactly one output like the column that it predicts, or write `examine`. "
                "A text column needs `classes`."
            )
        (name,) = names
        both = outputs[name], batch.labels(name, self.classes) if name in batch.texts else batch[name]
        axes = 1 + (batch.session.columns[name].kind == "timed")
        made, true = (one.flatten(0, axes - 1).squeeze(-1 if one.ndim > axes else ()) for one in both)
        known = ~true.reshape(len(true), -1).isnan().any(1)
        for metric in metrics.values() if known.any() else ():
            metric.update(made[known], true[known].to(torch.int64 if takes_labels(metric) else made.dtype))

    def summarise(self, metrics: Mapping[str, Any]) -> dict[str, float]:
        """Scores from the metrics of any set of sessions, by id. By default, the mean of each."""
        values: dict[str, list[float]] = {}
        for session_metrics in metrics.values():
            for name, metric in session_metrics.items():
                values.setdefault(name, []).append(float(torch.as_tensor(metric.compute()).double().mean()))
        return {name: float(np.mean(scores)) for name, scores in values.items()}

    def baselines(self, data: SessionData) -> dict[str, Any]:
        """Simple models of one session, by name, that `examine` takes in place of the network.

        Fit them on the training split, and choose their settings on the validation split.
        """
        return {}

    def output_layout(self, session: Session) -> OutputLayout:
        """How the outputs are blended, named and written. By default, their columns are named by unit or by class."""
        lists = {"unit_ids": session.unit_ids, "regions": session.regions, "classes": self.classes}
        about = {name: np.array(values, str) for name, values in lists.items() if len(values)}
        columns = {name: column for name, column in session.columns.items() if column.kind != "text"}

        def finish(rows: Rows) -> Rows:
            named = "classes" in about and "class" in rows
            return rows | {"class_name": about["classes"][rows["class"]]} if named else rows

        inputs = {name: column.shape == (len(session.unit_ids),) for name, column in columns.items()}
        return OutputLayout(inputs, list(session.unit_ids or self.classes), about=about, finish=finish)

    def fitted(self, model: Any) -> Any:
        """What `run.best_model()` returns for a trained network: by default, the network."""
        return model

    # Transfer.

    def session_modules(self, model: Any, session: Session) -> list[nn.Module]:
        """The parts of the network that belong to one session. Transfer keeps the rest.

        By default, its entry in each `ModuleList` or `ModuleDict` that would grow by one with one more session.
        """
        containers = [model.get_submodule(name) for name in self._session_containers]
        return [
            one[session.id]
            if isinstance(one, nn.ModuleDict) and session.id in one
            else list(one.children())[session.index]
            for one in containers
        ]

    @cached_property
    def _session_containers(self) -> list[str]:
        def lengths(task: Task) -> dict[str, int]:
            modules = task.build_model().named_modules()
            return {name: len(one) for name, one in modules if isinstance(one, nn.ModuleList | nn.ModuleDict)}

        count, last = len(self.sessions), self.sessions[-1]
        more = [*self.sessions, last.model_copy(update={"id": f"{last.id}_next", "index": count})]
        with suppress(LookupError), torch.random.fork_rng(devices=[]):  # A task may know its sessions by name.
            ours, larger = lengths(self), lengths(type(self)(self.config, more))
            return [name for name, length in ours.items() if length == count and larger.get(name) == count + 1]
        return []

    @classmethod
    def pretrained_settings(cls, pretrained: "Task") -> dict[str, Any]:
        """The settings with which this task can take that one's weights. Without any, only its own kind's will do.

        From its own kind, the `model.` keys are kept anyway.
        """
        return {}

    # Checks, and what the user is told.

    @classmethod
    def check_search(cls, searched: Mapping[str, Sequence[Any]], config: ConfigT) -> None:
        """Raise InputError if trials couldn't be compared. `searched` has each key's choices, or its two ends."""

    @classmethod
    def check_objective(cls, name: str, config: ConfigT) -> None:
        """Raise InputError if these settings can't give the score `name`, which is one of `objectives`."""

    def cannot_score(self, name: str) -> str | None:
        """Why these sessions can't give the objective `name`, if they can't."""
        return None

    def notes(self) -> list[str]:
        """Sentences for the user on how these sessions will be trained."""
        return []

    def figures(self, samples: "Samples") -> dict[str, "TaskFigure"]:
        """The report's figures of the outputs, by kind. By default one, chosen by the outputs' names."""
        from raytrain_neuro.figures.predictions import TaskFigure, by_output_names

        caption = "Evenly spread validation samples, from the session with the median score."
        return {
            "predictions": TaskFigure("Predictions", caption, lambda: by_output_names(samples.spread, self.classes))
        }

    def methods(self) -> Methods:
        """The model and its training, for the report's methods paragraph. By default, what the code itself shows."""
        self.total_steps = self.steps_per_epoch = self.total_steps or 1000  # Only the scheduler's name is wanted.
        with torch.random.fork_rng(devices=[]):
            phases = self.phases(model := self.build_model())
        size = sum(parameter.numel() for parameter in model.parameters())

        def rates(optimiser: torch.optim.Optimizer) -> str:
            peaks = (group.get("max_lr", group.get("initial_lr", group["lr"])) for group in optimiser.param_groups)
            return " or ".join(dict.fromkeys(f"{peak:.3g}" for peak in peaks))

        optimisers = " and ".join(
            f"{type(one.optimiser).__name__} at a learning rate of {rates(one.optimiser)}"
            + (f" under {type(one.scheduler).__name__}" if one.scheduler else "")
            for one in phases
        )
        scored = ", ".join(f"{name} ({type(one).__name__})" for name, one in self.metrics(self.sessions[0]).items())
        return Methods(
            f"We trained our own network ({type(model).__name__}, {size:,} parameters) with {optimisers}. "
            f"Each session was scored by {scored}."
        )


def can_predict(task: type[Task]) -> bool:
    return task.predict is not Task.predict


def can_ensemble(task: type[Task]) -> bool:
    return can_predict(task) and task.averaging is not None


class SpikeTaskConfig(TaskConfig):
    data: SpikeDataConfig = SpikeDataConfig()


SpikeConfigT = TypeVar("SpikeConfigT", bound=SpikeTaskConfig)


class SpikeTask(Task[SpikeConfigT]):
    """A task that gets every spike format, the folder search and the splits.

    A batch has `counts` (windows, bins, units), each of `data.signals` as (windows, bins, ...) with NaN where it is
    missing, and each of `data.trial_columns` as (windows, ...). A session's `info` has `unit_ids` and `regions`.

    Attributes:
        masks_unobserved: Set it if the loss and the exam leave out the entries where `observed` (windows, bins, units)
            is 0. Only a session in which a unit has gaps has that column, and its `counts` are random draws there.
            Otherwise such a unit, or such time, is left out.
    """

    Config: ClassVar[type[TaskConfig]] = SpikeTaskConfig
    masks_unobserved: ClassVar[bool] = False

    @classmethod
    def sources(cls, data: Data, config: SpikeConfigT) -> list[Source]:
        return find_sources(data, config.data)

    @classmethod
    def read(cls, source: Source, config: SpikeConfigT, writer: SessionWriter) -> None:
        write_session(source, config.data, writer, masked=cls.masks_unobserved)

    def output_layout(self, session: Session) -> OutputLayout:
        layout = super().output_layout(session)
        answers = {"true_rates", "recorded", *["observed"] * self.masks_unobserved, *session.spikes.targets}
        inputs = {name: name == "counts" for name in layout.inputs if name not in answers}
        return replace(layout, inputs=inputs, carried=["counts"], units={"counts": "spikes"})
