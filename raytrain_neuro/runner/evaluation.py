"""Scores retrained winners on the test split, and compares them with the baselines."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from raytrain_neuro.data.keys import keyed_generator
from raytrain_neuro.data.store import Store, prefetch
from raytrain_neuro.results.evaluation import Evaluation
from raytrain_neuro.results.folder import RunFolder, write_json
from raytrain_neuro.results.records import TrialRecord
from raytrain_neuro.results.run import Run
from raytrain_neuro.runner.baselines import Sums, baseline_sums
from raytrain_neuro.runner.creation import write_run
from raytrain_neuro.runner.spec import RunSpec
from raytrain_neuro.spaces.dimension import Dimension
from raytrain_neuro.storage import Storage
from raytrain_neuro.training import checkpoint
from raytrain_neuro.training.exam import Exam, Scores
from raytrain_neuro.training.precision import weight_type

GROUPS_IN_ONE_SESSION = 50
RESAMPLES = {"sessions": 10_000, "rows": 1000}


def seed_run(run: Run, trial: TrialRecord, seeds: int, entries: Sequence[Storage]) -> Run:
    """A run inside `evaluation/` whose trials are one search trial's settings on fresh seeds."""
    folder = RunFolder(run.files.evaluation / f"trial-{trial.number:04}")
    space = run.stored_space.pinned(trial.params)
    search = space.search.model_copy(update={"trials": seeds, "prune": False, "time_budget": None})
    space = replace(space, searched={"train.seed": Dimension(low=0, high=2**62, integer=True)}, search=search)
    paths = [f"../../{inner}" if (inner := entry.relative_to(run.files.path)) else str(entry) for entry in entries]
    record = run.record.model_copy(update={"space": space.to_json(), "prepared": paths})
    return write_run(folder, replace(RunSpec.of(run), record=record))


def fresh_seeds(run: Run, trial: TrialRecord, seeds: int) -> list[dict[str, int]]:
    used = (run.stored_space.values | trial.params)["train.seed"]
    return [{"train.seed": used + 1 + number} for number in range(seeds)]


def _groups(store: Store) -> int:
    return GROUPS_IN_ONE_SESSION if sum(session.rows["test"] > 0 for session in store.sessions) == 1 else 1


def score_on_test(spec: RunSpec, store: Store, trial: TrialRecord, weights: bytes, device: torch.device) -> Sums:
    task = spec.task(trial.params)
    dtype = weight_type(task.config.train.precision)
    model = task.build_model().to(dtype=dtype)
    model.load_state_dict(checkpoint.loads(weights))
    exam = Exam(task, store, "test", device=device, dtype=dtype)
    prefetch((data, "test") for data in store)
    return {session: exam.sums(model.to(device).eval(), session, _groups(store)) for session in exam.data}


def score_baselines_on_test(spec: RunSpec, store: Store) -> dict[str, Sums]:
    return baseline_sums(spec, store, "test", _groups(store))


def _spread(values: Sequence[float]) -> dict[str, Any]:
    return {
        "mean": float(np.mean(values)),
        "sd": float(np.std(values, ddof=1)) if len(values) > 1 else None,
        "values": list(values),
    }


def _spreads(scores: Sequence[Mapping[str, float]]) -> dict[str, Any]:
    return {name: _spread([one[name] for one in scores]) for name in scores[0]}


class Comparison:
    """Turns test sums into the evaluation's document."""

    def __init__(self, seeded: Run, baselines: Mapping[str, Sums]) -> None:
        self._exam = Exam(seeded.task(), seeded.store(), "test")
        self._score = seeded.space.objective
        self._baselines = baselines
        self._resampled = "rows" if len(self._exam.data) == 1 else "sessions"
        self._trials: list[dict[str, Any]] = []

    def _scores(self, sums: Sums, weights: torch.Tensor | None = None) -> Scores:
        return self._exam.scores_from(
            {s: groups.sum(0) if weights is None else weights @ groups for s, groups in sums.items()}
        )

    def add(self, trial: TrialRecord, seeds: Sequence[TrialRecord], sums: Sequence[Sums]) -> None:
        scores = [self._scores(one) for one in sums]
        self._trials.append(
            {
                "trial": trial.number,
                "seeds": [
                    {"seed": seed.params["train.seed"], "status": seed.status, "cause": seed.cause} for seed in seeds
                ],
                "scores": _spreads([one.overall for one in scores]),
                "by_session": {s: _spreads([one.by_session[s] for one in scores]) for s in self._exam.data},
                "gains": self._gains(sums, scores),
            }
        )

    def _gains(self, sums: Sequence[Sums], scores: Sequence[Scores]) -> dict[str, Any]:
        """The objective's paired gain over each baseline, signed so that more is better, with a 95% interval."""
        name, merit = self._score.score_name, self._score.merit
        sessions = [session for session, values in scores[0].by_session.items() if name in values]
        units = len(sums[0][sessions[0]]) if self._resampled == "rows" else len(sessions)
        draws = keyed_generator("bootstrap").multinomial(units, np.full(units, 1 / units), RESAMPLES[self._resampled])

        def redrawn(one: Sums) -> np.ndarray:
            return np.array(
                [self._scores(one, draw).overall.get(name, np.nan) for draw in torch.from_numpy(draws).double()]
            )

        ours = np.mean([redrawn(one) for one in sums], axis=0) if self._resampled == "rows" else None
        gains = {}
        for baseline, theirs in self._baselines.items():
            other = self._scores(theirs).by_session
            if any(name not in other[session] for session in sessions):
                continue
            paired = {
                s: merit(float(np.mean([one.by_session[s][name] for one in scores])) - other[s][name]) for s in sessions
            }
            samples = (
                draws @ np.array(list(paired.values())) / units if ours is None else merit(1) * (ours - redrawn(theirs))
            )
            low, high = np.nanpercentile(samples, [2.5, 97.5]).tolist() if units > 1 else (None, None)
            gains[baseline] = {
                "gain": float(np.mean(list(paired.values()))),
                "low": low,
                "high": high,
                "by_session": paired,
            }
        return gains

    def write(self, run: Run) -> Evaluation:
        baselines = {name: self._scores(sums) for name, sums in self._baselines.items()}
        document = {
            "score": self._score.score_name,
            "direction": self._score.direction,
            "resampled": self._resampled,
            "trials": self._trials,
            "baselines": {name: {"scores": s.overall, "by_session": s.by_session} for name, s in baselines.items()},
        }
        write_json(run.files.test_scores, document)
        return Evaluation(run.files.test_scores)
