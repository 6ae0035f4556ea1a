"""The winner's outputs on validation data, drawn in the way that suits them."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from matplotlib.figure import Figure

from raytrain_neuro.data.session import Session
from raytrain_neuro.data.store import Store
from raytrain_neuro.errors import InputError, suggest
from raytrain_neuro.results.plots import output_views as views
from raytrain_neuro.results.plots import style
from raytrain_neuro.results.plots.style import NothingToPlotError, plot
from raytrain_neuro.results.snapshot import Snapshot
from raytrain_neuro.training.exam import Exam
from raytrain_neuro.training.precision import weight_type
from raytrain_neuro.training.preparation import local_entry
from raytrain_neuro.training.task import Task

# Few enough that the report stays quick.
WINDOWS, SAMPLES, SESSIONS_IN_AN_EMBEDDING = 4, 256, 6


@dataclass(frozen=True)
class _Sampler:
    run: Snapshot
    task: Task
    model: torch.nn.Module

    def __call__(self, session: Session) -> views.Sample:
        data = Store([self.run.cache_entries()[session.index].local])[0]
        data.session = session
        exam = Exam(self.task, [data], "val", dtype=weight_type(self.task.config.train.precision))
        if not exam.data:
            raise NothingToPlotError(f"Session {session.id} has no validation window.")
        piece = exam.piece(session.id)
        wanted = min(len(piece), WINDOWS if session.window else SAMPLES)
        chosen = np.arange(wanted) * len(piece) // wanted
        piece = replace(piece, rows=piece.rows[chosen], offsets=piece.offsets[chosen])
        inputs, outputs = [], []
        with torch.no_grad():
            for batch in exam.batches(session.id, piece):
                outputs.append({name: values.numpy() for name, values in self.task.predict(self.model, batch).items()})
                inputs.append({name: values.numpy() for name, values in batch.tensors.items()} | batch.texts)
        given, made = (
            {name: np.concatenate([p[name] for p in side]) for name in side[0]} for side in (inputs, outputs)
        )
        return views.Sample(session, given, made)


def _candidates(run: Snapshot, wanted: str | None) -> list[Session]:
    """The sessions that can be shown, starting with the wanted one, or else the one with the median score."""
    winner, name = style.ranking(run)[0], run.objective.score_name
    sessions = [session for session in run.record.sessions if session.id in winner.by_session]
    if not sessions:
        raise NothingToPlotError("This run has no validation data.")
    sessions.sort(key=lambda session: run.objective.merit(winner.by_session[session.id].get(name) or 0))
    ids = [session.id for session in sessions]
    if wanted is not None and wanted not in ids:
        raise InputError(f"No session {wanted!r} has validation data. {suggest(str(wanted), ids)}")
    first = sessions.pop((len(ids) - 1) // 2 if wanted is None else ids.index(wanted))
    return [first, *sessions]


@plot
def predictions(run: Snapshot, session: str | None = None) -> Figure:
    """The winner's outputs beside the observations, on a few validation samples of one session.

    Args:
        session: By default, the one with the median score.
    """
    first, *others = _candidates(run, session)

    def is_there(one: Session) -> bool:
        return local_entry(run.cache_entries()[one.index]) is not None

    if not is_there(first):
        raise NothingToPlotError("The run's prepared data is gone.")
    with torch.random.fork_rng(devices=[]):  # Building a model draws from the caller's random numbers.
        sampler = _Sampler(run, *run.trained(run.winner()))
        sample = sampler(first)
        if "embedding" in sample.outputs:
            alike = [one for one in others if one.info.get("modalities") == first.info.get("modalities")]
            more = filter(is_there, alike[: SESSIONS_IN_AN_EMBEDDING - 1] if session is None else [])
            return views.embedding([sample, *map(sampler, more)])
    if "rates" in sample.outputs and "counts" in sample.inputs and "bin_size" in first.info:
        return views.rates_over_spikes(sample)
    if "class" in sample.outputs and hasattr(sampler.task, "classes"):
        return views.confusion(sample, sampler.task.classes)
    for name, values in sample.outputs.items():
        if name in sample.inputs and sample.inputs[name].shape == values.shape:
            return views.predicted_against_observed(sample, name)
    raise NothingToPlotError("None of the task's outputs is named like a column of its data, to be compared with it.")
