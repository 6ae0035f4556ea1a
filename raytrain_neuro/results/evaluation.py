"""Scores retrained winners on the test split, and compares them with the baselines."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from raytrain_neuro import atomic
from raytrain_neuro.data.keys import keyed_generator
from raytrain_neuro.results.baselines import Sums, baseline_sums
from raytrain_neuro.results.creation import stored_paths
from raytrain_neuro.results.folder import RunFolder, without_nan
from raytrain_neuro.results.records import TrialRecord
from raytrain_neuro.results.run import Run
from raytrain_neuro.spaces.dimension import Dimension
from raytrain_neuro.training.exam import Exam, Scores
from raytrain_neuro.training.precision import weight_type

if TYPE_CHECKING:
    import pandas as pd

SUMMARY = "summary.json"
GROUPS_IN_ONE_SESSION = 50
RESAMPLES = {"sessions": 10_000, "rows": 1000}


def seed_run(run: Run, trial: TrialRecord, seeds: int, prepared: Sequence[Path]) -> Run:
    """A run inside `evaluation/` whose trials are one search trial's settings on fresh seeds."""
    folder = RunFolder(run.files.evaluation / f"trial-{trial.number:04}")
    space = run.stored_space.pinned(trial.params)
    search = space.search.model_copy(update={"trials": seeds, "prune": False, "time_budget": None})
    space = replace(space, searched={"train.seed": Dimension(low=0, high=2**62, integer=True)}, search=search)
    for kept in [*run.files.source.rglob("*.py"), *filter(Path.exists, [run.files.start_weights])]:
        atomic.write_bytes(folder.path / kept.relative_to(run.folder), kept.read_bytes())
    paths = [path if Path(path).is_absolute() else f"../../{path}" for path in stored_paths(prepared, run.folder)]
    folder.write(run.record.model_copy(update={"space": space.to_json(), "prepared": paths}))
    return Run(folder.path, trusted=True)


def fresh_seeds(run: Run, trial: TrialRecord, seeds: int) -> list[dict[str, int]]:
    used = (run.stored_space.values | trial.params)["train.seed"]
    return [{"train.seed": used + 1 + number} for number in range(seeds)]


def _groups(run: Run) -> int:
    return GROUPS_IN_ONE_SESSION if sum(session.rows["test"] > 0 for session in run.record.sessions) == 1 else 1


def score_on_test(run: Run, number: int, device: torch.device) -> Sums:
    task, model = run.trained(run.files.trial(number).read())
    exam = Exam(task, run.store(), "test", device=device, dtype=weight_type(task.config.train.precision))
    return {session: exam.sums(model.to(device), session, _groups(run)) for session in exam.data}


def score_baselines_on_test(run: Run) -> dict[str, Sums]:
    return baseline_sums(run, run.store(), "test", _groups(run))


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

    def write(self, run: Run) -> "Evaluation":
        baselines = {name: self._scores(sums) for name, sums in self._baselines.items()}
        document = {
            "score": self._score.score_name,
            "direction": self._score.direction,
            "resampled": self._resampled,
            "trials": self._trials,
            "baselines": {name: {"scores": s.overall, "by_session": s.by_session} for name, s in baselines.items()},
        }
        atomic.write_json(run.files.evaluation / SUMMARY, without_nan(document))
        return Evaluation(run.files.evaluation / SUMMARY)


class Evaluation:
    """Test scores. In each table, `trial` is the search trial whose settings were retrained."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.document: dict[str, Any] = json.loads(path.read_bytes())

    def _table(self, rows: list[list[Any]], columns: str) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(rows, columns=columns.split())

    @property
    def scores(self) -> "pd.DataFrame":
        """trial, score, mean, sd: over the seeds."""
        trials = self.document["trials"]
        rows = [[t["trial"], name, s["mean"], s["sd"]] for t in trials for name, s in t["scores"].items()]
        return self._table(rows, "trial score mean sd")

    @property
    def by_session(self) -> "pd.DataFrame":
        """trial, session, score, mean, sd."""
        sessions = [(t["trial"], *entry) for t in self.document["trials"] for entry in t["by_session"].items()]
        rows = [[t, id_, name, s["mean"], s["sd"]] for t, id_, scores in sessions for name, s in scores.items()]
        return self._table(rows, "trial session score mean sd")

    @property
    def gains(self) -> "pd.DataFrame":
        """trial, baseline, gain, low, high: the objective's paired gain, with its 95% bootstrap interval."""
        trials = self.document["trials"]
        rows = [[t["trial"], name, g["gain"], g["low"], g["high"]] for t in trials for name, g in t["gains"].items()]
        return self._table(rows, "trial baseline gain low high")
