"""Collects the splits of all the runs that a run starts from, so that what they used is never held out."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from pathlib import Path

from raytrain_neuro.data import seen_rows
from raytrain_neuro.data.seen import INHERITED, Lineage, Seen
from raytrain_neuro.data.spikes import earlier, intervals
from raytrain_neuro.data.store import Store
from raytrain_neuro.errors import InputError
from raytrain_neuro.results.run import Run, load_run
from raytrain_neuro.runner.own_splits import has_spikes, own_splits, prepared_session, prepared_spikes
from raytrain_neuro.spaces.space import Space
from raytrain_neuro.wording import listed


@dataclass(frozen=True)
class _InheritingSpace(Space):
    lineage: Lineage | None = field(default=None, kw_only=True)


def with_lineage(space: Space, lineage: Lineage | None) -> Space:
    """The space, with the earlier splits that `find_sources` gives its sources."""
    own = {one.name: getattr(space, one.name) for one in fields(Space)}
    return _InheritingSpace(**own, lineage=lineage) if lineage else Space(**own)


def lineage_of(space: Space) -> Lineage | None:
    return space.lineage if isinstance(space, _InheritingSpace) else None


def stored_lineage(run: Run) -> Lineage | None:
    """What the run inherited when it was made, and so what its sessions are always prepared with."""
    digest = run.record.sessions[0].lineage
    return Lineage.read(run.files.path / INHERITED, digest) if digest else None


def lineage_for_folds(run: Run) -> Lineage | None:
    """Folds are split anew, so they heed the ancestors even of a run that didn't."""
    if not run.record.init_from or run.record.sessions[0].lineage:
        return stored_lineage(run)
    sessions, lost = _ancestors(run)
    return Lineage.of([*sessions, *_for_settings(_own(run))], lost)


def new_lineage(pretrained_run: Run | None, settings_from: Iterable[Run]) -> Lineage | None:
    """What a new run inherits with another's weights, and with the settings that others have chosen."""
    sessions, lost = _ancestors(pretrained_run) if pretrained_run else ([], [])
    sessions += _own(pretrained_run) if pretrained_run else []
    for run in settings_from:
        if not pretrained_run or run.folder != pretrained_run.folder:
            sessions += _for_settings([*_ancestors(run)[0], *(_own(run) if run.record.kind == "tune" else [])])
    return Lineage.of(sessions, lost) if sessions or lost else None


def _own(run: Run) -> list[Seen]:
    return [replace(one, run=run.files.path.name) for one in own_splits(run)]


def _for_settings(sessions: Iterable[Seen]) -> list[Seen]:
    return [one.for_settings() for one in sessions if one.splits]


def _ancestors(run: Run) -> tuple[list[Seen], list[str]]:
    """The sessions of all the run's ancestors, and the ancestors of which nothing is known."""
    if lineage := stored_lineage(run):
        return list(lineage.sessions), list(lineage.lost)
    if not run.record.init_from:
        return [], []
    with suppress(InputError):
        parent = load_run(run.record.init_from, trusted=run.trusted)
        # The folder may since have been used for another run.
        if parent.record.created < run.record.created:
            sessions, lost = _ancestors(parent)
            return [*sessions, *_own(parent)], lost
    return [], [run.record.init_from]


def inherited_leak(run: Run) -> str | None:
    """Why the run's held-out scores support no claim, if its starting weights may have seen that data."""
    if not run.record.init_from:
        return None
    sessions, lost = _ancestors(run)
    if lost:
        return f"Its starting weights come from {lost[0]}, which is gone and left no record of what it was trained on."
    if run.record.sessions[0].lineage:
        return None
    if (folders := run.prepared()) is None:
        return "Its prepared data is gone, so it can't be shown that its starting weights never saw its held-out data."
    lineage = Lineage.of(sessions)
    names = [one.id for one, folder in zip(run.record.sessions, folders, strict=True) if _leaks(folder, lineage, run)]
    if names:
        return (
            f"Its starting weights were trained or chosen on {listed(names, 3)}, and its splits didn't keep that out."
        )
    return None


def _leaks(folder: Path, lineage: Lineage, run: Run) -> bool:
    data, own = Store([folder], capacity=64 << 20)[0], prepared_session(folder)
    if not has_spikes(data.session):
        try:
            places, _ = seen_rows.earlier_places(own, data.session, lineage, real=run.record.data != [])
        except InputError:
            return True
        return seen_rows.leaks(data.session, places)
    placement = earlier.place(prepared_spikes(data), own, lineage)
    if placement.unplaced or not placement.splits:
        return bool(placement.unplaced)
    assert own.splits
    trained, validated = placement.splits["train"], placement.splits["val"]
    shared = [
        intervals.intersect(held, used)
        for held, used in ((own.splits["val"], trained), (own.splits["test"], trained), (own.splits["test"], validated))
    ]
    return any((part[:, 1] - part[:, 0] > data.session.info["bin_size"] / 2).any() for part in shared)
