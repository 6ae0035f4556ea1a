"""The tables, figures and page of `compare`."""

import base64
import io
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from matplotlib.figure import Figure

from raytrain_neuro.data.storage import PathLike, Storage
from raytrain_neuro.decoding.null_test import CHANCE
from raytrain_neuro.figures import style
from raytrain_neuro.figures.style import label
from raytrain_neuro.messages import InputError, count
from raytrain_neuro.reports.overview import TextTable, score_text
from raytrain_neuro.reports.page import template
from raytrain_neuro.runs.compare import RunComparison
from raytrain_neuro.runs.leaderboard import Entry, Leaderboard
from raytrain_neuro.runs.records import CEILING

# Only a page that has this is replaced.
MARK = '<meta name="generator" content="raytrain-neuro compare">'
CHOSEN_ON_TEST = (
    "Ranking by test score is itself a choice made on test data, so the leader's score flatters it: "
    "choose a model by its validation score."
)


def title(board: Leaderboard) -> str:
    if not board.exam:
        return f"Exam {board.number}: unknown data"
    targets = board.exam["settings"].get("data.targets")
    task = " ".join([board.exam["task"], *([", ".join(map(str, targets))] if isinstance(targets, list) else [])])
    causal = ", causal" * bool(board.exam["settings"].get("model.causal"))
    return f"Exam {board.number}: {task}{causal}, {count(len(board.exam['sessions']), 'session')}"


def _seconds(value: float | None) -> str:
    return "-" if value is None else f"{value:,.{0 if value >= 10 else 1}f}"


def table(board: Leaderboard) -> TextTable:
    def difference(entry: Entry) -> list[str]:
        if entry is board.leader or entry.difference is None:
            return ["-", "-"]
        ends = f"{score_text(entry.low)} to {score_text(entry.high)}" if entry.low is not None else "none"
        return [score_text(entry.difference), ends]

    name = board.score_name
    header = ["rank", "run", "model", f"validation {name}", f"test {name}", "from the leader", "95% interval"]
    rows = [
        [
            *(one.rank or "-", one.name, one.model or "-", score_text(one.validation), score_text(one.test)),
            *(*difference(one), _seconds(one.seconds), _seconds(one.training_seconds)),
        ]
        for one in board.rows
    ]
    return TextTable([*header, "search (s)", "model (s)"], rows)


def notes(board: Leaderboard) -> list[str]:
    """A note that several runs share is given once."""
    names: dict[str, list[str]] = {}
    for one in (one for one in board.rows if one.note):
        names.setdefault(one.note, []).append(one.name)
    return [f"{', '.join(each)}: {note}" for note, each in names.items()]


def explanation(board: Leaderboard) -> str:
    if not board.leader or not (document := board.leader.document):
        return ""
    weighed = ", and each subject weighs the same in them" * (document["resampled"] == "subjects")
    return (
        f"{'Higher' if document['direction'] == 'max' else 'Lower'} {board.score_name} is better. "
        f"Differences are paired{weighed}, and a negative one is worse than the leader. "
        f"The intervals are for {document['intervals_for']}, without the spread over seeds."
    )


def terminal_output(comparison: RunComparison) -> Iterator[TextTable | str]:
    for board in comparison.boards:
        yield f"\n{title(board)}"
        yield table(board)
        yield "\n".join(["", *filter(None, [explanation(board), *notes(board)])])
    yield from (f"\n{warning}" for warning in comparison.warnings)
    if any(board.leader for board in comparison.boards):
        yield f"\n{CHOSEN_ON_TEST}"


def _colour(board: Leaderboard, entry: Entry) -> str:
    return style.WINNER if entry is board.leader else style.COMPLETED if entry.rank else style.PRUNED


def scores_figure(board: Leaderboard) -> Figure:
    # Chance would squeeze the others together.
    rows = [one for one in board.rows if one.test is not None and (one.rank or one.name != CHANCE)]
    figure = style.new_figure(style.FULL, 1.0 + 0.32 * len(rows))
    scores, differences = figure.subplots(1, 2, sharey=True)
    for place, one in enumerate(rows):
        paired = None if one.low is None else (one.low, one.high)
        for axes, value, ends in ((scores, one.test, one.interval), (differences, one.difference, paired)):
            if ends:
                axes.plot(ends, [place, place], color=_colour(board, one), linewidth=2)
            if value is not None:
                axes.plot(value, place, "o" if one.rank else "D", color=_colour(board, one), markersize=6)
    differences.axvline(0, color=style.MUTED, linewidth=0.9, linestyle=":")
    scores.set_yticks(range(len(rows)), [label(one.name) for one in rows])
    scores.set(xlabel=f"test {label(board.score_name)}", ylim=(len(rows) - 0.5, -0.5))
    differences.set_xlabel("paired difference from the leader")
    return figure


def _costed(board: Leaderboard) -> list[Entry]:
    return [one for one in board.rows if one.rank and one.seconds]


def cost_figure(board: Leaderboard) -> Figure:
    figure = style.new_figure(style.FULL, 3.4)
    axes, runs = figure.subplots(), _costed(board)
    for one in runs:
        point = (one.seconds or 0, one.test or 0)
        axes.plot(*point, "o", color=_colour(board, one), markersize=8)
        axes.annotate(label(one.name), point, xytext=(7, 3), textcoords="offset points")
    for one in [one for one in board.baselines if one.name != CEILING][:1]:
        axes.axhline(
            one.test or 0, color=style.PRUNED, linestyle="--", linewidth=1, label=f"baseline: {label(one.name)}"
        )
    costs = [one.seconds or 0 for one in runs]
    axes.margins(x=0.15, y=0.15)
    axes.set(xlabel="seconds, summed over the search's trials", ylabel=f"test {label(board.score_name)}")
    axes.set_xscale("log") if max(costs) > 30 * min(costs) else axes.set_xlim(0, 1.2 * max(costs))
    style.add_legend(figure, axes)
    return figure


def _svg(draw: Callable[[], Figure]) -> str:
    with warnings.catch_warnings(), style.styled():
        warnings.simplefilter("ignore")  # Such as of glyphs that matplotlib lacks, which the browser will draw.
        draw().savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return base64.b64encode(svg.getvalue()).decode()


def write_page(comparison: RunComparison, out: PathLike) -> Path | str:
    file = Storage.of(out)
    if file.exists() and (file.is_dir() or MARK.encode() not in file.read_bytes()[:1000]):
        raise InputError(f"--out: {file} exists, and isn't a page that `compare` wrote. Give another file.")
    boards = [
        {
            "title": title(board),
            "table": table(board),
            "kinds": ["leader" if one is board.leader else "" if one.rank else "unranked" for one in board.rows],
            "explanation": explanation(board),
            "notes": notes(board),
            "scores": board.leader and _svg(partial(scores_figure, board)),
            "cost": _costed(board) and _svg(partial(cost_figure, board)),
        }
        for board in comparison.boards
    ]
    page = template("leaderboard.html").render(
        boards=boards,
        heading=f"{count(len(comparison.entries), 'run')} on {count(len(boards), 'exam')}",
        warnings=comparison.warnings,
        chosen_on_test=CHOSEN_ON_TEST,
    )
    file.write_bytes(page.encode())
    return file.public
