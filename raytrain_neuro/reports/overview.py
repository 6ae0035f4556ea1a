"""What the report and the terminal say of a run's data, its winner and its search."""

from raytrain_neuro.messages import brief, count, listed
from raytrain_neuro.reports.snapshot import Snapshot
from raytrain_neuro.reports.tables import Table, edge, score
from raytrain_neuro.runs.records import CEILING, TrialRecord
from raytrain_neuro.runs.run import Run

MOST_NOTES = 8


def data_lines(run: Run) -> list[str]:
    sessions = run.record.sessions
    rows = {split: sum(session.sample_count(split) for session in sessions) for split in ("train", "val", "test")}
    units = sum(len(session.unit_ids) for session in sessions)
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


def cautions(run: Snapshot) -> list[str]:
    records, ranking = run.files.trial_records(), run.ranking()
    found = run.damage()
    if running := sum(record.status == "running" for record in records):
        found.append(f"This run isn't finished ({count(running, 'trial')} running).")
    elif stopped := sum(record.status == "interrupted" for record in records):
        found.append(f"The time budget or a signal cut {count(stopped, 'trial')} short. Resume the run to go on.")
    if not ranking:
        return [*found, "No trial has given a model."]
    winner = ranking[0]
    found += [note for note in run.record.notes if run.record.init_from and "weights" in note]
    found += divergence_notes(winner)
    if not run.validated:
        found.append("There is no validation data, so the score is the training loss and says nothing of new data.")
    for name in run.better_baselines():
        theirs = run.baselines[name]["scores"][run.objective.score_name]
        found.append(f"The winner loses to the baseline “{name}”: {winner.objective:.4f} against {theirs:.4f}.")
    # A lone trial has the defaults, which no score chose.
    for key, dimension in run.stored_space.searched.items() if len(ranking) > 1 else ():
        if dimension.applies(run.best_config) and (side := edge(dimension, winner.params[key])):
            found.append(
                f"The winner's {key} ({brief(winner.params[key])}) is at the {side} edge of its range. "
                "A wider range may do better."
            )
    return found


# More time is worth trying if the later half of the trials raised the score by this share.
NOTABLE_GAIN = 0.01
FEWEST_TRIALS = 6


def search_gains(run: Snapshot) -> Table:
    """The gains have no interval. The same data chose the winner, so even a search that gained nothing shows one."""
    ranking, name, signed = run.ranking(), run.objective.score_name, run.objective.signed
    default = next((one for one in ranking if one.number == 0), None)
    if run.record.kind != "tune" or not run.validated or not default:
        return Table([], [])

    def row(model: str, value: float, seconds: float | None) -> list[str]:
        gain = score(signed(value - (default.objective or 0)))
        return [model, score(value), gain, "-" if seconds is None else f"{seconds:.0f}"]

    winner = ranking[0]
    rows = [
        ["the defaults", score(default.objective), "-", f"{default.seconds:.0f}"],
        row(f"best single model (trial {winner.number})", winner.objective or 0, winner.seconds),
    ]
    if ensemble := run.ensemble:
        rows.append(row(f"ensemble of {len(ensemble['trials'])}", ensemble["scores"][name], ensemble["seconds"]))
    scores = {one: entry["scores"].get(name) for one, entry in run.baselines.items() if one != CEILING}
    if rivals := {one: value for one, value in scores.items() if value is not None}:
        best = max(rivals, key=lambda one: signed(rivals[one]))
        rows.append(row(f"best baseline ({best})", rivals[best], None))
    return Table(["model", f"validation {name}", "difference", "training seconds"], rows)


def outlook(run: Snapshot) -> str:
    trials = sorted((one for one in run.ranking() if one.repeats is None), key=lambda one: one.number)
    if len(trials) < FEWEST_TRIALS:
        return "So few trials have a score that more time is likely to help."
    merits = [run.objective.signed(one.objective or 0) for one in trials]
    early, best = max(merits[: len(merits) // 2]), max(merits)
    if best - early > NOTABLE_GAIN * abs(early):
        return f"The later half of the trials still gained {score(best - early)}, so more time is likely to help."
    return f"The later half of the trials gained under {NOTABLE_GAIN:.0%}, so more time is unlikely to help much."
