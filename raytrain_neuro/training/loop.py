"""The one training loop. It knows nothing of Ray, of files, or of any one task."""

import math
import random
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from raytrain_neuro.data.batch import Batches
from raytrain_neuro.data.plan import Planner, assign_sessions, shard
from raytrain_neuro.data.seeds import keyed_seed
from raytrain_neuro.data.session import SPLITS
from raytrain_neuro.data.store import SessionData, prefetch
from raytrain_neuro.messages import InputError
from raytrain_neuro.training.averaging import WeightAverage
from raytrain_neuro.training.checkpoint import Weights, copy_weights, has_nan
from raytrain_neuro.training.collective import Collective, average_running_statistics, running_norms
from raytrain_neuro.training.config import TRAINING_LOSS, Objective, TaskConfig
from raytrain_neuro.training.device import Precision, compile_methods
from raytrain_neuro.training.exam import CPU, Exam, Scores
from raytrain_neuro.training.plugins import Callback, Transforms
from raytrain_neuro.training.preparation import local_store
from raytrain_neuro.training.schedule import Rates, Stopping
from raytrain_neuro.training.step import Stepper
from raytrain_neuro.training.task import Data, Task
from raytrain_neuro.training.transfer import shared_modules, start_from_weights

Row = dict[str, float]
# Looking for divergence makes a GPU finish its queue, so there it isn't done at every step.
GPU_CHECK_EVERY = 25


class DivergedError(ArithmeticError):
    """A loss, gradient or score is no longer finite. Every rank raises this together."""


def seed_everything(device: torch.device, *key: int | str) -> None:
    seed = keyed_seed(*key)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


