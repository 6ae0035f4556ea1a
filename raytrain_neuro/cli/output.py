"""What the commands print."""

from collections import Counter

from rich.console import Console
from rich.table import Table

from raytrain_neuro.messages import brief, printable
from raytrain_neuro.reports import Snapshot, evaluation_tables, tables
from raytrain_neuro.runs.evaluation import Evaluation
from raytrain_neuro.runs.records import CEILING
from raytrain_neuro.runs.run import Run

LEADERS = 8


def _show(console: Console, content: tables.Table) -> None:
    if content.rows:
        table = Table(box=None, pad_edge=False, header_style="bold")
        for title in content.header:
            table.add_column(printable(title), overflow="fold")
        for row in content.rows:
            table.add_row(*map(brief, row))
        console.print()
        console.print(table)


def _say(console: Console, text: str) -> None:
    console.print(printable(text), soft_wrap=True)


def show_run(live: Run, console: Console) -> None:
    run = Snapshot.of(live)
    if ranking := run.ranking():
        if run.record.kind == "tune":
            rows = [[r.number, r.status, tables.score(r.objective), r.epochs, round(r.seconds)] for r in ranking]
            _show(console, tables.Table(["trial", "status", run.objective.name, "epochs", "seconds"], rows[:LEADERS]))
            statuses = Counter(record.status for record in run.files.trial_records())
            _say(console, ", ".join(f"{number} {status}" for status, number in statuses.items()))
        _show(console, tables.winning_settings(run))
        scores = tables.validation(run)
        _show(console, tables.Table(["validation", *scores.header[1:]], scores.rows))
        for name, meaning in run.record.score_names.items():
            _say(console, f"{name} is {meaning}.")
        if CEILING in run.baselines:
            _say(console, "The data is simulated, and the ceiling is the score of its true rates.")
        for name in run.better_baselines():
            _say(console, f"The baseline '{name}' scores higher than the model.")
    _say(console, f"\nResults: {run.folder}\nReport:  {run.files.report}")


def show_evaluation(evaluation: Evaluation, console: Console) -> None:
    _say(console, f"\n{evaluation_tables.title(evaluation.document)}:")
    for table in evaluation_tables.tables(evaluation.document).values():
        _show(console, table)
    for sentence in evaluation_tables.sentences(evaluation.document):
        _say(console, f"\n{sentence}")
    _say(console, f"\nResults: {evaluation.path}")
