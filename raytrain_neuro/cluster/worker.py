"""What runs in each TorchTrainer worker: one trial after another, in lock-step with the search."""

import gc
import os
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray
import ray.train
import ray.train.torch
import torch
import torch.distributed as dist

from raytrain_neuro.cluster.environment import installed, mismatch
from raytrain_neuro.cluster.gpus import unusable_gpu
from raytrain_neuro.cluster.pool import Order, Result
from raytrain_neuro.cluster.process_group import join_ranks, set_rank_variables
from raytrain_neuro.cluster.shared_data import FetchedBlocks, NodeError
from raytrain_neuro.cluster.stalls import StallWatch, end_children, stack_of, waits_for_another_rank
from raytrain_neuro.data.store import Store
from raytrain_neuro.messages import InputError, RunError, describe
from raytrain_neuro.runs.folder import state_name
from raytrain_neuro.runs.records import BestCheckpoint, TrialRecord, TrialUpdate
from raytrain_neuro.runs.spec import RunSpec
from raytrain_neuro.search.tracebacks import own_frames
from raytrain_neuro.training import checkpoint
from raytrain_neuro.training.collective import Collective
from raytrain_neuro.training.device import keep_freed_memory, return_freed_memory
from raytrain_neuro.training.exam import CPU
from raytrain_neuro.training.loop import DivergedError, Row

HEARTBEAT_SECONDS = 1.0


def work(config: dict[str, Any]) -> None:
    pool, name = config["pool"], config["name"]
    node, placement = ray.get_runtime_context().get_node_id(), ray.util.get_current_placement_group()
    ray.get(pool.register.remote(name, node=node, gpus=ray.get_gpu_ids(), placement=placement))
    try:
        if problem := mismatch(ray.util.get_node_ip_address(), installed(), config["packages"]):
            raise NodeError(problem)
        _Worker(config).serve()
    except RunError as error:
        ray.get(pool.retire.remote(name, str(error), fatal=isinstance(error, NodeError)))
        raise


def import_lazy_modules() -> None:
    """The first optimiser imports much of torch. Once frozen, modules don't slow the collection after each trial."""
    torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    gc.freeze()


