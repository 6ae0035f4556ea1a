"""Sets runs side by side, and says when their scores can't be compared."""

import json
import os
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

from raytrain_neuro.data.storage import PathLike
from raytrain_neuro.messages import InputError, listed, printable
from raytrain_neuro.runs.run import Run, Snapshot

if TYPE_CHECKING:
    import pandas as pd

# The sessions are compared by their content instead, and the batch size changes no score.
IGNORED_KEYS = ("data.sessions", "data.skip_bad_files", "exam.batch_size")
MOST_DIFFERENCES = 6


def _differences(first: Run, second: Run) -> list[str]:
    """Why the two runs' scores don't measure the same thing. Empty if they do."""
    if first.stored_space.task != second.stored_space.task:
        return [f"the task is {first.stored_space.task} and {second.stored_space.task}"]
    one, other = ({"the objective": run.objective.name} | run.stored_space.values for run in (first, second))
    keys = [key for key in one if key.startswith(("the objective", "data.", "exam.")) and key not in IGNORED_KEYS]
    # Runs of two releases needn't have the same keys.
    keys = [key for key in keys if key in other and one[key] != other[key]]
    found = [f"{key} is {json.dumps(one[key])} and {json.dumps(other[key])}" for key in keys]
    one, other = ({session.id: session.digest for session in run.record.sessions} for run in (first, second))
    found += [f"session {name} has other content" for name in one if name in other and one[name] != other[name]]
    return found + [f"only one has session {name}" for name in sorted(one.keys() ^ other.keys())]


def opened_for_comparison(runs: Sequence[Run | PathLike]) -> list[tuple[str, Snapshot]]:
    """Each run with its folder's name, or its path where two are named alike. Warns of any unlike the first."""
    if isinstance(runs, Run | str | os.PathLike) or not (snapshots := [Snapshot.of(run) for run in runs]):
        raise InputError("Give a list of runs, or of their folders, to compare.")
    short = [run.files.path.name for run in snapshots]
    names = [name if short.count(name) == 1 else str(run.folder) for name, run in zip(short, snapshots, strict=True)]
    named = list(zip(names, snapshots, strict=True))
    for name, run in named[1:]:
        if found := _differences(snapshots[0], run):
            problem = f"{names[0]} and {name} were scored on different data or settings, so they can't be compared"
            warnings.warn(printable(f"{problem}: {listed(found, MOST_DIFFERENCES, '; ')}."), stacklevel=3)
    return named


def compare_runs(runs: Sequence[Run | PathLike]) -> "pd.DataFrame":
    """A row a run, with a UserWarning for each whose task, data, `data.` or `exam.` settings or objective differ.

    The columns are run, task, exam (runs with the same number can be compared), objective, score, trials, seconds,
    and then each setting in which the winners differ.
    """
    import pandas as pd

    unlike: list[Run] = []
    rows, settings = [], []
    for name, run in opened_for_comparison(runs):
        if all(_differences(known, run) for known in unlike):
            unlike.append(run)
        records, ranking = run.files.trial_records(), run.ranking()
        settings.append(run.best_config if ranking else {})
        rows.append(
            {
                "run": name,
                "task": run.stored_space.task,
                "exam": next(number for number, known in enumerate(unlike, 1) if not _differences(known, run)),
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
