"""A methods paragraph for a paper, written from the run."""

from contextlib import suppress
from typing import Any

from raytrain_neuro.errors import InputError
from raytrain_neuro.results.snapshot import Snapshot
from raytrain_neuro.training.outputs import Methods
from raytrain_neuro.wording import count

TUNE = (
    "Liaw R, et al. (2018). Tune: a research platform for distributed model selection and training. arXiv:1807.05118."
)
OPTUNA = "Akiba T, et al. (2019). Optuna: a next-generation hyperparameter optimization framework. KDD 25."
ASHA = "Li L, et al. (2020). A system for massively parallel hyperparameter tuning. MLSys 2."


def _data(run: Snapshot) -> str:
    sessions = run.record.sessions
    units = sum(len(session.info.get("unit_ids", [])) for session in sessions)
    text = f"The data were {count(len(sessions), 'session')}" + (f" with {count(units, 'unit')}" if units else "")
    if sizes := sorted({session.info["bin_size"] for session in sessions if "bin_size" in session.info}):
        text += f", in bins of {' or '.join(f'{1000 * size:g}' for size in sizes)} ms"
    train, val, test = (sum(session.sample_count(split) for session in sessions) for split in ("train", "val", "test"))
    used = f"{train:,} {run.record.sample_name} for training, {val:,} for validation and {test:,} for testing"
    return f"{text}. We used {used}."


def _evaluation(document: dict[str, Any]) -> str:
    seeds = count(len(document["trials"][0]["scores"][document["score"]]["values"]), "fresh seed")
    resampled = document["resampled"].replace("rows", "blocks of the session")
    how = (
        f"These settings were cross-validated in {document['folds']} folds with {seeds}, "
        "and had been chosen on part of the same data"
        if document.get("folds")
        else f"These settings were retrained on {seeds} and scored on the test split"
    )
    return f"{how}. Gains over the baselines are paired, with 95% bootstrap intervals over {resampled}."


def methods(run: Snapshot, evaluations: list[dict[str, Any]]) -> Methods:
    own = Methods()
    with suppress(InputError):  # A lab's own task isn't imported without trust.
        own = run.task(run.winner()).methods()
    sentences, references = [_data(run), own.text], list(own.references)
    if run.record.init_from:
        sentences.append("Training started from the weights of an earlier model.")
    if run.record.kind == "tune":
        records, pruned = run.files.trial_records(), bool(run.stored_space.rungs())
        sentences.append(
            f"We chose {count(len(run.stored_space.searched), 'hyperparameter')} by validation "
            f"{run.objective.score_name} in {count(len(records), 'trial')} of Ray Tune (Liaw et al. 2018) "
            "with Optuna (Akiba et al. 2019)"
            + (", stopping poor trials early by ASHA (Li et al. 2020)." if pruned else ".")
        )
        references += [TUNE, OPTUNA, *([ASHA] if pruned else [])]
    sentences += map(_evaluation, evaluations)
    if ensemble := run.ensemble:
        sentences.append(
            f"Predictions are the mean of the {len(ensemble['trials'])} best models on the validation split."
        )
    sentences.append(f"We used raytrain-neuro {run.record.versions.get('raytrain-neuro', '')}".strip() + ".")
    return Methods(" ".join(filter(None, sentences)), sorted(references))
