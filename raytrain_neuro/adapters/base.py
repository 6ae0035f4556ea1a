"""Gives the runner, from a generator of scores, what it gets from our own `Loop`."""

import difflib
import io
import math
import os
import random
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from statistics import fmean
from typing import Any, ClassVar

import cloudpickle
import numpy as np
import torch
from pydantic import PositiveInt
from torch import nn

from raytrain_neuro.messages import InputError, listed
from raytrain_neuro.training import pickles
from raytrain_neuro.training.checkpoint import Weights
from raytrain_neuro.training.collective import Collective
from raytrain_neuro.training.config import BOOKKEEPING, Objective, TaskConfig, TrainConfig
from raytrain_neuro.training.device import kept_precision
from raytrain_neuro.training.exam import Scores
from raytrain_neuro.training.loop import DivergedError, Row
from raytrain_neuro.training.pickles import ModelPickler, as_bytes, as_tensor

Reports = Generator[Mapping[str, Any], None, None]
# Among the weights, the model without them.
PICKLE = ".pickle"


class OwnTrainConfig(TrainConfig):
    epochs: PositiveInt | None = None  # type: ignore[assignment]
    batch_size: PositiveInt | None = None  # type: ignore[assignment]


class OwnLoopConfig(TaskConfig):
    used: ClassVar[tuple[str, ...]] = (
        "train.seed",
        "train.epochs",
        "train.patience",
        "train.checkpoint_every_seconds",
        "train.tensorboard",
    )
    train: OwnTrainConfig = OwnTrainConfig()


@contextmanager
def isolated(seed: int) -> Iterator[None]:
    """Seeds as a script would seed itself, and afterwards undoes the global settings that a lab's code often makes."""
    cudnn, variables, folder = torch.backends.cudnn, dict(os.environ), os.getcwd()  # noqa: PTH109
    settings: list[tuple[Callable[[Any], object], Callable[[], Any]]] = [
        (torch.set_default_dtype, torch.get_default_dtype),
        (torch.set_num_threads, torch.get_num_threads),
        (torch.set_grad_enabled, torch.is_grad_enabled),
        (torch.set_anomaly_enabled, torch.is_anomaly_enabled),
        (torch.set_default_device, torch.get_default_device),
        (torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled),
    ]
    before = [read() for _, read in settings]
    flags = cudnn.benchmark, cudnn.deterministic
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)
    try:
        with kept_precision():
            yield
    finally:
        for (restore, read), value in zip(settings, before, strict=True):
            if read() != value:
                restore(value)
        cudnn.benchmark, cudnn.deterministic = flags
        for name in os.environ.keys() - variables.keys():
            del os.environ[name]
        os.environ.update(variables)
        os.chdir(folder)


def with_pickle(model: Any) -> Weights:
    """The weights, and all else that it takes to have the model again."""
    tensors = model.state_dict(keep_vars=True) if isinstance(model, nn.Module) else {}
    copies = {name: one.detach().to("cpu", copy=True) for name, one in tensors.items() if torch.is_tensor(one)}
    return copies | {PICKLE: as_tensor(ModelPickler(tensors).dumps(model))}


def trained_model(weights: Weights) -> Any:
    model = pickles.loads(as_bytes(weights[PICKLE]), weights)
    return model.eval() if isinstance(model, nn.Module) else model


def _numbers(scores: Mapping[str, Any], prefix: str = "") -> Row:
    """Text and arrays have no place in the history. A name that it uses for itself becomes `reported/NAME`."""
    found: Row = {}
    for name, value in scores.items():
        if isinstance(value, Mapping):
            found |= _numbers(value, f"{prefix}{name}/")
        elif not isinstance(value, str):
            with suppress(TypeError, ValueError, RuntimeError):
                number = float(value.item() if hasattr(value, "item") else value)
                found[f"{prefix or 'reported/' * (name in BOOKKEEPING)}{name}"] = number
    return found


