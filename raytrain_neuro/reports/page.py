"""The report's page. page.html lays it out, and calls on what is here and in `overview` for each part."""

import base64
import io
import shlex
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from raytrain_neuro import plots
from raytrain_neuro.data.session import SPLITS
from raytrain_neuro.data.storage import Storage
from raytrain_neuro.decoding.null_test import LEVEL
from raytrain_neuro.figures import style
from raytrain_neuro.figures.predictions import TaskFigure
from raytrain_neuro.messages import InputError, brief, count, describe, listed, printable
from raytrain_neuro.reports import overview
from raytrain_neuro.reports.methods import methods_paragraph
from raytrain_neuro.reports.overview import Results, TextTable, score_text, setting_text
from raytrain_neuro.runs.breakdown import Breakdown, breakdown_files
from raytrain_neuro.runs.migration import read_evaluation
from raytrain_neuro.runs.ranking import families
from raytrain_neuro.runs.records import CEILING
from raytrain_neuro.runs.run import Snapshot, score_family

# More time is worth trying if the later half of the trials raised the score by this share.
NOTABLE_GAIN = 0.01
FEWEST_TRIALS, MOST_TRIAL_NUMBERS = 6, 12


def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["text"] = printable
    return environment.get_template(name)


def render(run: Snapshot) -> str:
    test, test_cautions = _current_results(run, run.files.test_scores)
    folds, fold_cautions = _current_results(run, run.files.fold_scores)
    evaluations, won = [one for one in (test, folds) if one], bool(run.ranking())
    return template("page.html").render(
        run=run,
        won=won,
        overview=overview,
        evaluations=evaluations,
        breakdowns=list(_breakdowns(run, test_cautions)),
        plot=lambda name: _picture(partial(getattr(plots, name), run)),
        task_figures=[(one, _picture(one.draw)) for one in _task_figures(run)],
        has_modes=not won or len(score_family(run.objective.score_name, run.winner().scores)) > 1,
        has_ceiling=CEILING in run.baselines,
        headlines=_headlines(run, test),
        cautions=list(dict.fromkeys([*_cautions(run), *test_cautions, *fold_cautions])),
        search_gains=_search_gains(run),
        families=_families(run),
        outlook=_outlook(run),
        trials=_trials(run),
        failures=_failures(run),
        sessions=_sessions(run) if run.record.sessions else TextTable(),
        tracebacks={one.traceback: one for one in run.files.trial_records()[::-1] if one.traceback}.values(),
        methods=methods_paragraph(run, evaluations) if won else None,
        all_settings=_all_settings(run),
        started=time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(run.record.created)),
        command=shlex.join(_repeating(run)),
        evaluate_command=shlex.join(["raytrain-neuro", "evaluate", str(run.folder)]),
    )


def _picture(draw: Callable[[], Figure]) -> dict[str, Any]:
    """A figure's `svg` in base64 and whether it is `wide`, or the `reason` that there is none."""
    try:
        with warnings.catch_warnings(), style.styled():
            warnings.simplefilter("ignore")  # Such as of glyphs that matplotlib lacks, which the browser will draw.
            figure, svg = draw(), io.BytesIO()
            if layout := figure.get_layout_engine():  # Left to savefig, this would draw the figure twice.
                layout.execute(figure)
                figure.set_layout_engine(None)
            figure.savefig(svg, format="svg", dpi=200, metadata={"Date": None, "Creator": None})
    except InputError as error:
        return {"reason": str(error)}
    except Exception as error:  # A lab's own task may raise anything, and the rest of the report still stands.
        return {"reason": f"It couldn't be drawn ({describe(error)})."}
    return {"svg": base64.b64encode(svg.getvalue()).decode(), "wide": figure.get_figwidth() > style.HALF}


def _breakdowns(run: Snapshot, cautions: list[str]) -> Iterator[tuple[Results, dict[str, Any], TextTable]]:
    for file in breakdown_files(run.files):
        try:
            (document,) = (result := Breakdown([file])).documents
            yield document, _picture(result.figure), overview.breakdown_table(document)
        except (ValueError, LookupError, TypeError) as error:
            cautions.append(f"{file} is left out, because it is damaged ({describe(error)}).")


def _task_figures(run: Snapshot) -> list[TaskFigure]:
    try:
        return list(plots.task_figures(run).values()) if run.record.sessions else []
    except Exception:  # Drawing fails in the same way, which puts the reason in the figure's place.
        return [TaskFigure("Predictions", "", partial(plots.predictions, run))]


