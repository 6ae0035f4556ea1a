"""Finds a recording that was given twice, whose copies would be split differently and leak test data into training."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from pydantic import BaseModel


class Fingerprint(BaseModel):
    """`marks` are numbers that a copy shares, even after a few units were curated. The highest `rank` is kept."""

    marks: list[int] = []
    rank: int = 0


def originals(names: Sequence[str], prints: Sequence[Fingerprint], warn: Callable[[str], None]) -> list[int]:
    """The indices of the sessions to keep, in order."""
    owners, kept = defaultdict[int, list[int]](list), []
    for index in sorted(range(len(names)), key=lambda index: (-prints[index].rank, names[index])):
        marks = set(prints[index].marks)
        shared = Counter(owner for mark in marks for owner in owners[mark])
        same = [other for other, count in shared.items() if 2 * count > min(len(marks), len(prints[other].marks))]
        if same:
            warn(
                f"Left out {names[index]}: it is the same recording as {names[same[0]]}. "
                "data.sessions can pick it instead, and data.keep_duplicates=true keeps both."
            )
            continue
        kept.append(index)
        for mark in marks:
            owners[mark].append(index)
    return sorted(kept)