class _Worker:
    def __init__(self, config: dict[str, Any]) -> None:
        self._pool, self._name = config["pool"], config["name"]
        keep_freed_memory()
        use_gpu = config["use_gpu"] and torch.cuda.is_available()
        node = ray.util.get_node_ip_address()
        self._device = ray.train.torch.get_device() if use_gpu else torch.device("cpu")
        if use_gpu:
            torch.cuda.set_device(self._device)
        if config["use_gpu"] and (problem := unusable_gpu()):
            raise NodeError(f"On node {node}, {problem}")
        if config["needs_gpu"] and not use_gpu:
            raise NodeError(
                f"--device gpu: torch can't use the GPU of node {node}. Install a CUDA build of torch there."
            )
        if config["use_gpu"] and not use_gpu:
            print("Ray gave this worker a GPU that torch can't use, so it trains on the CPU.")
        self._trial: Trial | None = None
        self._turn: int | None = None
        self._thread = threading.current_thread()
        import_lazy_modules()
        self._collective = join_ranks(self._device)
        self._stop = self._pool.stopped.remote().future()

    def serve(self) -> None:
        if not (settings := ray.get(self._pool.settings.remote())):
            return
        torch.set_num_threads(settings[1])
        self._shared = settings[0]
        self._spec, data = ray.get(self._shared)
        if self._spec.stored_space.own:
            set_rank_variables(self._device, alone_too=self._spec.stored_space.task == "loop")
            with suppress(OSError):  # Relative paths then mean what they did, on a node that has this folder.
                os.chdir(self._spec.working_folder)
        self._blocks = FetchedBlocks(data)
        self._store = Store(data.folders, self._blocks)
        threading.Thread(target=self._send_heartbeats, daemon=True).start()
        if self._collective.rank == 0:
            self._pool.register.remote(self._name, ready=True)
        done = 0
        # Every rank waits at the pool. Waiting in a collective would run into its time limit.
        while order := ray.get(self._pool.next_order.remote(self._name, done, self._trial is not None)):
            if order.start or not order.turn:
                self._forget_trial()
            if order.turn:
                done = self._turn = order.turn
                outcome, self._turn = self._train(order), None
                self._send(*outcome)
        self._forget_trial()
        if dist.is_initialized():
            dist.destroy_process_group()

    def _send_heartbeats(self) -> None:
        watch = StallWatch(self._spec.stored_space.search.stall_seconds)
        with suppress(ray.exceptions.RayError):
            while not (cause := watch.cause(self._turn and (self._turn, self._trial and self._trial.loop.step))):
                ray.get(self._pool.heartbeat.remote(self._name, self._collective.rank, self._position()))
                time.sleep(HEARTBEAT_SECONDS)
            stack = stack_of(getattr(self._trial and self._trial.loop, "thread", self._thread))
            time.sleep(3 * HEARTBEAT_SECONDS * waits_for_another_rank(stack))  # That one's stack says more.
            ray.get(self._pool.retire.remote(self._name, f"{cause}\n{own_frames(stack)}", failed=True))
            end_children()

    def _position(self) -> TrialRecord | None:
        if not (trial := self._trial) or self._collective.rank:
            return None
        known = trial.record.model_dump(include={"number", "params", "objective", "seconds"})
        return TrialRecord(**known, epochs=trial.loop.epoch, steps=trial.record.steps, progress=trial.record.progress)

    def _send(self, update: TrialUpdate | None, result: Result | None = None) -> None:
        if self._collective.rank == 0:
            ray.get(self._pool.report.remote(self._name, update, result))

    def _train(self, order: Order) -> tuple[TrialUpdate | None, Result]:
        try:
            if order.shared and order.shared != self._shared:  # `evaluate` has gone on to other settings.
                self._shared, self._spec = order.shared, ray.get(order.shared[0])
            if order.start:
                self._trial = Trial(self._spec, order.start, order.state, self._store, self._device, self._collective)
            assert self._trial
            update = self._trial.advance(self._send, self._stop.done)
            return update, self._result(update)
        except (NodeError, ray.exceptions.RayError):
            raise
        except Exception as error:
            traceback.print_exc()
            if isinstance(error, OSError) and self._blocks.lost_a_file():
                raise NodeError(f"The prepared data was deleted meanwhile ({describe(error)})") from error
            frames = [] if isinstance(error, InputError) else traceback.extract_tb(error.__traceback__)
            cause = f"{describe(error)}\n{own_frames(frames)}"
            # The other ranks may be waiting in a collective, and a CUDA error outlasts its trial.
            cuda_broken = self._device.type == "cuda" and not isinstance(error, torch.OutOfMemoryError)
            if self._collective.ranks > 1 or cuda_broken:
                lost = _peer_died(error)
                cause = "one of its workers died, perhaps for lack of memory" if lost else cause
                ray.get(self._pool.retire.remote(self._name, cause, failed=not lost))
                raise
        self._forget_trial()
        return None, {"status": "failed", "cause": cause}

    def _result(self, update: TrialUpdate) -> Result:
        """What Tune is shown of an update: the validation that it ends with, if any, and the trial's status."""
        row = next((one for one in update.rows[-1:] if "best" in one and one["step"] == update.record.steps), {})
        # Each session's score stays in the history. MLflow refuses many a session's id as a metric's name.
        by_session = f"{self._spec.record.objective.name}/"
        result: Result = {name: value for name, value in row.items() if not name.startswith(by_session)}
        result["fetched_bytes"] = max(self._collective.gather(self._blocks.bytes))
        return result | update.record.model_dump(include={"status", "cause"}, exclude_none=True)

    def _forget_trial(self) -> None:
        if trial := self._trial:
            self._trial = None
            try:
                trial.loop.end()
            except Exception:  # The trial has its result, and the worker has others to train.
                traceback.print_exc()
            del trial
            gc.collect()
            if self._spec.stored_space.own:
                return_freed_memory()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()


def _peer_died(error: Exception) -> bool:
    frames = traceback.extract_tb(error.__traceback__)
    return isinstance(error, dist.DistError) or (
        isinstance(error, RuntimeError) and any("distributed_c10d" in frame.filename for frame in frames)
    )


