"""What the commands print: live progress, their results, and what `inspect` found. Importing this loads no torch."""

import json
import math
import shlex
import sys
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import yaml
from rich import box
from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from raytrain_neuro.data.storage import with_urls
from raytrain_neuro.messages import brief, duration, listed, printable
from raytrain_neuro.search.progress import PlainProgress, Progress, SearchStatus

if TYPE_CHECKING:
    from raytrain_neuro.reports.overview import TextTable
    from raytrain_neuro.runs.breakdown import Breakdown
    from raytrain_neuro.runs.evaluation import Evaluation
    from raytrain_neuro.runs.run import Run

HEADINGS = ("Session", "Units", "Spikes", "Length", "Trials", "Window", "Train", "Val", "Test")
NAMES_SHOWN = 12
# One session of what `inspect` returns.
Inspected = dict[str, Any]


def make_console() -> Console:
    """Bound to today's stdout, which is later redirected for Ray's sake. Users' text is never markup."""
    piped = not sys.stdout.isatty()
    return Console(
        file=sys.stdout,
        markup=False,
        highlight=False,
        emoji=False,
        width=10_000 if piped else None,
        force_terminal=not piped,
    )


def terminal_progress(console: Console) -> Progress:
    return LiveProgress(console) if console.is_terminal and not console.is_dumb_terminal else PlainProgress()


class LiveProgress(Progress):
    """Ended trials scroll by, above a table of the running ones."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._started = time.monotonic()
        self._live: Live | None = None

    def notice(self, text: str) -> None:
        self._console.print(Text(printable(with_urls(text))), soft_wrap=True)

    def begin(self, status: SearchStatus) -> None:
        super().begin(status)
        self._live = Live(
            console=self._console,
            get_renderable=lambda: self._table(status),
            refresh_per_second=2,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._live.start()

    def remind(self, seconds: float) -> None:
        if not self.status:
            super().remind(seconds)

    def end(self) -> None:
        super().end()
        if self._live:
            self._live.stop()

    def _table(self, status: SearchStatus) -> Table:
        best = status.best
        score = f"best {status.objective.name} {brief(best.objective)} (trial {best.number})" if best else ""
        table = Table.grid(padding=(0, 2))
        table.add_row(
            status.trials(),
            ProgressBar(status.total, status.done, width=16),
            f"{duration(time.monotonic() - self._started)}, {status.time_left()}",
            Text(score or ("" if status.running else "waiting for workers"), "bold"),
        )
        for number, record in sorted(status.running.items()):
            bar = ProgressBar(1, record.progress, width=16)
            table.add_row(f"trial {number}", bar, status.epochs(record), brief(record.objective))
        return table


def show(result: "Run | Evaluation | Breakdown", console: Console) -> None:
    from raytrain_neuro.reports.overview import closing_output  # It imports torch.

    show_parts(closing_output(result), console)


def show_parts(parts: Iterable["TextTable | str"], console: Console) -> None:
    for part in parts:
        if isinstance(part, str):
            console.print(printable(part), soft_wrap=True)
        elif part.rows:
            columns = [Column(printable(title), overflow="fold") for title in part.header]
            table = Table(*columns, box=None, pad_edge=False, header_style="bold")
            for row in part.rows:
                table.add_row(*map(brief, row))
            console.print("", table)


def show_inspection(summary: dict[str, Any], console: Console) -> None:
    """A row a session, then their regions and warnings. Piped, each is one plain line, however long."""
    sessions = summary["sessions"]
    rows = [_row(session["id"], [session]) for session in sessions]
    rows += [_row(f"All {len(sessions)} sessions", sessions)] if len(sessions) > 1 else []
    first, *others = (max(map(len, column)) + 2 for column in zip(HEADINGS, *rows, strict=True))
    if console.is_terminal and min(first - 2, 12) + sum(others) <= console.width:  # A long id can fold.
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for heading in HEADINGS:
            table.add_column(heading, justify="left" if heading == "Session" else "right", overflow="fold")
        for number, row in enumerate(rows):
            table.add_row(*map(Text, row), style="bold" if number == len(sessions) else None)
        console.print(table)
    else:
        for name, *cells in rows:
            facts = (f"{heading.lower()} {cell}" for heading, cell in zip(HEADINGS[1:], cells, strict=True) if cell)
            console.print(Text(f"{name}: {', '.join(facts)}"), soft_wrap=True)
    console.print(Text("Train, val and test count windows. Train is for one epoch.", "dim"), soft_wrap=True)
    subjects = _grouped((one["subject"], one["id"]) for one in sessions)
    regions = {one["id"]: [f"{name} ({units})" for name, units in one["regions"].items()] for one in sessions}
    sections = {
        "Subjects": [f"{subject}: {listed(ids, NAMES_SHOWN)}" for subject, ids in subjects.items()],
        "Regions": [f"{id_}: {listed(names, NAMES_SHOWN)}" for id_, names in regions.items() if names],
        "Signals": _shared(sessions, lambda one: [", ".join(_signal(*item) for item in one["signals"].items())]),
        "Trial columns": _shared(sessions, lambda one: [", ".join(one["trial_columns"])]),
        "Unused": _shared(sessions, _unused),
        "Read as if you had given": _declaration(summary["variables"]),
        "Warnings": summary["warnings"] + _shared(sessions, lambda one: one["warnings"]),
    }
    for heading, lines in sections.items():
        style = "yellow" if heading == "Warnings" else ""
        if lines:
            console.print(Text(f"\n{heading}", f"bold {style}"))
        for line in lines:
            console.print(Text(f"  {_one_line(line)}", style), soft_wrap=True)


def _one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def _row(name: str, sessions: list[Inspected]) -> list[str]:
    units, kept, spikes, seconds, trials = (
        sum(session[key] for session in sessions) for key in ("units", "kept_units", "spikes", "seconds", "trials")
    )
    windows = {session["window"] for session in sessions}
    return [
        _one_line(name),
        f"{units:,}" if kept == units else f"{kept:,} of {units:,}",
        f"{spikes:,}",
        f"{seconds:.1f} s"
        if seconds < 120
        else f"{seconds / 60:.1f} min"
        if seconds < 7200
        else f"{seconds / 3600:.1f} h",
        f"{trials:,}",
        f"{windows.pop():g} s" if len(windows) == 1 else "",
        *(f"{sum(session['windows'][split] for session in sessions):,}" for split in ("train", "val", "test")),
    ]


def _grouped(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """The names that go with each text that isn't empty, from (text, name) pairs."""
    groups: dict[str, list[str]] = {}
    for text, name in pairs:
        if text:
            groups.setdefault(text, []).append(name)
    return groups


