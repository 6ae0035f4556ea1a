"""Assigns rows to splits: at random, as earlier runs had them (which knows them by their hashes), or by fold."""

import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from raytrain_neuro.data import blocks
from raytrain_neuro.data.lineage import Lineage, Seen, row_index, units_digest
from raytrain_neuro.data.plan import window_counts
from raytrain_neuro.data.seeds import Key, keyed_generator, keyed_seed
from raytrain_neuro.data.session import SPLITS, Block, Manifest, Session, Split
from raytrain_neuro.messages import InputError

TRAIN, VAL, TEST = range(len(SPLITS))


def assign_splits(count: int, shares: Mapping[Split, float], key: Key) -> np.ndarray:
    """The split of each of `count` items in time order, as an index into SPLITS.

    A held-out split takes one random item from each of equal runs of them, so that drift reaches all splits alike.
    It gets at least one while there are enough, and training always keeps one.
    """
    splits = np.full(count, TRAIN)
    val, test = (max(1, round(count * shares[name])) if shares.get(name) else 0 for name in SPLITS[1:])
    test = max(0, min(test, count - 1 - (val > 0)))
    val = max(0, min(val, count - 1 - test))
    # The test split is drawn first, so that it stays the same when val_fraction changes.
    for name, size in (("test", test), ("val", val)):
        if size:
            free = np.flatnonzero(splits == TRAIN)
            edges = np.arange(size + 1) * len(free) // size
            splits[free[keyed_generator(*key, name).integers(edges[:-1], edges[1:])]] = SPLITS.index(name)
    return splits


def stratified_splits(classes: np.ndarray, shares: Mapping[Split, float], key: Key) -> np.ndarray:
    """As `assign_splits`, with each class shared out evenly."""
    splits = np.empty(len(classes), np.int64)
    splits[np.argsort(classes, kind="stable")] = assign_splits(len(classes), shares, key)
    return splits


# Rows are also known by this column alone, but never by their stimuli, which other animals are shown too.
RESPONSES = "responses"
UNSEEN = len(SPLITS)
# The kinds of hash that find every row, from the strictest, which is the least likely to take one row for another.
COMPLETE = ("values", "responses", "sorted responses")


def _hash(*parts: np.ndarray) -> int:
    if not any(part.any() for part in parts):
        return 0
    return int.from_bytes(hashlib.sha256(b"".join(part.tobytes() for part in parts)).digest()[:8], "little")


def _block_hashes(path: Path, session: Session) -> Iterator[dict[str, int]]:
    table, columns = blocks.read_block(path), session.columns
    texts = {name for name, column in columns.items() if column.kind == "text"}
    arrays = {name: table[name].chunk(0) for name in sorted(set(table.column_names) - texts)}
    lists = {name: (array.offsets.to_numpy(), array.values.to_numpy()) for name, array in arrays.items()}
    ids = table["id"].to_pylist() if "id" in texts else None
    for row in range(len(table)):
        values = {name: flat[ends[row] : ends[row + 1]].astype(np.float32) for name, (ends, flat) in lists.items()}
        hashes = {"values": _hash(*values.values())}
        if RESPONSES in values:
            ordered = np.sort(values[RESPONSES][np.isfinite(values[RESPONSES])])
            hashes |= {"responses": _hash(values[RESPONSES]), "sorted responses": _hash(ordered)}
            # This is still there in many of the rows of a subset of the units.
            hashes["largest response"] = _hash(ordered[-1:])
        if ids:
            hashes["id"] = keyed_seed(session.digest, ids[row])
        yield hashes


def seen_rows(folder: Path, manifest: Manifest) -> Seen:
    """A prepared session's rows, numbered through its splits in turn."""
    parts: dict[str, list[np.ndarray]] = {}
    for block in (block for split in SPLITS for block in manifest.blocks[split]):
        rows = list(_block_hashes(folder / block.file, manifest.session))
        for kind in rows[0]:
            parts.setdefault(kind, []).append(np.array([row[kind] for row in rows], np.uint64))
    ends = np.cumsum([0, *(manifest.session.rows[split] for split in SPLITS)])
    splits = {split: ends[None, number : number + 2] for number, split in enumerate(SPLITS)}
    content = {kind: np.concatenate(hashes) for kind, hashes in parts.items()}
    units = units_digest(manifest.session.id, manifest.session.unit_ids)
    return Seen(
        session=manifest.session.id, digest=manifest.session.digest, content=content, splits=splits, units=units
    )


def _places(seen: Seen, hashes: Mapping[str, np.ndarray], kind: str) -> np.ndarray:
    """The first split in which the session had each of these rows."""
    places = np.full(len(hashes[kind]), UNSEEN)
    for number in (TEST, VAL, TRAIN):
        for start, end in (seen.splits or {}).get(SPLITS[number], ()):
            places[np.isin(hashes[kind], seen.content[kind][start:end]) & (hashes[kind] != 0)] = number
    return places


