"""Runs one trial's loop and keeps its folder up to date. Every rank does the same, and the first one writes."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch

from raytrain_neuro.data.store import SessionData
from raytrain_neuro.results.records import Kept
from raytrain_neuro.results.run import Run
from raytrain_neuro.results.tensorboard import write_scalars
from raytrain_neuro.results.transfer import start_from_weights
from raytrain_neuro.training import checkpoint
from raytrain_neuro.training.collective import Collective
from raytrain_neuro.training.exam import CPU
from raytrain_neuro.training.loop import DivergedError, Loop, Row
from raytrain_neuro.training.modules import has_nan

STATES_KEPT = 2


class StorageError(OSError):
    """The run folder can't be written. That is no fault of the trial, which can go on from its last checkpoint."""


class RecordedTrial:
    """A trial that starts from its newest whole checkpoint, if it has one."""

    def __init__(
        self,
        run: Run,
        number: int,
        data: Sequence[SessionData],
        *,
        device: torch.device = CPU,
        collective: Collective | None = None,
    ) -> None:
        self._clock = self._saved_at = time.monotonic()
        self._folder = run.files.trial(number)
        self.record = self._folder.read()
        start = partial(start_from_weights, run.files.start_weights) if run.record.init_from else None
        objective = run.stored_space.search.objective
        self.loop = Loop(
            run.task(self.record), data, objective=objective, device=device, collective=collective, start_from=start
        )
        self._restore()
        self._saved_step = self.loop.step
        self._tick()

    def advance(self, interrupted: Callable[[], bool] = lambda: False) -> None:
        """Train until the next validation, the end, or an interruption. `record.status` then says which."""
        loop = self.loop
        self._clock = time.monotonic()
        self.record.status = "running"
        while not loop.finished:
            try:
                row = loop.advance(lambda: interrupted() or self._checkpoint_due())
            except DivergedError as error:
                self.record.status, self.record.cause = "diverged", str(error)
                break
            self._tick()
            judged = row is not None and loop.monitor.name in row
            if row is not None:
                row |= {"seconds": self.record.seconds, "time": time.time()}
                self._log(row, judged=judged)
            stopping, due = loop.collective.any(interrupted(), self._checkpoint_due())
            if (stopping or due) and not loop.finished:
                self._save_state()
                if stopping:
                    self.record.status = "interrupted"
            if stopping or judged:
                break
        if loop.finished:
            self.record.status = "completed"
        self._tick()
        self._write_record()

    def _tick(self) -> None:
        now, loop, record = time.monotonic(), self.loop, self.record
        record.seconds += now - self._clock
        record.epochs, record.steps, record.progress = loop.epoch, loop.step, loop.step / loop.total_steps
        self._clock = now

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(f"{self._folder.path} can't be written: {error.strerror or error}") from error

    def _write_record(self) -> None:
        if self.loop.is_main:
            with self._writing():
                self._folder.write(self.record)
                self._folder.keep_only(kept.file for kept in self.record.checkpoints)

    def _log(self, row: Row, *, judged: bool) -> None:
        loop, record = self.loop, self.record
        if row is loop.best_row:
            record.objective = row[loop.objective.name]
            record.scores = {**loop.scores.overall}
            record.by_session = {session: {**scores} for session, scores in loop.scores.by_session.items()}
        if judged and record.objective is not None:
            row["best"] = record.objective
        if not loop.is_main:
            return
        with self._writing():
            if judged:
                self._keep_if_among_best(row)
            self._folder.append_history(row)
            if loop.config.train.tensorboard:
                write_scalars(self._folder.path, [row])

    def _keep_if_among_best(self, row: Row) -> None:
        loop, step = self.loop, int(row["step"])
        merit = loop.monitor.merit(row[loop.monitor.name])
        new = Kept(file=f"weights-{step:09}.safetensors", step=step, merit=merit, objective=row[loop.objective.name])
        others = [kept for kept in self.record.checkpoints if kept.step != step]
        best = sorted([*others, new], key=lambda kept: (-kept.merit, kept.step))[: loop.config.train.keep_best]
        if new in best:
            checkpoint.save(
                self._folder.path / new.file, loop.best_weights if row == loop.best_row else loop.judged_weights
            )
        self.record.checkpoints = best

    def _checkpoint_due(self) -> bool:
        train, step = self.loop.config.train, self.loop.step
        by_steps = train.checkpoint_every_steps is not None and step % train.checkpoint_every_steps == 0
        by_time = time.monotonic() - self._saved_at >= train.checkpoint_every_seconds
        return step != self._saved_step and (by_steps or by_time)

    def _save_state(self) -> None:
        state = self.loop.state_dict()
        if self.loop.is_main:
            with self._writing():
                path = self._folder.path / f"state-{self.loop.step:09}.safetensors"
                checkpoint.save(path, {"loop": state, "record": self.record.model_dump()})
                for old in self._folder.states()[STATES_KEPT:]:
                    old.unlink()
            self._write_record()
        self._saved_at, self._saved_step = time.monotonic(), self.loop.step

    def _restore(self) -> None:
        loop, fresh = self.loop, type(self.record)(number=self.record.number, params=self.record.params)
        was_started, damaged = self.record.steps > 0 or bool(self._folder.history()), []
        self.record = fresh
        for path in self._folder.states():
            try:
                state = checkpoint.load(path)
            except checkpoint.DamagedCheckpointError:
                damaged.append(path)
                continue
            if not has_nan(state["loop"]["model"]):
                loop.load_state_dict(state["loop"])
                self.record = fresh.model_validate(state["record"])
                break
        # No rank may still be choosing its checkpoint when the first one changes the folder.
        loop.collective.any(False)
        if loop.is_main and was_started:
            with self._writing():
                for path in damaged:
                    path.unlink()
                self.record.checkpoints = [k for k in self.record.checkpoints if (self._folder.path / k.file).exists()]
                if loop.best_row:
                    self._keep_if_among_best(loop.best_row)
                self._folder.rewrite_history(loop.history)
                if loop.config.train.tensorboard:
                    write_scalars(self._folder.path, loop.history, replace=True)
