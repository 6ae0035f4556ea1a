"""Chooses, on validation data, which of a search's trials to average, and stores that ensemble."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from raytrain_neuro.config.space import Space
from raytrain_neuro.inference.predictor import Predictor, what_to_average
from raytrain_neuro.inference.selection import StoredPredictions, select
from raytrain_neuro.messages import DamagedRunError, InputError, warn
from raytrain_neuro.runs.folder import json_bytes
from raytrain_neuro.runs.ranking import candidates, mean_objectives
from raytrain_neuro.runs.records import TrialRecord
from raytrain_neuro.runs.run import Run
from raytrain_neuro.training import checkpoint
from raytrain_neuro.training.checkpoint import Weights
from raytrain_neuro.training.exam import CPU
from raytrain_neuro.training.task import Task

# Past its deadline by this much, even the leaders' plain mean is given up.
GRACE_SECONDS = 20.0
# However late it is, so many trials are tried. Others are, during this share of the time that is left.
FEWEST_CANDIDATES, PREDICTING_SHARE = 6, 0.5
Candidate = tuple[TrialRecord, Task, Weights]


def ensembling_space(space: Space, resumed: Run | None, overrides: Mapping[str, Any]) -> Space:
    """A run that has or was to have an ensemble goes on so, with or without a time budget, until it is told not to."""
    declined = "search.ensemble" in overrides and not space.search.ensemble
    if not resumed or declined or space.search.ensembling or not space.can_ensemble:
        return space
    wanted = resumed.has_ensemble or (space.search.ensemble and resumed.stored_space.search.ensembling)
    return replace(space, search=space.search.model_copy(update={"ensemble": True})) if wanted else space


def remove_ensemble(run: Run) -> None:
    run.files.manifest.remove(run.files.ensemble, run.files.ensemble_weights)


def choose_ensemble(run: Run, deadline: float | None, device: torch.device = CPU) -> str:
    """Store the best ensemble, if it beats the winner, and say what was done. `deadline` is by `time.monotonic`.

    The one that the run has is delivered until then.
    """
    files, ranking, signed, name = run.files, run.ranking(), run.objective.signed, run.objective.score_name
    if foreign := files.manifest.foreign(files.ensemble, files.ensemble_weights):
        return f"There is no ensemble, because {foreign[0]} isn't this run's file. Move it, and resume the run."
    current, most = None, run.stored_space.search.ensemble_size
    try:
        current = run.ensemble if run.ensemble_members() else None
    except DamagedRunError as error:
        warn(str(error).partition(" Copy it again")[0])
    loaded, end = list(_loaded(run, ranking, current["trials"] if current else [])), deadline or math.inf
    if len(loaded) < 2 and not run.has_ensemble:
        return "There is no ensemble, because that takes two trials with weights."
    found: tuple[dict[str, Any], list[dict[str, Any]]] | None = None
    try:
        with torch.random.fork_rng(devices=[]):
            found = _selected(run, loaded, end, device) if len(loaded) > 1 and most > 1 else None
    except InputError as error:
        return f"There is no ensemble, because {error}."
    except TimeoutError:
        return f"There was no time to score {'another' if current else 'an'} ensemble. Resuming the run does that."
    # The winner's best seed was picked for its luck, so the bar is the mean of its seeds.
    bar = signed(mean_objectives(ranking)[ranking[0].original]) if ranking else -math.inf
    best = max(bar, signed(found[0]["scores"][name]) if found else bar)
    # A choice that may have lacked time, or some of its members' weights, doesn't replace a better ensemble.
    if (
        current
        and len(current["trials"]) <= most
        and (deadline or set(current["trials"]) - {record.number for record, _, _ in loaded})
        and signed(current["scores"][name]) > best
    ):
        return f"No ensemble beat the run's earlier one, of {len(current['trials'])} trials, so that one stays."
    if not found or best == bar:
        remove_ensemble(run)
        return "No ensemble beat the best single model, so that is the one delivered."
    about, members = found
    files.manifest.store({files.ensemble_weights: checkpoint.dumps(members), files.ensemble: json_bytes(about)})
    return f"The ensemble of {len(members)} trials scores {run.objective.name} {about['scores'][name]:.4f}."


def _loaded(run: Run, ranking: Sequence[TrialRecord], members: Sequence[int]) -> Iterator[Candidate]:
    chosen = {*members, *candidates(ranking, run.stored_space)}
    for record in (one for one in ranking if one.number in chosen and one.checkpoints):
        try:
            yield record, run.task(record.params), run.weights(record)
        except InputError as error:
            warn(f"Trial {record.number} is left out of the ensemble. {error}")


def _selected(
    run: Run, loaded: Sequence[Candidate], end: float, device: torch.device
) -> tuple[dict[str, Any], list[dict[str, Any]]] | None:
    """What ensemble.json and ensemble.safetensors would hold, unless one trial alone is best."""
    store, name, started = run.store(), run.objective.score_name, time.monotonic()
    networks = [(task, weights) for _, task, weights in loaded]

    def check_time() -> None:
        if time.monotonic() > end + GRACE_SECONDS:
            raise TimeoutError

    averages = what_to_average(networks, store, "val")
    stored = StoredPredictions(networks[0][0], store, averages, device)
    for network in networks:
        check_time()
        if len(stored) < FEWEST_CANDIDATES or time.monotonic() < started + PREDICTING_SHARE * (end - started):
            stored.add(*network)
    # The choice is scored once more by its own networks, so that what is reported is what is delivered.
    rescoring = (time.monotonic() - started) * min(1, run.stored_space.search.ensemble_size / len(stored))
    chosen = select(
        lambda weights: _finite(run.objective.signed(stored.scores(weights)[name])),
        len(stored),
        run.stored_space.search.ensemble_size,
        lambda: time.monotonic() > end - rescoring,
    )
    if len(chosen) < 2:
        return None
    records, weights = {one: loaded[one][0] for one in sorted(chosen)}, [chosen[one] for one in sorted(chosen)]
    predictor = Predictor.of([networks[one] for one in records], averages, weights)
    predictor.module.to(device)
    scores = predictor.exam(store, "val").score(predictor.module, check_time)
    about: dict[str, Any] = {"trials": [one.number for one in records.values()], "weights": weights}
    about |= {"seconds": sum(one.seconds for one in records.values()), "averages": averages}
    about |= {"scores": scores.overall, "by_session": scores.by_session}
    offset = scores.overall[name] - stored.scores(chosen)[name]  # Not zero where the split was thinned.
    about |= _contributions(run, records, chosen, lambda weights: stored.scores(weights)[name] + offset)
    return about, [{"params": records[one].params, "weights": loaded[one][2], "weight": chosen[one]} for one in records]


def _finite(score: float) -> float:
    return score if math.isfinite(score) else -math.inf


def _contributions(
    run: Run, records: Mapping[int, TrialRecord], chosen: Counter[int], score: Callable[[Mapping[int, int]], float]
) -> dict[str, Any]:
    """The score as the members ended one by one, and without each family."""
    histories = run.files.histories(list(records.values()))
    order = sorted(records, key=lambda one: max((row["time"] for row in histories[records[one].number]), default=0))
    growth = [
        {"trial": records[last].number, "score": score({one: chosen[one] for one in order[: place + 1]})}
        for place, last in enumerate(order)
    ]
    family = {one: run.stored_space.family(record.params) for one, record in records.items()}
    others = {name: {one: chosen[one] for one in records if family[one] != name} for name in family.values()}
    return {"growth": growth, "without": {name: score(rest) for name, rest in others.items() if rest}}
