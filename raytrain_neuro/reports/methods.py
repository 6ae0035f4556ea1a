"""A methods paragraph for a paper, written from what the run stored. A task describes its own model and scores."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from raytrain_neuro.data.session import SPLITS, Session, Split
from raytrain_neuro.messages import InputError, count
from raytrain_neuro.reports.overview import Results
from raytrain_neuro.runs.records import CEILING, RunRecord, TrialRecord
from raytrain_neuro.runs.run import Snapshot
from raytrain_neuro.training.outputs import Methods

TUNE = (
    "Liaw R, et al. (2018). Tune: a research platform for distributed model selection and training. arXiv:1807.05118."
)
OPTUNA = "Akiba T, et al. (2019). Optuna: a next-generation hyperparameter optimization framework. KDD 25."
ASHA = "Li L, et al. (2020). A system for massively parallel hyperparameter tuning. MLSys 2."
SAMPLERS = {"tpe": "tree-structured Parzen estimator", "gp": "Gaussian-process sampler", "random": "random sampler"}
USES: dict[Split, str] = {"train": "training", "val": "validation", "test": "testing"}
# By `data.` key, what it chooses if it is set.
CHOICES = {
    "sessions": "the sessions named {}",
    "epochs": "the time in the epochs {}",
    "unit_filter": "the units with {}",
    "trial_filter": "the trials with {}",
    "quality": "the units labelled {}",
    "min_rate": "the units that fired at {} Hz or more in the training split",
    "layer": "the matrix {} of each file",
}
FILE_SPLITS = "The file's own splits are"


def methods_paragraph(run: Snapshot, evaluations: Sequence[Results]) -> Methods:
    own, search = _own(run), _search(run)
    sentences = [
        *(data_sentences(run.record, run.stored_space.values) if run.record.sessions else ()),
        own.text,
        *_scores(own, run.winner(), evaluations),
        *_training(run),
        search.text,
        *_ensemble(run),
        *_baselines(run, own, evaluations),
        *(sentence for results in evaluations for sentence in _evaluation(run, results)),
        f"We used raytrain-neuro {run.record.versions.get('raytrain-neuro', '')}".strip() + ".",
    ]
    cited = {*own.references, *search.references, *(one for each in evaluations for one in each.get("references", ()))}
    return Methods(" ".join(dict.fromkeys(filter(None, sentences))), sorted(filter(None, cited)))


def data_sentences(record: RunRecord, settings: Mapping[str, Any]) -> list[str]:
    """What was kept of the data, and how it was split."""
    return [*_contents(record.sessions), *_choices(record.sessions, settings), *_splits(record, settings)]


def _in_words(items: Sequence[str], word: str = "and") -> str:
    return f" {word} ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def _span(values: Iterable[float]) -> str:
    """One number, or the range of several."""
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(f"{value:,g}" for value in (ordered[0], ordered[-1])))


def _contents(sessions: Sequence[Session]) -> Iterator[str]:
    units = sum(len(one.unit_ids) for one in sessions)
    in_files = sum(len(one.spikes.file_unit_ids or one.unit_ids) for one in sessions)
    subjects = {one.subject for one in sessions}
    text = f"The data were {count(len(sessions), 'session')}"
    text += f" of {count(len(subjects), 'subject')}" if all(subjects) else ""
    text += f" with {count(units, 'unit')}" if units else ""
    if binned := [one for one in sessions if one.bin_size and one.window]:
        text += f", in bins of {_span(1000 * one.bin_size for one in binned)} ms"
        text += f" and windows of {_span((one.window or 1) * one.bin_size for one in binned)} s"
    yield f"{text}."
    if in_files > units:
        yield f"We left out {in_files - units:,} of the files' {in_files:,} units."
    if masked := sum("observed" in one.columns for one in sessions):
        yield f"In {count(masked, 'session')}, bins in which a unit wasn't observed were neither trained on nor scored."


def _choices(sessions: Sequence[Session], settings: Mapping[str, Any]) -> Iterator[str]:
    chosen = []
    for key, words in CHOICES.items():
        if value := settings.get(f"data.{key}"):
            parts = [f"“{one}”" for one in value] if isinstance(value, list) else [str(value)]
            chosen.append(words.format(_in_words(parts, "and" if key.endswith("_filter") else "or")))
    if span := settings.get("data.time_range"):
        chosen.append(f"the time from {span[0]:g} to {span[1]:g} s")
    if (table := settings.get("data.intervals")) and table != "all":
        chosen.append(f"the intervals of the table {table}")
    if chosen:
        yield f"We used only {_in_words(chosen)}."
    if event := settings.get("data.align_to"):
        span = settings.get("data.align_window")
        yield f"Trials were aligned to {event}" + (f", from {span[0]:g} to {span[1]:g} s." if span else ".")
    if lengths := [one.spikes.trial_bins * one.bin_size for one in sessions if one.spikes.trial_bins]:
        yield (
            f"Every trial of a session was decoded from the same length of time, {_span(lengths)} s from "
            f"{'the start of its aligned span' if event else 'its start'}, so that no model saw a trial's duration."
        )


def _shares(amounts: Mapping[Split, float], unit: str) -> str:
    total = sum(amounts.values())
    parts = [
        f"{amount:,.{1 if amount % 1 and amount < 100 else 0}f}{'' if place else f' {unit}'} ({amount / total:.0%}) "
        f"for {USES[split]}"
        for place, (split, amount) in enumerate(amounts.items())
        if amount
    ]
    return _in_words(parts)


def _stretches(sessions: Sequence[Session]) -> str:
    """A stretch is held-out data of one split, with no data of another in between."""
    stretches, gaps = Counter[Split](), []
    for session in sessions:
        spans = sorted((start, end, split) for split, own in session.intervals.items() for start, end in own)
        stretches.update(split for split, _ in itertools.groupby(span[2] for span in spans))
        pairs = (pair for pair in itertools.pairwise(spans) if (pair[0][2] == "train") != (pair[1][2] == "train"))
        gaps += [after[0] - before[1] for before, after in pairs]
    if not gaps:
        return ""
    held = _in_words([f"{stretches[split]:,} for {USES[split]}" for split in SPLITS[1:] if stretches[split]])
    gap = math.floor(100 * min(gaps) + 1e-6) / 100
    apart = f"at least {gap:g} s from any training data" if gap > 0 else "some of which adjoined training data"
    return f"The scored data lay in separate stretches of time ({held}), {apart}."


def _splits(record: RunRecord, settings: Mapping[str, Any]) -> Iterator[str]:
    sessions = record.sessions
    if all(one.spikes.trials for one in sessions):
        trials = {split: sum(one.rows[split] for one in sessions) for split in SPLITS}
        yield f"Whole trials were assigned to the splits: {_shares(trials, 'trials')}."
    elif all(one.intervals for one in sessions):
        spans = {split: [span for one in sessions for span in one.intervals.get(split, ())] for split in SPLITS}
        seconds = {split: round(sum(end - start for start, end in own), 6) for split, own in spans.items()}
        yield f"We used {_shares(seconds, 's')}."
    else:
        samples = {split: sum(one.sample_count(split) for one in sessions) for split in SPLITS}
        yield f"We used {_shares(samples, record.sample_name)}."
    if all(one.intervals for one in sessions):
        yield _stretches(sessions)
    if own := sum(any(note.startswith(FILE_SPLITS) for note in one.notes) for one in sessions):
        yield f"In {count(own, 'session')}, the splits followed the file's own as far as it had them."
    if (share := settings.get("data.train_fraction", 1)) < 1:
        yield f"That training data was the first {share:.0%} of the training split."


def _own(run: Snapshot) -> Methods:
    theirs = run.stored_space.own
    if theirs and not run.stored_space.has_task:
        how = "Lightning" if theirs.kind == "lightning" else "our own loop"
        return Methods(f"We trained our model with {how} ({theirs.name}).")
    try:
        own = run.task(run.winner().params).methods()
        own = replace(own, text=f"{own.text} The model was {theirs.name}.") if theirs else own
    except InputError:  # A lab's own code isn't imported without trust.
        return Methods(f"We trained a model of the task {run.stored_space.task}, with code of our own.")
    return own if own.text else replace(own, text=f"We trained the model of our own task, {run.stored_space.task}.")


def _scores(own: Methods, winner: TrialRecord, evaluations: Sequence[Results]) -> Iterator[str]:
    stored = {"on the validation split": winner.scores}
    for results in evaluations:
        means = {name: one["mean"] for name, one in results["trials"][0]["scores"].items()}
        stored["in cross-validation" if results.get("folds") else "on the test split"] = means
    for name, sentence in own.scores.items():
        if values := [f"{one[name]:,g} {where}" for where, one in stored.items() if one.get(name) is not None]:
            yield sentence.format(_in_words(values))


def _training(run: Snapshot) -> Iterator[str]:
    settings, winner = run.best_settings, run.winner()
    if not run.stored_space.has_task:
        yield f"It trained for {count(winner.epochs, 'epoch')}, and was judged where {run.objective.name} was best."
    if "train.monitor" not in settings or not run.stored_space.has_task:
        return
    if run.record.init_from:
        name = run.record.init_from.rstrip("/").rpartition("/")[2]
        frozen = ", and the weights that sessions share stayed frozen" * settings["train.freeze_shared"]
        yield f"Training started from the weights of an earlier run, {name}{frozen}."
        if all(session.lineage for session in run.record.sessions):
            yield "Data that those weights had been trained on was kept out of the validation and test splits."
    for key, when in (("train.transforms", "Training"), ("exam.transforms", "Held-out")):
        if settings.get(key):
            yield f"{when} batches passed through {_in_words([one['use'] for one in settings[key]])}."
    monitor = (settings["train.monitor"] or run.objective.score_name).removeprefix("val/")
    kept = ""
    if run.validated and winner.checkpoints:
        kept = f", and we kept its weights from step {winner.checkpoints[0].step:,}, where {monitor} was best"
        kept += "" if "/" in monitor else " on the validation split"
    batches = f"with batches of up to {settings['train.batch_size']:,} {run.record.sample_name}"
    yield f"The model trained for {count(winner.steps, 'step')} {batches}{kept}."


def _search(run: Snapshot) -> Methods:
    space, records = run.stored_space, run.files.trial_records()
    if run.record.kind != "tune":
        return Methods()
    repeats, pruned = sum(one.repeats is not None for one in records), sum(one.status == "pruned" for one in records)
    chosen = count(len(space.searched), "hyperparameter") if space.searched else "that model"
    text = (
        f"We chose {chosen} by validation {run.objective.score_name} in {count(len(records), 'search trial')} of Ray "
        f"Tune (Liaw et al. 2018), with Optuna's {SAMPLERS[space.search.sampler]} (Akiba et al. 2019)."
    )
    text += f" Of those, {repeats} trained leading settings again on fresh seeds." if repeats else ""
    text += f" ASHA (Li et al. 2020) stopped {count(pruned, 'search trial')} early." if pruned else ""
    return Methods(text, [TUNE, OPTUNA, *([ASHA] if pruned else [])])


def _ensemble(run: Snapshot) -> Iterator[str]:
    if ensemble := run.ensemble:
        members = [one.params for one in run.files.trial_records() if one.number in ensemble["trials"]]
        varied = [
            key for key in run.stored_space.searched if any(one.get(key) != members[0].get(key) for one in members)
        ]
        mean = "a weighted mean" if len(set(ensemble["weights"])) > 1 else "the mean"
        yield f"Predictions are {mean} of an ensemble of {len(members)} models, chosen on the validation split."
        if varied:
            yield f"They differed in {_in_words(varied)}, and the settings above are the best single model's."


def _baselines(run: Snapshot, own: Methods, evaluations: Sequence[Results]) -> Iterator[str]:
    names = list(dict.fromkeys([*run.baselines, *(name for one in evaluations for name in one.get("baselines", ()))]))
    if fitted := [f"“{name}”" for name in names if name != CEILING]:
        yield (
            f"We compared the model with {count(len(fitted), 'baseline')}, fitted for each session and scored on the "
            f"same data: {_in_words(fitted)}."
        )
    # The descriptions are of this release's baselines, with validation data to tune them on.
    if run.validated and not run.record.migrated_from:
        yield from (own.baselines.get(name, "") for name in names)


def _evaluation(run: Snapshot, results: Results) -> Iterator[str]:
    first, folds = results["trials"][0], results.get("folds")
    if not run.stored_space.has_task:
        yield from ["Its predictions were scored on the test split.", *results.get("methods", ())]
        return
    whose = "These settings" if first["trial"] == run.winner().number else f"Search trial {first['trial']}'s settings"
    seeds = count(len(next(iter(first["scores"].values()))["values"]), "fresh seed")
    if not folds:
        yield f"{whose} were retrained on {seeds} and scored on the test split."
    else:
        yield f"{whose} were cross-validated in {folds} folds, with {seeds} for each."
        if run.validated and results["valid"]:
            yield "The validation split, on which they were chosen, was that of every fold, and was never scored."
    if "ensemble" in results:
        scored = "In each fold, the mean of the seeds' predictions" if folds else "The ensemble, without retraining,"
        yield f"{scored} was scored too."
    yield from results.get("methods", ())