def _shared(sessions: list[Inspected], lines: Callable[[Inspected], list[str]]) -> list[str]:
    """A line that several sessions share is given once."""
    return [
        f"{'Every session' if len(ids) == len(sessions) > 1 else listed(ids, NAMES_SHOWN)}: {line}"
        for line, ids in _grouped((line, one["id"]) for one in sessions for line in lines(one)).items()
    ]


def _signal(name: str, signal: dict[str, Any]) -> str:
    columns = " x ".join(map(str, signal["shape"][1:]))
    facts = ", ".join(filter(None, [columns and f"{columns} columns", signal["unit"]]))
    return f"{name} ({facts})" if facts else name


def _unused(session: Inspected) -> list[str]:
    reasons = _grouped((why, name) for name, why in session["unused"].items())
    return [f"{listed(names, NAMES_SHOWN)} ({why})" for why, names in reasons.items()]


def _declaration(variables: dict[str, Any]) -> list[str]:
    """An argument that can be pasted into a shell, with a line for each variable."""
    entries = [f"{_as_yaml(name)}: {_as_yaml(entry)}" for name, entry in variables.items()]
    return ("--set " + shlex.quote("data.variables={\n  " + ",\n  ".join(entries) + "}")).split("\n")


def _as_yaml(value: Any) -> str:
    """On one line, and with no single quotes, which a shell would need escaped."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_as_yaml(one)}" for key, one in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_as_yaml, value))}]"
    text = yaml.safe_dump([value], default_flow_style=True, width=math.inf).strip()[1:-1]
    return json.dumps(value) if text.startswith("'") else text
