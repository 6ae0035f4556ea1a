"""Turns test results into the evaluation's document: the scores, the test against chance, and the paired gains."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from raytrain_neuro.data.session import Session
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.decoding.estimates import SCORE_KINDS, targets_of
from raytrain_neuro.decoding.held_out import SessionResult
from raytrain_neuro.decoding.null_test import CHANCE, LEVEL, SHIFTED_SPIKES, Null, ShiftTest, TimedEstimates, p_value
from raytrain_neuro.decoding.timeline import timelines
from raytrain_neuro.messages import count, listed
from raytrain_neuro.metrics import confidence
from raytrain_neuro.metrics.sums import MetricState, SessionMetrics
from raytrain_neuro.training.config import Objective
from raytrain_neuro.training.task import Task

# By session.
Results = dict[str, SessionResult]
SCORE_RANGES = {"r2": (-np.inf, 1), "circular_error": (0, 180), "balanced_accuracy": (0, 1)}


def _spreads(scores: Sequence[Mapping[str, float]]) -> dict[str, Any]:
    values = {name: [one[name] for one in scores] for name in scores[0]}
    return {
        name: {"mean": float(np.mean(one)), "sd": float(np.std(one, ddof=1)) if len(one) > 1 else None, "values": one}
        for name, one in values.items()
    }


def pooled_coverage(results: Iterable[SessionResult]) -> dict[str, np.ndarray]:
    sums: dict[str, np.ndarray] = {}
    for name, one in (pair for result in results for pair in result.coverage.items()):
        sums[name] = sums.get(name, 0) + one
    return sums


class _Scored:
    """One model's scores: overall, by session, and by session as the pseudo-values of its blocks."""

    def __init__(self, task: Task, blocks: Mapping[str, Sequence[MetricState]]) -> None:
        metrics = {}
        self.by_session: dict[str, dict[str, float]] = {}
        self.blocks: dict[str, dict[str, np.ndarray]] = {}
        for session in (one for one in task.sessions if one.id in blocks):
            own, states, scores = SessionMetrics(task.metrics(session)), list(blocks[session.id]), []
            without_each = [states[:n] + states[n + 1 :] for n in range(len(states))] if len(states) > 1 else []
            for chosen in [*without_each, states]:
                metrics[session.id] = own.holding(MetricState.total(chosen))
                scores.append(task.summarise({session.id: metrics[session.id]}))
            whole = self.by_session[session.id] = scores.pop()
            self.blocks[session.id] = {
                name: confidence.pseudo_values(value, [one.get(name, value) for one in scores])
                for name, value in whole.items()
            }
        self.overall = task.summarise(metrics)


def _mean_blocks(models: Sequence[_Scored], name: str) -> dict[str, np.ndarray]:
    """For each session that has the score."""
    sessions = [session for session, scores in models[0].by_session.items() if name in scores]
    return {session: np.mean([one.blocks[session][name] for one in models], axis=0) for session in sessions}


def _null_test(task: Task, folds: Sequence[Sequence[SessionData]]) -> ShiftTest | None:
    if not task.output_layout(task.sessions[0]).decodes_targets:
        return None
    tested = [each for each in zip(*folds, strict=True) if any(data.session.rows["test"] for data in each)]
    return ShiftTest([(each[0].session, list(map(timelines, each))) for each in tested])


