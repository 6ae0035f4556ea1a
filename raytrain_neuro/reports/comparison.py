"""Sets runs side by side, and says when their scores can't be compared."""

import json
import os
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from raytrain_neuro.messages import InputError, listed, printable
from raytrain_neuro.reports.snapshot import RunLike, Snapshot
from raytrain_neuro.runs.run import Run

if TYPE_CHECKING:
    import pandas as pd

# The sessions are compared by their content instead, and the exam's batch size changes no score.
NO_PART_OF_THE_EXAM = ("data.sessions", "data.skip_bad_files", "exam.batch_size")
MOST_DIFFERENCES = 6


def _exam_settings(run: Run) -> dict[str, Any]:
    values = run.stored_space.values
    keys = [key for key in values if key.startswith(("data.", "exam.")) and key not in NO_PART_OF_THE_EXAM]
    return {"the objective": run.objective.name} | {key: values[key] for key in keys}


def exam_differences(first: Run, second: Run) -> list[str]:
    """Why the two runs' scores don't measure the same thing. Empty if they do."""
    if first.stored_space.task != second.stored_space.task:
        return [f"the task is {first.stored_space.task} and {second.stored_space.task}"]
    one, other = _exam_settings(first), _exam_settings(second)
    # A key that only one run has was added by a later release.
    found = [
        f"{key} is {json.dumps(one[key])} and {json.dumps(other[key])}"
        for key in one
        if other.get(key, one[key]) != one[key]
    ]
    one, other = ({session.id: session.digest for session in run.record.sessions} for run in (first, second))
    found += [f"session {name} has other content" for name in one if other.get(name, one[name]) != one[name]]
    return found + [f"only one has session {name}" for name in sorted(one.keys() ^ other.keys())]


def run_names(runs: Sequence[Run]) -> list[str]:
    """The folders' names, or their whole paths where two are named alike."""
    names = [run.files.path.name for run in runs]
    return [name if names.count(name) == 1 else str(run.folder) for name, run in zip(names, runs, strict=True)]


def warn_of_differences(runs: Sequence[RunLike]) -> list[Snapshot]:
    """Open the runs, and warn of each whose exam isn't the first one's."""
    if isinstance(runs, Run | str | os.PathLike) or not (snapshots := [Snapshot.of(run) for run in runs]):
        raise InputError("Give a list of runs, or of their folders, to compare.")
    names = run_names(snapshots)
    for name, run in zip(names[1:], snapshots[1:], strict=True):
        if found := exam_differences(snapshots[0], run):
            reasons = listed(found, MOST_DIFFERENCES, "; ")
            message = f"{names[0]} and {name} sat different exams, so their scores can't be compared: {reasons}."
            warnings.warn(printable(message), stacklevel=3)
    return snapshots


def compare_runs(runs: Sequence[RunLike]) -> "pd.DataFrame":
    """A row a run, with a UserWarning for each whose task, data, `data.` or `exam.` settings or objective differ.

    The columns are run, task, exam (runs with the same number can be compared), objective, score, trials, seconds,
    and then each setting in which the winners differ.
    """
    import pandas as pd

    snapshots = warn_of_differences(runs)
    exams: list[Run] = []
    rows, settings = [], []
    for name, run in zip(run_names(snapshots), snapshots, strict=True):
        if all(exam_differences(known, run) for known in exams):
            exams.append(run)
        records, ranking = run.files.trial_records(), run.ranking()
        settings.append(run.best_config if ranking else {})
        rows.append(
            {
                "run": name,
                "task": run.stored_space.task,
                "exam": next(number for number, known in enumerate(exams, 1) if not exam_differences(known, run)),
                "objective": run.objective.name,
                "score": ranking[0].objective if ranking else float("nan"),
                "trials": len(records),
                "seconds": sum(record.seconds for record in records),
            }
        )
    for key in dict.fromkeys(key for one in settings for key in one):
        if len({json.dumps(one[key]) for one in settings if key in one}) > 1:
            for row, one in zip(rows, settings, strict=True):
                row[key] = one.get(key)
    return pd.DataFrame(rows)
