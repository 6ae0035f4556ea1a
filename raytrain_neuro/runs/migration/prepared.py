"""What a run of an earlier format didn't store, worked out from its prepared data, and how such a run resumes."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from raytrain_neuro.config.load import load_space
from raytrain_neuro.config.own_code import possible_references, references, relocated
from raytrain_neuro.config.space import Space
from raytrain_neuro.data.blocks import BlockView, read_block
from raytrain_neuro.data.folders import GivenData, local_data
from raytrain_neuro.data.lineage import SEEN, Lineage, Seen, units_digest
from raytrain_neuro.data.session import SPLITS, Manifest, Session, Split
from raytrain_neuro.data.spikes import earlier, intervals
from raytrain_neuro.data.splits import earlier_places, leaks, seen_rows
from raytrain_neuro.data.storage import PathLike, Storage
from raytrain_neuro.data.store import MANIFEST, SessionData, Store
from raytrain_neuro.messages import InputError, listed
from raytrain_neuro.runs.run import Run
from raytrain_neuro.training.preparation import prepare


def own_splits(run: Run) -> Sequence[Seen]:
    """What the run had in each split."""
    stored = run.files.path / SEEN
    if not stored.exists() and (folders := run.prepared()):
        return [_from_entry(run, session, folder) for session, folder in zip(run.record.sessions, folders, strict=True)]
    if stored.exists() or not run.record.migrated_from:
        return Lineage.read(stored).sessions
    again = dict(_read_again(run))
    return [again.get(session.id) or _named(session) for session in run.record.sessions]


def _from_entry(run: Run, old: Session, folder: Path) -> Seen:
    """The splits of an old run's session that was prepared again count only if they are sure to be the old ones."""
    seen = prepared_session(folder)
    if not (run.record.migrated_from and (folder / SEEN).exists()):
        return seen
    new = Store([folder]).sessions[0]
    # A decoder's trials are now assigned in another way, which can give each split the same number.
    same = new.rows == old.rows and old.windows in ({}, new.windows) and "recorded" not in old.columns
    return seen if same else replace(seen, splits=None)


def prepared_session(folder: Path) -> Seen:
    """From a cache entry. One that an earlier release made has only its rows to tell."""
    if (folder / SEEN).exists():
        return Lineage.read(Storage.of(folder / SEEN)).sessions[0]
    data = Store([folder], capacity=64 << 20)[0]
    if not has_spikes(data.session):
        return seen_rows(folder, Manifest.model_validate_json((folder / MANIFEST).read_bytes()))
    size = data.session.bin_size
    spans = {split: [(start, start + len(counts) * size) for start, counts in _rows(data, split)] for split in SPLITS}
    splits = {split: intervals.merge(np.reshape(found, (-1, 2))) for split, found in spans.items()}
    return replace(_named(data.session), content=earlier.anchors_of(prepared_spikes(data)), splits=splits)


def has_spikes(session: Session) -> bool:
    return {"counts", "start"} <= session.columns.keys() and session.bin_size > 0


def _rows(data: SessionData, split: Split) -> Iterator[tuple[float, np.ndarray]]:
    """Each row's start, and its counts without any padding."""
    columns = data.session.columns
    names = [name for name in ("start", "counts", "recorded") if name in columns]
    for table in map(read_block, data.block_paths[split]):
        view = BlockView(table)
        for row in range(len(table)):
            start, counts, *recorded = (view.row(name, columns[name], row, slice(None)) for name in names)
            yield float(start), counts[: int(recorded[0].sum())] if recorded else counts


def prepared_spikes(data: SessionData) -> earlier.Spikes:
    def rows() -> Iterator[tuple[float, np.ndarray]]:
        return (row for split in SPLITS for row in _rows(data, split))

    def chunks() -> Iterator[earlier.Chunk]:
        return (chunk for start, counts in rows() for chunk in earlier.centres(counts, start, size))

    size = data.session.bin_size
    edges = [edge for start, counts in rows() for edge in (start, start + len(counts) * size)]
    totals = np.sum([counts.sum(axis=0, dtype=np.int64) for _, counts in rows()], axis=0)
    return earlier.Spikes(chunks, totals, (min(edges), max(edges)), size, on_grid=False)


