"""Ranks runs by the test scores that `evaluate` or `score` stored. This reads JSON alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from raytrain_neuro.data.storage import PathLike, Storage
from raytrain_neuro.decoding.null_test import LEVEL
from raytrain_neuro.messages import count, describe
from raytrain_neuro.metrics import confidence
from raytrain_neuro.runs.evaluation import made_by_score
from raytrain_neuro.runs.exam_identity import ExamIdentity, exam_identity
from raytrain_neuro.runs.folder import RunFolder
from raytrain_neuro.runs.migration import read_evaluation
from raytrain_neuro.runs.run import Run, Snapshot

Document = Mapping[str, Any]


@dataclass
class Entry:
    """A run, a folder that `score` made, or a baseline.

    Attributes:
        exam: None for a lab's own loop until it is scored.
        document: Its evaluation, if that is valid and current. Otherwise `note` says what to do.
        model: Which of the run's models has the `validation` and `test` scores.
        interval: The test score's own, at 95%.
        difference, low, high: From the leader, paired, and negative where it is worse.
        seconds, training_seconds: What the whole search took, and the model alone.
    """

    name: str
    run: Snapshot | None = None
    exam: ExamIdentity | None = None
    document: Document | None = None
    rank: int | None = None
    model: str = ""
    validation: float | None = None
    test: float | None = None
    interval: confidence.Interval | None = None
    difference: float | None = None
    low: float | None = None
    high: float | None = None
    seconds: float | None = None
    training_seconds: float | None = None
    note: str = ""
    baseline_validation: Mapping[str, Document] = field(default_factory=dict)


def _delivered(document: Document) -> Document:
    return document.get("ensemble") or document["trials"][0]


def _blocks(scored: Document) -> dict[str, np.ndarray]:
    return {session: np.array(values, float) for session, values in scored["blocks"].items()}


def files_of(given: Run | PathLike) -> RunFolder:
    if isinstance(given, Run):
        return given.files
    place = Storage.of(given)
    return RunFolder(place if place.scheme else Storage.of(place.local.resolve()))


def read_entry(name: str, given: Run | PathLike) -> Entry:
    files = files_of(given)
    scored = made_by_score(files.test_scores)
    run = None if scored and not files.record_file.exists() else Snapshot.of(given)
    entry = Entry(name, run)
    if run:
        _add_search(entry, run)
    again = "Score its predictions with `score`" if scored or not entry.exam else "Run `evaluate` on it"
    if run and not run.ranking() and not scored:
        entry.note = "No trial has given a model."
    elif not files.test_scores.exists():
        entry.note = f"It has no test score. {again}{', without --folds' * files.fold_scores.exists()}."
    else:
        try:
            _add_test(entry, read_evaluation(files.test_scores), again)
        except (ValueError, LookupError, TypeError) as error:
            entry.document, entry.test = None, None
            entry.note = f"{files.test_scores} is damaged ({describe(error)}). {again} again."
    return entry


def _add_search(entry: Entry, run: Snapshot) -> None:
    entry.seconds = sum(record.seconds for record in run.files.trial_records())
    for winner in run.ranking()[:1]:
        entry.model, entry.training_seconds = f"trial {winner.number}", winner.seconds
        entry.validation = winner.objective if run.record.sessions and run.validated else None
    if run.record.sessions:
        entry.exam = exam_identity(run.stored_space, run.objective, run.record.sessions)
        entry.baseline_validation = {name: one["scores"] for name, one in run.baselines.items()}
    if ensemble := run.ensemble:
        entry.model, entry.training_seconds = f"ensemble of {len(ensemble['trials'])}", ensemble["seconds"]
        entry.validation = ensemble["scores"].get(run.objective.score_name)


def _stale(run: Snapshot | None, document: Document) -> str | None:
    if not run:
        return None
    if run.ranking() and (trial := document["trials"][0]["trial"]) != run.winner().number:
        return f"Its test score is of trial {trial}, which no longer leads"
    changed = (run.ensemble or {}).get("checksum") != document.get("checksum")
    return "Its ensemble has changed since it was tested" if changed else None


def _add_test(entry: Entry, document: Document, again: str) -> None:
    if "exam" not in document:
        entry.note = f"An earlier release made its test scores, which can't be paired. {again} again."
        return
    entry.exam = {key: document["exam"][key] for key in ("task", "objective", "settings", "sessions")}
    name, scored = document["score"], _delivered(document)
    if stale := _stale(entry.run, document):
        entry.note = f"{stale}. {again} again."
        return
    if not document["valid"]:
        entry.validation, entry.note = None, document["result"]
        return
    if document.get("made_by") == "score":
        entry.model, entry.validation = document["given"], document["validation"].get(name)
        entry.baseline_validation = {key: one["validation"] for key, one in document["baselines"].items()}
        entry.training_seconds = document["seconds"] or entry.training_seconds
        entry.seconds = entry.seconds or document["seconds"]
    if (spread := scored["scores"].get(name)) is None or spread["mean"] is None:
        entry.note = f"Its test split gives no finite {name}."
        return
    if "ensemble" not in document:
        entry.model += f", {count(len(spread['values']), 'seed')}"
    entry.document, entry.test = document, spread["mean"]
    entry.interval = confidence.estimate(_blocks(scored), document["subjects"]).interval
    unproven = [target for target, one in scored["null"].items() if one["p_value"] >= LEVEL]
    notes = [f"It isn't shown to decode {' or '.join(unproven)} better than chance."] if unproven else []
    entry.note = " ".join([*notes, *document.get("cautions", ())])


class Leaderboard:
    """The entries of one exam. Only runs have a rank, so the leader is the best run even if a baseline beats it.

    Attributes:
        rows: The runs and baselines with a test score, best first, and then the other runs.
    """

    def __init__(self, number: int, entries: Sequence[Entry]) -> None:
        self.number, self.exam, self.baselines = number, entries[0].exam, list[Entry]()
        tested = [one for one in entries if one.document]
        self._sign = -1 if any(one.document and one.document["direction"] == "min" for one in tested) else 1
        tested.sort(key=self._loss)
        self.leader = tested[0] if tested else None
        if self.leader and (lead := self.leader.document):
            for one in tested:
                one.rank = 1 + sum(self._loss(other) < self._loss(one) for other in tested)
                self._pair(one, lead)
            self.baselines = [self._baseline(name, self.leader, lead) for name in _delivered(lead)["gains"]]
            self.baselines.sort(key=self._loss)
        others = [one for one in entries if not one.document]
        self.rows = [*sorted([*tested, *self.baselines], key=self._loss), *others]

    @property
    def score_name(self) -> str:
        return str(self.exam["objective"]).partition("/")[2] if self.exam else ""

    def _loss(self, entry: Entry) -> float:
        return np.inf if entry.test is None else -self._sign * entry.test

    def _pair(self, entry: Entry, lead: Document) -> None:
        ours, theirs = _blocks(_delivered(entry.document or {})), _blocks(_delivered(lead))
        if {name: len(one) for name, one in ours.items()} != {name: len(one) for name, one in theirs.items()}:
            entry.note = f"Its test data was cut into other blocks than the leader's. Test both again. {entry.note}"
            return
        found = confidence.estimate({s: self._sign * (ours[s] - theirs[s]) for s in ours}, lead["subjects"])
        entry.difference, (entry.low, entry.high) = found.mean + 0.0, found.interval or (None, None)

    def _baseline(self, name: str, leader: Entry, lead: Document) -> Entry:
        """Its difference is the leader's stored gain, which says that chance is beaten only if the null test does."""
        scored, gain = lead["baselines"][name], _delivered(lead)["gains"][name]
        entry = Entry(name, model="baseline", test=scored["scores"].get(self.score_name))
        entry.validation = leader.baseline_validation.get(name, {}).get(self.score_name)
        entry.interval = confidence.estimate(_blocks(scored), lead["subjects"]).interval if scored["blocks"] else None
        ends = (None if gain[key] is None else 0.0 - gain[key] for key in ("gain", "high", "low"))
        entry.difference, entry.low, entry.high = ends
        return entry