class Trial:
    """One search trial: its loop, its record, and what its folder should hold. It reads and writes no storage itself.

    Args:
        record: Its number and values.
        state: The checkpoint to go on from.
    """

    def __init__(
        self,
        spec: RunSpec,
        record: TrialRecord,
        state: bytes | None,
        store: Store,
        device: torch.device = CPU,
        collective: Collective | None = None,
    ) -> None:
        self._clock = self._saved_at = time.monotonic()
        self.record = TrialRecord(number=record.number, params=record.params, repeats=record.repeats)
        self.loop = spec.loop(record.params, store, device, collective or Collective())
        self._update = TrialUpdate(self.record, restarts=True)
        if state:
            self._restore(state)
        self._saved_step = self.loop.step
        self._tick()

    def advance(
        self, send: Callable[[TrialUpdate], None], interrupted: Callable[[], bool] = lambda: False
    ) -> TrialUpdate:
        """Train until the next validation, the end or an interruption. The record's status then says which.

        Every rank calls this. The last update is returned, and `send` gets those of any checkpoints before it.
        """
        loop, validated = self.loop, False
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
                if validated := loop.monitor.name in row:
                    self._note_validation(row)
            stopping, due = loop.collective.any(interrupted(), self._checkpoint_due())
            if (stopping or due) and not loop.finished:
                self._save_state()
            if stopping:
                self.record.status = "interrupted"
                loop.end()
            if stopping or validated:
                break
            if due:
                send(self._take_update())
        if loop.finished:
            self.record.status = "completed"
        self._tick()
        return self._take_update()

    def _tick(self) -> None:
        now, loop, record = time.monotonic(), self.loop, self.record
        record.seconds += now - self._clock
        record.epochs, record.steps, record.progress = loop.epoch, loop.step, loop.progress
        self._clock = now

    def _take_update(self) -> TrialUpdate:
        update, self._update = self._update, TrialUpdate(self.record)
        update.record = self.record.model_copy()
        return update

    def _note_validation(self, row: Row) -> None:
        loop, record = self.loop, self.record
        if row is loop.best_row:
            record.objective = row[loop.objective.name]
            record.scores = {**loop.scores.overall}
            record.by_session = {session: {**scores} for session, scores in loop.scores.by_session.items()}
        if record.objective is not None:
            row["best"] = record.objective
        if loop.best_weights:
            self._keep_if_among_best(row)

    def _keep_if_among_best(self, row: Row) -> None:
        loop, step = self.loop, int(row["step"])
        score = loop.monitor.signed(row[loop.monitor.name])
        new = BestCheckpoint(
            file=f"weights-{step:09}.safetensors", step=step, score=score, objective=row[loop.objective.name]
        )
        others = [kept for kept in self.record.checkpoints if kept.step != step]
        best = sorted(
            [*others, new], key=lambda kept: (loop.standing(kept.step, kept.score), -kept.step), reverse=True
        )[: loop.config.train.keep_best]
        if new in best and loop.is_main:
            weights = loop.best_weights if row == loop.best_row else loop.validated_weights
            self._update.files[new.file] = checkpoint.dumps(weights)
        self.record.checkpoints = best

    def _checkpoint_due(self) -> bool:
        train, step = self.loop.config.train, self.loop.step
        by_steps = train.checkpoint_every_steps is not None and step % train.checkpoint_every_steps == 0
        by_time = time.monotonic() - self._saved_at >= train.checkpoint_every_seconds
        return step != self._saved_step and (by_steps or by_time)

    def _save_state(self) -> None:
        state = {"loop": self.loop.state_dict(), "record": self.record.model_dump()}
        if not state["loop"]:  # A lab's loop can't go on from here, so the checkpoint stays due.
            return
        if self.loop.is_main:
            self._update.files[state_name(self.loop.step)] = checkpoint.dumps(state)
        self._saved_at, self._saved_step = time.monotonic(), self.loop.step

    def _restore(self, content: bytes) -> None:
        state = checkpoint.loads(content)
        self.loop.load_state_dict(state["loop"])
        self.record = TrialRecord.model_validate(state["record"])
        self._update.rows = list(self.loop.history)
        if self.loop.best_row and self.loop.best_weights:  # Its file may have been replaced since this checkpoint.
            self._keep_if_among_best(self.loop.best_row)
