"""Runs one trial's loop, and collects what its folder should hold. It reads and writes no storage itself."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch

from raytrain_neuro.data.store import Store
from raytrain_neuro.errors import DamagedRunError
from raytrain_neuro.results.folder import TrialFolder, state_name
from raytrain_neuro.results.records import Kept, TrialRecord, TrialUpdate
from raytrain_neuro.runner.spec import RunSpec
from raytrain_neuro.runner.transfer import start_from_weights
from raytrain_neuro.training import checkpoint
from raytrain_neuro.training.collective import Collective
from raytrain_neuro.training.exam import CPU
from raytrain_neuro.training.loop import DivergedError, Loop, Row
from raytrain_neuro.training.modules import has_nan


def last_checkpoint(folder: TrialFolder) -> bytes | None:
    """A trial's newest checkpoint that is whole and free of NaN."""
    for file in folder.states():
        with suppress(checkpoint.DamagedCheckpointError, DamagedRunError):
            content = folder.content(file.name)
            if not has_nan(checkpoint.loads(content)["loop"]["model"]):
                return content
    return None


class Trial:
    """Every rank does the same, and the first one gives `send` an update at each validation and checkpoint.

    Args:
        record: Its number and values.
        state: The checkpoint to go on from.
        send: Also told whether the update is the last of this `advance`.
    """

    def __init__(
        self,
        spec: RunSpec,
        record: TrialRecord,
        state: bytes | None,
        store: Store,
        send: Callable[[TrialUpdate, bool], None],
        *,
        device: torch.device = CPU,
        collective: Collective | None = None,
    ) -> None:
        self._clock = self._saved_at = time.monotonic()
        self._send = send
        self.record = TrialRecord(number=record.number, params=record.params, repeats=record.repeats)
        start = partial(start_from_weights, spec.start_weights) if spec.start_weights else None
        objective, data = spec.stored_space.search.objective, spec.data_for(record.params, store)
        self.loop = Loop(
            spec.task(record.params), data, objective=objective, device=device, collective=collective, start_from=start
        )
        self._update = TrialUpdate(self.record, restarts=True)
        if state:
            self._restore(state)
        self._saved_step = self.loop.step
        self._tick()

    def advance(self, interrupted: Callable[[], bool] = lambda: False) -> Row:
        """Train until the next validation, whose row is returned, the end, or an interruption.

        `record.status` then says which.
        """
        loop, validation = self.loop, {}
        self._clock = time.monotonic()
        self.record.status = "running"
        while not loop.finished:
            try:
                row = loop.advance(lambda: interrupted() or self._checkpoint_due())
            except DivergedError as error:
                self.record.status, self.record.cause = "diverged", str(error)
                break
            self._tick()
            if row is not None:
                row |= {"seconds": self.record.seconds, "time": time.time()}
                self._update.rows.append(row)
                if loop.monitor.name in row:
                    validation = self._note_validation(row)
            stopping, due = loop.collective.any(interrupted(), self._checkpoint_due())
            if (stopping or due) and not loop.finished:
                self._save_state()
            if stopping:
                self.record.status = "interrupted"
                loop.end()
            if stopping or validation:
                break
            if due:
                self._send_update(last=False)
        if loop.finished:
            self.record.status = "completed"
        self._tick()
        self._send_update(last=True)
        return validation

    def _tick(self) -> None:
        now, loop, record = time.monotonic(), self.loop, self.record
        record.seconds += now - self._clock
        record.epochs, record.steps, record.progress = loop.epoch, loop.step, loop.step / loop.total_steps
        self._clock = now

    def _send_update(self, *, last: bool) -> None:
        update, self._update = self._update, TrialUpdate(self.record)
        update.record = self.record.model_copy()
        if self.loop.is_main:
            self._send(update, last)

    def _note_validation(self, row: Row) -> Row:
        loop, record = self.loop, self.record
        if row is loop.best_row:
            record.objective = row[loop.objective.name]
            record.scores = {**loop.scores.overall}
            record.by_session = {session: {**scores} for session, scores in loop.scores.by_session.items()}
        if record.objective is not None:
            row["best"] = record.objective
        self._keep_if_among_best(row)
        return row

    def _keep_if_among_best(self, row: Row) -> None:
        loop, step = self.loop, int(row["step"])
        merit = loop.monitor.merit(row[loop.monitor.name])
        new = Kept(file=f"weights-{step:09}.safetensors", step=step, merit=merit, objective=row[loop.objective.name])
        others = [kept for kept in self.record.checkpoints if kept.step != step]
        best = sorted(
            [*others, new], key=lambda kept: (loop.standing(kept.step, kept.merit), -kept.step), reverse=True
        )[: loop.config.train.keep_best]
        if new in best and loop.is_main:
            weights = loop.best_weights if row == loop.best_row else loop.judged_weights
            self._update.files[new.file] = checkpoint.dumps(weights)
        self.record.checkpoints = best

    def _checkpoint_due(self) -> bool:
        train, step = self.loop.config.train, self.loop.step
        by_steps = train.checkpoint_every_steps is not None and step % train.checkpoint_every_steps == 0
        by_time = time.monotonic() - self._saved_at >= train.checkpoint_every_seconds
        return step != self._saved_step and (by_steps or by_time)

    def _save_state(self) -> None:
        state = {"loop": self.loop.state_dict(), "record": self.record.model_dump()}
        if self.loop.is_main:
            self._update.files[state_name(self.loop.step)] = checkpoint.dumps(state)
        self._saved_at, self._saved_step = time.monotonic(), self.loop.step

    def _restore(self, content: bytes) -> None:
        state = checkpoint.loads(content)
        self.loop.load_state_dict(state["loop"])
        self.record = TrialRecord.model_validate(state["record"])
        self._update.rows = list(self.loop.history)
        if self.loop.best_row:  # Its file may have been replaced since this checkpoint.
            self._keep_if_among_best(self.loop.best_row)
