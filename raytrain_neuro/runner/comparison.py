"""Turns test sums into the evaluation's document: the scores, and the paired gains over the baselines."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from raytrain_neuro.errors import RunError
from raytrain_neuro.metrics.sums import unpack
from raytrain_neuro.results.evaluation import Evaluation
from raytrain_neuro.results.folder import write_json
from raytrain_neuro.results.records import TrialRecord
from raytrain_neuro.results.run import Run
from raytrain_neuro.runner import bootstrap
from raytrain_neuro.runner.baselines import Sums
from raytrain_neuro.runner.evaluation import over_folds
from raytrain_neuro.runner.spec import RunSpec
from raytrain_neuro.training.objective import Objective


def _spreads(scores: Sequence[Mapping[str, float]]) -> dict[str, Any]:
    values = {name: [one[name] for one in scores] for name in scores[0]}
    return {
        name: {"mean": float(np.mean(one)), "sd": float(np.std(one, ddof=1)) if len(one) > 1 else None, "values": one}
        for name, one in values.items()
    }


class _Scored:
    """One model's scores: overall, by session, and by session as the pseudo-values of its blocks."""

    def __init__(self, spec: RunSpec, sums: Sums) -> None:
        task = spec.task()
        metrics = {session.id: task.metrics(session) for session in task.sessions if session.id in sums}
        self.by_session: dict[str, dict[str, float]] = {}
        self.blocks: dict[str, dict[str, np.ndarray]] = {}
        for session, own in metrics.items():
            total, scores = sums[session].sum(0), []
            for vector in [*(total - sums[session] if len(sums[session]) > 1 else []), total]:
                unpack(own.values(), vector)
                scores.append(task.summarise({session: own}))
            whole = self.by_session[session] = scores.pop()
            self.blocks[session] = {
                name: bootstrap.pseudo_values(value, [one.get(name, value) for one in scores])
                for name, value in whole.items()
            }
        self.overall = task.summarise(metrics)


class Comparison:
    def __init__(self, seeded: Run, baselines: Mapping[str, Sums]) -> None:
        self._spec, task = RunSpec.of(seeded), seeded.space.task_class
        self._scores = [seeded.space.objective, *(Objective.of(task, name) for name in task.also_compared)]
        self._baselines = {name: _Scored(self._spec, sums) for name, sums in baselines.items()}
        objective, folds = self._scores[0], seeded.record.folds
        self.document: dict[str, Any] = {"score": objective.score_name, "direction": objective.direction, "trials": []}
        self.document |= {"folds": folds} if folds else {}

    def add(self, trial: TrialRecord, seeds: Sequence[TrialRecord], sums: Sequence[Sums]) -> None:
        """`sums` are those of the completed `seeds`. A seed counts only if it completed on every fold."""
        by_seed: dict[int, list[Sums]] = {}
        for seed, one in zip((seed for seed in seeds if seed.status == "completed"), sums, strict=True):
            by_seed.setdefault(seed.params["train.seed"], []).append(one)
        whole = [over_folds(folds) for folds in by_seed.values() if len(folds) == (self._spec.record.folds or 1)]
        if not whole:
            raise RunError(f"No seed completed on every fold: {next(seed.cause for seed in seeds if seed.cause)}")
        listed = [{"seed": seed.params["train.seed"], "status": seed.status, "cause": seed.cause} for seed in seeds]
        self.document["trials"].append({"trial": trial.number, "seeds": listed, **self._entry(whole)})

    def add_ensemble(self, trials: Sequence[int], sums: Sums) -> None:
        self.document["ensemble"] = {"trials": list(trials), **self._entry([sums])}

    def _entry(self, sums: Sequence[Sums]) -> dict[str, Any]:
        models, in_blocks = [_Scored(self._spec, one) for one in sums], any(len(one) > 1 for one in sums[0].values())
        self.document["resampled"] = "rows" if len(sums[0]) == 1 else "sessions and blocks" if in_blocks else "sessions"
        gains = {
            one.score_name: self._gains(one, models) for one in self._scores if one.score_name in models[0].overall
        }
        return {
            "scores": _spreads([one.overall for one in models]),
            "by_session": {s: _spreads([one.by_session[s] for one in models]) for s in models[0].by_session},
            "gains": gains.pop(self.document["score"], {}),
            "other_gains": gains,
        }

    def _gains(self, score: Objective, models: Sequence[_Scored]) -> dict[str, Any]:
        """The paired gain of the models' mean over each baseline, signed so that more is better."""
        name = score.score_name
        sessions = [session for session, scores in models[0].by_session.items() if name in scores]
        ours = {session: np.mean([one.blocks[session][name] for one in models], axis=0) for session in sessions}
        gains = {}
        for baseline, theirs in self._baselines.items():
            if all(name in theirs.by_session[session] for session in sessions):
                paired = {s: score.merit(1) * (ours[s] - theirs.blocks[s][name]) for s in sessions}
                means = {session: float(blocks.mean()) for session, blocks in paired.items()}
                low, high = bootstrap.interval(list(paired.values())) or (None, None)
                gains[baseline] = {
                    "gain": float(np.mean(list(means.values()))),
                    "low": low,
                    "high": high,
                    "by_session": means,
                }
        return gains

    def write(self, run: Run) -> Evaluation:
        baselines = {
            name: {"scores": one.overall, "by_session": one.by_session} for name, one in self._baselines.items()
        }
        file = run.files.fold_scores if self._spec.record.folds else run.files.test_scores
        write_json(file, self.document | {"baselines": baselines})
        return Evaluation(file)
