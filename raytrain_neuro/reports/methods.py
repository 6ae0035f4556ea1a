"""A methods paragraph for a paper, written from what the run stored. A task describes its own model and scores."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from raytrain_neuro.messages import InputError, count
from raytrain_neuro.reports.data_methods import data_sentences, joined
from raytrain_neuro.reports.snapshot import Snapshot
from raytrain_neuro.runs.records import CEILING, TrialRecord
from raytrain_neuro.training.outputs import Methods

TUNE = (
    "Liaw R, et al. (2018). Tune: a research platform for distributed model selection and training. arXiv:1807.05118."
)
OPTUNA = "Akiba T, et al. (2019). Optuna: a next-generation hyperparameter optimization framework. KDD 25."
ASHA = "Li L, et al. (2020). A system for massively parallel hyperparameter tuning. MLSys 2."
SAMPLERS = {"tpe": "tree-structured Parzen estimator", "gp": "Gaussian-process sampler", "random": "random sampler"}
Document = Mapping[str, Any]


def _own(run: Snapshot) -> Methods:
    try:
        own = run.task(run.winner().params).methods()
    except InputError:  # A lab's own code isn't imported without trust.
        return Methods(f"We trained a model of the task {run.stored_space.task}, with code of our own.")
    return own if own.text else replace(own, text=f"We trained the model of our own task, {run.stored_space.task}.")


def _scores(own: Methods, winner: TrialRecord, evaluations: Sequence[Document]) -> Iterator[str]:
    stored = {"on the validation split": winner.scores}
    for document in evaluations:
        means = {name: one["mean"] for name, one in document["trials"][0]["scores"].items()}
        stored["in cross-validation" if document.get("folds") else "on the test split"] = means
    for name, sentence in own.scores.items():
        if values := [f"{one[name]:,g} {where}" for where, one in stored.items() if one.get(name) is not None]:
            yield sentence.format(joined(values))


def _training(run: Snapshot) -> Iterator[str]:
    settings, winner = run.best_config, run.winner()
    if run.record.init_from:
        name = run.record.init_from.rstrip("/").rpartition("/")[2]
        frozen = ", and the weights that sessions share stayed frozen" * settings["train.freeze_shared"]
        yield f"Training started from the weights of an earlier run, {name}{frozen}."
        if all(session.lineage for session in run.record.sessions):
            yield "Data that those weights had been trained on was kept out of the validation and test splits."
    for key, when in (("train.transforms", "Training"), ("exam.transforms", "Held-out")):
        if settings.get(key):
            yield f"{when} batches passed through {joined([one['use'] for one in settings[key]])}."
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
        yield (
            f"Predictions are the mean of an ensemble of the {len(ensemble['trials'])} leading models, whose members "
            "and size were chosen on the validation split."
        )
        if varied:
            yield f"They differed in {joined(varied)}, and the settings above are the best single model's."


def _baselines(run: Snapshot, own: Methods, evaluations: Sequence[Document]) -> Iterator[str]:
    names = list(dict.fromkeys([*run.baselines, *(name for one in evaluations for name in one.get("baselines", ()))]))
    if fitted := [f"“{name}”" for name in names if name != CEILING]:
        yield (
            f"We compared the model with {count(len(fitted), 'baseline')}, fitted for each session and scored on the "
            f"same data: {joined(fitted)}."
        )
    # The descriptions are of this release's baselines, with validation data to tune them on.
    if run.validated and not run.record.migrated_from:
        yield from (own.baselines.get(name, "") for name in names)


def _evaluation(run: Snapshot, document: Document) -> Iterator[str]:
    first, folds = document["trials"][0], document.get("folds")
    whose = "These settings" if first["trial"] == run.winner().number else f"Search trial {first['trial']}'s settings"
    seeds = count(len(next(iter(first["scores"].values()))["values"]), "fresh seed")
    if not folds:
        yield f"{whose} were retrained on {seeds} and scored on the test split."
    else:
        yield f"{whose} were cross-validated in {folds} folds, with {seeds} for each."
        if run.validated and document["valid"]:
            yield "The validation split, on which they were chosen, was that of every fold, and was never scored."
    if "ensemble" in document:
        scored = "In each fold, the mean of the seeds' predictions" if folds else "The ensemble, without retraining,"
        yield f"{scored} was scored too."
    yield from document.get("methods", ())


def _once(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, texts)))


def methods(run: Snapshot, evaluations: Sequence[Document]) -> Methods:
    own, search = _own(run), _search(run)
    sentences = [
        *data_sentences(run.record, run.stored_space.values),
        own.text,
        *_scores(own, run.winner(), evaluations),
        *_training(run),
        search.text,
        *_ensemble(run),
        *_baselines(run, own, evaluations),
        *(sentence for document in evaluations for sentence in _evaluation(run, document)),
        f"We used raytrain-neuro {run.record.versions.get('raytrain-neuro', '')}".strip() + ".",
    ]
    cited = [*own.references, *search.references, *(one for each in evaluations for one in each.get("references", ()))]
    return Methods(" ".join(_once(sentences)), sorted(_once(cited)))
