"""What a reader should know before trusting the winner."""

import math
from typing import Any

from raytrain_neuro.results.overview import divergence_notes
from raytrain_neuro.results.snapshot import Snapshot
from raytrain_neuro.spaces.dimension import Dimension
from raytrain_neuro.wording import brief, count

EDGE_SHARE = 0.05


def edge(dimension: Dimension, value: Any) -> str | None:
    """The end of its range, "low" or "high", that a value is at. Zero is no edge, since a range rarely goes lower."""
    ends = dimension.extremes()
    if dimension.choices is not None:
        numbers = all(isinstance(choice, int | float) and not isinstance(choice, bool) for choice in ends)
        if not numbers or len(ends) < 3:  # Of two choices, either is an end.
            return None
    elif (step := dimension.step or dimension.integer) and ends[1] - ends[0] < 2 * step:
        return None
    low, high = min(ends), max(ends)
    scale: Any = math.log if dimension.log else float
    place = (scale(value) - scale(low)) / (scale(high) - scale(low))
    margin = EDGE_SHARE if dimension.choices is None else 0
    return "high" if place >= 1 - margin else "low" if place <= margin and low != 0 else None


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
