"""Prints what `inspect` found."""

import json
import math
import shlex
from collections.abc import Callable, Iterator
from typing import Any

import yaml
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
    for heading, style, lines in (
        ("Subjects", "", _subjects(sessions)),
        ("Regions", "", _regions(sessions)),
        ("Signals", "", _shared(sessions, _signals)),
        ("Trial columns", "", _shared(sessions, lambda session: [", ".join(session["trial_columns"])])),
        ("Unused", "", _shared(sessions, _unused)),
        ("Read as if you had given", "", _declaration(summary["variables"])),
        ("Warnings", "yellow", [*summary["warnings"], *_shared(sessions, lambda session: session["warnings"])]),
    ):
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


def _subjects(sessions: list[dict[str, Any]]) -> Iterator[str]:
    for subject in dict.fromkeys(session["subject"] for session in sessions if session["subject"]):
        yield f"{subject}: {_some([session['id'] for session in sessions if session['subject'] == subject])}"


def _regions(sessions: list[dict[str, Any]]) -> Iterator[str]:
    for session in sessions:
        if session["regions"]:
            yield f"{session['id']}: {_some([f'{name} ({units})' for name, units in session['regions'].items()])}"


def _signals(session: dict[str, Any]) -> list[str]:
    names = []
    for name, signal in session["signals"].items():
        facts = [" x ".join(map(str, signal["shape"][1:])) + " columns" if signal["shape"][1:] else "", signal["unit"]]
        names.append(f"{name} ({', '.join(filter(None, facts))})" if any(facts) else name)
    return [", ".join(names)]


def _unused(session: dict[str, Any]) -> list[str]:
    names: dict[str, list[str]] = {}
    for name, why in session["unused"].items():
        names.setdefault(why, []).append(name)
    return [f"{_some(each)} ({why})" for why, each in names.items()]


def _as_yaml(value: Any) -> str:
    """On one line, and with no single quotes, which a shell would need escaped."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_as_yaml(one)}" for key, one in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_as_yaml, value))}]"
    text = yaml.safe_dump([value], default_flow_style=True, width=math.inf).strip()[1:-1]
    return json.dumps(value) if text.startswith("'") else text


def _declaration(variables: dict[str, Any]) -> list[str]:
    """An argument that can be pasted into a shell, with a line for each variable."""
    entries = [f"{_as_yaml(name)}: {_as_yaml(entry)}" for name, entry in variables.items()]
    return ("--set " + shlex.quote("data.variables={\n  " + ",\n  ".join(entries) + "}")).split("\n")


def _shared(sessions: list[dict[str, Any]], lines: Callable[[dict[str, Any]], list[str]]) -> Iterator[str]:
    """A line that several sessions share is given once."""
    sharing: dict[str, list[str]] = {}
    for session in sessions:
        for line in filter(None, lines(session)):
            sharing.setdefault(line, []).append(session["id"])
    for line, names in sharing.items():
        yield f"{'Every session' if len(names) == len(sessions) > 1 else _some(names)}: {line}"
