"""The sentences that describe a run before it trains."""

import shutil

from raytrain_neuro.errors import describe
from raytrain_neuro.results.creation import parameter_count
from raytrain_neuro.results.folder import TRIALS_WITH_WEIGHTS
from raytrain_neuro.results.recorder import STATES_KEPT
from raytrain_neuro.results.run import Run
from raytrain_neuro.wording import count, listed, size

MOST_NOTES = 8
# Weights, two Adam moments and the best weights.
COPIES_IN_A_STATE = 4


def data_lines(run: Run) -> list[str]:
    sessions = run.record.sessions
    rows = {split: sum(session.rows[split] for session in sessions) for split in ("train", "val", "test")}
    units = sum(len(session.info.get("unit_ids", [])) for session in sessions)
    summary = f"Data: {count(len(sessions), 'session')}" + (f", {units:,} units" if units else "")
    lines = [f"{summary}; rows: {rows['train']:,} training, {rows['val']:,} validation, {rows['test']:,} test."]
    holders: dict[str, list[str]] = {}
    for session in sessions:
        for note in session.notes:
            holders.setdefault(note, []).append(session.id)
    for note, ids in list(holders.items())[:MOST_NOTES]:
        who = "All sessions" if len(ids) == len(sessions) > 1 else listed(ids, 3)
        lines.append(f"  {who}: {note}")
    if len(holders) > MOST_NOTES:
        lines.append(f"  {len(holders) - MOST_NOTES} more notes are in {run.files.record_file}.")
    return lines + [f"  {note}" for note in run.record.notes]


def model_line(run: Run, concurrent: int) -> str:
    space = run.stored_space
    try:
        parameters = parameter_count(run.task())
    except Exception as error:  # The trials will record this, and other settings may work.
        return f"Model: the default one can't be built ({describe(error)})."
    kept = min(space.search.trials, TRIALS_WITH_WEIGHTS + concurrent) * space.values["train.keep_best"]
    disk = 4 * parameters * (kept + concurrent * (STATES_KEPT + 1) * COPIES_IN_A_STATE)
    free = shutil.disk_usage(run.folder).free
    warning = f" Only {size(free)} is free there." if free < disk else ""
    return f"Model: {parameters:,} parameters at the defaults; checkpoints will take up to about {size(disk)}.{warning}"
