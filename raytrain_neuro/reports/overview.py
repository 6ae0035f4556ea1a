"""The tables and sentences that both the report and the terminal give of a run and of its test scores."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from raytrain_neuro.data.session import SPLITS
from raytrain_neuro.messages import brief, count, listed
from raytrain_neuro.runs.breakdown import LABELS, Breakdown
from raytrain_neuro.runs.evaluation import Evaluation
from raytrain_neuro.runs.records import CEILING, TrialRecord
from raytrain_neuro.runs.run import Run, Snapshot, score_family

MOST_NOTES, MOST_SCORES, MOST_TRIALS = 8, 4, 8
# What `evaluate` stored, or a part of it.
Results = Mapping[str, Any]


@dataclass(frozen=True)
class TextTable:
    """It is shown only if it has rows."""

    header: Sequence[str] = ()
    rows: Sequence[Sequence[Any]] = ()


def score_text(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}" if abs(value) < 1e3 else f"{value:.7g}"


def setting_text(value: Any) -> str:
    """A value as a space file spells it."""
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else brief(value)


def _shown_scores(objective: str, scores: Mapping[str, Any]) -> list[str]:
    names = score_family(objective, scores)
    return names if len(names) > 1 else list(dict.fromkeys([*names, *scores]))[:MOST_SCORES]


def data_lines(run: Run) -> list[str]:
    if not (sessions := run.record.sessions):
        return ["Data: your own.", *(f"  {note}" for note in run.record.notes)]
    train, val, test = (sum(session.sample_count(split) for session in sessions) for split in SPLITS)
    units = sum(len(session.unit_ids) for session in sessions)
    summary = f"Data: {count(len(sessions), 'session')}" + (f", {units:,} units" if units else "")
    lines = [f"{summary}; {run.record.sample_name}: {train:,} training, {val:,} validation, {test:,} test."]
    holders: dict[str, list[str]] = {}
    for session in sessions:
        for note in session.notes:
            holders.setdefault(note, []).append(session.id)
    for note, ids in list(holders.items())[:MOST_NOTES]:
        lines.append(f"  {'All sessions' if len(ids) == len(sessions) > 1 else listed(ids, 3)}: {note}")
    if len(holders) > MOST_NOTES:
        lines.append(f"  {len(holders) - MOST_NOTES} more notes are in {run.files.record_file}.")
    return lines + [f"  {note}" for note in run.record.notes]


def divergence_notes(winner: TrialRecord) -> list[str]:
    if winner.status != "diverged":
        return []
    step = winner.checkpoints[0].step
    return [f"Training diverged ({winner.cause}). The model has the best weights from before, of step {step}."]


def status_counts(run: Snapshot) -> str:
    statuses = Counter(record.status for record in run.files.trial_records())
    return ", ".join(f"{number} {status}" for status, number in statuses.most_common())


def winning_settings(run: Snapshot) -> TextTable:
    best, edges, rows = run.best_settings, run.edges(), []
    for key, one in run.stored_space.searched.items():
        value = setting_text(best[key]) + (f" ({edges[key]} edge)" if key in edges else "")
        searched = (", " if one.choices else " to ").join(map(setting_text, one.extremes())) + ", log" * one.log
        rows.append(
            [key, value if one.applies(best) else "not used", setting_text(run.stored_space.values[key]), searched]
        )
    return TextTable(["setting", "winner", "default", "searched"], rows)


def validation_table(run: Snapshot, heading: str = "model") -> TextTable:
    if not (ours := run.winner().scores):
        return TextTable()
    names = _shown_scores(run.objective.score_name, ours)
    others = ({"ensemble": run.ensemble} if run.ensemble else {}) | run.baselines
    models = [("winner", ours), *((name, entry["scores"]) for name, entry in others.items())]
    return TextTable([heading, *names], [[model, *map(score_text, map(row.get, names))] for model, row in models])


def breakdown_table(document: Results) -> TextTable:
    def cells(row: Results) -> list[Any]:
        ends = [" to ".join(score_text(row[kind + end]) for end in ("low", "high")) for kind in ("within_", "")]
        scores = [row["score"], score_text(row["mean"]), *ends, score_text(row["chance"])]
        return [*map(brief, map(row.get, names)), *scores, f"{row['p_value']:.2g}", f"{row['p_corrected']:.2g}"]

    names = [name for name in (*LABELS, "sessions", "target") if any(name in row for row in document["rows"])]
    header = [*names, "score", "mean", "95% for these sessions", "95% for others", "chance", "p", "corrected p"]
    return TextTable(header, list(map(cells, document["rows"])))


def closing_output(result: Run | Evaluation | Breakdown) -> Iterator[TextTable | str]:
    """What `tune`, `train` and `evaluate` print as they end."""
    if isinstance(result, Breakdown):
        yield from map(breakdown_table, result.documents)
        yield from (f"\n{text}" for text in (result.result, result.methods) if text)
        yield f"\nResults, each with a .csv table and a .pdf figure: {', '.join(map(str, result.paths))}"
        return
    if isinstance(result, Evaluation):
        yield f"\n{evaluation_title(result.document)}:"
        yield from evaluation_tables(result.document).values()
        yield from (f"\n{sentence}" for sentence in evaluation_verdicts(result.document))
        yield f"\nResults: {result.path}"
        return
    run = Snapshot.of(result)
    if ranking := run.ranking():
        if run.record.kind == "tune":
            rows = [[r.number, r.status, score_text(r.objective), r.epochs, round(r.seconds)] for r in ranking]
            yield TextTable(["trial", "status", run.objective.name, "epochs", "seconds"], rows[:MOST_TRIALS])
            yield status_counts(run)
        yield winning_settings(run)
        yield validation_table(run, "validation")
        yield from (f"{name} is {meaning}." for name, meaning in run.record.score_names.items())
        if CEILING in run.baselines:
            yield "The data is simulated, and the ceiling is the score of its true rates."
        yield from (f"The baseline '{name}' scores higher than the model." for name in run.better_baselines())
    yield f"\nResults: {run.folder}\nReport:  {run.files.report}"


def evaluation_title(results: Results) -> str:
    if not results.get("folds"):
        return "On the test split, as mean ± standard deviation over the seeds"
    return f"Cross-validated in {results['folds']} folds, without the data on which the settings were chosen"


def evaluation_verdicts(results: Results) -> list[str]:
    return list(filter(None, [results["result"], results.get("decoding_result")]))


def scores_beside(results: Results) -> list[str]:
    """Those that stand beside the objective wherever its test value is shown."""
    return [name for name in results["shown_with"] if name in results["trials"][0]["scores"]]


def evaluation_tables(results: Results) -> dict[str, TextTable]:
    """None where the data supports no claim."""
    if not results["valid"]:
        return {}
    objective, trials, baselines = results["score"], results["trials"], results["baselines"]
    models = {f"trial {one['trial']}": one for one in trials}
    models |= {"ensemble": results["ensemble"]} if "ensemble" in results else {}
    everyone, beside = models | baselines, scores_beside(results)
    kinds = [one for one in _shown_scores(objective, trials[0]["scores"])[1:] if not one.startswith(tuple(beside))]
    names = [objective, *beside, *kinds]
    scores = [[model, *(_test_score(one["scores"].get(name)) for name in names)] for model, one in everyone.items()]
    by_session = [
        [
            session,
            *[name] * bool(beside),
            *(_test_score(one["by_session"][session].get(name)) for one in everyone.values()),
        ]
        for session in trials[0]["by_session"]
        for name in [objective, *beside]
    ]
    null = [
        [model, target, score_text(test["correlation"]), f"{test['p_value']:.2g}"]
        for model, one in models.items()
        for target, test in one["null"].items()
    ]
    intervals = [
        [model, target, f"{each['coverage']:.1%}", brief(each["width"])]
        for model, one in models.items()
        for target, each in one.get("intervals", {}).items()
    ]
    lost = [
        [one["trial"], seed["seed"], seed["status"], seed["cause"] or ""]
        for one in trials
        for seed in one["seeds"]
        if seed["status"] != "completed"
    ]
    return {
        "scores": TextTable(["model", *names], scores),
        "null": TextTable(["model", "target", "correlation", "p, against circular shifts"], null),
        "gains": _gains(results, models),
        "intervals": TextTable(["model", "target", "truth inside the 90% interval", "mean width"], intervals),
        "decoding": _decoding(results["decoding"]) if results.get("decoding") else TextTable(),
        "by_session": TextTable(["session", *["score"] * bool(beside), *everyone], by_session),
        "lost": TextTable(["trial", "seed left out of the means", "status", "cause"], lost),
    }


def _test_score(entry: Results | float | None) -> str:
    """A model has a mean and a deviation over its seeds, and a baseline has one number."""
    if not isinstance(entry, Mapping):
        return score_text(entry)
    return score_text(entry["mean"]) + (f" ± {entry['sd']:.4f}" if entry["sd"] else "")


def _gains(results: Results, models: Mapping[str, Results]) -> TextTable:
    def interval(gain: Results, prefix: str) -> str:
        low, high = gain[f"{prefix}low"], gain[f"{prefix}high"]
        return "too few blocks" if low is None else f"{score_text(low)} to {score_text(high)}"

    about = {"": results["intervals_for"]} if results["intervals_for"] else {}
    about |= {"within_": "more data from these sessions"} if about and results["resampled"] != "blocks" else {}
    rows = [
        [f"{model} over {baseline}", name, score_text(gain["gain"]), *(interval(gain, prefix) for prefix in about)]
        for model, one in models.items()
        for name, by_baseline in {results["score"]: one["gains"], **one["other_gains"]}.items()
        for baseline, gain in by_baseline.items()
    ]
    meaning = "mean over subjects" if results["resampled"] == "subjects" else "gain"
    return TextTable(["paired gain", "in", meaning, *(f"95% interval for {one}" for one in about.values())], rows)


def _decoding(probes: Results) -> TextTable:
    names, targets = (list(next(iter(probes.values()))[key]) for key in ("scores", "null"))
    rows = [
        [
            source,
            *map(score_text, map(one["scores"].get, names)),
            *(f"{one['null'][t]['p_value']:.2g}" for t in targets),
        ]
        for source, one in probes.items()
    ]
    return TextTable(["targets decoded from", *names, *(f"p for {target}" for target in targets)], rows)