def earlier_places(own: Seen, session: Session, lineage: Lineage, *, real: bool) -> tuple[np.ndarray, list[str]]:
    """The first split in which any earlier run had each row, and the digests of the sessions with the same values.

    Only a `real` source's digest is a hash of data.
    """
    sharing = {kind: row_index(lineage.sessions, kind).sharing(hashes) for kind, hashes in own.content.items()}
    earliest = np.full(sum(session.rows.values()), UNSEEN)
    for one in lineage.sessions:
        same_file = one.digest == session.digest and (real or one.session == session.id)
        kinds = [kind for kind in COMPLETE if one in sharing.get(kind, ())]
        if same_file and one.content:
            kinds = ["id"] if "id" in one.content.keys() & own.content.keys() else kinds or ["values"]
        places = _places(one, own.content, kinds[0]) if kinds else np.full(len(earliest), UNSEEN)
        earliest = np.minimum(earliest, places)
        unknown = places[session.rows["train"] :] == UNSEEN
        if one.splits is None:
            lost = bool(kinds) or (one.may_be(own) and (real or one.session == session.id))
        elif same_file:
            # Rows over time that are new to the same file were cut in other places, and overlap the old ones.
            lost = real and bool(unknown.any() if session.window else (places == UNSEEN).all())
        else:
            lost = not kinds and one in sharing.get("largest response", ())
        if lost and one.weights and len(unknown):
            raise InputError(
                f"{session.id} holds the same data as {one}, which the starting weights were trained on, but its rows "
                "can't be matched with that run's splits. Nothing in it could be held out. Give it as that run had "
                "it, leave it out of --data, or start from a run that hasn't seen it."
            )
    return earliest, sorted({one.digest for one in sharing.get("responses", sharing.get("values", ()))})


def leaks(session: Session, earlier: np.ndarray) -> bool:
    """Whether a validation row was trained on, or a test row trained or validated on."""
    return bool((earlier < _own_places(session)).any())


def _own_places(session: Session) -> np.ndarray:
    return np.repeat(np.arange(len(SPLITS)), [session.rows[split] for split in SPLITS])


def inherited_places(session: Session, earlier: np.ndarray) -> np.ndarray:
    """A row that an earlier run had goes to that run's split, or to training if this session has no such split."""
    own = _own_places(session)
    if not leaks(session, earlier):
        return own
    places = np.where(earlier == UNSEEN, own, np.where(np.isin(earlier, own), earlier, TRAIN))
    # Where only settings are inherited, nothing is known of the old test rows, so former validation rows replace them.
    spare = np.flatnonzero((own == VAL) & (earlier == UNSEEN))
    places[spare[: max(0, session.rows["test"] - np.sum(places == TEST))]] = TEST
    session.notes.append("Its rows are split as in the earlier runs, so that none that they used is held out.")
    for split in SPLITS[1:]:
        if SPLITS.index(split) in own and SPLITS.index(split) not in places:
            session.notes.append(f"The earlier runs left it no {split} rows, so it adds nothing to the {split} score.")
    return places


def fold_places(places: np.ndarray, earlier: np.ndarray, fold: int, folds: int) -> np.ndarray:
    """One run of consecutive rows is tested. The validation rows chose the settings, so they stay as they are."""
    free = np.flatnonzero((places != VAL) & (earlier >= TEST))
    places = np.where(places == VAL, VAL, TRAIN)
    places[np.array_split(free, folds)[fold]] = TEST
    return places


def move_rows(folder: Path, manifest: Manifest, places: np.ndarray) -> None:
    """Put each row in the split of its place."""
    session = manifest.session
    if (places == _own_places(session)).all():
        return
    moved: dict[Split, list[Block]] = {split: [] for split in SPLITS}
    done = 0
    for block in (block for split in SPLITS for block in manifest.blocks[split]):
        table = blocks.read_block(folder / block.file)
        for number, split in enumerate(SPLITS):
            if len(part := table.filter(places[done : done + block.rows] == number)):
                moved[split].append(Block(file=f"{split}-from-{block.file}", rows=len(part), bytes=part.nbytes))
                blocks.write_block(folder / moved[split][-1].file, part)
        (folder / block.file).unlink()
        done += block.rows
    manifest.blocks = moved
    session.rows = {split: int(np.sum(places == number)) for number, split in enumerate(SPLITS)}
    if session.window and len(lengths := np.array([one for split in SPLITS for one in manifest.lengths[split]])):
        manifest.lengths = {split: lengths[places == number].tolist() for number, split in enumerate(SPLITS)}
        session.windows = window_counts(manifest.lengths, session.window)
