"""Chooses, on validation data, how many of a search's leading trials to average."""

import time
from contextlib import suppress
from typing import Any

import torch

from raytrain_neuro.errors import InputError
from raytrain_neuro.results.folder import write_json
from raytrain_neuro.results.records import ENSEMBLE_SIZES, TrialRecord, mean_objectives
from raytrain_neuro.results.run import Run, built_model
from raytrain_neuro.training import checkpoint
from raytrain_neuro.training.exam import Exam
from raytrain_neuro.training.modules import Weights
from raytrain_neuro.training.precision import weight_type
from raytrain_neuro.training.task import Task

# Past its deadline by this much, even the first ensemble is given up.
GRACE_SECONDS = 20.0
# The leaders were picked on this same data, which flatters a small ensemble. A larger one may trail by this share.
TOLERANCE = 0.005


def choose_ensemble(run: Run, deadline: float | None) -> str:
    """Store the best ensemble, if it beats the winner, and say what was done. `deadline` is by `time.monotonic`."""
    ranking, merit = run.ranking(), run.objective.merit
    leaders: list[tuple[TrialRecord, Task, Weights]] = []
    for record in ranking:
        with suppress(InputError):
            if record.checkpoints and len(leaders) < max(ENSEMBLE_SIZES):
                leaders.append((record, run.task(record), run.weights(record)))
    run.files.ensemble.delete()
    run.files.ensemble_weights.delete()
    if len(leaders) < 2:
        return "There is no ensemble, because that takes two trials with weights."

    def check_time(*_: Any) -> None:
        if deadline and time.monotonic() > deadline + (0 if found else GRACE_SECONDS):
            raise TimeoutError

    store, found = run.store(), {}
    with suppress(TimeoutError), torch.random.fork_rng(devices=[]):
        for size in dict.fromkeys(min(size, len(leaders)) for size in ENSEMBLE_SIZES):
            task, model = built_model([(task, weights) for _, task, weights in leaders[:size]])
            model.register_forward_pre_hook(check_time)
            found[size] = Exam(task, store, "val", dtype=weight_type(task.config.train.precision)).score(model)
    if not found:
        return "There was no time to score an ensemble. Resuming the run does that."
    name = run.objective.score_name
    # The winner's best seed was picked for its luck, so the bar is the mean of its seeds.
    bar = merit(mean_objectives(ranking)[ranking[0].original])
    merits = {size: value for size, scores in found.items() if (value := merit(scores.overall[name])) > bar}
    if not merits:
        return "No ensemble beat the best single model, so that is the one delivered."
    best = max(merits.values())
    size = max(size for size in merits if merits[size] >= best - TOLERANCE * abs(best))
    records = [record for record, _, _ in leaders[:size]]
    members = [{"params": record.params, "weights": weights} for record, _, weights in leaders[:size]]
    run.files.ensemble_weights.write_bytes(checkpoint.dumps(members))
    about = {"trials": [record.number for record in records], "seconds": sum(record.seconds for record in records)}
    write_json(run.files.ensemble, about | {"scores": found[size].overall, "by_session": found[size].by_session})
    return f"The ensemble of the best {size} trials scores {run.objective.name} {found[size].overall[name]:.4f}."
