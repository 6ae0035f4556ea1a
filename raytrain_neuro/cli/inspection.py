"""Prints what `inspect` found."""

from collections.abc import Iterator
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

HEADINGS = ("Session", "Units", "Spikes", "Length", "Trials", "Window", "Train", "Val", "Test")
NAMES_SHOWN = 12


def show_inspection(summary: dict[str, Any], console: Console) -> None:
    """A row a session, then their regions and warnings. Piped, each is one plain line, however long."""
    sessions = summary["sessions"]
    rows = [_row(session["id"], [session]) for session in sessions]
    total = [_row(f"All {len(sessions)} sessions", sessions)] if len(sessions) > 1 else []
    if console.is_terminal and _width(rows + total) <= console.width:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for heading in HEADINGS:
            table.add_column(heading, justify="left" if heading == "Session" else "right", overflow="fold")
        for row in rows + total:
            table.add_row(*map(Text, row), style="bold" if row in total else None)
        console.print(table)
    else:
        for name, *cells in rows + total:
            facts = (f"{heading.lower()} {cell}" for heading, cell in zip(HEADINGS[1:], cells, strict=True) if cell)
            console.print(Text(f"{name}: {', '.join(facts)}"), soft_wrap=True)
    console.print(Text("Train, val and test count windows. Train is for one epoch.", "dim"), soft_wrap=True)
    for heading, style, lines in (("Regions", "", _regions(sessions)), ("Warnings", "yellow", _warnings(summary))):
        for number, line in enumerate(lines):
            if number == 0:
                console.print(Text(f"\n{heading}", f"bold {style}"))
            console.print(Text(f"  {_printable(line)}", style), soft_wrap=True)


def _printable(text: str) -> str:
    """Names come from files, so a control character in one is spelt out instead of reaching the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _width(rows: list[list[str]]) -> int:
    """The table's width, given that a long session id can fold."""
    widths = [max(map(len, column)) for column in zip(HEADINGS, *rows, strict=True)]
    return min(widths[0], 12) + sum(width + 2 for width in widths[1:])


def _row(name: str, sessions: list[dict[str, Any]]) -> list[str]:
    units, kept, spikes, seconds, trials = (
        sum(session[key] for session in sessions) for key in ("units", "kept_units", "spikes", "seconds", "trials")
    )
    windows = {session["window"] for session in sessions}
    return [
        _printable(name),
        f"{units:,}" if kept == units else f"{kept:,} of {units:,}",
        f"{spikes:,}",
        _length(seconds),
        f"{trials:,}",
        f"{windows.pop():g} s" if len(windows) == 1 else "",
        *(f"{sum(session['windows'][split] for session in sessions):,}" for split in ("train", "val", "test")),
    ]


def _length(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _some(names: list[str]) -> str:
    more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
    return ", ".join(names[:NAMES_SHOWN]) + more


def _regions(sessions: list[dict[str, Any]]) -> Iterator[str]:
    for session in sessions:
        if session["regions"]:
            yield f"{session['id']}: {_some([f'{name} ({units})' for name, units in session['regions'].items()])}"


def _warnings(summary: dict[str, Any]) -> Iterator[str]:
    """A warning that several sessions share is given once."""
    yield from summary["warnings"]
    sharing: dict[str, list[str]] = {}
    for session in summary["sessions"]:
        for warning in session["warnings"]:
            sharing.setdefault(warning, []).append(session["id"])
    for warning, names in sharing.items():
        everyone = len(names) == len(summary["sessions"]) > 1
        yield f"{'Every session' if everyone else _some(names)}: {warning}"
