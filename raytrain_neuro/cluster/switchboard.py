"""The actor through which Tune's trials drive the long-lived worker groups, one validation at a time."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray

# What a trial hears back: {"status", "objective", "progress", "cause"}. Besides a trial's statuses there are:
LOST = "lost"  # The group died. Asking again continues from the last checkpoint.
STORAGE = "storage"  # The run folder can't be written.
Reply = dict[str, Any]


@dataclass
class _Group:
    trial: int | None = None
    turn: int = 0
    reply: Reply | None = None
    alive: bool = True
    controller: Any = None
    placement: Any = None  # Set once its workers are ready.


@ray.remote(num_cpus=0, max_concurrency=10_000)
class Switchboard:
    def __init__(self) -> None:
        self._groups: dict[str, _Group] = {}
        self._changed = asyncio.Condition()
        self._stopping = False
        self._closed = False

    async def _until(self, condition: Callable[[], Any]) -> None:
        async with self._changed:
            self._changed.notify_all()
            await self._changed.wait_for(condition)

    async def _announce(self) -> None:
        await self._until(lambda: True)

    def _group_for(self, trial: int) -> _Group | None:
        able = [group for group in self._groups.values() if group.alive and group.placement]
        return min((g for g in able if g.trial in (trial, None)), key=lambda group: group.trial is None, default=None)

    async def advance(self, trial: int) -> Reply:
        """Have the trial's group, or else the first free one, train it to its next validation."""
        await self._until(lambda: self._stopping or self._group_for(trial))
        group = self._group_for(trial)
        if group is None or (self._stopping and group.trial is None):
            return {"status": "interrupted"}
        # A turn may be under way already, if the asker has died and been restarted.
        if group.reply or not group.turn:
            group.trial, group.turn, group.reply = trial, group.turn + 1, None
        await self._until(lambda: group.reply or not group.alive)
        return group.reply or {"status": LOST, "cause": "its worker was lost"}

    async def release(self, trial: int) -> None:
        for group in self._groups.values():
            if group.trial == trial:
                group.trial = None
        await self._announce()

    async def order(self, name: str, done: int, reply: Reply | None) -> tuple[int, int] | None:
        """The first rank gives the reply to turn `done`, and waits for the next (turn, trial), or None to quit."""
        group = self._groups.setdefault(name, _Group())
        if reply and group.alive:
            group.reply = reply
        await self._until(lambda: group.turn > done or self._closed or not group.alive)
        return (group.turn, group.trial) if group.alive and not self._closed and group.trial is not None else None

    async def retire(self, name: str, reply: Reply) -> Any:
        """End a group, and return its placement group. Its trial hears the first cause that is given."""
        group = self._groups.setdefault(name, _Group())
        if group.alive:
            group.alive, group.reply = False, group.reply or reply
        await self._announce()
        return group.placement

    async def enrol(self, name: str, **parts: Any) -> None:
        vars(self._groups.setdefault(name, _Group())).update(parts)
        await self._announce()

    async def controllers(self) -> list[Any]:
        return [group.controller for group in self._groups.values() if group.controller]

    async def stop(self, *, close: bool = False) -> None:
        """Have running trials save and pause. With `close`, the workers quit."""
        self._stopping, self._closed = True, self._closed or close
        await self._announce()

    async def stopped(self) -> None:
        await self._until(lambda: self._stopping)