def _read_again(run: Run) -> Iterator[tuple[str, Seen]]:
    """The sessions whose files are still there."""
    stored = {session.id: session for session in run.record.sessions}
    if run.record.data is None:
        return
    with tempfile.TemporaryDirectory(prefix="raytrain-neuro-") as cache, suppress(InputError):
        task, config = run.space.task_class, run.space.config()
        for source in task.sources(local_data([Storage.of(path) for path in run.record.data]), config):
            if source.id in stored and source.digest() == (old := stored[source.id]).digest:
                yield source.id, _from_entry(run, old, prepare(task, config, source, Path(cache)))


def _named(session: Session) -> Seen:
    ids = session.spikes.file_unit_ids or session.unit_ids
    return Seen(session=session.id, digest=session.digest, units=units_digest(session.id, ids))


def sessions_with_intervals(run: Run) -> list[Session]:
    """The run's sessions. The prepared data tells the splits of those that were stored without them."""
    sessions = run.record.sessions
    if not any(has_spikes(one) and not one.intervals for one in sessions) or not run.prepared():
        return sessions
    found = [{split: part.tolist() for split, part in (seen.splits or {}).items()} for seen in own_splits(run)]
    return [one.model_copy(update={"intervals": splits}) for one, splits in zip(sessions, found, strict=True)]


def unrecorded_leak(run: Run, lineage: Lineage) -> str | None:
    """For a run that was split without regard to its ancestors."""
    if (folders := run.prepared()) is None:
        return "Its prepared data is gone, so it can't be shown that its starting weights never saw its held-out data."
    pairs = zip(run.record.sessions, folders, strict=True)
    names = listed([session.id for session, folder in pairs if _held_out_leaks(folder, lineage, run)], 3)
    return (
        f"Its starting weights were trained or chosen on {names}, and its splits didn't keep that out."
        if names
        else None
    )


def _held_out_leaks(folder: Path, lineage: Lineage, run: Run) -> bool:
    data, own = Store([folder], capacity=64 << 20)[0], prepared_session(folder)
    if not has_spikes(data.session):
        try:
            places, _ = earlier_places(own, data.session, lineage, real=run.record.data != [])
        except InputError:
            return True
        return leaks(data.session, places)
    placement = earlier.place(prepared_spikes(data), own, lineage)
    if placement.unplaced or not placement.splits:
        return bool(placement.unplaced)
    assert own.splits
    trained, validated = placement.splits["train"], placement.splits["val"]
    shared = [
        intervals.intersect(held, used)
        for held, used in ((own.splits["val"], trained), (own.splits["test"], trained), (own.splits["test"], validated))
    ]
    return any((part[:, 1] - part[:, 0] > data.session.bin_size / 2).any() for part in shared)


def resumed_space(run: Run, name: PathLike, settings: Mapping[str, Any]) -> Space:
    """What `--space` means for a run that is resumed. For one of an earlier format, it means what it did then."""
    space, stored = load_space(name, settings), run.stored_space
    same = run.record.migrated_from and (stored.name, stored.task) == (space.name, relocated(space).task)
    # The run's own code is imported only if the command names it too.
    if same and set(possible_references(stored, [])) <= set(references(relocated(space))):
        return load_space(name, settings, stored=stored)
    return space


def keeps_prepared_data(run: Run, data: GivenData | None) -> bool:
    """Whether a run of an earlier format goes on without reading its recordings, which may now give other data."""
    own = isinstance(data, list) and [str(path) for path in data] == run.record.data
    return bool(run.record.migrated_from and own and run.prepared())