class Loop:
    """Trains one configuration, an epoch at a time.

    The global generators are seeded anew at each step, so the seed and the step are the whole random state.

    Attributes:
        samples: Trained on by all ranks since this loop was made.
        history: A row for each epoch and each validation.
        best_row: The row with the best monitored score, whose weights are `best_weights`.
        scores: The latest validation, by session too, and `validated_weights` the weights that it scored.
    """

    def __init__(
        self,
        task: Task,
        data: Sequence[SessionData],
        *,
        objective: str | None = None,
        device: torch.device = CPU,
        collective: Collective | None = None,
        start_weights: bytes | None = None,
    ) -> None:
        self.task, self.config, self.device, self._data = task, task.config, device, data
        self.collective = collective or Collective()
        train = self.config.train
        extents = [one.extent("train") for one in data]
        self._planner = Planner(
            extents,
            train.batch_size,
            train.seed,
            train.session_schedule,
            train.batches_per_step,
            train.drop_last,
            train.even_batches,
        )
        self._plan = (0, self._planner.epoch(0))
        self.steps_per_epoch = len(self._plan[1])
        self.total_steps = min(self.steps_per_epoch * train.epochs, train.max_steps or sys.maxsize)
        if not self.total_steps:
            raise InputError("No session has a training sample.")
        self._owners = self._shard_data()

        self._precision = Precision(train.precision, device)
        self.model, self._frozen_norms = self._build(start_weights)
        self._batches = Batches(device, self._precision.dtype)
        self._precision.prepare(self.model)
        if train.compile:
            compile_methods(self.model, task.compiled, train.compile)
        task.total_steps, task.steps_per_epoch = self.total_steps, self.steps_per_epoch
        self._stepper = Stepper(task.phases(self.model), self._precision, train.clip_norm, self.collective)
        self._stepper.cuda_graphs = train.compile == "cudagraphs"
        self._optimisers = [phase.optimiser for phase in self._stepper.phases]
        self._rates = Rates(self._stepper.phases, train, self.total_steps)
        self._average = WeightAverage(self.model, train.weight_average, len(data))
        self._transforms = Transforms(train.transforms)
        self._callbacks: list[Callback] = [plugin.build() for plugin in train.callbacks]
        self._exam = Exam(task, data, "val", device=device, collective=self.collective, owners=self._owners)
        if self._exam.data:
            self.objective = Objective.of(type(task), objective)
            self.monitor = Objective.of(type(task), train.monitor or objective, key="train.monitor")
        else:
            self.objective = self.monitor = TRAINING_LOSS

        self._rates.check_direction(self.monitor)
        self.step = self.samples = 0
        self._rate = 0.0
        self.finished = False
        self.history: list[Row] = []
        self.best_row: Row | None = None
        self.best_weights: Weights = {}
        self.validated_weights: Weights = {}
        self.scores = Scores({}, {})
        self._stopping = Stopping()
        self._stop_requested = self._started = False

    def _shard_data(self) -> list[int] | None:
        """Each session's rank, if ranks own sessions. This rank's blocks are fetched in the order of their use."""
        data, rank, ranks = self._data, self.collective.rank, self.collective.ranks
        sizes = [one.bytes["train"] + one.bytes["val"] for one in data]
        owners = assign_sessions(sizes, ranks) if self._planner.mixes_sessions(ranks) else None
        used = dict.fromkeys([*(indices.session for step in self._plan[1] for indices in step), *range(len(data))])
        mine = [data[session] for session in used if not owners or owners[session] == rank]
        prefetch((one, split) for split in SPLITS[:2] for one in mine)
        return owners

    def _build(self, start_weights: bytes | None) -> tuple[nn.Module, list[nn.Module]]:
        train = self.config.train
        seed_everything(self.device, train.seed, "model")
        model = self.task.build_model().to(dtype=self._precision.dtype)
        with torch.no_grad():
            self.task.initialise(model, self._data)
            if start_weights:
                start_from_weights(start_weights, self.task, model)
        frozen = set(shared_modules(self.task, model)) if train.freeze_shared else set()
        for module in frozen:
            for parameter in module.parameters(recurse=False):
                parameter.requires_grad_(False)
        norms = [norm for norm in running_norms(model) if train.freeze_running_statistics or norm in frozen]
        return model.to(self.device), norms

    @property
    def epoch(self) -> int:
        """The epoch that the latest step was in, counted from 1."""
        return math.ceil(self.step / self.steps_per_epoch)

    @property
    def progress(self) -> float:
        return self.step / self.total_steps

    @property
    def is_main(self) -> bool:
        return self.collective.rank == 0

    def request_stop(self) -> None:
        """End the training at the next report, with a last validation."""
        self._stop_requested = True

    def run(self) -> "Loop":
        while not self.finished:
            self.advance()
        return self

    def advance(self, pause: Callable[[], bool] | None = None) -> Row | None:
        """Train to the end of the epoch, the next validation or the next logged step, and return its row.

        Returns None if `pause`, which is asked after each step, said so on any rank.
        """
        try:
            if not self._started:
                self._started = True
                for callback in self._callbacks:
                    callback.on_start(self)
            row = self._advance(pause)
        except BaseException as error:
            self._started = False
            for callback in self._callbacks:
                callback.on_exception(self, error)
            raise
        if self.finished:
            self.end()
        return row

    def end(self) -> None:
        """Tell the callbacks, once, that no more steps will be taken here."""
        started, self._started = self._started, False
        for callback in self._callbacks if started else ():
            callback.on_end(self)

    def _advance(self, pause: Callable[[], bool] | None) -> Row | None:
        if self.config.train.validate_untrained and self._exam.data and not self.history:
            return self._report(validate=True)
        if not (self.model.training and self.step):  # It visits every session's modules.
            self.model.train()
        for norm in self._frozen_norms:
            norm.eval()
        while True:
            self.train_step()
            validate = self._validation_due()
            report = validate or self.step % self.steps_per_epoch == 0
            pausing = bool(pause and pause())
            check = report or self._logging_due() or pausing or self.device == CPU or self.step % GPU_CHECK_EVERY == 0
            broken = self._stepper.losses.non_finite() if check else []
            diverged, pausing, stopping = self.collective.any(bool(broken), pausing, self._stop_requested)
            if diverged:
                raise DivergedError(f"train/{(broken or ['loss'])[0]} was not finite at step {self.step}")
            self._stop_requested = stopping
            if report or stopping:
                return self._report(validate=validate or stopping)
            if self._logging_due():
                self.history.append(self._new_row())
                return self.history[-1]
            if pausing:
                return None

    def train_step(self) -> None:
        train, collective = self.config.train, self.collective
        epoch, place = divmod(self.step, self.steps_per_epoch)
        if self._plan[0] != epoch:
            self._plan = (epoch, self._planner.epoch(epoch))
        step = self._plan[1][place]
        seed_everything(self.device, train.seed, "step", self.step, collective.rank)
        self._rates.apply(self.step, self._stopping.cuts)
        self._rate = float(self._optimisers[-1].param_groups[0]["lr"])
        batches = []
        for indices in shard(step, collective.rank, collective.ranks, self._owners):
            for part in indices.parts(train.micro_batch):
                batch = self._batches.gather(self._data[part.session], "train", part)
                batch.epoch, batch.step_rows, batch.progress = epoch, sum(map(len, step)), self.progress
                batches.append(self._transforms(batch))
        self._stepper.step(batches, [self._data[index].session for index in sorted({one.session for one in step})])
        self.step, self.samples = self.step + 1, self.samples + sum(map(len, step))
        self._average.update(self.step)
        self._rates.after("step")
        if place == self.steps_per_epoch - 1:
            self._rates.after("epoch")
        for callback in self._callbacks:
            callback.on_step(self)

    def _validation_due(self) -> bool:
        train = self.config.train
        interval = train.validate_every_steps or train.validate_every * self.steps_per_epoch
        return self.step % interval == 0 or self.step == self.total_steps

    def validate(self) -> Scores:
        average_running_statistics(self.model, self.collective)
        self.model.eval()
        seed_everything(self.device, "exam", self.config.exam.seed)
        with self._average.applied():
            if self.config.train.weight_average:
                average_running_statistics(self.model, self.collective)
            return self._exam.score(self.model)

    def _logging_due(self) -> bool:
        every = self.config.train.log_every_steps
        return bool(every and self.step and self.step % every == 0)

    def _new_row(self) -> Row:
        row: Row = {"epoch": self.epoch, "step": self.step, "progress": self.progress}
        if self._logging_due():
            row |= {f"step/{name}": mean for name, mean in self._stepper.losses.recent_means(self.collective).items()}
            row["step/lr"] = self._rate
        return row

    def _report(self, *, validate: bool) -> Row:
        row = self._new_row()
        row |= {f"train/{name}": mean for name, mean in self._stepper.losses.take_means(self.collective).items()}
        if self.step:
            row["train/lr"] = self._rate
        if validate and self._exam.data:
            self.scores = self.validate()
            row |= {f"val/{name}": value for name, value in self.scores.overall.items()}
            for name in (self.objective.name, self.monitor.name):
                if name not in row:
                    raise InputError(f"{name} can't be scored on this validation data, which gives {sorted(row)}.")
            name = self.objective.score_name
            row |= {f"val/{name}/{id_}": one[name] for id_, one in self.scores.by_session.items() if name in one}
        for callback in self._callbacks:
            callback.on_report(self, row)
        self.history.append(row)
        stop = self._note_score(row) if self.monitor.name in row else False
        stopping = validate and self.collective.any(self._stop_requested)[0]
        self.finished = stop or stopping or self.step == self.total_steps
        if self.finished and self.best_weights and self.config.train.restore_best:
            self._restore_best()
        return row

    def _restore_best(self) -> None:
        self.model.load_state_dict(self.best_weights)
        self._average.load()

    def standing(self, step: float, score: float) -> tuple[bool, float]:
        """Orders checkpoints. One from the burn-in only stands in until there is a later one."""
        burn_in = self.config.train.burn_in
        return not burn_in or step > burn_in * self.steps_per_epoch, score

    def _note_score(self, row: Row) -> bool:
        """Keep the best weights, follow the stopping rules, and say whether to stop."""
        for name in (self.objective.name, self.monitor.name):
            if not math.isfinite(row[name]):
                raise DivergedError(f"{name} was {row[name]} at step {self.step}")
        score = self.monitor.signed(row[self.monitor.name])
        with self._average.applied():
            self.validated_weights = copy_weights(self.model)
        if has_nan(self.validated_weights):
            raise DivergedError(f"a weight was NaN at step {self.step}")
        if self.best_row is None or self.standing(self.step, score) > self.standing(
            self.best_row["step"], self.monitor.signed(self.best_row[self.monitor.name])
        ):
            self.best_row, self.best_weights = row, self.validated_weights
        self._rates.after("validation", row[self.monitor.name])
        verdict = self._stopping.observe(score, self.epoch, self.config.train)
        if verdict == "restore":
            self._restore_best()
        return verdict == "stop"

    def state_dict(self) -> dict[str, Any]:
        """Everything needed to go on, with any number of workers. Every rank calls this."""
        return {
            "step": self.step,
            "finished": self.finished,
            "model": self.model.state_dict(),
            "optimisers": [optimiser.state_dict() for optimiser in self._optimisers],
            "schedulers": self._rates.state_dict(),
            "average": self._average.values,
            "scaler": self._precision.scaler.state_dict(),
            "stopping": asdict(self._stopping),
            "tally": self._stepper.losses.totals(self.collective),
            "logged": self._stepper.losses.logged,
            "callbacks": [callback.state_dict() for callback in self._callbacks],
            "history": self.history,
            "best_row": self.best_row,
            "best_weights": self.best_weights,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.step, self.finished, self.history = state["step"], state["finished"], list(state["history"])
        self.best_row, self.best_weights = state["best_row"], state["best_weights"]
        self.model.load_state_dict(state["model"])
        for optimiser, saved in zip(self._optimisers, state["optimisers"], strict=True):
            optimiser.load_state_dict(saved)
        self._rates.load_state_dict(state.get("schedulers", []))
        self._average.load(state.get("average"))
        if state["scaler"]:
            self._precision.scaler.load_state_dict(state["scaler"])
        self._stopping = Stopping(**state["stopping"])
        self._stepper.losses.load(state["tally"] if self.is_main else {})
        self._stepper.losses.logged = state.get("logged", {})
        for callback, saved in zip(self._callbacks, state["callbacks"], strict=True):
            callback.load_state_dict(saved)


def local_loop(task: type[Task], config: TaskConfig, data: Data, cache: Path, **options: Any) -> Loop:
    """Prepares the data and builds the loop in this process, with the Loop's own `options`: for tests and debuggers."""
    store = local_store(task, config, data, cache)
    return Loop(task(config, store.sessions), store, **options)