def _current_results(run: Snapshot, file: Storage) -> tuple[Results | None, list[str]]:
    """What `evaluate` stored, without the scores of an ensemble that has since changed, and any cautions about it."""
    if not file.exists():
        return None, []
    try:
        results = read_evaluation(file)
        overview.evaluation_tables(results)
        first = results["trials"][0]
    except (ValueError, LookupError, TypeError) as error:
        return None, [f"The test results are left out, because {file} is damaged ({describe(error)})."]
    unsupported = not results["valid"] or any(one["p_value"] >= LEVEL for one in first["null"].values())
    found = [results["result"]] if unsupported else []
    for name, gain in first["gains"].items():
        if name != CEILING and (gain["gain"] or 0) < 0:
            found.append(f"On the test split, the winner loses to the baseline “{name}”.")
    again = "evaluate" if run.record.sessions else "score"
    if run.ranking() and first["trial"] != run.winner().number:
        found.append(f"The test results are of trial {first['trial']}, which no longer leads. Run {again} again.")
    scored = {"trials": results.get("ensemble", {}).get("trials")}
    scored |= {"checksum": results["checksum"]} if "checksum" in results else {}
    if not results.get("folds") and any((run.ensemble or {}).get(key) != value for key, value in scored.items()):
        found.append("The ensemble has changed since the test split was scored. Run evaluate again.")
        results = {key: value for key, value in results.items() if not key.startswith(("ensemble", "decoding"))}
    return results, found


def _headlines(run: Snapshot, test: Results | None) -> Iterator[tuple[str, str, str]]:
    """The title, figure and remark of each card at the top."""
    records, name = run.files.trial_records(), run.objective.score_name
    for winner in run.ranking()[:1]:
        better = "higher" if run.objective.direction == "max" else "lower"
        title = f"{'validation' if run.validated else 'training'} {run.record.score_names.get(name, name)}"
        yield title, score_text(winner.objective), f"trial {winner.number}; {better} is better"
    if ensemble := run.ensemble:
        remark = f"the mean of {len(ensemble['trials'])} trials"
        yield f"ensemble's validation {name}", score_text(ensemble["scores"][name]), remark
    if baseline := run.best_baseline():
        yield f"best baseline's validation {name}", score_text(baseline[1]), baseline[0]
    if test and not test["valid"]:
        yield f"test {test['score']}", "no claim", "see the test results"
    elif test:
        first = test["trials"][0]
        entry = first["scores"][test["score"]]
        deviation = "" if entry["sd"] is None else f"± {entry['sd']:.4f} over "
        remarks = [f"{deviation}{count(len(entry['values']), 'seed')} of trial {first['trial']}"]
        remarks += [f"{other} {first['scores'][other]['mean']:.4g}" for other in overview.scores_beside(test)]
        remarks += [f"{target}: p = {one['p_value']:.2g}" for target, one in first["null"].items()]
        yield f"test {test['score']}", score_text(entry["mean"]), "; ".join(remarks)
    yield "trials", str(len(records)), overview.status_counts(run)
    used = sum(record.seconds for record in records)
    compute = f"{used / 3600:.1f} h" if used > 7200 else f"{used / 60:.1f} min" if used > 90 else f"{used:.0f} s"
    yield "compute", compute, "summed over the trials"


def _cautions(run: Snapshot) -> Iterator[str]:
    yield from run.damage()
    statuses = [record.status for record in run.files.trial_records()]
    if running := statuses.count("running"):
        yield f"This run isn't finished ({count(running, 'trial')} running)."
    elif stopped := statuses.count("interrupted"):
        yield f"The time budget or a signal cut {count(stopped, 'trial')} short. Resume the run to go on."
    if not run.ranking():
        yield "No trial has given a model."
        return
    winner = run.winner()
    yield from (note for note in run.record.notes if run.record.init_from and "weights" in note)
    yield from overview.divergence_notes(winner)
    if not run.validated:
        yield "There is no validation data, so the score is the training loss and says nothing of new data."
    for name in run.better_baselines():
        theirs = run.baseline_objectives()[name]
        yield f"The winner loses to the baseline “{name}”: {winner.objective:.4f} against {theirs:.4f}."
    for key, side in run.edges().items():
        value = brief(winner.params[key])
        yield f"The winner's {key} ({value}) is at the {side} edge of its range. A wider range may do better."


def _search_gains(run: Snapshot) -> TextTable:
    """The gains have no interval. The same data chose the winner, so even a search that gained nothing shows one."""
    default = next((one for one in run.ranking() if one.number == 0), None)
    if run.record.kind != "tune" or not run.validated or not default:
        return TextTable()
    winner, name, start = run.winner(), run.objective.score_name, default.objective or 0
    models = [(f"best single model (trial {winner.number})", winner.objective or 0, f"{winner.seconds:.0f}")]
    if ensemble := run.ensemble:
        models.append(
            (f"ensemble of {len(ensemble['trials'])}", ensemble["scores"][name], f"{ensemble['seconds']:.0f}")
        )
    if baseline := run.best_baseline():
        models.append((f"best baseline ({baseline[0]})", baseline[1], "-"))
    rows = [["the defaults", score_text(start), "-", f"{default.seconds:.0f}"]]
    for model, score, seconds in models:
        rows.append([model, score_text(score), score_text(run.objective.signed(score - start)), seconds])
    return TextTable(["model", f"validation {name}", "difference", "training seconds"], rows)


