"""Collects the splits of all the runs that a run starts from, so that what they used is never held out."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from raytrain_neuro.data.lineage import INHERITED, Lineage, Seen
from raytrain_neuro.messages import InputError
from raytrain_neuro.runs.migration.prepared import own_splits, unrecorded_leak
from raytrain_neuro.runs.run import Run, load_run


def stored_lineage(run: Run) -> Lineage | None:
    """What the run inherited when it was made, and so what its sessions are always prepared with."""
    digest = run.record.sessions and run.record.sessions[0].lineage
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
    return [replace(one, run=run.files.path.name) for one in own_splits(run)] if run.record.sessions else []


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
    return None if run.record.sessions[0].lineage else unrecorded_leak(run, Lineage.of(sessions))
