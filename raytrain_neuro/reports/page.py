"""Gathers a run's figures, tables and sentences, and fills the template with them."""

import base64
import io
import shlex
import time
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from raytrain_neuro.figures import style
from raytrain_neuro.figures.predictions import TaskFigure
from raytrain_neuro.messages import InputError, describe, printable
from raytrain_neuro.reports import evaluation_tables, tables
from raytrain_neuro.reports.methods import methods
from raytrain_neuro.reports.overview import cautions, data_lines, outlook, search_gains
from raytrain_neuro.reports.search_plots import best_score, importances, learning_curves, score_against_cost, slices
from raytrain_neuro.reports.snapshot import Snapshot, score_family
from raytrain_neuro.reports.winner_plots import predictions, scores_by_mode, scores_by_session, task_figures
from raytrain_neuro.runs.records import CEILING

PLOTS: list[Callable[[Snapshot], Figure]] = [
    best_score,
    learning_curves,
    score_against_cost,
    importances,
    slices,
    scores_by_mode,
    scores_by_session,
]
ONLY_FOR_SEARCHES = (score_against_cost, importances, slices)


@dataclass(frozen=True)
class Picture:
    """A figure as a data address, or the reason that there is none."""

    address: str = ""
    wide: bool = False
    reason: str = ""


def _picture(draw: Callable[[], Figure]) -> Picture:
    try:
        with warnings.catch_warnings(), style.styled():
            warnings.simplefilter("ignore")  # Such as of glyphs that matplotlib lacks, which the browser will draw.
            figure, svg = draw(), io.BytesIO()
            if layout := figure.get_layout_engine():  # Left to savefig, this would draw the figure twice.
                layout.execute(figure)
                figure.set_layout_engine(None)
            figure.savefig(svg, format="svg", dpi=200, metadata={"Date": None, "Creator": None})
    except InputError as error:
        return Picture(reason=str(error))
    except Exception as error:  # A lab's own task may raise anything, and the rest of the report still stands.
        return Picture(reason=f"It couldn't be drawn ({describe(error)}).")
    address = f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
    return Picture(address, wide=figure.get_figwidth() > style.HALF)


def _task_figures(run: Snapshot) -> list[TaskFigure]:
    try:
        return list(task_figures(run).values())
    except Exception:  # Drawing fails in the same way, which puts the reason in the figure's place.
        return [TaskFigure("Predictions", "", partial(predictions, run))]


def _duration(seconds: float) -> str:
    return (
        f"{seconds / 3600:.1f} h"
        if seconds > 7200
        else f"{seconds / 60:.1f} min"
        if seconds > 90
        else f"{seconds:.0f} s"
    )


def _headlines(run: Snapshot, evaluation: dict[str, Any] | None) -> list[tuple[str, str, str]]:
    """(title, figure, remark) of each card at the top."""
    records, name, cards = run.files.trial_records(), run.objective.score_name, []
    if ranking := run.ranking():
        better = "higher" if run.objective.direction == "max" else "lower"
        title = f"{'validation' if run.validated else 'training'} {run.record.score_names.get(name, name)}"
        cards.append((title, tables.score(ranking[0].objective), f"trial {ranking[0].number}; {better} is better"))
    if ensemble := run.ensemble:
        remark = f"the mean of {len(ensemble['trials'])} trials"
        cards.append((f"ensemble's validation {name}", tables.score(ensemble["scores"][name]), remark))
    rivals = {other: entry["scores"].get(name) for other, entry in run.baselines.items() if other != CEILING}
    if known := {other: score for other, score in rivals.items() if score is not None}:
        best = max(known, key=lambda other: run.objective.signed(known[other]))
        cards.append((f"best baseline's validation {name}", tables.score(known[best]), best))
    cards += [evaluation_tables.headline(evaluation)] if evaluation else []
    statuses = Counter(record.status for record in records).most_common()
    cards.append(("trials", str(len(records)), ", ".join(f"{number} {status}" for status, number in statuses)))
    return [*cards, ("compute", _duration(sum(record.seconds for record in records)), "summed over the trials")]


def _repeating(run: Snapshot) -> list[str]:
    """The run's first command, for a new folder, and with any trials that were added since."""
    words, search = list(run.record.command), run.stored_space.search
    counted = run.record.kind == "tune" and ("--trials" in words or "--time-budget" not in words)
    for flag in ("--out", "--trials"):
        if flag in words:
            del words[words.index(flag) : words.index(flag) + 2]
    return words + ["--trials", str(search.trials)] * counted


def render(run: Snapshot) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["text"] = printable
    document, test_cautions = evaluation_tables.current(run, run.files.test_scores)
    folds, fold_cautions = evaluation_tables.current(run, run.files.fold_scores)
    evaluations = [one for one in (document, folds) if one]
    won, (summary, *notes) = bool(run.ranking()), data_lines(run)
    pointless: list[object] = [] if run.record.kind == "tune" else [*ONLY_FOR_SEARCHES]
    if won and len(score_family(run.objective.score_name, run.winner().scores)) == 1:
        pointless.append(scores_by_mode)
    return environment.get_template("page.html").render(
        name=run.files.path.name,
        record=run.record,
        space=run.stored_space,
        started=time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(run.record.created)),
        headlines=_headlines(run, document),
        cautions=list(dict.fromkeys(cautions(run) + test_cautions + fold_cautions)),
        search_gains=search_gains(run),
        outlook=outlook(run),
        task_figures=[(one, _picture(one.draw)) for one in _task_figures(run)],
        methods=methods(run, evaluations) if won else None,
        pictures={draw.__name__: _picture(partial(draw, run)) for draw in PLOTS if draw not in pointless},
        winning_settings=tables.winning_settings(run) if won else None,
        validation=tables.validation(run) if won else None,
        has_ceiling=CEILING in run.baselines,
        tests=[
            (evaluation_tables.title(one), evaluation_tables.sentences(one), evaluation_tables.tables(one))
            for one in evaluations
        ],
        trials=tables.trials(run),
        failures=tables.failures(run),
        sessions=tables.sessions(run),
        all_settings=tables.all_settings(run),
        data_summary=summary.removeprefix("Data: "),
        notes=notes,
        command=shlex.join(_repeating(run)),
        evaluate_command=shlex.join(["raytrain-neuro", "evaluate", str(run.folder)]),
    )