def _families(run: Snapshot) -> TextTable:
    """What a family adds is the ensemble's score less its score without that family."""
    if not (ensemble := run.ensemble) or "without" not in ensemble:
        return TextTable()
    name, rows, weights = run.objective.score_name, [], dict(zip(ensemble["trials"], ensemble["weights"], strict=True))
    for family, trials in families(run.ranking(), run.stored_space).items():
        share = sum(weights.get(one.number, 0) for one in trials) / sum(weights.values())
        # With the only family that it has, there is no ensemble to compare.
        without = ensemble["without"].get(family, None if share else ensemble["scores"][name])
        adds = None if without is None else run.objective.signed(ensemble["scores"][name] - without)
        seconds = sum(one.seconds for one in trials)
        rows.append(
            [family, len(trials), f"{seconds:.0f}", score_text(trials[0].objective), f"{share:.0%}", score_text(adds)]
        )
    return TextTable(
        ["family", "trials", "seconds", f"best {name}", "weight in the ensemble", "adds"], rows * (len(rows) > 1)
    )


def _outlook(run: Snapshot) -> str:
    trials = sorted((one for one in run.ranking() if one.repeats is None), key=lambda one: one.number)
    if len(trials) < FEWEST_TRIALS:
        return "So few trials have a score that more time is likely to help."
    scores = [run.objective.signed(one.objective or 0) for one in trials]
    early, best = max(scores[: len(scores) // 2]), max(scores)
    if best - early > NOTABLE_GAIN * abs(early):
        return f"The later half of the trials still gained {score_text(best - early)}, so more time is likely to help."
    return f"The later half of the trials gained under {NOTABLE_GAIN:.0%}, so more time is unlikely to help much."


def _trials(run: Snapshot) -> TextTable:
    keys, rows = list(run.stored_space.searched), []
    for one in {record.number: record for record in [*run.ranking(), *run.files.trial_records()]}.values():
        status = one.status + ("" if one.repeats is None else f" (repeats {one.repeats})")
        values = [setting_text(one.params.get(key)) for key in keys]
        rows.append([one.number, status, score_text(one.objective), one.epochs, f"{one.seconds:.1f}", *values])
    return TextTable(["trial", "status", run.objective.name, "epochs", "seconds", *keys], rows)


def _failures(run: Snapshot) -> TextTable:
    numbers: dict[tuple[str, str], list[str]] = {}
    for record in run.files.trial_records():
        if record.status in ("failed", "diverged"):
            numbers.setdefault((record.status, record.cause or "No cause was recorded."), []).append(str(record.number))
    rows = [[listed(found, MOST_TRIAL_NUMBERS), status, cause] for (status, cause), found in numbers.items()]
    return TextTable(["trials", "status", "cause"], rows)


def _sessions(run: Snapshot) -> TextTable:
    scores, rows = run.winner().by_session if run.ranking() else {}, []
    for one in run.record.sessions:
        sizes = " / ".join(f"{one.sample_count(split):,}" for split in SPLITS)
        score = score_text(scores.get(one.id, {}).get(run.objective.score_name))
        regions = ", ".join(sorted(filter(None, set(one.regions))))
        rows.append([one.id, len(one.unit_ids) or "-", sizes, score, regions, " ".join(one.notes)])
    splits = f"{run.record.sample_name}: train / val / test"
    return TextTable(["session", "units", splits, "score", "regions", "notes"], rows)


def _all_settings(run: Snapshot) -> TextTable:
    values = run.best_settings if run.ranking() else dict(run.stored_space.values)
    values |= {f"search.{key}": value for key, value in run.stored_space.search.model_dump().items()}
    # Unrounded, since these are for reproducing the run.
    rows = [[key, value if isinstance(value, float) else setting_text(value)] for key, value in values.items()]
    return TextTable(["setting", "value"], rows)


def _repeating(run: Snapshot) -> list[str]:
    """The run's first command, for a new folder, and with any trials that were added since."""
    words = list(run.record.command)
    counted = run.record.kind == "tune" and ("--trials" in words or "--time-budget" not in words)
    if "--space" not in words and "--from-run" not in words and "--init-from" not in words:  # It came from Python.
        return ["raytrain-neuro", "train", "--from-run", str(run.folder), "--trust"]
    for flag in ("--out", "--trials"):
        if flag in words:
            del words[words.index(flag) : words.index(flag) + 2]
    return words + ["--trials", str(run.stored_space.search.trials)] * counted
