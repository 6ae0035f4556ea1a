"""Lends the long-lived worker groups to Tune's trials. It runs as an actor on the driver's node.

Ray Train offers no way to call a running training function, so the workers ask here for their next order.
Actor handles are kept pickled, because opening one would import its library in this process.
"""

import asyncio
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from raytrain_neuro.runs.records import TrialRecord, TrialUpdate

# A validation row, with the trial's `status` and perhaps its `cause`.
Result = dict[str, Any]
MOST_LOSSES_IN_A_ROW = 3
IDLE = "no trial is left for it"


@dataclass
class Order:
    """Train to the next validation. Turn 0 drops the trial.

    `start` begins another, of the run whose references are `shared`, and from `state` if there is one.
    """

    turn: int = 0
    start: TrialRecord | None = None
    state: bytes | None = None
    shared: list[Any] | None = None


@dataclass
class GroupStatus:
    """What the driver watches.

    Attributes:
        heard: When the rank that has been silent longest last sent a heartbeat. None until the ranks have met.
        trial: How far its trial is.
        cause: Why it has ended, and `fatal` whether another group would end likewise.
    """

    heard: float | None = None
    trial: TrialRecord | None = None
    cause: str | None = None
    fatal: bool = False


@dataclass
class _Group:
    status: GroupStatus = field(default_factory=GroupStatus)
    order: Order = field(default_factory=Order)
    trial: "_Trial | None" = None
    busy: bool = False
    heartbeats: dict[int, float] = field(default_factory=dict)
    handles: dict[str, Any] = field(default_factory=dict)
    # Whose memory its workers use: under "node" the nodes' ids, and under "gpu" each with a GPU's.
    places: dict[str, set[str]] = field(default_factory=lambda: {"node": set(), "gpu": set()})

    def shares(self, kind: str, other: "_Group") -> bool:
        return bool(self.places[kind] & other.places[kind])


@dataclass
class _Trial:
    record: TrialRecord
    state: bytes | None
    group: _Group | None = None
    trainable: bytes = b""
    result: Result | None = None
    furthest: int = 0
    losses: int = 0
    shared: set[str] = field(default_factory=set)  # The kinds of place in which it has had company.
    alone: str | None = None  # The kind that it must now have to itself, at the place of its `last_group`.
    last_group: _Group | None = None


