"""Finds a recording that was given twice, whose copies would be split differently and leak test data into training."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from pydantic import BaseModel

# Curation makes a new unit of a few old ones. A file that lacks more than that explains is a part of the other.
UNITS_A_MERGE = 4


class Fingerprint(BaseModel):
    """`marks` are numbers that a copy shares, even after a few units were curated. The highest `rank` is kept.

    A file that has only some of another's units is never kept in its place, whatever its rank.
    """

    marks: list[int] = []
    rank: int = 0


def originals(names: Sequence[str], prints: Sequence[Fingerprint], warn: Callable[[str], None]) -> list[int]:
    """The indices of the sessions to keep, in order."""
    marks, owners = [set(one.marks) for one in prints], defaultdict[int, list[int]](list)
    for index, own in enumerate(marks):
        for mark in own:
            owners[mark].append(index)
    copies, parts = list[list[int]](), set[int]()
    for index, own in enumerate(marks):
        shared = Counter(owner for mark in own for owner in owners[mark] if owner != index)
        copies.append([other for other, count in shared.items() if 2 * count > min(len(own), len(marks[other]))])
        if any(len(marks[other] - own) > UNITS_A_MERGE * len(own - marks[other]) for other in copies[index]):
            parts.add(index)

    def order(index: int) -> tuple[object, ...]:
        return index in parts, -len(marks[index]) * (index in parts), -prints[index].rank, names[index]

    kept = set[int]()
    for index in sorted(range(len(names)), key=order):
        if same := [other for other in copies[index] if other in kept]:
            warn(
                f"Left out {names[index]}: it is {'a part of ' * (index in parts)}the same recording as "
                f"{names[same[0]]}. data.sessions can pick it instead, and data.keep_duplicates=true keeps both."
            )
        else:
            kept.add(index)
    return sorted(kept)
