"""The tables that a finished command prints."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table

from raytrain_neuro.results.evaluation import Evaluation
from raytrain_neuro.results.records import CEILING
from raytrain_neuro.results.run import Run
from raytrain_neuro.results.snapshot import score_family
from raytrain_neuro.wording import brief, printable

LEADERS = 8


def _table(console: Console, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for title in header:
        table.add_column(printable(title), overflow="fold")
    for row in rows:
        table.add_row(*map(brief, row))
    console.print()
    console.print(table)


def _say(console: Console, text: str) -> None:
    console.print(printable(text), soft_wrap=True)


def _score(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"


def show_run(run: Run, console: Console) -> None:
    records, ranking = run.files.trial_records(), run.ranking()
    if run.record.kind == "tune" and ranking:
        rows = [[r.number, r.status, _score(r.objective), r.epochs, round(r.seconds)] for r in ranking[:LEADERS]]
        _table(console, ["trial", "status", run.objective.name, "epochs", "seconds"], rows)
        statuses = [record.status for record in records]
        _say(console, ", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses)))
    if ranking:
        winner, baselines = ranking[0], run.baselines
        if winner.params:
            _table(console, [f"winner: trial {winner.number}", "value"], winner.params.items())
        if winner.scores:
            names = score_family(run.objective.score_name, winner.scores)
            models = {"model": winner.scores} | {name: baseline["scores"] for name, baseline in baselines.items()}
            _table(
                console, ["validation", *names], [[m, *(_score(s.get(n)) for n in names)] for m, s in models.items()]
            )
        if CEILING in baselines:
            _say(console, "The data is simulated, and the ceiling is the score of its true rates.")
        for name in run.better_baselines():
            _say(console, f"The baseline '{name}' scores higher than the model.")
    _say(console, f"\nResults: {run.folder}\nReport:  {run.files.report}")


def show_evaluation(evaluation: Evaluation, console: Console) -> None:
    document = evaluation.document
    score, trials, baselines = document["score"], document["trials"], document["baselines"]
    names = score_family(score, trials[0]["scores"])

    def spread(entry: dict[str, Any] | None) -> str:
        return "-" if not entry else _score(entry["mean"]) + ("" if entry["sd"] is None else f" +/- {entry['sd']:.4f}")

    rows = [[f"trial {trial['trial']}", *(spread(trial["scores"][name]) for name in names)] for trial in trials]
    rows += [[name, *(_score(entry["scores"].get(n)) for n in names)] for name, entry in baselines.items()]
    _table(console, ["test (mean +/- sd over seeds)", *names], rows)
    rows = [
        [session, *(spread(t["by_session"][session].get(score)) for t in trials)]
        + [_score(entry["by_session"][session].get(score)) for entry in baselines.values()]
        for session in trials[0]["by_session"]
    ]
    _table(console, [f"{score} by session", *(f"trial {trial['trial']}" for trial in trials), *baselines], rows)
    gains = [
        [t["trial"], name, _score(g["gain"]), f"{_score(g['low'])} to {_score(g['high'])}"]
        for t in trials
        for name, g in t["gains"].items()
    ]
    if gains:
        _table(console, ["trial", "over", f"gain in {score}", f"95% interval, over {document['resampled']}"], gains)
    for trial in trials:
        for seed in trial["seeds"]:
            if seed["status"] != "completed":
                _say(
                    console,
                    f"Trial {trial['trial']} {seed['status']} on seed {seed['seed']}, "
                    f"which is not in the means: {seed['cause']}",
                )
    _say(console, f"\nResults: {evaluation.path}")