class Adapter(ABC):
    """A step is one report. Every rank makes the same reports, and each number is their mean.

    Attributes:
        thread: The one that runs the lab's code, whose stack is shown if it stalls.
    """

    def __init__(self, config: TaskConfig, objective: Objective, device: torch.device, collective: Collective) -> None:
        self.config, self.device, self.collective = config, device, collective
        self.objective = self.monitor = objective
        self.is_main = collective.rank == 0
        self.step = self.epoch = 0
        self.progress, self.finished = 0.0, False
        self.history: list[Row] = []
        self.best_row: Row | None = None
        self.best_weights: Weights = {}
        self.scores = Scores({}, {})
        self.thread = threading.current_thread()
        self._saved: dict[str, Any] | None = None
        self._running, self._reports = ExitStack(), iter(list[Mapping[str, Any]]())
        self._started = False

    @abstractmethod
    def reports(self) -> Reports:
        """Train, from `restored` if there is any. Set `epoch` and `progress` before each yield."""

    @abstractmethod
    def weights(self) -> Weights:
        """Those that were just scored, on the CPU. Empty if there are none to keep."""

    def own_state(self) -> Any:
        """What training can go on from. None if it can't from here. Every rank calls this."""
        return None

    def restored(self) -> Any:
        return self._saved and self._saved["own"]

    def restore_random_state(self) -> None:
        if self._saved:
            python, numpy, cpu, gpu = self._saved["random"][self.collective.rank % len(self._saved["random"])]
            random.setstate(python)
            np.random.set_state(numpy)
            torch.set_rng_state(cpu)
            if gpu is not None and self.device.type == "cuda":
                torch.cuda.set_rng_state(gpu, self.device)
            self._saved = None

    def advance(self, pause: Callable[[], bool] | None = None) -> Row | None:
        """To the next report. None means that there was no other."""
        if not self._started:
            self._started, self._reports = True, (reports := self.reports())
            self._running.enter_context(isolated(self.config.train.seed))
            self._running.callback(reports.close)
        row = None if (scores := self._next()) is None else self._row(scores)
        if row is None or self.progress >= 1 or self._out_of_patience():
            if row and self.progress >= 1:
                self._next()  # What follows the lab's loop runs too.
            self.finished = True
            self.end()
            if self.best_row is None:
                raise self._never_reported()
            self.progress = self.progress or 1.0
        return row

    def end(self) -> None:
        self._running.close()

    def _next(self) -> Mapping[str, Any] | None:
        try:
            return next(self._reports, None)
        except SystemExit as error:  # As argparse raises. It would end the worker, and leave no traceback.
            raise RuntimeError(f"sys.exit({error.code!r}) was called").with_traceback(error.__traceback__) from None

    def _never_reported(self) -> InputError:
        names = list(dict.fromkeys(name for row in self.history for name in row if name not in BOOKKEEPING))
        seen = f"These were: {listed(names, 30)}." if names else "Nor was any other number."
        return InputError(f"The metric {self.objective.name} was never reported. {seen}")

    def _row(self, scores: Mapping[str, Any]) -> Row:
        self.step, name = self.step + 1, self.objective.name
        ranks = self.collective.gather(_numbers(scores))
        row = {key: fmean(one[key] for one in ranks if key in one) for rank in ranks for key in rank}
        self.scores = Scores({key.removeprefix("val/"): one for key, one in row.items()}, self.scores.by_session)
        self.history.append(row := {"epoch": self.epoch, "step": self.step, "progress": self.progress} | row)
        if name in scores and name not in row:
            raise InputError(f"The metric {name} must be one number, and it is {str(scores[name])[:80]!r}.")
        # It may come only every few epochs, so without a likely misspelling it is waited for until the end.
        alike = [other for other in row if ("train" in other) == ("train" in name)]
        if name not in row and not self.best_row and difflib.get_close_matches(name, alike, cutoff=0.85):
            raise self._never_reported()
        if name in row:
            if not math.isfinite(row[name]):
                raise DivergedError(f"{name} was {row[name]} in epoch {self.epoch}")
            if self.best_row is None or self.objective.signed(row[name]) > self.objective.signed(self.best_row[name]):
                self.best_row, self.best_weights = row, self.weights() if self.is_main else {}
        return row

    def _out_of_patience(self) -> bool:
        if not (self.best_row and (patience := self.config.train.patience)):
            return False
        return sum(self.objective.name in row for row in self.history[int(self.best_row["step"]) :]) >= patience

    @property
    def validated_weights(self) -> Weights:
        return self.best_weights  # Only the best are kept.

    def standing(self, step: float, score: float) -> tuple[bool, float]:
        return True, score

    def state_dict(self) -> dict[str, Any] | None:
        own = self.own_state()
        if self.collective.any(own is None)[0]:
            return None
        gpu = torch.cuda.get_rng_state(self.device) if self.device.type == "cuda" else None
        generators = self.collective.gather((random.getstate(), np.random.get_state(), torch.get_rng_state(), gpu))
        torch.save({"own": own, "random": generators}, pickled := io.BytesIO(), pickle_module=cloudpickle)
        kept = {name: getattr(self, name) for name in ("step", "epoch", "history", "best_row", "best_weights")}
        return kept | {"progress": self.progress, "model": {}, "pickle": as_tensor(pickled.getvalue())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in state.keys() - {"model", "pickle"}:
            setattr(self, name, state[name])
        self._saved = torch.load(io.BytesIO(as_bytes(state["pickle"])), "cpu", weights_only=False)