class Comparison:
    """Compares models with the baselines and with chance.

    Args:
        folds: Each fold's sessions, or the run's own as the only fold.
        flaw: Why no score of this run can be trusted, if so.
        subtracted: What was taken off a signal's estimates for the null test, if not the output for shifted spikes.
    """

    def __init__(
        self,
        task: Task,
        objective: Objective,
        folds: Sequence[Sequence[SessionData]],
        baselines: Mapping[str, Results],
        flaw: str | None = None,
        subtracted: str | None = None,
    ) -> None:
        self._task, self._folds, self._null = task, len(folds) > 1, _null_test(task, folds)
        self._scores = [objective, *(Objective.of(type(task), name) for name in task.also_compared)]
        self._flaw = flaw or (self._null and self._null.cannot_tell)
        self._left_out = self._null.left_out if self._null and not self._flaw else {}
        tested = {data.session.id: data.session for fold in folds for data in fold if data.session.sample_count("test")}
        self._subjects = {name: session.subject for name, session in tested.items() if name not in self._left_out}
        self._given, self._baselines = baselines, dict[str, _Scored]()
        self._subtracted = f"From a signal's decoded values we first subtracted {subtracted}. " if subtracted else None
        # Nothing shows what such a model gives for other spikes, and it may know a signal's usual course.
        signals = [name for name, one in targets_of(task.sessions[0]).items() if not one.per_trial]
        self._without_spikes = signals if subtracted else []

    def entry(self, models: Sequence[Results]) -> dict[str, Any]:
        """For one model's seeds. The gains and the test against chance are of their mean."""
        scored = [self._scored(one) for one in models]
        self._baselines = self._baselines or self._score_baselines(models[0])
        null = self._null.results(self._mean_estimates(models)) if self._null and not self._flaw else {}
        names = [one.score_name for one in self._scores]
        gains = {
            n: self._gains(one, scored, null)
            for n, one in zip(names, self._scores, strict=True)
            if n in scored[0].overall
        }
        sums = pooled_coverage(one for model in models for name, one in model.items() if name not in self._left_out)
        intervals = {name: {"coverage": hits / n, "width": width / n} for name, (n, hits, width) in sums.items() if n}
        return {
            "scores": _spreads([one.overall for one in scored]),
            "by_session": {s: _spreads([one.by_session[s] for one in scored]) for s in scored[0].by_session},
            "gains": gains.pop(names[0], {}),
            "other_gains": gains,
            "null": null,
            "blocks": self._stored_blocks(scored),
        } | ({"intervals": intervals} if intervals else {})

    @property
    def usable(self) -> list[Session]:
        """The sessions that can support a claim."""
        return [session for session in self._task.sessions if session.id in self._subjects and not self._flaw]

    def by_target(self, models: Sequence[Results], chance: Results) -> Iterator[tuple[dict[str, Any], Null]]:
        """For decoders of some of the sessions: each target's usual score as their mean, and its test's draws."""
        assert self._null
        scored, guess, targets = (
            list(map(self._scored, models)),
            self._scored(chance),
            targets_of(self._task.sessions[0]),
        )
        for target, one in targets.items():
            score = next(name for name, kind in SCORE_KINDS.items() if kind == one.kind)
            name = f"{score}_{target}" if len(targets) > 1 else score
            if blocks := _mean_blocks(scored, name):
                ours, theirs = (
                    confidence.estimate(each, self._subjects, folds=self._folds)
                    for each in (blocks, _mean_blocks([guess], name))
                )
                null = self._null.null(target, self._mean_estimates(models))
                row: dict[str, Any] = {"target": target, "score": score, "mean": ours.mean}
                for prefix, ends in (("", ours.interval), ("within_", ours.within)):
                    low, high = np.clip(ends, *SCORE_RANGES[score]).tolist() if ends else (None, None)
                    row |= {f"{prefix}low": low, f"{prefix}high": high}
                row |= {"chance": theirs.mean, "p_value": p_value(*null, folds=self._folds), "sessions": len(blocks)}
                yield row, null

    def _stored_blocks(self, models: Sequence[_Scored]) -> dict[str, list[float]]:
        """The objective's pseudo-values, from which `compare` pairs this model with another run's."""
        blocks = _mean_blocks(models, self._scores[0].score_name)
        return {session: values.tolist() for session, values in blocks.items()}

    def document(self, first: Mapping[str, Any]) -> dict[str, Any]:
        """All but the entries, of which `first` is the one that the result is about."""
        objective, (over, groups) = self._scores[0], confidence.independent_groups(self._subjects)
        about = {
            "subjects": f"other subjects like these {len(groups)}",
            "sessions": f"other sessions like these {len(groups)}, "
            + ("from the same subject" if any(self._subjects.values()) else "each taken for another subject's"),
            "blocks": "more data from this session",
        }[over]
        jackknife = "a jackknife over blocks of consecutive test data, with Johnson's correction for skew"
        how = jackknife if over == "blocks" else f"Student's t over {over}"
        intervals = f"Gains over the baselines are paired. Their 95% intervals are for {about}, by {how}."
        null = self._null.methods if self._null else None
        tested = [null.text.replace(SHIFTED_SPIKES, self._subtracted or SHIFTED_SPIKES)] if null else []
        methods = [intervals, *tested] if not self._flaw else []
        if self._left_out:
            methods.append(f"We left out {count(len(self._left_out), 'session')} whose test data wasn't independent.")
        return {
            "score": objective.score_name,
            "direction": objective.direction,
            "shown_with": list(self._task.shown_with.get(objective.score_name, ())),
            "valid": not self._flaw,
            "result": self._result(first["null"]),
            "left_out": self._left_out,
            "resampled": over,
            "subjects": self._subjects,
            "intervals_for": about,
            "methods": methods or [self._result({})],
            "references": list(null.references) if null and not self._flaw else [],
            "baselines": {
                name: {"scores": one.overall, "by_session": one.by_session, "blocks": self._stored_blocks([one])}
                for name, one in self._baselines.items()
            },
        }

    def _result(self, null: Mapping[str, Mapping[str, float]]) -> str:
        if self._flaw:
            return f"No claim can be made: {self._flaw[0].lower()}{self._flaw[1:].rstrip('.')}."
        said = []
        for name, one in null.items():
            if one["p_value"] < LEVEL and name in self._without_spikes:
                said.append(
                    f"The predictions follow {name} (p = {one['p_value']:.2g}), which doesn't show that they come "
                    "from the spikes."
                )
            elif one["p_value"] < LEVEL:
                said.append(f"{name} is decoded better than chance (p = {one['p_value']:.2g}).")
            elif one["least_p_value"] < LEVEL:
                said.append(f"{name} is not decoded better than chance (p = {one['p_value']:.2g}).")
            else:
                said.append(
                    f"{name} has too few independent blocks to tell, or repeats too regularly: even a perfect decoder "
                    f"would get p = {one['least_p_value']:.2g}."
                )
        if self._left_out:
            said.append(f"Left out: {listed([f'{name}, as {why}' for name, why in self._left_out.items()], 3, '; ')}.")
        return " ".join(said)

    def _score_baselines(self, model: Results) -> dict[str, _Scored]:
        """Those that were scored on all that the model was. Chance is at least what it gets from shifted spikes."""
        blocks = {session: len(one.blocks) for session, one in model.items() if session not in self._left_out}
        found = {
            name: results
            for name, results in self._given.items()
            if all(session in results and len(results[session].blocks) == size for session, size in blocks.items())
        }
        shifted = {s: SessionResult(one.shifted) for s, one in model.items() if one.shifted}
        if shifted and CHANCE in found:
            name, signed = self._scores[0].score_name, self._scores[0].signed
            guess, other = (self._scored(one).by_session for one in (found[CHANCE], shifted))
            better = [s for s in other if signed(other[s].get(name, 0)) > signed(guess[s].get(name, 0))]
            found[CHANCE] = found[CHANCE] | {session: shifted[session] for session in better}
        return {name: self._scored(results) for name, results in found.items()}

    def _scored(self, results: Results) -> _Scored:
        """Neighbouring blocks are joined until they are independent."""
        joined = {}
        for session, one in results.items():
            most = self._null.blocks.get(session, 1) if self._null else len(one.blocks)
            if session not in self._left_out:
                parts = np.array_split(np.arange(len(one.blocks)), max(1, min(most, len(one.blocks))))
                joined[session] = [MetricState.total([one.blocks[number] for number in part]) for part in parts]
        return _Scored(self._task, joined)

    @staticmethod
    def _mean_estimates(models: Sequence[Results]) -> dict[str, TimedEstimates]:
        return {
            session: {
                name: (times, np.mean([one[session].estimates[name][1] for one in models], axis=0))
                for name, (times, _) in first.estimates.items()
            }
            for session, first in models[0].items()
        }

    def _gains(self, score: Objective, models: Sequence[_Scored], null: Mapping[str, Any]) -> dict[str, Any]:
        """The paired gain of the models' mean over each baseline, signed so that more is better."""
        name = score.score_name
        sessions = ours = _mean_blocks(models, name)
        unproven = self._null and null and min(null[one]["p_value"] for one in self._null.targets_of(name)) >= LEVEL
        gains = {}
        for baseline, theirs in self._baselines.items():
            if not self._flaw and all(name in theirs.by_session[session] for session in sessions):
                paired = {s: score.signed(1) * (ours[s] - theirs.blocks[s][name]) for s in sessions}
                found = confidence.estimate(paired, self._subjects, folds=self._folds)
                gains[baseline] = {
                    "gain": found.mean,
                    "by_session": {s: float(one.mean()) for s, one in paired.items()},
                }
                for prefix, ends in (("", found.interval), ("within_", found.within)):
                    low, high = ends or (None, None)
                    if (
                        low and (unproven or self._without_spikes) and baseline == CHANCE
                    ):  # Only the null test may say that chance is beaten.
                        low = min(low, 0.0)
                    gains[baseline] |= {f"{prefix}low": low, f"{prefix}high": high}
        return gains
