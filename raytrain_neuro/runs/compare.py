"""Sets runs side by side, and says when their scores can't be compared."""

import json
import os
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from raytrain_neuro.data.storage import PathLike
from raytrain_neuro.messages import InputError, listed, printable
from raytrain_neuro.runs.exam_identity import differences, exam_identity
from raytrain_neuro.runs.leaderboard import Entry, Leaderboard, files_of, read_entry
from raytrain_neuro.runs.run import Run, Snapshot

if TYPE_CHECKING:
    import pandas as pd

MOST_DIFFERENCES = 6
RANKED = ("rank", "model", "validation", "test", "difference", "low", "high", "training_seconds", "note")
NUMBERS = ("score", "seconds", "validation", "test", "difference", "low", "high", "training_seconds")


def _names(runs: Sequence[Run | PathLike]) -> list[str]:
    """Each folder's name, or its path where two are named alike."""
    if isinstance(runs, Run | str | os.PathLike) or not (paths := [files_of(run).path for run in runs]):
        raise InputError("Give a list of runs, or of their folders, to compare.")
    short = [path.name for path in paths]
    return [name if short.count(name) == 1 else str(path.public) for name, path in zip(short, paths, strict=True)]


def _unlike(first: str, other: str, found: Sequence[str]) -> str:
    problem = f"{first} and {other} were scored on different data or settings, so they can't be compared"
    return printable(f"{problem}: {listed(found, MOST_DIFFERENCES, '; ')}.")


def _listed(runs: Sequence[Run | PathLike]) -> Sequence[Run | PathLike]:
    """A generator, such as a glob, can be read only once."""
    return runs if isinstance(runs, Run | str | os.PathLike) else list(runs)


def opened_for_comparison(runs: Sequence[Run | PathLike]) -> list[tuple[str, Snapshot]]:
    """Each run with its name. Warns of any whose search had another objective or exam than the first's."""
    named = list(zip(_names(runs := _listed(runs)), map(Snapshot.of, runs), strict=True))
    exams = [exam_identity(run.stored_space, run.objective, run.record.sessions) for _, run in named]
    for (name, _), exam in zip(named[1:], exams[1:], strict=True):
        if found := differences(exams[0], exam):
            warnings.warn(_unlike(named[0][0], name, found), stacklevel=3)
    return named


def _differences(first: Entry, second: Entry) -> list[str]:
    if first.exam and second.exam:
        return differences(first.exam, second.exam)
    return [f"the data of {one.name} is unknown until `score` has scored it" for one in (first, second) if not one.exam]


class RunComparison:
    """Runs in the order given, a leaderboard for each exam among them, and why they aren't all on one."""

    def __init__(self, runs: Sequence[Run | PathLike]) -> None:
        self.entries = list(map(read_entry, _names(runs := _listed(runs)), runs))
        groups: list[list[Entry]] = []
        self.warnings, self._numbers = list[str](), list[int]()
        for entry in self.entries:
            # Against every member, since one of an earlier release may lack the key in which two others differ.
            found = [[why for one in group for why in _differences(one, entry)] for group in groups]
            if found and found[0]:
                other = next(one for one in groups[0] if _differences(one, entry))
                self.warnings.append(_unlike(other.name, entry.name, _differences(other, entry)))
            place = found.index([]) if [] in found else len(groups)
            groups += [[]] if place == len(groups) else []
            groups[place].append(entry)
            self._numbers.append(place + 1)
        self.boards = [Leaderboard(number, group) for number, group in enumerate(groups, 1)]

    def table(self, *, baselines: bool = False) -> "pd.DataFrame":
        import pandas as pd

        placed = [(entry, self.boards[number - 1]) for entry, number in zip(self.entries, self._numbers, strict=True)]
        placed += [(entry, board) for board in self.boards for entry in board.baselines if baselines]
        rows, settings = [_row(*one) for one in placed], [_settings(entry.run) for entry, _ in placed]
        taken = set(rows[0])
        for key in dict.fromkeys(key for one in settings for key in one):
            if len({json.dumps(one[key]) for one in settings if key in one}) > 1:
                for row, one in zip(rows, settings, strict=True):
                    row[f"config/{key}" if key in taken else key] = one.get(key)
        return pd.DataFrame(rows).astype({"rank": "Int64"} | dict.fromkeys(NUMBERS, "float64"))


def _settings(run: Snapshot | None) -> dict[str, Any]:
    """As they are stored, which is as JSON even where a trusted run has objects."""
    return run.stored_space.values | run.winner().params if run and run.ranking() else {}


def _row(entry: Entry, board: Leaderboard) -> dict[str, Any]:
    run, exam = entry.run, entry.exam or board.exam or {}
    return {
        "run": entry.name,
        "task": run.stored_space.task if run else exam.get("task"),
        "exam": board.number,
        "objective": run.objective.name if run else exam.get("objective"),
        "score": next((one.objective for one in run.ranking()), None) if run else entry.validation,
        "trials": len(run.files.trial_records()) if run else 0,
        "seconds": entry.seconds,
        "metric": board.score_name,
        **{name: getattr(entry, name) for name in RANKED},
    }


def compare_runs(runs: Sequence[Run | PathLike], *, baselines: bool = False) -> "pd.DataFrame":
    """A row a run, in the order given, with a UserWarning for each whose task, data, splits or exam settings differ.

    The columns are run, task, exam (runs with the same number can be compared), and the search's objective, score,
    trials and seconds. Then come the exam's `metric`, the `rank` within the exam, the delivered `model` with its
    `validation` and `test` scores, its paired `difference` from the leader (negative is worse) with the 95% interval
    `low` to `high`, its `training_seconds`, and a `note`. Last is each setting in which the winners differ.

    Args:
        runs: Runs, their folders, or folders that `score` made.
        baselines: Adds a row, without a rank, for each baseline of each exam.
    """
    comparison = RunComparison(runs)
    for warning in comparison.warnings:
        warnings.warn(warning, stacklevel=2)
    return comparison.table(baselines=baselines)
