"""Chooses, on validation data, how many of a search's leading trials to average."""

import math
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from raytrain_neuro.config.space import Space
from raytrain_neuro.inference.predictor import Predictor, what_to_average
from raytrain_neuro.messages import DamagedRunError, InputError, warn
from raytrain_neuro.runs.folder import json_bytes
from raytrain_neuro.runs.ranking import mean_objectives
from raytrain_neuro.runs.records import ENSEMBLE_SIZES, TrialRecord
from raytrain_neuro.runs.run import Run
from raytrain_neuro.training import checkpoint
from raytrain_neuro.training.checkpoint import Weights
from raytrain_neuro.training.task import Task

# Past its deadline by this much, even the first ensemble is given up.
GRACE_SECONDS = 20.0
# The leaders were picked on this same data, which flatters a small ensemble. A larger one may trail by this share.
TOLERANCE = 0.005


def ensembling_space(space: Space, resumed: Run | None, overrides: Mapping[str, Any]) -> Space:
    """A run that has or was to have an ensemble goes on so, with or without a time budget, until it is told not to."""
    declined = "search.ensemble" in overrides and not space.search.ensemble
    if not resumed or declined or space.search.ensembling or not space.can_ensemble:
        return space
    wanted = resumed.has_ensemble or (space.search.ensemble and resumed.stored_space.search.ensembling)
    return replace(space, search=space.search.model_copy(update={"ensemble": True})) if wanted else space


def remove_ensemble(run: Run) -> None:
    run.files.manifest.remove(run.files.ensemble, run.files.ensemble_weights)


def choose_ensemble(run: Run, deadline: float | None) -> str:
    """Store the best ensemble, if it beats the winner, and say what was done. `deadline` is by `time.monotonic`.

    The one that the run has is delivered until then.
    """
    files, ranking, signed, name = run.files, run.ranking(), run.objective.signed, run.objective.score_name
    if foreign := files.manifest.foreign(files.ensemble, files.ensemble_weights):
        return f"There is no ensemble, because {foreign[0]} isn't this run's file. Move it, and resume the run."
    leaders: list[tuple[TrialRecord, Task, Weights]] = []
    usable = {record.number for record in ranking if record.checkpoints}
    for record in ranking:
        try:
            if record.checkpoints and len(leaders) < max(ENSEMBLE_SIZES):
                leaders.append((record, run.task(record.params), run.weights(record)))
        except InputError as error:
            usable.remove(record.number)
            warn(f"Trial {record.number} is left out of the ensemble. {error}")
    current = None
    try:
        current = run.ensemble if run.ensemble_members() else None
    except DamagedRunError as error:
        warn(str(error).partition(" Copy it again")[0])
    if len(leaders) < 2 and not run.has_ensemble:
        return "There is no ensemble, because that takes two trials with weights."

    def check_time() -> None:
        if deadline and time.monotonic() > deadline + (0 if found else GRACE_SECONDS):
            raise TimeoutError

    store, found = run.store(), {}
    sizes = [size for size in dict.fromkeys(min(size, len(leaders)) for size in ENSEMBLE_SIZES) if size > 1]
    networks = [(task, weights) for _, task, weights in leaders]
    with suppress(TimeoutError), torch.random.fork_rng(devices=[]):
        try:
            averages = what_to_average(networks, store, "val") if sizes else "outputs"
        except InputError as error:
            return f"There is no ensemble, because {error}."
        for size in sizes:
            predictor = Predictor.of(networks[:size], averages)
            found[size] = predictor.exam(store, "val").score(predictor.module, check_time)
    if sizes and not found:
        return f"There was no time to score {'another' if current else 'an'} ensemble. Resuming the run does that."
    # The winner's best seed was picked for its luck, so the bar is the mean of its seeds.
    bar = signed(mean_objectives(ranking)[ranking[0].original]) if ranking else -math.inf
    better = {size: value for size, scores in found.items() if (value := signed(scores.overall[name])) > bar}
    best = max(better.values(), default=bar)
    # A choice that lacked time, or some of its members' weights, doesn't replace a better ensemble.
    if (
        current
        and (len(found) < len(sizes) or set(current["trials"]) - usable)
        and signed(current["scores"][name]) > best
    ):
        return f"No ensemble beat the run's earlier one, of {len(current['trials'])} trials, so that one stays."
    if not better:
        remove_ensemble(run)
        return "No ensemble beat the best single model, so that is the one delivered."
    size = max(size for size in better if better[size] >= best - TOLERANCE * abs(best))
    records = [record for record, _, _ in leaders[:size]]
    members = [{"params": record.params, "weights": weights} for record, _, weights in leaders[:size]]
    about: dict[str, Any] = {"trials": [one.number for one in records], "seconds": sum(one.seconds for one in records)}
    about |= {"averages": averages, "scores": found[size].overall, "by_session": found[size].by_session}
    files.manifest.store({files.ensemble_weights: checkpoint.dumps(members), files.ensemble: json_bytes(about)})
    return f"The ensemble of the best {size} trials scores {run.objective.name} {found[size].overall[name]:.4f}."