class WorkerPool:
    """It keeps each running trial's newest checkpoint, so that any group can take the trial over."""

    def __init__(self) -> None:
        self._groups: dict[str, _Group] = {}
        self._trials: dict[str, _Trial] = {}
        self._updates: list[TrialUpdate] = []
        self._settings: tuple[list[Any], int] | None = None
        self._changed = asyncio.Condition()
        self._stopping = self._closed = False

    async def _until(self, condition: Callable[[], Any] = lambda: True) -> None:
        self._schedule()
        async with self._changed:
            self._changed.notify_all()
            await self._changed.wait_for(condition)

    def _schedule(self) -> None:
        free = [g for g in self._groups.values() if g.status.heard and not (g.status.cause or g.trial or g.busy)]
        alone = next((trial for trial in self._trials.values() if trial.alone), None)
        if alone and alone.last_group and alone.last_group.status.cause and free:
            alone.last_group = free[0]
        for trial in self._trials.values():
            if trial.result or not trial.trainable:
                continue
            if group := trial.group:
                if not group.busy:
                    group.order, group.busy = Order(group.order.turn + 1), True
            elif self._stopping:
                trial.result = {"status": "interrupted"}
            elif group := next((one for one in free if self._may_start(trial, one, alone)), None):
                running = [other for other in self._trials.values() if other.group]
                free = [one for one in free if one is not group]
                trial.group = trial.last_group = group
                group.trial, group.order, group.busy = (
                    trial,
                    Order(group.order.turn + 1, trial.record, trial.state, self._settings and self._settings[0]),
                    True,
                )
                for other in running:
                    kinds = {kind for kind in group.places if other.group and group.shares(kind, other.group)}
                    trial.shared, other.shared = trial.shared | kinds, other.shared | kinds

    def _may_start(self, trial: _Trial, group: _Group, alone: _Trial | None) -> bool:
        """One GPU or node at a time is emptied for a trial that lacked memory. The others go on."""
        if not (alone and alone.alone and alone.last_group):
            return True
        if trial is not alone:
            return not trial.alone and not group.shares(alone.alone, alone.last_group)
        return not any(one.group and group.shares(alone.alone, one.group) for one in self._trials.values())

    def _detach(self, group: _Group) -> None:
        if group.trial:
            group.trial.group = None
        group.trial = group.status.trial = None

    def _fail(self, trial: _Trial, cause: str) -> None:
        """A trial that may have lacked memory because of the others gets a last try without them.

        Any lines after the cause's first are its traceback.
        """
        said = cause.partition("\n")[0]
        kind = "gpu" if re.search("CUDA|CUBLAS|CUDNN", said) else "node"
        if "memory" in said and kind in trial.shared and not trial.alone:
            trial.alone = kind
        else:
            trial.result = {"status": "failed", "cause": cause}

    # For the Trainable.

    async def train(self, trial_id: str, config: dict[str, Any], trainable: bytes) -> Result:
        """Have the trial's group, or else the first free one, train it to its next validation."""
        await self._until(lambda: trial_id in self._trials)
        trial = self._trials[trial_id]
        trial.record.params, trial.trainable = config, trainable
        if trial.result and trial.result["status"] == "running":
            trial.result = None
        await self._until(lambda: trial.result)
        return trial.result or {}

    # For the workers.

    async def next_order(self, name: str, done: int, holding: bool) -> Order | None:
        """None means to quit."""
        group = self._groups[name]
        await self._until(
            lambda: group.order.turn > done or (holding and not group.trial) or group.status.cause or self._closed
        )
        return None if group.status.cause or self._closed else group.order if group.order.turn > done else Order()

    async def report(self, name: str, update: TrialUpdate | None, result: Result | None = None) -> None:
        """A group that was given up, and wakes later, has no trial and so changes nothing."""
        group = self._groups[name]
        if (trial := group.trial) and update:
            self._updates.append(update)
            trial.state = next((file for name, file in update.files.items() if name.startswith("state-")), trial.state)
            if update.record.steps > trial.furthest:
                trial.furthest, trial.losses = update.record.steps, 0
        if result:
            group.busy = False
            if trial and result["status"] == "failed":
                self._detach(group)
                self._fail(trial, result["cause"])
            elif trial:
                trial.result = result
        await self._until()

    async def heartbeat(self, name: str, rank: int, trial: TrialRecord | None) -> None:
        group = self._groups[name]
        group.heartbeats[rank] = time.monotonic()
        if group.status.heard:
            group.status.heard = min(group.heartbeats.values())
        if trial and group.trial and trial.number == group.trial.record.number:
            group.status.trial = trial

    async def register(
        self, name: str, *, ready: bool = False, node: str = "", gpus: Sequence[Any] = (), **handles: Any
    ) -> None:
        group = self._groups.setdefault(name, _Group())
        group.places["node"] |= {node} if node else set()
        group.places["gpu"] |= {f"{node} {gpu}" for gpu in gpus}
        group.handles = handles | group.handles
        if ready:
            group.status.heard = time.monotonic()
        await self._until()

    async def retire(self, name: str, cause: str, *, fatal: bool = False, failed: bool = False) -> dict[str, Any]:
        """End a group, and return its handles. The first cause counts. If `failed`, its trial is at fault."""
        group = self._groups.setdefault(name, _Group())
        if not group.status.cause:
            group.status.cause, group.status.fatal = cause.partition("\n")[0], fatal
            if trial := group.trial:
                self._detach(group)
                trial.losses += 1
                if failed:
                    self._fail(trial, cause)
                # A trial that keeps killing its workers at the same place is at fault itself.
                elif trial.losses >= MOST_LOSSES_IN_A_ROW and not (self._stopping or fatal):
                    self._fail(trial, f"{cause} ({trial.losses} times in a row)")
        await self._until()
        return group.handles

    async def settings(self) -> tuple[list[Any], int] | None:
        await self._until(lambda: self._settings or self._closed)
        return self._settings

    async def stopped(self) -> None:
        await self._until(lambda: self._stopping)

    # For the driver.

    async def configure(self, shared: list[Any], threads: int) -> None:
        """References to the run's spec and data, which may come after the workers have started."""
        self._settings = (shared, threads)
        await self._until()

    async def add(self, trial_id: str, number: int, repeats: int | None, state: bytes | None) -> None:
        """Its values come from Tune, through `train`."""
        self._trials.setdefault(trial_id, _Trial(TrialRecord(number=number, params={}, repeats=repeats), state))
        await self._until()

    async def release(self, trial_id: str) -> None:
        if (trial := self._trials.pop(trial_id, None)) and trial.group:
            self._detach(trial.group)
        await self._until()

    async def retire_idle(self, names: list[str], kept: float) -> None:
        """End those of these groups that have no trial, until `kept` are left. The ones still starting go first."""
        live = [group for name in names if not (group := self._groups.setdefault(name, _Group())).status.cause]
        idle = sorted((group for group in live if not group.trial), key=lambda group: bool(group.status.heard))
        for group in idle[: max(0, int(len(live) - kept))]:
            group.status.cause = IDLE
        await self._until()

    async def poll(self, names: list[str]) -> tuple[list[TrialUpdate], dict[str, GroupStatus], dict[str, bytes]]:
        """The updates since the last call, these groups' status, and the Trainables whose trial waits for them."""
        updates, self._updates = self._updates, []
        statuses = {name: self._groups.get(name, _Group()).status for name in names}
        return updates, statuses, {key: trial.trainable for key, trial in self._trials.items() if trial.result}

    async def placement_ids(self) -> set[str]:
        return {group.handles["placement"].id.hex() for group in self._groups.values() if "placement" in group.handles}

    async def stop(self, *, close: bool = False) -> None:
        """Have running trials save and end. With `close`, the workers quit."""
        self._stopping, self._closed = True, self._closed or close
        await self._until()
