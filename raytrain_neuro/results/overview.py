"""The sentences that describe a run's data, and what befell it."""

from raytrain_neuro.results.records import TrialRecord
from raytrain_neuro.results.run import Run
from raytrain_neuro.wording import count, listed

MOST_NOTES = 8


def data_lines(run: Run) -> list[str]:
    sessions = run.record.sessions
    rows = {split: sum(session.sample_count(split) for session in sessions) for split in ("train", "val", "test")}
    units = sum(len(session.info.get("unit_ids", [])) for session in sessions)
    summary = f"Data: {count(len(sessions), 'session')}" + (f", {units:,} units" if units else "")
    split = f"{rows['train']:,} training, {rows['val']:,} validation, {rows['test']:,} test"
    lines = [f"{summary}; {run.record.sample_name}: {split}."]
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


def divergence_notes(winner: TrialRecord) -> list[str]:
    if winner.status != "diverged":
        return []
    step = winner.checkpoints[0].step
    return [f"Training diverged ({winner.cause}). The model has the best weights from before, of step {step}."]
